//! A tar stream becomes a blob. The rules are those by which containerd extracts a layer for
//! overlayfs, so an image looks the same under both; `docs/limits.md` lists the exceptions.

use std::fs::File;
use std::io::Read;

use crate::budget::{Budget, Limits};
use crate::data::{DataWriter, Watcher};
use crate::error::{EntryError, Error};
use crate::format::{self, ACCESS_ACL, DEFAULT_ACL, mode};
use crate::tar::{Entry, Kind, Reader};
use crate::tree::{self, Attributes, Content, Inherits, MAX_PATH, Node, NodeId, Tree, WHITEOUT};
use crate::{Summary, acl, writer};

const CAPABILITIES: &[u8] = b"security.capability";

/// Reads `stream` to its end and writes the blob to the empty file `output`.
pub fn blob_from_tar(stream: impl Read, output: &File, limits: Limits) -> Result<Summary, Error> {
    blob_from_tar_observed(stream, output, limits, None)
}

/// The same. The watcher sees the data area, with zeros in place of the superblock.
pub fn blob_from_tar_observed<'a>(
    stream: impl Read,
    output: &'a File,
    limits: Limits,
    watcher: Option<Watcher<'a>>,
) -> Result<Summary, Error> {
    let mut reader = Reader::new(stream, limits.layer_bytes);
    let mut layer = Layer {
        tree: Tree::new(Attributes::of_omitted_directory(), Inherits::All),
        data: DataWriter::new(output, watcher),
        budget: Budget::new(limits),
    };
    let parsed = layer.read(&mut reader);
    reader.finish(parsed)?;
    writer::write(&layer.tree, output, layer.data.finish()?, format::BLOB_V1)
}

struct Layer<'a> {
    tree: Tree,
    data: DataWriter<'a>,
    budget: Budget,
}

/// An entry whose data, if it had any, is already in the blob.
enum Item {
    Directory,
    HardLink(Vec<u8>),
    Leaf(Content),
}

impl Layer<'_> {
    fn read(&mut self, reader: &mut Reader<impl Read>) -> Result<(), Error> {
        while let Some(Entry { path, attributes, kind }) = reader.next()? {
            let item = self.store(&path, kind, reader)?;
            let cleaned = clean(&path).map_err(|error| error.at(&path))?;
            let (parent, name) = tree::split_last(&cleaned);
            // containerd ignores what a layer says of the root.
            if name.is_empty() {
                self.budget.entry(0)?;
                continue;
            }
            let parent = self.parent(parent, &path)?;
            let weight = if let Some(hidden) = name.strip_prefix(b".wh.") {
                self.hide(parent, hidden).map(|()| 0)
            } else {
                self.place(parent, name, item, attributes).map(|id| self.tree[id].weight())
            };
            self.budget.entry(name.len() + weight.map_err(|error| error.at(&path))?)?;
        }
        Ok(())
    }

    fn store(&mut self, path: &[u8], kind: Kind, reader: &mut impl Read) -> Result<Item, Error> {
        let device =
            |major, minor| format::encode_device(major, minor).ok_or_else(|| EntryError::BadDevice.at(path));
        Ok(Item::Leaf(match kind {
            Kind::Directory => return Ok(Item::Directory),
            Kind::HardLink(target) => return Ok(Item::HardLink(target)),
            Kind::File { size, extents } => {
                self.budget.file(size)?;
                let (content, base) = self.data.allocate(size)?;
                extents.into_iter().try_for_each(|extent| self.data.fill(base, extent, reader))?;
                content
            }
            Kind::Symlink(target) if (1..MAX_PATH).contains(&target.len()) && !target.contains(&0) => {
                Content::Symlink(target.into())
            }
            Kind::Symlink(_) => return Err(EntryError::BadSymlink.at(path)),
            Kind::CharDevice(major, minor) => Content::CharDevice(device(major, minor)?),
            Kind::BlockDevice(major, minor) => Content::BlockDevice(device(major, minor)?),
            Kind::Fifo => Content::Fifo,
        }))
    }

    /// The directory at `path`, with whatever the layer has omitted of it so far filled in.
    fn parent(&mut self, path: &[u8], entry: &[u8]) -> Result<NodeId, Error> {
        let found = self.tree.resolve(Tree::ROOT, path).map_err(|error| error.at(entry))?;
        if self.tree[found.node].directory().is_none() {
            return Err(EntryError::NotUnderDirectory.at(entry));
        }
        found.missing.iter().try_fold(found.node, |parent, name| {
            let above = &self.tree[parent].attributes;
            let mut attributes = Attributes {
                gid: if above.permissions & mode::SETGID == 0 { 0 } else { above.gid },
                xattrs: acl::inherited(above, None),
                ..Attributes::of_omitted_directory()
            };
            acl::follow_mode(&mut attributes);
            self.budget.entry(name.len() + attributes.xattr_bytes())?;
            let inherits = if self.tree.directory(parent).inherits.is_omitted() {
                Inherits::AllOrGroup
            } else {
                Inherits::All
            };
            self.tree.add_directory(parent, name, attributes, inherits).map_err(|error| error.at(entry))
        })
    }

    fn hide(&mut self, parent: NodeId, name: &[u8]) -> Result<(), EntryError> {
        match name {
            b".wh..opq" => self.tree.directory_mut(parent).opaque = true,
            b"" | b"." | b".." => return Err(EntryError::BadWhiteout),
            _ if self.tree.child(parent, name).is_some_and(|id| self.tree[id].content != WHITEOUT) => {
                return Err(EntryError::DeletesOwn);
            }
            _ => drop(self.tree.add(
                parent,
                name,
                Node { attributes: Attributes::default(), content: WHITEOUT },
            )?),
        }
        Ok(())
    }

    fn place(
        &mut self,
        parent: NodeId,
        name: &[u8],
        item: Item,
        stated: Attributes,
    ) -> Result<NodeId, EntryError> {
        let id = match item {
            Item::Directory => self.directory(parent, name)?,
            Item::Leaf(content) => self.leaf(parent, name, content)?,
            Item::HardLink(target) if target.len() > MAX_PATH => return Err(EntryError::TooDeep),
            // The target is found first, so a link to itself (`tar cf x.tar foo foo`) keeps the file.
            Item::HardLink(target) => match self.tree.link_target(&target)? {
                Some(id) => self.tree.link(parent, name, id).map(|()| id)?,
                None => self.leaf(parent, name, Content::LinkDown(target.into()))?,
            },
        };
        restate(&mut self.tree[id], stated)?;
        Ok(id)
    }

    fn directory(&mut self, parent: NodeId, name: &[u8]) -> Result<NodeId, EntryError> {
        let Some(id) = self.tree.child(parent, name).filter(|&id| self.tree[id].directory().is_some()) else {
            let xattrs = acl::inherited(&self.tree[parent].attributes, None);
            return self.tree.add_directory(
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

    fn leaf(&mut self, parent: NodeId, name: &[u8], content: Content) -> Result<NodeId, EntryError> {
        let xattrs = acl::inherited(&self.tree[parent].attributes, Some(&content));
        self.tree.add(parent, name, Node { attributes: Attributes { xattrs, ..Default::default() }, content })
    }
}

/// Applies an entry's attributes to a node as `chown`, `setxattr`, `chmod` and `utimes` would.
pub fn restate(node: &mut Node, stated: Attributes) -> Result<(), EntryError> {
    let is_directory = node.directory().is_some();
    let is_symlink = matches!(node.content, Content::Symlink(_));
    let takes_user = is_directory || matches!(node.content, Content::File { .. } | Content::LinkDown(_));
    let mut xattrs = std::mem::take(&mut node.attributes.xattrs);
    if !is_directory {
        xattrs.remove(CAPABILITIES);
    }
    for (name, value) in stated.xattrs {
        let (applies, valid) = match &*name {
            ACCESS_ACL => (!is_symlink, acl::is_valid(&value)),
            DEFAULT_ACL => (is_directory, acl::is_valid(&value)),
            CAPABILITIES => (true, matches!((value.get(3), value.len()), (Some(2), 20) | (Some(3), 24))),
            name if name.starts_with(b"user.") => (takes_user, name != b"user."),
            name => (name.starts_with(b"security."), name != b"security."),
        };
        match (applies, valid) {
            (false, _) => {}
            (true, false) => return Err(tree::bad_xattr(&name)),
            (true, true) => drop(xattrs.insert(name, value)),
        }
    }
    let permissions = if is_symlink { 0o777 } else { stated.permissions };
    node.attributes = Attributes { permissions, xattrs, ..stated };
    acl::follow_mode(&mut node.attributes);
    node.attributes.check_xattr_sizes()
}

/// Takes `.` and `..` out of a path by its text alone. It cannot climb above the root.
fn clean(path: &[u8]) -> Result<Vec<u8>, EntryError> {
    if path.len() > MAX_PATH {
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
