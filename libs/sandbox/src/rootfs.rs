//! Finds a container's image disk, and the directory for its saved files, from what containerd passes to Create.
//!
//! The mounts of Smolder's own snapshotter name both. Any other root filesystem is converted first.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use smolder_config::Config;
pub use smolder_rootfs::Mount;
use smolder_rootfs::{ConvertedRoot, HostRoot, Owner};
use smolder_store::layout::snapshot;
use smolder_upper::{DirSource, Source};

use crate::error::{Context, Error, Result};
use crate::request::CreateRequest;

/// A symbolic link in the bundle to the directory of a converted root filesystem, for the shim's `delete` command.
pub(crate) const CONVERTED_LINK: &str = "smolder-converted";

/// Where a container's files are on the host.
#[derive(Clone, Default)]
pub(crate) struct Rootfs {
    /// The directory of the container's containerd snapshot, or the one that a converted root filesystem has in its place.
    pub snapshot_dir: PathBuf,
    /// The image's EROFS disk.
    pub image_disk: PathBuf,
    /// Where programs on the host write the container's files. A read-only root filesystem has no such place.
    pub host_upper: Option<HostUpper>,
    /// The owner and mode of the container's root directory.
    pub root: smolder_proto::Root,
    /// A converted root filesystem, which stays in the cache while this value exists.
    pub converted: Option<Arc<ConvertedRoot>>,
}

/// The part of a container's root filesystem that programs on the host write to.
#[derive(Clone)]
pub(crate) enum HostUpper {
    /// The upper directory of one of Smolder's own containerd snapshots, which holds only the host's writes.
    Own(PathBuf),
    /// Any other root filesystem, to which the guest's changes are written back.
    Converted(Arc<ConvertedRoot>),
}

impl HostUpper {
    /// Returns the contents of the upper directory of one of Smolder's own containerd snapshots, if it has any.
    pub fn own_writes(dir: &Path) -> io::Result<Option<Box<dyn Source>>> {
        if fs::read_dir(dir)?.next().is_none() {
            return Ok(None);
        }
        Ok(Some(Box::new(DirSource::open(dir)?)))
    }

    /// Stops counting the files that are there now as the host's writes. This blocks.
    pub fn discard_writes(&self) -> io::Result<()> {
        match self {
            Self::Own(dir) => smolder_upper::remove_contents(dir),
            Self::Converted(root) => root.accept_host_writes(),
        }
    }
}

impl Rootfs {
    /// Reads `mounts`, or returns `None` if they do not come from Smolder's snapshotter with its store in `store_root`.
    pub fn of_own_snapshot(mounts: &[Mount], store_root: &Path) -> Result<Option<Self>> {
        let Some((image, upper)) = own_directories(mounts, store_root) else { return Ok(None) };
        let top = fs::metadata(upper.unwrap_or(image)).context("read the snapshot")?;
        let host_upper = upper.map(|upper| HostUpper::Own(upper.into()));
        Self::new(image.with_file_name(""), &top, host_upper).map(Some)
    }

    /// Converts the root filesystem in the request's mounts, or else the spec's `root`.
    pub fn convert(
        config: &Config,
        request: &CreateRequest,
        root: &oci_spec::runtime::Root,
        owner: Owner,
    ) -> Result<Self> {
        let bundle = Path::new(&request.bundle);
        let open = || {
            let host_root = match &request.rootfs[..] {
                [] if owner.docker_dir.is_some() => HostRoot::of_docker(&bundle.join(root.path())),
                [] => HostRoot::of_directory(&bundle.join(root.path()), root.readonly() != Some(true)),
                mounts => HostRoot::of_mounts(mounts),
            };
            ConvertedRoot::open(config, host_root?, owner)
        };
        let converted = Arc::new(open().map_err(|error| match error {
            smolder_rootfs::Error::Unsupported(feature) => Error::Unsupported(feature.into()),
            error => Error::Host("convert the root filesystem".into(), error.into()),
        })?);
        let link = bundle.join(CONVERTED_LINK);
        smolder_store::ignore_not_found(fs::remove_file(&link))
            .and_then(|()| std::os::unix::fs::symlink(converted.dir(), link))
            .context("write to the bundle")?;

        let is_writable = converted.record().root.is_writable();
        let top = if is_writable {
            // The last task may have been lost before it could write its changes back.
            if let Err(error) = converted.write_back() {
                tracing::warn!("cannot write the container's files back to its root filesystem: {error}");
            }
            converted.open_written_dir().and_then(|dir| dir.metadata())
        } else {
            converted.dir().join(snapshot::LOWER).metadata()
        };
        let host_upper = is_writable.then(|| HostUpper::Converted(Arc::clone(&converted)));
        let rootfs =
            Self::new(converted.dir().into(), &top.context("read the root filesystem")?, host_upper)?;
        Ok(Self { converted: Some(converted), ..rootfs })
    }

    fn new(snapshot_dir: PathBuf, top: &fs::Metadata, host_upper: Option<HostUpper>) -> Result<Self> {
        Ok(Self {
            image_disk: fs::canonicalize(snapshot_dir.join(snapshot::DISK))
                .context("find the image's disk")?,
            snapshot_dir: snapshot_dir.components().collect(),
            host_upper,
            root: smolder_proto::Root {
                uid: top.uid(),
                gid: top.gid(),
                mode: top.mode() & 0o7777,
                ..Default::default()
            },
            converted: None,
        })
    }

    /// Returns the image's name in the store, which is derived from the content of its layers.
    pub fn image_name(&self) -> String {
        self.image_disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into()
    }
}

/// Returns the image's directory and the upper directory, if `mounts` come from Smolder's snapshotter.
fn own_directories<'a>(mounts: &'a [Mount], store_root: &Path) -> Option<(&'a Path, Option<&'a Path>)> {
    let [mount] = mounts else { return None };
    let option = |name| mount.options.iter().find_map(|option| option.strip_prefix(name));
    let (lowers, upper) = match mount.kind.as_str() {
        "overlay" => (option("lowerdir=")?, option("upperdir=").map(Path::new)),
        "bind" => (&*mount.source, None),
        _ => return None,
    };
    // The image is the last lower directory. A saved upper may come before it.
    let image = Path::new(lowers.rsplit_once(':').map_or(lowers, |(_, image)| image));
    let is_own =
        image.ends_with(snapshot::LOWER) && image.ancestors().nth(2)? == store_root.join(snapshot::ALL);
    is_own.then_some((image, upper))
}
