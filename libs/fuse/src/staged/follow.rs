//! Makes the kernel's cache follow the host's changes to the share.
//!
//! The guest caches the share too, so comparing it with what the kernel was told takes no round trip to the host. That
//! comparison needs no list of the changes, so it also finds those made during standby or since a checkpoint.

use std::ffi::CString;
use std::sync::{Mutex, Weak};
use std::time::{Duration, Instant};

use rustix::io::Result;

use super::layers::Stamp;
use super::tree::{Invalidation, Tree};
use crate::client::{ChangeListener, ChangeSignal};

/// The least pause after a comparison. A burst of changes then needs only a few.
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// The pause is this many times as long as the comparison took, so that a busy host leaves the guest its CPU.
const PAUSE_FACTOR: u32 = 3;

/// Compares whenever the signal is raised, until the tree is gone or the signal can no longer be relied on.
pub fn run(tree: &Weak<Mutex<Tree>>, signal: &ChangeSignal, listener: &ChangeListener) {
    while listener.wait().is_ok()
        && let Some(tree) = tree.upgrade()
    {
        let lock = || tree.lock().expect("no thread panics");
        let started = Instant::now();
        let is_followed = signal.is_reliable();
        let ids = {
            let mut tree = lock();
            tree.is_followed = is_followed;
            tree.last_read = None;
            tree.ids()
        };
        // The lock is taken for each inode, so that requests are answered meanwhile.
        for id in ids {
            let mut tree = lock();
            if compare(&mut tree, id).is_err() || !is_followed {
                expire(&mut tree, id);
            }
        }
        if !is_followed {
            return;
        }
        std::thread::sleep(MIN_PAUSE.max(started.elapsed() * PAUSE_FACTOR));
    }
}

/// Invalidates what the kernel has cached of one inode, if the share has changed there.
fn compare(tree: &mut Tree, id: u64) -> Result<()> {
    let inode = tree.get(id)?;
    let (is_dir, name) = (inode.kind().is_dir(), inode.names.first().cloned());
    if !is_dir && inode.upper.is_some() {
        return Ok(());
    }
    let lower = match &name {
        Some((parent, name)) => tree.lower_at(*parent, name)?,
        None => tree.lower_dir(id)?,
    };
    if !tree.get_mut(id)?.stamp.update(Stamp::of(lower.as_ref())) {
        return Ok(());
    }
    expire_contents(tree, id);
    // This takes the name from the inode if the share now has another file there, or none.
    if let Some((parent, name)) = name
        && let Some(current) = tree.find(parent, &name)?
    {
        tree.tidy(current);
    }
    Ok(())
}

/// Has the kernel ask again for all that it has cached of one inode.
fn expire(tree: &mut Tree, id: u64) {
    let Ok(inode) = tree.get(id) else { return };
    for (parent, name) in inode.names.clone() {
        tree.invalidate(Invalidation::Entry { parent, name, is_gone: false });
    }
    expire_contents(tree, id);
}

fn expire_contents(tree: &mut Tree, id: u64) {
    let absent: Vec<CString> =
        tree.get_mut(id).map(|inode| inode.absent.drain().collect()).unwrap_or_default();
    for name in absent {
        tree.invalidate(Invalidation::Entry { parent: id, name, is_gone: false });
    }
    tree.invalidate_contents(id);
}
