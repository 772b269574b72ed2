//! The disk space that Smolder uses.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NOFOLLOW, O_NONBLOCK};
use serde::Serialize;
use smolder_config::Config;
use smolder_sparse::UsageCounter;
use smolder_store::layout::{converted, snapshot, store};
use smolder_store::reserve::Reserve;

use crate::error::{Context, Result, require_root};

/// Disk space by kind. A block that several kinds share counts for the first of them.
#[derive(Debug, Serialize)]
pub struct DiskUsage {
    /// The space of layers' blobs and images' disks.
    pub image_bytes: u64,
    /// The space of checkpoints, as `limits.checkpoints` counts it.
    pub checkpoint_bytes: u64,
    /// The value of `limits.checkpoints`.
    pub checkpoint_limit_bytes: Option<u64>,
    /// The space of templates.
    pub template_bytes: u64,
    /// The space of volumes.
    pub volume_bytes: u64,
    /// The space of containers' files and VM snapshots, and of pod states.
    pub container_bytes: u64,
    /// The space that is left for all of these.
    pub free_bytes: u64,
}

/// Measures the disk space of all namespaces.
pub fn measure(config: &Config) -> Result<DiskUsage> {
    require_root()?;
    let root = &config.root;
    let free_bytes =
        Reserve::new(config).free_bytes().context(format_args!("cannot open {}", root.display()))?;
    let device = root.metadata()?.dev();
    let mut counter = UsageCounter::default();
    let mut add = |directory: PathBuf| add_tree(&directory, device, &mut counter);
    // Images must be counted first and checkpoints second. Only that order gives checkpoints the size that
    // `limits.checkpoints` is compared with.
    let mut image_bytes = 0;
    for store in [root.clone(), root.join(converted::ALL)] {
        image_bytes += add(store.join(store::BLOBS))? + add(store.join(store::IMAGES))?;
    }
    Ok(DiskUsage {
        image_bytes,
        checkpoint_bytes: add(config.checkpoints())?,
        checkpoint_limit_bytes: config.limits.checkpoints.map(|limit| limit.0),
        template_bytes: add(root.join(store::TEMPLATES))?,
        volume_bytes: add(config.volumes())?,
        container_bytes: add(root.join(snapshot::ALL))?
            + add(root.join(converted::CONTAINERS))?
            + add(root.join(store::STATES))?,
        free_bytes,
    })
}

/// Returns the space that the files under `root` add to `counter`.
///
/// Other devices are skipped, because images are mounted in the store. So are files that vanish meanwhile.
fn add_tree(root: &Path, device: u64, counter: &mut UsageCounter) -> io::Result<u64> {
    let mut bytes = 0;
    let mut directories = vec![root.to_owned()];
    while let Some(directory) = directories.pop() {
        for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
            let Some(metadata) = entry.metadata().ok().filter(|metadata| metadata.dev() == device) else {
                continue;
            };
            if metadata.is_dir() {
                directories.push(entry.path());
            } else if metadata.is_file()
                && let Ok(file) =
                    File::options().read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(entry.path())
            {
                bytes += counter.add(&file)?;
            }
        }
    }
    Ok(bytes)
}
