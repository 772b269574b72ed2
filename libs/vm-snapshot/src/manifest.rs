//! What a snapshot is, and what it needs in order to load.

use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use smolder_config::{MIB, VmSize};
use smolder_firecracker::Version;

#[derive(Clone, Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-vm-2")]
    V2,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: Format,
    pub firecracker: Version,
    pub agent_protocol: u32,
    /// Only an import checks it: a reboot often brings a newer kernel, and Firecracker refuses what that cannot load.
    pub(crate) host_kernel: String,
    pub(crate) host_cpu: String,
    pub cpus: u8,
    pub memory_mib: u32,
    #[serde(rename = "cards")]
    pub nics: usize,
    #[serde(default, rename = "slots")]
    pub pod_slots: u32,
    /// Its writable drives.
    #[serde(default, rename = "stores")]
    pub writable_disks: u32,
}

pub(crate) fn host_kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub(crate) fn host_cpu() -> io::Result<String> {
    let cpuinfo = fs::read_to_string("/proc/cpuinfo")?;
    let fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
    let model = fields.filter(|(key, _)| matches!(key.trim(), "vendor_id" | "cpu family" | "model")).take(3);
    Ok(model.map(|(_, value)| value.trim()).collect::<Vec<_>>().join("/"))
}

impl Manifest {
    pub fn new(
        firecracker: &Path,
        vm_size: &VmSize,
        cards: usize,
        [slots, stores]: [u32; 2],
    ) -> io::Result<Self> {
        let firecracker = Version::of(firecracker).map_err(io::Error::other)?;
        if firecracker.corrupts_diffs(vm_size.memory_mib) {
            return Err(io::Error::other(format!(
                "Firecracker {firecracker} corrupts the snapshots of guests over 3 GiB; upgrade it"
            )));
        }
        Ok(Self {
            format: Format::V2,
            firecracker,
            agent_protocol: smolder_proto::VERSION,
            host_kernel: host_kernel(),
            host_cpu: host_cpu()?,
            cpus: vm_size.cpus,
            memory_mib: vm_size.memory_mib,
            nics: cards,
            pod_slots: slots,
            writable_disks: stores,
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
