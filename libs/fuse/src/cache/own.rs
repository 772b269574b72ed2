//! Tells the changes that a client's request has made from those of other parties.

use rustix::fs::inotify::ReadFlags;
use rustix::fs::{OFlags, RenameFlags};

use super::names::Name;
use crate::gates;
use crate::wire::{Body, Request, op};

/// The changes that are expected of the request that was just carried out.
#[derive(Default)]
pub struct OwnChanges {
    /// The nodes whose contents or attributes the request may have changed.
    nodes: Vec<u64>,
    /// What the request has done to names. The kernel reports each of these exactly once.
    entries: Vec<(Name, ReadFlags)>,
}

impl OwnChanges {
    /// Returns `None` for a request that changes nothing. `was_locked` says whether the client had locks on the node.
    pub fn of(request: &Request, body: Body, has_succeeded: bool, was_locked: bool) -> Option<Self> {
        let mut own = Self { nodes: vec![request.node], entries: Vec::new() };
        let flags = match request.opcode {
            op::CREATE | op::MKNOD | op::MKDIR | op::SYMLINK | op::LINK => vec![ReadFlags::CREATE],
            op::UNLINK | op::RMDIR => vec![ReadFlags::DELETE],
            op::RENAME | op::RENAME2 => vec![ReadFlags::MOVED_FROM, ReadFlags::MOVED_TO],
            op::OPEN => return open_flags(body, 0)?.contains(OFlags::TRUNC).then_some(own),
            // Closing a file that was open for writing is reported as a change. The server holds locks through such a file.
            op::FLUSH => return was_locked.then_some(own),
            op::RELEASE => {
                return (was_locked || open_flags(body, 8)?.intersects(OFlags::RWMODE)).then_some(own);
            }
            op::WRITE | op::FALLOCATE | op::SETATTR | op::SETXATTR | op::REMOVEXATTR => return Some(own),
            _ => return None,
        };
        let (_, targets) = gates::targets(request, body).ok().filter(|_| has_succeeded)?;
        own.nodes.extend(targets.iter().map(|target| target.node));
        let names: Vec<_> =
            targets.iter().filter_map(|target| Some(Name::new(target.node, target.name?))).collect();
        own.entries.extend(names.iter().cloned().zip(flags.iter().copied()));
        if request.opcode == op::RENAME2 && is_exchange(body) {
            own.entries.extend(names.into_iter().rev().zip(flags));
        }
        Some(own)
    }

    pub fn has_node(&self, node: u64) -> bool {
        self.nodes.contains(&node)
    }

    /// Returns whether this change to a name is expected, and then expects it no longer.
    pub fn take_entry(&mut self, name: &Name, flags: ReadFlags) -> bool {
        let index =
            self.entries.iter().position(|(own, own_flags)| own == name && flags.contains(*own_flags));
        index.map(|index| self.entries.swap_remove(index)).is_some()
    }
}

/// Returns the flags of `open` that a request has at this offset.
fn open_flags(body: Body, offset: usize) -> Option<OFlags> {
    Body(body.0.get(offset..)?).take().ok().map(OFlags::from_bits_retain)
}

fn is_exchange(mut body: Body) -> bool {
    body.take::<[u32; 4]>().is_ok_and(|[_, _, flags, _]| flags & RenameFlags::EXCHANGE.bits() != 0)
}
