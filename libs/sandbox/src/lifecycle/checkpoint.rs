//! Makes a checkpoint. The sandbox is left running, in standby or paused, as it was.

use std::time::Instant;

use super::{stop, suspend};
use crate::activity::WakeReason;
use crate::backend::Backend;
use crate::error::{Result, VmError};
use crate::log::Operation;
use crate::request::{CheckpointKind, CheckpointReport};
use crate::state::Parts;

pub(super) async fn checkpoint<B: Backend>(
    parts: &mut Parts<B>,
    kind: CheckpointKind,
) -> Result<CheckpointReport> {
    let log = match kind {
        CheckpointKind::Plain(_) => Operation::begin("checkpoint", "request"),
        CheckpointKind::Baked(_) => Operation::begin("bake", "request"),
        CheckpointKind::Archive(_) => Operation::begin("checkpoint", "containerd"),
    };
    match capture_and_commit(parts, kind).await {
        Ok(report) => log.checkpoint(&report.name).end(Ok(report)),
        failed => log.end(failed),
    }
}

async fn capture_and_commit<B: Backend>(
    parts: &mut Parts<B>,
    kind: CheckpointKind,
) -> Result<CheckpointReport> {
    parts.state.resources()?.0.check_checkpoint(&parts.containers, &kind)?;
    // Baking cleans a copy of the guest in a second VM. The sandbox's own guest is suspended meanwhile, so that the
    // two never need memory at the same time.
    let must_suspend = matches!(kind, CheckpointKind::Baked(_)) && parts.state.has_running_guest();
    let stopped_at = Instant::now();
    if must_suspend {
        suspend::suspend_briefly(parts, "bake", "bake").await?;
    }
    let (host, mut guest) = parts.state.resources()?;
    let capture = match host.capture(&mut parts.containers, guest.running(), kind).await {
        Ok(capture) => Ok(capture),
        Err(VmError::Recoverable(error)) => Err(error),
        Err(VmError::Fatal(error)) => return Err(stop::abort(parts, "make a checkpoint", error).await),
    };
    if must_suspend {
        suspend::wake(parts, WakeReason::Request).await?;
    }
    let stopped_for = stopped_at.elapsed();

    let (host, mut guest) = parts.state.resources()?;
    let mut report = host.commit(&mut parts.containers, guest.running(), capture?).await?;
    if must_suspend {
        report.stopped_for = stopped_for;
    }
    Ok(report)
}
