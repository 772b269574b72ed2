//! What volumes and drives have in common: each is a folder with a record, which appears and goes by one rename.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;
use smolder_config::StorageName;

use crate::files::write_json;

pub(crate) const RECORD: &str = "record.json";
/// Begins the name of a folder that is on its way in or out.
const PASSING: &str = ".passing-";

pub(crate) struct Shelf {
    pub folder: PathBuf,
    /// "volume" or "drive".
    pub kind: &'static str,
}

pub struct Listed<T> {
    pub name: StorageName,
    pub found: io::Result<T>,
}

pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis().try_into().unwrap_or(u64::MAX))
}

pub(crate) fn read<T: DeserializeOwned>(folder: &Path) -> io::Result<T> {
    let parsed = serde_json::from_slice(&fs::read(folder.join(RECORD))?);
    parsed
        .map_err(|error| io::Error::other(format!("its {RECORD} is damaged, or of a later release: {error}")))
}

impl Shelf {
    pub fn path(&self, name: &StorageName) -> PathBuf {
        self.folder.join(name.to_string())
    }

    /// Words an error for a thing that is not there.
    pub fn missing(&self, name: &StorageName) -> impl Fn(io::Error) -> io::Error {
        let (kind, namespace) = (self.kind, self.folder.file_name().unwrap_or_default());
        let message =
            format!("there is no {kind} {name} in namespace {namespace:?}; see `smolder {kind} ls`");
        move |error| {
            if error.kind() == ErrorKind::NotFound { io::Error::new(error.kind(), &*message) } else { error }
        }
    }

    /// Returns a lock, for as long as the caller has a folder on its way. Whoever is alone first removes
    /// those that a crash has left.
    fn begin(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::open(&self.folder)?;
        if lock.try_lock().is_ok() {
            for entry in fs::read_dir(&self.folder)?.collect::<io::Result<Vec<_>>>()? {
                if entry.file_name().to_string_lossy().starts_with(PASSING) {
                    // Another host does not see the lock. Its own rename then fails, and places no half of a folder.
                    let _ = self.passing().and_then(|passing| fs::rename(entry.path(), &passing));
                }
            }
        }
        lock.lock_shared().map(|()| lock)
    }

    fn passing(&self) -> io::Result<tempfile::TempDir> {
        tempfile::Builder::new().prefix(PASSING).tempdir_in(&self.folder)
    }

    pub fn create(
        &self,
        name: &StorageName,
        record: &impl Serialize,
        fill: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (_busy, mut draft) = (self.begin()?, self.passing()?);
        fill(draft.path()).and_then(|()| write_json(&draft.path().join(RECORD), record))?;
        // No folder with anything in it is ever replaced, and network filesystems have no flag for that.
        fs::rename(&draft, self.path(name)).map_err(|error| match error.kind() {
            ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists => {
                io::Error::new(ErrorKind::AlreadyExists, format!("there is already a {} {name}", self.kind))
            }
            _ => error,
        })?;
        draft.disable_cleanup(true);
        self.folder.ancestors().take(3).try_for_each(|folder| File::open(folder)?.sync_all())
    }

    /// `lock` is released once nobody can find it any more.
    pub fn remove(&self, name: &StorageName, lock: File) -> io::Result<()> {
        let (_busy, passing) = (self.begin()?, self.passing()?);
        fs::rename(self.path(name), &passing)?;
        drop(lock);
        File::open(&self.folder)?.sync_all().and_then(|()| passing.close())
    }

    pub fn list<T>(&self, look: impl Fn(&StorageName) -> io::Result<T>) -> io::Result<Vec<Listed<T>>> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?.collect::<io::Result<Vec<_>>>()?,
        };
        let mut names: Vec<StorageName> =
            entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
        names.sort();
        Ok(names.into_iter().map(|name| Listed { found: look(&name), name }).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_a_crash_left_on_its_way_goes_and_what_is_being_made_stays() {
        let root = tempfile::tempdir().unwrap();
        let shelf = Shelf { folder: root.path().join("volumes/default"), kind: "volume" };
        fs::create_dir_all(shelf.folder.join(".passing-crashed/data")).unwrap();
        let [a, b] = ["a", "b"].map(|name| name.parse().unwrap());
        shelf.create(&a, &0, |_| shelf.create(&b, &0, |_| Ok(()))).unwrap();
        let mut names: Vec<_> =
            fs::read_dir(&shelf.folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, ["a", "b"]);
    }
}
