//! The steps of a sleep. Firecracker writes the pages that changed into a file of their own, and the
//! snapshot is whole from the moment that `asleep.json` has its name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::fchown;

use smolder_store::layout::snapshot::SUSPEND_RECORD;

use super::{DIFF, STATE, SnapshotDir, TEMPLATE_MEMORY};

const NEXT_ASLEEP: &str = "asleep.json.new";

impl SnapshotDir {
    /// Makes the files that Firecracker is to write as `uid`. It adds to changes that are `kept`.
    pub fn create_outputs(&self, uid: u32, kept: bool) -> io::Result<()> {
        let names = if kept { &[STATE][..] } else { &[STATE, DIFF] };
        names.iter().try_for_each(|name| fchown(self.create(name)?, Some(uid), Some(uid)))
    }

    /// Holes in the changes mean nothing on a filesystem that makes them coarser than a page.
    pub fn has_exact_holes(&self) -> io::Result<bool> {
        Ok(rustix::fs::statvfs(&self.0)?.f_bsize <= crate::memory::PAGE)
    }

    /// Changes that could not be merged would keep the guest asleep.
    pub fn check_free_space(&self) -> io::Result<()> {
        let needed = self
            .layers()
            .iter()
            .map(String::as_str)
            .chain([DIFF, TEMPLATE_MEMORY])
            .map(|name| self.bytes(name))
            .sum();
        let disk = rustix::fs::statvfs(&self.0)?;
        if disk.f_bavail * disk.f_frsize < needed {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    pub fn stage_suspend_record(&self, record: &[u8]) -> io::Result<()> {
        self.write_json(NEXT_ASLEEP, record)
    }

    /// Firecracker has synced what it wrote.
    pub fn commit_suspend_record(&self) -> io::Result<()> {
        fs::rename(self.path(NEXT_ASLEEP), self.path(SUSPEND_RECORD))?;
        // Up to the snapshot's folder, these may be as new as the sandbox.
        let is_first = !self.is_merged();
        let synced = self.0.ancestors().take(if is_first { 3 } else { 1 });
        synced
            .into_iter()
            .try_for_each(|folder| File::open(folder)?.sync_all())
            .inspect_err(|_| drop(self.invalidate()))
    }

    pub fn suspend_record<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        self.parse(SUSPEND_RECORD)
    }

    /// A guest that has run on is not to be taken back to this snapshot.
    pub fn invalidate(&self) -> io::Result<()> {
        self.remove(SUSPEND_RECORD)
    }
}
