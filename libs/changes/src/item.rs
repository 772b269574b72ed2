//! What one path holds in one state of a tree.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, readlinkat};
use smolder_proto::{Entry, Extent};
use smolder_upper::Extents;

use crate::base::Base;
use crate::index::{Node, TreeIndex, file_type};

/// A file, directory or other inode, from either the upper or the base.
#[derive(Clone)]
pub struct Item<'a> {
    /// The item's metadata.
    pub entry: Entry,
    /// The item's node in an upper, or `None` if the item is in the base.
    upper: Option<(&'a TreeIndex, &'a Node)>,
    /// Whether the item is a directory through which the base's entries show.
    shows_base: bool,
}

impl<'a> Item<'a> {
    /// Returns the base's item at `path`. `buffer` is scratch space for extended attributes.
    pub(crate) fn from_base(base: &Base, path: &Path, buffer: &mut [u8]) -> io::Result<Option<Self>> {
        let Some(found) = base.find(path)? else { return Ok(None) };
        let mut entry = found.entry(Vec::new(), buffer)?;
        // A host with SELinux shows a label on every file.
        entry.xattrs.retain(|xattr| !base.is_staged() && xattr.name != b"security.selinux");
        Ok(Some(Self { entry, upper: None, shows_base: found.status.is_dir() }))
    }

    /// Returns the base's item at `path`, without reading its extended attributes.
    pub(crate) fn without_xattrs(base: &Base, path: &Path) -> io::Result<Option<Self>> {
        let Some(found) = base.find(path)? else { return Ok(None) };
        let mut entry = found.status_entry();
        if found.status.is_symlink() {
            entry.target = readlinkat(&found.file, "", [])?.into_bytes();
        }
        Ok(Some(Self { entry, upper: None, shows_base: found.status.is_dir() }))
    }

    /// Returns the item of an upper's node, or `None` for a whiteout. `lower` is the base's item at the same path.
    pub(crate) fn from_upper(index: &'a TreeIndex, node: &'a Node, lower: Option<&Item>) -> Option<Self> {
        let entry = &node.entry;
        if file_type(entry).is_char_device() && entry.device == 0 {
            return None;
        }
        let shows_base = file_type(entry).is_dir() && !entry.opaque && lower.is_some_and(Item::shows_base);
        Some(Self { entry: entry.clone(), upper: Some((index, node)), shows_base })
    }

    /// Returns what this directory has under `name`, as overlayfs would. `in_base` is the base's item at that path.
    pub(crate) fn child(&self, name: &[u8], in_base: Option<&Self>) -> Option<Self> {
        let lower = in_base.filter(|_| self.shows_base);
        match self.upper.and_then(|(index, node)| Some((index, index.child(node, name)?))) {
            Some((index, child)) => Self::from_upper(index, child, lower),
            None => lower.cloned(),
        }
    }

    /// Returns the names that the upper has in this directory.
    pub(crate) fn upper_names(&self) -> impl Iterator<Item = &'a Vec<u8>> {
        self.upper.into_iter().flat_map(|(_, node)| node.children.keys())
    }

    /// Returns the item's type.
    pub fn file_type(&self) -> FileType {
        file_type(&self.entry)
    }

    pub(crate) fn is_dir(&self) -> bool {
        self.file_type().is_dir()
    }

    /// Whether the item's content can be read, which it cannot if the guest has sent only its digest.
    pub fn has_data(&self) -> bool {
        self.entry.digest.is_empty()
    }

    /// Returns the paths that the upper has for this file, if the file has several.
    pub(crate) fn hard_links(&self) -> impl Iterator<Item = PathBuf> {
        self.upper.into_iter().flat_map(|(index, _)| index.hard_links(self.entry.link_group))
    }

    pub(crate) fn is_in_upper(&self) -> bool {
        self.upper.is_some()
    }

    pub(crate) fn shows_base(&self) -> bool {
        self.shows_base
    }

    /// Returns a regular file's data, without its holes and its runs of zeros.
    pub(crate) fn extents(
        &self,
        base: &Base,
        path: &Path,
    ) -> io::Result<impl Iterator<Item = io::Result<Extent>> + use<>> {
        let (file, offset) = self.open_data(base, path)?;
        let mut extents = Extents::new(offset, self.entry.size);
        let is_zeros = |extent: &Extent| extent.bytes.iter().all(|&byte| byte == 0);
        let all = std::iter::from_fn(move || extents.next(&file).transpose());
        Ok(all.filter(move |extent| !extent.as_ref().is_ok_and(is_zeros)))
    }

    /// Returns a file's content or a link's target, or `None` if the file is larger than `max_bytes`.
    pub fn content(&self, base: &Base, path: &Path, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let Some(size) = usize::try_from(self.entry.size).ok().filter(|&size| size <= max_bytes) else {
            return Ok(None);
        };
        if !self.file_type().is_file() {
            return Ok(Some(self.entry.target.clone()));
        }
        let (file, offset) = self.open_data(base, path)?;
        let mut bytes = vec![0; size];
        file.read_exact_at(&mut bytes, offset)?;
        Ok(Some(bytes))
    }

    /// Returns the digest of a regular file's data.
    pub fn digest(&self, base: &Base, path: &Path) -> io::Result<Vec<u8>> {
        if !self.entry.digest.is_empty() {
            return Ok(self.entry.digest.clone());
        }
        let (file, offset) = self.open_data(base, path)?;
        smolder_sparse::digest(&file, offset..offset + self.entry.size).map(Into::into)
    }

    /// Returns the file that holds a regular file's data, and the offset at which the data begins.
    fn open_data(&self, base: &Base, path: &Path) -> io::Result<(File, u64)> {
        match self.upper {
            None => Ok((base.open_regular(path)?, 0)),
            Some((index, node)) if self.entry.digest.is_empty() => {
                Ok((index.spool().try_clone()?, node.spool_offset))
            }
            Some(_) => {
                Err(io::Error::new(io::ErrorKind::InvalidData, format!("the guest has not sent {path:?}")))
            }
        }
    }
}
