//! The directory that Smolder keeps for a container whose root filesystem it has converted.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use smolder_config::Config;
use smolder_store::layout::snapshot::{DISK, LOWER, SANDBOXES, SUSPEND_RECORD, UPPER_DISK};
use smolder_store::layout::{converted, store};
use smolder_store::{StorageConfig, ignore_not_found, sync_dirs, write_atomically};
use smolder_upper::remove_tree;

use crate::barrier::Barrier;
use crate::collection;
use crate::error::{Error, Result};
use crate::host_root::HostRoot;
use crate::host_writes::HostWrites;
use crate::images::{self, Images, entries};
use crate::origin::{Origin, digest_name};
use crate::write_back::Written;

const RECORD: &str = "container.json";

/// The container that has a root filesystem.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// The containerd namespace.
    pub namespace: String,
    /// containerd's ID for the container.
    pub id: String,
    /// The name that nerdctl or Docker gave the container.
    pub name: Option<String>,
    /// The OCI spec of the container's last task. Docker removes a container from containerd when the container stops.
    pub spec: serde_json::Value,
    /// Docker's own directory for the container, if Docker made it. Docker always removes that with the container, while
    /// some releases leave the root filesystem behind after a `docker export`.
    pub docker_dir: Option<PathBuf>,
    /// Whether the root filesystem is a directory of the user's, which outlives the container.
    pub borrows_root: bool,
    /// The creation time of a container with such a directory. It distinguishes containers that have had the same ID.
    pub created_at: Option<SystemTime>,
}

/// The description of a container's directory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-converted-container-1")]
pub struct Record {
    /// The container.
    pub owner: Owner,
    /// The root filesystem, as the container's last task was given it.
    pub root: HostRoot,
    /// The directory that is removed with the container, if there is one.
    pub(crate) origin: Option<Origin>,
    pub(crate) image: String,
}

/// A container's converted root filesystem. No other task can open it, and no collection removes it, while this exists.
pub struct ConvertedRoot {
    dir: PathBuf,
    record: Record,
    /// The root directory of a tree that needs no mounting. It is held open because a mount may cover its path.
    tree: Option<File>,
    lock: File,
    /// Keeps other containers' tasks from writing to a directory of the user's.
    _tree_lock: Option<File>,
}

impl Record {
    /// Reads the record in a container's directory, if there is one.
    pub fn read(dir: &Path) -> io::Result<Option<Self>> {
        match fs::read(dir.join(RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            json => Ok(serde_json::from_slice(&json?)?),
        }
    }

    /// Returns the path on which Docker keeps the container's files mounted while the container runs.
    pub fn docker_mount(&self) -> Option<&Path> {
        self.root.path().filter(|_| self.owner.docker_dir.is_some())
    }

    /// Returns the directory and the record of each container that has not been removed.
    pub fn list(config: &Config) -> io::Result<Vec<(PathBuf, Self)>> {
        let containers = config.root.join(converted::CONTAINERS);
        if !containers.try_exists()? {
            return Ok(Vec::new());
        }
        let records =
            entries(&containers)?.filter_map(|(_, dir)| Some((dir.clone(), Self::read(&dir).ok()??)));
        Ok(records.filter(|(_, record)| !record.origin.as_ref().is_some_and(Origin::is_gone)).collect())
    }

    fn block_readers(&self) -> io::Result<()> {
        self.root.barrier().as_ref().map_or(Ok(()), Barrier::set)
    }

    /// Lets other programs mount and read the root filesystem again, whether or not its files are current.
    pub(crate) fn unblock_readers(&self) -> io::Result<()> {
        self.root.barrier().as_ref().map_or(Ok(()), Barrier::lift)
    }

    /// Returns whether only containerd knows if the container still exists.
    pub fn needs_containerd_check(&self) -> bool {
        self.origin.is_none() || self.owner.borrows_root
    }

    /// Returns whether the container's directory `dir`, which no task is using, can be removed.
    pub(crate) fn is_obsolete(&self, dir: &Path) -> Result<bool> {
        match &self.origin {
            Some(origin) if origin.is_gone() => return Ok(true),
            Some(_) if !self.owner.borrows_root => return Ok(false),
            // The removal of this container cannot be detected here, so its directory stays only if it has the only copy of
            // something.
            _ => {}
        }
        let mut sandboxes = fs::read_dir(dir.join(SANDBOXES)).into_iter().flatten().flatten();
        Ok(!sandboxes.any(|sandbox| sandbox.path().join(SUSPEND_RECORD).exists())
            && !dir.join(UPPER_DISK).exists()
            && StorageConfig::load(dir)? == StorageConfig::default()
            && Written::load(dir)?.is_current()?)
    }
}

impl ConvertedRoot {
    /// Prepares `root` for a task of `owner`, and converts its layers if they are new.
    pub fn open(config: &Config, root: HostRoot, owner: Owner) -> Result<Self> {
        collection::make_room(config)?;
        let images = Images::open(config)?;
        let own_dir = owner.docker_dir.as_deref().or(root.own_dir().filter(|_| root.is_writable()));
        let origin = own_dir.map(Origin::of).transpose()?;
        let key = match &origin {
            Some(origin) => digest_name(&(&owner.namespace, &owner.id, origin.key())),
            None => digest_name(&(&owner.namespace, &owner.id, &root)),
        };
        let dir = config.root.join(converted::CONTAINERS).join(key);
        let in_use = || Error::InUse(root.own_dir().unwrap_or(&dir).into());
        let tree_lock = own_dir
            .filter(|_| owner.borrows_root)
            .map(|tree| try_lock(File::open(tree)?)?.ok_or_else(in_use));
        let tree_lock = tree_lock.transpose()?;
        if let Some(tree) = root.own_dir().filter(|_| owner.borrows_root) {
            write_back_earlier_users(config, &Origin::of(tree)?, &dir, root.is_writable())?;
            remove_namesake(config, &dir, &owner)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&dir)?;
        let lock = lock(&dir)?.ok_or_else(in_use)?;

        let earlier = Record::read(&dir)?.filter(|record| !record.is_obsolete(&dir).unwrap_or(false));
        let image = match &earlier {
            Some(record) => record.image.clone(),
            None => initialize(&images, &dir, &root, owner.docker_dir.is_some())?,
        };
        let record = Record { owner, root, origin, image };
        if earlier.as_ref() != Some(&record) {
            write_atomically(&dir.join(RECORD), &serde_json::to_vec(&record).map_err(io::Error::from)?)?;
            sync_dirs(&dir.with_file_name(""), 1)?;
        }
        if let Some(barrier) = record.root.barrier() {
            barrier.lift().and_then(|()| barrier.prepare())?;
        }
        Ok(Self { _tree_lock: tree_lock, ..Self::with_record(&images, dir, record, lock)? })
    }

    /// Opens the directory `dir` of a container. Returns `None` if a task has it, or if it has been removed.
    pub fn open_stopped(config: &Config, dir: &Path) -> Result<Option<Self>> {
        let images = Images::open(config)?;
        let Some(record) = Record::read(dir)? else { return Ok(None) };
        lock(dir)?.map(|lock| Self::with_record(&images, dir.into(), record, lock)).transpose()
    }

    fn with_record(images: &Images, dir: PathBuf, record: Record, lock: File) -> Result<Self> {
        images.mount(&record.image)?;
        let tree = record.root.open_in_place().ok().flatten();
        Ok(Self { dir, record, tree, lock, _tree_lock: None })
    }

    /// Removes all that Smolder has kept for the container.
    pub fn remove(self) -> io::Result<()> {
        remove(&self.dir)
    }

    /// Returns the container's directory, which has the entries of one of Smolder's own containerd snapshots.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Returns the description of the container and of its root filesystem.
    pub fn record(&self) -> &Record {
        &self.record
    }

    /// Opens the directory in which the host's writes appear.
    pub fn open_written_dir(&self) -> io::Result<File> {
        match &self.tree {
            Some(tree) if self.record.root.lowers().is_empty() => tree.try_clone(),
            _ => self.record.root.open_written_dir(),
        }
    }

    /// Writes the saved upper to the host's root filesystem, unless the host's copy is current.
    pub fn write_back(&self) -> Result<()> {
        self.write_back_after(|| Ok(()))
    }

    /// Does what [`Self::write_back`] does, for a container whose task has just ended. If that fails, other programs cannot read an
    /// overlay until a write-back has succeeded or the container has started again.
    pub fn write_back_at_exit(&self) -> Result<()> {
        self.write_back().inspect_err(|_| {
            self.block_readers_or_log();
            // A client may leave the ended task undeleted for any length of time, and `smolder prune` must be able to try again.
            let _ = self.lock.unlock();
        })
    }

    /// Does what [`Self::write_back_at_exit`] does, when no shim holds readers up. They are then blocked during the write-back too,
    /// and stay blocked if this process is killed.
    pub fn write_back_without_task(&self) -> Result<()> {
        self.write_back_after(|| self.record.block_readers()).inspect_err(|_| self.block_readers_or_log())?;
        Ok(self.record.unblock_readers()?)
    }

    /// Calls `before_writing` once the root filesystem is open, if there is anything to write.
    fn write_back_after(&self, before_writing: impl FnOnce() -> io::Result<()>) -> Result<()> {
        let written = Written::load(&self.dir)?;
        if !self.record.root.is_writable() || written.is_current()? {
            return Ok(());
        }
        self.record.unblock_readers()?;
        let root = self.tree.as_ref().map_or_else(|| self.record.root.open(), File::try_clone)?;
        if let Some(origin) = self.record.origin.as_ref().filter(|_| self.record.owner.borrows_root)
            && !origin.is(&root)?
        {
            return Err(Error::Replaced(origin.path().into()));
        }
        before_writing()?;
        written.write_back(&root, &self.open_written_dir()?)
    }

    fn block_readers_or_log(&self) {
        if let Err(error) = self.record.block_readers() {
            tracing::error!("cannot keep programs from reading the container's out-of-date files: {error}");
        }
    }

    /// Returns what other programs have written to the host's root filesystem, if there is anything that the guest lacks.
    pub fn host_writes(&self) -> io::Result<Option<HostWrites>> {
        Written::load(&self.dir)?.host_writes(&self.open_written_dir()?)
    }

    /// Notes that the guest has been given [`Self::host_writes`], or does not need them.
    pub fn accept_host_writes(&self) -> io::Result<()> {
        Written::load(&self.dir)?.accept(&self.open_written_dir()?)
    }
}

/// Finishes the write-backs of other containers that ran in the user's directory `origin`. The container in `own_dir` would
/// otherwise start with old files, and a write-back that ran later would overwrite its changes.
fn write_back_earlier_users(
    config: &Config,
    origin: &Origin,
    own_dir: &Path,
    will_write: bool,
) -> Result<()> {
    for (dir, record) in Record::list(config)? {
        if dir == own_dir || !record.origin.as_ref().is_some_and(|other| other.is_same_inode(origin)) {
            continue;
        }
        let write_back = || {
            if Written::load(&dir)?.is_current()? {
                return Ok(());
            }
            match ConvertedRoot::open_stopped(config, &dir)? {
                Some(stopped) => stopped.write_back(),
                None if will_write => Err(Error::InUse(origin.path().into())),
                None => Ok(()),
            }
        };
        write_back().map_err(|error| Error::EarlierChanges(record.owner.id, error.into()))?;
    }
    Ok(())
}

/// Removes what `dir` has kept for an earlier container that had the ID and the root directory of `owner`.
fn remove_namesake(config: &Config, dir: &Path, owner: &Owner) -> Result<()> {
    let earlier = Record::read(dir)?.and_then(|record| record.owner.created_at);
    if earlier.zip(owner.created_at).is_some_and(|(earlier, own)| earlier != own)
        && let Some(namesake) = ConvertedRoot::open_stopped(config, dir)?
    {
        namesake.write_back().map_err(|error| Error::EarlierChanges(owner.id.clone(), error.into()))?;
        namesake.remove()?;
    }
    Ok(())
}

/// Locks a container's directory, or returns `None` if a task has it.
///
/// The lock is not on the directory itself, because each save locks that.
pub(crate) fn lock(dir: &Path) -> io::Result<Option<File>> {
    try_lock(File::create(dir.join(store::LOCK))?)
}

fn try_lock(file: File) -> io::Result<Option<File>> {
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// Removes a container's directory. The record goes first, so that a crash leaves nothing that looks valid.
pub(crate) fn remove(dir: &Path) -> io::Result<()> {
    ignore_not_found(fs::remove_file(dir.join(RECORD)))?;
    remove_tree(dir)
}

/// Empties a container's directory, links the image of `root` into it, and returns the image's name.
fn initialize(images: &Images, dir: &Path, root: &HostRoot, is_docker: bool) -> Result<String> {
    ignore_not_found(fs::remove_file(dir.join(RECORD)))?;
    entries(dir)?.filter(|(name, _)| name != store::LOCK).try_for_each(|(_, path)| remove_tree(&path))?;
    // All of a plain directory becomes the image, so nothing in it is a write of the host's.
    if root.lowers().is_empty() && root.is_writable() {
        Written::load(dir)?.accept(&root.open_written_dir()?)?;
    }
    let image = images.convert(root, is_docker)?;
    let image_dir = Path::new("../..").join(store::IMAGES).join(&image);
    symlink(image_dir.join(store::IMAGE_DISK), dir.join(DISK))?;
    symlink(image_dir.join(images::MOUNT_POINT), dir.join(LOWER))?;
    Ok(image)
}
