//! Enforces a container's path rules (its gates) on the guest's own filesystems. The host's file server
//! enforces the rules on shares.
//!
//! [`rules`] turns paths into the directory entries that the kernel knows, [`program`] has the eBPF that
//! checks each operation against those entries, and [`enforcer`] loads both and collects the denials.

mod enforcer;
mod program;
mod rules;

pub use self::enforcer::Enforcer;
pub use self::rules::RuleSet;
