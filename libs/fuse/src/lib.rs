//! Serves a directory over FUSE, to a client at the other end of a byte stream.
//!
//! The shim runs this server for a guest's bind mounts, and the guest agent runs it for the host's view of
//! a container's files.
//!
//! The client is not trusted. It can name only an inode or an open file that it was given, or one entry of
//! a directory that it was given, and the server never follows a symbolic link. The client checks
//! permissions itself, as the kernel of a container would.
//!
//! The server lets a client cache what the host's kernel can watch, and sends it notices of other parties' changes.
//! [`client`] is the part of the client that acts on those.
//!
//! The server's state outlasts any pause of the stream, and can be saved for a server in another process to
//! restore.
#![deny(missing_docs)]

mod cache;
pub mod client;
pub mod control;
mod create;
mod error;
pub mod gates;
mod handles;
mod inode_numbers;
mod listing;
mod locks;
mod mappings;
mod nodes;
mod notice;
mod ofd;
mod page_digests;
mod server;
mod session;
pub mod sockets;
pub mod staged;
mod state;
#[cfg(test)]
mod tests;
mod transport;
mod trusted_xattr;
mod wal_index;
pub mod wire;
mod xattr;

pub use self::error::{ProtocolError, StateError};
pub use self::session::Session;
pub use self::state::{CopyDir, WhenFull};
