//! The mount that shows a snapshot: a plain overlay or bind, which any client can make.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

use smolder_config::{Size, Upper};
use smolder_store::layout::{snapshot, store};

use super::error::{Doing, Error, Result};
use super::record::{Labels, Record, State, Tmpfs};
use super::{Store, host_mount, saved};

const OWN_LABELS: &str = "containerd.io/snapshot/smolder.";

#[derive(Debug, PartialEq, Eq)]
pub enum Mount {
    Bind {
        source: PathBuf,
        writable: bool,
    },
    /// The saved upper of a guest, if there is one, lies between the other two.
    Overlay {
        lower: PathBuf,
        saved: Option<PathBuf>,
        upper: PathBuf,
        work: PathBuf,
    },
}

impl Store {
    /// The mounts of a snapshot that show all that its guest has written so far.
    pub fn current_mounts(&self, key: &str) -> Result<Mount> {
        saved::refresh(&self.layout.snapshot(self.stat(key)?.id))?;
        self.mounts(key)
    }

    /// Also puts in place whatever the mount needs and a crash or a reboot may have taken away.
    pub fn mounts(&self, key: &str) -> Result<Mount> {
        let folder = self.layout.snapshot(self.stat(key)?.id);
        let _turn = self.turns.take(&folder.to_string_lossy());
        let record = self.stat(key)?;
        if record.is_committed() {
            return Err(Error::WrongState(key.into(), "is committed, and has no mounts"));
        }
        let lower = self.lower(&record, &folder)?;
        if let (State::View, Some(lower)) = (&record.state, &lower) {
            return Ok(Mount::Bind { source: lower.clone(), writable: false });
        }
        let (upper, work) = self.writable(&record, lower.as_deref())?;
        Ok(match lower {
            Some(lower) => Mount::Overlay { lower, saved: saved::mount(&folder)?, upper, work },
            None => Mount::Bind { source: upper, writable: record.state != State::View },
        })
    }

    fn lower(&self, record: &Record, folder: &Path) -> Result<Option<PathBuf>> {
        if let Some(name) = record.mounted_image() {
            let image = self.mount_image(name, record)?;
            for (target, link) in [(image.disk, snapshot::DISK), (image.mount, snapshot::LOWER)] {
                // Relative, so that the store can be moved.
                let relative = Path::new("../..")
                    .join(store::IMAGES)
                    .join(name)
                    .join(target.file_name().unwrap_or_default());
                match symlink(relative, folder.join(link)) {
                    Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                    linked => linked.doing("link the image into", folder)?,
                }
            }
            return Ok(Some(folder.join(snapshot::LOWER)));
        }
        if record.parent.is_none() {
            return Ok(None);
        }
        // containerd's own differ extracts into the upper, and looks in the lower only for a
        // directory that the layer omits. A file there makes that case fail, with this name in the
        // message, where an empty folder would silently give the directory wrong attributes.
        let stand_in = folder.join("this-layer-needs-the-smolder-differ");
        File::create(&stand_in).doing("create", &stand_in)?;
        Ok(Some(stand_in))
    }

    fn writable(&self, record: &Record, lower: Option<&Path>) -> Result<(PathBuf, PathBuf)> {
        let (writable, upper) = (self.layout.writable(record.id), self.layout.upper(record.id));
        let work = writable.join("work");
        fs::create_dir_all(&writable).doing("create", &writable)?;
        if let State::Active(Some(tmpfs)) = record.state
            && !host_mount::is_mounted(&writable).doing("inspect", &writable)?
        {
            host_mount::tmpfs(&writable, tmpfs).doing("mount a tmpfs on", &writable)?;
        }
        // The work directory comes last, so it shows that the upper is complete.
        if !work.exists() {
            let make = || {
                fs::create_dir_all(&upper)?;
                fs::set_permissions(&upper, Permissions::from_mode(0o755))?;
                if let Some(root) = lower.map(fs::metadata).transpose()? {
                    chown(&upper, Some(root.uid()), Some(root.gid()))?;
                }
                fs::create_dir(&work)
            };
            make().doing("create", &upper)?;
        }
        Ok((upper, work))
    }
}

/// Under Kubernetes these labels come from the pod, so they are bounded like annotations.
pub fn tmpfs_from_labels(labels: &Labels, most: Size) -> Result<Option<Tmpfs>> {
    let (mut size, mut inodes) = (None, None);
    for (label, value) in labels {
        let invalid = |cause: &str| Error::Invalid(format!("label {label:?}: {cause}"));
        match label.to_lowercase().strip_prefix(OWN_LABELS) {
            None => {}
            Some("upper.size") => size = Some(value.parse().map_err(|cause: String| invalid(&cause))?),
            Some("upper.inodes") => {
                inodes = Some(value.trim().parse().map_err(|_| invalid("not a whole number"))?)
            }
            Some(_) => {
                return Err(invalid("the known labels end in smolder.upper.size and smolder.upper.inodes"));
            }
        }
    }
    match (size, inodes) {
        (None, None) => Ok(None),
        (None, Some(_)) => {
            Err(Error::Invalid(format!("{OWN_LABELS}upper.inodes needs {OWN_LABELS}upper.size")))
        }
        (Some(size), inodes) => match Upper::new(size, inodes, most) {
            Ok(upper) => Ok(Some(Tmpfs { bytes: upper.size.0, inodes: upper.inodes })),
            Err(error) => Err(Error::Invalid(format!("label {error}"))),
        },
    }
}

/// Bytes and inodes under a folder. Files that a container removes meanwhile are passed over.
pub fn usage(folder: &Path) -> (u64, u64) {
    let mut seen = HashSet::new();
    let files = walkdir::WalkDir::new(folder).into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
    let bytes = files.filter(|file| seen.insert(file.ino())).map(|file| file.blocks() * 512).sum();
    (bytes, seen.len() as u64)
}
