//! The interface through which [`Pieces`](crate::Pieces) reads one upper, however that upper is stored.

use std::io;

use smolder_proto::{DiskRun, Entry, Extent};

/// A cursor in one upper. It has a current directory, and the node that was found last.
pub trait Source: Send {
    /// Finds the upper's root. This is the first call.
    fn find_root(&mut self) -> io::Result<Found>;

    /// Finds the entry `name` of the current directory, or returns `None` if there is none.
    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>>;

    /// Adds the found node's extended attributes, its link target and what overlayfs has noted on it to its `entry`.
    /// This is called before the node is entered or read.
    fn describe(&mut self, entry: &mut Entry) -> io::Result<()>;

    /// Returns the next extent of the found regular file, or `None` after the last. Extents begin at
    /// multiples of 4 KiB.
    fn next_extent(&mut self) -> io::Result<Option<Extent>>;

    /// Does what [`Self::next_extent`] does, but returns only the place of the data on the upper's disk.
    fn next_disk_run(&mut self) -> io::Result<Option<DiskRun>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Returns a number that changes whenever the found node does, if the source has such a number.
    fn version(&self) -> Option<u128> {
        None
    }

    /// Makes the found directory, which has this name, the current directory.
    fn enter(&mut self, name: &[u8]);

    /// Lists the current directory, in any order. A name may come more than once.
    fn names(&mut self) -> io::Result<Vec<Vec<u8>>>;

    /// Makes the parent of the current directory the current directory.
    fn leave(&mut self) -> io::Result<()>;
}

/// A node that a [`Source`] has found.
pub struct Found {
    /// The node's mode, owner, modification time, size and device number.
    pub entry: Entry,
    /// For a node with several names, a number that no other node of the source has.
    pub link_id: Option<u128>,
}
