//! Sets gates and collects their denials. The guest's kernel enforces the gates on the guest's own filesystems, and
//! the file server enforces them on the host's.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use smolder_config::container_path;
use smolder_fuse::gates::Denial;
use smolder_proto::{Gates, Refusal};
use smolder_store::{Access, Gate};

use super::inspect::inspect_suspended;
use super::resources::HostResources;
use super::shares::{all_shares, apply_path_rules};
use crate::agent::AgentClient;
use crate::containers::Containers;
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::spec::Share;
use crate::storage::{gate_message, nearest_gate};

const MAX_GATES: usize = 256;

/// Applies the configured gates in the guest and on the host. The containers must be frozen, or not started yet.
pub async fn apply(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    let mount_points: Vec<_> =
        all_shares(resources, containers)?.into_iter().map(|(_, share)| share.destination).collect();
    let gates = resources.storage.config.get().gates.clone();
    let request = Gates {
        gates: gates.iter().map(gate_message).collect(),
        places: mount_points.iter().map(|path| path.to_string_lossy().into()).collect(),
    };
    let mut aliases = Vec::new();
    for agent in gated_containers(resources, containers, &resources.agent) {
        for (typed, resolved) in mount_points.iter().zip(agent.set_gates(request.clone()).await?) {
            aliases.extend(
                path_from_guest(&resolved)
                    .ok()
                    .filter(|path| path != typed)
                    .map(|path| (typed.clone(), path)),
            );
        }
    }
    resources.storage.gates.set(gates);
    resources.storage.config.update(|config| config.aliases = aliases).await?;
    apply_path_rules(resources, containers).await
}

/// Gives a new container the gates of the checkpoint that it starts from, unless it has gates of its own.
pub async fn inherit(resources: &mut HostResources, gates: &[Gate]) -> Result<()> {
    if gates.len() > MAX_GATES || gates.iter().any(|gate| container_path(&gate.path).is_err()) {
        return Err(Error::invalid("the checkpoint's gates are damaged"));
    }
    if resources.storage.config.get().gates.is_empty() {
        resources.storage.config.update(|config| config.gates = gates.into()).await?;
    }
    Ok(())
}

/// Sets one gate, and returns it with the symbolic links in its path resolved. After a failure the gates are as they
/// were.
pub async fn set(
    resources: &mut HostResources,
    containers: &Containers,
    request: smolder_proto::Gate,
) -> Result<smolder_proto::Gate> {
    let access = match smolder_proto::Access::try_from(request.access).map_err(Error::invalid)? {
        smolder_proto::Access::Allow => Access::Allow,
        smolder_proto::Access::ReadOnly => Access::ReadOnly,
        smolder_proto::Access::Deny => Access::Deny,
    };
    let typed = container_path(&request.path).map_err(Error::Invalid)?;
    let agent = &containers.workload()?.1.agent;
    let before = resources.storage.config.get().gates.clone();
    let set = async {
        // An existing gate can be changed even if its path no longer resolves.
        let is_gated = before.iter().any(|gate| gate.path == typed);
        let path = if is_gated { typed } else { path_from_guest(&agent.resolve(request.path).await?)? };
        let gate = Gate { path, access };
        let gates = with_gate(before.clone(), &gate)?;
        resources.storage.config.update(|config| config.gates = gates).await?;
        if let Err(error) = apply(resources, containers).await {
            let _ = resources.storage.config.update(|config| config.gates = before).await;
            let _ = apply(resources, containers).await;
            return Err(error);
        }
        Ok(gate_message(&gate))
    };
    agent.while_frozen(set).await
}

fn with_gate(mut gates: Vec<Gate>, new: &Gate) -> Result<Vec<Gate>> {
    gates.retain(|gate| gate.path != new.path);
    // A gate that allows is kept only as an exception to another gate above it.
    let is_restricted_above =
        nearest_gate(&gates, &new.path).is_some_and(|above| above.access != Access::Allow);
    if new.access != Access::Allow || is_restricted_above {
        gates.push(new.clone());
    }
    if gates.len() > MAX_GATES {
        return Err(Error::Limit("a sandbox can have 256 gates"));
    }
    gates.sort_by(|a, b| a.path.cmp(&b.path));
    Ok(gates)
}

/// Adds what the file server and the guest have denied to the sandbox's log. A suspended guest is not woken.
pub async fn collect_denials(
    resources: &mut HostResources,
    containers: &Containers,
    is_running: bool,
) -> Result<()> {
    if !resources.storage.denials.has_had_gates() && resources.storage.config.get().gates.is_empty() {
        return Ok(());
    }
    let shares = all_shares(resources, containers)?;
    if let Some(server) = &mut resources.file_server {
        let gates = &resources.storage.config.get().gates;
        let denials = server.take_denials().await?.into_iter();
        resources
            .storage
            .denials
            .add(denials.filter_map(|denial| describe_host_denial(denial, &shares, gates)));
    }
    let mut from_guest = Vec::new();
    let mut ask = async |guest: &AgentClient| {
        for agent in gated_containers(resources, containers, guest) {
            from_guest.push(agent.take_denials().await?);
        }
        Ok(())
    };
    let asked =
        if is_running { ask(&resources.agent).await } else { inspect_suspended(resources, ask).await };
    // What one container has reported is kept even if another fails, since a guest reports each denial only once.
    from_guest.into_iter().for_each(|denials| resources.storage.denials.add_from_guest(denials));
    asked
}

/// Translates a denial by the file server to the container's paths. Returns `None` if its share is gone.
fn describe_host_denial(denial: Denial, shares: &[(usize, Share)], gates: &[Gate]) -> Option<Refusal> {
    let path = shares.iter().find_map(|(number, share)| {
        Some(share.destination.join(denial.path.strip_prefix(number.to_string()).ok()?))
    })?;
    let gate = nearest_gate(gates, &path).map_or(&*path, |gate| &gate.path);
    let within_gate =
        path.strip_prefix(gate).ok().map(|rest| rest.as_os_str()).filter(|rest| !rest.is_empty());
    Some(Refusal {
        unix_nanos: denial.unix_nanos,
        operation: denial.operation,
        gate: gate.as_os_str().as_bytes().into(),
        name: within_gate.or(path.file_name()).map_or(&[][..], OsStr::as_bytes).into(),
        program: Vec::new(),
        by_host: true,
    })
}

/// Returns a client of `guest` for each container that gates apply to. That leaves out a pod's sandbox container,
/// which only holds the namespaces.
fn gated_containers(
    resources: &HostResources,
    containers: &Containers,
    guest: &AgentClient,
) -> Vec<AgentClient> {
    // The first gate has the guest's kernel parse its own type information, which can take as long as a boot.
    let guest = guest.with_timeout(resources.spec.config.timeouts.boot.0);
    let gated = containers.living().filter(|(id, _)| !containers.is_pod() || **id != ContainerId::Sandbox);
    gated.map(|(_, container)| guest.for_container(container.agent.container())).collect()
}

fn path_from_guest(bytes: &[u8]) -> Result<PathBuf> {
    let text =
        str::from_utf8(bytes).map_err(|_| Error::invalid("the path leads to one that is not UTF-8"))?;
    container_path(text).map_err(Error::Invalid)
}
