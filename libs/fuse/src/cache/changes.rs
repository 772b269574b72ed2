//! Pairs up what the kernel has reported, and works out what each change means for the client.

use std::collections::{HashSet, VecDeque};

use rustix::fs::inotify::ReadFlags;

use super::names::{Name, Names};
use super::own::OwnChanges;
use super::replay::Original;
use super::watcher::Change;
use crate::nodes::Nodes;
use crate::notice::{Action, Notice};
use crate::wire::ROOT;

const ENTRY_FLAGS: ReadFlags =
    ReadFlags::CREATE.union(ReadFlags::DELETE).union(ReadFlags::MOVED_FROM).union(ReadFlags::MOVED_TO);
/// How far after the first half of a rename the second half is looked for.
const RENAME_DISTANCE: usize = 16;

/// One thing that the cache has to do.
pub enum Effect {
    /// The node's attributes have changed, and perhaps its pages or its listing too.
    Changed {
        node: u64,
        has_new_contents: bool,
    },
    /// The kernel has ended the node's watch.
    Unwatched(u64),
    Send(Notice),
    Replay(Original),
}

/// Returns the effects of `changes`, and brings `names` up to date with them.
pub fn effects(changes: Vec<Change>, own: OwnChanges, nodes: &Nodes, names: &mut Names) -> Vec<Effect> {
    let mut batch =
        Batch { changes: changes.into(), own, nodes, names, replayed: HashSet::new(), effects: Vec::new() };
    while let Some(Change { node, name, flags, cookie }) = batch.changes.pop_front() {
        match name.map(|name| Name { parent: node, name }) {
            Some(name) if flags.intersects(ENTRY_FLAGS) => batch.change_entry(name, flags, cookie),
            Some(name) => batch.replay_write(name, flags),
            None => batch.change_node(node, flags),
        }
    }
    batch.effects
}

struct Batch<'a> {
    /// The changes that are still to be handled.
    changes: VecDeque<Change>,
    own: OwnChanges,
    nodes: &'a Nodes,
    names: &'a mut Names,
    /// The writes that have an event already. A file that is written in many small parts needs only one.
    replayed: HashSet<(Name, Action)>,
    effects: Vec<Effect>,
}

impl Batch<'_> {
    fn change_node(&mut self, node: u64, flags: ReadFlags) {
        let has_new_contents = flags.intersects(ReadFlags::MODIFY | ReadFlags::CLOSE_WRITE);
        self.effects.push(Effect::Changed { node, has_new_contents });
        if flags.contains(ReadFlags::IGNORED) {
            self.effects.push(Effect::Unwatched(node));
        }
        // A share that is a single file has no watched directory to report its changes.
        if let Some(name) = self.names.of(node).filter(|name| name.parent == ROOT) {
            self.replay_write(name.clone(), flags);
        }
    }

    fn replay_write(&mut self, name: Name, flags: ReadFlags) {
        let action = match flags - ReadFlags::ISDIR {
            ReadFlags::CLOSE_WRITE => Action::CloseAfterWriting,
            flags if flags.contains(ReadFlags::MODIFY) => Action::Modify,
            ReadFlags::ATTRIB => Action::ChangeAttributes,
            _ => return,
        };
        let node = self.names.node(&name);
        if node.is_some_and(|node| self.own.has_node(node)) {
            return;
        }
        if action != Action::Modify {
            self.replayed.remove(&(name.clone(), Action::Modify));
        }
        if action != Action::Modify || self.replayed.insert((name.clone(), action)) {
            let is_dir = flags.contains(ReadFlags::ISDIR);
            self.effects.push(Effect::Replay(Original { action, is_dir, name, node, target: None }));
        }
    }

    fn change_entry(&mut self, name: Name, flags: ReadFlags, cookie: u32) {
        let is_dir = flags.contains(ReadFlags::ISDIR);
        let is_own = self.invalidate_entry(&name, flags);
        let original = if flags.contains(ReadFlags::MOVED_FROM) {
            let new_name = self.take_second_half(name.parent, cookie);
            if let Some(new_name) = &new_name {
                self.invalidate_entry(new_name, (flags - ReadFlags::MOVED_FROM) | ReadFlags::MOVED_TO);
            }
            self.rename(name, new_name.unwrap_or_else(Original::elsewhere), is_dir)
        } else if flags.contains(ReadFlags::MOVED_TO) {
            self.rename(Original::elsewhere(), name, is_dir)
        } else if flags.contains(ReadFlags::DELETE) {
            let action = if is_dir { Action::DeleteDir } else { Action::Delete };
            Original { action, is_dir, node: self.names.remove(&name), name, target: None }
        } else {
            let action = if is_dir { Action::CreateDir } else { Action::Create };
            Original { action, is_dir, name, node: None, target: None }
        };
        if !is_own {
            self.effects.push(Effect::Replay(original));
        }
    }

    /// Takes a name from the client, unless the client has changed that name itself. Returns whether it has.
    fn invalidate_entry(&mut self, name: &Name, flags: ReadFlags) -> bool {
        self.replayed.remove(&(name.clone(), Action::Modify));
        if self.own.take_entry(name, flags) {
            return true;
        }
        // If the client dropped a directory outright, it would also lose its mounts there and the paths of the
        // working directories there.
        let is_gone = !flags.intersects(ReadFlags::ISDIR | ReadFlags::CREATE);
        self.effects.push(Effect::Changed { node: name.parent, has_new_contents: true });
        self.effects.push(Effect::Send(Notice::Entry {
            parent: name.parent,
            name: name.name.clone(),
            is_gone,
        }));
        false
    }

    /// Removes the change that gives the new name of a rename out of `parent`, and returns that name.
    fn take_second_half(&mut self, parent: u64, cookie: u32) -> Option<Name> {
        let mount = |id| self.nodes.get(id).map(|node| node.identity.mount);
        let index = self.changes.iter().take(RENAME_DISTANCE).position(|change| {
            change.cookie == cookie
                && change.flags.contains(ReadFlags::MOVED_TO)
                && mount(change.node) == mount(parent)
        })?;
        let change = self.changes.remove(index)?;
        Some(Name { parent: change.node, name: change.name? })
    }

    fn rename(&mut self, name: Name, new_name: Name, is_dir: bool) -> Original {
        let node = self.names.remove(&name);
        let replaced = match node.filter(|_| new_name != Original::elsewhere()) {
            Some(node) => self.names.set(node, new_name.clone()),
            None => self.names.remove(&new_name),
        };
        Original { action: Action::Rename, is_dir, name, node, target: Some((new_name, replaced)) }
    }
}
