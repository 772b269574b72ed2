//! Decides, on the host, which packets and DNS queries a guest may send.
//!
//! The work is split between the kernel and the shim. An eBPF program on the guest's tap passes each frame that it knows to be
//! allowed, and redirects every other frame to a second tap, which the shim reads. The shim gives that frame to the [`Filter`],
//! which applies the [`Policy`], and either sends the frame on or answers it with an error.
//!
//! ```text
//! guest --> NIC's tap --> eBPF program -- allowed ------------------> CNI's interface
//!   ^                          | anything else                            ^
//!   |                          v                                          |
//!   +------- an error ------ Filter ------ allowed -----------------------+
//! ```
//!
//! A sandbox without rules has a program that passes all but a few frames. With rules, the program passes only the flows in a
//! map. The filter adds a flow when it has allowed the flow's first packet, and a second program adds the flows that peers
//! open to the guest. If the shim dies, its tap disappears, and the kernel drops whatever the program does not pass.
#![deny(missing_docs)]

mod dns;
mod dns_streams;
mod filter;
mod flows;
mod frame_code;
mod log;
mod neighbour_discovery;
mod packet;
mod policy;
mod programs;
#[cfg(test)]
mod tests;
mod widening;

pub use self::filter::{Filter, Verdict};
pub use self::log::{Denial, DenialLog};
pub use self::policy::{Policy, RuleSet, Source, Surroundings};
pub use self::programs::{Nic, Programs};
