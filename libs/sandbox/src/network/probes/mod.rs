//! Kubelet's HTTP and TCP probes, which must neither keep a pod awake nor wake it.
//!
//! Probes come from the node's address, but so may real traffic. While the guest is awake, a task reads copies of
//! the node's TCP segments, and the [`tracker`] tells probes from traffic and learns which probes succeed. While
//! the guest is suspended, the task is the *probe responder*: it answers those probes itself, and queues everything
//! else for the guest.

mod kubelet;
mod monitor;
mod segment;
#[cfg(test)]
mod tests;
mod tracker;

pub(super) use self::monitor::ProbeMonitor;
