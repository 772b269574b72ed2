//! Brings a container's task into a state, from whichever state it is in.
//!
//! Each operation can be repeated, so a caller that has crashed half way finishes its work by calling again.

use smolder_containerd::{Client, Container, TaskStatus};
use tonic::Code;

use crate::error::{Error, Result};

/// Makes the task run. A sandbox that is stored on disk continues where it slept.
pub async fn run(containerd: &Client, container: &Container) -> Result<()> {
    let id = &container.id;
    match containerd.task_status(id).await? {
        Some(TaskStatus::Running) => return Ok(()),
        Some(TaskStatus::Paused | TaskStatus::Pausing) => return Ok(containerd.resume_task(id).await?),
        Some(TaskStatus::Created) => return Ok(containerd.start_task(id).await?),
        Some(TaskStatus::Stopped | TaskStatus::Unknown) => containerd.delete_task(id).await?,
        None => {}
    }
    let mounts =
        containerd.with_snapshotter(&container.snapshotter).snapshot_mounts(&container.snapshot_key).await?;
    containerd.create_task(id, mounts).await.map_err(explain_create_error)?;
    Ok(containerd.start_task(id).await?)
}

/// Pauses the task, if it runs.
pub async fn pause(containerd: &Client, id: &str) -> Result<()> {
    if containerd.task_status(id).await? == Some(TaskStatus::Running) {
        containerd.pause_task(id).await?;
    }
    Ok(())
}

/// Kills and deletes the task, if there is one. The container keeps its files.
pub async fn stop(containerd: &Client, id: &str) -> Result<()> {
    containerd.kill_task(id).await?;
    ignore_not_found(containerd.delete_task(id).await)
}

/// Removes a container with its task and its files.
pub async fn remove(containerd: &Client, container: &Container) -> Result<()> {
    stop(containerd, &container.id).await?;
    let snapshotter = containerd.with_snapshotter(&container.snapshotter);
    ignore_not_found(snapshotter.remove_snapshot(&container.snapshot_key).await)?;
    ignore_not_found(containerd.delete_container(&container.id).await)
}

/// containerd keeps the bundle of an interrupted Create until that shim has ended, and has no error code for this case.
fn explain_create_error(error: smolder_containerd::Error) -> Error {
    let message = error.to_string();
    if message.contains("mkdir ") && message.ends_with("file exists") {
        return Error::Unavailable("containerd is still cleaning up after an interrupted start".into());
    }
    error.into()
}

fn ignore_not_found(outcome: smolder_containerd::Result<()>) -> Result<()> {
    match outcome {
        Err(error) if error.code() != Code::NotFound => Err(error.into()),
        _ => Ok(()),
    }
}
