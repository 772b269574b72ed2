//! Starts a Firecracker process, loads a snapshot into it, and waits for the guest agent.

use smolder_firecracker::models::{MemoryBackend, SnapshotLoadParams, VmState};
use smolder_firecracker::{Version, check_clock_advances};
use smolder_vm_snapshot::files::STATE;
use tokio::net::UnixListener;

use super::rates::Limited;
use super::vmm::{JailedProcess, Launch, Vmm};
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::task::BoxFuture;
use crate::time::Timings;

/// Returns a VMM whose guest runs and is connected to `agent`. `before_running` runs between the load and the guest's
/// first instruction.
pub(super) async fn load(
    launch: Launch<'_>,
    started: Option<JailedProcess>,
    (version, memory): (Version, MemoryBackend<'_>),
    before_running: Option<BoxFuture<Result<()>>>,
    agent: &AgentClient,
    timings: &mut Timings,
) -> Result<Vmm> {
    let params = || SnapshotLoadParams::new(version, STATE, memory).resuming(before_running.is_none());
    let advances_clock = version.has_clock_realtime() && check_clock_advances().is_ok();
    let (mut vmm, listener) =
        match launch_and_load(launch, started, params().advancing_clock(advances_clock), timings).await {
            // Firecracker refuses to advance the clock of a snapshot whose host could not record its own time. The error
            // has no code that gives this cause, so the snapshot is loaded again without advancing the clock.
            Err(error) if advances_clock => {
                let loaded = launch_and_load(launch, None, params(), timings).await?;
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
    Ok(vmm)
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
        vmm.api().load_snapshot(params).await?;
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
