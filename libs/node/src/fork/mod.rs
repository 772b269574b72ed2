//! Forks a sandbox: makes a checkpoint, and starts new containers from it.
//!
//! A clone is an ordinary container with its source's spec and the annotation `smolder.from`. It is created in
//! such a way that the client which created the source can manage the clone too.

mod ctr;
mod docker;
mod nerdctl;
mod source;

use serde_json::Value;
use smolder_config::Config;
use smolder_config::names::DOCKER_NAMESPACE;
use smolder_containerd::Client;

use self::source::Source;
use crate::error::{Context, Error, Result, require_root};
use crate::key::Key;
use crate::locks::{LockSet, lock_file_path};
use crate::namespace::Namespace;
use crate::sandbox::{Sandbox, Stats};
use crate::warning::Warning;
use crate::{checkpoints, containers, spec};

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

/// The client that created a fork's source, and that therefore creates the clones.
enum Creator {
    Ctr(Source),
    Nerdctl(Source),
    Docker(docker::Source),
}

impl Creator {
    /// Returns the creator of a sandbox, and the sandbox's spec.
    async fn of(config: &Config, key: &Key) -> Result<(Self, Value)> {
        let missing = || Error::NotFound("containerd has no such container".into());
        if key.namespace.as_str() == DOCKER_NAMESPACE {
            let known =
                containers::list(config, DOCKER_NAMESPACE).await?.into_iter().find(|known| known.key == *key);
            return Ok((
                Self::Docker(docker::Source::inspect(key.id.as_str()).await?),
                known.ok_or_else(missing)?.spec,
            ));
        }
        let containerd = Client::new(config, key.namespace.as_str())?;
        let container = containerd.container(key.id.as_str()).await?.ok_or_else(missing)?;
        let spec = source::linux_spec(&container)?;
        if spec::is_in_pod(&spec) {
            return Err(Error::precondition(
                "only Kubernetes makes pods: run `smolder checkpoint`, and give new pods the annotation smolder.from",
            ));
        }
        if container.snapshot_key.is_empty() {
            return Err(Error::precondition(
                "its root filesystem is a directory, which its clones could not all write to",
            ));
        }
        let containerd = containerd.with_snapshotter(&container.snapshotter);
        let source =
            Source { containerd, namespace: key.namespace.as_str().into(), container, spec: spec.clone() };
        Ok((
            if nerdctl::has_created(&source.container) { Self::Nerdctl(source) } else { Self::Ctr(source) },
            spec,
        ))
    }

    /// Makes the clones start from `checkpoint`.
    fn annotate(&mut self, checkpoint: &str, stats: &Stats) {
        let annotations = match self {
            Self::Ctr(source) | Self::Nerdctl(source) => &mut source.spec["annotations"],
            Self::Docker(source) => source.annotations_mut(),
        };
        source::annotate(annotations, checkpoint, stats);
    }

    /// Creates and starts a clone, and returns its ID.
    async fn start_clone(&self, config: &Config, name: &str) -> Result<String> {
        match self {
            Self::Ctr(source) => ctr::start_clone(source, name).await,
            Self::Nerdctl(source) => nerdctl::start_clone(source, config, name).await,
            Self::Docker(source) => source.start_clone(name).await,
        }
    }
}

/// Starts one clone of `sandbox` for each name. A clone that fails stops no other, and leaves nothing behind.
pub async fn fork(namespace: &Namespace<'_>, sandbox: &str, names: &[String]) -> Result<Forked> {
    let Sandbox { key, stats, .. } = namespace.describe(sandbox).await?;
    require_root()?;
    let config = namespace.config();
    let id = key.id.as_str();
    let (mut creator, spec) = Creator::of(config, &key).await?;
    source::check_mount_sources(&spec)?;

    // Until the clones' specs name the checkpoint, only this lock keeps it from being pruned.
    let mut locks = LockSet::default();
    locks.add_fork(key.namespace.as_str(), id);
    let _guard = locks.acquire(&lock_file_path(config)).context("cannot take the fork's lock")?;
    let checkpoint = checkpoints::create(namespace, id, None).await?;
    creator.annotate(&checkpoint.name, &stats);

    let mut forked = Forked {
        checkpoint: checkpoint.name,
        clones: Vec::new(),
        errors: Vec::new(),
        warnings: checkpoint.warnings.into_iter().map(Warning::Shim).collect(),
    };
    for name in names {
        match creator.start_clone(config, name).await {
            Ok(id) => forked.clones.push(StartedClone { name: name.clone(), id }),
            Err(error) => forked.errors.push(error.context(format_args!("fork {name}"))),
        }
    }
    let has_private_files = !matches!(creator, Creator::Ctr(_));
    let shared = source::shared_bind_mounts(&spec, has_private_files.then_some(id), &stats);
    if !shared.is_empty() && !forked.clones.is_empty() {
        forked.warnings.push(Warning::SharedBindMounts(shared));
    }
    Ok(forked)
}
