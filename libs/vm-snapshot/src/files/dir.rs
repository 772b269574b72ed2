//! Operations on single files of a snapshot's directory, by name.

use std::fs::{self, File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use smolder_store::{ignore_not_found, sync_dirs};

use super::checksum;
use super::names::MANIFEST;
use crate::error::Damage;
use crate::manifest::{Manifest, ManifestVersion};

/// A snapshot's directory, with no knowledge of how its files belong together.
#[derive(Clone, Copy)]
pub struct Dir<'a>(&'a Path);

impl<'a> Dir<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self(path)
    }

    pub fn as_path(self) -> &'a Path {
        self.0
    }

    pub fn path(self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn has(self, name: &str) -> bool {
        self.path(name).exists()
    }

    /// Returns a file's metadata. An error names the file.
    pub fn metadata(self, name: &str) -> io::Result<fs::Metadata> {
        self.path(name).metadata().map_err(|error| with_name(name, &error))
    }

    /// Returns the disk space that a file takes, or 0 if it does not exist.
    pub fn allocated_bytes(self, name: &str) -> u64 {
        self.path(name).metadata().map_or(0, |metadata| metadata.blocks() * 512)
    }

    /// Opens a file for reading and writing. An error names the file.
    pub fn open(self, name: &str) -> io::Result<File> {
        File::options().read(true).write(true).open(self.path(name)).map_err(|error| with_name(name, &error))
    }

    /// Creates an empty file. An existing file is unlinked and not truncated, because it may be a hard link
    /// to another snapshot's.
    pub fn create(self, name: &str) -> io::Result<File> {
        self.remove(name)?;
        File::options().read(true).write(true).create_new(true).mode(0o600).open(self.path(name))
    }

    /// Removes a file, if it exists.
    pub fn remove(self, name: &str) -> io::Result<()> {
        ignore_not_found(fs::remove_file(self.path(name)))
    }

    pub fn rename(self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.path(from), self.path(to))
    }

    /// Makes `name` a hard link to `source`, in place of any file of that name.
    pub fn link(self, source: &Path, name: &str) -> io::Result<()> {
        self.remove(name)?;
        fs::hard_link(source, self.path(name))
    }

    /// Makes the directory's entries durable.
    pub fn sync(self) -> io::Result<()> {
        sync_dirs(self.0, 1)
    }

    /// Writes a file in place and syncs it. The write is not atomic, so this is only for files that nobody
    /// reads until a later rename has committed them or their directory.
    pub fn write_synced(self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let path = self.path(name);
        fs::write(&path, bytes)?;
        File::open(path)?.sync_all()
    }

    /// Writes JSON and its checksum, as [`Self::write_synced`] does.
    pub fn write_json(self, name: &str, json: &[u8]) -> io::Result<()> {
        self.write_synced(name, &checksum::append(json))
    }

    /// Reads a file that [`Self::write_json`] wrote.
    pub fn read_json<T: DeserializeOwned>(self, name: &str) -> io::Result<T> {
        parse(name, &self.read(name)?)
    }

    /// Reads the manifest, and fails if its guest agent is too old.
    pub fn manifest(self) -> io::Result<Manifest> {
        let text = self.read(MANIFEST)?;
        parse::<ManifestVersion>(MANIFEST, &text)?.check()?;
        parse(MANIFEST, &text)
    }

    fn read(self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open(name)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Gives a file to root, and lets everyone read it: each later Firecracker runs under a UID of its own.
pub fn make_readonly(file: &File) -> io::Result<()> {
    fchown(file, Some(0), Some(0))?;
    file.set_permissions(Permissions::from_mode(0o444))
}

/// Checks and parses `text`, which is the contents of the JSON file `name`.
fn parse<T: DeserializeOwned>(name: &str, text: &[u8]) -> io::Result<T> {
    let json = checksum::strip(text).ok_or_else(|| Damage::Checksum(name.into()))?;
    serde_json::from_slice(json).map_err(|error| Damage::Unreadable(name.into(), error).into())
}

fn with_name(name: &str, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{name}: {error}"))
}
