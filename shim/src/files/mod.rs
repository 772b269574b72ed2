//! Files that cross between the host and the guest while it runs, each way by FUSE over the link.

pub mod server;
mod shares;
mod view;

pub use self::shares::{Share, Shares};
pub use self::view::View;
