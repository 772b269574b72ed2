//! Keeps the disk of `smolder.upper=disk` from one task of a container to the next.
//!
//! Firecracker opens the disk by its name in the sandbox's directory, which is removed with the task. A second hard
//! link, in the container's containerd snapshot, keeps the disk. That link is made only when the disk holds all of the
//! container's files, so whenever it exists, the disk counts and a journal is only a copy for the host's tools.
//!
//! A pod with `smolder.resume` has the second link among its [files on the node](smolder_vm_snapshot::pod_files) instead.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use smolder_store::layout::snapshot::{SANDBOXES, UPPER_DISK};
use smolder_store::{disk, ignore_not_found};

use crate::error::{Context, Error, Result};
use crate::host::create_dir_under;

/// The lasting name of one container's upper disk. Every method blocks.
pub struct KeptDisk {
    path: PathBuf,
    /// The directory that has `path`.
    dir: File,
    /// The directory of the snapshot's sandboxes. It is locked, because two guests that mounted one disk would
    /// destroy it.
    _lock: Option<File>,
}

impl KeptDisk {
    /// Takes the containerd snapshot's disk for one task. Returns `None` if the task's upper is a tmpfs.
    pub fn open(snapshot_dir: &Path, is_on_disk: bool) -> Result<Option<Self>> {
        let path = snapshot_dir.join(UPPER_DISK);
        if !is_on_disk {
            if path.exists() {
                return Err(Error::invalid(
                    "the container's files are on a disk, so it needs smolder.upper=disk",
                ));
            }
            return Ok(None);
        }
        let dir = File::open(snapshot_dir).context("open the snapshot")?;
        create_dir_under(snapshot_dir, SANDBOXES)?;
        let lock = File::open(snapshot_dir.join(SANDBOXES)).context("open the snapshot")?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(Self { path, dir, _lock: Some(lock) })),
            Err(TryLockError::WouldBlock) => Err(Error::WrongState("another task is using the upper's disk")),
            Err(TryLockError::Error(error)) => Err(error).context("lock the snapshot"),
        }
    }

    /// Takes the disk in a directory that no other task can be using.
    pub fn open_unshared(dir: &Path) -> io::Result<Self> {
        Ok(Self { path: dir.join(UPPER_DISK), dir: File::open(dir)?, _lock: None })
    }

    pub fn exists(&self) -> bool {
        self.path.exists()
    }

    /// Gives the kept disk the name `link`, and grows its file to `bytes` if it is smaller.
    pub fn link_as(&self, link: &Path, bytes: u64) -> io::Result<()> {
        fs::hard_link(&self.path, link)?;
        let file = File::options().write(true).open(link)?;
        if file.metadata()?.len() < bytes { file.set_len(bytes) } else { Ok(()) }
    }

    /// Makes the disk at `current` the kept one, durably.
    ///
    /// A guest from a snapshot of release 0.1.0 has a filesystem with no journal, which would not survive a crash. Then
    /// no disk is kept, and the next task starts from the saved files.
    pub fn keep(&self, current: &Path) -> io::Result<()> {
        let file = File::open(current)?;
        let inode = file.metadata()?.ino();
        if self.path.metadata().is_ok_and(|kept| kept.ino() == inode) {
            return Ok(());
        }
        if !disk::has_journal(&file)? {
            return self.remove();
        }
        file.sync_all()?;
        let temporary = current.with_extension("kept");
        ignore_not_found(fs::remove_file(&temporary))?;
        fs::hard_link(current, &temporary)?;
        fs::rename(&temporary, &self.path)?;
        self.dir.sync_all()
    }

    /// Stops keeping a disk, durably.
    pub fn remove(&self) -> io::Result<()> {
        if self.exists() {
            fs::remove_file(&self.path)?;
            self.dir.sync_all()?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn make_disk(path: &Path) -> u64 {
        let upper = smolder_config::Upper {
            size: smolder_config::Size(16 << 20),
            inodes: 64,
            is_on_disk: true,
            memory: None,
        };
        disk::make_upper(path, &upper).unwrap();
        path.metadata().unwrap().ino()
    }

    #[test]
    fn the_latest_disk_with_a_journal_outlives_its_task() {
        let dir = tempfile::tempdir().unwrap();
        let current = dir.path().join("store0");
        let kept = KeptDisk::open(dir.path(), true).unwrap().unwrap();
        for _replaced_by_a_rollback in 0..2 {
            let inode = make_disk(&current);
            kept.keep(&current).unwrap();
            fs::remove_file(&current).unwrap();
            kept.link_as(&current, 32 << 20).unwrap();
            let metadata = current.metadata().unwrap();
            assert_eq!((metadata.ino(), metadata.len()), (inode, 32 << 20));
            fs::remove_file(&current).unwrap();
        }

        make_disk(&current);
        let tuned =
            Command::new("/sbin/tune2fs").args(["-O", "^has_journal"]).arg(&current).output().unwrap();
        assert!(tuned.status.success());
        kept.keep(&current).unwrap();
        assert!(!kept.exists());
    }

    #[test]
    fn a_kept_disk_refuses_a_second_task_and_a_task_with_a_tmpfs() {
        let dir = tempfile::tempdir().unwrap();
        assert!(KeptDisk::open(dir.path(), false).unwrap().is_none());
        let kept = KeptDisk::open(dir.path(), true).unwrap().unwrap();
        make_disk(&dir.path().join("store0"));
        kept.keep(&dir.path().join("store0")).unwrap();
        assert!(matches!(KeptDisk::open(dir.path(), true), Err(Error::WrongState(_))));
        assert!(matches!(KeptDisk::open(dir.path(), false), Err(Error::Invalid(_))));
    }
}
