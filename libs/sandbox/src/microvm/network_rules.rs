//! Gathers a sandbox's network rules from their sources, and changes them.

use smolder_config::{Config, NetworkRule, NetworkRules, Settings};
use smolder_egress::{Policy, RuleSet, Source};
use smolder_store::StorageConfig;

use super::resources::HostResources;
use crate::error::{Error, Result};
use crate::request::NetworkChange;

/// Each generation of clones can add sets, so their number is limited.
const MAX_INHERITED_SETS: usize = 16;

/// Returns the policy of a sandbox with these annotations and these stored settings.
pub fn policy(config: &Config, settings: &Settings, stored: &StorageConfig) -> Policy {
    let own = stored.network.as_ref().unwrap_or(&settings.network);
    let operators =
        [(Source::Configuration, config.network.rules()), (Source::Profile, settings.profile_network())];
    let inherited = stored.inherited_network.iter().map(|rules| (Source::Checkpoint, rules.clone()));
    let sets = operators.into_iter().chain(inherited).chain([(Source::Sandbox, own.clone())]);
    Policy {
        metadata: config.network.metadata.clone(),
        allows_spoofing: config.network.allow_spoofing,
        sets: sets
            .filter(|(_, rules)| !rules.is_empty())
            .map(|(source, rules)| RuleSet { source, rules })
            .collect(),
    }
}

/// Fails if the annotations ask for more than the operator allows.
pub fn check_annotations(config: &Config, settings: &Settings) -> Result<()> {
    let widening = policy(config, settings, &StorageConfig::default()).refuse_widening();
    widening.map_err(|cause| Error::Invalid(format!("smolder.network.allow: {cause}")))
}

/// Returns whether the configuration or the profile allows any domain.
pub fn operator_allows_domains(config: &Config, settings: &Settings) -> bool {
    [config.network.rules(), settings.profile_network()]
        .iter()
        .any(|rules| rules.allow.iter().any(NetworkRule::is_domain))
}

/// Gives a clone the rules that its checkpoint was made under. Unlike its own rules, they cannot be changed.
pub async fn inherit(resources: &mut HostResources, sets: &[NetworkRules]) -> Result<()> {
    let profile = resources.spec.settings.profile_network();
    let mut next = resources.storage.config.get().clone();
    for rules in sets {
        if *rules != profile && !next.inherited_network.contains(rules) {
            next.inherited_network.push(rules.clone());
        }
    }
    if next.inherited_network.len() > MAX_INHERITED_SETS {
        return Err(Error::Limit("a clone can inherit 16 different sets of network rules"));
    }
    store_and_enforce(resources, next).await
}

/// Changes the sandbox's own rules. They are in force when this returns, also for open connections.
pub async fn change(resources: &mut HostResources, change: NetworkChange) -> Result<()> {
    let spec = &resources.spec;
    let mut next = resources.storage.config.get().clone();
    let own = next.network.get_or_insert_with(|| spec.settings.network.clone());
    if change.clears {
        *own = NetworkRules::default();
    }
    if let Some(deny) = change.deny {
        own.deny = deny.parse().map_err(Error::Invalid)?;
    }
    if let Some(allow) = change.allow {
        own.set_allow(&allow).map_err(Error::Invalid)?;
        policy(&spec.config, &spec.settings, &next).refuse_widening().map_err(Error::Invalid)?;
    }
    store_and_enforce(resources, next).await
}

/// After a failure, the rules are as they were.
async fn store_and_enforce(resources: &mut HostResources, next: StorageConfig) -> Result<()> {
    let before = resources.storage.config.get().clone();
    if next == before {
        return Ok(());
    }
    let mut outcome = enforce(resources, &next).await;
    if outcome.is_ok() {
        outcome = resources.storage.config.update(|stored| *stored = next).await;
    }
    if outcome.is_err() {
        enforce(resources, &before).await?;
    }
    outcome
}

async fn enforce(resources: &HostResources, stored: &StorageConfig) -> Result<()> {
    resources.egress.lock().set_policy(policy(&resources.spec.config, &resources.spec.settings, stored));
    resources.network.enforce_policy().await
}
