//! Decides which pod owns a pod state, so that no two pods continue it.
//!
//! Each name has one *claim*, which changes only by a write that is conditional on the version that was read. A claim does not
//! time out, because an owner that has stopped answering may still be running. It is also never deleted, because S3 cannot be
//! relied on to make a deletion conditional.

use std::io;
use std::time::{Duration, SystemTime};

use futures_util::TryStreamExt;
use object_store::{ObjectMeta, ObjectStoreExt, PutMode};
use serde::{Deserialize, Serialize};

use crate::error::Error;
use crate::repository::{CONCURRENCY, Repository, damaged};

const CLAIMS: &str = "claims";
const SAVED: &str = "saved";
const STATES: &str = "states";
/// A conditional write fails only when another writer has won, so this many failures mean that the server is faulty.
const MAX_ATTEMPTS: usize = 20;

/// Who owns a name, and what is saved under it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-claim-1")]
pub struct Claim {
    /// The name, as `NAMESPACE/NAME`.
    pub name: String,
    /// The pod that may continue the state, and replace it.
    pub owner: Option<Owner>,
    /// The state that was saved last.
    pub state: Option<SavedState>,
}

/// The owner of a claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// A random text that only the owner's node knows to be its own.
    pub token: String,
    /// The node's hostname, for messages.
    pub node: String,
    /// The pod's name, for messages.
    pub pod: String,
}

/// A pod state in the bucket.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedState {
    /// The state's name in the repository of [`Claims::repository`].
    pub id: String,
    /// When the state was saved.
    pub unix_millis: u64,
}

impl Claim {
    /// Returns whether the owner has this token.
    pub fn is_owned_by(&self, token: &str) -> bool {
        self.owner.as_ref().is_some_and(|owner| owner.token == token)
    }
}

/// The claims in one repository. Every name is `NAMESPACE/NAME`.
pub struct Claims(pub Repository);

impl Claims {
    /// Returns the repository that holds the state of `name`. Only the claim's owner may write to it.
    pub fn repository(&self, name: &str) -> Repository {
        self.0.child(STATES, name)
    }

    /// Reads a claim. A name that has never been used has one with no owner and no state.
    pub async fn get(&self, name: &str) -> io::Result<Claim> {
        Ok(self.read(name).await?.0)
    }

    /// Returns whether any pod has ever taken `name` in this repository.
    pub async fn has_been_used(&self, name: &str) -> io::Result<bool> {
        Ok(matches!(self.read(name).await?.1, PutMode::Update(_)))
    }

    /// Makes `owner` the claim's owner unless the claim has another, and returns the claim as it then is.
    pub async fn take(&self, name: &str, owner: &Owner) -> io::Result<Claim> {
        let take = |claim: &mut Claim| {
            if claim.owner.is_none() || claim.is_owned_by(&owner.token) {
                claim.owner = Some(owner.clone());
            }
        };
        let claim = self.update(name, take).await?;
        if claim.is_owned_by(&owner.token) {
            self.0.delete(&self.0.key(SAVED, name)).await?;
        }
        Ok(claim)
    }

    /// Replaces the claim's state if its owner has `token`, and returns whether it has.
    pub async fn set_state(&self, name: &str, token: &str, state: Option<&SavedState>) -> io::Result<bool> {
        let set = |claim: &mut Claim| {
            if claim.is_owned_by(token) {
                claim.state = state.cloned();
            }
        };
        Ok(self.update(name, set).await?.is_owned_by(token))
    }

    /// Leaves the claim with no owner, if its owner has `token`.
    pub async fn release(&self, name: &str, token: &str) -> io::Result<()> {
        let claim = self.get(name).await?;
        if claim.is_owned_by(token) && claim.state.is_some() {
            self.0.store().put(&self.0.key(SAVED, name), "".into()).await.map_err(Error::Store)?;
        }
        let release = |claim: &mut Claim| drop(claim.owner.take_if(|owner| owner.token == token));
        Ok(self.update(name, release).await.map(drop)?)
    }

    /// Returns the claim of every name that has been used, even if it has neither an owner nor a state now.
    pub async fn list(&self) -> io::Result<Vec<Claim>> {
        let read = async |object: ObjectMeta| Ok::<_, Error>(self.read(&name_of(&object)).await?.0);
        Ok(self.0.objects(CLAIMS).map_ok(read).try_buffered(CONCURRENCY).try_collect().await?)
    }

    /// Returns the names whose states have had no owner for at least `age`. This reads no claim.
    pub async fn released_before(&self, age: Duration) -> io::Result<Vec<String>> {
        let is_old = |object: &ObjectMeta| {
            SystemTime::from(object.last_modified).elapsed().is_ok_and(|since| since >= age)
        };
        let name_if_old = async |object: ObjectMeta| Ok(is_old(&object).then(|| name_of(&object)));
        Ok(self.0.objects(SAVED).try_filter_map(name_if_old).try_collect().await?)
    }

    /// Applies `change` to the latest claim, and returns the result. `change` must be idempotent, because a write whose reply is lost is repeated.
    async fn update(&self, name: &str, change: impl Fn(&mut Claim)) -> Result<Claim, Error> {
        for _ in 0..MAX_ATTEMPTS {
            let (old, condition) = self.read(name).await?;
            let mut new = old.clone();
            change(&mut new);
            if new == old || self.0.put_document(CLAIMS, name, &new, condition).await? {
                return Ok(new);
            }
        }
        Err(damaged(&self.0.key(CLAIMS, name), "cannot be changed; the server must support If-Match"))
    }

    /// Returns a claim, and the condition under which a write replaces exactly that claim.
    async fn read(&self, name: &str) -> Result<(Claim, PutMode), Error> {
        let Some((json, version)) = self.0.get_document(CLAIMS, name).await? else {
            return Ok((Claim { name: name.into(), ..Claim::default() }, PutMode::Create));
        };
        let claim = serde_json::from_slice(&json).ok().filter(|claim: &Claim| claim.name == name);
        let claim = claim.ok_or_else(|| damaged(&self.0.key(CLAIMS, name), "is not this name's claim"))?;
        Ok((claim, PutMode::Update(version)))
    }
}

/// Returns the last two parts of an object's key.
fn name_of(object: &ObjectMeta) -> String {
    let parts: Vec<_> = object.location.as_ref().split('/').collect();
    parts[parts.len().saturating_sub(2)..].join("/")
}
