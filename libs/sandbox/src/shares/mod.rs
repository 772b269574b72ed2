//! Files that cross between the host and a running guest. Both directions use FUSE over the link to the agent.
//!
//! A [`FileServer`] on the host serves the bind mounts and drives to the guest. A [`RootfsProxy`] shows the
//! container's root filesystem to programs on the host.

mod connector;
mod control;
mod dns;
mod file_server;
mod link_policy;
pub mod process;
mod rootfs_proxy;
mod table;

pub(crate) use self::file_server::{FileServer, ShareSet};
pub(crate) use self::rootfs_proxy::RootfsProxy;
