//! Finds the uppers that a containerd snapshot has stored.
//!
//! They are in the journal if there is one, or else in the upper's disk if that has an index. Otherwise each upper is
//! an EROFS blob, as release 0.1.0 saved it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use smolder_confine::{Access, Fd};
use smolder_store::layout::snapshot::{DISK, JOURNAL, LOWER, UPPER_DISK, UPPER_INDEX, blob_name};
use smolder_upper::Pieces;

use crate::error::{Error, NO_ROOT};
use crate::format::Header;
use crate::saved_upper::{SavedUpper, Stored, StoredInJournal};

/// The uppers of one containerd snapshot. Later commits to the journal do not change what this value reads.
pub struct SavedUppers {
    dir: PathBuf,
    journal: Option<OpenJournal>,
}

/// A journal or an index.
struct OpenJournal {
    file: File,
    /// For an index, the upper's disk.
    disk: Option<File>,
    headers: Vec<Header>,
}

impl OpenJournal {
    fn open(dir: &Path) -> Result<Option<Self>, Error> {
        let open = |name, disk| {
            let opened = crate::journal::open(&dir.join(name), false)?;
            Ok(opened.map(|(file, headers)| Self { file, disk, headers }))
        };
        if let Some(journal) = open(JOURNAL, None)? {
            return Ok(Some(journal));
        }
        match File::open(dir.join(UPPER_DISK)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            disk => open(UPPER_INDEX, Some(disk?)),
        }
    }

    /// Returns the file that has the files' data.
    fn data(&self) -> &File {
        self.disk.as_ref().unwrap_or(&self.file)
    }

    fn last(&self) -> &Header {
        self.headers.last().expect("a journal has a commit")
    }
}

impl SavedUppers {
    /// Opens the uppers of the containerd snapshot in `dir`. No tree is read yet.
    pub fn open(dir: &Path) -> Result<Self, Error> {
        Ok(Self { dir: dir.into(), journal: OpenJournal::open(dir)? })
    }

    /// Makes `link` a hard link to the journal or the index, so that [`Self::open_earlier`] can find this commit after
    /// the file has been replaced. The caller must hold the journal's lock.
    pub fn link(&self, link: &Path) -> Result<(), Error> {
        let name = if self.journal.as_ref().ok_or(NO_ROOT)?.disk.is_some() { UPPER_INDEX } else { JOURNAL };
        Ok(std::fs::hard_link(self.dir.join(name), link)?)
    }

    /// Opens an earlier commit through a link from [`Self::link`]. Only its metadata may be read.
    pub fn open_earlier(dir: &Path, link: &Path, commit: u64) -> Result<Self, Error> {
        let (file, mut headers) = crate::journal::open(link, false)?.ok_or(NO_ROOT)?;
        let position = headers.iter().position(|header| header.id == commit);
        headers.truncate(position.ok_or(Error::Damaged("it lacks an earlier commit"))? + 1);
        Ok(Self { dir: dir.into(), journal: Some(OpenJournal { file, disk: None, headers }) })
    }

    /// Returns the ID of the last commit, or `None` if there is neither a journal nor an index.
    pub fn commit(&self) -> Option<u64> {
        self.journal.as_ref().map(|journal| journal.last().id.get())
    }

    /// Returns a text that changes whenever the root's upper or its place on disk does, or `None` if no root has
    /// been saved.
    pub fn version(&self) -> Option<String> {
        match &self.journal {
            Some(journal) => Some(format!("{}-{}", journal.file.metadata().ok()?.ino(), journal.last().id)),
            None => {
                let blob = self.dir.join(blob_name(0)).metadata().ok()?;
                Some(format!("{}-{}.{}", blob.ino(), blob.mtime(), blob.mtime_nsec()))
            }
        }
    }

    /// Returns when the guest had these files, or `None` if none have been saved.
    pub fn time(&self) -> Option<SystemTime> {
        match &self.journal {
            Some(journal) => {
                Some(SystemTime::UNIX_EPOCH + Duration::from_millis(journal.last().unix_millis.get()))
            }
            None => self.dir.join(blob_name(0)).metadata().and_then(|blob| blob.modified()).ok(),
        }
    }

    /// Opens the upper of the overlay with this number, unless nothing has been saved. Overlay 0 is the container's root,
    /// whose upper may refer to the image.
    pub fn upper(&self, overlay: u32) -> io::Result<Option<SavedUpper>> {
        let stored = match &self.journal {
            Some(journal) => Stored::Journal(StoredInJournal {
                journal: Fd::of(&journal.file)?,
                disk: journal.disk.as_ref().map(Fd::of).transpose()?,
                commits: journal.headers.len(),
                overlay,
            }),
            None => match Fd::open(&self.dir.join(blob_name(overlay))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                blob => Stored::Blob(blob?),
            },
        };
        Ok(Some(SavedUpper { stored, image: None }))
    }

    /// Opens the root's upper so that its references are resolved, unless nothing has been saved. The image must be mounted.
    pub fn resolved_root(&self) -> io::Result<Option<SavedUpper>> {
        let Some(upper) = self.upper(0)? else { return Ok(None) };
        Ok(Some(SavedUpper { image: Some(Fd::open(&self.dir.join(LOWER))?), ..upper }))
    }

    /// Writes an EROFS filesystem of [`Self::resolved_root`] to the empty file `output`. It is a view, and this returns
    /// the devices with which it must be mounted, in their order. Only a journal or an index can have a view.
    pub fn write_view(&self, output: &File) -> Result<Vec<File>, Error> {
        let mut devices = vec![self.journal.as_ref().ok_or(NO_ROOT)?.data().try_clone()?];
        let arguments = (self.resolved_root()?.ok_or(NO_ROOT)?, Fd::of(output)?);
        let uses_image = smolder_confine::run(Access::ReadDirectories, arguments, |(upper, output)| {
            Ok(upper.write_view(&output)?)
        })?;
        if uses_image {
            devices.push(File::open(self.dir.join(DISK))?);
        }
        Ok(devices)
    }

    /// Does what [`Self::write_view`] does, but copies the data, for a kernel that cannot mount a view.
    pub fn write_copy(&self, output: &File) -> io::Result<()> {
        let arguments = (self.resolved_root()?.ok_or(NO_ROOT)?, Fd::of(output)?);
        smolder_confine::run(Access::ReadDirectories, arguments, |(upper, output)| {
            smolder_erofs::blob_from_upper(Pieces::new(vec![upper.source()?.ok_or(NO_ROOT)?]), &output)?;
            Ok(())
        })
    }
}
