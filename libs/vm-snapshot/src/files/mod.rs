//! The files of a snapshot, in the folder of a template, a sandbox or a checkpoint.
//!
//! A sandbox begins with links to its template's. Each sleep adds the pages that changed, and
//! a merge then takes those into its own memory file.
//!
//! A snapshot holds the very Firecracker that wrote it, so an upgrade cannot strand it.

mod links;
mod marks;
mod merge;
mod sleep;

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use crate::memory::PageMap;
use smolder_config::Paths;

use crate::{Manifest, checksum, ignore_not_found};

pub const STATE: &str = "vmstate";
pub const DIFF: &str = "changes";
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
/// Each of a snapshot's own files, and the name of the link that stands in for it.
const BORROWED: [(&str, &str); 2] = [(SUMS, TEMPLATE_SUMS), (MEMORY, TEMPLATE_MEMORY)];

#[derive(Clone)]
pub struct SnapshotDir(pub PathBuf);

/// In a jail too. A pod's members have the drives from 1.
pub fn image_disk_name(drive: u32) -> String {
    if drive == 0 { DISK.into() } else { format!("{DISK}{drive}") }
}

/// A writable drive: an upper on disk, and then the volumes. Each snapshot has its own, which only its owner copies.
pub fn writable_disk_name(store: u32) -> String {
    format!("store{store}")
}

fn layer_name(layer: usize) -> String {
    format!("{DIFF}.{layer}")
}

pub(crate) fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    fs::write(path, bytes).and_then(|()| File::open(path)?.sync_all())
}

fn damaged(name: &str) -> io::Error {
    io::Error::other(format!("{name} is damaged: it does not match its checksum"))
}

impl SnapshotDir {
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
        ignore_not_found(fs::remove_file(self.path(name)))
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

    /// Refuses a damaged state of the VM or of its bind mounts, and a damaged map of its pages.
    pub fn check_state(&self) -> io::Result<()> {
        self.check_page_map()?;
        [STATE]
            .into_iter()
            .chain(self.has(SHARES).then_some(SHARES))
            .try_for_each(|name| self.open_intact(name).map(drop))
    }

    /// A guest runs without it, but its next sleep could not be merged.
    pub fn check_page_map(&self) -> io::Result<()> {
        self.parse::<PageMap>(PAGE_MAP).map(drop)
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

    pub fn sync_dir(&self) -> io::Result<()> {
        File::open(&self.0)?.sync_all()
    }

    pub fn manifest(&self) -> io::Result<Manifest> {
        self.parse(MANIFEST)
    }

    /// Otherwise what the guest has freed stays in the snapshot.
    pub fn knows_free_pages(&self) -> io::Result<bool> {
        Ok(self.parse::<PageMap>(PAGE_MAP)?.is_known())
    }

    /// The file for Firecracker to map.
    pub fn memory_path(&self) -> PathBuf {
        Some(self.path(MEMORY)).filter(|own| own.exists()).unwrap_or_else(|| self.path(TEMPLATE_MEMORY))
    }

    /// Any file will do for a drive that the guest has never used.
    pub fn image_disk(&self, drive: u32) -> PathBuf {
        Some(self.path(&image_disk_name(drive)))
            .filter(|used| used.exists())
            .unwrap_or_else(|| self.path(DISK))
    }

    pub fn writable_disk(&self, store: u32) -> PathBuf {
        self.path(&writable_disk_name(store))
    }

    /// It stays after its container, since the guest may still have one of its files open.
    pub fn set_image_disk(&self, drive: u32, disk: &Path) -> io::Result<PathBuf> {
        self.put(disk, &image_disk_name(drive)).map(|()| self.path(&image_disk_name(drive)))
    }

    /// Copies in the programs, which may lie on another filesystem.
    pub fn copy_programs(&self, paths: &Paths) -> io::Result<()> {
        [(&paths.firecracker, FIRECRACKER), (&paths.jailer, JAILER)].into_iter().try_for_each(
            |(source, name)| {
                fs::copy(source, self.path(name))?;
                fs::set_permissions(self.path(name), Permissions::from_mode(0o755))?;
                File::open(self.path(name))?.sync_all()
            },
        )
    }

    pub fn is_merged(&self) -> bool {
        !self.has(TEMPLATE_MEMORY)
    }

    /// Whether it is its template and nothing more, and so can be loaded as it is.
    pub fn is_unchanged(&self) -> bool {
        !self.is_merged() && !self.has(DIFF) && self.layers().is_empty()
    }

    pub fn discard_diff(&self) -> io::Result<()> {
        self.remove(DIFF)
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
}
