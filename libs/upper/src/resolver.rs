//! Reads an upper as if its overlay had copied up everything that the upper refers to.
//!
//! The guest's overlay copies no data for a `chmod` or a rename. It marks the file in the upper as a *metacopy*, and
//! gives whatever was renamed a *redirect* to its path in the image. Neither a layer nor the host's overlay can
//! have such references.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, statx};
use smolder_proto::{Entry, Extent};

use crate::disk_runs::DiskRuns;
use crate::extents::Extents;
use crate::image_cursor::{ImageCursor, Lower};
use crate::pinned::{InodeId, XATTR_BUFFER_BYTES};
use crate::source::{Found, Source};

/// An overlay uses each name of its image at most once, although a rename during a read can show a name again. This
/// limit keeps a compromised guest from making a vast tree out of many references to one place.
const MAX_USES: u64 = 4;

/// The [`Source`] for an upper whose references to its image are replaced by what they refer to. A metacopy gets
/// its data, and a renamed directory becomes an opaque one with all of its entries.
pub struct Resolver {
    upper: Box<dyn Source>,
    image: ImageCursor,
    /// Whether a file's data is left on the image disk where possible.
    leaves_data_in_image: bool,
    /// The directories from the root down to the current one.
    dirs: Vec<Layers>,
    found: Node,
    /// How often each inode of the image has been used.
    uses: HashMap<InodeId, u64>,
    /// The metacopies with several names that have been counted in `uses`.
    counted_links: HashSet<u128>,
    xattr_buffer: Vec<u8>,
}

/// Where a node comes from.
#[derive(Clone, Copy, Default)]
struct Layers {
    is_in_upper: bool,
    /// Whether the node is a renamed directory or lies under one. The image's entries are then read too.
    is_moved: bool,
}

/// The node that was found last.
#[derive(Default)]
struct Node {
    layers: Layers,
    /// The node's name, or `/` for the root.
    name: Vec<u8>,
    link_id: Option<u128>,
    /// The image's inode that has the node's entries or its data.
    lower: Option<Lower>,
    /// The image's file, if the node's data is to be read from there.
    data: Option<(File, Extents)>,
}

impl Resolver {
    /// Reads `upper`, whose overlay had the directory `image` as its lower layer.
    pub fn new(upper: Box<dyn Source>, image: &Path) -> io::Result<Self> {
        Ok(Self {
            upper,
            image: ImageCursor::open(image)?,
            leaves_data_in_image: false,
            dirs: Vec::new(),
            found: Node::default(),
            uses: HashMap::new(),
            counted_links: HashSet::new(),
            xattr_buffer: vec![0; XATTR_BUFFER_BYTES],
        })
    }

    /// Gives a file of the image an `image_block` and no extents, if its data lies in one run on the image disk.
    #[must_use]
    pub fn leave_data_in_image(self) -> Self {
        Self { leaves_data_in_image: true, ..self }
    }

    fn current_dir(&self) -> Layers {
        self.dirs.last().copied().unwrap_or_default()
    }

    /// Removes the references from the entry of a node in the upper, and finds what lies beneath the node.
    fn resolve(&mut self, entry: &mut Entry) -> io::Result<()> {
        let redirect = std::mem::take(&mut entry.redirect);
        let is_metacopy = std::mem::take(&mut entry.is_metacopy);
        let file_type = FileType::from_raw_mode(entry.mode);
        let has_lower = if file_type.is_dir() { !entry.opaque } else { is_metacopy && file_type.is_file() };
        if !has_lower {
            return Ok(());
        }
        let lower = self.image.find(if redirect.is_empty() { &self.found.name } else { &redirect })?;
        self.found.lower =
            lower.filter(|lower| FileType::from_raw_mode(lower.inode.status.mode()) == file_type);
        if self.found.lower.is_none() && (is_metacopy || !redirect.is_empty()) {
            return Err(self.refusal("refers to something that is not in the image"));
        }
        if file_type.is_dir() && !redirect.is_empty() {
            entry.opaque = true;
            self.found.layers.is_moved = true;
        }
        Ok(())
    }

    /// Counts a use of the image's inode beneath the found node, and prepares to read its data.
    fn use_lower(&mut self, entry: &mut Entry) -> io::Result<()> {
        let Some(Lower { inode, .. }) = &self.found.lower else { return Ok(()) };
        if inode.status.is_dir() && !self.found.layers.is_moved {
            return Ok(());
        }
        let names = if inode.status.is_dir() { 1 } else { inode.status.nlink() };
        let uses = self.uses.entry(inode.id()).or_default();
        *uses += u64::from(self.found.link_id.is_none_or(|link| self.counted_links.insert(link)));
        if *uses > MAX_USES * names {
            return Err(self.refusal("refers to a part of the image that other files already use"));
        }
        if !inode.status.is_file() || entry.size == 0 {
            return Ok(());
        }
        entry.has_image_data = true;
        let file = File::open(inode.path())?;
        if self.leaves_data_in_image {
            entry.image_block = first_block_of_whole(file.try_clone()?, entry.size).unwrap_or(0);
        }
        let unread_bytes = if entry.image_block == 0 { entry.size } else { 0 };
        self.found.data = Some((file, Extents::new(0, unread_bytes)));
        Ok(())
    }

    fn refusal(&self, reason: &str) -> io::Error {
        io::Error::other(format!("\"{}\" {reason}", self.found.name.escape_ascii()))
    }
}

impl Source for Resolver {
    fn find_root(&mut self) -> io::Result<Found> {
        let layers = Layers { is_in_upper: true, is_moved: false };
        self.found = Node { layers, name: b"/".into(), ..Node::default() };
        self.upper.find_root()
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        let Layers { is_in_upper, is_moved } = self.current_dir();
        let in_upper = if is_in_upper { self.upper.find(name)? } else { None };
        let layers = Layers { is_in_upper: in_upper.is_some(), is_moved };
        self.found = Node { layers, name: name.into(), ..Node::default() };
        match in_upper {
            // Within an opaque directory there is nothing for a whiteout to hide.
            Some(found) if is_moved && is_whiteout(&found.entry) => Ok(None),
            Some(found) => {
                self.found.link_id = found.link_id;
                Ok(Some(found))
            }
            None if is_moved => {
                self.found.lower = self.image.find(name)?;
                Ok(self.found.lower.as_ref().map(|lower| lower.inode.found()))
            }
            None => Ok(None),
        }
    }

    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        if self.found.layers.is_in_upper {
            self.upper.describe(entry)?;
            self.resolve(entry)?;
        } else if let Some(lower) = &self.found.lower {
            lower.inode.describe(entry, &mut self.xattr_buffer)?;
        }
        self.use_lower(entry)
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        match &mut self.found.data {
            Some((file, extents)) => extents.next(file),
            None if self.found.layers.is_in_upper => self.upper.next_extent(),
            None => Ok(None),
        }
    }

    fn version(&self) -> Option<u128> {
        self.upper.version().filter(|_| self.found.layers.is_in_upper)
    }

    fn enter(&mut self, name: &[u8]) {
        if self.found.layers.is_in_upper {
            self.upper.enter(name);
        }
        self.image.enter(self.found.lower.take());
        self.dirs.push(self.found.layers);
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let Layers { is_in_upper, is_moved } = self.current_dir();
        let mut names = if is_in_upper { self.upper.names()? } else { Vec::new() };
        if is_moved {
            names.append(&mut self.image.names()?);
        }
        Ok(names)
    }

    fn leave(&mut self) -> io::Result<()> {
        if self.dirs.pop().is_some_and(|dir| dir.is_in_upper) {
            self.upper.leave()?;
        }
        self.image.leave()
    }
}

/// Returns whether an entry of an upper stands for a deleted name.
pub fn is_whiteout(entry: &Entry) -> bool {
    FileType::from_raw_mode(entry.mode) == FileType::CharacterDevice && entry.device == 0
}

/// Returns the block at which a file begins on its disk, if its first `size` bytes lie there in one run.
fn first_block_of_whole(file: File, size: u64) -> Option<u32> {
    // The kernel reports the place of compressed data as if it were the file's own bytes.
    let status = statx(&file, "", AtFlags::EMPTY_PATH, StatxFlags::empty()).ok()?;
    if status.stx_attributes.contains(StatxAttributes::COMPRESSED) {
        return None;
    }
    let run = DiskRuns::new(file).next().ok()??;
    (run.file_block == 0 && u64::from(run.length) >= size.div_ceil(4096)).then_some(run.disk_block)
}
