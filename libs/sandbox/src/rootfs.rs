//! Finds a container's image disk and containerd snapshot from the mounts that containerd passes to Create.
//! The sandbox only reads the mounts' options, and never mounts them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_store::layout::snapshot;

use crate::error::{Context, Error, Result};

/// One mount of a container's root filesystem, as containerd describes it.
#[derive(Clone, Debug, Default)]
pub struct Mount {
    /// The filesystem type, or `bind`.
    pub kind: String,
    /// What is mounted.
    pub source: String,
    /// Where it is mounted within the root filesystem. This is empty for the root itself.
    pub target: String,
    /// The mount options.
    pub options: Vec<String>,
}

/// Where a container's files are on the host.
#[derive(Clone, Default)]
pub(crate) struct Rootfs {
    /// The directory of the container's containerd snapshot.
    pub snapshot_dir: PathBuf,
    /// The image's EROFS disk.
    pub image_disk: PathBuf,
    /// The containerd snapshot's upper directory, which holds what programs on the host have written. A
    /// read-only containerd snapshot has none.
    pub host_upper: Option<PathBuf>,
    /// The owner and mode of the container's root directory.
    pub root: smolder_proto::Root,
}

impl Rootfs {
    /// Reads `mounts`, which must come from Smolder's snapshotter with its store in `store_root`.
    pub fn locate(mounts: &[Mount], store_root: &Path) -> Result<Self> {
        let foreign = || {
            Error::Invalid(format!(
                "the root filesystem is not an image from the smolder snapshotter in {}; \
                 create the container with --snapshotter smolder",
                store_root.display()
            ))
        };
        let [mount] = mounts else { return Err(foreign()) };
        let option = |name| mount.options.iter().find_map(|option| option.strip_prefix(name));
        let (lowers, upper) = match mount.kind.as_str() {
            "overlay" => (option("lowerdir=").ok_or_else(foreign)?, option("upperdir=").map(Path::new)),
            "bind" => (&*mount.source, None),
            _ => return Err(foreign()),
        };
        // The image is the last lower directory. A saved upper may come before it.
        let image = Path::new(lowers.rsplit_once(':').map_or(lowers, |(_, image)| image));
        let snapshot_dir = image.parent().ok_or_else(foreign)?;
        if !image.ends_with(snapshot::LOWER) || snapshot_dir.parent() != Some(&store_root.join(snapshot::ALL))
        {
            return Err(foreign());
        }

        let top = fs::metadata(upper.unwrap_or(image)).context("read the snapshot")?;
        Ok(Self {
            snapshot_dir: snapshot_dir.into(),
            image_disk: fs::canonicalize(snapshot_dir.join(snapshot::DISK))
                .context("find the image's disk")?,
            host_upper: upper.map(Into::into),
            root: smolder_proto::Root {
                uid: top.uid(),
                gid: top.gid(),
                mode: top.mode() & 0o7777,
                ..Default::default()
            },
        })
    }

    /// Returns the image's name in the store, which is derived from the content of its layers.
    pub fn image_name(&self) -> String {
        self.image_disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into()
    }
}
