//! The steps of a sleep. Firecracker writes the pages that changed into a file of their own, and the
//! snapshot is whole from the moment that `asleep.json` has its name.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::fchown;

use smolder_config::names::snapshot::ASLEEP;

use super::{CHANGES, Files, STATE, TEMPLATE_MEMORY};

const NEXT_ASLEEP: &str = "asleep.json.new";

impl Files {
    /// Makes the files that Firecracker is to write as `uid`. It adds to changes that are `kept`.
    pub fn expect(&self, uid: u32, kept: bool) -> io::Result<()> {
        let names = if kept { &[STATE][..] } else { &[STATE, CHANGES] };
        names.iter().try_for_each(|name| fchown(self.create(name)?, Some(uid), Some(uid)))
    }

    /// Holes in the changes mean nothing on a filesystem that makes them coarser than a page.
    pub fn has_exact_holes(&self) -> io::Result<bool> {
        Ok(rustix::fs::statvfs(&self.0)?.f_bsize <= smolder_memory::PAGE)
    }

    /// Changes that could not be merged would keep the guest asleep.
    pub fn check_room(&self) -> io::Result<()> {
        let needed = self
            .layers()
            .iter()
            .map(String::as_str)
            .chain([CHANGES, TEMPLATE_MEMORY])
            .map(|name| self.bytes(name))
            .sum();
        let disk = rustix::fs::statvfs(&self.0)?;
        if disk.f_bavail * disk.f_frsize < needed {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    pub fn draft_record(&self, record: &[u8]) -> io::Result<()> {
        self.write_json(NEXT_ASLEEP, record)
    }

    /// Firecracker has synced what it wrote.
    pub fn commit(&self) -> io::Result<()> {
        fs::rename(self.path(NEXT_ASLEEP), self.path(ASLEEP))?;
        // Up to the snapshot's folder, these may be as new as the sandbox.
        let is_first = !self.is_merged();
        let synced = self.0.ancestors().take(if is_first { 3 } else { 1 });
        synced
            .into_iter()
            .try_for_each(|folder| File::open(folder)?.sync_all())
            .inspect_err(|_| drop(self.spend()))
    }

    pub fn record<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        self.parse(ASLEEP)
    }

    /// A guest that has run on is not to be taken back to this snapshot.
    pub fn spend(&self) -> io::Result<()> {
        self.remove(ASLEEP)
    }
}
