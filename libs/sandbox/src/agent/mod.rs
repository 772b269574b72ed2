//! The host's side of the connection to the guest agent. `agent.proto` describes the protocol.
//!
//! Every snapshot cuts the vsock connection, so one *link* outlives many connections. A router task owns the
//! present connection. From a Quiesce request until the next Wake request the router sends no stream traffic, so
//! nothing is in flight in either direction once the agent has answered the Quiesce.
//!
//! Nothing that the guest sends is trusted. A message that breaks the protocol or exceeds a bound ends the
//! connection, and is reported as [`AgentEvent::Disconnected`].

mod client;
mod command;
mod connection;
mod events;
mod route;
mod router;
mod streams;
#[cfg(test)]
pub(crate) mod tests;
mod timeout;

pub(crate) use self::client::{AgentClient, BakeReport, GuestStats, Thaw, TimeoutExtension};
pub(crate) use self::command::Positions;
pub(crate) use self::connection::Connection;
pub(crate) use self::events::{AgentEvent, AgentEvents, ShareRequest};
pub(crate) use self::streams::{Sink, Streams};
pub use self::timeout::with_guest_timeout;
