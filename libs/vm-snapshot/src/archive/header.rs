//! The header of an export, and the checks that need nothing but the header.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smolder_config::{Config, Settings, Size};
use smolder_firecracker::Version;

use super::format::damaged;
use crate::checkpoint::Checkpoint;
use crate::cpu::Cpu;
use crate::error::Incompatibility;
use crate::files::MODULES;
use crate::manifest::{MIN_SPILL_BYTES, Manifest, ManifestVersion, host_kernel};
use crate::memory::PageMap;
use crate::pod_state::PodState;
use crate::record::Record;

/// The most devices that a guest can have. Firecracker has no interrupts for more.
const MAX_DEVICES: usize = 17;
/// The modules of a distribution's largest kernel take about half of this.
const MAX_MODULES_BYTES: u64 = 2 << 30;

/// The description of an exported checkpoint.
#[derive(Serialize, Deserialize)]
pub struct Header {
    /// The checkpoint's name, which is empty if it had none.
    pub name: String,
    /// The checkpoint's record.
    pub record: Record,
    pub(super) manifest: Manifest,
    pub(super) map: PageMap,
    /// The digest of the image disk, which the export does not hold.
    pub(super) disk_sha256: String,
    /// The most bytes that all the runs of pages come to.
    pub page_bytes: u64,
    /// The length of each writable disk.
    #[serde(rename = "stores")]
    pub(super) writable_disk_bytes: Vec<u64>,
    /// The length of the spill file, if the checkpoint has one. Its runs follow those of the writable disks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) spill_bytes: Option<u64>,
    /// The length of the disk of kernel modules, if the guest has one. Its runs follow those of the spill file.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) modules_bytes: Option<u64>,
    /// The digest of the disk of kernel modules, by which an importer knows that it has that disk already.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) modules_sha256: Option<String>,
    /// For a pod, the length of the sandbox container's image disk, and then that of each archive. The export holds that disk
    /// because users do not choose its image, which differs from node to node.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) pod_file_bytes: Vec<u64>,
    /// The length of the file server's state, if that is sent as runs. A state with the data of deleted files can be of any size.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) shares_state_bytes: Option<u64>,
}

/// The one field that is read of a header before the others, which a header that is too old may lack.
#[derive(Deserialize)]
struct HeaderVersion {
    manifest: ManifestVersion,
}

impl Header {
    /// Parses an untrusted header, and checks the numbers that an import goes by.
    pub(super) fn parse(json: &[u8]) -> io::Result<Self> {
        serde_json::from_slice::<HeaderVersion>(json).map_err(damaged)?.manifest.check()?;
        let header: Self = serde_json::from_slice(json).map_err(damaged)?;
        if !header.is_in_range() {
            return Err(damaged("its header is out of range"));
        }
        Ok(header)
    }

    fn is_in_range(&self) -> bool {
        let manifest = &self.manifest;
        let disks = &self.writable_disk_bytes;
        let optional_files = [self.spill_bytes, self.modules_bytes, self.shares_state_bytes];
        let all_disks = || disks.iter().chain(optional_files.iter().flatten()).chain(&self.pod_file_bytes);
        self.has_valid_pod()
            && manifest.nics <= MAX_DEVICES
            && disks.len() == manifest.writable_disks as usize
            && disks.len() <= MAX_DEVICES
            && manifest.has_modules == self.modules_bytes.is_some()
            && self.modules_bytes <= Some(MAX_MODULES_BYTES)
            // The checks of the disks come first, so that their sum cannot overflow.
            && all_disks().all(|&bytes| bytes <= smolder_store::disk::MAX_BYTES)
            && self.page_bytes <= manifest.memory_bytes() + all_disks().sum::<u64>()
    }

    fn has_valid_pod(&self) -> bool {
        let guest = &self.record.guest;
        let slots = self.manifest.pod_slots;
        let (numbers, archives) = match (&guest.pod_container, &guest.pod_state) {
            (None, None) => return slots == 0 && self.pod_file_bytes.is_empty(),
            (Some(container), None) => (vec![container.number], 0),
            (None, Some(state)) => {
                (state.containers.iter().map(|container| container.number).collect(), state.archives)
            }
            (Some(_), Some(_)) => return false,
        };
        slots as usize <= MAX_DEVICES
            && numbers.iter().all(|number| (1..=slots).contains(number))
            && BTreeSet::from_iter(&numbers).len() == numbers.len()
            && archives <= PodState::MAX_ARCHIVES
            && self.pod_file_bytes.len() == 1 + archives as usize
    }

    /// Returns the size of the guest's memory.
    pub fn memory_bytes(&self) -> u64 {
        self.manifest.memory_bytes()
    }

    /// Links this host's disk of kernel modules into `temporary` if it equals the checkpoint's. The result is then the position of
    /// that disk among the frame's files, and [`Reader::unpack`](super::Reader::unpack) does not need its runs.
    pub fn share_modules(&self, temporary: &Checkpoint, config: &Config) -> io::Result<Option<usize>> {
        let Some(wanted) = self.modules_sha256.as_ref().filter(|_| self.manifest.has_modules) else {
            return Ok(None);
        };
        let link = temporary.files.path(MODULES);
        if crate::modules::link(&config.paths.modules, &config.root, &link).is_err() {
            return Ok(None);
        }
        if disk_sha256(&File::open(&link)?)? != *wanted {
            return std::fs::remove_file(link).map(|()| None);
        }
        Ok(Some(1 + self.writable_disk_bytes.len() + usize::from(self.spill_bytes.is_some())))
    }

    /// Returns each reason why this host cannot load the checkpoint. `disk` is the host's own disk of the
    /// checkpoint's image, if it has one. With `any_kernel`, another series of host kernel is no reason.
    pub fn mismatches(
        &self,
        config: &Config,
        disk: Option<&Path>,
        any_kernel: bool,
    ) -> io::Result<Vec<String>> {
        let mut found = self.host_mismatches(config, any_kernel)?;
        // The images of a pod state are checked as the next pod's containers are created.
        if self.record.guest.pod_state.is_none() {
            found.extend(self.image_mismatch(disk)?);
        }
        found.extend(self.exceeded_limits(config));
        Ok(found)
    }

    /// Compares the host's CPU, Firecracker, kernel and release with those that the checkpoint needs.
    fn host_mismatches(&self, config: &Config, any_kernel: bool) -> io::Result<Vec<String>> {
        let manifest = &self.manifest;
        let mut found = Vec::new();

        let cpu = Cpu::of_host()?;
        if !manifest.fits_cpu_model(&cpu.model) {
            found.push(format!(
                "it needs the CPU model {:.60?}, and this host has {:?}",
                manifest.host_cpu, cpu.model
            ));
        } else if let Some(missing) = cpu.missing_flags(&manifest.host_cpu_flags) {
            found.push(Incompatibility::CpuFlags(missing).to_string());
        }
        let firecracker = Version::of(&config.paths.firecracker).map_err(io::Error::other)?;
        if !firecracker.loads_snapshots_of(manifest.firecracker)
            || firecracker.corrupts_diffs(manifest.memory_mib)
        {
            found.push(format!(
                "it needs Firecracker {}, and this host has {firecracker}",
                manifest.firecracker
            ));
        }
        let kernel = host_kernel();
        if !any_kernel && kernel_series(&manifest.host_kernel) != kernel_series(&kernel) {
            found.push(format!(
                "it was made under the host kernel {:.60?}, and this host has {kernel:?}",
                manifest.host_kernel
            ));
        }
        if manifest.agent_protocol > smolder_proto::VERSION {
            found.push("it needs a later release of Smolder".into());
        }
        Ok(found)
    }

    fn image_mismatch(&self, disk: Option<&Path>) -> io::Result<Option<String>> {
        let image = &self.record.image;
        let Some(disk) = disk else {
            return Ok(Some(format!(
                "it needs the image {:.200?} with the layers {:.80?}; pull that with --snapshotter {}",
                image.reference,
                image.chain,
                image.snapshotter().escape_debug()
            )));
        };
        let differs = disk_sha256(&File::open(disk)?)? != self.disk_sha256;
        Ok(differs.then(|| format!("its image {:.200?} differs from this host's", image.reference)))
    }

    fn exceeded_limits(&self, config: &Config) -> Vec<String> {
        let mut found = Vec::new();
        if let Err(error) = Settings::default().check_vm_size(config, &self.record.vm_size(&self.manifest)) {
            found.push(error.to_string());
        }
        let vm_size = self.record.vm_size(&self.manifest);
        if found.is_empty()
            && self.spill_bytes
                > Some(config.limits.disk_upper_size.0 + 2 * self.manifest.memory_bytes() + MIN_SPILL_BYTES)
        {
            found.push(format!("its spill file is too large for an upper of {}", vm_size.upper.size));
        }
        // The record only claims a size for the upper. This is the length of the file that the guest gets.
        let limit = config.limits.disk_upper_size;
        if self.record.guest.upper_is_on_disk
            && let Some(upper) = self.writable_disk_bytes.first().copied().map(Size)
            && upper > limit
        {
            found.push(format!("its upper's disk has {upper}, and limits.disk_upper_size is {limit}"));
        }
        found
    }
}

/// Returns the SHA-256 of a disk that has just been opened, in hexadecimal.
pub fn disk_sha256(disk: &File) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 18, disk);
    let mut hash = Sha256::new();
    while let bytes @ [_, ..] = reader.fill_buf()? {
        hash.update(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
    Ok(hex::encode(hash.finalize()))
}

/// Returns the first two numbers of a kernel's release: `6` and `12` for `6.12.48+deb13-amd64`.
fn kernel_series(release: &str) -> Vec<&str> {
    release.split('.').take(2).collect()
}
