//! Tells the client's kernel to drop what it has cached. Each notification fails with `ENOENT` if there is nothing to
//! drop.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;

use rustix::io::Result;
use zerocopy::IntoBytes;

use crate::wire::append_message;

const NOTIFY_INVAL_INODE: i32 = 2;
const NOTIFY_INVAL_ENTRY: i32 = 3;
const EXPIRE_ONLY: u32 = 1;

/// Passes a reply to the kernel.
pub fn send(device: &File, reply: &[u8]) {
    // The write fails if no process waits for the reply any more.
    let _ = rustix::io::write(device, reply);
}

/// Drops a node's attributes. This never waits for the server.
pub fn invalidate_attributes(device: &File, node: u64) -> Result<()> {
    notify(device, NOTIFY_INVAL_INODE, &[node.as_bytes(), [-1_i64, 0].as_bytes()])
}

/// Drops a node's attributes, and its pages or its listing. This may wait for the server.
pub fn invalidate_contents(device: &File, node: u64) -> Result<()> {
    notify(device, NOTIFY_INVAL_INODE, &[node.as_bytes(), [0_i64, 0].as_bytes()])
}

/// Drops a name if `is_gone`, and otherwise has the kernel ask for the name again. This waits until all lookups in the
/// directory `parent` have ended, and so may wait for the server.
pub fn invalidate_entry(device: &File, parent: u64, name: &CStr, is_gone: bool) -> Result<()> {
    let length = u32::try_from(name.count_bytes()).unwrap_or(u32::MAX);
    let flags = if is_gone { 0 } else { EXPIRE_ONLY };
    notify(
        device,
        NOTIFY_INVAL_ENTRY,
        &[parent.as_bytes(), [length, flags].as_bytes(), name.to_bytes_with_nul()],
    )
}

/// Waits until the lookups in the directory `parent` have ended, any of which may be adding a node to the kernel.
pub fn wait_for_lookups(device: &File, parent: u64) {
    // No file has this name.
    let _ = invalidate_entry(device, parent, c"/", false);
}

/// Drops the unused names and inodes of all filesystems, since FUSE has no way to drop all of its own.
pub fn drop_unused_names() -> io::Result<()> {
    // The first round may only take the mark off a name that was used recently.
    (0..2).try_for_each(|_| fs::write("/proc/sys/vm/drop_caches", "2"))
}

fn notify(device: &File, kind: i32, parts: &[&[u8]]) -> Result<()> {
    let mut message = Vec::new();
    append_message(&mut message, 0, kind, parts);
    rustix::io::write(device, &message).map(drop)
}
