//! The bodies of the API requests that Smolder sends. Their names and fields follow Firecracker's
//! `firecracker.yaml`. Every path is relative to the root of the jail.

use serde::Serialize;

use crate::Version;

/// The guest's vCPUs and memory.
#[derive(Serialize)]
pub struct MachineConfiguration<'a> {
    /// The name of a built-in CPU template.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_template: Option<&'a str>,
    /// The number of vCPUs.
    pub vcpu_count: u8,
    /// The size of the guest's memory.
    pub mem_size_mib: u32,
    /// Whether Firecracker records which pages change, which diff snapshots need.
    pub track_dirty_pages: bool,
}

/// The kernel that a new guest boots.
#[derive(Serialize)]
pub struct BootSource<'a> {
    /// The uncompressed kernel.
    pub kernel_image_path: &'a str,
    /// The initramfs.
    pub initrd_path: &'a str,
    /// The kernel's command line.
    pub boot_args: &'a str,
}

/// A block device. Firecracker calls it a drive, and the rest of Smolder calls it a disk.
#[derive(Serialize)]
pub struct Drive<'a> {
    drive_id: &'a str,
    path_on_host: &'a str,
    is_root_device: bool,
    is_read_only: bool,
    cache_type: CacheType,
}

#[derive(Serialize)]
enum CacheType {
    Unsafe,
    Writeback,
}

impl<'a> Drive<'a> {
    /// Describes a read-only device for the file `name`, which is also the device's ID.
    pub fn read_only(name: &'a str) -> Self {
        Self { is_read_only: true, cache_type: CacheType::Unsafe, ..Self::writable(name) }
    }

    /// Describes a writable device for the file `name`, which is also the device's ID. Its cache type is
    /// `Writeback`, because the default type ignores the guest's flushes.
    pub fn writable(name: &'a str) -> Self {
        Self {
            drive_id: name,
            path_on_host: name,
            is_root_device: false,
            is_read_only: false,
            cache_type: CacheType::Writeback,
        }
    }

    pub(crate) fn id(&self) -> &str {
        self.drive_id
    }
}

/// A change to a block device of a running VM. A field that is `None` stays as it is.
#[derive(Serialize)]
pub(crate) struct PartialDrive<'a> {
    pub drive_id: &'a str,
    pub path_on_host: Option<&'a str>,
    pub rate_limiter: Option<RateLimiter>,
}

/// A change to a NIC of a running VM.
#[derive(Serialize)]
pub(crate) struct PartialNetworkInterface<'a> {
    pub iface_id: &'a str,
    pub rx_rate_limiter: RateLimiter,
    pub tx_rate_limiter: RateLimiter,
}

/// The limits on a device's rates. The default has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct RateLimiter {
    /// The limit on bytes.
    pub bandwidth: TokenBucket,
    /// The limit on requests or frames.
    pub ops: TokenBucket,
}

/// A limit on one rate. The default has no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct TokenBucket {
    /// How many tokens the bucket holds.
    pub size: u64,
    /// The milliseconds in which an empty bucket fills.
    pub refill_time: u64,
}

/// A NIC of the guest.
#[derive(Serialize)]
pub struct NetworkInterface<'a> {
    /// The NIC's ID.
    pub iface_id: &'a str,
    /// The name of the tap that carries the NIC's traffic.
    pub host_dev_name: &'a str,
}

/// The guest's balloon.
#[derive(Serialize)]
pub struct Balloon {
    /// How much memory the guest is to put in the balloon.
    pub amount_mib: u32,
    /// Whether the guest takes memory out of the balloon before it kills a process for lack of memory.
    pub deflate_on_oom: bool,
}

#[derive(Serialize)]
pub(crate) struct BalloonUpdate {
    pub amount_mib: u32,
}

/// The guest's vsock device.
#[derive(Serialize)]
pub struct Vsock<'a> {
    /// The guest's vsock address.
    pub guest_cid: u32,
    /// The prefix of the Unix sockets on the host. A connection from the guest to port N goes to `PREFIX_N`.
    pub uds_path: &'a str,
}

#[derive(Serialize)]
#[serde(tag = "action_type")]
pub(crate) enum InstanceAction {
    InstanceStart,
}

/// Whether the vCPUs run.
#[derive(Serialize)]
#[serde(tag = "state")]
pub enum VmState {
    /// The vCPUs are stopped, as they must be for a snapshot.
    Paused,
    /// The vCPUs run.
    Resumed,
}

/// Which pages a snapshot writes.
#[derive(Clone, Copy, Serialize)]
pub enum SnapshotType {
    /// Every page is written.
    Full,
    /// Only the pages that have changed since the last snapshot are written. The rest of the file stays as it is.
    Diff,
}

/// A request to write a snapshot of a paused VM.
#[derive(Serialize)]
pub struct SnapshotCreateParams<'a> {
    /// Which pages are written.
    pub snapshot_type: SnapshotType,
    /// The file for the state of the vCPUs and devices.
    pub snapshot_path: &'a str,
    /// The file for the guest's memory.
    pub mem_file_path: &'a str,
}

/// A request to load a snapshot into a new Firecracker process.
#[derive(Serialize)]
pub struct SnapshotLoadParams<'a> {
    snapshot_path: &'a str,
    mem_backend: MemoryBackend<'a>,
    #[serde(flatten)]
    dirty_page_tracking: DirtyPageTracking,
    resume_vm: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    clock_realtime: bool,
}

/// Where a restored guest's memory comes from.
#[derive(Clone, Copy, Serialize)]
#[serde(tag = "backend_type", content = "backend_path")]
pub enum MemoryBackend<'a> {
    /// Firecracker maps this file privately.
    File(&'a str),
    /// The process that listens on this socket gives Firecracker each page when it is first touched.
    Uffd(&'a str),
}

/// The field that turns dirty page tracking on was renamed, and Firecracker refuses fields that it does not know.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum DirtyPageTracking {
    EnableDiffSnapshots(bool),
    TrackDirtyPages(bool),
}

impl<'a> SnapshotLoadParams<'a> {
    /// Describes a load that resumes the VM at once, with dirty page tracking on, in the form that `version` takes.
    pub fn new(version: Version, snapshot_path: &'a str, mem_backend: MemoryBackend<'a>) -> Self {
        let dirty_page_tracking = if version.has_track_dirty_pages_on_load() {
            DirtyPageTracking::TrackDirtyPages(true)
        } else {
            DirtyPageTracking::EnableDiffSnapshots(true)
        };
        Self { snapshot_path, mem_backend, dirty_page_tracking, resume_vm: true, clock_realtime: false }
    }

    /// Sets whether the VM runs after the load.
    #[must_use]
    pub fn resuming(self, resume_vm: bool) -> Self {
        Self { resume_vm, ..self }
    }

    /// Sets whether the guest's clocks are advanced by the time since the snapshot. Only a release that
    /// [has the field](Version::has_clock_realtime) can be asked for that.
    #[must_use]
    pub fn advancing_clock(self, clock_realtime: bool) -> Self {
        Self { clock_realtime, ..self }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{json, to_value};

    use super::*;

    #[test]
    fn a_load_names_dirty_page_tracking_as_its_release_does() {
        for (version, field) in
            [(Version(1, 12, 1), "enable_diff_snapshots"), (Version(1, 13, 0), "track_dirty_pages")]
        {
            let expected = json!({
                "snapshot_path": "state",
                "mem_backend": {"backend_type": "File", "backend_path": "memory"},
                field: true,
                "resume_vm": true,
            });
            let params = SnapshotLoadParams::new(version, "state", MemoryBackend::File("memory"));
            assert_eq!(to_value(params).unwrap(), expected);
        }
    }
}
