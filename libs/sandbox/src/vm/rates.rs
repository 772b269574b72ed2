//! The limits on a sandbox's disk and network rates, and the Firecracker rate limiters that stand for them.

use smolder_firecracker::models::{RateLimiter, TokenBucket};
use smolder_vm_snapshot::Manifest;
use smolder_vm_snapshot::files::{MODULES, image_disk_name, writable_disk_name};

use crate::network::tap_name;
use crate::spec::{DiskRates, Rate};

/// The largest request that Linux sends to a disk by default.
const MAX_REQUEST_BYTES: u64 = 1280 << 10;
/// A frame with segmentation offload has up to 64 KiB, and some headers.
const MAX_FRAME_BYTES: u64 = 65 << 10;

/// The limits on a sandbox's rates. The default has none.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub disks: DiskRates,
    /// The bytes per second of each NIC, in each direction.
    pub network: Option<u64>,
}

/// A device of a VM, with Firecracker's ID for it.
#[derive(Clone)]
pub(super) enum Device {
    Disk(String),
    Nic(String),
}

/// Which of a VM's devices have their limits in force.
#[derive(Clone, Copy)]
pub enum Limited {
    /// The containers are running, and Smolder is doing no work in the guest.
    All,
    /// A transition or a kill is under way. It may have to wait for the guest's disks, and a timeout could lose files.
    Network,
    /// The VM is paused for a snapshot. A limiter in the snapshot would also limit every clone and every later task.
    Nothing,
}

impl Limited {
    pub(super) fn includes(self, device: &Device) -> bool {
        matches!((self, device), (Self::All, _) | (Self::Network, Device::Nic(_)))
    }
}

impl Rates {
    /// Returns the devices of the guest that have a limit, each with its rate limiter.
    pub(super) fn limiters(self, guest: &Manifest) -> Vec<(Device, RateLimiter)> {
        let DiskRates { read, write } = self.disks;
        let read_only =
            (0..=guest.pod_slots).map(image_disk_name).chain(guest.has_modules.then(|| MODULES.into()));
        // A guest with disk limits has its upper on disk, and so has no spill file.
        let writable = (0..guest.writable_disks).map(writable_disk_name);
        let network = Rate { bytes: self.network, requests: None };

        let mut limiters = Vec::new();
        limiters.extend(read_only.map(|name| (Device::Disk(name), limiter(read, MAX_REQUEST_BYTES))));
        // Firecracker has one limiter for reads and writes, so a writable disk gets the lower of the two limits.
        limiters
            .extend(writable.map(|name| (Device::Disk(name), limiter(read.lower(write), MAX_REQUEST_BYTES))));
        limiters.extend(
            (0..guest.nics).map(|nic| (Device::Nic(tap_name(nic)), limiter(network, MAX_FRAME_BYTES))),
        );
        limiters.retain(|(_, limiter)| *limiter != RateLimiter::default());
        limiters
    }
}

fn limiter(rate: Rate, max_request_bytes: u64) -> RateLimiter {
    RateLimiter { bandwidth: bucket(rate.bytes, max_request_bytes), ops: bucket(rate.requests, 1) }
}

/// Returns a bucket that holds the tokens of one second, or `min_size` tokens if that is more.
///
/// A request that is larger than its bucket blocks the device for a time that lifting the limit does not shorten. So the
/// bucket must hold the largest request.
fn bucket(per_second: Option<u64>, min_size: u64) -> TokenBucket {
    match per_second {
        None => TokenBucket::default(),
        Some(rate) if rate >= min_size => TokenBucket { size: rate, refill_time: 1000 },
        Some(rate) => TokenBucket { size: min_size, refill_time: (min_size * 1000).div_ceil(rate) },
    }
}

#[test]
fn a_bucket_holds_the_largest_request_and_fills_at_the_rate() {
    assert_eq!(bucket(Some(u64::MAX), 4000), TokenBucket { size: u64::MAX, refill_time: 1000 });
    assert_eq!(bucket(Some(100), 4000), TokenBucket { size: 4000, refill_time: 40_000 });
}
