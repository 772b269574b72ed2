//! The name under which the client last knew each node.

use std::collections::HashMap;
use std::ffi::{CStr, CString};

/// One name in a directory.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub parent: u64,
    pub name: CString,
}

impl Name {
    pub fn new(parent: u64, name: &CStr) -> Self {
        Self { parent, name: name.into() }
    }
}

/// Maps nodes to names and back. Of a file with several names, only the one that was used last is kept.
#[derive(Default)]
pub struct Names {
    nodes: HashMap<Name, u64>,
    names: HashMap<u64, Name>,
}

impl Names {
    pub fn node(&self, name: &Name) -> Option<u64> {
        self.nodes.get(name).copied()
    }

    pub fn of(&self, node: u64) -> Option<&Name> {
        self.names.get(&node)
    }

    /// Gives `node` a name, and returns the other node that had that name.
    pub fn set(&mut self, node: u64, name: Name) -> Option<u64> {
        self.remove_node(node);
        let replaced = self.remove(&name);
        self.nodes.insert(name.clone(), node);
        self.names.insert(node, name);
        replaced
    }

    /// Removes a name, and returns its node.
    pub fn remove(&mut self, name: &Name) -> Option<u64> {
        self.nodes.remove(name).inspect(|node| drop(self.names.remove(node)))
    }

    pub fn remove_node(&mut self, node: u64) {
        if let Some(name) = self.names.remove(&node) {
            self.nodes.remove(&name);
        }
    }
}
