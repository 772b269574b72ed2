//! Finds the `allow` rules of a sandbox that ask for more than the operator allows.
//!
//! Such a rule would have no effect, because every set of rules applies. Refusing it tells the user so.

use ipnet::IpNet;
use smolder_config::{Destination, NetworkRule};

use crate::policy::{
    DNS_PORT, PRIVATE_RANGES, Policy, RuleSet, Source, covers_ports, is_beneath, is_every_address,
};

/// Returns whether `outer` is known to include all of `inner`.
fn covers(outer: &NetworkRule, inner: &NetworkRule) -> bool {
    use Destination::{All, Domain, Network, Private, Subdomains};
    let covers_destination = match (&outer.destination, &inner.destination) {
        (outer, inner) if outer == inner => true,
        (All, _) => true,
        (Network(outer), Network(inner)) => outer.contains(inner),
        (Private, Network(inner)) => PRIVATE_RANGES.iter().any(|range| range.contains(inner)),
        (Subdomains(parent), Domain(name) | Subdomains(name)) => is_beneath(name, parent),
        (_, other) => is_every_address(outer) && *other != All,
    };
    covers_destination && covers_ports(outer, inner)
}

fn is_widened_by(set: &RuleSet, rule: &NetworkRule) -> bool {
    // What these keywords cover is not known until the sandbox has its network.
    let may_cover = |allow: &NetworkRule| {
        matches!(allow.destination, Destination::Host | Destination::Neighbours)
            && !rule.is_domain()
            && covers_ports(allow, rule)
    };
    let is_denied =
        |allow: &NetworkRule| set.rules.deny.iter().any(|deny| covers(deny, rule) && covers(allow, deny));
    !set.allowed().iter().any(|allow| (covers(allow, rule) || may_cover(allow)) && !is_denied(allow))
}

impl Policy {
    /// Fails if one of the sandbox's own `allow` rules goes beyond another set's list `allow`, or lies within what another set
    /// denies. A wide rule that only overlaps what is denied is accepted, and the denial still holds.
    pub fn refuse_widening(&self) -> Result<(), String> {
        let (own, others): (Vec<_>, Vec<_>) = self.sets.iter().partition(|set| set.source == Source::Sandbox);
        for rule in own.iter().flat_map(|set| &*set.rules.allow) {
            let is_metadata = self
                .metadata
                .iter()
                .any(|&address| rule.destination == Destination::Network(IpNet::from(address)));
            if is_metadata && rule.ports != Some(DNS_PORT..=DNS_PORT) {
                return Err(format!("{rule} is a metadata address, which only the configuration can allow"));
            }
            // A clone's annotations may be wider than the rules that it has inherited, and it must still start.
            let mut operators = others.iter().filter(|set| set.source != Source::Checkpoint);
            if let Some(set) = operators.find(|set| is_widened_by(set, rule)) {
                return Err(format!("{rule} goes beyond what the {} allows", set.source));
            }
        }
        Ok(())
    }
}
