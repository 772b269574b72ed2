//! Reads back the tree of a blob that [`crate::writer`] wrote. It is no general EROFS reader.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use zerocopy::{FromBytes, IntoBytes};

use crate::budget::Budget;
use crate::error::Error;
use crate::format::{self, BLOCK, BLOCK_BYTES, Dirent, Inode, SLOT, Superblock, XattrEntry, mode};
use crate::tree::{Attributes, Content, Inherits, Node, Time, Tree, Xattrs};

const UNREADABLE: Error = Error::Damaged("its metadata does not parse");

pub struct Blob {
    pub tree: Tree,
    /// Its data lies from block 1 up to this one.
    pub metadata_block: u32,
}

pub fn read(file: &File, budget: &mut Budget) -> Result<Blob, Error> {
    let length = file.metadata().map_err(Error::Read)?.len();
    let mut superblock = Superblock::default();
    if length >= BLOCK_BYTES {
        file.read_exact_at(superblock.as_mut_bytes(), format::SUPERBLOCK_OFFSET).map_err(Error::Read)?;
    }
    if superblock.magic != format::MAGIC || superblock.volume_name != format::BLOB_V1 {
        return Err(Error::Damaged("it is not in format smolder-layer-1"));
    }
    let (blocks, metadata_block) = (superblock.blocks.get(), superblock.metadata_block.get());
    if length != u64::from(blocks) * BLOCK_BYTES || !(1..blocks).contains(&metadata_block) {
        return Err(Error::Damaged("its length is wrong"));
    }
    let mut bytes = vec![0; (blocks - metadata_block) as usize * BLOCK];
    file.read_exact_at(&mut bytes, u64::from(metadata_block) * BLOCK_BYTES).map_err(Error::Read)?;
    let tree = Area { bytes, metadata_block }.tree(superblock.root.get().into(), budget)?;
    Ok(Blob { tree, metadata_block })
}

struct Area {
    bytes: Vec<u8>,
    metadata_block: u32,
}

enum Parsed<'a> {
    Directory { attributes: Attributes, opaque: bool, inherits: Inherits, body: &'a [u8] },
    Leaf(Node),
}

impl Area {
    fn tree(&self, root: u64, budget: &mut Budget) -> Result<Tree, Error> {
        let Some(Parsed::Directory { attributes, inherits, body, .. }) = self.inode(root) else {
            return Err(UNREADABLE);
        };
        let mut tree = Tree::new(attributes, inherits);
        let mut seen = HashMap::from([(root, Tree::ROOT)]);
        let mut pending = vec![(Tree::ROOT, body)];
        while let Some((parent, body)) = pending.pop() {
            for (name, number) in entries(body).ok_or(UNREADABLE)? {
                budget.entry(name.len())?;
                if let Some(&id) = seen.get(&number) {
                    if tree[id].directory().is_some() {
                        return Err(UNREADABLE);
                    }
                    tree.link(parent, name, id).or(Err(UNREADABLE))?;
                    continue;
                }
                let id = match self.inode(number).ok_or(UNREADABLE)? {
                    Parsed::Leaf(node) => tree.add(parent, name, node).or(Err(UNREADABLE))?,
                    Parsed::Directory { attributes, opaque, inherits, body } => {
                        let id =
                            tree.add_directory(parent, name, attributes, inherits).or(Err(UNREADABLE))?;
                        tree.directory_mut(id).opaque = opaque;
                        pending.push((id, body));
                        id
                    }
                };
                budget.metadata(tree[id].weight())?;
                seen.insert(number, id);
            }
        }
        Ok(tree)
    }

    fn inode(&self, number: u64) -> Option<Parsed<'_>> {
        let offset = usize::try_from(number).ok()?.checked_mul(SLOT)?;
        let (inode, rest) = Inode::read_from_prefix(self.bytes.get(offset..)?).ok()?;
        let words = usize::from(inode.xattr_count.get()).checked_sub(1);
        let (xattr_bytes, rest) = rest.split_at_checked(words.map_or(0, |n| format::XATTR_HEADER + 4 * n))?;
        let mut xattrs = xattrs(xattr_bytes.get(format::XATTR_HEADER..).unwrap_or_default())?;
        let [opaque, inherit, link] =
            [format::OPAQUE, format::INHERIT, format::LINK].map(|n| xattrs.remove(n));
        let attributes = Attributes {
            permissions: inode.mode.get() & !mode::TYPE,
            uid: inode.uid.get(),
            gid: inode.gid.get(),
            mtime: Time { seconds: inode.mtime.get().cast_signed(), nanos: inode.mtime_nanos.get() },
            xattrs,
        };
        attributes.check_xattr_sizes().ok()?;

        let (size, block) = (inode.size.get(), inode.block_or_device.get());
        let body = || {
            let start = match inode.format.get() {
                format::INLINE => rest,
                _ => self.bytes.get(block.checked_sub(self.metadata_block)? as usize * BLOCK..)?,
            };
            start.get(..usize::try_from(size).ok()?)
        };
        let content = match (inode.mode.get() & mode::TYPE, link) {
            (mode::DIRECTORY, _) => {
                let inherits = match inherit.as_deref() {
                    None => Inherits::Nothing,
                    Some(b"xattrs") => Inherits::Xattrs,
                    Some(b"all") => Inherits::All,
                    Some(b"all-or-group") => Inherits::AllOrGroup,
                    Some(_) => return None,
                };
                return Some(Parsed::Directory {
                    attributes,
                    opaque: opaque.is_some(),
                    inherits,
                    body: body()?,
                });
            }
            (mode::FILE, Some(path)) => Content::LinkDown(path),
            // In a disk, data beyond the blob's own would be another layer's.
            (mode::FILE, None)
                if size.div_ceil(BLOCK_BYTES) <= self.metadata_block.checked_sub(block)?.into() =>
            {
                Content::File { size, block }
            }
            (mode::SYMLINK, _) => Content::Symlink(body().filter(|target| !target.is_empty())?.into()),
            (mode::CHAR, _) => Content::CharDevice(block),
            (mode::BLOCK, _) => Content::BlockDevice(block),
            (mode::FIFO, _) => Content::Fifo,
            (mode::SOCKET, _) => Content::Socket,
            _ => return None,
        };
        Some(Parsed::Leaf(Node { attributes, content }))
    }
}

fn xattrs(mut bytes: &[u8]) -> Option<Xattrs> {
    let mut xattrs = Xattrs::new();
    while !bytes.is_empty() {
        let (entry, rest) = XattrEntry::read_from_prefix(bytes).ok()?;
        let (_, prefix) = format::XATTR_PREFIXES.iter().find(|(index, _)| *index == entry.prefix)?;
        let length = usize::from(entry.name_length) + usize::from(entry.value_length.get());
        let (name, value) = rest.get(..length)?.split_at(entry.name_length.into());
        let name = [prefix, name].concat();
        format::split_xattr_name(&name)?;
        if [format::ACCESS_ACL, format::DEFAULT_ACL].contains(&&name[..]) && !crate::acl::is_valid(value) {
            return None;
        }
        xattrs.insert(name.into(), value.into());
        bytes = rest.get(length.next_multiple_of(4)..)?;
    }
    Some(xattrs)
}

/// A directory's names and inode numbers, without `.` and `..`.
fn entries(body: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let mut entries = Vec::new();
    for block in body.chunks(BLOCK) {
        let names = usize::from(Dirent::read_from_prefix(block).ok()?.0.name_offset.get());
        let dirents =
            block.get(..names)?.chunks(size_of::<Dirent>()).map(|b| Dirent::read_from_bytes(b).ok());
        let dirents = dirents.collect::<Option<Vec<_>>>()?;
        for (index, dirent) in dirents.iter().enumerate() {
            let end = dirents.get(index + 1).map_or(block.len(), |next| next.name_offset.get().into());
            let name = block.get(dirent.name_offset.get().into()..end)?.split(|&byte| byte == 0).next()?;
            if !matches!(name, b"." | b"..") {
                entries.push((name, dirent.inode.get()));
            }
        }
    }
    Some(entries)
}
