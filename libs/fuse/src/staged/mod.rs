//! A staged directory: a FUSE filesystem in the guest that shows a share beneath an upper, and writes only to the upper.
//!
//! The kernel's overlayfs would do that too, but it is undefined once its lower layer changes, and the host may change a
//! share at any time. The upper has overlayfs's layout, with a whiteout for each deleted name, so it is saved and
//! compared like the container's root. It has no opaque directories: each path either is the sandbox's own, or follows
//! the host.
//!
//! The kernel caches everything. It sends no OPEN requests, so a file is copied up at its first write.

mod changes;
mod copy_up;
mod follow;
mod layers;
mod release;
mod requests;
mod tree;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::thread::{CapabilitiesSecureBits, set_capabilities_secure_bits};

pub use self::release::release;
use self::tree::Tree;
use crate::client::{ChangeSignal, kernel};
use crate::wire::{self, Body, MAX_MESSAGE_BYTES, Request};

/// How much is written to the upper between two reports of its growth.
const GROWTH_BYTES: u64 = 16 << 20;

/// The open directories of a staged directory.
pub struct Layers {
    /// The share, which is only read.
    pub lower: OwnedFd,
    /// The directory that gets the changes.
    pub upper: OwnedFd,
    /// An empty directory on the upper's filesystem, in which files are prepared.
    pub work: OwnedFd,
}

/// Brings the upper of the staged directory on `mount_point` up to date with what has been stored to mappings.
pub fn flush(mount_point: &Path) -> io::Result<()> {
    let root = File::open(mount_point)?;
    let synced = rustix::fs::syncfs(&root);
    // `syncfs` only queues the writes. Requests are answered in order, so a later one waits for them. It takes two,
    // because the kernel queues the second write of a page only when the first has been answered.
    (0..2).try_for_each(|_| rustix::fs::fstatfs(&root).map(drop))?;
    Ok(synced?)
}

/// Serves the filesystem of `device` until it is unmounted. `signal` says when the share has changed, and
/// `report_growth` is called whenever the upper has grown by some megabytes.
///
/// The process's working directory must be its `/proc/self/fd`.
pub fn serve(
    device: File,
    layers: Layers,
    signal: Arc<ChangeSignal>,
    report_growth: impl Fn() + Send + 'static,
) -> io::Result<()> {
    // The thread keeps its capabilities while it creates a file as the caller's user.
    set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    let (sender, invalidations) = mpsc::channel();
    let tree = Arc::new(Mutex::new(Tree::new(layers, sender, Box::new(report_growth))?));
    let listener = signal.listen()?;
    let (for_invalidations, followed) = (device.try_clone()?, Arc::downgrade(&tree));
    thread::spawn(move || {
        invalidations.iter().for_each(|invalidation| invalidation.send(&for_invalidations))
    });
    thread::spawn(move || follow::run(&followed, &signal, &listener));

    let mut message = Vec::with_capacity(MAX_MESSAGE_BYTES);
    loop {
        // The bytes are overwritten, so that nothing of a deleted file stays in a baked checkpoint.
        message.fill(0);
        message.clear();
        match rustix::io::read(&device, spare_capacity(&mut message)) {
            Err(Errno::INTR | Errno::NOENT) => continue,
            Err(Errno::NODEV) => return Ok(()),
            read => read?,
        };
        let mut body = Body(&message);
        let request: Request = body.take()?;
        let answer = requests::answer(&mut tree.lock().expect("no thread panics"), &request, body);
        if let Some(result) = answer {
            let mut reply = Vec::new();
            wire::reply(&mut reply, request.unique, result.as_deref().map_err(|error| *error));
            kernel::send(&device, &reply);
        }
    }
}
