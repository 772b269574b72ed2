//! Firecracker as Smolder uses it.

mod version;

pub use self::version::{Version, VersionError};
