//! The reserve: disk space under `root` that is set aside for the work that must not fail.
//!
//! The reserve is one allocated file. A merge, a wake and the save at a task's end may release it when they find the
//! disk full. New work needs a full reserve, plus free space of the reserve's size, so it is the first to fail as the
//! disk fills.
//!
//! Releasing the reserve takes an exclusive `flock` on its file. Other work that allocates much takes a shared one, so
//! that it does not use the space that has just been released.
//!
//! If `root` is in a [backing file](crate::backing), the checks here first grow that file as far as they need.

use std::fs::File;
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use smolder_config::{Config, MIB, Size};

use crate::backing::{BackingFile, Claim};
use crate::layout::store::RESERVE;

/// The space that is left free when a released reserve is taken back, for the small files of other programs. On ext4,
/// up to 16 MiB of it is for the filesystem's own use.
const MARGIN_BYTES: u64 = 24 * MIB;

/// The reserve of one store. Every method blocks.
#[derive(Clone)]
pub struct Reserve {
    root: PathBuf,
    state: PathBuf,
    size: Size,
}

/// A reserve whose space is free. Dropping this takes back as much as is still free.
pub struct Released {
    reserve: Reserve,
    file: File,
}

/// Returns whether `error` says that the disk, or a quota, is full.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

/// Gives `file` `bytes` of disk space. On a filesystem that cannot set space aside, this only sets the file's length.
pub fn allocate(file: &File, bytes: u64) -> io::Result<()> {
    match fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) => file.set_len(bytes),
        Err(Errno::INVAL) if bytes == 0 => Ok(()),
        allocated => Ok(allocated?),
    }
}

impl Reserve {
    /// Returns the reserve of the store that `config` names.
    pub fn new(config: &Config) -> Self {
        Self { root: config.root.clone(), state: config.state.clone(), size: config.reserve }
    }

    /// Returns the configured size.
    pub fn bytes(&self) -> u64 {
        self.size.0
    }

    /// Returns the space that is left for the store's files, without the reserve. This includes what a backing file can grow by.
    pub fn free_bytes(&self) -> io::Result<u64> {
        let spare_bytes = self.backing_file()?.map_or(Ok(0), |backing| backing.spare_bytes())?;
        Ok(self.filesystem_free_bytes()? + spare_bytes)
    }

    /// Returns whether the filesystem has `bytes` free now. The reserve and a backing file's possible growth do not count.
    pub fn has_room(&self, bytes: u64) -> bool {
        self.filesystem_free_bytes().is_ok_and(|free_bytes| free_bytes >= bytes)
    }

    /// Grows the backing file, if there is one and it is too small for `bytes` more. Returns whether `bytes` can be written now.
    pub fn make_room(&self, bytes: u64) -> io::Result<bool> {
        if self.filesystem_free_bytes()? >= bytes {
            return Ok(true);
        }
        self.backing_file()?.map(|backing| backing.grow_to_free(bytes)).transpose()?;
        Ok(self.has_room(bytes))
    }

    /// Makes room for a write of up to `bytes`, beside the writes that other programs have claimed room for. Only a backing file needs this.
    pub fn claim(&self, bytes: u64) -> io::Result<Option<Claim>> {
        self.backing_file()?.map(|backing| backing.claim(bytes, self.size.0)).transpose()
    }

    fn filesystem_free_bytes(&self) -> io::Result<u64> {
        let filesystem = statvfs(&self.root)?;
        Ok(filesystem.f_bavail * filesystem.f_frsize)
    }

    fn backing_file(&self) -> io::Result<Option<BackingFile>> {
        BackingFile::open(&self.root, &self.state)
    }

    /// Returns whether `path` is on the store's filesystem.
    pub fn shares_filesystem_with(&self, path: &Path) -> bool {
        let device_of = |path: &Path| path.metadata().map(|metadata| metadata.dev()).ok();
        device_of(path) == device_of(&self.root)
    }

    /// Makes the reserve whole, and fails with the reason if the disk is too full for new work.
    pub fn check_room_for_new_work(&self) -> io::Result<()> {
        let check = || {
            let file = self.open()?;
            if file.metadata()?.len() != self.size.0 {
                file.lock()?;
                self.make_room(self.size.0.saturating_mul(2))?;
                self.fill(&file)?;
            }
            Ok(file.metadata()?.len() == self.size.0 && self.make_room(self.size.0)?)
        };
        match check() {
            Ok(true) => Ok(()),
            Err(error) if !is_disk_full(&error) => Err(error),
            _ => Err(self.no_room()),
        }
    }

    /// Fails with the reason if the disk is too full for new work. Unlike [`Self::check_room_for_new_work`], this
    /// neither fills the reserve nor waits for it. If the reserve is partly used, the space to refill it must be free too.
    pub fn check_free_space(&self) -> io::Result<()> {
        self.check_free_space_for(0)
    }

    /// Does what [`Self::check_free_space`] would do after `bytes` more had been written.
    pub fn check_free_space_for(&self, bytes: u64) -> io::Result<()> {
        let held = std::fs::metadata(self.root.join(RESERVE)).map_or(0, |file| file.len());
        let needed = self.size.0.saturating_add(self.size.0.saturating_sub(held)).saturating_add(bytes);
        if self.free_bytes()? >= needed && self.make_room(needed)? { Ok(()) } else { Err(self.no_room()) }
    }

    fn no_room(&self) -> io::Error {
        let message = format!(
            "No space left for new work: {} needs {} free beside its reserve for the sandboxes that exist",
            self.root.display(),
            self.size
        );
        io::Error::new(io::ErrorKind::StorageFull, message)
    }

    /// Runs `work`, which allocates much, at a time when the reserve is not released.
    pub fn while_held<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        // A disk that is too full to create the file has no reserve to protect.
        let file = self.open().ok();
        file.as_ref().map(File::lock_shared).transpose()?;
        work()
    }

    /// Frees the reserve's space, after waiting for any other program that has released it.
    pub fn release(&self) -> io::Result<Released> {
        self.release_with(None)
    }

    /// Does what [`Self::release`] does, and also frees the space of `reservation`, a file of the caller's.
    pub fn release_with(&self, reservation: Option<&File>) -> io::Result<Released> {
        let file = self.open()?;
        file.lock()?;
        reservation.map(|reservation| reservation.set_len(0)).transpose()?;
        file.set_len(0)?;
        // A filesystem may reuse freed blocks only once their release is durable.
        file.sync_all()?;
        Ok(Released { reserve: self.clone(), file })
    }

    fn open(&self) -> io::Result<File> {
        File::options().write(true).create(true).truncate(false).mode(0o600).open(self.root.join(RESERVE))
    }

    /// Brings the locked `file` as near to the reserve's size as the free space allows.
    fn fill(&self, file: &File) -> io::Result<()> {
        let held = file.metadata()?.len();
        // This counts the blocks that only root may use, since another root process could take them otherwise.
        let filesystem = statvfs(&self.root)?;
        let free_bytes = filesystem.f_bfree * filesystem.f_frsize;
        let bytes = self.size.0.min(held + free_bytes.saturating_sub(MARGIN_BYTES));
        if bytes < held { file.set_len(bytes) } else { allocate(file, bytes) }
    }
}

impl Drop for Released {
    fn drop(&mut self) {
        let _ = self.reserve.fill(&self.file);
    }
}
