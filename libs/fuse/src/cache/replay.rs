//! Answers the requests with which a client replays another party's change.
//!
//! FUSE has no message that raises an `inotify` event. So the client makes the same change again through its mount, and
//! the server answers as if the change had not been made yet. Nothing here changes a file.

use std::collections::VecDeque;
use std::ffi::{CStr, CString};

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use super::names::Name;
use crate::inode_numbers::InodeNumbers;
use crate::nodes::Nodes;
use crate::notice::{Action, Event};
use crate::wire::{
    Attr, AttrOut, Body, EntryOut, FOPEN_KEEP_CACHE, NO_HANDLE, OpenOut, ROOT, Request, encode, op,
};

/// How many events a client may fall behind by before it can no longer replay the oldest.
const MAX_EVENTS: usize = 16384;
/// Events are numbered from 1 up to this, and then from 1 again. The client uses each number as a group ID.
const LAST_NUMBER: u32 = 1 << 30;
/// The ID of a file that exists only in a replay is this plus the event's number.
const FIRST_PLACEHOLDER: u64 = 1 << 63;

/// A change that another party has made.
pub struct Original {
    pub action: Action,
    pub is_dir: bool,
    /// The file's name, which for a rename is the old one.
    pub name: Name,
    /// The node that had `name`, if the client knows one.
    pub node: Option<u64>,
    /// For a rename, the new name and the node that had it before.
    pub target: Option<(Name, Option<u64>)>,
}

impl Original {
    /// Returns the name that stands for the other end of a rename to or from a directory that is not watched.
    pub fn elsewhere() -> Name {
        Name::new(ROOT, c"elsewhere")
    }
}

struct Pending {
    number: u32,
    original: Original,
    /// Whether the client has been told what had the file's name. Until then, it may be holding a newer file with that
    /// name, which the replay must not remove.
    is_looked_up: bool,
}

/// The latest events.
#[derive(Default)]
pub struct Replays {
    pending: VecDeque<Pending>,
    last_number: u32,
}

impl Replays {
    /// Records a change, and returns the event for the client. Returns `None` if the file has no path any more.
    pub fn add(&mut self, nodes: &Nodes, numbers: &mut InodeNumbers, original: Original) -> Option<Event> {
        let path = path_of(nodes, &original.name)?;
        let new_path =
            original.target.as_ref().map_or(Some(CString::default()), |(name, _)| path_of(nodes, name))?;
        let (new_parent, replaced) =
            original.target.as_ref().map(|(name, node)| (name.parent, *node)).unzip();
        let ids = [Some(original.name.parent), original.node, new_parent, replaced.flatten()]
            .map(|id| id.unwrap_or(0));
        let inodes = ids.map(|id| {
            nodes.get(id).map_or(0, |node| numbers.client_number(node.identity.device, node.identity.inode))
        });
        self.last_number = self.last_number % LAST_NUMBER + 1;
        let event =
            Event { number: self.last_number, action: original.action, nodes: ids, inodes, path, new_path };
        if self.pending.len() == MAX_EVENTS {
            self.pending.pop_front();
        }
        self.pending.push_back(Pending { number: event.number, original, is_looked_up: false });
        Some(event)
    }

    /// Answers a request of a replay. Returns `None` if the request is to be answered as any other.
    pub fn answer(
        &mut self,
        nodes: &mut Nodes,
        numbers: &mut InodeNumbers,
        request: &Request,
        mut body: Body,
    ) -> Option<Result<Vec<u8>>> {
        let first = self.pending.front().map_or(0, |first| first.number);
        let index = request.replayed_event.wrapping_sub(first) % LAST_NUMBER;
        let Some(pending) = self.pending.get_mut(index as usize) else { return Some(Err(Errno::STALE)) };
        Some(match request.opcode {
            op::LOOKUP => {
                body.name().and_then(|name| pending.look_up(nodes, numbers, request.node, name)).map(encode)
            }
            op::GETATTR if request.node >= FIRST_PLACEHOLDER => {
                Ok(encode(AttrOut { attr: pending.placeholder().attr, ..AttrOut::default() }))
            }
            op::MKNOD | op::MKDIR => Ok(encode(pending.placeholder())),
            op::UNLINK | op::RMDIR | op::RENAME if pending.is_looked_up => Ok(Vec::new()),
            op::SETATTR => nodes.get(request.node).and_then(|node| node.attributes(numbers)).map(encode),
            op::OPEN => Ok(encode(OpenOut { handle: NO_HANDLE, open_flags: FOPEN_KEEP_CACHE, unused: 0 })),
            op::GETATTR | op::GETXATTR | op::FLUSH | op::RELEASE => return None,
            _ => Err(Errno::PERM),
        })
    }
}

impl Pending {
    /// Returns what had a name before the change.
    fn look_up(
        &mut self,
        nodes: &mut Nodes,
        numbers: &mut InodeNumbers,
        parent: u64,
        name: &CStr,
    ) -> Result<EntryOut> {
        let name = Name::new(parent, name);
        let Original { action, node, target, .. } = &self.original;
        if let Some((_, replaced)) = target.as_ref().filter(|(target, _)| *target == name) {
            return replaced.and_then(|id| old_entry(nodes, numbers, id, true)).ok_or(Errno::NOENT);
        }
        if name != self.original.name || matches!(action, Action::Create | Action::CreateDir) {
            return Err(Errno::NOENT);
        }
        self.is_looked_up = true;
        let loses_name = target.as_ref().is_none_or(|(target, _)| *target == Original::elsewhere());
        Ok(node.and_then(|id| old_entry(nodes, numbers, id, loses_name)).unwrap_or(self.placeholder()))
    }

    fn placeholder(&self) -> EntryOut {
        let node = FIRST_PLACEHOLDER + u64::from(self.number);
        let kind = if self.original.is_dir { FileType::Directory } else { FileType::RegularFile };
        let attr = Attr { inode: node, mode: kind.as_raw_mode() | 0o700, nlink: 1, ..Attr::default() };
        EntryOut { node, attr, ..EntryOut::default() }
    }
}

/// Counts a lookup of a node, so that the watchers of that very file hear of the change. If the replay removes the
/// node's name, the node is shown with the link that it had. A directory that still exists is never removed, because
/// the client could then no longer use it.
fn old_entry(nodes: &mut Nodes, numbers: &mut InodeNumbers, id: u64, loses_name: bool) -> Option<EntryOut> {
    let node = nodes.get(id).ok()?;
    let mut attr = node.attributes(numbers).ok()?.attr;
    if loses_name && node.kind.is_dir() && attr.nlink > 0 {
        return None;
    }
    attr.nlink += u32::from(loses_name);
    nodes.count_lookup(id);
    Some(EntryOut { node: id, attr, ..EntryOut::default() })
}

fn path_of(nodes: &Nodes, Name { parent, name }: &Name) -> Option<CString> {
    if *parent == ROOT {
        return Some(name.clone());
    }
    CString::new([&nodes.last_path(*parent)?, &b"/"[..], name.to_bytes()].concat()).ok()
}
