//! Reads one saved upper. A guest has chosen all that is in it, so this is work for a parser process.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smolder_confine::{Access, Fd};
use smolder_erofs::{DataDevices, Replay};
use smolder_proto::Piece;
use smolder_upper::{Pieces, Resolver, Source};

use crate::error::{Error, NO_ROOT};
use crate::format::{BLOCK_BYTES, read_headers};
use crate::source::TreeSource;
use crate::stream::{read_pieces, write_pieces};
use crate::tree::Tree;

/// The open files of one overlay's saved upper, which can be given to a parser process.
#[derive(Serialize, Deserialize)]
pub struct SavedUpper {
    pub(crate) stored: Stored,
    /// The image's mount, if the upper's references to the image are to be resolved.
    pub(crate) image: Option<Fd>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Stored {
    Journal(StoredInJournal),
    /// Release 0.1.0 saved each upper as an EROFS blob.
    Blob(Fd),
}

/// An upper in a journal or in an index.
#[derive(Serialize, Deserialize)]
pub(crate) struct StoredInJournal {
    pub journal: Fd,
    /// For an index, the upper's disk.
    pub disk: Option<Fd>,
    /// How many of the journal's commits count.
    pub commits: usize,
    pub overlay: u32,
}

impl StoredInJournal {
    /// Returns the file that has the files' data.
    fn data(&self) -> &File {
        self.disk.as_ref().unwrap_or(&self.journal)
    }

    /// Returns the tree with the file that has its data, and the number of blocks of that file which may hold data.
    fn load(&self) -> Result<(Arc<(File, Tree)>, u32), Error> {
        let mut headers = read_headers(&self.journal)?;
        headers.truncate(self.commits);
        let data_blocks = match &self.disk {
            Some(disk) => (disk.metadata()?.len() / BLOCK_BYTES).try_into().unwrap_or(u32::MAX),
            None => headers.last().expect("a journal has a commit").end_block.get(),
        };
        Ok((Arc::new((self.data().try_clone()?, Tree::load(&self.journal, &headers)?)), data_blocks))
    }

    fn source(&self) -> Result<Option<Box<dyn Source>>, Error> {
        let (loaded, _) = self.load()?;
        let Some(root) = loaded.1.upper_root(self.overlay) else { return Ok(None) };
        // A guest overwrites the data on an upper's disk, so an index cannot tell whether a file has changed.
        let journal_id = Some(self.journal.metadata()?.ino()).filter(|_| self.disk.is_none());
        Ok(Some(Box::new(TreeSource::new(loaded, root, HashSet::new()).with_versions(journal_id))))
    }
}

impl SavedUpper {
    /// Reads the upper in this process. Returns `None` if the journal has nothing for the overlay.
    pub fn source(&self) -> Result<Option<Box<dyn Source>>, Error> {
        let upper = match &self.stored {
            Stored::Journal(stored) => stored.source()?,
            Stored::Blob(blob) => Some(Box::new(Replay::open(blob.try_clone()?)?) as _),
        };
        Ok(match (upper, &self.image) {
            (Some(upper), Some(image)) => Some(Box::new(Resolver::new(upper, &image.path())?)),
            (upper, _) => upper,
        })
    }

    /// Reads the upper in a parser process. There are no pieces if the journal has nothing for the overlay.
    pub fn pieces(self) -> io::Result<impl Iterator<Item = io::Result<Piece>> + Send> {
        let access = if self.image.is_some() { Access::ReadDirectories } else { Access::Files };
        let output = smolder_confine::stream(access, self, |(upper, pipe)| {
            upper.source()?.map_or(Ok(()), |source| write_pieces(Pieces::new(vec![source]), &pipe))
        });
        output.map(read_pieces)
    }

    /// Writes a view of the root's upper in this process. Returns whether the view has data on the image disk.
    pub(crate) fn write_view(&self, output: &File) -> Result<bool, Error> {
        let (Stored::Journal(stored), Some(image)) = (&self.stored, &self.image) else { return Err(NO_ROOT) };
        let (loaded, data_blocks) = stored.load()?;
        let mut devices = DataDevices::new(data_blocks);
        let mut placed = HashSet::new();
        for (&number, inode) in loaded.1.inodes.iter().filter(|(_, inode)| !inode.attributes.is_metacopy) {
            if devices.place(number, inode.attributes.size, &Vec::from_iter(inode.runs.iter())) {
                placed.insert(number);
            }
        }
        let root = loaded.1.upper_root(stored.overlay).ok_or(NO_ROOT)?;
        let upper = Resolver::new(Box::new(TreeSource::new(loaded, root, placed)), &image.path())?;
        let pieces = Pieces::new(vec![Box::new(upper.leave_data_in_image())]);
        smolder_erofs::view_from_upper(pieces, output, &mut devices)?;
        Ok(devices.uses_image())
    }
}
