//! The protocol between the shim and the guest agent, which `agent.proto` describes, the command server's
//! protocol, and the control API.
#![deny(missing_docs)]

mod decode_limits;
mod flow_control;
mod frame;

#[allow(missing_docs, reason = "generated")]
mod agent {
    include!(concat!(env!("OUT_DIR"), "/smolder.agent.v1.rs"));
}

/// The command server's protocol, which `commands.proto` describes.
#[allow(missing_docs, reason = "generated")]
pub mod commands {
    include!(concat!(env!("OUT_DIR"), "/smolder.commands.v1.rs"));
}

/// The control API, which `control.proto` describes.
#[cfg(feature = "control")]
#[allow(clippy::all, missing_docs, reason = "generated")]
pub mod control {
    include!(concat!(env!("OUT_DIR"), "/smolder.control.v1.rs"));
}

pub use self::agent::*;
pub use self::flow_control::{EXIT_RESERVE, FlowControl, MAX_DATA_BYTES, QUIESCE_RESERVE, WINDOW, allowance};
pub use self::frame::{FrameError, Frames, MAX_EVENT_BYTES, encode};

/// The version of the agent protocol, which the guest agent states in [`Hello`].
pub const VERSION: u32 = 6;
/// The host's vsock port to which the guest agent connects.
pub const PORT: u32 = 1024;

/// The process ID whose streams carry the FUSE messages of the shares.
pub const SHARES: u32 = u32::MAX;
/// The directory on which the guest mounts the shares.
pub const SHARES_DIR: &str = "/shares";
/// The process ID whose streams carry the FUSE messages with which the host reads the container's root.
pub const ROOTFS_PROXY: u32 = u32::MAX - 1;
/// The process IDs that the guest agent gives to the connections of [`SocketConnection`]. The shim's IDs are lower.
pub const SOCKET_CONNECTIONS: std::ops::Range<u32> = 0x8000_0000..0xc000_0000;
/// The most such connections that a guest has open at once.
pub const MAX_SOCKET_CONNECTIONS: usize = 256;
/// The program name for which the guest agent runs its own init in the container, so that the image needs no program
/// that keeps the container alive. The arguments are the addresses of the container's name servers.
pub const BUILT_IN_INIT: &str = "/dev/smolder-init";
/// The environment variable of a container that names the command server's default user.
pub const DEFAULT_USER_VARIABLE: &str = "SMOLDER_USER";
/// The directory in the guest that has its kernel's modules, as `/lib/modules` has on a host.
pub const MODULES_DIR: &str = "/modules";

/// The address of the name server that Docker runs in a container's network namespace.
pub const DOCKER_DNS: std::net::SocketAddrV4 =
    std::net::SocketAddrV4::new(std::net::Ipv4Addr::new(127, 0, 0, 11), 53);
