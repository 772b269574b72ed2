//! The files of a snapshot, in a template's folder or a sandbox's. Everything here blocks.
//!
//! A sandbox begins with links to its template's. At each sleep Firecracker writes the pages that
//! changed into a file of their own, and the snapshot is whole from the moment that `asleep.json`
//! has its name. The changes are merged into the sandbox's memory file afterwards, and are removed
//! only when that is durable, so a crash at any point is mended by merging again.
//!
//! A snapshot holds the very Firecracker that wrote it, so an upgrade cannot strand it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use smolder_config::names::snapshot::ASLEEP;
use smolder_memory::{Memory, PageMap};

use super::manifest::Manifest;
use crate::host::{absent, copy_on_write_by_page};

pub const STATE: &str = "vmstate";
pub const CHANGES: &str = "changes";
pub const MEMORY: &str = "memory";
const DISK: &str = "disk";
pub const FIRECRACKER: &str = "firecracker";
pub const JAILER: &str = "jailer";
const SUMS: &str = "sums";
const PAGE_MAP: &str = "pagemap.json";
const MANIFEST: &str = "manifest.json";
/// A sandbox has these until its own are durable.
const TEMPLATE_MEMORY: &str = "template-memory";
const TEMPLATE_SUMS: &str = "template-sums";
const NEXT_ASLEEP: &str = "asleep.json.new";

#[derive(Clone)]
pub struct Files(pub PathBuf);

/// Tells, without reading it, that a file has been written or replaced.
pub type Stamp = (u64, u64, i64, i64);

/// In a jail too. A pod's members have the drives from 1.
pub fn drive_name(drive: u32) -> String {
    if drive == 0 { DISK.into() } else { format!("{DISK}{drive}") }
}

fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes).and_then(|()| File::open(path)?.sync_all())
}

impl Files {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    fn open(&self, name: &str) -> io::Result<File> {
        let opened = File::options().read(true).write(true).open(self.path(name));
        opened.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
    }

    /// Never writes to a file that is there, since that may be a link to the template's.
    fn create(&self, name: &str) -> io::Result<File> {
        self.remove(name)?;
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path(name))?;
        Ok(file)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        absent(fs::remove_file(self.path(name)))
    }

    fn parse<T: serde::de::DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let parsed = serde_json::from_reader(io::BufReader::new(self.open(name)?));
        parsed.map_err(|error| io::Error::other(format!("{name} is damaged, or of a later release: {error}")))
    }

    pub fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    pub fn manifest(&self) -> io::Result<Manifest> {
        self.parse(MANIFEST)
    }

    pub fn record<T: serde::de::DeserializeOwned>(&self) -> io::Result<T> {
        self.parse(ASLEEP)
    }

    /// The file for Firecracker to map.
    pub fn memory_path(&self) -> PathBuf {
        Some(self.path(MEMORY)).filter(|own| own.exists()).unwrap_or_else(|| self.path(TEMPLATE_MEMORY))
    }

    /// Any file will do for a drive that the guest has never used.
    pub fn drive(&self, drive: u32) -> PathBuf {
        Some(self.path(&drive_name(drive))).filter(|used| used.exists()).unwrap_or_else(|| self.path(DISK))
    }

    /// It stays after its container, since the guest may still have one of its files open.
    pub fn set_drive(&self, drive: u32, disk: &Path) -> io::Result<PathBuf> {
        let name = drive_name(drive);
        self.remove(&name).and_then(|()| fs::hard_link(disk, self.path(&name))).map(|()| self.path(&name))
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        let status = self.open(MEMORY)?.metadata()?;
        Ok((status.ino(), status.len(), status.mtime(), status.mtime_nsec()))
    }

    /// The template may be removed afterwards, and the image's disk made anew.
    pub fn link(&self, template: &Path, disk: &Path) -> io::Result<()> {
        let same = [STATE, FIRECRACKER, JAILER, PAGE_MAP, MANIFEST].map(|name| (name, name));
        let links = same.into_iter().chain([(MEMORY, TEMPLATE_MEMORY), (SUMS, TEMPLATE_SUMS)]);
        links.map(|(from, to)| (template.join(from), to)).chain([(disk.into(), DISK)]).try_for_each(
            |(source, name)| self.remove(name).and_then(|()| fs::hard_link(source, self.path(name))),
        )
    }

    /// Makes the files that Firecracker is to write as `uid`. It adds to changes that are `kept`.
    pub fn expect(&self, uid: u32, kept: bool) -> io::Result<()> {
        let names = if kept { &[STATE][..] } else { &[STATE, CHANGES] };
        names.iter().try_for_each(|name| fchown(self.create(name)?, Some(uid), Some(uid)))
    }

    pub fn discard_changes(&self) -> io::Result<()> {
        self.remove(CHANGES)
    }

    /// Holes in the changes mean nothing on a filesystem that makes them coarser than a page.
    pub fn has_exact_holes(&self) -> io::Result<bool> {
        Ok(rustix::fs::statvfs(&self.0)?.f_bsize <= smolder_memory::PAGE)
    }

    pub fn draft_record(&self, record: &[u8]) -> io::Result<()> {
        write_durably(&self.path(NEXT_ASLEEP), record)
    }

    /// Changes that could not be merged would keep the guest asleep.
    pub fn check_room(&self) -> io::Result<()> {
        let blocks = |name| self.path(name).metadata().map_or(0, |status| status.blocks());
        let disk = rustix::fs::statvfs(&self.0)?;
        if disk.f_bavail * disk.f_frsize < (blocks(CHANGES) + blocks(TEMPLATE_MEMORY)) * 512 {
            return Err(rustix::io::Errno::NOSPC.into());
        }
        Ok(())
    }

    /// Firecracker has synced what it wrote.
    pub fn commit(&self) -> io::Result<()> {
        fs::rename(self.path(NEXT_ASLEEP), self.path(ASLEEP))?;
        // Up to the snapshot's folder, these may be as new as the sandbox.
        let is_first = self.path(TEMPLATE_MEMORY).exists();
        let synced = self.0.ancestors().take(if is_first { 3 } else { 1 });
        synced
            .into_iter()
            .try_for_each(|folder| File::open(folder)?.sync_all())
            .inspect_err(|_| drop(self.spend()))
    }

    /// A guest that has run on is not to be taken back to this snapshot.
    pub fn spend(&self) -> io::Result<()> {
        self.remove(ASLEEP)
    }

    /// Every later Firecracker reads it, each under its own UID.
    fn seal(file: &File) -> io::Result<()> {
        fchown(file, Some(0), Some(0))?;
        file.set_permissions(Permissions::from_mode(0o444))
    }

    pub fn memory(&self) -> io::Result<Memory> {
        Ok(Memory { pages: self.open(MEMORY)?, sums: self.open(SUMS)?, map: self.parse(PAGE_MAP)? })
    }

    /// After this the snapshot can be loaded.
    pub fn merge(&self) -> io::Result<Memory> {
        if !self.path(CHANGES).exists() {
            return self.memory();
        }
        if self.path(TEMPLATE_MEMORY).exists() {
            for (shared, own) in [(TEMPLATE_MEMORY, MEMORY), (TEMPLATE_SUMS, SUMS)] {
                let own = self.create(own)?;
                copy_on_write_by_page(&own);
                smolder_sparse::copy(&self.open(shared)?, &own)?;
            }
        }
        let memory = self.memory()?;
        Self::seal(&memory.pages).and(Self::seal(&self.open(STATE)?))?;
        memory.merge(&self.open(CHANGES)?)?;
        Ok(memory)
    }

    /// Removes what [`Self::merge`] would need in order to begin again.
    pub fn conclude(&self, memory: &Memory) -> io::Result<()> {
        memory.sync()?;
        if self.path(TEMPLATE_MEMORY).exists() {
            self.sync_folder()?;
            self.remove(TEMPLATE_MEMORY).and(self.remove(TEMPLATE_SUMS))?;
            self.sync_folder()?;
        }
        self.discard_changes()
    }

    /// Turns the first snapshot of a guest that has just booted into a template.
    pub fn found(&self, manifest: &Manifest, map: PageMap) -> io::Result<()> {
        write_durably(&self.path(PAGE_MAP), &serde_json::to_vec(&map)?)?;
        write_durably(&self.path(MANIFEST), &serde_json::to_vec(manifest)?)?;
        Memory::blank(self.create(MEMORY)?, self.create(SUMS)?, map, manifest.memory_bytes())?;
        self.conclude(&self.merge()?)?;
        self.sync_folder()
    }
}
