//! Ends a running VM: by suspending it to a snapshot, or by discarding it for another guest.

use smolder_proto::Flush;
use smolder_proto::request::Kind;
use smolder_vm_snapshot::files::SHARES;

use super::metadata::SuspendRecord;
use super::resources::HostResources;
use super::{resume, saves};
use crate::agent::GuestStats;
use crate::containers::{Containers, SaveIf, room_bytes};
use crate::error::{Context, Result, VmError};
use crate::id::ContainerId;
use crate::log::Operation;
use crate::status::METRIC_FILES;
use crate::vm::{SnapshotContext, Vm};

pub async fn suspend(
    resources: &mut HostResources,
    containers: &mut Containers,
    mut vm: Vm,
) -> Result<(), (Vm, VmError)> {
    containers.forget_departed_users().await;
    match write_snapshot(resources, containers, &mut vm).await {
        Ok(stats) => {
            tokio::join!(vm.end(), resources.successor.end(&resources.host));
            resources.snapshot.compact().await;
            resume::request_standby_save(resources);
            containers.record_stats(&resources.env.status, &ContainerId::Sandbox, stats);
            Ok(())
        }
        Err(error) => {
            if let VmError::Recoverable(_) = error {
                release_traffic_after_snapshot(resources, &vm).await;
            }
            Err((vm, error))
        }
    }
}

async fn write_snapshot(
    resources: &mut HostResources,
    containers: &Containers,
    vm: &mut Vm,
) -> Result<GuestStats, VmError> {
    resources.finish_paging().await?;
    resources.network.finish_probes_and_hold_traffic(&resources.host).await?;
    // A pod leaves no record, because kubelet never starts a sandbox twice.
    let record = (!containers.is_pod()).then(|| SuspendRecord::new(resources, containers));
    let timeout = resources.spec.config.timeouts.snapshot.0;
    let shares_state = resources.snapshot.dir().path(SHARES);
    let reserve = resources.snapshot.reserve().clone();
    let save_changes = saves::save_all(resources, containers, SaveIf::Changed);
    let encode_record = async {
        let Some(record) = record else { return Ok(None) };
        if let Some(server) = &mut resources.file_server {
            server.save_state(shares_state, room_bytes(&reserve), timeout).await?;
        }
        serde_json::to_vec(&record).map(Some).context("describe the snapshot")
    };
    let save = async |may_have_changes: bool| {
        // Dirty pages are written now, because the next pod's guest starts without its shares.
        if containers.is_resumable()
            && let Err(error) = resources.agent.with_timeout(timeout).flush_shares().await
        {
            tracing::error!("what was stored to mappings of its volumes' files may be lost: {error}");
        }
        // A wake invalidates the snapshot, so the files are saved now. If that fails, the sandbox sleeps anyway, and the
        // guest asks for another save when it wakes.
        if may_have_changes {
            let log = Operation::begin("save", "sleep");
            match save_changes.await {
                Ok(false) => {}
                saved => drop(log.end(saved)),
            }
        }
    };
    let context = SnapshotContext {
        snapshot: &mut resources.snapshot,
        host: &resources.host,
        agent: &resources.agent,
        timeout,
    };
    vm.suspend(context, &METRIC_FILES, save, encode_record).await
}

/// Lets the held traffic reach a VM that runs on after a snapshot, whether or not that succeeded.
pub async fn release_traffic_after_snapshot(resources: &mut HostResources, vm: &Vm) {
    if vm.firecracker().misses_received_frames() {
        resources.network.flush_rx_ring();
    }
    resources.network.release_traffic().await;
}

/// Kills a guest that is to be replaced, and holds its traffic for the next guest.
pub async fn discard(resources: &mut HostResources, guest: Option<Vm>) -> Result<()> {
    let was_running = guest.is_some();
    if let Some(vm) = guest {
        vm.give_way_to(&mut resources.successor);
    }
    // The old file server holds the locks that the next one has to take.
    let end_file_server = async {
        if let Some(server) = resources.file_server.take() {
            server.end().await;
        }
    };
    let hold_traffic =
        async { if was_running { resources.network.hold_traffic(&resources.host).await } else { Ok(()) } };
    let ((), held) = tokio::join!(end_file_server, hold_traffic);
    held
}

/// Has a running guest write out its staged directories' pages and its disks before it is ended. A suspended guest did
/// that when it was suspended.
pub async fn flush_disks(resources: &HostResources) {
    if !resources.storage.staged.paths().is_empty()
        && let Err(error) = resources.agent.flush_staged().await
    {
        tracing::error!("what was stored to mappings of its staged files may be lost: {error}");
    }
    if !resources.storage.disks.outlive_task() {
        return;
    }
    let frozen = resources.agent.freeze().await;
    let flushed = resources.with_file_timeout(&resources.agent).execute(Kind::Flush(Flush {})).await;
    if let Err(error) = flushed.and(frozen) {
        tracing::error!("what was not synced to its disks may be lost: {error}");
    }
}
