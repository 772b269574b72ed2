//! Applies network rules to an address or to a name.

use std::fmt;
use std::net::IpAddr;
use std::sync::LazyLock;

use ipnet::IpNet;
use smolder_config::{Destination, NetworkRule, NetworkRules};

pub(crate) const DNS_PORT: u16 = 53;

/// The ranges of the keyword `private`: those of RFC 1918, and all others that reach no host on the internet.
pub(crate) static PRIVATE_RANGES: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24 192.168.0.0/16 198.18.0.0/15 \
     224.0.0.0/3 ::/127 64:ff9b:1::/48 fc00::/7 fe80::/9 ff00::/8"
        .split_whitespace()
        .map(|range| range.parse().expect("each range is valid"))
        .collect()
});

/// The rule that a set has in place of an empty list `allow`.
pub(crate) const EVERYTHING: &[NetworkRule] = &[NetworkRule { destination: Destination::All, ports: None }];

/// All rules of one sandbox.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// The addresses that can be reached only for DNS.
    pub metadata: Vec<IpAddr>,
    /// Whether the guest may send from addresses that are not its own.
    pub allows_spoofing: bool,
    /// The sets of rules, each of which must allow a destination.
    pub sets: Vec<RuleSet>,
}

/// The rules from one source.
#[derive(Clone, Debug)]
pub struct RuleSet {
    /// Where the rules come from.
    pub source: Source,
    /// The rules.
    pub rules: NetworkRules,
}

/// Where a [`RuleSet`] comes from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The section `[network]` of the configuration file.
    Configuration,
    /// The sandbox's profile.
    Profile,
    /// The checkpoint that the sandbox was cloned from.
    Checkpoint,
    /// The sandbox's annotations, or `smolder network`.
    Sandbox,
}

impl fmt::Display for Source {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Configuration => "configuration",
            Self::Profile => "profile",
            Self::Checkpoint => "checkpoint",
            Self::Sandbox => "sandbox",
        })
    }
}

/// The facts about a sandbox's network that rules depend on.
pub struct Surroundings {
    /// The guest's addresses, each with the length of its subnet's prefix.
    pub addresses: Vec<IpNet>,
    /// The name servers whose answers are trusted.
    pub resolvers: Vec<IpAddr>,
    /// Returns whether an address is one of the host's own.
    pub is_host: Box<dyn Fn(IpAddr) -> bool + Send>,
}

impl Surroundings {
    /// Returns the length of the longest prefix by which `destination` covers `address`, if it covers the address.
    fn prefix_length(&self, destination: &Destination, address: IpAddr) -> Option<u8> {
        let longest = |ranges: &[IpNet]| {
            ranges.iter().filter(|range| range.contains(&address)).map(IpNet::prefix_len).max()
        };
        match destination {
            Destination::All => Some(0),
            Destination::Host => (self.is_host)(address).then(|| IpNet::from(address).prefix_len()),
            Destination::Neighbours => longest(&self.addresses),
            Destination::Private => longest(&PRIVATE_RANGES),
            Destination::Network(network) => longest(&[*network]),
            Destination::Domain(_) | Destination::Subdomains(_) => None,
        }
    }
}

/// How narrowly a rule describes a destination. A later variant is narrower, and so is a greater number.
///
/// A domain ranks below every range of addresses, because whoever owns the domain can point it at any address.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Narrowness {
    Everything,
    Subdomains { parent_bytes: usize },
    Domain,
    Addresses { prefix_length: u8, is_written_out: bool },
}

fn match_name(destination: &Destination, name: &str) -> Option<Narrowness> {
    match destination {
        Destination::Domain(domain) => (domain == name).then_some(Narrowness::Domain),
        Destination::Subdomains(parent) => {
            is_beneath(name, parent).then_some(Narrowness::Subdomains { parent_bytes: parent.len() })
        }
        _ => None,
    }
}

pub(crate) fn is_beneath(name: &str, parent: &str) -> bool {
    name.strip_suffix(parent).is_some_and(|labels| labels.ends_with('.'))
}

/// Returns whether the rule covers every name too. `::/0` does not, since it is written to turn off only IPv6.
pub(crate) fn is_every_address(rule: &NetworkRule) -> bool {
    match rule.destination {
        Destination::Network(IpNet::V4(network)) => network.prefix_len() == 0,
        ref other => *other == Destination::All,
    }
}

fn is_keyword(rule: &NetworkRule) -> bool {
    matches!(rule.destination, Destination::Host | Destination::Neighbours | Destination::Private)
}

fn has_port(rule: &NetworkRule, port: Option<u16>) -> bool {
    rule.ports.as_ref().is_none_or(|ports| port.is_some_and(|port| ports.contains(&port)))
}

/// Returns whether `outer` has every port of `inner`.
pub(crate) fn covers_ports(outer: &NetworkRule, inner: &NetworkRule) -> bool {
    has_port(outer, inner.ports.as_ref().map(|ports| *ports.start()))
        && has_port(outer, inner.ports.as_ref().map(|ports| *ports.end()))
}

/// A rule that covers the destination in question.
type Match<'a> = (Narrowness, &'a NetworkRule);

fn is_exception((narrowness, allow): Match<'_>, (deny_narrowness, deny): Match<'_>) -> bool {
    covers_ports(deny, allow)
        && (narrowness > deny_narrowness || (narrowness == deny_narrowness && allow.ports != deny.ports))
}

impl RuleSet {
    pub(crate) fn allowed(&self) -> &[NetworkRule] {
        if self.rules.allow.is_empty() { EVERYTHING } else { &self.rules.allow }
    }

    /// Succeeds if a matching `allow` rule overrides every matching `deny` rule. The error is the reason.
    fn decide(
        &self,
        match_allow: impl Fn(&NetworkRule) -> Option<Narrowness>,
        match_deny: impl Fn(&NetworkRule) -> Option<Narrowness>,
    ) -> Result<(), String> {
        let denies: Vec<_> =
            self.rules.deny.iter().filter_map(|rule| Some((match_deny(rule)?, rule))).collect();
        let mut blocker = denies.first();
        for allow in self.allowed().iter().filter_map(|rule| Some((match_allow(rule)?, rule))) {
            blocker = denies.iter().find(|&&deny| !is_exception(allow, deny));
            if blocker.is_none() {
                return Ok(());
            }
        }
        Err(match blocker {
            Some((_, rule)) => format!("the {} denies {rule}", self.source),
            None => format!("the {} does not allow it", self.source),
        })
    }

    /// Checks an address, which the guest may have resolved from `name`.
    fn check_address(
        &self,
        near: &Surroundings,
        address: IpAddr,
        port: Option<u16>,
        name: Option<&str>,
    ) -> Result<(), String> {
        let matches = |rule: &NetworkRule| {
            if !has_port(rule, port) {
                return None;
            }
            match near.prefix_length(&rule.destination, address) {
                Some(0) => Some(Narrowness::Everything),
                Some(prefix_length) => {
                    Some(Narrowness::Addresses { prefix_length, is_written_out: !is_keyword(rule) })
                }
                None => match_name(&rule.destination, name?),
            }
        };
        // A name server is nearly always on the host or in a private range, and denying those is not meant to end DNS.
        let is_dns = port == Some(DNS_PORT) && near.resolvers.contains(&address);
        self.decide(matches, |rule| matches(rule).filter(|_| !(is_dns && is_keyword(rule))))
    }

    /// Checks a query. `resolver` is `None` for the name server that Docker runs for the container.
    fn check_query(&self, near: &Surroundings, resolver: Option<IpAddr>, name: &str) -> Result<(), String> {
        let matches = |rule: &NetworkRule| {
            match_name(&rule.destination, name).or(is_every_address(rule).then_some(Narrowness::Everything))
        };
        // A rule that denies only some ports of a name does not keep the name from resolving.
        let match_deny = |rule: &NetworkRule| matches(rule).filter(|_| rule.ports.is_none());
        let lists_domains = self.rules.allow.iter().any(NetworkRule::is_domain);
        if lists_domains || resolver.is_none() {
            self.decide(matches, match_deny)?;
        } else {
            self.decide_denied_domains(name)?;
        }
        let is_listed = self.rules.allow.iter().any(|rule| match_name(&rule.destination, name).is_some());
        match resolver {
            Some(resolver) if !(is_listed && near.resolvers.contains(&resolver)) => {
                self.check_address(near, resolver, Some(DNS_PORT), None)
            }
            _ => Ok(()),
        }
    }

    /// Fails if the set denies `name` on every port. The set must have no domain in its list `allow`.
    fn decide_denied_domains(&self, name: &str) -> Result<(), String> {
        let denies =
            |rule: &&NetworkRule| rule.ports.is_none() && match_name(&rule.destination, name).is_some();
        self.rules
            .deny
            .iter()
            .find(denies)
            .map_or(Ok(()), |rule| Err(format!("the {} denies {rule}", self.source)))
    }
}

impl Policy {
    /// Returns whether any set has a rule.
    pub fn has_rules(&self) -> bool {
        self.sets.iter().any(|set| !set.rules.is_empty())
    }

    /// Returns whether any rule names a domain, so that queries must be checked and answers read.
    pub fn has_domains(&self) -> bool {
        self.sets.iter().any(|set| set.rules.allow.iter().chain(&*set.rules.deny).any(NetworkRule::is_domain))
    }

    /// Returns whether the policy restricts nothing, so that frames need no filter at all.
    pub fn is_off(&self) -> bool {
        self.allows_spoofing && self.metadata.is_empty() && !self.has_rules()
    }

    /// Checks a destination. `names` are those that the guest has resolved to `address`. The error is the reason.
    pub(crate) fn check_address(
        &self,
        near: &Surroundings,
        address: IpAddr,
        port: Option<u16>,
        names: &[&str],
    ) -> Result<(), String> {
        if self.metadata.contains(&address) && port != Some(DNS_PORT) {
            return Err("it is a metadata address".into());
        }
        self.sets.iter().try_for_each(|set| {
            let outcomes = names.iter().map(|name| set.check_address(near, address, port, Some(name)));
            outcomes.reduce(Result::or).unwrap_or_else(|| set.check_address(near, address, port, None))
        })
    }

    /// Checks a query for `name`. `resolver` is `None` for the name server that Docker runs for the container.
    pub(crate) fn check_query(
        &self,
        near: &Surroundings,
        resolver: Option<IpAddr>,
        name: &str,
    ) -> Result<(), String> {
        self.sets.iter().try_for_each(|set| set.check_query(near, resolver, name))
    }
}
