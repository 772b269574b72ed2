//! A client of containerd for one namespace, with the calls that checkpoints, forks and the HTTP API need.

#![deny(missing_docs)]

mod client;
mod error;
mod images;

pub use containerd_client::services::v1::Container;
pub use containerd_client::services::v1::container::Runtime;
pub use containerd_client::types::Mount;
pub use containerd_client::types::v1::Status as TaskStatus;
pub use prost_types::Any;

pub use self::client::Client;
pub use self::error::{Error, Result};
pub use self::images::Images;
