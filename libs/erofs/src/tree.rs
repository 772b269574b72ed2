//! A file tree in memory: all the metadata, and where each file's data lies.
//!
//! Nodes live in one vector and every walk is a loop, so no depth can overflow the stack.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use crate::error::EntryError;

pub const MAX_PATH: usize = 4096;
pub const MAX_DEPTH: u16 = 2048;
/// What is left of an inode's 256 KiB for extended attributes once a blob's marks are in.
const MAX_XATTR_BYTES: usize = 240 << 10;
/// What holding an extended attribute takes beyond its bytes: two allocations, and a place in a half-full B-tree.
const XATTR_OVERHEAD: usize = 112;

pub type Name = Box<[u8]>;
pub type Xattrs = BTreeMap<Name, Box<[u8]>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
    pub xattrs: Xattrs,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Directory(Directory),
    File {
        size: u64,
        block: u32,
    },
    Symlink(Box<[u8]>),
    CharDevice(u32),
    BlockDevice(u32),
    Fifo,
    Socket,
    /// A hard link to this path in the lower layers.
    LinkDown(Box<[u8]>),
}

/// As in overlayfs.
pub const WHITEOUT: Content = Content::CharDevice(0);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    pub entries: BTreeMap<Name, NodeId>,
    pub opaque: bool,
    pub inherits: Inherits,
    parent: NodeId,
    depth: u16,
}

/// What a directory takes from its namesake in a lower layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inherits {
    Nothing,
    /// The layer lists it only after something inside it.
    Xattrs,
    /// The layer omits it.
    All,
    /// And had omitted its parent so far: with no namesake, it takes its group from the parent's.
    AllOrGroup,
}

impl Inherits {
    pub fn is_omitted(self) -> bool {
        matches!(self, Self::All | Self::AllOrGroup)
    }
}

/// How far a path exists.
pub struct Resolved {
    pub node: NodeId,
    pub missing: Vec<Name>,
}

pub struct Tree {
    nodes: Vec<Node>,
}

impl Attributes {
    pub fn of_omitted_directory() -> Self {
        Self { permissions: 0o755, ..Self::default() }
    }

    /// In memory, which for a small one is many times what it takes on disk.
    pub fn xattr_bytes(&self) -> usize {
        self.xattrs.iter().map(|(name, value)| name.len() + value.len() + XATTR_OVERHEAD).sum()
    }

    pub fn check_xattr_sizes(&self) -> Result<(), EntryError> {
        let mut total = 0;
        for (name, value) in &self.xattrs {
            total += name.len() + value.len() + 8;
            if name.len() > 255 || name.contains(&0) || value.len() > 0xffff || total > MAX_XATTR_BYTES {
                return Err(bad_xattr(name));
            }
        }
        Ok(())
    }
}

pub fn bad_xattr(name: &[u8]) -> EntryError {
    EntryError::BadXattr(String::from_utf8_lossy(&name[..name.len().min(255)]).into_owned())
}

impl Node {
    pub fn directory(&self) -> Option<&Directory> {
        match &self.content {
            Content::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// The memory that it holds beyond its fixed size.
    pub fn weight(&self) -> usize {
        let target = match &self.content {
            Content::Symlink(target) | Content::LinkDown(target) => target.len(),
            _ => 0,
        };
        target + self.attributes.xattr_bytes()
    }
}

impl NodeId {
    pub fn index(self) -> usize {
        self.0
    }
}

impl Directory {
    fn new(parent: NodeId, depth: u16, inherits: Inherits) -> Self {
        Self { entries: BTreeMap::new(), opaque: false, inherits, parent, depth }
    }

    pub fn parent(&self) -> NodeId {
        self.parent
    }
}

impl Tree {
    pub const ROOT: NodeId = NodeId(0);

    pub fn new(attributes: Attributes, inherits: Inherits) -> Self {
        let content = Content::Directory(Directory::new(Self::ROOT, 0, inherits));
        Self { nodes: vec![Node { attributes, content }] }
    }

    /// Every node ever added, including those that have since lost their last name.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index), node))
    }

    pub fn directory(&self, id: NodeId) -> &Directory {
        self[id].directory().expect("only directories are descended into")
    }

    pub fn directory_mut(&mut self, id: NodeId) -> &mut Directory {
        match &mut self[id].content {
            Content::Directory(directory) => directory,
            _ => unreachable!("only directories are descended into"),
        }
    }

    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self[parent].directory()?.entries.get(name).copied()
    }

    /// Gives `node` a name, in place of whatever had it.
    pub fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<(), EntryError> {
        if name.len() > 255 || name.contains(&0) {
            return Err(EntryError::BadName);
        }
        self.directory_mut(parent).entries.insert(name.into(), node);
        Ok(())
    }

    pub fn add(&mut self, parent: NodeId, name: &[u8], node: Node) -> Result<NodeId, EntryError> {
        let id = NodeId(self.nodes.len());
        self.link(parent, name, id)?;
        self.nodes.push(node);
        Ok(id)
    }

    pub fn add_directory(
        &mut self,
        parent: NodeId,
        name: &[u8],
        attributes: Attributes,
        inherits: Inherits,
    ) -> Result<NodeId, EntryError> {
        let depth = self.directory(parent).depth + 1;
        if depth > MAX_DEPTH {
            return Err(EntryError::TooDeep);
        }
        let content = Content::Directory(Directory::new(parent, depth, inherits));
        self.add(parent, name, Node { attributes, content })
    }

    /// Follows `path` from the directory `from`, through symbolic links, as if the tree's root
    /// were the root of all.
    pub fn resolve(&self, from: NodeId, path: &[u8]) -> Result<Resolved, EntryError> {
        fn reversed(path: &[u8]) -> impl Iterator<Item = &[u8]> {
            path.rsplit(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
        }
        let mut found = Resolved { node: from, missing: Vec::new() };
        let mut ahead: Vec<&[u8]> = reversed(path).collect();
        let mut bytes = path.len();
        while let Some(name) = ahead.pop() {
            let directory = self[found.node].directory().ok_or(EntryError::NotUnderDirectory)?;
            if name == b".." {
                if found.missing.pop().is_none() {
                    found.node = directory.parent;
                }
                continue;
            }
            let Some(&child) = directory.entries.get(name).filter(|_| found.missing.is_empty()) else {
                found.missing.push(name.into());
                continue;
            };
            let Content::Symlink(target) = &self[child].content else {
                found.node = child;
                continue;
            };
            // One bound for both loops and long detours.
            bytes += target.len();
            if bytes > 2 * MAX_PATH {
                return Err(EntryError::TooDeep);
            }
            if target.starts_with(b"/") {
                found.node = Self::ROOT;
            }
            ahead.extend(reversed(target));
        }
        Ok(found)
    }

    /// What a hard link to `path` would name, if anything is there: the last component is not followed.
    pub fn link_target(&self, path: &[u8]) -> Result<Option<NodeId>, EntryError> {
        let (parent, name) = split_last(path);
        let parent = self.resolve(Self::ROOT, parent)?;
        let target = self.child(parent.node, name).filter(|_| parent.missing.is_empty());
        let unfit = |id: NodeId| self[id].directory().is_some() || self[id].content == WHITEOUT;
        if matches!(name, b"" | b"." | b"..") || target.is_some_and(unfit) {
            return Err(EntryError::BadLinkTarget);
        }
        Ok(target)
    }
}

pub fn split_last(path: &[u8]) -> (&[u8], &[u8]) {
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

impl Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}

impl IndexMut<NodeId> for Tree {
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0]
    }
}
