//! The saved records of the shares that a restored server does not have yet.
//!
//! A pod's shares arrive one container at a time. A container stays frozen until its shares are there, so its records can wait.

use std::collections::{BTreeMap, HashMap};
use std::io;

use super::format::{NodeRecord, Writer};

/// The records that wait, by the names of their shares in the served directory.
#[derive(Default)]
pub struct Postponed {
    shares: BTreeMap<Vec<u8>, Records>,
    /// The share of each node that waits.
    share_of: HashMap<u64, Vec<u8>>,
}

/// The records of one share.
#[derive(Default)]
pub struct Records {
    /// The nodes by their IDs.
    pub nodes: HashMap<u64, NodeRecord>,
    /// The handles, locks and databases, as the state had them.
    pub others: Vec<u8>,
}

impl Postponed {
    pub fn new(shares: impl IntoIterator<Item = Vec<u8>>) -> Self {
        Self {
            shares: shares.into_iter().map(|name| (name, Records::default())).collect(),
            share_of: HashMap::new(),
        }
    }

    /// Keeps a node if its share is to come later, and gives it back otherwise.
    pub fn keep_node(&mut self, record: NodeRecord) -> Option<NodeRecord> {
        let share = record.path.split(|&byte| byte == b'/').next().unwrap_or_default();
        let Some(records) = self.shares.get_mut(share) else { return Some(record) };
        self.share_of.insert(record.node.id, share.into());
        records.nodes.insert(record.node.id, record);
        None
    }

    /// Keeps another record if it is about a node that waits, and returns whether it has.
    pub fn keep_other(&mut self, node: u64, record: &[u8]) -> bool {
        self.records_of(node).map(|records| records.others.extend(record)).is_some()
    }

    /// Takes lookups off a node that waits, because the client has forgotten those.
    pub fn forget(&mut self, node: u64, lookups: u64) {
        let Some(records) = self.records_of(node) else { return };
        let Some(NodeRecord { node: saved, .. }) = records.nodes.get_mut(&node) else { return };
        saved.lookups = saved.lookups.saturating_sub(lookups);
        if saved.lookups == 0 {
            records.nodes.remove(&node);
        }
    }

    /// Returns the nodes that wait for a share.
    pub fn nodes_of(&self, share: &[u8]) -> impl Iterator<Item = &NodeRecord> {
        self.shares.get(share).into_iter().flat_map(|records| records.nodes.values())
    }

    /// Removes and returns the records of a share.
    pub fn take(&mut self, share: &[u8]) -> Records {
        self.share_of.retain(|_, name| name != share);
        self.shares.remove(share).unwrap_or_default()
    }

    /// Adds all records to a new state, so that they outlast this server too.
    pub fn save(&self, writer: &mut Writer) -> io::Result<()> {
        for records in self.shares.values() {
            records.nodes.values().try_for_each(|node| node.write(writer))?;
            writer.write(&records.others[..])?;
        }
        Ok(())
    }

    fn records_of(&mut self, node: u64) -> Option<&mut Records> {
        self.shares.get_mut(self.share_of.get(&node)?)
    }
}
