//! What a snapshot is, and what it needs in order to load.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use smolder_config::firecracker::Version;
use smolder_config::{MIB, Shape};

use crate::error::{Doing, Error, Result};
use crate::vm::Devices;

#[derive(Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-vm-2")]
    V2,
}

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    format: Format,
    pub firecracker: Version,
    agent_protocol: u32,
    /// Only for people to read: a reboot often brings a newer kernel, and Firecracker refuses what that cannot load.
    host_kernel: String,
    host_cpu: String,
    pub cpus: u8,
    pub memory_mib: u32,
    pub cards: usize,
    #[serde(default)]
    pub slots: u32,
}

fn host_cpu() -> io::Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let model = fields.filter(|(key, _)| matches!(key.trim(), "vendor_id" | "cpu family" | "model")).take(3);
    Ok(model.map(|(_, value)| value.trim()).collect::<Vec<_>>().join("/"))
}

impl Manifest {
    pub fn new(firecracker: &Path, shape: &Shape, Devices { cards, slots }: Devices) -> Result<Self> {
        let firecracker = Version::of(firecracker).map_err(|error| Error::Vmm(error.to_string()))?;
        if firecracker.corrupts_diffs(shape.memory_mib) {
            let what = format!(
                "guests over 3 GiB on Firecracker {firecracker}, which corrupts their snapshots; upgrade it"
            );
            return Err(Error::Unsupported(what));
        }
        Ok(Self {
            format: Format::V2,
            firecracker,
            agent_protocol: smolder_proto::VERSION,
            host_kernel: rustix::system::uname().release().to_string_lossy().into(),
            host_cpu: host_cpu().doing("read /proc/cpuinfo")?,
            cpus: shape.cpus,
            memory_mib: shape.memory_mib,
            cards,
            slots,
        })
    }

    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    /// Firecracker would load it on another CPU, and the guest then use instructions that are not there.
    pub fn check_host(&self) -> io::Result<()> {
        let (then, now) = (&self.host_cpu, host_cpu()?);
        if *then != now {
            return Err(io::Error::other(format!(
                "it slept on the CPU model {then:?}, and this host has {now:?}"
            )));
        }
        if self.agent_protocol > smolder_proto::VERSION {
            return Err(io::Error::other("it slept under a later release of Smolder"));
        }
        Ok(())
    }
}
