//! Reads the uppers that a containerd snapshot has stored.
//!
//! They are in the journal if there is one, or else in the upper's disk if that has an index. Otherwise each upper is
//! an EROFS blob, as release 0.1.0 saved it.

use std::cell::OnceCell;
use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use smolder_erofs::{DataDevices, Replay};
use smolder_store::layout::snapshot::{DISK, JOURNAL, LOWER, UPPER_DISK, UPPER_INDEX, blob_name};
use smolder_upper::{Pieces, Resolver, Source};

use crate::error::Error;
use crate::format::{BLOCK_BYTES, Header};
use crate::source::TreeSource;
use crate::tree::Tree;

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
    loaded: OnceCell<Arc<(File, Tree)>>,
}

impl OpenJournal {
    fn open(dir: &Path) -> Result<Option<Self>, Error> {
        let open = |name, disk| {
            let opened = crate::journal::open(&dir.join(name), false)?;
            Ok(opened.map(|(file, headers)| Self { file, disk, headers, loaded: OnceCell::new() }))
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

    fn data_blocks(&self) -> io::Result<u32> {
        let Some(disk) = &self.disk else { return Ok(self.last().end_block.get()) };
        Ok((disk.metadata()?.len() / BLOCK_BYTES).try_into().unwrap_or(u32::MAX))
    }

    fn last(&self) -> &Header {
        self.headers.last().expect("a journal has a commit")
    }

    fn load(&self) -> Result<Arc<(File, Tree)>, Error> {
        if let Some(loaded) = self.loaded.get() {
            return Ok(Arc::clone(loaded));
        }
        let loaded = Arc::new((self.data().try_clone()?, Tree::load(&self.file, &self.headers)?));
        Ok(Arc::clone(self.loaded.get_or_init(|| loaded)))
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
        Ok(Self {
            dir: dir.into(),
            journal: Some(OpenJournal { file, disk: None, headers, loaded: OnceCell::new() }),
        })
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

    /// Opens the upper of the overlay with this number, if it has been saved. Overlay 0 is the container's root,
    /// whose upper may refer to the image.
    pub fn source(&self, overlay: u32) -> Result<Option<Box<dyn Source>>, Error> {
        let Some(journal) = &self.journal else {
            return match File::open(self.dir.join(blob_name(overlay))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
                blob => Ok(Some(Box::new(Replay::open(blob?)?))),
            };
        };
        let loaded = journal.load()?;
        let root = loaded.1.upper_root(overlay);
        // A guest overwrites the data on an upper's disk, so an index cannot tell whether a file has changed.
        let journal_id = Some(journal.file.metadata()?.ino()).filter(|_| journal.disk.is_none());
        let source = root.map(|root| TreeSource::new(loaded, root, HashSet::new()).with_versions(journal_id));
        Ok(source.map(|source| Box::new(source) as Box<dyn Source>))
    }

    /// Opens the root's upper, if it has been saved, with its references resolved. The image must be mounted.
    pub fn resolved_root(&self) -> Result<Option<Box<dyn Source>>, Error> {
        let Some(upper) = self.source(0)? else { return Ok(None) };
        Ok(Some(Box::new(Resolver::new(upper, &self.dir.join(LOWER))?)))
    }

    /// Writes an EROFS filesystem of [`Self::resolved_root`] to the empty file `output`. It is a view, and this returns
    /// the devices with which it must be mounted, in their order. Only a journal or an index can have a view.
    pub fn write_view(&self, output: &File) -> Result<Vec<File>, Error> {
        let journal = self.journal.as_ref().ok_or(NO_ROOT)?;
        let loaded = journal.load()?;
        let mut devices = DataDevices::new(journal.data_blocks()?);
        let mut placed = HashSet::new();
        for (&number, inode) in loaded.1.inodes.iter().filter(|(_, inode)| !inode.attributes.is_metacopy) {
            if devices.place(number, inode.attributes.size, &Vec::from_iter(inode.runs.iter())) {
                placed.insert(number);
            }
        }
        let root = loaded.1.upper_root(0).ok_or(NO_ROOT)?;
        let upper = Resolver::new(Box::new(TreeSource::new(loaded, root, placed)), &self.dir.join(LOWER))?;
        smolder_erofs::view_from_upper(
            Pieces::new(vec![Box::new(upper.leave_data_in_image())]),
            output,
            &mut devices,
        )?;

        let mut files = vec![journal.data().try_clone()?];
        if devices.uses_image() {
            files.push(File::open(self.dir.join(DISK))?);
        }
        Ok(files)
    }

    /// Does what [`Self::write_view`] does, but copies the data, for a kernel that cannot mount a view.
    pub fn write_copy(&self, output: &File) -> Result<(), Error> {
        let pieces = Pieces::new(vec![self.resolved_root()?.ok_or(NO_ROOT)?]);
        Ok(smolder_erofs::blob_from_upper(pieces, output).map(drop)?)
    }
}

const NO_ROOT: Error = Error::Damaged("it lacks the container's root");
