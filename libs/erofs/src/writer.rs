//! Writes a tree's metadata behind its data, and then the superblock.

use std::borrow::Cow;
use std::fs::File;
use std::os::unix::fs::FileExt;

use zerocopy::IntoBytes;

use crate::Summary;
use crate::data::advance;
use crate::error::Error;
use crate::format::{self, BLOCK, BLOCK_BYTES, Dirent, Inode, SLOT, Superblock, XattrEntry, mode};
use crate::tree::{Content, Inherits, Node, NodeId, Tree};

/// Where one node goes.
#[derive(Clone, Copy, Default)]
struct Place {
    offset: usize,
    links: u32,
    inline: bool,
}

/// Narrows a length that was bounded when its node entered the tree.
fn bounded<T: TryFrom<usize>>(length: usize) -> T {
    T::try_from(length).ok().expect("checked on entry to the tree")
}

pub fn write(
    tree: &Tree,
    output: &File,
    metadata_block: u32,
    volume_name: [u8; 16],
) -> Result<Summary, Error> {
    let mut places = vec![Place::default(); tree.nodes().len()];
    let order = reachable(tree, &mut places);

    // Slot 0 stays empty: libc takes a directory entry with inode number 0 for a deleted one.
    let mut end = SLOT;
    for &id in &order {
        let head = size_of::<Inode>() + xattrs(&tree[id]).len();
        let body = body(tree, id, &places).len();
        let place = &mut places[id.index()];
        place.inline = body > 0 && head + body <= BLOCK;
        let length = if place.inline { head + body } else { head };
        // Inline data may not cross a block boundary.
        if length <= BLOCK && end % BLOCK + length > BLOCK {
            end = end.next_multiple_of(BLOCK);
        }
        place.offset = end;
        end = (end + length).next_multiple_of(SLOT);
    }

    let mut area = vec![0; end.next_multiple_of(BLOCK)];
    for (serial, &id) in order.iter().enumerate() {
        let (node, place) = (&tree[id], places[id.index()]);
        let (xattrs, body) = (xattrs(node), body(tree, id, &places));
        let (size, block_or_device) = match node.content {
            Content::File { size, block } => (size, block),
            Content::CharDevice(device) | Content::BlockDevice(device) => (0, device),
            _ if place.inline || body.is_empty() => (body.len() as u64, 0),
            _ => {
                let block = advance(metadata_block, area.len() as u64)?;
                area.extend_from_slice(&body);
                area.resize(area.len().next_multiple_of(BLOCK), 0);
                (body.len() as u64, block)
            }
        };
        let xattr_count = xattrs.len().checked_sub(format::XATTR_HEADER).map_or(0, |bytes| bytes / 4 + 1);
        let inode = Inode {
            format: if place.inline { format::INLINE } else { format::PLAIN }.into(),
            xattr_count: bounded::<u16>(xattr_count).into(),
            mode: (types(&node.content).0 | node.attributes.permissions).into(),
            size: size.into(),
            block_or_device: block_or_device.into(),
            serial: bounded::<u32>(serial + 1).into(),
            uid: node.attributes.uid.into(),
            gid: node.attributes.gid.into(),
            mtime: node.attributes.mtime.seconds.cast_unsigned().into(),
            mtime_nanos: node.attributes.mtime.nanos.into(),
            links: place.links.into(),
            ..Inode::default()
        };
        let bytes = [inode.as_bytes(), &xattrs, if place.inline { &body } else { &[] }].concat();
        area[place.offset..][..bytes.len()].copy_from_slice(&bytes);
    }

    let inodes = order.len() as u64;
    let superblock = Superblock {
        magic: format::MAGIC.into(),
        block_bits: format::BLOCK_BITS,
        root: bounded::<u16>(places[Tree::ROOT.index()].offset / SLOT).into(),
        inodes: inodes.into(),
        blocks: advance(metadata_block, area.len() as u64)?.into(),
        metadata_block: metadata_block.into(),
        volume_name,
        ..Superblock::default()
    };
    output.write_all_at(&area, u64::from(metadata_block) * BLOCK_BYTES).map_err(Error::Write)?;
    output.write_all_at(superblock.as_bytes(), format::SUPERBLOCK_OFFSET).map_err(Error::Write)?;
    Ok(Summary {
        inodes,
        links_down: order.iter().any(|&id| matches!(tree[id].content, Content::LinkDown(_))),
    })
}

/// The nodes that still have a name, breadth first so that siblings share blocks. Counts their links.
fn reachable(tree: &Tree, places: &mut [Place]) -> Vec<NodeId> {
    let mut order = vec![Tree::ROOT];
    let mut next = 0;
    while let Some(&id) = order.get(next) {
        next += 1;
        let Some(directory) = tree[id].directory() else { continue };
        places[id.index()].links += 1;
        places[directory.parent().index()].links += 1;
        for &child in directory.entries.values() {
            places[child.index()].links += 1;
            if places[child.index()].links == 1 {
                order.push(child);
            }
        }
    }
    order
}

/// The type as an inode and as a directory entry give it.
fn types(content: &Content) -> (u16, u8) {
    match content {
        Content::File { .. } | Content::LinkDown(_) => (mode::FILE, 1),
        Content::Directory(_) => (mode::DIRECTORY, 2),
        Content::CharDevice(_) => (mode::CHAR, 3),
        Content::BlockDevice(_) => (mode::BLOCK, 4),
        Content::Fifo => (mode::FIFO, 5),
        Content::Socket => (mode::SOCKET, 6),
        Content::Symlink(_) => (mode::SYMLINK, 7),
    }
}

fn xattrs(node: &Node) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut put = |name: &[u8], value: &[u8]| {
        let (prefix, name) = format::split_xattr_name(name).expect("checked on entry to the tree");
        let entry = XattrEntry {
            name_length: bounded(name.len()),
            prefix,
            value_length: bounded::<u16>(value.len()).into(),
        };
        bytes.resize(bytes.len().max(format::XATTR_HEADER), 0);
        bytes.extend([entry.as_bytes(), name, value].into_iter().flatten());
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    };
    for (name, value) in &node.attributes.xattrs {
        put(name, value);
    }
    match &node.content {
        Content::LinkDown(path) => put(format::LINK, path),
        Content::Directory(directory) => {
            if directory.opaque {
                put(format::OPAQUE, b"y");
            }
            match directory.inherits {
                Inherits::Nothing => {}
                Inherits::Xattrs => put(format::INHERIT, b"xattrs"),
                Inherits::All => put(format::INHERIT, b"all"),
                Inherits::AllOrGroup => put(format::INHERIT, b"all-or-group"),
            }
        }
        _ => {}
    }
    bytes
}

/// The data of a directory or a symbolic link. Its length does not depend on `places`.
fn body<'a>(tree: &'a Tree, id: NodeId, places: &[Place]) -> Cow<'a, [u8]> {
    let directory = match &tree[id].content {
        Content::Directory(directory) => directory,
        Content::Symlink(target) => return Cow::Borrowed(target),
        _ => return Cow::Borrowed(&[]),
    };
    let mut entries: Vec<(&[u8], NodeId)> =
        directory.entries.iter().map(|(name, &id)| (&**name, id)).collect();
    entries.extend([(&b"."[..], id), (b"..", directory.parent())]);
    entries.sort_by_key(|&(name, _)| name);

    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|(name, _)| {
            used += size_of::<Dirent>() + name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());
        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * size_of::<Dirent>();
        for &(name, child) in block {
            let dirent = Dirent {
                inode: ((places[child.index()].offset / SLOT) as u64).into(),
                name_offset: bounded::<u16>(name_offset).into(),
                file_type: types(&tree[child].content).1,
                reserved: 0,
            };
            bytes.extend(dirent.as_bytes());
            name_offset += name.len();
        }
        bytes.extend(block.iter().flat_map(|&(name, _)| name));
    }
    Cow::Owned(bytes)
}
