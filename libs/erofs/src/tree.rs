//! A file tree in memory, which holds all metadata and the position of each file's data.
//!
//! The nodes live in one vector and every walk is a loop, so no depth of directories can overflow the stack.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use crate::acl;
use crate::compressed_file::CompressedFile;
use crate::error::EntryError;
use crate::format::{ACCESS_ACL, DEFAULT_ACL, MARKER_XATTR_PREFIX};
use crate::fragment::Fragment;
use crate::sparse_file::SparseFile;

pub const MAX_PATH_BYTES: usize = 4096;
pub const MAX_NAME_BYTES: usize = 255;
/// The most directories that may be nested in a tar stream, and in version 1 of the format.
pub const MAX_TAR_DEPTH: u32 = 2048;
/// The most bytes of extended attributes on one inode. EROFS allows 256 KiB, and a blob's markers need the
/// rest.
const MAX_XATTR_BYTES: usize = 240 << 10;
/// The memory that an extended attribute takes beyond its name and value: two allocations, and a slot in a
/// half-full B-tree.
const XATTR_OVERHEAD: usize = 112;

/// The name of a directory entry or of an extended attribute.
pub type Name = Box<[u8]>;
pub type Xattrs = BTreeMap<Name, Box<[u8]>>;
/// The name and the value of an extended attribute.
pub type XattrRef<'a> = (&'a [u8], &'a [u8]);

/// A node's extended attributes, by whether a blob can store them.
#[derive(Default)]
pub struct XattrPartition<'a> {
    pub in_inode: Vec<XattrRef<'a>>,
    pub left_out: Vec<XattrRef<'a>>,
}

/// The index of a node in its tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NodeId(usize);

/// A time since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Time {
    pub seconds: i64,
    pub nanos: u32,
}

/// The metadata that nodes of every type have.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attributes {
    /// The mode without the file's type.
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    pub mtime: Time,
    pub xattrs: Xattrs,
}

/// An inode. A node that is not a directory may have several names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Node {
    pub attributes: Attributes,
    pub content: Content,
}

/// The type of a node, with the data that belongs to that type.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Directory(Directory),
    /// A regular file, whose data lies in consecutive blocks from `block` on.
    File {
        size: u64,
        block: u32,
    },
    Sparse(SparseFile),
    Compressed(CompressedFile),
    Fragment(Fragment),
    Symlink(Box<[u8]>),
    /// A character device, with its number as [`encode_device`](crate::format::encode_device) returns it.
    CharDevice(u32),
    /// A block device, with its number as [`encode_device`](crate::format::encode_device) returns it.
    BlockDevice(u32),
    Fifo,
    Socket,
    /// A hard link to the file that has this path in the lower layers.
    LowerLink(Box<[u8]>),
}

/// The node that deletes a name of the lower layers. As in overlayfs, a whiteout is the character device 0.
pub const WHITEOUT: Content = Content::CharDevice(0);

/// The content of a directory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Directory {
    pub entries: BTreeMap<Name, NodeId>,
    /// Whether the directory hides the directories at its path in lower layers.
    pub opaque: bool,
    pub inherits: Inherits,
    parent: NodeId,
    depth: u32,
}

/// What a directory inherits from the directory at the same path in a lower layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inherits {
    /// The layer describes the directory fully.
    Nothing,
    /// The layer lists the directory only after an entry inside it, so the lower extended attributes remain.
    Xattrs,
    /// The layer omits the directory, so all attributes are inherited.
    All,
    /// The layer omits the directory, and had omitted its parent too up to that point. If no lower layer has
    /// the directory, it takes its group from a set-group-ID parent in the lower layers.
    AllOrGroup,
}

impl Inherits {
    /// Returns whether the layer has no entry for the directory.
    pub fn is_omitted(self) -> bool {
        matches!(self, Self::All | Self::AllOrGroup)
    }
}

/// The result of following a path as far as it exists.
pub struct Resolved {
    /// The last node on the path that exists.
    pub node: NodeId,
    /// The components that follow `node` and do not exist.
    pub missing: Vec<Name>,
}

/// A tree of nodes, whose root is a directory.
pub struct Tree {
    nodes: Vec<Node>,
}

impl Attributes {
    /// Returns the attributes of a directory that no layer describes.
    pub fn of_omitted_directory() -> Self {
        Self { permissions: 0o755, ..Self::default() }
    }

    /// Returns the memory that the extended attributes take.
    pub fn xattr_heap_bytes(&self) -> usize {
        self.xattrs.iter().map(|(name, value)| xattr_heap_bytes(name, value)).sum()
    }

    /// Divides the extended attributes into those that the inode gets and the rest. It gets what fits, except
    /// for an ACL that the kernel would reject and a name that would be taken for a marker. The order of the
    /// names puts capabilities and ACLs before the `user.` namespace.
    pub fn partition_xattrs(&self) -> XattrPartition<'_> {
        let mut partition = XattrPartition::default();
        let mut room = MAX_XATTR_BYTES;
        for (name, value) in &self.xattrs {
            let is_bad_acl = [ACCESS_ACL, DEFAULT_ACL].contains(&&name[..]) && !acl::is_valid(value);
            let is_allowed = value.len() <= 0xffff && !is_bad_acl && !name.starts_with(MARKER_XATTR_PREFIX);
            match room.checked_sub(xattr_stored_bytes(name, value)).filter(|_| is_allowed) {
                Some(rest) => {
                    room = rest;
                    partition.in_inode.push((name, value));
                }
                None => partition.left_out.push((name, value)),
            }
        }
        partition
    }

    /// Fails if EROFS cannot store the extended attributes.
    pub fn check_xattr_sizes(&self) -> Result<(), EntryError> {
        let mut total = 0;
        for (name, value) in &self.xattrs {
            total += xattr_stored_bytes(name, value);
            if name.len() > MAX_NAME_BYTES
                || name.contains(&0)
                || value.len() > 0xffff
                || total > MAX_XATTR_BYTES
            {
                return Err(bad_xattr(name));
            }
        }
        Ok(())
    }
}

/// Returns the memory that an extended attribute takes. A small attribute takes many times its size on disk.
pub fn xattr_heap_bytes(name: &[u8], value: &[u8]) -> usize {
    name.len() + value.len() + XATTR_OVERHEAD
}

/// Returns an upper bound on the size of an extended attribute in an inode, with its header and its padding.
fn xattr_stored_bytes(name: &[u8], value: &[u8]) -> usize {
    name.len() + value.len() + 8
}

/// Makes the error for the extended attribute `name`.
pub fn bad_xattr(name: &[u8]) -> EntryError {
    EntryError::BadXattr(String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]).into_owned())
}

impl Content {
    /// Returns whether this is a sparse file that has no chunks, and that the kernel therefore cannot show.
    pub fn is_unreadable(&self) -> bool {
        matches!(self, Self::Sparse(SparseFile { chunk_bits: None, .. }))
    }
}

impl Node {
    pub fn is_directory(&self) -> bool {
        self.directory().is_some()
    }

    pub fn directory(&self) -> Option<&Directory> {
        match &self.content {
            Content::Directory(directory) => Some(directory),
            _ => None,
        }
    }

    /// Returns the memory that the node's link target, runs and extended attributes take.
    pub fn heap_bytes(&self) -> usize {
        let content = match &self.content {
            Content::Symlink(target) | Content::LowerLink(target) => target.len(),
            Content::Sparse(file) => file.heap_bytes(),
            Content::Compressed(file) => file.index_bytes(),
            _ => 0,
        };
        content + self.attributes.xattr_heap_bytes()
    }
}

impl NodeId {
    pub fn index(self) -> usize {
        self.0
    }
}

impl Directory {
    fn new(parent: NodeId, depth: u32, inherits: Inherits) -> Self {
        Self { entries: BTreeMap::new(), opaque: false, inherits, parent, depth }
    }

    pub fn parent(&self) -> NodeId {
        self.parent
    }

    /// Returns how many directories lie above this one.
    pub fn depth(&self) -> u32 {
        self.depth
    }
}

impl Tree {
    pub const ROOT: NodeId = NodeId(0);

    /// Creates a tree that has only a root directory.
    pub fn new(attributes: Attributes, inherits: Inherits) -> Self {
        let content = Content::Directory(Directory::new(Self::ROOT, 0, inherits));
        Self { nodes: vec![Node { attributes, content }] }
    }

    /// Returns every node that was ever added, including those that have since lost their last name.
    pub fn nodes(&self) -> impl ExactSizeIterator<Item = (NodeId, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index), node))
    }

    /// Returns the sparse files among [`Self::nodes`], for changing.
    pub fn sparse_files_mut(&mut self) -> impl Iterator<Item = &mut SparseFile> {
        self.nodes.iter_mut().filter_map(|node| match &mut node.content {
            Content::Sparse(file) => Some(file),
            _ => None,
        })
    }

    /// Returns the content of node `id`, which must be a directory.
    pub fn directory(&self, id: NodeId) -> &Directory {
        self[id].directory().expect("only directories are descended into")
    }

    /// Returns the content of node `id`, which must be a directory, for changing.
    pub fn directory_mut(&mut self, id: NodeId) -> &mut Directory {
        match &mut self[id].content {
            Content::Directory(directory) => directory,
            _ => unreachable!("only directories are descended into"),
        }
    }

    /// Looks up `name` in `parent`, without following a symbolic link.
    pub fn child(&self, parent: NodeId, name: &[u8]) -> Option<NodeId> {
        self[parent].directory()?.entries.get(name).copied()
    }

    /// Gives `node` the name `name` in `parent`, replacing any entry with that name.
    pub fn link(&mut self, parent: NodeId, name: &[u8], node: NodeId) -> Result<(), EntryError> {
        if name.len() > MAX_NAME_BYTES || name.contains(&0) {
            return Err(EntryError::BadName);
        }
        self.directory_mut(parent).entries.insert(name.into(), node);
        Ok(())
    }

    /// Adds a new node under `name`, replacing any entry with that name.
    pub fn add(&mut self, parent: NodeId, name: &[u8], node: Node) -> Result<NodeId, EntryError> {
        let id = NodeId(self.nodes.len());
        self.link(parent, name, id)?;
        self.nodes.push(node);
        Ok(id)
    }

    /// Adds a new, empty directory under `name`, replacing any entry with that name.
    pub fn add_directory(
        &mut self,
        parent: NodeId,
        name: &[u8],
        attributes: Attributes,
        inherits: Inherits,
    ) -> Result<NodeId, EntryError> {
        let depth = self.directory(parent).depth + 1;
        let content = Content::Directory(Directory::new(parent, depth, inherits));
        self.add(parent, name, Node { attributes, content })
    }

    /// Follows `path` from the directory `from`, through symbolic links. As in a chroot, neither `..` nor an
    /// absolute link leads out of the tree.
    pub fn resolve(&self, from: NodeId, path: &[u8]) -> Result<Resolved, EntryError> {
        fn reversed_components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
            path.rsplit(|&byte| byte == b'/').filter(|name| !matches!(name, [] | [b'.']))
        }
        let mut resolved = Resolved { node: from, missing: Vec::new() };
        let mut remaining: Vec<&[u8]> = reversed_components(path).collect();
        let mut walked_bytes = path.len();
        while let Some(name) = remaining.pop() {
            let directory = self[resolved.node].directory().ok_or(EntryError::NotUnderDirectory)?;
            if name == b".." {
                if resolved.missing.pop().is_none() {
                    resolved.node = directory.parent;
                }
                continue;
            }
            let Some(&child) = directory.entries.get(name).filter(|_| resolved.missing.is_empty()) else {
                resolved.missing.push(name.into());
                continue;
            };
            let Content::Symlink(target) = &self[child].content else {
                resolved.node = child;
                continue;
            };
            // This one bound stops both a loop of symbolic links and a long chain of them.
            walked_bytes += target.len();
            if walked_bytes > 2 * MAX_PATH_BYTES {
                return Err(EntryError::TooDeep);
            }
            if target.starts_with(b"/") {
                resolved.node = Self::ROOT;
            }
            remaining.extend(reversed_components(target));
        }
        Ok(resolved)
    }

    /// Returns the node that a hard link to `path` would name, or `None` if the tree has nothing there. The
    /// last component is not followed if it is a symbolic link.
    pub fn link_target(&self, path: &[u8]) -> Result<Option<NodeId>, EntryError> {
        let (parent, name) = split_last(path);
        let parent = self.resolve(Self::ROOT, parent)?;
        let target = self.child(parent.node, name).filter(|_| parent.missing.is_empty());
        let is_unlinkable = |id: NodeId| self[id].is_directory() || self[id].content == WHITEOUT;
        if matches!(name, b"" | b"." | b"..") || target.is_some_and(is_unlinkable) {
            return Err(EntryError::BadLinkTarget);
        }
        Ok(target)
    }
}

/// Returns whether Linux can store a symbolic link with this target.
pub fn is_valid_symlink_target(target: &[u8]) -> bool {
    (1..MAX_PATH_BYTES).contains(&target.len()) && !target.contains(&0)
}

/// Splits a path into its parent's path and its last component.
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
