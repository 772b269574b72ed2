//! Serves a directory over FUSE, to a client on a byte stream.
//!
//! The shim runs this for a guest's bind mounts, and the agent for the host's view of a container.
//! The client is not trusted. It can name only an inode or a file that it was given, or one entry
//! of such a directory, and no link is ever followed. It checks permissions itself, as the kernel
//! of a container would. The state outlasts any pause of the stream, and can be saved for a server
//! in another process to take up.

mod files;
mod locks;
mod nodes;
mod numbers;
pub mod orders;
mod server;
mod session;
mod state;
#[cfg(test)]
mod tests;
pub mod wire;

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;

pub use self::session::Session;

/// Serves `root` until `requests` ends. The thread's working directory must be its `/proc/self/fd`,
/// through which inodes are opened. Its effective IDs and its umask follow the requests.
pub fn serve(root: OwnedFd, requests: &File, replies: &File) -> io::Result<()> {
    Session::new(root, String::new())?.serve(requests, replies, None)
}
