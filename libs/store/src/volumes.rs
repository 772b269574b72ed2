//! Volumes: `volumes/NAMESPACE/NAME/data.ext4`.
//!
//! A sandbox holds one by a hard link in its own folder, so the hold ends however the sandbox does. After a
//! reboot only a sleeper's still counts: its guest has the filesystem mounted, and will go on with it.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::layout::snapshot::SUSPEND_RECORD;
use serde::{Deserialize, Serialize};
use smolder_config::{Config, MIB, Size, StorageName};

use crate::disk;
use crate::files::{lock_dir, write_json};
use crate::shelf::{self, Listed, RECORD, Shelf};

const DATA: &str = "data.ext4";
/// A journal takes 4 MiB.
const LEAST: Size = Size(16 * MIB);

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-volume-1")]
struct Record {
    created_unix_millis: u64,
    /// The last link that was made to it, and the host's boot ID then.
    holder: Option<(PathBuf, String)>,
}

pub struct Volumes(Shelf);

/// It is locked until this is dropped.
pub struct Volume {
    name: StorageName,
    folder: PathBuf,
    record: Record,
    lock: File,
}

fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

fn checked(size: Size) -> io::Result<u64> {
    if !(LEAST..=Size(disk::MAX_BYTES)).contains(&size) {
        let message =
            format!("a volume's size must be from {LEAST} to {}, not {size}", Size(disk::MAX_BYTES));
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(size.0.next_multiple_of(MIB))
}

impl Volumes {
    /// `namespace` must be one component of a path.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self(Shelf { folder: config.volumes().join(namespace), kind: "volume" })
    }

    /// A clone's own copies, in its snapshot.
    pub fn owned_by_container(snapshot: &Path) -> Self {
        Self(Shelf { folder: snapshot.join("volumes"), kind: "volume" })
    }

    fn add(&self, name: &StorageName, fill: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let record = Record { created_unix_millis: shelf::now(), holder: None };
        self.0.create(name, &record, |draft| fill(&draft.join(DATA)))
    }

    pub fn create(&self, name: &StorageName, size: Size) -> io::Result<()> {
        let bytes = checked(size)?;
        self.add(name, |data| disk::make_volume(data, bytes))
    }

    pub fn create_copy_of(&self, name: &StorageName, source: &Path) -> io::Result<()> {
        self.add(name, |data| disk::copy(source, data)?.sync_all())
    }

    pub fn has(&self, name: &StorageName) -> bool {
        self.0.path(name).exists()
    }

    pub fn open(&self, name: &StorageName) -> io::Result<Volume> {
        let open = |folder: PathBuf| {
            let lock = lock_dir(&folder)?;
            Ok(Volume { name: name.clone(), record: shelf::read(&folder)?, folder, lock })
        };
        open(self.0.path(name)).map_err(self.0.missing(name))
    }

    pub fn list<T>(&self, look: impl Fn(Volume) -> io::Result<T>) -> io::Result<Vec<Listed<T>>> {
        self.0.list(|name| look(self.open(name)?))
    }

    pub fn remove(&self, name: &StorageName) -> io::Result<()> {
        let volume = self.open(name)?;
        volume.check_free(None)?;
        self.0.remove(name, volume.lock)
    }
}

impl Volume {
    pub fn status(&self) -> io::Result<fs::Metadata> {
        self.folder.join(DATA).metadata()
    }

    pub fn created_unix_millis(&self) -> u64 {
        self.record.created_unix_millis
    }

    fn link(&self) -> io::Result<Option<&Path>> {
        let Some((link, boot)) = &self.record.holder else { return Ok(None) };
        let is_linked = link.metadata().ok().map(|status| status.ino()) == Some(self.status()?.ino());
        Ok((is_linked && (*boot == boot_id()? || link.with_file_name(SUSPEND_RECORD).exists()))
            .then_some(link))
    }

    /// The ID of the sandbox that has it.
    pub fn holder(&self) -> io::Result<Option<String>> {
        let id = |link: &Path| Some(link.parent()?.file_name()?.to_str()?.split_once('+')?.1.to_owned());
        Ok(self.link()?.map(|link| id(link).unwrap_or_default()))
    }

    fn check_free(&self, but_for: Option<&Path>) -> io::Result<()> {
        match self.holder()? {
            Some(id) if self.link()? != but_for => Err(io::Error::new(
                ErrorKind::ResourceBusy,
                format!("the volume {} is in use by {id}", self.name),
            )),
            _ => Ok(()),
        }
    }

    /// `link` is in a sandbox's folder. A sleeper that is continued has it already, and it must still be this volume.
    pub fn hold(&mut self, link: &Path) -> io::Result<()> {
        self.check_free(Some(link))?;
        if !link.exists() {
            fs::hard_link(self.folder.join(DATA), link)?;
        } else if self.link()? != Some(link) {
            return Err(io::Error::other(format!(
                "the volume {} has been another's since it slept",
                self.name
            )));
        }
        self.record.holder = Some((link.into(), boot_id()?));
        write_json(&self.folder.join(RECORD), &self.record)
    }

    /// For its holder: puts the synced file `next` in the place of its data and of `link`.
    pub fn replace(&self, next: &Path, link: &Path) -> io::Result<()> {
        let file = File::options().write(true).open(next)?;
        file.set_len(self.status()?.len().max(file.metadata()?.len())).and_then(|()| file.sync_all())?;
        fs::remove_file(link).and_then(|()| fs::hard_link(next, link))?;
        fs::rename(next, self.folder.join(DATA)).and_then(|()| self.lock.sync_all())
    }

    /// Only the file grows. The guest that has it, or the next, then has the filesystem fill that.
    pub fn grow(&self, size: Size) -> io::Result<()> {
        let (bytes, now) = (checked(size)?, self.status()?.len());
        if bytes < now {
            let message = format!("the volume {} has {}, and never shrinks", self.name, Size(now));
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        let file = File::options().write(true).open(self.folder.join(DATA))?;
        file.set_len(bytes).and_then(|()| file.sync_all())
    }
}
