//! The `[paths]`, `[limits]` and `[timeouts]` sections of the configuration file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use crate::units::{GIB, Size, Span};

/// Where the programs are that a guest is made of.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    /// The Firecracker program.
    pub firecracker: PathBuf,
    /// Firecracker's jailer.
    pub jailer: PathBuf,
    /// The guest's kernel.
    pub kernel: PathBuf,
    /// The guest's initramfs, which holds the guest agent.
    pub initramfs: PathBuf,
    /// The disk that holds all modules of the guest's kernel.
    pub modules: PathBuf,
}

impl Paths {
    /// The directory, under the installation's prefix, in which `smolder install` puts these files.
    pub const HOME: &str = "lib/smolder";

    /// Returns the paths that the files have in the directory `home`.
    pub fn in_dir(home: &Path) -> Self {
        Self {
            firecracker: home.join("firecracker"),
            jailer: home.join("jailer"),
            kernel: home.join("vmlinux"),
            initramfs: home.join("initramfs"),
            modules: home.join("modules.erofs"),
        }
    }
}

impl Default for Paths {
    fn default() -> Self {
        Self::in_dir(&crate::installation::prefix().join(Self::HOME))
    }
}

/// The operator's upper bounds, which no annotation, image or import can exceed.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The most vCPUs of one guest.
    pub cpus: u8,
    /// The most memory of one guest.
    pub memory: Size,
    /// The size of the largest tmpfs that a snapshot label may ask the snapshotter to mount on the host.
    pub host_upper_size: Size,
    /// The size of the largest upper that is on a writable disk, or that spills to one.
    pub disk_upper_size: Size,
    /// The size of the largest layer, uncompressed.
    pub layer_size: Size,
    /// The most files, directories and other entries in one image.
    pub image_entries: u32,
    /// The most templates that are kept. The least recently used is removed first.
    pub templates: u16,
    /// The most that one import may unpack to.
    pub import_size: Size,
    /// The most disk space that all checkpoints together may take.
    pub checkpoints: Option<Size>,
}

impl Limits {
    /// The most vCPUs that Firecracker can give a guest.
    const MAX_CPUS: u8 = 32;

    /// Fails, with the rule that is broken, if a limit is out of range.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !(1..=Self::MAX_CPUS).contains(&self.cpus) {
            return Err("limits.cpus must be from 1 to 32");
        }
        if self.memory > Size(512 * GIB) {
            return Err("limits.memory must be at most 512 GiB");
        }
        if self.disk_upper_size > Size(1024 * GIB) {
            return Err("limits.disk_upper_size must be at most 1 TiB");
        }
        if self.templates == 0 {
            return Err("limits.templates must be at least 1");
        }
        Ok(())
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            cpus: Self::MAX_CPUS,
            memory: Size(32 * GIB),
            host_upper_size: Size(8 * GIB),
            disk_upper_size: Size(64 * GIB),
            layer_size: Size(32 * GIB),
            image_entries: 2_000_000,
            templates: 16,
            import_size: Size(128 * GIB),
            checkpoints: None,
        }
    }
}

/// How long the shim waits for a guest or for Firecracker.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// The time that a template's guest has to boot.
    pub boot: Span,
    /// The time that the guest agent has to answer a request.
    pub guest: Span,
    /// The time that Firecracker has to write a snapshot, and that a guest has to send its upper.
    pub snapshot: Span,
}

impl Timeouts {
    /// Fails, with the rule that is broken, if a timeout is out of range.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
        if [self.boot, self.guest, self.snapshot].iter().any(|timeout| !allowed.contains(&timeout.0)) {
            return Err("timeouts must be from 1ms to 24h");
        }
        Ok(())
    }
}

impl Default for Timeouts {
    fn default() -> Self {
        let seconds = |count| Span(Duration::from_secs(count));
        Self { boot: seconds(60), guest: seconds(20), snapshot: seconds(600) }
    }
}
