//! The states of pods that have `smolder.resume`. A shim saves and continues a state, and these operations do the rest.

mod claim;
mod transfer;

use std::collections::BTreeMap;
use std::io::ErrorKind;

use serde::Serialize;
use smolder_config::Config;
use smolder_store::time::now_millis;
use smolder_vm_snapshot::{Name, StateDir};

use self::claim::{Ownership, is_outdated, local_state, open_claims};
use crate::error::{Context, Error, Result, require_root};

/// The owner's name in a claim that a command holds for a moment.
const COMMAND: &str = "(a smolder command)";

/// What is known of one name.
#[derive(Default, Serialize)]
pub struct StateInfo {
    /// The name, as `NAMESPACE/NAME`.
    pub name: String,
    /// When the latest state was saved, if there is one.
    pub saved_unix_millis: Option<u64>,
    /// Whether this node has that state.
    pub on_node: bool,
    /// Whether the bucket has that state.
    pub in_bucket: bool,
    /// The pod that owns the name in the bucket.
    pub pod: Option<String>,
    /// That pod's node.
    pub node: Option<String>,
    /// When this node's recoverable state was saved, if it has one.
    pub recoverable_unix_millis: Option<u64>,
}

fn state_dir(config: &Config, name: &str) -> Result<StateDir> {
    require_root()?;
    let name = Name::parse(name)?;
    if name.kubernetes.is_none() {
        return Err(Error::InvalidArgument(format!("a state's name is NAMESPACE/NAME, and not {name}")));
    }
    Ok(StateDir::new(config, name))
}

/// Does [`Job::Claim`](super::transfer::Job::Claim).
pub async fn claim(config: &Config, name: &str, pod: &str) -> Result<()> {
    let dir = state_dir(config, name)?;
    let mut ownership = Ownership::take(config, &dir, pod).await?;
    ownership.expire().await?;
    ownership.fetch().await
}

/// Does [`Job::Release`](super::transfer::Job::Release). Returns false if this node did not own the name.
pub async fn push_and_release(config: &Config, name: &str) -> Result<bool> {
    let dir = state_dir(config, name)?;
    let Some(ownership) = Ownership::find(config, &dir).await? else { return Ok(false) };
    ownership.release().await.map(|()| true)
}

/// Lists the names that have a state on this node, or a state or an owner in the bucket.
pub async fn list(config: &Config) -> Result<Vec<StateInfo>> {
    require_root()?;
    let mut all = BTreeMap::new();
    let claims = if config.remote.is_some() { open_claims(config)?.list().await? } else { Vec::new() };
    let claims: BTreeMap<_, _> = claims.into_iter().map(|claim| (claim.name.clone(), claim)).collect();
    for claim in claims.values().filter(|claim| claim.owner.is_some() || claim.state.is_some()).cloned() {
        let (pod, node) = claim.owner.map(|owner| (owner.pod, owner.node)).unzip();
        let saved_unix_millis = claim.state.map(|state| state.unix_millis);
        let in_bucket = saved_unix_millis.is_some();
        all.insert(
            claim.name.clone(),
            StateInfo { name: claim.name, saved_unix_millis, in_bucket, pod, node, ..StateInfo::default() },
        );
    }
    for dir in StateDir::all(config)? {
        let name = dir.name().to_string();
        let mut own = local_state(&dir)?;
        let mut is_waiting = dir.has_waiting_directories();
        if let Some((claim, local)) = claims.get(&name).zip(dir.claim()?)
            && !claim.is_owned_by(&local.token)
        {
            own.take_if(|own| is_outdated(Some(own), &local, claim));
            // If the name has been taken from this node, no pod will get the waiting directories.
            is_waiting &= !local.is_confirmed;
        }
        let saved = own.map(|state| state.unix_millis);
        // A damaged recoverable state must not hide the others.
        let recoverable = dir.recoverable_record().ok().flatten().map(|record| record.unix_millis);
        if saved.is_none() && recoverable.is_none() && !is_waiting {
            continue;
        }
        let info = all.entry(name.clone()).or_insert(StateInfo { name, ..StateInfo::default() });
        if is_waiting && saved.is_none() {
            // The waiting directories are newer than the bucket's state.
            info.saved_unix_millis = None;
            info.in_bucket = false;
        }
        info.on_node = is_waiting || (saved.is_some() && saved >= info.saved_unix_millis);
        info.in_bucket &= saved <= info.saved_unix_millis;
        info.saved_unix_millis = info.saved_unix_millis.max(saved);
        info.recoverable_unix_millis = recoverable;
    }
    Ok(all.into_values().collect())
}

/// Has the next pod continue the last state of a pod that ended without a save on this node. The name's present state, if there is one,
/// becomes recoverable in its place. This fails while a pod has the name.
pub async fn recover(config: &Config, name: &str) -> Result<()> {
    let dir = state_dir(config, name)?;
    let _lock = dir.lock()?;
    dir.settle()?;
    if dir.recoverable_record()?.is_none() {
        return Err(Error::NotFound(format!("this node has no recoverable state {name}")));
    }
    let now = now_millis();
    if config.remote.is_none() {
        dir.detach_from_bucket()?;
        return Ok(dir.recover(now)?);
    }
    let ownership = Ownership::take(config, &dir, COMMAND).await?;
    let recovered = async {
        ownership.fetch().await?;
        Ok(dir.recover(now)?)
    };
    let recovered: Result<()> = recovered.await;
    let released = ownership.release().await;
    recovered?;
    released.context("the state is back on this node, so do not repeat the command; run `smolder tidy`, because the push has failed")
}

/// Deletes a state from this node and from the bucket, so that the next pod starts afresh. This fails while a pod has the name.
pub async fn remove(config: &Config, name: &str) -> Result<()> {
    let dir = state_dir(config, name)?;
    let _lock = dir.lock()?;
    let stored = if config.remote.is_some() { Some(open_claims(config)?.get(name).await?) } else { None };
    let is_stored = stored.is_some_and(|claim| claim.owner.is_some() || claim.state.is_some());
    // A state whose record cannot be read can still be removed, and so can the files of a crashed pod that there is no room to archive.
    let is_local =
        dir.is_unsettled() || !matches!((dir.record(), dir.recoverable_record()), (Ok(None), Ok(None)));
    if is_stored {
        let mut ownership = Ownership::take(config, &dir, COMMAND).await?;
        dir.remove_state()?;
        ownership.replace_stored(None).await?;
        ownership.release().await?;
    }
    dir.remove()?;
    if is_stored || is_local { Ok(()) } else { Err(Error::NotFound(format!("there is no state {name}"))) }
}

/// Takes a name from an owner whose node is gone. The next pod continues the last state that was pushed.
pub async fn release(config: &Config, name: &str) -> Result<()> {
    let dir = state_dir(config, name)?;
    let claims = open_claims(config)?;
    let _lock = dir.lock()?;
    dir.settle()?;
    if push_and_release(config, name).await? {
        return Ok(());
    }
    let owner = claims.get(name).await?.owner;
    let owner = owner.ok_or_else(|| Error::NotFound(format!("no pod has the state {name}")))?;
    Ok(claims.release(name, &owner.token).await?)
}

/// Makes a state of the files of each pod that has crashed on this node, and returns the failures. This does not use the bucket.
pub fn settle_crashed(config: &Config) -> Result<Vec<Error>> {
    require_root()?;
    let failure =
        |dir: StateDir| dir.settle_unless_locked().err().map(|error| Error::from(error).context(dir.name()));
    Ok(StateDir::unsettled(config)?.into_iter().filter_map(failure).collect())
}

/// Finishes what crashes have left undone, and removes the states that have expired. Returns the failures.
pub async fn tidy(config: &Config) -> Result<Vec<Error>> {
    require_root()?;
    let mut dirs = StateDir::all(config)?.into_iter().map(|dir| (dir, false)).collect::<Vec<_>>();
    let mut errors = Vec::new();
    if let Some(age) = config.resume.expire_after().filter(|_| config.remote.is_some()) {
        match open_claims(config)?.released_before(age).await {
            Ok(names) => {
                dirs.extend(names.iter().filter_map(|name| Some((state_dir(config, name).ok()?, true))))
            }
            Err(error) => errors.push(error.into()),
        }
    }
    for (dir, is_old_in_bucket) in dirs {
        errors.extend(
            tidy_one(config, &dir, is_old_in_bucket).await.err().map(|error| error.context(dir.name())),
        );
    }
    Ok(errors)
}

async fn tidy_one(config: &Config, dir: &StateDir, is_old_in_bucket: bool) -> Result<()> {
    let _lock = match dir.lock() {
        Err(error) if error.kind() == ErrorKind::ResourceBusy => return Ok(()),
        locked => locked?,
    };
    dir.settle()?;
    if dir.recoverable_since_unix_millis().is_some_and(|time| config.resume.has_expired(time)) {
        dir.remove_recoverable()?;
    }
    if local_state(dir)?.is_some_and(|state| config.resume.has_expired(state.unix_millis)) {
        dir.remove_state()?;
    }
    let ownership = match config.remote {
        None => None,
        Some(_) if is_old_in_bucket => match Ownership::take(config, dir, COMMAND).await {
            // A pod or another node has taken the name since the listing.
            Err(Error::FailedPrecondition(_)) => None,
            taken => Some(taken?),
        },
        Some(_) => Ownership::find(config, dir).await?,
    };
    if let Some(mut ownership) = ownership {
        ownership.expire().await?;
        ownership.release().await?;
    }
    // After this node has released the claim, the bucket has the valid state, so the local copy can go.
    let is_in_bucket = config.remote.is_some() && dir.claim()?.is_some_and(|claim| claim.is_released);
    if is_in_bucket {
        dir.remove_state()?;
    }
    if dir.record()?.is_none() && dir.recoverable_since_unix_millis().is_none() {
        dir.remove()?;
    }
    Ok(())
}
