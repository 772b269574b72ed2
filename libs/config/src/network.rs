//! Lists of network rules, and the `[network]` section of the configuration file.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::network_rule::NetworkRule;

const MAX_RULES: usize = 1024;

/// The addresses at which clouds serve an instance's metadata and credentials.
const METADATA_ADDRESSES: [&str; 15] = [
    // Nearly every cloud uses this one.
    "169.254.169.254",
    // AWS has these for IPv6, for ECS tasks and for EKS pods.
    "fd00:ec2::254",
    "169.254.170.2",
    "169.254.170.23",
    "fd00:ec2::23",
    // Google, Azure, Alibaba, Tencent and OpenStack each have one more.
    "fd20:ce::254",
    "168.63.129.16",
    "100.100.100.200",
    "169.254.0.23",
    "fe80::a9fe:a9fe",
    // Oracle and Scaleway each have two more, and Akamai has the last.
    "192.0.0.192",
    "fd00:c1::a9fe:a9fe",
    "169.254.42.42",
    "fd00:42::42",
    "fd00:a9fe:a9fe::1",
];

/// The rules that one party has set. A destination must pass the rules of every party.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkRules {
    /// If this list has any rule, the sandbox can reach nothing else.
    pub allow: RuleList,
    /// What the sandbox cannot reach, unless a narrower rule in `allow` makes an exception.
    pub deny: RuleList,
}

impl NetworkRules {
    /// Returns whether there is no rule at all.
    pub fn is_empty(&self) -> bool {
        self.allow.is_empty() && self.deny.is_empty()
    }

    /// Replaces the list `allow` by the rules in `text`. An empty text is refused, since it could mean all or nothing.
    pub fn set_allow(&mut self, text: &str) -> Result<(), String> {
        let list: RuleList = text.parse()?;
        if list.is_empty() {
            return Err("the list of allowed destinations is empty; to allow nothing, deny \"all\"".into());
        }
        self.allow = list;
        Ok(())
    }
}

/// A list of at most 1024 rules. As text, the rules are separated by commas or white space.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<NetworkRule>")]
pub struct RuleList(Vec<NetworkRule>);

impl std::ops::Deref for RuleList {
    type Target = [NetworkRule];

    fn deref(&self) -> &[NetworkRule] {
        &self.0
    }
}

impl TryFrom<Vec<NetworkRule>> for RuleList {
    type Error = String;

    fn try_from(rules: Vec<NetworkRule>) -> Result<Self, String> {
        if rules.len() > MAX_RULES {
            return Err(format!("a list can have {MAX_RULES} network rules, not {}", rules.len()));
        }
        Ok(Self(rules))
    }
}

impl std::str::FromStr for RuleList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let words = text.split(',').flat_map(str::split_whitespace);
        words.map(str::parse).collect::<Result<Vec<_>, _>>()?.try_into()
    }
}

/// The operator's settings for the network of every sandbox.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkConfig {
    allow: RuleList,
    deny: RuleList,
    /// The addresses that no sandbox can reach, except for DNS.
    pub metadata: Vec<IpAddr>,
    /// Whether a guest may send from a MAC or IP address that is not its own.
    pub allow_spoofing: bool,
    /// Name servers that are trusted in addition to those of the host and of the container.
    pub resolvers: Vec<IpAddr>,
}

impl NetworkConfig {
    /// Returns the rules for every sandbox.
    pub fn rules(&self) -> NetworkRules {
        NetworkRules { allow: self.allow.clone(), deny: self.deny.clone() }
    }
}

impl Default for NetworkConfig {
    fn default() -> Self {
        Self {
            allow: RuleList::default(),
            deny: RuleList::default(),
            metadata: METADATA_ADDRESSES
                .map(|address| address.parse().expect("each address is valid"))
                .into(),
            allow_spoofing: false,
            resolvers: Vec::new(),
        }
    }
}
