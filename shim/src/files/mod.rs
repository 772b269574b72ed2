//! Files that cross between the host and the guest while it runs, each way by FUSE over the link.

mod roster;
pub mod server;
mod shares;
mod view;

pub use self::roster::Roster;
pub use self::shares::{Share, Shares};
pub use self::view::View;
