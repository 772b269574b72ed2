//! The files that the kernel knows, and how a name is found in the two layers.
//!
//! A directory is known by its path, so it stays the same when the host replaces it. Any other file is known by its
//! inode, so a process that has it open goes on with that file when the host replaces it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::mpsc::Sender;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::layers::{Found, Stamp, list};
use super::{GROWTH_BYTES, Layers};
use crate::client::kernel;
use crate::nodes::{Node, metadata, to_attr};
use crate::wire::{Attr, ROOT};

/// This is added to the inode numbers of the upper, to keep them apart from those of the share.
const UPPER_NUMBERS: u64 = 1 << 63;

/// A file or a directory.
pub struct Inode {
    /// The attributes that were read last. The inode number in them never changes.
    pub attr: Attr,
    pub upper: Option<Node>,
    /// The share's file, unless this is a directory or is in the upper.
    pub lower: Option<Node>,
    /// The share's stamp for this path. It was read before anything that the kernel has cached.
    pub stamp: Stamp,
    /// The inode's directories and its name in each. A removed inode has none.
    pub names: Vec<(u64, CString)>,
    /// The entries of a directory that have an inode.
    pub children: HashMap<CString, u64>,
    /// The names that the kernel believes a directory not to have.
    pub absent: HashSet<CString>,
    /// The number of lookups that the kernel has not forgotten yet.
    pub lookups: u64,
}

impl Inode {
    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.attr.mode)
    }
}

/// Something that the kernel is to drop. Another thread sends it, because the kernel may block that until a
/// request has been answered.
pub enum Invalidation {
    Entry { parent: u64, name: CString, is_gone: bool },
    Contents { id: u64, parent: u64 },
}

impl Invalidation {
    pub fn send(&self, device: &File) {
        // Each notification fails only if the kernel has nothing to drop.
        let _ = match *self {
            Self::Entry { parent, ref name, is_gone } => {
                kernel::invalidate_entry(device, parent, name, is_gone)
            }
            Self::Contents { id, parent } => {
                kernel::wait_for_lookups(device, parent);
                kernel::invalidate_contents(device, id)
            }
        };
    }
}

/// The state of one staged directory.
pub struct Tree {
    lower: OwnedFd,
    pub work: OwnedFd,
    /// No ID is ever used twice.
    inodes: HashMap<u64, Inode>,
    last_id: u64,
    /// The ID of each file of the upper, by its inode number there. A file's hard links share one ID.
    upper_files: HashMap<u64, u64>,
    invalidations: Sender<Invalidation>,
    /// Whether the kernel hears of every change to the share. Otherwise it may cache things only briefly.
    pub is_followed: bool,
    /// The share's file that was read last, by its ID. It stays open, since opening it is a round trip to the host.
    pub last_read: Option<(u64, OwnedFd)>,
    /// The directories that are being listed, each with its entries by their positions.
    pub listings: HashMap<u64, BTreeMap<u64, (CString, FileType, u64)>>,
    unreported_bytes: u64,
    report_growth: Box<dyn Fn() + Send>,
}

impl Tree {
    pub fn new(
        layers: Layers,
        invalidations: Sender<Invalidation>,
        report_growth: Box<dyn Fn() + Send>,
    ) -> Result<Self> {
        let (lower, upper) =
            (Found::new(layers.lower.try_clone().or(Err(Errno::MFILE))?)?, Found::new(layers.upper)?);
        let mut tree = Self {
            lower: layers.lower,
            work: layers.work,
            inodes: HashMap::new(),
            last_id: ROOT - 1,
            upper_files: HashMap::new(),
            invalidations,
            is_followed: true,
            last_read: None,
            listings: HashMap::new(),
            unreported_bytes: 0,
            report_growth,
        };
        tree.add(Some(upper), Some(lower));
        Ok(tree)
    }

    pub fn get(&self, id: u64) -> Result<&Inode> {
        self.inodes.get(&id).ok_or(Errno::STALE)
    }

    pub fn get_mut(&mut self, id: u64) -> Result<&mut Inode> {
        self.inodes.get_mut(&id).ok_or(Errno::STALE)
    }

    pub fn ids(&self) -> Vec<u64> {
        self.inodes.keys().copied().collect()
    }

    /// Returns the upper's inode, which the file or directory must have.
    pub fn upper(&self, id: u64) -> Result<&Node> {
        self.get(id)?.upper.as_ref().ok_or(Errno::NOENT)
    }

    /// Returns what the upper has at a name, which may be a whiteout.
    pub fn upper_at(&self, parent: u64, name: &CStr) -> Result<Option<Found>> {
        self.get(parent)?.upper.as_ref().map_or(Ok(None), |dir| Found::open(&dir.fd, name))
    }

    /// Returns what the share has at a name, whether or not the upper hides it.
    pub fn lower_at(&self, parent: u64, name: &CStr) -> Result<Option<Found>> {
        let mut names = vec![name.to_bytes()];
        let mut id = parent;
        while id != ROOT {
            let Some((parent, name)) = self.get(id)?.names.first() else { return Ok(None) };
            names.push(name.to_bytes());
            id = *parent;
        }
        names.reverse();
        Found::open(&self.lower, names.join(&b'/'))
    }

    /// Returns the share's directory at the path of a directory.
    pub fn lower_dir(&self, id: u64) -> Result<Option<Found>> {
        self.lower_at(id, c".")
    }

    /// Runs `work` on the inode that has a file's attributes and data.
    pub fn with_node<T>(&self, id: u64, work: impl FnOnce(&Node) -> Result<T>) -> Result<T> {
        let inode = self.get(id)?;
        match inode.upper.as_ref().or(inode.lower.as_ref()) {
            Some(node) => work(node),
            None => work(&self.lower_dir(id)?.ok_or(Errno::NODATA)?.node),
        }
    }

    /// Returns the ID of what is at a name now. If the kernel is not told of it, [`Self::tidy`] must follow.
    pub fn find(&mut self, parent: u64, name: &CStr) -> Result<Option<u64>> {
        let (upper, lower) = match self.upper_at(parent, name)? {
            Some(upper) if upper.is_whiteout() => (None, None),
            Some(upper) if !upper.is_dir() => (Some(upper), None),
            Some(upper) => (Some(upper), self.lower_at(parent, name)?.filter(Found::is_dir)),
            None => (None, self.lower_at(parent, name)?),
        };
        if let Some(&known) = self.get(parent)?.children.get(name) {
            let inode = self.get(known)?;
            let is_same = |node: &Option<Node>, found: &Found| match node {
                _ if found.is_dir() => inode.kind().is_dir(),
                Some(node) => (node.identity.inode, node.kind) == (found.metadata.stx_ino, found.node.kind),
                None => false,
            };
            let is_current = match (&upper, &lower) {
                (Some(upper), _) => is_same(&inode.upper, upper),
                (None, lower) => lower.as_ref().is_some_and(|lower| is_same(&inode.lower, lower)),
            };
            if is_current {
                return Ok(Some(known));
            }
            let is_gone = !inode.kind().is_dir();
            self.invalidate(Invalidation::Entry { parent, name: name.into(), is_gone });
            self.detach(parent, name);
        }
        if upper.is_none() && lower.is_none() {
            return Ok(None);
        }
        let linked = upper.as_ref().and_then(|upper| self.upper_files.get(&upper.metadata.stx_ino).copied());
        let id = linked.unwrap_or_else(|| self.add(upper, lower));
        self.attach(id, parent, name).map(|()| Some(id))
    }

    /// Runs `work` on what is at a name, and fails with `ENOENT` if nothing is.
    pub fn with_child<T>(
        &mut self,
        parent: u64,
        name: &CStr,
        work: impl FnOnce(&mut Self, u64) -> Result<T>,
    ) -> Result<T> {
        let id = self.find(parent, name)?.ok_or(Errno::NOENT)?;
        // This lookup keeps the inode while `work` moves it about.
        self.get_mut(id)?.lookups += 1;
        let result = work(self, id);
        self.forget(id, 1);
        result
    }

    /// Reads an inode's attributes.
    pub fn attributes(&mut self, id: u64) -> Result<Attr> {
        let inode = self.get(id)?;
        let number = inode.attr.inode;
        let own = inode.upper.as_ref().or(inode.lower.as_ref());
        let own =
            own.map(|node| metadata(&node.fd).map(|metadata| to_attr(number, &metadata))).transpose()?;
        let lower_dir = if inode.kind().is_dir() { self.lower_dir(id)? } else { None };
        let mut attr = match (own, lower_dir.map(|dir| to_attr(number, &dir.metadata))) {
            (Some(upper), Some(lower)) => merge_dirs(upper, &lower),
            (own, lower_dir) => own.or(lower_dir).unwrap_or(inode.attr),
        };
        if inode.upper.is_none() && inode.names.is_empty() {
            attr.nlink = 0;
        }
        self.get_mut(id)?.attr = attr;
        Ok(attr)
    }

    /// Returns the name, the type and the inode number of each entry that a directory shows.
    pub fn list(&self, id: u64) -> Result<Vec<(CString, FileType, u64)>> {
        let dir = self.get(id)?;
        let in_lower = self.lower_dir(id)?.map_or(Ok(Vec::new()), |lower| list(&lower.node.fd))?;
        let mut entries: HashMap<_, _> =
            in_lower.into_iter().map(|(name, kind, number)| (name, (kind, number))).collect();
        for (name, kind, number) in dir.upper.as_ref().map_or(Ok(Vec::new()), |upper| list(&upper.fd))? {
            let is_merged = kind.is_dir() && entries.get(&name).is_some_and(|(kind, _)| kind.is_dir());
            if kind.is_char_device() && self.upper_at(id, &name)?.is_some_and(|found| found.is_whiteout()) {
                entries.remove(&name);
            } else if !is_merged {
                let known = dir.children.get(&name).and_then(|child| self.inodes.get(child));
                entries.insert(name, (kind, known.map_or(UPPER_NUMBERS | number, |known| known.attr.inode)));
            }
        }
        Ok(entries.into_iter().map(|(name, (kind, number))| (name, kind, number)).collect())
    }

    /// Gives an inode its file in the upper, or with `None` takes that away.
    pub fn set_upper(&mut self, id: u64, upper: Option<Node>) -> Result<()> {
        self.last_read.take_if(|(read, _)| *read == id);
        let number = |node: &Node| (!node.kind.is_dir()).then_some(node.identity.inode);
        let new_number = upper.as_ref().and_then(number);
        let inode = self.get_mut(id)?;
        inode.lower = None;
        if let Some(old_number) = std::mem::replace(&mut inode.upper, upper).as_ref().and_then(number) {
            self.upper_files.remove(&old_number);
        }
        self.upper_files.extend(new_number.map(|number| (number, id)));
        Ok(())
    }

    pub fn attach(&mut self, id: u64, parent: u64, name: &CStr) -> Result<()> {
        self.get_mut(parent)?.children.insert(name.into(), id);
        self.get_mut(id)?.names.push((parent, name.into()));
        Ok(())
    }

    /// Takes a name from its inode. The kernel may go on using that inode.
    pub fn detach(&mut self, parent: u64, name: &CStr) {
        let Some(id) = self.inodes.get_mut(&parent).and_then(|dir| dir.children.remove(name)) else { return };
        if let Some(inode) = self.inodes.get_mut(&id) {
            inode.names.retain(|(other_parent, other_name)| (*other_parent, &**other_name) != (parent, name));
        }
        self.tidy(id);
    }

    /// Takes back some of an inode's lookups.
    pub fn forget(&mut self, id: u64, lookups: u64) {
        if let Some(inode) = self.inodes.get_mut(&id) {
            inode.lookups = inode.lookups.saturating_sub(lookups);
            self.tidy(id);
        }
    }

    /// Removes an inode that the kernel does not know, and then the directories that were kept only for it.
    pub fn tidy(&mut self, id: u64) {
        let mut candidates = vec![id];
        while let Some(id) = candidates.pop() {
            if id == ROOT || !self.get(id).is_ok_and(|inode| inode.lookups == 0 && inode.children.is_empty())
            {
                continue;
            }
            let _ = self.set_upper(id, None);
            self.listings.remove(&id);
            for (parent, name) in self.inodes.remove(&id).map(|inode| inode.names).unwrap_or_default() {
                self.inodes.get_mut(&parent).map(|dir| dir.children.remove(&name));
                candidates.push(parent);
            }
        }
    }

    pub fn invalidate(&self, invalidation: Invalidation) {
        // The thread that takes these ends only after the tree.
        let _ = self.invalidations.send(invalidation);
    }

    /// Has the kernel drop an inode's attributes, and its pages or its listing.
    pub fn invalidate_contents(&self, id: u64) {
        let parent = self.get(id).ok().and_then(|inode| inode.names.first()).map_or(0, |&(parent, _)| parent);
        self.invalidate(Invalidation::Contents { id, parent });
    }

    /// Notes that this many bytes have been written to the upper.
    pub fn count_growth(&mut self, bytes: u64) {
        self.unreported_bytes += bytes;
        if self.unreported_bytes >= GROWTH_BYTES {
            self.unreported_bytes = 0;
            (self.report_growth)();
        }
    }

    /// Adds an inode with no name. At least one layer must have it.
    fn add(&mut self, upper: Option<Found>, lower: Option<Found>) -> u64 {
        let attr = match (&lower, &upper) {
            (Some(lower), _) => to_attr(lower.metadata.stx_ino, &lower.metadata),
            (None, Some(upper)) => to_attr(UPPER_NUMBERS | upper.metadata.stx_ino, &upper.metadata),
            (None, None) => unreachable!("the caller has found the inode"),
        };
        self.last_id += 1;
        let upper = upper.map(|upper| upper.node);
        self.upper_files.extend(
            upper.iter().filter(|node| !node.kind.is_dir()).map(|node| (node.identity.inode, self.last_id)),
        );
        let inode = Inode {
            attr,
            upper,
            stamp: Stamp::of(lower.as_ref()),
            lower: lower.filter(|lower| !lower.is_dir()).map(|lower| lower.node),
            names: Vec::new(),
            children: HashMap::new(),
            absent: HashSet::new(),
            lookups: 0,
        };
        self.inodes.insert(self.last_id, inode);
        self.last_id
    }
}

/// Returns the attributes of a directory that both layers have. Its times move when either layer changes, and a link
/// count of 1 tells programs that the number of its subdirectories is not known.
fn merge_dirs(mut upper: Attr, lower: &Attr) -> Attr {
    for index in 1..3 {
        let later =
            (upper.seconds[index], upper.nanos[index]).max((lower.seconds[index], lower.nanos[index]));
        (upper.seconds[index], upper.nanos[index]) = later;
    }
    Attr { nlink: 1, ..upper }
}
