//! Decides whether a restored client may go on with the SQLite databases that it had open in WAL mode.
//!
//! The client's memory holds each wal-index as it was at the save, but the database is on the host. The client
//! may go on only if it gets its locks back, and if nobody has written to the database since. A clone fails the
//! first test while its source has the database open, and a rollback to before a commit fails the second.
//!
//! The client then loses its handles of all three files. With only the wal-index lost, SQLite would still
//! finish a transaction that it had begun, and its last connection would still remove the WAL as it closed.

use std::collections::{HashMap, HashSet};

use rustix::fs::{OFlags, fsync};
use rustix::io::Result;

use super::format::{FileVersion, SavedDatabase};
use crate::nodes::{Identity, Node, Nodes, unless_shortage};
use crate::wal_index::Database;

/// Describes the database of a wal-index for a save.
pub fn describe(nodes: &Nodes, wal_index: u64) -> Option<SavedDatabase> {
    let database = Database::of_node(nodes, wal_index)?;
    let durable_version = |path| {
        let (node, version) = find(nodes, path)?;
        // The files must outlast a power cut as the snapshot does. If they do not, the restore notices that.
        let _ = node.open(OFlags::RDONLY).and_then(fsync);
        Result::Ok(version)
    };
    let [main, wal] = [&database.main, &database.wal].map(|path| durable_version(path).unwrap_or_default());
    Some(SavedDatabase { wal_index, main, wal })
}

/// Returns the file that is at `path` now, with its version.
fn find(nodes: &Nodes, path: &[u8]) -> Result<(Node, FileVersion)> {
    let (node, metadata) = Node::new(nodes.open_path(path, OFlags::PATH)?)?;
    let modified = metadata.stx_mtime;
    Ok((
        node,
        FileVersion { size: metadata.stx_size, seconds: modified.tv_sec, nanos: modified.tv_nsec.into() },
    ))
}

/// What a restore has learned so far about the databases. Each is known by the saved ID of its wal-index.
#[derive(Default)]
pub struct Databases {
    by_wal_index: HashMap<u64, Database>,
    lost: HashSet<u64>,
}

impl Databases {
    /// Notes the saved path of a node, whether or not there is still a file there.
    pub fn note_path(&mut self, node: u64, path: &[u8]) {
        self.by_wal_index.extend(Database::of_wal_index(path).map(|database| (node, database)));
    }

    /// Returns whether a node was named like a wal-index.
    pub fn is_wal_index(&self, node: u64) -> bool {
        self.by_wal_index.contains_key(&node)
    }

    /// Gives a database up if its files are not as they were at the save.
    pub fn check_unchanged(&mut self, nodes: &Nodes, saved: SavedDatabase) -> Result<()> {
        let Some(database) = self.by_wal_index.get(&saved.wal_index) else { return Ok(()) };
        for (path, saved_version) in [(&database.main, saved.main), (&database.wal, saved.wal)] {
            let version = unless_shortage(find(nodes, path))?.map(|(_, version)| version);
            if version.unwrap_or_default() != saved_version {
                self.lost.insert(saved.wal_index);
            }
        }
        Ok(())
    }

    /// Gives a database up, because a lock on its wal-index could not be taken again.
    pub fn give_up(&mut self, wal_index: u64) {
        self.lost.insert(wal_index);
    }

    /// Returns the nodes of all files of the databases that have been given up.
    pub fn lost_nodes(self, nodes: &Nodes) -> Result<HashSet<u64>> {
        let mut files = HashSet::<Identity>::new();
        for database in self.lost.iter().filter_map(|wal_index| self.by_wal_index.get(wal_index)) {
            for path in [&database.main, &database.wal] {
                files.extend(unless_shortage(find(nodes, path))?.map(|(node, _)| node.identity));
            }
        }
        let mut lost = self.lost;
        lost.extend(nodes.iter().filter(|(_, node)| files.contains(&node.identity)).map(|(id, _)| id));
        Ok(lost)
    }
}
