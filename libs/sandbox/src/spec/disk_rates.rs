//! Reads the block I/O limits of a spec.
//!
//! Each limit names one of the host's disks, which the guest does not have. The limit applies to the guest's disks instead.

use oci_spec::runtime::{LinuxBlockIo, LinuxThrottleDevice};

use super::oci::{is_set, refuse_unsupported};
use crate::error::Result;

/// The limits on reading from each of a guest's disks, and on writing to each. The default has none.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DiskRates {
    pub read: Rate,
    pub write: Rate,
}

/// The most bytes and the most requests in each second. Neither is ever 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rate {
    pub bytes: Option<u64>,
    pub requests: Option<u64>,
}

impl DiskRates {
    /// If the spec limits several of the host's disks, this takes the lowest limit of each kind.
    pub(super) fn of(spec: &LinuxBlockIo) -> Result<Self> {
        // Docker sends zeros and empty lists for the limits that are not set.
        let has_weight =
            is_set(&spec.weight()) || is_set(&spec.leaf_weight()) || is_set(spec.weight_device());
        refuse_unsupported([(has_weight, "block I/O weights")])?;
        let lowest = |devices: &Option<Vec<LinuxThrottleDevice>>| {
            devices.iter().flatten().map(LinuxThrottleDevice::rate).filter(|&rate| rate > 0).min()
        };
        Ok(Self {
            read: Rate {
                bytes: lowest(spec.throttle_read_bps_device()),
                requests: lowest(spec.throttle_read_iops_device()),
            },
            write: Rate {
                bytes: lowest(spec.throttle_write_bps_device()),
                requests: lowest(spec.throttle_write_iops_device()),
            },
        })
    }

    pub fn has_limit(self) -> bool {
        self != Self::default()
    }
}

impl Rate {
    /// Returns the lower of each limit.
    pub fn lower(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.into_iter().chain(other.bytes).min(),
            requests: self.requests.into_iter().chain(other.requests).min(),
        }
    }
}
