//! Decides what the client may cache, and tells the client when that has changed.
//!
//! The client may cache only what is watched, and only once it has said that it acts on [notices](crate::notice). The
//! watch on a directory covers its names. The watch on a node covers its attributes, whichever name or mount another
//! party uses. A watch always begins before the server reads what it covers, so no change falls between the two.
//!
//! The kernel reports no store to a mapping. The attributes of an open file are therefore not cached, so that each read
//! checks the file's time, and pages outlast a close only if the file has been left alone for a while.

mod changes;
mod names;
mod own;
mod replay;
mod watcher;

use std::collections::{HashMap, HashSet};
use std::ffi::{CStr, CString};
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant, SystemTime};

use rustix::fs::FileType;
use rustix::io::Result;

use self::changes::Effect;
use self::names::{Name, Names};
pub use self::own::OwnChanges;
use self::replay::Replays;
use self::watcher::{Coverage, Watcher};
use crate::gates::Enforcer;
use crate::handles::Handles;
use crate::inode_numbers::InodeNumbers;
use crate::nodes::Nodes;
use crate::notice::Notice;
use crate::wire::{Attr, AttrOut, Body, EntryOut, ROOT, Request};

/// For how long the client may cache what is watched.
const WATCHED_SECONDS: u64 = 24 * 3600;
/// For how long a file may be open before the client has to give up the attributes that it had cached. Most files are
/// closed sooner, and then cost no further round trip.
const OPEN_GRACE: Duration = Duration::from_millis(500);
/// The host writes a mapped page back within about 35 seconds, and the next store then changes the file's time. So if
/// that time is older than this, any further store will change it.
const SETTLED_SECONDS: i64 = 60;

/// The tables of a server that its cache consults.
pub struct Tables<'a> {
    pub nodes: &'a mut Nodes,
    pub inode_numbers: &'a mut InodeNumbers,
    pub handles: &'a Handles,
    pub gates: &'a Enforcer,
}

/// A file's size, and its time of modification in seconds and nanoseconds.
type Version = (u64, i64, u32);

/// What the client has cached.
#[derive(Default)]
pub struct Cache {
    is_enabled: bool,
    watcher: Watcher,
    has_failed_to_watch: bool,
    /// The entries of the served directory that are never watched.
    unwatched: Vec<CString>,
    names: Names,
    /// The nodes whose attributes the client may have cached.
    has_attributes: HashSet<u64>,
    /// The nodes whose pages or listing the client may keep, each with the version that it has them from.
    has_contents: HashMap<u64, Version>,
    /// The files that were opened while their attributes were cached, and the time at which to look at them again.
    just_opened: Option<(HashSet<u64>, Instant)>,
    /// The ID of each node of a restored state, by its path.
    restored: HashMap<Vec<u8>, u64>,
    replays: Replays,
    notices: Vec<u8>,
}

impl Cache {
    /// Has the watches count against the quota of `uid`, and leaves out these entries of the served directory.
    pub fn configure(&mut self, uid: u32, unwatched: Vec<CString>) {
        self.watcher = Watcher::new(uid);
        self.unwatched = unwatched;
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub fn is_watched(&self, node: u64) -> bool {
        self.watcher.coverage(node).is_some()
    }

    /// Returns the descriptor that is readable when [`Self::take_changes`] has work to do.
    pub fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.watcher.fd()
    }

    /// Moves the notices that are due to `output`.
    pub fn flush(&mut self, output: &mut Vec<u8>) {
        output.append(&mut self.notices);
    }

    /// Notes the path that a node had in a saved state, whether or not the node has been found again.
    pub fn note_restored(&mut self, node: u64, path: &[u8]) {
        self.restored.insert(path.into(), node);
    }

    /// Lets the client cache from now on. With `has_cached`, it has to check what an earlier server has told it.
    pub fn enable(&mut self, tables: &Tables, has_cached: bool) {
        self.is_enabled = true;
        let restored = std::mem::take(&mut self.restored);
        for (path, &node) in restored.iter().filter(|_| has_cached) {
            let (parent, name) = match path.iter().rposition(|&byte| byte == b'/') {
                Some(slash) => (restored.get(&path[..slash]).copied().unwrap_or(0), &path[slash + 1..]),
                None => (ROOT, &path[..]),
            };
            let Ok(name) = CString::new(name) else { continue };
            let kind = tables.nodes.get(node).map(|node| node.kind);
            if kind.is_ok() {
                self.names.set(node, Name::new(parent, &name));
                self.watch(tables, node);
            }
            self.send(&Notice::Recheck { node, is_dir: kind.is_ok_and(FileType::is_dir), parent, name });
        }
    }

    /// Has the client check everything again, and stops watching what the client may no longer read.
    pub fn reset(&mut self, tables: &Tables) {
        if self.fd().is_none() {
            return;
        }
        self.has_attributes.clear();
        self.has_contents.clear();
        self.send(&Notice::DropUnused);
        for (id, node) in tables.nodes.iter() {
            let Name { parent, name } = self.names.of(id).cloned().unwrap_or(Name::new(0, c""));
            self.send(&Notice::Recheck { node: id, is_dir: node.kind.is_dir(), parent, name });
            if !tables.gates.allows_reading(tables.nodes, id) {
                self.watcher.remove(id);
            }
        }
    }

    /// Forgets a node that the server no longer has.
    pub fn remove(&mut self, node: u64) {
        self.watcher.remove(node);
        self.names.remove_node(node);
        self.has_attributes.remove(&node);
        self.has_contents.remove(&node);
    }

    /// Returns the answer to a lookup that has found nothing in `parent`, if the client may cache that.
    pub fn absent_entry(&self, parent: u64) -> Option<EntryOut> {
        self.is_watched(parent)
            .then(|| EntryOut { valid_seconds: [WATCHED_SECONDS, 0], ..EntryOut::default() })
    }

    /// Lets the client cache as much as is safe of `entry`, which has just been found as `name` in `parent`.
    pub fn allow_entry(&mut self, mut tables: Tables, parent: u64, name: &CStr, entry: &mut EntryOut) {
        if !self.is_enabled {
            return;
        }
        self.names.set(entry.node, Name::new(parent, name));
        if self.is_watched(parent) {
            entry.valid_seconds[0] = WATCHED_SECONDS;
        }
        let mut attributes = AttrOut { valid_seconds: entry.valid_seconds[1], unused: 0, attr: entry.attr };
        self.allow_attributes(&mut tables, entry.node, &mut attributes);
        entry.valid_seconds[1] = attributes.valid_seconds;
        entry.attr = attributes.attr;
    }

    /// Lets the client cache a node's `attributes`, which have just been read, if that is safe.
    pub fn allow_attributes(&mut self, tables: &mut Tables, node: u64, attributes: &mut AttrOut) {
        // Each `connect` must ask for the attributes, as [`crate::sockets`] explains.
        if FileType::from_raw_mode(attributes.attr.mode).is_socket() {
            return;
        }
        if !self.is_watched(node) {
            // The attributes are read again, since they may have changed before the watch began.
            let coverage = self.watch(tables, node);
            let read_again = |_| tables.nodes.get(node).ok()?.attributes(tables.inode_numbers).ok();
            let Some(current) = coverage.and_then(read_again) else { return };
            *attributes = current;
        }
        if !tables.handles.is_open(node) {
            attributes.valid_seconds = WATCHED_SECONDS;
            self.has_attributes.insert(node);
        }
    }

    /// Returns `None` if the client may not cache the listing of a directory that it opens. Otherwise, returns whether
    /// the listing that it has is still right.
    pub fn allow_listing(&mut self, node: u64) -> Option<bool> {
        self.watcher.coverage(node).filter(|&coverage| coverage == Coverage::Contents)?;
        self.has_attributes.insert(node);
        Some(self.has_contents.insert(node, Version::default()).is_some())
    }

    /// Notes that the client has opened a file, and returns whether the client may keep the pages that it has.
    pub fn open_file(&mut self, node: u64, attr: &Attr, is_read_only: bool) -> bool {
        if self.has_attributes.contains(&node) {
            self.just_opened
                .get_or_insert_with(|| (HashSet::new(), Instant::now() + OPEN_GRACE))
                .0
                .insert(node);
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed();
        let is_settled = now.saturating_sub(attr.seconds[1]) > SETTLED_SECONDS;
        if !is_read_only || !is_settled || self.watcher.coverage(node) != Some(Coverage::Contents) {
            self.has_contents.remove(&node);
            return false;
        }
        let version = (attr.size, attr.seconds[1], attr.nanos[1]);
        self.has_contents.insert(node, version) == Some(version)
    }

    /// Returns when [`Self::check_open_files`] next has work to do.
    pub fn deadline(&self) -> Option<Instant> {
        self.just_opened.as_ref().map(|&(_, deadline)| deadline)
    }

    /// Invalidates the client's cached attributes of the files that have stayed open.
    pub fn check_open_files(&mut self, handles: &Handles) {
        let due = self.just_opened.take_if(|(_, deadline)| *deadline <= Instant::now());
        for node in due.into_iter().flat_map(|(nodes, _)| nodes).filter(|&node| handles.is_open(node)) {
            self.invalidate_attributes(node);
        }
    }

    /// Invalidates a node's attributes, if the client may have cached them.
    pub fn invalidate_attributes(&mut self, node: u64) {
        if self.has_attributes.remove(&node) {
            self.send(&Notice::Attributes {
                node,
                parent: self.names.of(node).map_or(0, |name| name.parent),
            });
        }
    }

    /// Turns what the kernel has reported into notices. `own` has the changes that the client has just made itself.
    pub fn take_changes(&mut self, tables: Tables, own: OwnChanges) {
        let (changes, has_lost_some) = self.watcher.read();
        for effect in changes::effects(changes, own, tables.nodes, &mut self.names) {
            match effect {
                Effect::Changed { node, has_new_contents } => {
                    self.invalidate_attributes(node);
                    if has_new_contents {
                        self.has_contents.remove(&node);
                    }
                }
                Effect::Unwatched(node) => self.watcher.remove(node),
                Effect::Send(notice) => self.send(&notice),
                // A replay drops the file's pages, and a process could not get back those that it has mapped.
                Effect::Replay(original)
                    if original.node.is_some_and(|node| tables.handles.has_failed(node)) => {}
                Effect::Replay(original) => {
                    if let Some(event) = self.replays.add(tables.nodes, tables.inode_numbers, original) {
                        self.send(&Notice::Event(event));
                    }
                }
            }
        }
        if has_lost_some {
            self.reset(&tables);
        }
    }

    /// Answers a request with which the client replays an event. Returns `None` for any other request.
    pub fn answer_replay(
        &mut self,
        tables: Tables,
        request: &Request,
        body: Body,
    ) -> Option<Result<Vec<u8>>> {
        if request.replayed_event == 0 {
            return None;
        }
        self.replays.answer(tables.nodes, tables.inode_numbers, request, body)
    }

    /// What a gate denies is not watched, so that each use of it is checked, and so that no notice reveals its names.
    fn watch(&mut self, Tables { nodes, gates, .. }: &Tables, node: u64) -> Option<Coverage> {
        let name = self.names.of(node).filter(|_| self.is_enabled)?;
        if (name.parent == ROOT && self.unwatched.contains(&name.name)) || !gates.allows_reading(nodes, node)
        {
            return None;
        }
        let was_caching = self.fd().is_some();
        let coverage = self.watcher.coverage(node).or_else(|| self.watcher.add(node, nodes.get(node).ok()?));
        if !was_caching && self.fd().is_some() {
            self.send(&Notice::Caching);
        }
        if coverage.is_none() && !std::mem::replace(&mut self.has_failed_to_watch, true) {
            self.send(&Notice::Unwatched);
        }
        coverage
    }

    fn send(&mut self, notice: &Notice) {
        notice.encode(&mut self.notices);
    }
}
