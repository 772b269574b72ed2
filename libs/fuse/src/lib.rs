//! Serves a directory over FUSE, to a client on a byte stream.
//!
//! The shim runs this for a guest's bind mounts, and the agent for the host's view of a container.
//! The client is not trusted. It can name only an inode or a file that it was given, or one entry
//! of such a directory, and no link is ever followed. It checks permissions itself, as the kernel
//! of a container would. The state outlasts any pause of the stream, and can be saved for a server
//! in another process to take up.

mod files;
pub mod gates;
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

pub use self::session::Session;
