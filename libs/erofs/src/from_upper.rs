//! Converts an overlay's upper directory to a blob. The upper's pieces may come from a guest, so none is
//! trusted.
//!
//! The blob is either a layer or the host's copy of a saved upper. A tree that EROFS cannot express is refused as a
//! layer. In the copy of a saved upper, the files and attributes that cannot be expressed are unreadable or absent.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use rustix::fs::{FileType, major, minor};
use smolder_proto::{Entry, Extent, Piece, Xattr, piece};

use crate::data::DataWriter;
use crate::data_devices::DataDevices;
use crate::error::{EntryError, Error};
use crate::file_writer::FileWriter;
use crate::format::{self, BLOCK_BYTES, MARKER_XATTR_PREFIX, MAX_BLOCKS, MAX_FILE_BYTES, Volume};
use crate::limits::{Budget, Limits};
use crate::sparse_file;
use crate::tree::{self, Attributes, Content, Inherits, MAX_NAME_BYTES, Node, NodeId, Time, Tree};
use crate::writer::{self, Summary};

/// The largest value that Linux allows an extended attribute.
const MAX_XATTR_VALUE_BYTES: usize = 1 << 16;

/// Writes a copy of a saved upper to the empty file `output`, which must be readable too. Equal pieces give equal
/// blobs.
pub fn blob_from_upper(
    pieces: impl Iterator<Item = io::Result<Piece>>,
    output: &File,
) -> Result<Summary, Error> {
    Builder::for_saved_upper(output).build(pieces)
}

/// Writes a view of a saved upper to the empty file `output`, which must be readable too. The files that have their
/// data on `devices` must come without their extents.
pub fn view_from_upper(
    pieces: impl Iterator<Item = io::Result<Piece>>,
    output: &File,
    devices: &mut DataDevices,
) -> Result<Summary, Error> {
    Builder { devices: Some(devices), ..Builder::for_saved_upper(output) }.build(pieces)
}

/// Makes a layer of an image from an upper's `pieces`, in the empty file `output`, which must be readable too.
/// Equal pieces give equal blobs.
pub fn layer_from_upper(
    pieces: impl Iterator<Item = io::Result<Piece>>,
    output: &File,
    limits: Limits,
) -> Result<Summary, Error> {
    // A layer shares the addresses of its disk with the other layers of the image.
    let hole_blocks = u32::try_from(limits.layer_bytes / BLOCK_BYTES).unwrap_or(u32::MAX).min(MAX_BLOCKS / 4);
    Builder::new(output, Volume::Layer, Budget::new(limits), hole_blocks).build(pieces)
}

/// A blob that is being made from pieces.
struct Builder<'a> {
    output: &'a File,
    volume: Volume,
    tree: Tree,
    data: DataWriter<'a>,
    devices: Option<&'a mut DataDevices>,
    budget: Budget,
    /// How many addresses may be spent on holes: once in ordinary files, and once more in chunks.
    hole_blocks: u32,
    /// The directories from the root down to the latest one.
    open_dirs: Vec<NodeId>,
    /// The node of each group of hard links.
    link_groups: HashMap<u64, NodeId>,
    /// The node to which further pieces belong, unless the latest entry is a further name of a file.
    latest: Option<Latest>,
    /// The files that need chunks, with their names.
    sparse_files: Vec<(NodeId, Vec<u8>)>,
}

/// The node of the latest entry.
struct Latest {
    id: NodeId,
    name: Vec<u8>,
    /// The writer of the node's data, if the node is a regular file.
    file: Option<FileWriter>,
}

impl<'a> Builder<'a> {
    fn new(output: &'a File, volume: Volume, budget: Budget, hole_blocks: u32) -> Self {
        Self {
            output,
            volume,
            tree: Tree::new(Attributes::default(), Inherits::Nothing),
            data: DataWriter::new(output, None),
            devices: None,
            budget,
            hole_blocks,
            open_dirs: vec![Tree::ROOT],
            link_groups: HashMap::new(),
            latest: None,
            sparse_files: Vec::new(),
        }
    }

    /// A saved upper needs no limits, because it was bounded when it was stored.
    fn for_saved_upper(output: &'a File) -> Self {
        Self::new(output, Volume::SavedUpper, Budget::for_saved_upper(u32::MAX, usize::MAX), MAX_BLOCKS)
    }

    fn build(mut self, mut pieces: impl Iterator<Item = io::Result<Piece>>) -> Result<Summary, Error> {
        let mut next = || pieces.next().transpose().map_err(Error::Read);
        let Some(Piece { kind: Some(piece::Kind::Entry(root)) }) = next()? else {
            return Err(Error::out_of_order());
        };
        self.tree[Tree::ROOT].attributes = to_attributes(&root);
        self.open_node(Tree::ROOT, Entry { name: b".".into(), ..*root }, None)?;
        while let Some(piece) = next()? {
            match piece.kind.ok_or_else(Error::out_of_order)? {
                piece::Kind::Entry(entry) => self.add_entry(*entry)?,
                piece::Kind::Xattr(xattr) => self.add_xattr(xattr)?,
                piece::Kind::Extent(extent) => self.add_extent(&extent)?,
                piece::Kind::DiskRun(_) => return Err(Error::out_of_order()),
            }
        }
        self.close_node()?;
        self.finish()
    }

    fn add_entry(&mut self, entry: Entry) -> Result<(), Error> {
        self.close_node()?;
        let name = &entry.name[..];
        let with_name = |error: EntryError| error.at(name);
        check_name(name)?;
        if entry.is_metacopy || !entry.redirect.is_empty() {
            return Err(with_name(EntryError::RefersToLower));
        }
        let parent = self.close_to_depth(entry.depth as usize)?;
        self.budget.charge_entry(name.len())?;
        if let Some(&id) = self.link_groups.get(&entry.link_group) {
            return self.tree.link(parent, name, id).map_err(with_name);
        }

        let attributes = to_attributes(&entry);
        let mut file = None;
        let content = match FileType::from_raw_mode(entry.mode) {
            FileType::Directory => {
                let id = self
                    .tree
                    .add_directory(parent, name, attributes, Inherits::Nothing)
                    .map_err(with_name)?;
                self.tree.directory_mut(id).opaque = entry.opaque;
                self.open_dirs.push(id);
                return self.open_node(id, entry, None);
            }
            FileType::RegularFile if entry.size > MAX_FILE_BYTES => {
                return Err(Error::corrupt("a file is larger than Linux allows"));
            }
            FileType::RegularFile => match self.devices.as_mut().and_then(|devices| devices.take(&entry)) {
                Some(content) => content,
                None => {
                    file = Some(FileWriter::new(entry.size, &mut self.data, self.hole_blocks)?);
                    // The real content is known when the file is closed.
                    Content::File { size: 0, block: 0 }
                }
            },
            FileType::Symlink => {
                if !tree::is_valid_symlink_target(&entry.target) {
                    return Err(with_name(EntryError::BadSymlink));
                }
                self.budget.charge_metadata(entry.target.len())?;
                Content::Symlink(entry.target[..].into())
            }
            FileType::CharacterDevice => Content::CharDevice(encode_device(&entry)?),
            FileType::BlockDevice => Content::BlockDevice(encode_device(&entry)?),
            FileType::Fifo => Content::Fifo,
            FileType::Socket | FileType::Unknown => Content::Socket,
        };
        let id = self.tree.add(parent, name, Node { attributes, content }).map_err(with_name)?;
        if entry.link_group != 0 {
            self.link_groups.insert(entry.link_group, id);
        }
        self.open_node(id, entry, file)
    }

    /// Closes the directories at `depth` and deeper. Returns the parent of an entry at `depth`.
    fn close_to_depth(&mut self, depth: usize) -> Result<NodeId, Error> {
        let parent_depth = depth.checked_sub(1).ok_or_else(Error::out_of_order)?;
        let parent = *self.open_dirs.get(parent_depth).ok_or_else(Error::out_of_order)?;
        self.open_dirs.truncate(depth);
        Ok(parent)
    }

    /// Makes `id` the node to which further pieces belong, and gives it the extended attributes of `entry`.
    fn open_node(&mut self, id: NodeId, entry: Entry, file: Option<FileWriter>) -> Result<(), Error> {
        self.latest = Some(Latest { id, name: entry.name, file });
        entry.xattrs.into_iter().try_for_each(|xattr| self.add_xattr(xattr))
    }

    fn add_xattr(&mut self, Xattr { name, value }: Xattr) -> Result<(), Error> {
        let latest = self.latest.as_ref().ok_or_else(Error::out_of_order)?;
        if !keeps_xattr(self.volume, &name) {
            return Ok(());
        }
        if name.len() > MAX_NAME_BYTES || name.contains(&0) || value.len() > MAX_XATTR_VALUE_BYTES {
            return Err(tree::bad_xattr(&name).at(&latest.name));
        }
        self.budget.charge_metadata(tree::xattr_heap_bytes(&name, &value))?;
        self.tree[latest.id].attributes.xattrs.insert(name.into(), value.into());
        Ok(())
    }

    fn add_extent(&mut self, extent: &Extent) -> Result<(), Error> {
        let file = self.latest.as_mut().and_then(|latest| latest.file.as_mut());
        self.budget.charge_file(extent.bytes.len() as u64)?;
        file.ok_or_else(Error::out_of_order)?.write(extent, &mut self.data)
    }

    /// Completes the node of the latest entry.
    fn close_node(&mut self) -> Result<(), Error> {
        let Some(Latest { id, name, file }) = self.latest.take() else { return Ok(()) };
        let node = &mut self.tree[id];
        if self.volume == Volume::Layer
            && let [(xattr_name, _), ..] = node.attributes.partition_xattrs().left_out[..]
        {
            return Err(tree::bad_xattr(xattr_name).at(&name));
        }
        if let Some(file) = file {
            node.content = file.finish(&mut self.data)?;
        }
        if let Content::Sparse(file) = &node.content {
            self.budget.charge_metadata(file.heap_bytes() + name.len())?;
            self.sparse_files.push((id, name));
        }
        Ok(())
    }

    /// Gives the sparse files their chunks, and writes the metadata.
    fn finish(mut self) -> Result<Summary, Error> {
        let data_end = self.data.finish()?;
        let files = self.tree.sparse_files_mut().filter(|file| file.chunk_bits.is_none()).collect();
        let chunks_end = sparse_file::assign_chunks(files, self.output, data_end, self.hole_blocks)?;
        if self.volume == Volume::Layer
            && let Some((_, name)) =
                self.sparse_files.iter().find(|(id, _)| self.tree[*id].content.is_unreadable())
        {
            return Err(EntryError::TooSparse.at(name));
        }
        let summary = writer::write(&self.tree, self.output, chunks_end, self.volume)?;
        self.devices.map(|devices| devices.announce(self.output)).transpose().map_err(Error::Write)?;
        Ok(summary)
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

/// Returns an entry's attributes, without its extended attributes.
fn to_attributes(entry: &Entry) -> Attributes {
    Attributes {
        permissions: (entry.mode & 0o7777) as u16,
        uid: entry.uid,
        gid: entry.gid,
        mtime: Time { seconds: entry.mtime_seconds, nanos: entry.mtime_nanos.min(999_999_999) },
        ..Attributes::default()
    }
}

/// Returns whether a blob holds the extended attribute `name`.
///
/// No blob holds an instruction to the host's overlay. A name with a second `overlay.` is harmless, since it is
/// the escaped attribute of a nested overlay. A layer also holds nothing that looks like one of its markers.
fn keeps_xattr(volume: Volume, name: &[u8]) -> bool {
    let is_for_overlay =
        name.strip_prefix(b"trusted.overlay.").is_some_and(|rest| !rest.starts_with(b"overlay."));
    let is_marker = volume == Volume::Layer && name.starts_with(MARKER_XATTR_PREFIX);
    format::split_xattr_name(name).is_some() && !is_for_overlay && !is_marker
}
