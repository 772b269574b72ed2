//! The command server, which runs commands and serves files inside a container. `commands.proto` describes its protocol.
//!
//! The guest agent forks the server into the container, and passes it each new connection. One thread polls the
//! commands and the watchers, and never waits for a client. Each other request about files gets a thread of its own.
#![deny(missing_docs)]

mod accounts;
mod client;
mod command;
mod command_table;
mod entry;
mod failure;
mod files;
mod identity;
mod poller;
mod server;
mod spawn;
#[cfg(test)]
mod tests;
mod watcher;

pub use self::server::serve;
