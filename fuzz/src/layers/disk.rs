//! Checks an image disk. This reader shares no code with the writer: it goes by the offsets in Linux's
//! `erofs_fs.h`.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use smolder_erofs::Limits;

use super::image::Image;

const BLOCK_BYTES: usize = 4096;
/// An inode's number (its nid) counts slots of this size from the start of the metadata.
const SLOT_BYTES: usize = 32;
/// The size of an extended inode, which is the only kind that the writer makes.
const INODE_BYTES: usize = 64;
const XATTR_HEADER_BYTES: usize = 12;
const DIRENT_BYTES: usize = 12;

/// An EROFS image, whose metadata follows all of its file data.
struct Disk<'a> {
    file: &'a File,
    root: usize,
    inode_count: usize,
    metadata_block: usize,
    metadata: Vec<u8>,
}

/// An inode on a [`Disk`].
struct Inode<'a> {
    nid: usize,
    /// The metadata from this inode on.
    bytes: &'a [u8],
}

/// Reads a little-endian number of `length` bytes.
fn field(bytes: &[u8], offset: usize, length: usize) -> usize {
    bytes[offset..offset + length].iter().rev().fold(0, |value, &byte| (value << 8) | usize::from(byte))
}

fn read(file: &File, offset: usize, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    file.read_exact_at(&mut bytes, offset as u64).unwrap();
    bytes
}

impl<'a> Disk<'a> {
    fn open(file: &'a File) -> Self {
        let superblock = read(file, 1024, 128);
        let blocks = field(&superblock, 36, 4);
        let metadata_block = field(&superblock, 40, 4);
        assert_eq!(file.metadata().unwrap().len(), (blocks * BLOCK_BYTES) as u64);
        Self {
            file,
            root: field(&superblock, 14, 2),
            inode_count: field(&superblock, 16, 8),
            metadata_block,
            metadata: read(file, metadata_block * BLOCK_BYTES, (blocks - metadata_block) * BLOCK_BYTES),
        }
    }

    fn inode(&self, nid: usize) -> Inode<'_> {
        Inode { nid, bytes: &self.metadata[nid * SLOT_BYTES..] }
    }

    fn data(&self, inode: &Inode) -> Vec<u8> {
        if inode.is_inline() {
            inode.bytes[inode.xattrs_end()..][..inode.size()].into()
        } else {
            read(self.file, inode.first_block() * BLOCK_BYTES, inode.size())
        }
    }

    /// Returns the name and the nid of each entry of a directory, and checks their order and their names.
    fn entries(&self, dir: &Inode) -> Vec<(Vec<u8>, usize)> {
        let entries: Vec<_> = self.data(dir).chunks(BLOCK_BYTES).flat_map(block_entries).collect();
        assert!(entries.is_sorted_by(|a, b| a.0 < b.0), "Linux could not search this directory");
        assert!(entries.iter().all(|(name, _)| (1..256).contains(&name.len()) && !name.contains(&b'/')));
        entries
    }

    /// Checks that a regular file is within the limit, and that its blocks are between the superblock and
    /// the metadata.
    fn check_extent(&self, file: &Inode, limits: Limits) {
        let end_block = file.first_block() + file.size().div_ceil(BLOCK_BYTES);
        assert!(file.size() as u64 <= limits.layer_bytes);
        assert!(file.size() == 0 || (file.first_block() > 0 && end_block <= self.metadata_block));
    }
}

impl Inode<'_> {
    fn is_inline(&self) -> bool {
        const FLAT_INLINE: usize = 2;
        field(self.bytes, 0, 2) >> 1 == FLAT_INLINE
    }

    fn mode(&self) -> u32 {
        field(self.bytes, 4, 2).try_into().unwrap()
    }

    fn size(&self) -> usize {
        field(self.bytes, 8, 8)
    }

    /// Returns the first block of the data. A device has its device number in this field.
    fn first_block(&self) -> usize {
        field(self.bytes, 16, 4)
    }

    fn nlink(&self) -> usize {
        field(self.bytes, 44, 4)
    }

    /// Returns the offset at which the extended attributes end, and any inline data begins.
    fn xattrs_end(&self) -> usize {
        INODE_BYTES + field(self.bytes, 2, 2).checked_sub(1).map_or(0, |words| XATTR_HEADER_BYTES + 4 * words)
    }

    /// Checks what holds for an inode of any type.
    fn check_layout(&self) {
        let mut offset = INODE_BYTES + XATTR_HEADER_BYTES;
        while offset < self.xattrs_end() {
            // These are the indexes of `user.`, of the two kinds of ACL, and of `security.`.
            assert!(matches!(self.bytes[offset + 1], 1 | 2 | 3 | 6), "a trusted attribute is on the disk");
            let name_bytes = field(self.bytes, offset, 1);
            let value_bytes = field(self.bytes, offset + 2, 2);
            offset += (4 + name_bytes + value_bytes).next_multiple_of(4);
        }
        let data_offset = (self.nid * SLOT_BYTES + self.xattrs_end()) % BLOCK_BYTES;
        assert!(!self.is_inline() || data_offset + self.size() <= BLOCK_BYTES, "inline data crosses a block");
    }
}

/// Returns the names and the nids in one block of a directory.
fn block_entries(block: &[u8]) -> Vec<(Vec<u8>, usize)> {
    // The first name follows the last dirent.
    let count = field(block, 8, 2) / DIRENT_BYTES;
    let name_offset =
        |index| if index < count { field(block, index * DIRENT_BYTES + 8, 2) } else { block.len() };
    let entry = |index| {
        let padded_name = &block[name_offset(index)..name_offset(index + 1)];
        let name = padded_name.iter().copied().take_while(|&byte| byte != 0).collect();
        (name, field(block, index * DIRENT_BYTES, 8))
    };
    (0..count).map(entry).collect()
}

/// Walks the whole tree on `file`, and asserts that Linux could mount and use it. If `image` is given, the
/// files must also have that image's data.
pub fn check_disk(file: &File, image: Option<&Image>, limits: Limits) {
    let disk = Disk::open(file);
    let mut link_counts = HashMap::<usize, usize>::new();
    let mut expected_file = image.and_then(|image| image.last_file.as_ref());
    // Each inode that is yet to be visited, with its parent and its path.
    let mut pending = vec![(disk.root, disk.root, Vec::new())];
    while let Some((nid, parent, path)) = pending.pop() {
        let inode = disk.inode(nid);
        inode.check_layout();
        match inode.mode() & libc::S_IFMT {
            libc::S_IFCHR => assert_ne!(inode.first_block(), 0, "a whiteout is on the disk"),
            libc::S_IFLNK => assert!((1..4096).contains(&inode.size()) && !disk.data(&inode).contains(&0)),
            libc::S_IFREG => {
                disk.check_extent(&inode, limits);
                let Some(image) = image else { continue };
                let data = disk.data(&inode);
                assert!(image.contents.contains(&data), "a file has data of no entry");
                if let Some((_, permissions)) = expected_file.take_if(|(expected, _)| *expected == path) {
                    assert_eq!(u64::from(inode.mode() & 0o7777), *permissions);
                    assert_eq!(Some(&data), image.contents.last());
                }
            }
            libc::S_IFDIR => {
                for (name, child) in disk.entries(&inode) {
                    *link_counts.entry(child).or_default() += 1;
                    match &name[..] {
                        b"." => assert_eq!(child, nid),
                        b".." => assert_eq!(child, parent),
                        _ => pending.push((child, nid, [&path, &b"/"[..], &name].concat())),
                    }
                }
            }
            kind => assert!(matches!(kind, libc::S_IFIFO | libc::S_IFBLK)),
        }
    }

    assert_eq!(expected_file, None, "the last file is missing");
    assert!(link_counts.len() == disk.inode_count && link_counts.len() <= limits.entries as usize + 1);
    for (nid, count) in link_counts {
        assert_eq!(disk.inode(nid).nlink(), count, "an inode's link count is wrong");
    }
}
