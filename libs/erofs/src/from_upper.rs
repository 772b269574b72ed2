//! Converts an overlay's upper directory to a blob. The upper's pieces may come from a guest, so none is
//! trusted.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FileType, major, minor};
use smolder_proto::{Entry, Extent, Piece, piece};

use crate::data::DataWriter;
use crate::error::{EntryError, Error};
use crate::format;
use crate::limits::{Budget, Limits};
use crate::tree::{self, Attributes, Content, Inherits, MAX_NAME_BYTES, Node, NodeId, Time, Tree};
use crate::writer::{self, Summary};

/// Writes the blob for an upper's `pieces` to the empty file `output`. Equal pieces give equal blobs.
pub fn blob_from_upper(
    mut pieces: impl Iterator<Item = io::Result<Piece>>,
    output: &File,
    limits: Limits,
) -> Result<Summary, Error> {
    let mut next = || pieces.next().transpose().map_err(Error::Read);
    let Some(Piece { kind: Some(piece::Kind::Entry(root)) }) = next()? else { return Err(out_of_order()) };
    let mut builder = Builder {
        tree: Tree::new(to_attributes(&root).map_err(|error| error.at(b"."))?, Inherits::Nothing),
        data: DataWriter::new(output, None),
        budget: Budget::new(limits),
        open_dirs: vec![Tree::ROOT],
        link_groups: HashMap::new(),
        file: None,
    };
    while let Some(piece) = next()? {
        match piece.kind.ok_or_else(out_of_order)? {
            piece::Kind::Entry(entry) => builder.add_entry(&entry)?,
            piece::Kind::Extent(extent) => builder.add_extent(&extent)?,
        }
    }
    writer::write(&builder.tree, output, builder.data.finish()?, format::BLOB_V1)
}

fn out_of_order() -> Error {
    Error::Corrupt("its pieces are out of order".into())
}

/// A blob that is being made from pieces.
struct Builder<'a> {
    tree: Tree,
    data: DataWriter<'a>,
    budget: Budget,
    /// The directories from the root down to the latest one.
    open_dirs: Vec<NodeId>,
    /// The node of each group of hard links.
    link_groups: HashMap<u64, NodeId>,
    /// The file to which extents belong, if the latest entry is a regular file.
    file: Option<OpenFile>,
}

/// A regular file whose extents are arriving.
struct OpenFile {
    /// The offset of the file's data in the blob.
    base: u64,
    /// The part of the file that may still be written. Extents must come in order, and must not overlap.
    writable: Range<u64>,
}

impl Builder<'_> {
    fn add_entry(&mut self, entry: &Entry) -> Result<(), Error> {
        let name = &entry.name[..];
        let with_name = |error: EntryError| error.at(name);
        check_name(name)?;
        let parent = self.close_to_depth(entry.depth as usize)?;
        self.budget.charge_entry(name.len())?;
        if let Some(&id) = self.link_groups.get(&entry.link_group) {
            return self.tree.link(parent, name, id).map_err(with_name);
        }

        let attributes = to_attributes(entry).map_err(with_name)?;
        self.budget.charge_metadata(attributes.xattr_heap_bytes())?;
        let content = match FileType::from_raw_mode(entry.mode) {
            FileType::Directory => {
                let id = self
                    .tree
                    .add_directory(parent, name, attributes, Inherits::Nothing)
                    .map_err(with_name)?;
                self.tree.directory_mut(id).opaque = entry.opaque;
                self.open_dirs.push(id);
                return Ok(());
            }
            FileType::RegularFile => self.open_file(entry.size)?,
            FileType::Symlink => {
                if !tree::is_valid_symlink_target(&entry.target) {
                    return Err(with_name(EntryError::BadSymlink));
                }
                self.budget.charge_metadata(entry.target.len())?;
                Content::Symlink(entry.target[..].into())
            }
            FileType::CharacterDevice => Content::CharDevice(encode_device(entry)?),
            FileType::BlockDevice => Content::BlockDevice(encode_device(entry)?),
            FileType::Fifo => Content::Fifo,
            FileType::Socket | FileType::Unknown => Content::Socket,
        };
        let id = self.tree.add(parent, name, Node { attributes, content }).map_err(with_name)?;
        if entry.link_group != 0 {
            self.link_groups.insert(entry.link_group, id);
        }
        Ok(())
    }

    /// Closes the latest file and the directories at `depth` and deeper. Returns the parent of an entry at
    /// `depth`.
    fn close_to_depth(&mut self, depth: usize) -> Result<NodeId, Error> {
        let parent_depth = depth.checked_sub(1).ok_or_else(out_of_order)?;
        let parent = *self.open_dirs.get(parent_depth).ok_or_else(out_of_order)?;
        self.open_dirs.truncate(depth);
        self.file = None;
        Ok(parent)
    }

    /// Allocates a regular file, to which the following extents belong.
    fn open_file(&mut self, size: u64) -> Result<Content, Error> {
        self.budget.charge_file(size)?;
        let (content, base) = self.data.allocate(size)?;
        self.file = Some(OpenFile { base, writable: 0..size });
        Ok(content)
    }

    fn add_extent(&mut self, extent: &Extent) -> Result<(), Error> {
        let file = self.file.as_mut().ok_or_else(out_of_order)?;
        let range = extent.offset..extent.offset.saturating_add(extent.bytes.len() as u64);
        if range.is_empty() || range.start < file.writable.start || range.end > file.writable.end {
            return Err(out_of_order());
        }
        file.writable.start = range.end;
        self.data.fill(file.base, range, &mut &extent.bytes[..])
    }
}

/// Fails unless `name` is a single component of a path.
fn check_name(name: &[u8]) -> Result<(), Error> {
    if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
        let shown = name[..name.len().min(MAX_NAME_BYTES)].escape_ascii();
        return Err(Error::Corrupt(format!("\"{shown}\" is not a name")));
    }
    Ok(())
}

fn encode_device(entry: &Entry) -> Result<u32, Error> {
    format::encode_device(major(entry.device).into(), minor(entry.device).into())
        .ok_or_else(|| EntryError::BadDevice.at(&entry.name))
}

/// Returns an entry's attributes, without the extended attributes that a blob cannot or must not hold.
fn to_attributes(entry: &Entry) -> Result<Attributes, EntryError> {
    let xattrs = entry
        .xattrs
        .iter()
        .filter(|xattr| format::split_xattr_name(&xattr.name).is_some() && !is_reserved_xattr(&xattr.name))
        .map(|xattr| (xattr.name[..].into(), xattr.value[..].into()));
    let attributes = Attributes {
        permissions: (entry.mode & 0o7777) as u16,
        uid: entry.uid,
        gid: entry.gid,
        mtime: Time { seconds: entry.mtime_seconds, nanos: entry.mtime_nanos.min(999_999_999) },
        xattrs: xattrs.collect(),
    };
    attributes.check_xattr_sizes()?;
    Ok(attributes)
}

/// Returns whether an extended attribute would be an instruction to the host's overlay or to the merging of
/// blobs. A name with a second `overlay.` is harmless, since it is the escaped attribute of a nested overlay.
fn is_reserved_xattr(name: &[u8]) -> bool {
    name.starts_with(b"trusted.smolder.")
        || name.strip_prefix(b"trusted.overlay.").is_some_and(|rest| !rest.starts_with(b"overlay."))
}
