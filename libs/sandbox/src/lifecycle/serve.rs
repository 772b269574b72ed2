//! Requests that need the sandbox to themselves, but leave it in the state that it was in. A kill cancels them.

use oci_spec::runtime::LinuxResources;

use super::suspend;
use crate::activity::WakeReason;
use crate::backend::{Backend, Resized};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::request::{NewSizes, Response, StorageRequest};
use crate::state::Parts;

pub(super) async fn update_limits<B: Backend>(
    parts: &mut Parts<B>,
    container: &ContainerId,
    resources: &LinuxResources,
) -> Result<()> {
    let (host, guest) = parts.state.resources()?;
    let updated = host.update_limits(&mut parts.containers, container, guest, resources);
    let resized = parts.env.cancellation.run(updated).await?;
    finish_resize(parts, resized).await
}

pub(super) async fn storage<B: Backend>(parts: &mut Parts<B>, request: StorageRequest) -> Result<Response> {
    let counts_as_activity = !matches!(request, StorageRequest::ListDenials);
    let (host, mut guest) = parts.state.resources()?;
    let served = host.serve_storage(&mut parts.containers, guest.running(), request);
    let response = parts.env.cancellation.run(served).await;
    if counts_as_activity {
        parts.state.restart_idle_time();
    }
    response
}

pub(super) async fn read_suspended_log<B: Backend>(parts: &mut Parts<B>) -> Result<Vec<u8>> {
    let (host, _) = parts.state.resources()?;
    parts.env.cancellation.run(host.read_suspended_log()).await
}

pub(super) async fn resize<B: Backend>(parts: &mut Parts<B>, sizes: &NewSizes) -> Result<()> {
    let resized = resize_running(parts, sizes).await?;
    finish_resize(parts, resized).await
}

async fn finish_resize<B: Backend>(parts: &mut Parts<B>, resized: Resized) -> Result<()> {
    if resized == Resized::NeedsRestore {
        suspend::suspend_briefly(parts, "resize", "finish the resize").await?;
        suspend::wake(parts, WakeReason::Request).await?;
        resize_running(parts, &NewSizes::default()).await?;
    }
    Ok(())
}

async fn resize_running<B: Backend>(parts: &mut Parts<B>, sizes: &NewSizes) -> Result<Resized> {
    let (host, mut guest) = parts.state.resources()?;
    let guest = guest.running().ok_or_else(Error::finished)?;
    parts.env.cancellation.run(host.resize(&mut parts.containers, guest, sizes)).await
}
