//! The small files of a snapshot: the state of the VM and of its file server, and the page map.

use std::io;

use super::checksum;
use super::dir::Dir;
use super::names::{PAGE_MAP, SHARES, STATE};
use crate::memory::PageMap;

/// Attaches checksums to the two states, and lets every later Firecracker read the VM's.
pub fn finalize(dir: Dir) -> io::Result<()> {
    if dir.has(SHARES) {
        checksum::attach(&dir.open(SHARES)?)?;
    }
    dir.finalize(STATE)
}

/// Fails if the page map or one of the two states is damaged.
pub fn check(dir: Dir) -> io::Result<()> {
    page_map(dir)?;
    dir.open_verified(STATE)?;
    if dir.has(SHARES) {
        dir.open_verified(SHARES)?;
    }
    Ok(())
}

pub fn page_map(dir: Dir) -> io::Result<PageMap> {
    dir.read_json(PAGE_MAP)
}
