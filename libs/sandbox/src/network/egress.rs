//! A sandbox's egress filter, which its NICs, its relay to Docker's name server and its owner share.

use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use smolder_config::NetworkRules;
use smolder_egress::{Filter, Policy, Source, Surroundings};
use smolder_netlink::Socket;

use super::scan;

/// A handle to the filter.
#[derive(Clone)]
pub struct Egress(Arc<Mutex<Filter>>);

impl Egress {
    pub(crate) fn new(policy: Policy, resolvers: Vec<IpAddr>) -> Self {
        let near = Surroundings { addresses: Vec::new(), resolvers, is_host: Box::new(is_host) };
        Self(Arc::new(Mutex::new(Filter::new(policy, near))))
    }

    /// Locks the filter. It is only ever held briefly.
    pub fn lock(&self) -> MutexGuard<'_, Filter> {
        self.0.lock().expect("a panic aborts the process")
    }

    /// Returns the sets of rules that a clone inherits. The configuration's rules are not among them, since they belong to the host.
    pub(crate) fn heritable_rules(&self) -> Vec<NetworkRules> {
        let filter = self.lock();
        let sets = filter.policy().sets.iter().filter(|set| set.source != Source::Configuration);
        sets.map(|set| set.rules.clone()).collect()
    }
}

/// Asks the kernel each time, because the host gains addresses while a sandbox runs. An address that cannot be checked counts as
/// the host's. Frames are checked on the shim's main thread, which is in the host's network namespace.
fn is_host(address: IpAddr) -> bool {
    Socket::open().and_then(|socket| scan::is_local(&socket, address)).unwrap_or(true)
}
