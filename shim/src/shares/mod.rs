//! Files that cross between the host and the guest while it runs, each way by FUSE over the link.

mod file_server;
pub mod process;
mod rootfs_proxy;
mod table;

pub use self::file_server::FileServer;
pub use self::rootfs_proxy::RootfsProxy;
pub use self::table::ShareTable;
pub use crate::spec::Share;
