//! Joins the guest to whatever CNI has put in the sandbox's network namespace.
//!
//! Each of the guest's NICs is a tap in that namespace. Traffic-control filters redirect all frames between the
//! tap and one of CNI's interfaces, whose addresses the guest takes over. Taps and filters belong to the
//! namespace, so they outlast each VMM and need no cleaning up.
//!
//! ```text
//! awake:      CNI's interface <--> NIC's tap <--> guest
//! suspended:  CNI's interface ---> standby tap (queues frames, and passes them to the NIC's tap at the wake)
//! ```
//!
//! The [egress filter](smolder_egress) sees each frame before those filters do.

mod egress;
mod filtered_nic;
mod firewall;
mod manager;
mod netlink;
mod probes;
mod redirect;
pub mod resolvers;
mod scan;
mod standby_tap;
mod tc;
#[cfg(test)]
mod tests;

pub use self::egress::Egress;
pub use self::firewall::FirewallWatch;
pub use self::manager::{Network, Traffic, tap_name};
