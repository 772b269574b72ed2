//! Finds the containers that have run under Smolder, whether or not they have a task now.

use std::io;
use std::path::PathBuf;

use serde_json::Value;
use smolder_config::Config;
use smolder_config::names::{DOCKER_NAMESPACE, SNAPSHOTTER};
use smolder_containerd::Client;
use smolder_rootfs::{ConvertedRoot, Record};

use crate::error::Result;
use crate::key::Key;
use crate::names::Named;
use crate::spec;

/// A container, and where its saved files are.
#[derive(Clone)]
pub(crate) struct KnownContainer {
    pub key: Key,
    pub name: Option<String>,
    pub spec: Value,
    pub files: Files,
}

#[derive(Clone)]
pub(crate) enum Files {
    /// The files are in the containerd snapshot with this key, which Smolder's snapshotter has.
    Snapshot(Client, String),
    /// The root filesystem was converted, and has this directory.
    Converted(PathBuf),
}

impl Named for KnownContainer {
    fn id(&self) -> &str {
        self.key.id.as_str()
    }

    fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }
}

/// Lists the containers of a namespace that use Smolder's snapshotter, or that have run from a converted root filesystem.
pub(crate) async fn list(config: &Config, namespace: &str) -> Result<Vec<KnownContainer>> {
    let mut known = Vec::new();
    for (dir, Record { owner, .. }) in Record::list(config)? {
        let Some(key) = Key::new(&owner.namespace, &owner.id).filter(|_| owner.namespace == namespace) else {
            continue;
        };
        known.push(KnownContainer { key, name: owner.name, spec: owner.spec, files: Files::Converted(dir) });
    }
    // Docker never uses Smolder's snapshotter, and may run a containerd of its own.
    if namespace == DOCKER_NAMESPACE {
        return Ok(known);
    }
    let containerd = Client::new(config, namespace)?;
    for container in containerd.containers().await? {
        let Some(key) = Key::new(namespace, &container.id).filter(|_| container.snapshotter == SNAPSHOTTER)
        else {
            continue;
        };
        known.push(KnownContainer {
            key,
            name: container.name().map(Into::into),
            spec: spec::read(&container).unwrap_or_default(),
            files: Files::Snapshot(containerd.clone(), container.snapshot_key),
        });
    }
    Ok(known)
}

/// Finishes the write-backs that are due, and removes what was kept for removed containers and images of other snapshotters.
/// Returns a message for each container whose files on the host are still out of date. With `allows_stale`, other programs may read
/// those files from now on.
pub async fn tidy_converted(config: &Config, allows_stale: bool) -> Result<Vec<String>> {
    let failures = smolder_rootfs::write_back_stopped(config, allows_stale)?;
    for (dir, record) in
        Record::list(config)?.into_iter().filter(|(_, record)| record.needs_containerd_check())
    {
        if Client::new(config, &record.owner.namespace)?.container(&record.owner.id).await?.is_none()
            && let Some(root) = ConvertedRoot::open_stopped(config, &dir).map_err(io::Error::from)?
            && root.write_back().is_ok()
        {
            root.remove()?;
        }
    }
    smolder_rootfs::collect(config, true)?;
    Ok(failures)
}
