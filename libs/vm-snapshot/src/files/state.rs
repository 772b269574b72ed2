//! The small files of a snapshot: the state of the VM and of its file server, and the page map.

use std::io;

use super::checksum_list::ChecksumList;
use super::dir::{Dir, make_readonly};
use super::names::{PAGE_MAP, SHARES, STATE};
use crate::memory::PageMap;

/// Lets every later Firecracker read the VM's state, and none write to it.
pub fn finalize(dir: Dir) -> io::Result<()> {
    make_readonly(&dir.open(STATE)?)
}

/// Fails if the page map or one of the two states is damaged.
pub fn check(dir: Dir) -> io::Result<()> {
    page_map(dir)?;
    let list = ChecksumList::read(dir)?;
    list.check_state(dir, STATE)?;
    list.check_state(dir, SHARES)
}

pub fn page_map(dir: Dir) -> io::Result<PageMap> {
    dir.read_json(PAGE_MAP)
}
