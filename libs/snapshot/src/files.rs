//! The files of a snapshot, in the folder of a template, a sandbox or a checkpoint.
//!
//! A sandbox begins with links to its template's. At each sleep Firecracker writes the pages that
//! changed into a file of their own, and the snapshot is whole from the moment that `asleep.json`
//! has its name. The changes are merged into the sandbox's memory file afterwards, and are removed
//! only when that is durable, so a crash at any point is mended by merging again.
//!
//! A guest runs on after a checkpoint, so its changes cannot be merged into the file that it maps.
//! They become a layer instead: `changes.0` and so on lie over the template's memory, in that order,
//! and like that memory are never written again. A checkpoint is a folder of links to them.
//!
//! A snapshot holds the very Firecracker that wrote it, so an upgrade cannot strand it.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use smolder_config::Paths;
use smolder_config::names::snapshot::ASLEEP;
use smolder_memory::{Memory, PageMap};

use crate::{Manifest, absent, checksum};

pub const STATE: &str = "vmstate";
pub const CHANGES: &str = "changes";
pub const MEMORY: &str = "memory";
pub const DISK: &str = "disk";
/// The state of the server of its bind mounts, if it has any.
pub const SHARES: &str = "shares";
pub const FIRECRACKER: &str = "firecracker";
pub const JAILER: &str = "jailer";
const SUMS: &str = "sums";
pub(crate) const PAGE_MAP: &str = "pagemap.json";
const MANIFEST: &str = "manifest.json";
/// A snapshot has these until its own are durable. They may as well be a checkpoint's.
const TEMPLATE_MEMORY: &str = "template-memory";
const TEMPLATE_SUMS: &str = "template-sums";
const NEXT_ASLEEP: &str = "asleep.json.new";
/// What a snapshot has in common with all that descend from it.
const LASTING: [&str; 4] = [FIRECRACKER, JAILER, PAGE_MAP, MANIFEST];
/// Each of a snapshot's own files, and the name of the link that stands in for it.
const BORROWED: [(&str, &str); 2] = [(SUMS, TEMPLATE_SUMS), (MEMORY, TEMPLATE_MEMORY)];
/// Each costs every later checkpoint a link.
const MOST_LAYERS: usize = 32;

#[derive(Clone)]
pub struct Files(pub PathBuf);

/// Tells, without reading it, that a file has been written or replaced.
pub type Stamp = (u64, u64, i64, i64);

/// In a jail too. A pod's members have the drives from 1.
pub fn drive_name(drive: u32) -> String {
    if drive == 0 { DISK.into() } else { format!("{DISK}{drive}") }
}

/// A writable drive: an upper on disk, and then the volumes. Each snapshot has its own, which only its owner copies.
pub fn store_name(store: u32) -> String {
    format!("store{store}")
}

fn layer_name(layer: usize) -> String {
    format!("{CHANGES}.{layer}")
}

pub(crate) fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes).and_then(|()| File::open(path)?.sync_all())
}

fn damaged(name: &str) -> io::Error {
    io::Error::other(format!("{name} is damaged: it does not match its checksum"))
}

impl Files {
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn open(&self, name: &str) -> io::Result<File> {
        let opened = File::options().read(true).write(true).open(self.path(name));
        opened.map_err(|error| io::Error::new(error.kind(), format!("{name}: {error}")))
    }

    /// Never writes to a file that is there, since that may be a link to the template's.
    pub(crate) fn create(&self, name: &str) -> io::Result<File> {
        self.remove(name)?;
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path(name))?;
        Ok(file)
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        absent(fs::remove_file(self.path(name)))
    }

    pub(crate) fn parse<T: serde::de::DeserializeOwned>(&self, name: &str) -> io::Result<T> {
        let mut text = Vec::new();
        self.open(name)?.read_to_end(&mut text)?;
        let parsed = serde_json::from_slice(checksum::strip(&text).ok_or_else(|| damaged(name))?);
        parsed.map_err(|error| io::Error::other(format!("{name} is damaged, or of a later release: {error}")))
    }

    /// Durably, for [`Self::parse`].
    pub(crate) fn write_json(&self, name: &str, json: &[u8]) -> io::Result<()> {
        write_durably(&self.path(name), &checksum::append(json))
    }

    fn open_intact(&self, name: &str) -> io::Result<File> {
        let file = self.open(name)?;
        if checksum::matches(&file)? { Ok(file) } else { Err(damaged(name)) }
    }

    /// Refuses a damaged state of the VM or of its bind mounts.
    pub fn check_state(&self) -> io::Result<()> {
        [STATE]
            .into_iter()
            .chain(self.has(SHARES).then_some(SHARES))
            .try_for_each(|name| self.open_intact(name).map(drop))
    }

    fn has(&self, name: &str) -> bool {
        self.path(name).exists()
    }

    fn put(&self, source: &Path, name: &str) -> io::Result<()> {
        self.remove(name).and_then(|()| fs::hard_link(source, self.path(name)))
    }

    fn bytes(&self, name: &str) -> u64 {
        self.path(name).metadata().map_or(0, |status| status.blocks() * 512)
    }

    fn layers(&self) -> Vec<String> {
        (0..).map(layer_name).take_while(|name| self.has(name)).collect()
    }

    /// The last first, so that what a failure leaves is found the next time.
    fn remove_layers(&self) -> io::Result<()> {
        self.layers().iter().rev().try_for_each(|name| self.remove(name))
    }

    pub fn sync_folder(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    pub fn manifest(&self) -> io::Result<Manifest> {
        self.parse(MANIFEST)
    }

    /// Otherwise what the guest has freed stays in the snapshot.
    pub fn knows_free_pages(&self) -> io::Result<bool> {
        Ok(self.parse::<PageMap>(PAGE_MAP)?.is_known())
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

    pub fn store(&self, store: u32) -> PathBuf {
        self.path(&store_name(store))
    }

    /// It stays after its container, since the guest may still have one of its files open.
    pub fn set_drive(&self, drive: u32, disk: &Path) -> io::Result<PathBuf> {
        self.put(disk, &drive_name(drive)).map(|()| self.path(&drive_name(drive)))
    }

    pub fn stamp(&self) -> io::Result<Stamp> {
        let status = self.open(MEMORY)?.metadata()?;
        Ok((status.ino(), status.len(), status.mtime(), status.mtime_nsec()))
    }

    /// Makes this the merged snapshot `template`, which may be removed afterwards. No VMM may have this one.
    pub fn link(&self, template: &Self) -> io::Result<()> {
        [MEMORY, SUMS, CHANGES].into_iter().try_for_each(|name| self.remove(name))?;
        self.link_all_but_memory(template)?;
        self.remove_layers()?;
        BORROWED.into_iter().try_for_each(|(own, borrowed)| self.put(&template.path(own), borrowed))
    }

    fn link_all_but_memory(&self, source: &Self) -> io::Result<()> {
        LASTING.into_iter().chain([STATE]).try_for_each(|name| self.put(&source.path(name), name))?;
        (0..=self.manifest()?.slots).map(drive_name).chain([SHARES.into()]).try_for_each(|name| {
            if source.has(&name) { self.put(&source.path(&name), &name) } else { self.remove(&name) }
        })
    }

    /// Copies in the programs, which may lie on another filesystem.
    pub fn take_programs(&self, paths: &Paths) -> io::Result<()> {
        [(&paths.firecracker, FIRECRACKER), (&paths.jailer, JAILER)].into_iter().try_for_each(
            |(source, name)| {
                fs::copy(source, self.path(name))?;
                fs::set_permissions(self.path(name), Permissions::from_mode(0o755))?;
                File::open(self.path(name))?.sync_all()
            },
        )
    }

    /// Makes its memory a template that is never written again, so that a [`Self::copy`] can share it.
    pub fn lend(&self) -> io::Result<()> {
        if self.is_merged() {
            self.remove_layers()?;
            BORROWED.into_iter().try_for_each(|(own, borrowed)| self.put(&self.path(own), borrowed))?;
        }
        self.remove(MEMORY).and(self.remove(SUMS))
    }

    /// Makes the changes a layer. A VMM may have the snapshot, and a failure leaves them as they were.
    pub fn stack(&self) -> io::Result<()> {
        self.lend()?;
        fs::rename(self.path(CHANGES), self.path(&layer_name(self.layers().len())))
    }

    /// Makes this empty folder the same snapshot as `source`, whose memory is lent and whose changes are stacked.
    pub fn copy(&self, source: &Self) -> io::Result<()> {
        self.link_all_but_memory(source)?;
        self.seal_state()?;
        let layers = source.layers();
        layers.last().map_or(Ok(()), |newest| source.seal_for_good(newest))?;
        let names = layers.iter().map(String::as_str).chain([TEMPLATE_SUMS, TEMPLATE_MEMORY]);
        names.into_iter().try_for_each(|name| self.put(&source.path(name), name))
    }

    /// Merges a copy that has no changes and never will have, which takes no data. Returns whether it was one.
    pub(crate) fn keep_as_it_is(&self) -> io::Result<bool> {
        let own = |(own, borrowed)| fs::rename(self.path(borrowed), self.path(own));
        if self.is_unchanged() { BORROWED.into_iter().try_for_each(own).map(|()| true) } else { Ok(false) }
    }

    fn copy_template(&self) -> io::Result<()> {
        BORROWED.into_iter().try_for_each(|(own, borrowed)| {
            let own = self.create(own)?;
            smolder_sparse::copy_on_write_by_page(&own);
            smolder_sparse::copy(&self.open(borrowed)?, &own).and_then(|()| Self::seal(&own))
        })
    }

    /// Trades the layers for the memory of a [`Self::copy`] that has been merged. After a failure
    /// the snapshot is of use only under changes that are all of its memory.
    pub fn rebase(&self, merged: &Self) -> io::Result<()> {
        const NEXT: &str = "template.new";
        BORROWED.into_iter().rev().try_for_each(|(own, borrowed)| {
            self.put(&merged.path(own), NEXT).and_then(|()| fs::rename(self.path(NEXT), self.path(borrowed)))
        })?;
        self.remove_layers()
    }

    pub fn is_merged(&self) -> bool {
        !self.has(TEMPLATE_MEMORY)
    }

    /// Whether it is its template and nothing more, and so can be loaded as it is.
    pub fn is_unchanged(&self) -> bool {
        !self.is_merged() && !self.has(CHANGES) && self.layers().is_empty()
    }

    /// Without reflinks a merge copies all the memory in use, so it waits until the layers have cost as much.
    pub fn is_worth_merging(&self) -> io::Result<bool> {
        let layers = self.layers();
        Ok(layers.len() >= MOST_LAYERS
            || layers.iter().map(|name| self.bytes(name)).sum::<u64>() >= self.bytes(TEMPLATE_MEMORY)
            || smolder_sparse::shares_blocks(&self.0)?)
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
        self.write_json(NEXT_ASLEEP, record)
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

    /// A guest that has run on is not to be taken back to this snapshot.
    pub fn spend(&self) -> io::Result<()> {
        self.remove(ASLEEP)
    }

    /// Every later Firecracker reads it, each under its own UID.
    fn seal(file: &File) -> io::Result<()> {
        fchown(file, Some(0), Some(0))?;
        file.set_permissions(Permissions::from_mode(0o444))
    }

    fn seal_for_good(&self, name: &str) -> io::Result<()> {
        self.open(name).and_then(|file| Self::seal(&file).and_then(|()| checksum::attach(&file)))
    }

    fn seal_state(&self) -> io::Result<()> {
        if self.has(SHARES) {
            checksum::attach(&self.open(SHARES)?)?;
        }
        self.seal_for_good(STATE)
    }

    pub fn memory(&self) -> io::Result<Memory> {
        Ok(Memory { pages: self.open(MEMORY)?, sums: self.open(SUMS)?, map: self.parse(PAGE_MAP)? })
    }

    /// After this the snapshot can be loaded.
    pub fn merge(&self) -> io::Result<Memory> {
        let mut changes = Vec::new();
        if !self.is_merged() {
            self.copy_template()?;
            changes = self.layers();
        }
        changes.extend(self.has(CHANGES).then(|| CHANGES.into()));
        let memory = self.memory()?;
        if !changes.is_empty() {
            self.seal_state()?;
        }
        changes.iter().try_for_each(|name| memory.merge(&self.open_intact(name)?))?;
        Ok(memory)
    }

    /// Gives back the space of a first merge that failed.
    pub fn undo_merge(&self) -> io::Result<()> {
        if self.is_merged() { Ok(()) } else { self.remove(MEMORY).and(self.remove(SUMS)) }
    }

    /// Removes what [`Self::merge`] would need in order to begin again.
    pub fn conclude(&self, memory: &Memory) -> io::Result<()> {
        memory.sync()?;
        if !self.is_merged() {
            self.sync_folder()?;
            self.remove(TEMPLATE_MEMORY).and_then(|()| self.remove(TEMPLATE_SUMS))?;
            self.sync_folder()?;
        }
        self.remove_layers().and(self.discard_changes())
    }

    /// Merges it and reads all of it.
    pub fn verify(&self) -> io::Result<Memory> {
        self.check_state()?;
        let (manifest, memory) = (self.manifest()?, self.merge()?);
        let damaged = |error| io::Error::other(format!("{MEMORY} is damaged: {error}"));
        memory.verify(manifest.memory_bytes()).map_err(damaged)?;
        // A crash may have cut that short, and left a free page and its checksum at odds.
        memory.thin(|| false)?;
        self.conclude(&memory).map(|()| memory)
    }

    /// Makes a snapshot whose changes are all of its memory, as those of a guest that has just booted.
    pub fn found(&self, manifest: &Manifest, map: PageMap) -> io::Result<()> {
        self.write_json(PAGE_MAP, &serde_json::to_vec(&map)?)?;
        self.write_json(MANIFEST, &serde_json::to_vec(manifest)?)?;
        Memory::blank(self.create(MEMORY)?, self.create(SUMS)?, map, manifest.memory_bytes())?;
        Self::seal(&self.open(MEMORY)?)?;
        self.conclude(&self.merge()?)?;
        self.sync_folder()
    }
}
