//! Finds the image's disk from the mounts that containerd passes on. The shim never mounts them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use containerd_shim::protos::api::Mount;
use smolder_store::layout::snapshot;

use crate::error::{Context, Error, Result};

pub struct Rootfs {
    pub disk: PathBuf,
    /// Where this container's sandboxes keep their files.
    pub sandboxes: PathBuf,
    /// The owner and mode of the root directory.
    pub root: smolder_proto::Root,
    /// `None` for a view.
    pub writable: Option<Writable>,
}

/// An active snapshot.
#[derive(Clone)]
pub struct Writable {
    pub dir: PathBuf,
    /// What has been written to it on the host.
    pub upper: PathBuf,
}

impl Rootfs {
    /// It follows from the content of the image's layers.
    pub fn disk_name(&self) -> String {
        self.disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into()
    }
}

pub fn locate(mounts: &[Mount], store: &Path) -> Result<Rootfs> {
    let foreign = || {
        Error::Invalid(format!(
            "the root filesystem is not an image from the smolder snapshotter in {}; \
             create the container with --snapshotter smolder",
            store.display()
        ))
    };
    let [mount] = mounts else { return Err(foreign()) };
    let option = |name| mount.options.iter().find_map(|option| option.strip_prefix(name));
    let (lower, upper) = match mount.type_.as_str() {
        "overlay" => (option("lowerdir=").ok_or_else(foreign)?, option("upperdir=").map(Path::new)),
        "bind" => (&*mount.source, None),
        _ => return Err(foreign()),
    };
    // A saved upper may lie above the image.
    let lower = Path::new(lower.rsplit_once(':').map_or(lower, |(_, image)| image));
    let folder = lower.parent().filter(|folder| folder.parent() == Some(&store.join(snapshot::ALL)));
    let folder = folder.filter(|_| lower.ends_with(snapshot::LOWER)).ok_or_else(foreign)?;

    let top = fs::metadata(upper.unwrap_or(lower)).context("read the snapshot")?;
    Ok(Rootfs {
        disk: fs::canonicalize(folder.join(snapshot::DISK)).context("find the image's disk")?,
        sandboxes: folder.join(snapshot::SANDBOXES),
        root: smolder_proto::Root {
            uid: top.uid(),
            gid: top.gid(),
            mode: top.mode() & 0o7777,
            ..Default::default()
        },
        writable: upper.map(|upper| Writable { dir: folder.into(), upper: upper.into() }),
    })
}
