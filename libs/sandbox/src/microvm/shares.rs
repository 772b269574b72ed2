//! Decides which shares a sandbox has, and starts the file server for them.

use std::fs::File;
use std::path::PathBuf;
use std::time::Duration;

use smolder_vm_snapshot::files::SHARES;

use super::resources::HostResources;
use crate::containers::Containers;
use crate::error::{Context, Error, Result};
use crate::shares::{FileServer, ShareSet};
use crate::spec::Share;
use crate::storage::host_rules;
use crate::task::{blocking, with_timeout};

/// Whether a file server serves a guest that has used one before.
#[derive(Clone, Copy, PartialEq)]
pub enum Guest {
    New,
    /// The server continues from the state that is stored with the guest's snapshot.
    Restored,
    /// Like [`Self::Restored`], but a failure would end the task. So a deleted file that its mount has no room for is dropped. The
    /// checkpoint still has that file, for another rollback.
    RolledBack,
}

/// Starts the file server, if the sandbox needs one.
pub async fn start_file_server(
    resources: &mut HostResources,
    containers: &Containers,
    guest: Guest,
) -> Result<()> {
    let fixed = fixed_shares(containers, &resources.bind_mounts)?;
    let drives = resources.storage.drives.shares();
    let state = resources.snapshot.dir().path(SHARES);
    // A guest with no bind mounts has a stored state only if it has had a drive.
    let has_state = guest != Guest::New && (containers.is_pod() || !fixed.is_empty() || state.exists());
    if !containers.is_pod() && fixed.is_empty() && drives.is_empty() && !has_state {
        return Ok(());
    }
    let state =
        has_state.then(|| File::open(state)).transpose().context("open the state of its bind mounts")?;
    let mut removable = vec![(0, drives), (0, resources.storage.staged.pod_shares().to_vec())];
    let pod_containers = containers.living_pod_containers();
    removable
        .extend(pod_containers.map(|(_, container)| (container.agent.container(), container.shares.clone())));
    let (postponed, next_number) =
        resources.resume.as_ref().map(|resume| resume.held.postponed_shares()).unwrap_or_default();
    let shares = ShareSet {
        fixed,
        removable,
        postponed,
        next_number,
        drops_files_when_full: guest == Guest::RolledBack,
    };
    launch(resources, containers, shares, state).await
}

/// Returns the file server, which is started with no shares if the sandbox has had none so far.
pub async fn file_server<'a>(
    resources: &'a mut HostResources,
    containers: &Containers,
) -> Result<&'a mut FileServer> {
    if resources.file_server.is_none() {
        launch(resources, containers, ShareSet::default(), None).await?;
    }
    Ok(resources.file_server.as_mut().expect("it has just been started"))
}

async fn launch(
    resources: &mut HostResources,
    containers: &Containers,
    shares: ShareSet,
    state: Option<File>,
) -> Result<()> {
    let timeout = resources.spec.config.timeouts.snapshot.0;
    let started = FileServer::start(shares, state, &resources.host, &resources.agent, &resources.egress);
    resources.file_server = Some(with_timeout(timeout, "opening the bind mounts", started).await?);
    if resources.storage.config.get().gates.is_empty() {
        Ok(())
    } else {
        apply_path_rules(resources, containers).await
    }
}

/// Has the file server enforce the container's gates on the host's files.
pub async fn apply_path_rules(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    resources.storage.denials.note_gates();
    let rules = host_rules(resources.storage.config.get(), &all_shares(resources, containers)?);
    match &mut resources.file_server {
        Some(server) => server.set_path_rules(&rules).await,
        None => Ok(()),
    }
}

/// Returns the sandbox container's shares in the order of `destinations`, which are a guest's bind mounts. This fails
/// if the container has other bind mounts than that guest.
pub fn fixed_shares(containers: &Containers, destinations: &[PathBuf]) -> Result<Vec<Share>> {
    let shares = &containers.sandbox().shares;
    let mismatch = || {
        let now: Vec<_> = shares.iter().map(|(_, share)| &share.destination).collect();
        Error::Invalid(format!("it is for other mounts: it has {destinations:?}, and now there are {now:?}"))
    };
    let mut unused: Vec<_> = shares.iter().map(|(_, share)| share).collect();
    let mut ordered = Vec::new();
    for destination in destinations {
        let index = unused.iter().position(|share| share.destination == *destination).ok_or_else(mismatch)?;
        ordered.push(unused.remove(index).clone());
    }
    if unused.is_empty() { Ok(ordered) } else { Err(mismatch()) }
}

/// Returns every share of the sandbox, with its number.
pub fn all_shares(resources: &HostResources, containers: &Containers) -> Result<Vec<(usize, Share)>> {
    let fixed = fixed_shares(containers, &resources.bind_mounts)?.into_iter().enumerate();
    let of_pod = containers.living_pod_containers().flat_map(|(_, container)| container.shares.clone());
    Ok(fixed.chain(of_pod).chain(resources.storage.drives.shares()).collect())
}

/// Checks that a new file server could open the containers' bind mounts, before the old guest is given up.
pub fn check_sources(containers: &Containers, timeout: Duration) -> impl Future<Output = Result<()>> + use<> {
    let shares: Vec<_> = containers.living().flat_map(|(_, container)| container.shares.clone()).collect();
    async move {
        if shares.is_empty() {
            return Ok(());
        }
        let check = blocking(move || {
            shares.iter().try_for_each(|(_, share)| {
                let action = format_args!("share {:?} again, so nothing is rolled back", share.source);
                share.open().map(drop).context(action)
            })
        });
        with_timeout(timeout, "opening a bind mount's source", check).await
    }
}
