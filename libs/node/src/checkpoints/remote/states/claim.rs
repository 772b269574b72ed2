//! This node's hold on one name in the bucket, from a pod's start until its state has been pushed.
//!
//! The caller has locked the name's [`StateDir`]. Each step can be repeated, so after a crash the next pod on this node, or
//! `smolder tidy`, finishes the work.

use smolder_config::Config;
use smolder_remote::{Claim, Claims, Owner, Pull, SavedState};
use smolder_vm_snapshot::{LocalClaim, StateDir, StateRecord, random_id};

use super::transfer;
use crate::checkpoints::remote::cache::Chunks;
use crate::checkpoints::remote::open_repository;
use crate::error::{Error, Result};
use crate::namespace::KUBERNETES_NAMESPACE;

pub fn open_claims(config: &Config) -> Result<Claims> {
    open_repository(config, KUBERNETES_NAMESPACE).map(Claims)
}

/// Returns the name and the time that this node's state has in the bucket, or will have there.
pub fn local_state(dir: &StateDir) -> Result<Option<SavedState>> {
    Ok(dir.record()?.map(|StateRecord { unix_millis, sandbox, .. }| SavedState {
        id: format!("{unix_millis}-{:.24}", hex::encode(sandbox)),
        unix_millis,
    }))
}

/// A name that this node owns.
pub struct Ownership<'a> {
    config: &'a Config,
    claims: Claims,
    dir: &'a StateDir,
    name: String,
    local: LocalClaim,
    /// The state that the bucket's claim names.
    stored: Option<SavedState>,
}

impl<'a> Ownership<'a> {
    /// Takes the claim for `pod`, or fails with the name of its owner.
    pub async fn take(config: &'a Config, dir: &'a StateDir, pod: &str) -> Result<Self> {
        let claims = open_claims(config)?;
        let name = dir.name().to_string();
        let mut local = dir.claim()?.unwrap_or_else(|| LocalClaim::new(random_id() + &random_id()));
        let before = claims.get(&name).await?;
        let was_owner = before.is_owned_by(&local.token);
        if !was_owner {
            refuse_if_owned(&before)?;
            // If the bucket has never seen the name, `remote.url` has changed. A state that was never pushed must then stay.
            local.is_confirmed &= local.is_released || claims.has_been_used(&name).await?;
            remove_outdated_state(dir, &local, &before)?;
            local.is_spent = false;
            dir.set_claim(&local)?;
        }
        let node = rustix::system::uname().nodename().to_string_lossy().into();
        let claim = claims.take(&name, &Owner { token: local.token.clone(), node, pod: pod.into() }).await?;
        if !claim.is_owned_by(&local.token) {
            refuse_if_owned(&claim)?;
        }
        if !was_owner {
            remove_outdated_state(dir, &local, &claim)?;
        }
        local.is_confirmed = true;
        local.is_released = false;
        dir.set_claim(&local)?;
        Ok(Self { config, claims, dir, name, local, stored: claim.state })
    }

    /// Returns the ownership that an earlier [`Self::take`] has got, unless it has been given up or taken away since. If this node has
    /// a state that was never pushed and whose name is new to the bucket, the claim is taken now.
    pub async fn find(config: &'a Config, dir: &'a StateDir) -> Result<Option<Self>> {
        let local = dir.claim()?;
        let claims = open_claims(config)?;
        let name = dir.name().to_string();
        let is_unsent = dir.record()?.is_some() && !local.as_ref().is_some_and(|local| local.is_released);
        if is_unsent && !claims.has_been_used(&name).await? {
            return Self::take(config, dir, super::COMMAND).await.map(Some);
        }
        let Some(local) = local else { return Ok(None) };
        let claim = claims.get(&name).await?;
        let is_owner = claim.is_owned_by(&local.token);
        Ok(is_owner.then_some(Self { config, claims, dir, name, local, stored: claim.state }))
    }

    /// Fetches the bucket's state, unless this node has a state or a pod has continued the bucket's.
    pub async fn fetch(&self) -> Result<()> {
        let Some(stored) = self.stored.as_ref().filter(|_| !self.local.is_spent) else { return Ok(()) };
        if self.dir.record()?.is_some() {
            return Ok(());
        }
        let chunks = Chunks::named(self.config, &format!("state+{}", self.dir.name().to_dir_name()))?;
        let pull = Pull::start(&self.claims.repository(&self.name), &stored.id, chunks.dir()).await?;
        let temporary = self.dir.create_temporary()?;
        transfer::fetch(self.config, pull, &temporary).await?;
        self.dir.commit(temporary)?;
        Ok(chunks.remove_unless_used()?)
    }

    /// Deletes the bucket's state if it has expired.
    pub async fn expire(&mut self) -> Result<()> {
        if self.stored.as_ref().is_some_and(|stored| self.config.resume.has_expired(stored.unix_millis)) {
            self.replace_stored(None).await?;
        }
        Ok(())
    }

    /// Makes the bucket's claim name `state`, which the bucket must have, and deletes all else that it has under the name.
    pub async fn replace_stored(&mut self, state: Option<SavedState>) -> Result<()> {
        if !self.claims.set_state(&self.name, &self.local.token, state.as_ref()).await? {
            return Err(Error::precondition("its claim has been taken from this node"));
        }
        let repository = self.claims.repository(&self.name);
        match &state {
            Some(state) => smolder_remote::retain_only(&repository, &state.id).await?,
            None => repository.purge().await?,
        }
        self.stored = state;
        Ok(())
    }

    /// Pushes this node's state if the bucket lacks it, and then lets any node take the claim.
    pub async fn release(mut self) -> Result<()> {
        let state = local_state(self.dir)?;
        let new = state.as_ref().filter(|&state| Some(state) != self.stored.as_ref());
        if let Some(new) = new {
            transfer::push(&self.claims.repository(&self.name), &new.id, self.dir).await?;
        }
        if new.is_some() || self.local.is_spent {
            self.replace_stored(state).await?;
        }
        self.local.is_released = true;
        self.dir.set_claim(&self.local)?;
        Ok(self.claims.release(&self.name, &self.local.token).await?)
    }
}

fn refuse_if_owned(claim: &Claim) -> Result<()> {
    let Some(Owner { node, pod, .. }) = &claim.owner else { return Ok(()) };
    Err(Error::precondition(format_args!(
        "the pod {pod:.300?} on the node {node:.100?} still has it; if that node is gone for good, run `smolder state release {}`",
        claim.name
    )))
}

fn remove_outdated_state(dir: &StateDir, local: &LocalClaim, claim: &Claim) -> Result<()> {
    if is_outdated(local_state(dir)?.as_ref(), local, claim) {
        dir.remove_state()?;
    }
    Ok(())
}

/// Returns whether another node has replaced or used this node's state `own`. A state from before the bucket was configured is outdated
/// only if the bucket has a newer one. Call this only when this node does not own the name.
pub fn is_outdated(own: Option<&SavedState>, local: &LocalClaim, claim: &Claim) -> bool {
    let time = |state: Option<&SavedState>| state.map(|state| state.unix_millis);
    own != claim.state.as_ref() && (local.is_confirmed || time(claim.state.as_ref()) > time(own))
}
