//! Firecracker as Smolder uses it: its HTTP API, the jail that it runs in, its console, and the differences
//! between its releases. This crate starts no VMM process, and knows nothing of sandboxes.
#![deny(missing_docs)]

mod api;
mod clock;
mod console;
mod jail;
pub mod models;
mod uffd;
mod version;

pub use self::api::{Api, ApiError};
pub use self::clock::{ClockLimitation, check_clock_advances};
pub use self::console::Console;
pub use self::jail::Jail;
pub use self::uffd::GuestMemory;
pub use self::version::{Version, VersionError};
