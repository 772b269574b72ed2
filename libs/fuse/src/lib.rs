//! Serves a directory over FUSE, to a client on a byte stream.
//!
//! The shim runs this for a guest's bind mounts, and the agent for the host's view of a container.
//! The client is not trusted. It can name only an inode or a file that it was given, or one entry
//! of such a directory, and no link is ever followed. It checks permissions itself, as the kernel
//! of a container would. The state outlasts any pause of the stream.

mod files;
mod locks;
mod nodes;
mod server;
#[cfg(test)]
mod tests;
pub mod wire;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

/// No event tells that another process has given up a lock.
const LOCK_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// Serves `root` until `requests` ends. The thread's working directory must be its `/proc/self/fd`,
/// through which inodes are opened. Its effective IDs and its umask follow the requests.
pub fn serve(root: OwnedFd, requests: &File, mut replies: &File) -> io::Result<()> {
    let (mut server, mut messages) = (server::Server::new(root)?, wire::Messages::default());
    let mut output = Vec::new();
    loop {
        let patience = server.locks.has_waiters().then_some(&LOCK_RETRY);
        if retry_on_intr(|| poll(&mut [PollFd::new(requests, PollFlags::IN)], patience))? > 0
            && rustix::io::read(requests, spare_capacity(messages.space()))? == 0
        {
            return Ok(());
        }
        while let Some(message) = messages.take()? {
            server.handle(message, &mut output)?;
            replies.write_all(&output)?;
            output.clear();
        }
        server.retry_locks(&mut output);
        replies.write_all(&output)?;
        output.clear();
    }
}
