//! `manifest.json`: the machine that a snapshot holds, and what a host needs in order to load it.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use smolder_config::{MIB, MemoryRange, Size, Upper, VmSize};
use smolder_firecracker::Version;

use crate::cpu::Cpu;
use crate::error::Incompatibility;

/// The size of the swap area that a template has on its spill file. No spill file is shorter.
pub const MIN_SPILL_BYTES: u64 = 256 * MIB;

/// The oldest version of the agent protocol that a snapshot's guest may speak.
const MIN_AGENT_PROTOCOL: u32 = 5;

#[derive(Clone, Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-vm-2")]
    V2,
}

/// The description of a snapshot's machine. All snapshots that descend from one template have the same.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    format: Format,
    /// The version of the Firecracker program that the snapshot holds.
    pub firecracker: Version,
    /// The version of the protocol that the guest agent speaks.
    pub agent_protocol: u32,
    /// The release of the host's kernel. Only an import checks it, because a reboot often brings a newer
    /// kernel, and Firecracker itself refuses a snapshot that the kernel cannot load.
    pub(crate) host_kernel: String,
    /// The host's CPU, as `VENDOR/FAMILY/MODEL`.
    pub(crate) host_cpu: String,
    /// The flags of the host's CPU that the guest may depend on. Release 0.1.0 recorded none, and ignores
    /// this field.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) host_cpu_flags: BTreeSet<String>,
    /// Whether the guest booted with a CPU template. Its `host_cpu_flags` are then only those that the guest was shown, and it
    /// may run on another model of the same vendor.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_cpu_template: bool,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The memory that Firecracker gives the guest.
    pub memory_mib: u32,
    /// The size that the guest's memory starts with, if it can grow.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    first_memory_mib: Option<u32>,
    /// The number of NICs.
    #[serde(rename = "cards")]
    pub nics: usize,
    /// The number of image disks that are set aside for pod containers.
    #[serde(rename = "slots")]
    pub pod_slots: u32,
    /// The number of writable disks.
    #[serde(rename = "stores")]
    pub writable_disks: u32,
    /// Whether the spill file follows the writable disks.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_spill_file: bool,
    /// Whether the last disk holds the kernel's modules.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_modules: bool,
    /// Whether the guest has a balloon.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_balloon: bool,
}

/// The one field that is read of a manifest before the others, which a manifest that is too old may lack.
#[derive(Deserialize)]
pub(crate) struct ManifestVersion {
    agent_protocol: u32,
}

impl ManifestVersion {
    /// Fails if the guest agent is older than this release supports.
    pub fn check(&self) -> Result<(), Incompatibility> {
        if self.agent_protocol < MIN_AGENT_PROTOCOL {
            return Err(Incompatibility::AgentTooOld { found: self.agent_protocol, min: MIN_AGENT_PROTOCOL });
        }
        Ok(())
    }
}

/// Returns the release of this host's kernel.
pub(crate) fn host_kernel() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

impl Manifest {
    /// Describes a guest that the program `firecracker` is about to boot on this host.
    pub fn new(
        firecracker: &Path,
        vm_size: &VmSize,
        nics: usize,
        [pod_slots, writable_disks]: [u32; 2],
    ) -> io::Result<Self> {
        let firecracker = Version::of(firecracker).map_err(io::Error::other)?;
        if firecracker.corrupts_diffs(vm_size.installed_mib()) {
            return Err(Incompatibility::CorruptsDiffs(firecracker).into());
        }
        let cpu = Cpu::of_host()?;
        Ok(Self {
            format: Format::V2,
            firecracker,
            agent_protocol: smolder_proto::VERSION,
            host_kernel: host_kernel(),
            host_cpu: cpu.model,
            host_cpu_flags: cpu.flags,
            has_cpu_template: false,
            cpus: vm_size.cpus,
            memory_mib: vm_size.installed_mib(),
            first_memory_mib: vm_size.memory_range.map(MemoryRange::min_mib),
            nics,
            pod_slots,
            writable_disks,
            has_spill_file: vm_size.upper.memory.is_some(),
            has_modules: false,
            has_balloon: false,
        })
    }

    /// Records that the guest has booted with a CPU template. `cpuinfo` is its `/proc/cpuinfo`, from before any container ran.
    pub fn note_cpu_template(&mut self, cpuinfo: &str) {
        let shown = Cpu::parse(cpuinfo).flags;
        self.host_cpu_flags.retain(|flag| shown.contains(flag));
        self.has_cpu_template = true;
    }

    /// Returns whether the guest can run on this model of CPU, provided that the CPU has the guest's flags.
    pub(crate) fn fits_cpu_model(&self, model: &str) -> bool {
        let has_same_vendor = self.host_cpu.split('/').next() == model.split('/').next();
        self.host_cpu == model || (self.has_cpu_template && has_same_vendor)
    }

    /// Returns the guest's size. `memory_mib` is its present memory, from the record of a checkpoint or a suspend.
    pub fn vm_size(&self, memory_mib: Option<u32>, upper: Upper) -> VmSize {
        let memory_range =
            self.first_memory_mib.and_then(|first| MemoryRange::of_installed(first, self.memory_mib));
        let recorded = Size(u64::from(memory_mib.unwrap_or(0)) * MIB);
        let memory_mib = memory_range.and_then(|range| range.round_up(recorded)).unwrap_or(self.memory_mib);
        VmSize { cpus: self.cpus, memory_mib, memory_range, upper }
    }

    /// Returns the size of the guest's memory, which is also the length of the memory file.
    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.memory_mib) * MIB
    }

    /// Fails unless this host and this release can run the guest. Firecracker would load the snapshot on
    /// another CPU, and the guest would then use instructions that the CPU may lack.
    pub fn check_host(&self) -> io::Result<()> {
        let cpu = Cpu::of_host()?;
        if !self.fits_cpu_model(&cpu.model) {
            return Err(Incompatibility::Cpu { snapshot: self.host_cpu.clone(), host: cpu.model }.into());
        }
        if let Some(missing) = cpu.missing_flags(&self.host_cpu_flags) {
            return Err(Incompatibility::CpuFlags(missing).into());
        }
        if self.agent_protocol > smolder_proto::VERSION {
            return Err(Incompatibility::AgentTooNew.into());
        }
        Ok(())
    }
}
