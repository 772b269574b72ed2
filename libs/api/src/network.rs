//! E2B's network settings, and their translation to Smolder's rules.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use smolder_config::NetworkRule;

use crate::error::{Error, Result};
use crate::record::check_size;

/// E2B's name for all traffic. Smolder's rule of this text would leave IPv6 out.
const ALL_TRAFFIC: &str = "0.0.0.0/0";

/// A sandbox's network settings, with the names that E2B gives them.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_out: Vec<String>,
    pub deny_out: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_public_traffic: Option<bool>,
    /// What the proxy sends as `Host`. `${PORT}` in it stands for the port.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mask_request_host: Option<String>,
    #[serde(rename = "allow_internet_access", skip_serializing_if = "Option::is_none")]
    pub allow_internet_access: Option<bool>,
    /// A setting that restricts traffic must never be ignored, so the others are collected in order to be refused.
    #[serde(flatten, skip_serializing)]
    others: BTreeMap<String, Value>,
}

/// The values of `smolder.network.allow` and `smolder.network.deny`. `None` is an empty list.
#[derive(Debug, PartialEq)]
pub struct Rules {
    pub allow: Option<String>,
    pub deny: Option<String>,
}

impl Network {
    /// Checks the settings, and returns the rules for them.
    ///
    /// In E2B, `allowOut` only makes exceptions to `denyOut`, whereas Smolder's list `allow` denies everything else.
    pub fn rules(&self) -> Result<Rules> {
        check_size("network", self)?;
        self.refuse_unsupported()?;
        let allow = parse(&self.allow_out)?;
        let deny = parse(&self.deny_out)?;
        let denies_all =
            self.allow_internet_access == Some(false) || self.deny_out.iter().any(|rule| is_all(rule));
        if denies_all {
            let deny = allow.is_empty().then(|| "all".into());
            return Ok(Rules { allow: join(&allow), deny });
        }
        if allow.iter().any(NetworkRule::is_domain) {
            return Err(Error::invalid(format_args!(
                "to allow only certain domains, denyOut must have {ALL_TRAFFIC}"
            )));
        }
        let exceptions = join(&allow).filter(|_| !deny.is_empty());
        Ok(Rules { allow: exceptions.map(|exceptions| format!("all {exceptions}")), deny: join(&deny) })
    }

    fn refuse_unsupported(&self) -> Result<()> {
        if let Some(host) = &self.mask_request_host
            && (host.is_empty() || !host.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Error::invalid(format_args!("{host:?} is not a host name")));
        }
        // The proxy always reaches ports that listen on localhost.
        let is_set = |(name, value): &(&String, &Value)| match value {
            Value::Bool(true) if *name == "exposeLocalhostPorts" => false,
            value => has_content(value),
        };
        match self.others.iter().find(is_set) {
            Some((name, _)) => Err(Error::unsupported(format_args!("the network setting {name:?}"))),
            None => Ok(()),
        }
    }
}

/// Returns whether a setting asks for anything. Clients send empty lists for what they do not use.
pub fn has_content(value: &Value) -> bool {
    !(value.is_null()
        || value.as_array().is_some_and(Vec::is_empty)
        || value.as_object().is_some_and(|map| map.is_empty()))
}

fn is_all(rule: &str) -> bool {
    rule.trim() == ALL_TRAFFIC || rule.trim().eq_ignore_ascii_case("all")
}

fn parse(texts: &[String]) -> Result<Vec<NetworkRule>> {
    texts.iter().map(|text| if is_all(text) { "all" } else { text }.parse().map_err(Error::invalid)).collect()
}

fn join(rules: &[NetworkRule]) -> Option<String> {
    (!rules.is_empty()).then(|| rules.iter().map(ToString::to_string).collect::<Vec<_>>().join(" "))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rules(settings: Value) -> Result<(String, String)> {
        let Rules { allow, deny } = serde_json::from_value::<Network>(settings).unwrap().rules()?;
        Ok((allow.unwrap_or_default(), deny.unwrap_or_default()))
    }

    #[test]
    fn e2b_s_lists_keep_their_meaning() {
        for (settings, allow, deny) in [
            (json!({"rules": {}, "exposeLocalhostPorts": true}), "", ""),
            (json!({"allow_internet_access": false}), "", "all"),
            (json!({"denyOut": ["0.0.0.0/0"]}), "", "all"),
            (json!({"denyOut": ["0.0.0.0/0"], "allowOut": ["*.example.org"]}), "*.example.org", ""),
            (json!({"allowOut": ["192.0.2.0/25"]}), "", ""),
            (
                json!({"denyOut": ["192.0.2.0/24"], "allowOut": ["192.0.2.0/25"]}),
                "all 192.0.2.0/25",
                "192.0.2.0/24",
            ),
        ] {
            assert_eq!(rules(settings).unwrap(), (allow.into(), deny.into()));
        }
    }

    #[test]
    fn a_setting_that_would_have_no_effect_is_refused() {
        for settings in [
            json!({"allowOut": ["example.org"]}),
            json!({"denyOut": ["192.0.2.1 192.0.2.2"]}),
            json!({"egressProxy": {"address": "proxy.example.org"}}),
            json!({"exposeLocalhostPorts": false}),
            json!({"maskRequestHost": "a\r\nCookie: b"}),
        ] {
            assert!(rules(settings.clone()).is_err(), "{settings}");
        }
    }
}
