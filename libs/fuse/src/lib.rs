//! Serves a directory over FUSE, to a client at the other end of a byte stream.
//!
//! The shim runs this server for a guest's bind mounts, and the guest agent runs it for the host's view of
//! a container's files.
//!
//! The client is not trusted. It can name only an inode or an open file that it was given, or one entry of
//! a directory that it was given, and the server never follows a symbolic link. The client checks
//! permissions itself, as the kernel of a container would.
//!
//! The server's state outlasts any pause of the stream, and can be saved for a server in another process to
//! restore.
#![deny(missing_docs)]

pub mod control;
mod create;
mod error;
pub mod gates;
mod handles;
mod inode_numbers;
mod locks;
mod nodes;
mod server;
mod session;
mod state;
#[cfg(test)]
mod tests;
pub mod wire;
mod xattr;

pub use self::error::{ProtocolError, StateError};
pub use self::session::Session;
