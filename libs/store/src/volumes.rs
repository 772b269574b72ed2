//! Volumes: disks that outlive their sandboxes, at `volumes/NAMESPACE/NAME/data.ext4`.
//!
//! A sandbox holds a volume by a hard link in the sandbox's own directory, so the hold ends however the
//! sandbox does. After a reboot of the host, only the link of a suspended sandbox still counts: its guest
//! has the filesystem mounted, and will go on using it.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_config::{Config, MIB, Size, StorageName};

use crate::collection::{Collection, Listed, RECORD};
use crate::disk;
use crate::error::{StorageKind, StoreError};
use crate::files::{lock_dir, read_json, write_json};
use crate::layout::snapshot::SUSPEND_RECORD;
use crate::time::now_millis;

/// The disk, in a volume's directory.
const DATA: &str = "data.ext4";
/// The size of the smallest volume. The journal alone takes 4 MiB.
pub const MIN_VOLUME_SIZE: Size = Size(16 * MIB);
const MAX_SIZE: Size = Size(disk::MAX_BYTES);

#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-volume-1")]
struct Record {
    created_unix_millis: u64,
    /// The last hard link that a sandbox made to the disk, and the host's boot ID at that time.
    holder: Option<(PathBuf, String)>,
}

/// The volumes of one containerd namespace, or of one container.
#[derive(Clone)]
pub struct Volumes(Collection);

/// An open volume. It is locked exclusively until this value is dropped.
pub struct Volume {
    name: StorageName,
    dir: PathBuf,
    record: Record,
    lock: File,
}

fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// Checks the size of a volume, and returns it in bytes, rounded up to a whole MiB.
fn disk_bytes(size: Size) -> Result<u64, StoreError> {
    if !(MIN_VOLUME_SIZE..=MAX_SIZE).contains(&size) {
        return Err(StoreError::Size {
            kind: StorageKind::Volume,
            size,
            min: MIN_VOLUME_SIZE,
            max: MAX_SIZE,
        });
    }
    Ok(size.0.next_multiple_of(MIB))
}

/// Returns the ID of the sandbox whose directory, `NAMESPACE+ID`, holds `link`.
fn sandbox_id(link: &Path) -> Option<&str> {
    let dir_name = link.parent()?.file_name()?.to_str()?;
    dir_name.split_once('+').map(|(_namespace, id)| id)
}

impl Volumes {
    /// Names the volumes of `namespace`, which must be a single path component.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self(Collection::new(config.volumes().join(namespace), StorageKind::Volume))
    }

    /// Names a clone's own copies of its source's volumes, which are in the clone's snapshot directory.
    pub fn owned_by_container(snapshot: &Path) -> Self {
        Self(Collection::new(snapshot.join("volumes"), StorageKind::Volume))
    }

    /// Creates a volume with an empty filesystem.
    pub fn create(&self, name: &StorageName, size: Size) -> io::Result<()> {
        let bytes = disk_bytes(size)?;
        self.create_with(name, |data| disk::make_volume(data, bytes))
    }

    /// Creates a volume that is a copy of the disk `source`.
    pub fn create_copy_of(&self, name: &StorageName, source: &Path) -> io::Result<()> {
        self.create_with(name, |data| disk::copy(source, data)?.sync_all())
    }

    /// Returns whether a volume of this name exists.
    pub fn has(&self, name: &StorageName) -> bool {
        self.0.path(name).exists()
    }

    /// Opens a volume, and waits while someone else has it open.
    pub fn open(&self, name: &StorageName) -> io::Result<Volume> {
        Volume::open(name, self.0.path(name)).map_err(|error| self.0.explain_not_found(name, error))
    }

    /// Opens each volume in turn, in the order of their names, and calls `read` for it.
    pub fn list<T>(&self, read: impl Fn(Volume) -> io::Result<T>) -> io::Result<Vec<Listed<T>>> {
        self.0.list(|name| read(self.open(name)?))
    }

    /// Removes a volume, unless a sandbox holds it.
    pub fn remove(&self, name: &StorageName) -> io::Result<()> {
        let volume = self.open(name)?;
        volume.check_free(None)?;
        self.0.remove(name, volume.lock)
    }

    /// Creates a volume whose disk `make_disk` writes, durably, at the path that it is given.
    fn create_with(
        &self,
        name: &StorageName,
        make_disk: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let record = Record { created_unix_millis: now_millis(), holder: None };
        self.0.create(name, &record, |dir| make_disk(&dir.join(DATA)))
    }
}

impl Volume {
    fn open(name: &StorageName, dir: PathBuf) -> io::Result<Self> {
        let lock = lock_dir(&dir)?;
        let record = read_json(&dir, RECORD)?;
        Ok(Self { name: name.clone(), dir, record, lock })
    }

    /// Returns the metadata of the volume's disk.
    pub fn status(&self) -> io::Result<fs::Metadata> {
        self.dir.join(DATA).metadata()
    }

    /// Returns when the volume was created.
    pub fn created_unix_millis(&self) -> u64 {
        self.record.created_unix_millis
    }

    /// Returns the ID of the sandbox that holds the volume, if one does.
    pub fn holder(&self) -> io::Result<Option<String>> {
        Ok(self.holding_link()?.map(|link| sandbox_id(link).unwrap_or_default().into()))
    }

    /// Makes a sandbox the volume's holder, by the hard link `link` in that sandbox's directory.
    ///
    /// A suspended sandbox that is being resumed has the link already, and must still be the holder.
    pub fn hold(&mut self, link: &Path) -> io::Result<()> {
        self.check_free(Some(link))?;
        if !link.exists() {
            fs::hard_link(self.dir.join(DATA), link)?;
        } else if self.holding_link()? != Some(link) {
            return Err(StoreError::VolumeChanged(self.name.clone()).into());
        }
        self.record.holder = Some((link.into(), boot_id()?));
        write_json(&self.dir, RECORD, &self.record)
    }

    /// Makes the file `replacement` the volume's disk, and points the holder's `link` at it. Only the
    /// holder may call this. The volume keeps its size if `replacement` is smaller.
    pub fn replace(&self, replacement: &Path, link: &Path) -> io::Result<()> {
        let file = File::options().write(true).open(replacement)?;
        file.set_len(self.status()?.len().max(file.metadata()?.len()))?;
        file.sync_all()?;
        fs::remove_file(link)?;
        fs::hard_link(replacement, link)?;
        fs::rename(replacement, self.dir.join(DATA))?;
        // The lock is an open descriptor of the volume's directory.
        self.lock.sync_all()
    }

    /// Grows the disk's file. The guest that holds the volume, or else the next one, grows the filesystem.
    pub fn grow(&self, size: Size) -> io::Result<()> {
        let bytes = disk_bytes(size)?;
        let current_bytes = self.status()?.len();
        if bytes < current_bytes {
            return Err(StoreError::VolumeShrinks(self.name.clone(), Size(current_bytes)).into());
        }
        let file = File::options().write(true).open(self.dir.join(DATA))?;
        file.set_len(bytes)?;
        file.sync_all()
    }

    /// Returns the recorded link, if it still holds the volume.
    fn holding_link(&self) -> io::Result<Option<&Path>> {
        let Some((link, linked_in_boot)) = &self.record.holder else { return Ok(None) };
        let inode = self.status()?.ino();
        if !link.metadata().is_ok_and(|metadata| metadata.ino() == inode) {
            return Ok(None);
        }
        let still_holds = *linked_in_boot == boot_id()? || link.with_file_name(SUSPEND_RECORD).exists();
        Ok(still_holds.then_some(link))
    }

    /// Fails if a link other than `own_link` holds the volume.
    fn check_free(&self, own_link: Option<&Path>) -> io::Result<()> {
        match self.holding_link()? {
            Some(link) if Some(link) != own_link => {
                let holder = sandbox_id(link).unwrap_or_default();
                Err(StoreError::VolumeInUse(self.name.clone(), holder.into()).into())
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::files::assert_round_trip;

    #[test]
    fn the_released_format_keeps_its_field_names() {
        assert_round_trip::<Record>(r#"{"format":"smolder-volume-1","created_unix_millis":1,"holder":null}"#);
        assert_round_trip::<Record>(
            r#"{"format":"smolder-volume-1","created_unix_millis":1798528000000,
            "holder":["/var/lib/smolder/snapshots/7/sandboxes/default+a/volume0","0f2c4e6a\n"]}"#,
        );
    }
}
