//! Forks a sandbox: makes a checkpoint, and starts new containers from it.
//!
//! A clone is an ordinary container with its source's spec and the annotation `smolder.from`. It is created in
//! such a way that the client which created the source can manage the clone too.

mod cni;
mod ctr;
mod nerdctl;
mod source;

use smolder_containerd::Client;

use self::source::Source;
use crate::error::{Context, Error, Result, require_root};
use crate::locks::{LockSet, lock_file_path};
use crate::namespace::Namespace;
use crate::sandbox::Sandbox;
use crate::warning::Warning;
use crate::{checkpoints, spec};

/// The outcome of a fork whose checkpoint was made.
#[derive(Debug)]
pub struct Forked {
    /// The name of the checkpoint that the clones start from.
    pub checkpoint: String,
    /// The clones that run, in the order of the request.
    pub clones: Vec<StartedClone>,
    /// One error for each clone that failed.
    pub errors: Vec<Error>,
    /// What the user should know about the checkpoint and the clones.
    pub warnings: Vec<Warning>,
}

/// A clone that runs.
#[derive(Debug, serde::Serialize)]
pub struct StartedClone {
    /// The name that was asked for.
    pub name: String,
    /// The ID of the clone's container.
    pub id: String,
}

/// Starts one clone of `sandbox` for each name. A clone that fails stops no other, and leaves nothing behind.
pub async fn fork(namespace: &Namespace<'_>, sandbox: &str, names: &[String]) -> Result<Forked> {
    let Sandbox { key, stats, .. } = namespace.describe(sandbox).await?;
    require_root()?;
    let config = namespace.config();
    let id = key.id.as_str();
    let containerd = Client::new(config, key.namespace.as_str())?;
    let container = containerd.container(id).await?;
    let container = container.ok_or_else(|| Error::NotFound("containerd has no such container".into()))?;
    let mut spec = source::linux_spec(&container)?;
    if spec::is_in_pod(&spec) {
        return Err(Error::precondition(
            "only Kubernetes makes pods: run `smolder checkpoint`, and give new pods the annotation smolder.from",
        ));
    }
    source::check_mount_sources(&spec)?;

    // Until the clones' specs name the checkpoint, only this lock keeps it from being pruned.
    let mut locks = LockSet::default();
    locks.add_fork(key.namespace.as_str(), id);
    let _guard = locks.acquire(&lock_file_path(config)).context("cannot take the fork's lock")?;
    let checkpoint = checkpoints::create(namespace, id, None).await?;
    source::annotate(&mut spec, &checkpoint.name, &stats);

    let is_from_nerdctl = nerdctl::has_created(&container);
    let source = Source { containerd, namespace: key.namespace.as_str().into(), container, spec };
    let mut forked = Forked {
        checkpoint: checkpoint.name,
        clones: Vec::new(),
        errors: Vec::new(),
        warnings: checkpoint.warnings.into_iter().map(Warning::Shim).collect(),
    };
    for name in names {
        let started = if is_from_nerdctl {
            nerdctl::start_clone(&source, config, name).await
        } else {
            ctr::start_clone(&source, name).await
        };
        match started {
            Ok(id) => forked.clones.push(StartedClone { name: name.clone(), id }),
            Err(error) => forked.errors.push(error.context(format_args!("fork {name}"))),
        }
    }
    let shared = source::shared_bind_mounts(&source.spec, is_from_nerdctl.then_some(id), &stats);
    if !shared.is_empty() && !forked.clones.is_empty() {
        forked.warnings.push(Warning::SharedBindMounts(shared));
    }
    Ok(forked)
}
