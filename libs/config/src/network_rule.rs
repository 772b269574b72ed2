//! One network rule, such as `10.0.0.0/8`, `[2001:db8::1]:443` or `*.example.org:8000-8999`.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

const MAX_DOMAIN_BYTES: usize = 253;
const MAX_LABEL_BYTES: usize = 63;

/// Destinations that a sandbox may or may not reach.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct NetworkRule {
    /// The addresses or the names.
    pub destination: Destination,
    /// The TCP and UDP ports. A rule without ports covers every port and every protocol.
    pub ports: Option<RangeInclusive<u16>>,
}

/// The addresses or the names that a [`NetworkRule`] is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    /// Every address.
    All,
    /// The host's own addresses.
    Host,
    /// The subnets of the sandbox's own interfaces.
    Neighbours,
    /// The address ranges that are not routed on the internet.
    Private,
    /// One address, or a range in CIDR notation.
    Network(IpNet),
    /// One name, in lower case and without a final dot.
    Domain(String),
    /// Every name beneath this one, at any depth.
    Subdomains(String),
}

impl NetworkRule {
    /// Returns whether the rule is about names.
    pub fn is_domain(&self) -> bool {
        matches!(self.destination, Destination::Domain(_) | Destination::Subdomains(_))
    }
}

impl FromStr for NetworkRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |rule: &str| -> Result<Self, &'static str> {
            if rule.contains("://") {
                return Err("it is a URL; give only the domain");
            }
            let (destination, ports) = split_ports(rule)?;
            Ok(Self {
                destination: parse_destination(destination)?,
                ports: ports.map(parse_ports).transpose()?,
            })
        };
        parse(&text.trim().to_ascii_lowercase())
            .map_err(|cause| format!("{text:?} is not a network rule: {cause}"))
    }
}

/// An IPv6 address has colons of its own, so it has ports only if it is in brackets.
fn split_ports(rule: &str) -> Result<(&str, Option<&str>), &'static str> {
    if let Some(rest) = rule.strip_prefix('[') {
        return match rest.split_once(']') {
            Some((address, "")) => Ok((address, None)),
            Some((address, ports)) if ports.starts_with(':') => Ok((address, Some(&ports[1..]))),
            _ => Err("an IPv6 address with a port has the form [ADDRESS]:PORT"),
        };
    }
    Ok(match rule.split_once(':') {
        Some((destination, ports)) if !ports.contains(':') => (destination, Some(ports)),
        _ => (rule, None),
    })
}

fn parse_ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first @ 1..), Ok(last)) if first <= last => Ok(first..=last),
        _ => Err("a port is from 1 to 65535, and a range of ports has the form LOW-HIGH"),
    }
}

fn parse_destination(text: &str) -> Result<Destination, &'static str> {
    if let Ok(network) = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
        if network != network.trunc() {
            return Err("the address has bits set beyond the length of its prefix");
        }
        if network.addr() != network.addr().to_canonical() {
            return Err("write an IPv4 address in its own notation");
        }
        return Ok(Destination::Network(network));
    }
    Ok(match text {
        "all" | "*" => Destination::All,
        "host" => Destination::Host,
        "neighbours" | "neighbors" => Destination::Neighbours,
        "private" => Destination::Private,
        _ => match text.strip_prefix("*.") {
            Some(parent) => Destination::Subdomains(parse_domain(parent)?),
            None => Destination::Domain(parse_domain(text)?),
        },
    })
}

fn parse_domain(text: &str) -> Result<String, &'static str> {
    let name = text.strip_suffix('.').unwrap_or(text);
    let is_label = |label: &str| {
        (1..=MAX_LABEL_BYTES).contains(&label.len())
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    // No top-level domain is a number, so such a name is a mistyped address.
    let ends_in_number =
        name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    if !name.is_ascii() {
        Err("write an international domain in its xn-- form")
    } else if name.len() > MAX_DOMAIN_BYTES || ends_in_number || !name.split('.').all(is_label) {
        Err("it is no address, CIDR, domain or *.DOMAIN, and none of all, host, neighbours and private")
    } else {
        Ok(name.into())
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All => formatter.write_str("all"),
            Self::Host => formatter.write_str("host"),
            Self::Neighbours => formatter.write_str("neighbours"),
            Self::Private => formatter.write_str("private"),
            Self::Network(network) if network.prefix_len() == network.max_prefix_len() => {
                network.addr().fmt(formatter)
            }
            Self::Network(network) => network.fmt(formatter),
            // The final dot tells a name such as `host.` from the keyword.
            Self::Domain(name) if parse_destination(name).as_ref() != Ok(self) => {
                write!(formatter, "{name}.")
            }
            Self::Domain(name) => formatter.write_str(name),
            Self::Subdomains(parent) => write!(formatter, "*.{parent}"),
        }
    }
}

impl fmt::Display for NetworkRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(ports) = &self.ports else { return self.destination.fmt(formatter) };
        match &self.destination {
            Destination::Network(IpNet::V6(_)) => {
                write!(formatter, "[{}]:{}", self.destination, ports.start())?
            }
            destination => write!(formatter, "{destination}:{}", ports.start())?,
        }
        if ports.start() == ports.end() { Ok(()) } else { write!(formatter, "-{}", ports.end()) }
    }
}

impl TryFrom<String> for NetworkRule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<NetworkRule> for String {
    fn from(rule: NetworkRule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_a_rule_that_prints_as_it_can_be_read_again() {
        for (typed, printed) in [
            (" PyPI.org. ", "pypi.org"),
            ("*.GitHub.com:443", "*.github.com:443"),
            ("192.0.2.1/32:80-90", "192.0.2.1:80-90"),
            ("2001:DB8::/32", "2001:db8::/32"),
            ("[2001:db8::1]", "2001:db8::1"),
            ("[2001:db8::/32]:22", "[2001:db8::/32]:22"),
            ("*:25", "all:25"),
            ("Neighbors", "neighbours"),
            ("host.", "host."),
        ] {
            let rule: NetworkRule = typed.parse().unwrap();
            assert_eq!(rule.to_string(), printed);
            assert_eq!(printed.parse(), Ok(rule));
        }
    }

    #[test]
    fn a_malformed_rule_is_refused_by_name() {
        let addresses =
            "10.0.0.256 10.0.0 10.0.0.0/33 10.0.0.1/8 010.0.0.1 2001:db8:::1 [::1 [::1]80 ::ffff:10.0.0.1";
        let ports = "a.org:0 a.org:65536 a.org:90-80 a.org: a.org:http :80";
        let domains = "a..org *a.org a.*.org *. https://a.org a.org/path bücher.example";
        for text in [addresses, ports, domains].into_iter().flat_map(str::split_whitespace) {
            assert!(text.parse::<NetworkRule>().unwrap_err().starts_with(&format!("{text:?}")), "{text}");
        }
    }
}
