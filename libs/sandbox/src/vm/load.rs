//! Starts a Firecracker process, loads a snapshot into it, and waits for the guest agent.

use smolder_firecracker::models::{MemoryBackend, SnapshotLoadParams, VmState};
use smolder_firecracker::{Version, check_clock_advances};
use smolder_vm_snapshot::files::STATE;
use tokio::net::UnixListener;

use super::rates::Limited;
use super::vmm::{JailedProcess, Launch, Purpose, SHARED_MEMORY, Vmm};
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::task::BoxFuture;
use crate::time::Timings;

/// A VMM whose guest runs.
pub(super) struct Loaded {
    pub vmm: Vmm,
    /// Whether the VMM has mapped the shared memory, and not the snapshot's own.
    pub is_shared: bool,
}

/// Returns once the guest is connected to `agent`. `before_running` runs between the load and the guest's first instruction. If shared
/// memory cannot be loaded, this loads `memory` instead.
pub(super) async fn load(
    launch: Launch<'_>,
    mut started: Option<JailedProcess>,
    (version, memory): (Version, MemoryBackend<'_>),
    before_running: Option<BoxFuture<Result<()>>>,
    agent: &AgentClient,
    timings: &mut Timings,
) -> Result<Loaded> {
    let resumes = before_running.is_none();
    let mut attempt = async |purpose, advances_clock| {
        let is_shared = matches!(purpose, Purpose::LoadShared(_));
        let memory = if is_shared { MemoryBackend::File(SHARED_MEMORY) } else { memory };
        let params = SnapshotLoadParams::new(version, STATE, memory).resuming(resumes);
        let launch = Launch { purpose, ..launch };
        let loaded = launch_and_load(launch, started.take(), params.advancing_clock(advances_clock), timings);
        loaded.await.map(|(vmm, listener)| (vmm, listener, is_shared))
    };
    let advances_clock = version.has_clock_realtime() && check_clock_advances().is_ok();
    let mut loaded = attempt(launch.purpose, advances_clock).await;
    if let (Err(error), Purpose::LoadShared(_)) = (&loaded, launch.purpose) {
        tracing::warn!("the guest wakes without sharing its unchanged memory: {error}");
        loaded = attempt(Purpose::Load, advances_clock).await;
    }
    let (mut vmm, listener, is_shared) = match loaded {
        // Firecracker refuses to advance the clock of a snapshot whose host could not record its own time. The error
        // has no code that gives this cause, so the snapshot is loaded again without advancing the clock.
        Err(error) if advances_clock => {
            let loaded = attempt(Purpose::Load, false).await?;
            tracing::warn!("the guest's timers are late by the length of its sleep: {error}");
            loaded
        }
        loaded => loaded?,
    };
    let connect = async {
        if let Some(before_running) = before_running {
            before_running.await?;
            vmm.api().set_state(VmState::Resumed).await?;
        }
        timings.end_step("load");
        vmm.accept_agent(&listener, agent.extended_timeout()).await
    };
    match connect.await {
        Ok(connection) => agent.attach(connection),
        Err(error) => return Err(explain(vmm, launch, error).await),
    }
    timings.end_step("connect");
    Ok(Loaded { vmm, is_shared })
}

/// Returns the VMM, and the listener to which its guest agent will connect.
async fn launch_and_load(
    launch: Launch<'_>,
    started: Option<JailedProcess>,
    params: SnapshotLoadParams<'_>,
    timings: &mut Timings,
) -> Result<(Vmm, UnixListener)> {
    let mut vmm = Vmm::launch(launch, started).await?;
    timings.end_step("spawn");
    let load = async {
        let listener = vmm.listen_for_agent()?;
        vmm.load_snapshot(params, launch.purpose).await?;
        vmm.throttle().set(Limited::Network).await?;
        Ok(listener)
    };
    match load.await {
        Ok(listener) => Ok((vmm, listener)),
        Err(error) => Err(explain(vmm, launch, error).await),
    }
}

/// Ends the VMM after `error`. Firecracker notices a damaged snapshot but does not name the file, so this does.
async fn explain(vmm: Vmm, launch: Launch<'_>, error: Error) -> Error {
    let error = vmm.end_after(error).await;
    launch.programs.check_state().context("use the snapshot").err().unwrap_or(error)
}
