//! Saves a container's upper to its containerd snapshot. A kill always waits for a save.

use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

use crate::backend::{Backend, GuestRef, SaveCause};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::log::Operation;
use crate::state::Parts;

/// Saves the upper, and answers the snapshotter with one line. The line is empty unless the save failed.
pub(super) async fn save_for_snapshotter<B: Backend>(
    parts: &mut Parts<B>,
    container: &ContainerId,
    mut snapshotter: UnixStream,
) {
    // A container that has stopped in the meantime has saved its upper then, or has left a note that it could not.
    let is_living = parts.containers.get(container).is_some_and(|container| !container.has_stopped());
    let saved =
        if is_living { save_and_write_back(parts, container, SaveCause::Snapshotter).await } else { Ok(()) };
    let line = format!("{}\n", saved.err().map(|error| error.to_string()).unwrap_or_default());
    let _ = snapshotter.write_all(line.as_bytes()).await;
}

/// Saves the sandbox container's upper when its task ends, and returns whether that succeeded. No client waits for
/// this save, so a failure is left for the snapshotter to report at the next use of the containerd snapshot.
pub(super) async fn save_at_exit<B: Backend>(parts: &mut Parts<B>) -> bool {
    let Err(error) = save(parts, &ContainerId::Sandbox, SaveCause::Exit).await else {
        parts.containers.sandbox().upper.mark_saved();
        return true;
    };
    let note = if !parts.state.has_running_guest() {
        Error::Transition(format!("{error}; its snapshot is kept, and the next start continues that"))
    } else if parts.containers.sandbox().upper.is_kept_on_disk() {
        Error::Transition(format!("{error}; its disk is kept, and the next start has the files again"))
    } else {
        error
    };
    parts.containers.sandbox().upper.note_failure(&note.to_string());
    false
}

/// Makes a converted root filesystem current once its task has been paused, because clients then read it without
/// warning. The task stays paused if that fails.
pub(super) async fn save_at_pause<B: Backend>(parts: &mut Parts<B>) {
    if !parts.containers.is_pod() && parts.containers.sandbox().upper.written_back_to().is_some() {
        let _ = save_and_write_back(parts, &ContainerId::Sandbox, SaveCause::Pause).await;
    }
}

/// Writes the last saved files to a converted root filesystem, and logs any failure. The files stay saved.
pub(super) async fn write_back<B: Backend>(parts: &mut Parts<B>, cause: SaveCause) -> Result<()> {
    let written = parts.state.resources()?.0.write_back(&parts.containers, cause).await;
    written.inspect_err(|error| tracing::error!("{error}"))
}

async fn save_and_write_back<B: Backend>(
    parts: &mut Parts<B>,
    container: &ContainerId,
    cause: SaveCause,
) -> Result<()> {
    save(parts, container, cause).await?;
    write_back(parts, cause).await
}

async fn save<B: Backend>(parts: &mut Parts<B>, container: &ContainerId, cause: SaveCause) -> Result<()> {
    let (host, mut guest) = parts.state.resources()?;
    if matches!(&guest, GuestRef::Suspended(vm) if vm.saved.contains(container)) {
        return Ok(());
    }
    let cause_name = match cause {
        SaveCause::Snapshotter => "snapshotter",
        SaveCause::Pause => "pause",
        SaveCause::Exit => "exit",
    };
    let log = Operation::begin("save", cause_name).container(container);
    log.end(host.save_upper(&parts.containers, container, guest.running(), cause).await)?;
    if let GuestRef::Suspended(vm) = guest {
        vm.saved.insert(container.clone());
    }
    Ok(())
}
