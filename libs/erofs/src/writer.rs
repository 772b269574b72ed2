//! Writes a tree's metadata after its file data, and then the superblock.
//!
//! The metadata area holds the inodes, each followed by its extended attributes. The *body* of a directory or
//! a symbolic link (its entries or its target) follows inline if it fits in the inode's block, and otherwise
//! takes whole blocks after the last inode. The body of a sparse file is its table of chunks, and that of a
//! compressed file is its index. Those two are always inline, as is the header of a fragment.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::compressed_file::EXTENT_BLOCKS;
use crate::data::{check_disk_size, end_block};
use crate::error::Error;
use crate::format::{
    self, BLOCK, BLOCK_BYTES, Dirent, Inode, Lz4Settings, SLOT, Superblock, Volume, XattrEntry, mode,
};
use crate::sparse_file::SparseFile;
use crate::tree::{Content, Inherits, MAX_TAR_DEPTH, Node, NodeId, Tree};

/// Facts about a blob that has been written.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Summary {
    /// The number of inodes in the blob.
    pub inodes: u64,
    /// Whether the blob has hard links into lower layers, which [`check_chain`](crate::check_chain) can
    /// verify.
    pub has_lower_links: bool,
}

/// How one node is stored in the metadata area.
#[derive(Clone, Copy, Default)]
struct Placement {
    /// The inode's offset in the area.
    offset: usize,
    link_count: u32,
    /// Whether the node's body directly follows its inode.
    is_inline: bool,
}

/// The positions of all nodes in the metadata area.
struct Layout<'a> {
    tree: &'a Tree,
    /// The nodes that have a name, in the order of their inodes.
    order: Vec<NodeId>,
    /// The placement of each node, by the node's index.
    placements: Vec<Placement>,
    /// The offset of the packed inode, if any file is a fragment.
    packed_inode: Option<usize>,
    /// The offset that follows the last inode.
    inodes_end: usize,
}

/// Completes a filesystem whose file data is already in `output`, and ends before `metadata_block`.
pub fn write(tree: &Tree, output: &File, metadata_block: u32, volume: Volume) -> Result<Summary, Error> {
    let layout = Layout::new(tree);
    let area = layout.encode(metadata_block)?;
    let blocks = end_block(metadata_block, area.len() as u64)?;
    if volume != Volume::SavedUpper {
        check_disk_size(blocks)?;
    }
    let [version_1, version_2, version_3] =
        if volume == Volume::Disk { format::DISK_NAMES } else { format::BLOB_NAMES };
    let is_compressed = layout.packed_inode.is_some()
        || layout.order.iter().any(|&id| matches!(tree[id].content, Content::Compressed(_)));
    let volume_name = if is_compressed {
        version_3
    } else if blocks <= format::MAX_BLOCKS && layout.fits_version_1() {
        version_1
    } else {
        version_2
    };
    let inodes = layout.order.len() as u64;
    let superblock = Superblock {
        magic: format::MAGIC.into(),
        block_bits: format::BLOCK_BITS,
        root_nid: narrow::<u16>(layout.nid(Tree::ROOT)).into(),
        inodes: inodes.into(),
        blocks: blocks.into(),
        metadata_block: metadata_block.into(),
        volume_name,
        ..Superblock::default()
    };
    output.write_all_at(&area, u64::from(metadata_block) * BLOCK_BYTES).map_err(Error::Write)?;
    let lz4_settings =
        Lz4Settings::new(EXTENT_BLOCKS, layout.packed_inode.map(|offset| (offset / SLOT) as u64));
    let header = [superblock.as_bytes(), if is_compressed { lz4_settings.as_bytes() } else { &[] }].concat();
    output.write_all_at(&header, format::SUPERBLOCK_OFFSET).map_err(Error::Write)?;
    let has_lower_links = layout.order.iter().any(|&id| matches!(tree[id].content, Content::LowerLink(_)));
    Ok(Summary { inodes, has_lower_links })
}

impl<'a> Layout<'a> {
    fn new(tree: &'a Tree) -> Self {
        let mut layout = Self {
            tree,
            order: vec![Tree::ROOT],
            placements: vec![Placement::default(); tree.nodes().len()],
            packed_inode: None,
            // Slot 0 stays empty, since libc takes a directory entry with inode number 0 for a deleted one.
            inodes_end: SLOT,
        };
        layout.collect_nodes();
        layout.assign_offsets();
        if layout.order.iter().any(|&id| matches!(tree[id].content, Content::Fragment(_))) {
            let offset = layout.inodes_end.next_multiple_of(size_of::<Inode>());
            layout.packed_inode = Some(offset);
            layout.inodes_end = offset + size_of::<Inode>();
        }
        layout
    }

    /// Lists the nodes that still have a name, and counts their links. The order is breadth first, so that
    /// the inodes of one directory share blocks.
    fn collect_nodes(&mut self) {
        let mut next = 0;
        while let Some(&id) = self.order.get(next) {
            next += 1;
            let Some(directory) = self.tree[id].directory() else { continue };
            // These two links are the directory's `.` and `..`.
            self.placements[id.index()].link_count += 1;
            self.placements[directory.parent().index()].link_count += 1;
            for &child in directory.entries.values() {
                let placement = &mut self.placements[child.index()];
                placement.link_count += 1;
                if placement.link_count == 1 {
                    self.order.push(child);
                }
            }
        }
    }

    /// Gives each inode its offset, and decides which bodies are inline.
    fn assign_offsets(&mut self) {
        for &id in &self.order {
            let head_bytes = size_of::<Inode>() + encode_xattrs(&self.tree[id]).len();
            let body_bytes = self.body(id).len();
            let is_table = matches!(
                self.tree[id].content,
                Content::Sparse(_) | Content::Compressed(_) | Content::Fragment(_)
            );
            let is_inline = body_bytes > 0 && (is_table || head_bytes + body_bytes <= BLOCK);
            let length = if is_inline { head_bytes + body_bytes } else { head_bytes };
            let mut offset = self.inodes_end;
            // Inline data must not cross a block boundary.
            if length <= BLOCK && offset % BLOCK + length > BLOCK {
                offset = offset.next_multiple_of(BLOCK);
            }
            let placement = &mut self.placements[id.index()];
            placement.offset = offset;
            placement.is_inline = is_inline;
            self.inodes_end = (offset + length).next_multiple_of(SLOT);
        }
    }

    /// Returns whether every node is one that version 1 of the format can have.
    fn fits_version_1(&self) -> bool {
        self.order.iter().all(|&id| match &self.tree[id].content {
            Content::Directory(directory) => directory.depth() <= MAX_TAR_DEPTH,
            content => !matches!(content, Content::Sparse(_)),
        })
    }

    /// Returns the number by which EROFS refers to a node's inode.
    fn nid(&self, id: NodeId) -> usize {
        self.placements[id.index()].offset / SLOT
    }

    /// Returns the bytes of the metadata area, which is to begin at `metadata_block`.
    fn encode(&self, metadata_block: u32) -> Result<Vec<u8>, Error> {
        let mut area = vec![0; self.inodes_end.next_multiple_of(BLOCK)];
        for (index, &id) in self.order.iter().enumerate() {
            let node = &self.tree[id];
            let placement = self.placements[id.index()];
            let xattrs = encode_xattrs(node);
            let body = self.body(id);
            let (size, block_or_device) = match node.content {
                Content::File { size, block } => (size, block),
                Content::Sparse(SparseFile { size, chunk_bits, .. }) => {
                    (size, chunk_bits.unwrap_or(0).into())
                }
                Content::Compressed(ref file) => (file.size, file.total_blocks()),
                Content::Fragment(fragment) => (fragment.size, 0),
                Content::CharDevice(device) | Content::BlockDevice(device) => (0, device),
                _ if placement.is_inline || body.is_empty() => (body.len() as u64, 0),
                _ => {
                    let block = end_block(metadata_block, area.len() as u64)?;
                    area.extend_from_slice(&body);
                    area.resize(area.len().next_multiple_of(BLOCK), 0);
                    (body.len() as u64, block)
                }
            };
            let inode = Inode {
                size: size.into(),
                block_or_device: block_or_device.into(),
                serial: narrow::<u32>(index + 1).into(),
                ..inode_attributes(node, placement, xattrs.len())
            };
            let inline_body = if placement.is_inline { &body[..] } else { &[] };
            let bytes = [inode.as_bytes(), &xattrs, inline_body].concat();
            area[placement.offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        if let Some(offset) = self.packed_inode {
            let inode = Inode {
                format: format::FLAT_PLAIN.into(),
                mode: mode::FILE.into(),
                size: (u64::from(metadata_block) * BLOCK_BYTES).into(),
                link_count: 1.into(),
                ..Inode::default()
            };
            area[offset..][..size_of::<Inode>()].copy_from_slice(inode.as_bytes());
        }
        Ok(area)
    }

    /// Returns the body of a node. The length of a body is right even before the offsets are assigned.
    fn body(&self, id: NodeId) -> Cow<'a, [u8]> {
        let aligned = |bytes: &[u8]| [&vec![0; encode_xattrs(&self.tree[id]).len() % 8], bytes].concat();
        match &self.tree[id].content {
            Content::Directory(_) => Cow::Owned(self.encode_directory(id)),
            Content::Symlink(target) => Cow::Borrowed(target),
            Content::Sparse(file) => Cow::Owned(file.encode_table()),
            Content::Compressed(file) => Cow::Owned(aligned(&file.encode_index())),
            Content::Fragment(fragment) => Cow::Owned(aligned(&fragment.encode_header())),
            _ => Cow::Borrowed(&[]),
        }
    }

    /// Returns the blocks of a directory's entries. The last block is not padded.
    fn encode_directory(&self, id: NodeId) -> Vec<u8> {
        let directory = self.tree.directory(id);
        let mut entries: Vec<_> = directory.entries.iter().map(|(name, &child)| (&**name, child)).collect();
        entries.extend([(&b"."[..], id), (b"..", directory.parent())]);
        entries.sort_by_key(|&(name, _)| name);

        let mut bytes = Vec::new();
        let mut remaining = &entries[..];
        while !remaining.is_empty() {
            let (block, rest) = remaining.split_at(entries_in_block(remaining));
            remaining = rest;
            bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
            let mut name_offset = block.len() * size_of::<Dirent>();
            for &(name, child) in block {
                let (_, file_type) = file_types(&self.tree[child].content);
                let dirent = Dirent {
                    nid: (self.nid(child) as u64).into(),
                    name_offset: narrow::<u16>(name_offset).into(),
                    file_type,
                    reserved: 0,
                };
                bytes.extend(dirent.as_bytes());
                name_offset += name.len();
            }
            bytes.extend(block.iter().flat_map(|&(name, _)| name));
        }
        bytes
    }
}

/// Returns how many of `entries`, from the first on, fit in one directory block.
fn entries_in_block(entries: &[(&[u8], NodeId)]) -> usize {
    let mut used = 0;
    for (index, (name, _)) in entries.iter().enumerate() {
        used += size_of::<Dirent>() + name.len();
        if used > BLOCK {
            return index;
        }
    }
    entries.len()
}

/// Returns a node's inode, without its size, its block or device, and its serial number.
fn inode_attributes(node: &Node, placement: Placement, xattr_bytes: usize) -> Inode {
    let (type_bits, _) = file_types(&node.content);
    let xattr_count = xattr_bytes.checked_sub(format::XATTR_HEADER).map_or(0, |bytes| bytes / 4 + 1);
    let format = match node.content {
        Content::Sparse(SparseFile { chunk_bits: Some(_), .. }) => format::CHUNK_BASED,
        Content::Sparse(_) => format::UNREADABLE,
        Content::Compressed(_) | Content::Fragment(_) => format::COMPRESSED_FULL,
        _ if placement.is_inline => format::FLAT_INLINE,
        _ => format::FLAT_PLAIN,
    };
    Inode {
        format: format.into(),
        xattr_count: narrow::<u16>(xattr_count).into(),
        mode: (type_bits | node.attributes.permissions).into(),
        uid: node.attributes.uid.into(),
        gid: node.attributes.gid.into(),
        mtime: node.attributes.mtime.seconds.cast_unsigned().into(),
        mtime_nanos: node.attributes.mtime.nanos.into(),
        link_count: placement.link_count.into(),
        ..Inode::default()
    }
}

/// Returns a node's type in two encodings: as the bits of an inode's mode, and as a directory entry's file
/// type.
fn file_types(content: &Content) -> (u16, u8) {
    match content {
        Content::File { .. }
        | Content::Sparse(_)
        | Content::Compressed(_)
        | Content::Fragment(_)
        | Content::LowerLink(_) => (mode::FILE, 1),
        Content::Directory(_) => (mode::DIRECTORY, 2),
        Content::CharDevice(_) => (mode::CHAR, 3),
        Content::BlockDevice(_) => (mode::BLOCK, 4),
        Content::Fifo => (mode::FIFO, 5),
        Content::Socket => (mode::SOCKET, 6),
        Content::Symlink(_) => (mode::SYMLINK, 7),
    }
}

/// Returns the extended attributes of a node's inode as EROFS stores them, followed by the markers that a blob needs.
fn encode_xattrs(node: &Node) -> Vec<u8> {
    let mut bytes = Vec::new();
    for (name, value) in node.attributes.partition_xattrs().in_inode {
        append_xattr(&mut bytes, name, value);
    }
    match &node.content {
        Content::LowerLink(path) => append_xattr(&mut bytes, format::LINK_XATTR, path),
        Content::Directory(directory) => {
            if directory.opaque {
                append_xattr(&mut bytes, format::OPAQUE_XATTR, b"y");
            }
            match directory.inherits {
                Inherits::Nothing => {}
                Inherits::Xattrs => append_xattr(&mut bytes, format::INHERIT_XATTR, b"xattrs"),
                Inherits::All => append_xattr(&mut bytes, format::INHERIT_XATTR, b"all"),
                Inherits::AllOrGroup => append_xattr(&mut bytes, format::INHERIT_XATTR, b"all-or-group"),
            }
        }
        _ => {}
    }
    bytes
}

/// Appends one extended attribute to `bytes`. The first attribute is preceded by an empty header.
fn append_xattr(bytes: &mut Vec<u8>, name: &[u8], value: &[u8]) {
    let (prefix_index, suffix) = format::split_xattr_name(name).expect("checked on entry to the tree");
    let entry = XattrEntry {
        name_length: narrow(suffix.len()),
        prefix_index,
        value_length: narrow::<u16>(value.len()).into(),
    };
    bytes.resize(bytes.len().max(format::XATTR_HEADER), 0);
    bytes.extend([entry.as_bytes(), suffix, value].into_iter().flatten());
    bytes.resize(bytes.len().next_multiple_of(4), 0);
}

/// Converts a length or a count to a smaller type. The value was bounded when its node entered the tree.
fn narrow<T: TryFrom<usize>>(value: usize) -> T {
    T::try_from(value).ok().expect("checked on entry to the tree")
}
