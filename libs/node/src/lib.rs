//! The operations on one host's sandboxes, checkpoints, volumes and drives.
//!
//! There is no daemon to ask. Each sandbox's shim serves the control API on a socket of its own, and whatever
//! outlives a sandbox is in files. A [`Node`] finds the sandboxes, a [`Namespace`] resolves the names that
//! users give, and the modules hold the operations.
//!
//! Nothing here prints. Results and warnings are returned as values, progress goes to a callback, and every
//! [`Error`] has a gRPC [`Code`].
//!
//! Calls to shims and to containerd are asynchronous, but work on files, file locks and child processes
//! blocks the calling thread. A server must therefore give each such operation a thread of its own.

#![deny(missing_docs)]
// `json!` recurses once for each token of an object, and a test has one with every field of a sandbox.
#![cfg_attr(test, recursion_limit = "256")]

pub mod api_network;
pub mod changes;
pub mod checkpoints;
mod cni;
mod containers;
mod control;
pub mod drives;
mod error;
pub mod fork;
pub mod images;
mod key;
mod locks;
mod names;
mod namespace;
mod node;
pub mod sandbox;
mod spec;
pub mod tasks;
pub mod text;
pub mod usage;
pub mod verify;
pub mod volumes;
mod warning;

pub use tonic::Code;

pub use self::containers::tidy_converted;
pub use self::control::Connection;
pub use self::error::{Error, Result, code_name, io_code, require_root};
pub use self::key::{Component, Key};
pub use self::locks::lock_file_path;
pub use self::namespace::{DEFAULT_NAMESPACE, Namespace};
pub use self::node::{Freshness, Node};
pub use self::warning::{Listing, Warning};
