//! The HTTP API: E2B's protocol, a proxy to sandboxes' ports, and routes for Smolder's own verbs.
//!
//! The server stores nothing of its own. A sandbox is a container whose `record` is one of its extensions in containerd,
//! and its commands belong to the command server in its guest. The server can therefore be killed at any moment.
//!
//! | Module | Job |
//! |---|---|
//! | `listener`, `router` | Connections and TLS; choosing among the three kinds of request below |
//! | `rest` | The routes that take a key: E2B's lifecycle, and Smolder's verbs |
//! | `envd` | The routes for one sandbox's commands and files. envd is E2B's name for this service |
//! | `proxy` | Requests for a sandbox's ports |
//! | `keys`, `tokens`, `tenant` | Who is asking, and what they may do |
//! | `create`, `sandboxes`, `expiry` | The lifecycle of sandboxes |
//! | `record`, `spec`, `network` | What is stored for a sandbox |
#![deny(missing_docs)]

mod body;
mod create;
mod envd;
mod error;
mod expiry;
mod index;
pub mod keys;
mod listener;
mod network;
mod proxy;
mod query;
mod record;
mod rest;
mod router;
mod sandboxes;
mod server;
mod spec;
mod tenant;
mod time;
mod tokens;

pub use self::error::Error;
pub use self::listener::serve;
