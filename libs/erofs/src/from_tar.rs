//! Converts a tar stream to a blob.
//!
//! The rules are those by which containerd extracts a layer for overlayfs, so an image looks the same under
//! both snapshotters. `docs/limits.md` lists the exceptions.

use std::fs::File;
use std::io::Read;

use crate::acl;
use crate::data::{DataWriter, WriteObserver, check_disk_size};
use crate::error::{EntryError, Error};
use crate::format::{self, ACCESS_ACL, DEFAULT_ACL, Volume, mode};
use crate::limits::{Budget, Limits};
use crate::tar::{Entry, FileMap, Kind, Reader};
use crate::tree::{
    self, Attributes, Content, Inherits, MAX_PATH_BYTES, MAX_TAR_DEPTH, Node, NodeId, Tree, WHITEOUT,
};
use crate::writer::{self, Summary};

const CAPABILITIES_XATTR: &[u8] = b"security.capability";

/// Reads the tar `stream` to its end, and writes the layer's blob to the empty file `output`.
pub fn blob_from_tar(stream: impl Read, output: &File, limits: Limits) -> Result<Summary, Error> {
    blob_from_tar_observed(stream, output, limits, None)
}

/// Works as [`blob_from_tar`] does, and shows the data area to `observer` as it is written. The observer sees
/// zeros in place of the superblock, which is written last.
pub fn blob_from_tar_observed<'a>(
    stream: impl Read,
    output: &'a File,
    limits: Limits,
    observer: Option<WriteObserver<'a>>,
) -> Result<Summary, Error> {
    let mut reader = Reader::new(stream, limits.layer_bytes);
    let mut builder = Builder {
        tree: Tree::new(Attributes::of_omitted_directory(), Inherits::All),
        data: DataWriter::new(output, observer),
        budget: Budget::new(limits),
    };
    let parsed = builder.add_entries(&mut reader);
    reader.finish(parsed)?;
    writer::write(&builder.tree, output, builder.data.finish()?, Volume::Layer)
}

/// A blob that is being made from a tar stream.
struct Builder<'a> {
    tree: Tree,
    data: DataWriter<'a>,
    budget: Budget,
}

/// The type of an entry whose data, if it had any, is already in the blob.
enum Item {
    Directory,
    HardLink(Vec<u8>),
    /// Anything but a directory or a hard link.
    Leaf(Content),
}

impl Builder<'_> {
    /// Adds all of the archive's entries to the tree and the data area.
    fn add_entries(&mut self, reader: &mut Reader<impl Read>) -> Result<(), Error> {
        while let Some(Entry { path, attributes, kind }) = reader.next()? {
            let item = self.write_data(&path, kind, reader)?;
            let cleaned = clean_path(&path).map_err(|error| error.at(&path))?;
            let (parent_path, name) = tree::split_last(&cleaned);
            // containerd ignores an entry for the root directory.
            if name.is_empty() {
                self.budget.charge_entry(0)?;
                continue;
            }
            let parent = self.create_parents(parent_path, &path)?;
            let heap_bytes = if let Some(deleted) = name.strip_prefix(b".wh.") {
                self.add_whiteout(parent, deleted).map_err(|error| error.at(&path))?;
                0
            } else {
                let id = self.add_item(parent, name, item, attributes).map_err(|error| error.at(&path))?;
                self.tree[id].heap_bytes()
            };
            self.budget.charge_entry(name.len() + heap_bytes)?;
        }
        Ok(())
    }

    /// Checks the entry at `path`, and copies its data from `reader` to the blob.
    fn write_data(&mut self, path: &[u8], kind: Kind, reader: &mut impl Read) -> Result<Item, Error> {
        let device =
            |major, minor| format::encode_device(major, minor).ok_or_else(|| EntryError::BadDevice.at(path));
        Ok(Item::Leaf(match kind {
            Kind::Directory => return Ok(Item::Directory),
            Kind::HardLink(target) => return Ok(Item::HardLink(target)),
            Kind::File(FileMap { size, extents }) => {
                self.budget.charge_file(size)?;
                let (content, base) = self.data.allocate(size)?;
                check_disk_size(self.data.next_block())?;
                for extent in extents {
                    self.data.fill(base, extent, reader)?;
                }
                content
            }
            Kind::Symlink(target) if tree::is_valid_symlink_target(&target) => {
                Content::Symlink(target.into())
            }
            Kind::Symlink(_) => return Err(EntryError::BadSymlink.at(path)),
            Kind::CharDevice(major, minor) => Content::CharDevice(device(major, minor)?),
            Kind::BlockDevice(major, minor) => Content::BlockDevice(device(major, minor)?),
            Kind::Fifo => Content::Fifo,
        }))
    }

    /// Returns the directory at `path`, and first creates the directories on that path that the layer has
    /// omitted so far. Errors name `entry_path`.
    fn create_parents(&mut self, path: &[u8], entry_path: &[u8]) -> Result<NodeId, Error> {
        let resolved = self.tree.resolve(Tree::ROOT, path).map_err(|error| error.at(entry_path))?;
        if !self.tree[resolved.node].is_directory() {
            return Err(EntryError::NotUnderDirectory.at(entry_path));
        }
        let mut parent = resolved.node;
        for name in &resolved.missing {
            let attributes = omitted_directory_attributes(&self.tree[parent].attributes);
            self.budget.charge_entry(name.len() + attributes.xattr_heap_bytes())?;
            let inherits = if self.tree.directory(parent).inherits.is_omitted() {
                Inherits::AllOrGroup
            } else {
                Inherits::All
            };
            parent = self
                .add_new_directory(parent, name, attributes, inherits)
                .map_err(|error| error.at(entry_path))?;
        }
        Ok(parent)
    }

    /// Handles the entry `.wh.NAME`, which deletes `name` from the lower layers or makes `parent` opaque.
    fn add_whiteout(&mut self, parent: NodeId, name: &[u8]) -> Result<(), EntryError> {
        match name {
            b".wh..opq" => self.tree.directory_mut(parent).opaque = true,
            b"" | b"." | b".." => return Err(EntryError::BadWhiteout),
            _ if self.tree.child(parent, name).is_some_and(|id| self.tree[id].content != WHITEOUT) => {
                return Err(EntryError::DeletesOwn);
            }
            _ => {
                let whiteout = Node { attributes: Attributes::default(), content: WHITEOUT };
                self.tree.add(parent, name, whiteout)?;
            }
        }
        Ok(())
    }

    /// Adds an entry to `parent`, and returns its node.
    fn add_item(
        &mut self,
        parent: NodeId,
        name: &[u8],
        item: Item,
        attributes: Attributes,
    ) -> Result<NodeId, EntryError> {
        let id = match item {
            Item::Directory => self.add_directory(parent, name)?,
            Item::Leaf(content) => self.add_leaf(parent, name, content)?,
            Item::HardLink(target) if target.len() > MAX_PATH_BYTES => return Err(EntryError::TooDeep),
            // The target is looked up before its name is replaced, so a link from a file to itself keeps the
            // file. `tar cf x.tar foo foo` writes such a link.
            Item::HardLink(target) => match self.tree.link_target(&target)? {
                Some(id) => {
                    self.tree.link(parent, name, id)?;
                    id
                }
                None => self.add_leaf(parent, name, Content::LowerLink(target.into()))?,
            },
        };
        set_attributes(&mut self.tree[id], attributes)?;
        Ok(id)
    }

    /// Adds a directory. If `name` is a directory already, that directory is kept with its entries.
    fn add_directory(&mut self, parent: NodeId, name: &[u8]) -> Result<NodeId, EntryError> {
        let Some(id) = self.tree.child(parent, name).filter(|&id| self.tree[id].is_directory()) else {
            let xattrs = acl::inherited(&self.tree[parent].attributes, None);
            return self.add_new_directory(
                parent,
                name,
                Attributes { xattrs, ..Default::default() },
                Inherits::Nothing,
            );
        };
        let directory = self.tree.directory_mut(id);
        if directory.inherits.is_omitted() {
            directory.inherits = Inherits::Xattrs;
        }
        Ok(id)
    }

    fn add_new_directory(
        &mut self,
        parent: NodeId,
        name: &[u8],
        attributes: Attributes,
        inherits: Inherits,
    ) -> Result<NodeId, EntryError> {
        if self.tree.directory(parent).depth() >= MAX_TAR_DEPTH {
            return Err(EntryError::TooDeep);
        }
        self.tree.add_directory(parent, name, attributes, inherits)
    }

    fn add_leaf(&mut self, parent: NodeId, name: &[u8], content: Content) -> Result<NodeId, EntryError> {
        let xattrs = acl::inherited(&self.tree[parent].attributes, Some(&content));
        self.tree.add(parent, name, Node { attributes: Attributes { xattrs, ..Default::default() }, content })
    }
}

/// Returns the attributes that `mkdir` gives to a directory under a parent with the attributes `parent`.
fn omitted_directory_attributes(parent: &Attributes) -> Attributes {
    let mut attributes = Attributes {
        gid: if parent.permissions & mode::SETGID == 0 { 0 } else { parent.gid },
        xattrs: acl::inherited(parent, None),
        ..Attributes::of_omitted_directory()
    };
    acl::sync_with_mode(&mut attributes);
    attributes
}

/// Applies an entry's attributes to a node, as `chown`, `setxattr`, `chmod` and `utimes` would in that order.
pub fn set_attributes(node: &mut Node, attributes: Attributes) -> Result<(), EntryError> {
    let mut xattrs = std::mem::take(&mut node.attributes.xattrs);
    if !node.is_directory() {
        // `chown` clears the capabilities of anything but a directory.
        xattrs.remove(CAPABILITIES_XATTR);
    }
    for (name, value) in attributes.xattrs {
        if !takes_xattr(&node.content, &name) {
            continue;
        }
        if !is_valid_xattr(&name, &value) {
            return Err(tree::bad_xattr(&name));
        }
        xattrs.insert(name, value);
    }
    let is_symlink = matches!(node.content, Content::Symlink(_));
    let permissions = if is_symlink { 0o777 } else { attributes.permissions };
    node.attributes = Attributes { permissions, xattrs, ..attributes };
    acl::sync_with_mode(&mut node.attributes);
    node.attributes.check_xattr_sizes()
}

/// Returns whether a node with `content` gets the extended attribute `name`. Other attributes are ignored.
fn takes_xattr(content: &Content, name: &[u8]) -> bool {
    match name {
        ACCESS_ACL => !matches!(content, Content::Symlink(_)),
        DEFAULT_ACL => matches!(content, Content::Directory(_)),
        _ if name.starts_with(b"user.") => {
            matches!(
                content,
                Content::Directory(_)
                    | Content::File { .. }
                    | Content::Sparse(_)
                    | Content::Compressed(_)
                    | Content::Fragment(_)
                    | Content::LowerLink(_)
            )
        }
        _ => name.starts_with(b"security."),
    }
}

/// Returns whether the kernel would accept this extended attribute.
fn is_valid_xattr(name: &[u8], value: &[u8]) -> bool {
    match name {
        ACCESS_ACL | DEFAULT_ACL => acl::is_valid(value),
        // The fourth byte is the revision, and each revision has a fixed length.
        CAPABILITIES_XATTR => matches!((value.get(3), value.len()), (Some(2), 20) | (Some(3), 24)),
        b"user." | b"security." => false,
        _ => true,
    }
}

/// Removes `.` and `..` from a path by its text alone. The result cannot climb above the root.
fn clean_path(path: &[u8]) -> Result<Vec<u8>, EntryError> {
    if path.len() > MAX_PATH_BYTES {
        return Err(EntryError::TooDeep);
    }
    let mut names = Vec::new();
    for name in path.split(|&byte| byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    Ok(names.join(&b'/'))
}
