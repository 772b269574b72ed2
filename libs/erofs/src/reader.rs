//! Reads back the tree of a blob that [`crate::writer`] wrote. This is not a general EROFS reader.
//!
//! A blob may be damaged, so every offset and length is checked. The parsing functions return `None` for
//! damage.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, IntoBytes};

use crate::acl;
use crate::compressed_file::CompressedFile;
use crate::error::Error;
use crate::format::{self, BLOCK, BLOCK_BYTES, Dirent, Inode, SLOT, Superblock, XattrEntry, mode};
use crate::fragment::Fragment;
use crate::limits::Budget;
use crate::sparse_file::SparseFile;
use crate::tree::{Attributes, Content, Inherits, Node, Time, Tree, Xattrs};

const BAD_METADATA: Error = Error::Damaged("its metadata does not parse");
/// An upper bound on the memory that a [`Budget`] counts for each byte of a metadata area that is not damaged.
const MAX_EXPANSION: usize = 32;

/// The metadata of a blob.
pub struct Blob {
    pub tree: Tree,
    /// The first block of the metadata area. The file data lies from block 1 up to this block.
    pub metadata_block: u32,
}

/// Reads the metadata of the layer in `file`, and charges the memory that it takes to `budget`.
pub fn read_layer(file: &File, budget: &mut Budget) -> Result<Blob, Error> {
    MetadataArea::read(file)?.parse(budget)
}

/// Reads the metadata of the saved upper in `file`. Whatever was saved must be readable again under any
/// configuration, so the only limit is what a blob of this size can hold.
pub fn read_saved(file: &File) -> Result<Blob, Error> {
    let area = MetadataArea::read(file)?;
    let entries = (area.bytes.len() / size_of::<Dirent>()).try_into().unwrap_or(u32::MAX);
    let mut budget = Budget::for_saved_upper(entries, area.bytes.len().saturating_mul(MAX_EXPANSION));
    area.parse(&mut budget).or(Err(BAD_METADATA))
}

/// Returns whether the kernel may refuse to look up a file of the saved upper or the view in `file`.
///
/// The kernel refuses only sparse files: those that are [unreadable](format::UNREADABLE) and, on Linux 5.14, those with
/// chunks. Version 1 of the format has no such files.
pub fn may_fail_lookups(file: &File) -> io::Result<bool> {
    let mut superblock = Superblock::default();
    file.read_exact_at(superblock.as_mut_bytes(), format::SUPERBLOCK_OFFSET)?;
    let [version_1, ..] = format::BLOB_NAMES;
    Ok(superblock.volume_name != version_1)
}

/// Reads a blob's superblock, and checks its format and its agreement with the file's length.
fn read_superblock(file: &File) -> Result<Superblock, Error> {
    let length = file.metadata().map_err(Error::Read)?.len();
    let mut superblock = Superblock::default();
    if length >= BLOCK_BYTES {
        file.read_exact_at(superblock.as_mut_bytes(), format::SUPERBLOCK_OFFSET).map_err(Error::Read)?;
    }
    if superblock.magic != format::MAGIC || !format::BLOB_NAMES.contains(&superblock.volume_name) {
        return Err(Error::Damaged("it is not in format smolder-layer-1, -2 or -3"));
    }
    let blocks = superblock.blocks.get();
    if length != u64::from(blocks) * BLOCK_BYTES || !(1..blocks).contains(&superblock.metadata_block.get()) {
        return Err(Error::Damaged("its length is wrong"));
    }
    Ok(superblock)
}

/// The part of a blob from `metadata_block` to its end.
struct MetadataArea {
    bytes: Vec<u8>,
    metadata_block: u32,
    root_nid: u64,
}

/// An inode that is parsed but not yet in the tree.
enum ParsedInode<'a> {
    /// A directory, whose entries in `body` are still to be parsed.
    Directory { attributes: Attributes, opaque: bool, inherits: Inherits, body: &'a [u8] },
    /// Anything but a directory.
    Leaf(Node),
}

impl MetadataArea {
    fn read(file: &File) -> Result<Self, Error> {
        let superblock = read_superblock(file)?;
        let metadata_block = superblock.metadata_block.get();
        let mut bytes = vec![0; (superblock.blocks.get() - metadata_block) as usize * BLOCK];
        file.read_exact_at(&mut bytes, u64::from(metadata_block) * BLOCK_BYTES).map_err(Error::Read)?;
        Ok(Self { bytes, metadata_block, root_nid: superblock.root_nid.get().into() })
    }

    fn parse(&self, budget: &mut Budget) -> Result<Blob, Error> {
        let root_nid = self.root_nid;
        let Some(ParsedInode::Directory { attributes, inherits, body, .. }) = self.parse_inode(root_nid)
        else {
            return Err(BAD_METADATA);
        };
        let mut tree = Tree::new(attributes, inherits);
        let mut nodes_by_nid = HashMap::from([(root_nid, Tree::ROOT)]);
        let mut pending_dirs = vec![(Tree::ROOT, body)];
        while let Some((parent, body)) = pending_dirs.pop() {
            for (name, nid) in parse_directory(body).ok_or(BAD_METADATA)? {
                budget.charge_entry(name.len())?;
                if let Some(&id) = nodes_by_nid.get(&nid) {
                    // A second name is a hard link, which for a directory could make a cycle.
                    if tree[id].is_directory() {
                        return Err(BAD_METADATA);
                    }
                    tree.link(parent, name, id).or(Err(BAD_METADATA))?;
                    continue;
                }
                let id = match self.parse_inode(nid).ok_or(BAD_METADATA)? {
                    ParsedInode::Leaf(node) => tree.add(parent, name, node).or(Err(BAD_METADATA))?,
                    ParsedInode::Directory { attributes, opaque, inherits, body } => {
                        let id =
                            tree.add_directory(parent, name, attributes, inherits).or(Err(BAD_METADATA))?;
                        tree.directory_mut(id).opaque = opaque;
                        pending_dirs.push((id, body));
                        id
                    }
                };
                budget.charge_metadata(tree[id].heap_bytes())?;
                nodes_by_nid.insert(nid, id);
            }
        }
        Ok(Blob { tree, metadata_block: self.metadata_block })
    }

    fn parse_inode(&self, nid: u64) -> Option<ParsedInode<'_>> {
        let offset = usize::try_from(nid).ok()?.checked_mul(SLOT)?;
        let (inode, rest) = Inode::read_from_prefix(self.bytes.get(offset..)?).ok()?;
        let xattr_words = usize::from(inode.xattr_count.get()).checked_sub(1);
        let xattr_length = xattr_words.map_or(0, |words| format::XATTR_HEADER + 4 * words);
        let (xattr_bytes, inline_data) = rest.split_at_checked(xattr_length)?;

        let mut xattrs = parse_xattrs(xattr_bytes.get(format::XATTR_HEADER..).unwrap_or_default())?;
        let opaque = xattrs.remove(format::OPAQUE_XATTR).is_some();
        let inherit_marker = xattrs.remove(format::INHERIT_XATTR);
        let lower_link = xattrs.remove(format::LINK_XATTR);
        let attributes = Attributes {
            permissions: inode.mode.get() & !mode::TYPE,
            uid: inode.uid.get(),
            gid: inode.gid.get(),
            mtime: Time { seconds: inode.mtime.get().cast_signed(), nanos: inode.mtime_nanos.get() },
            xattrs,
        };
        attributes.check_xattr_sizes().ok()?;

        let content = match (inode.mode.get() & mode::TYPE, lower_link) {
            (mode::DIRECTORY, _) => {
                let inherits = parse_inherits(inherit_marker.as_deref())?;
                let body = self.body(&inode, inline_data)?;
                return Some(ParsedInode::Directory { attributes, opaque, inherits, body });
            }
            (mode::FILE, Some(path)) => Content::LowerLink(path),
            (mode::FILE, None) if inode.format == format::COMPRESSED_FULL => {
                let index = inline_data.get(xattr_length % 8..)?;
                let size = inode.size.get();
                match Fragment::parse_header(size, index, self.metadata_block) {
                    Some(fragment) => Content::Fragment(fragment),
                    None => {
                        Content::Compressed(CompressedFile::parse_index(size, index, self.metadata_block)?)
                    }
                }
            }
            (mode::FILE, None) => self.file_content(&inode, inline_data)?,
            (mode::SYMLINK, _) => {
                let target = self.body(&inode, inline_data).filter(|target| !target.is_empty())?;
                Content::Symlink(target.into())
            }
            (mode::CHAR, _) => Content::CharDevice(inode.block_or_device.get()),
            (mode::BLOCK, _) => Content::BlockDevice(inode.block_or_device.get()),
            (mode::FIFO, _) => Content::Fifo,
            (mode::SOCKET, _) => Content::Socket,
            _ => return None,
        };
        Some(ParsedInode::Leaf(Node { attributes, content }))
    }

    /// Returns the entries of a directory or the target of a symbolic link. `inline_data` is what follows the
    /// inode and its extended attributes.
    fn body<'a>(&'a self, inode: &Inode, inline_data: &'a [u8]) -> Option<&'a [u8]> {
        let data = if inode.format.get() == format::FLAT_INLINE {
            inline_data
        } else {
            let block_in_area = inode.block_or_device.get().checked_sub(self.metadata_block)?;
            self.bytes.get(block_in_area as usize * BLOCK..)?
        };
        data.get(..usize::try_from(inode.size.get()).ok()?)
    }

    /// Returns where a regular file's data lies. The data must end within the blob's data area, since in a
    /// merged disk the blocks beyond that area belong to another layer.
    fn file_content(&self, inode: &Inode, inline_data: &[u8]) -> Option<Content> {
        let size = Some(inode.size.get()).filter(|&size| size <= format::MAX_FILE_BYTES)?;
        let file = match inode.format.get() {
            format::CHUNK_BASED => {
                let bits = u8::try_from(inode.block_or_device.get()).ok();
                SparseFile::parse_table(
                    size,
                    bits.filter(|&bits| bits <= format::MAX_CHUNK_BITS)?,
                    inline_data,
                )?
            }
            format::UNREADABLE => return None,
            _ => return self.flat_content(size, inode.block_or_device.get()),
        };
        file.is_within(&(1..self.metadata_block)).then_some(Content::Sparse(file))
    }

    fn flat_content(&self, size: u64, block: u32) -> Option<Content> {
        let available_blocks = self.metadata_block.checked_sub(block)?;
        (size.div_ceil(BLOCK_BYTES) <= available_blocks.into()).then_some(Content::File { size, block })
    }
}

fn parse_inherits(marker: Option<&[u8]>) -> Option<Inherits> {
    match marker {
        None => Some(Inherits::Nothing),
        Some(b"xattrs") => Some(Inherits::Xattrs),
        Some(b"all") => Some(Inherits::All),
        Some(b"all-or-group") => Some(Inherits::AllOrGroup),
        Some(_) => None,
    }
}

fn parse_xattrs(mut bytes: &[u8]) -> Option<Xattrs> {
    let mut xattrs = Xattrs::new();
    while !bytes.is_empty() {
        let (entry, rest) = XattrEntry::read_from_prefix(bytes).ok()?;
        let (_, prefix) = format::XATTR_PREFIXES.iter().find(|(index, _)| *index == entry.prefix_index)?;
        let length = usize::from(entry.name_length) + usize::from(entry.value_length.get());
        let (suffix, value) = rest.get(..length)?.split_at(entry.name_length.into());
        let name = [prefix, suffix].concat();
        // The writer relies on being able to split every name in the tree.
        format::split_xattr_name(&name)?;
        let is_acl = [format::ACCESS_ACL, format::DEFAULT_ACL].contains(&&name[..]);
        if is_acl && !acl::is_valid(value) {
            return None;
        }
        xattrs.insert(name.into(), value.into());
        bytes = rest.get(length.next_multiple_of(4)..)?;
    }
    Some(xattrs)
}

/// Returns the name and the NID of each entry of a directory, except for `.` and `..`.
fn parse_directory(body: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let mut entries = Vec::new();
    for block in body.chunks(BLOCK) {
        let dirents = parse_dirents(block)?;
        for (index, dirent) in dirents.iter().enumerate() {
            // A name ends where the next one begins. The last name ends at a NUL or with the block.
            let start = usize::from(dirent.name_offset.get());
            let end = dirents.get(index + 1).map_or(block.len(), |next| next.name_offset.get().into());
            let name = block.get(start..end)?.split(|&byte| byte == 0).next()?;
            if !matches!(name, b"." | b"..") {
                entries.push((name, dirent.nid.get()));
            }
        }
    }
    Some(entries)
}

/// Returns the dirents of one directory block. They end where the name of the first one begins.
fn parse_dirents(block: &[u8]) -> Option<Vec<Dirent>> {
    let (first, _) = Dirent::read_from_prefix(block).ok()?;
    let bytes = block.get(..first.name_offset.get().into())?;
    bytes.chunks(size_of::<Dirent>()).map(|dirent| Dirent::read_from_bytes(dirent).ok()).collect()
}
