//! A client of containerd for one namespace, with the calls that checkpoints and forks need.

#![deny(missing_docs)]

mod client;
mod error;

pub use containerd_client::services::v1::Container;
pub use containerd_client::types::Mount;

pub use self::client::Client;
pub use self::error::{Error, Result};
