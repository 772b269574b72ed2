//! The transitions: the work that has a sandbox to itself.
//!
//! A transition takes the state and the containers, and leaves the next state in their place whether it succeeds or
//! fails. It may have waited for other jobs since it was admitted, so it fails cleanly if the task has stopped.
//!
//! A kill never interrupts a transition from outside, because a guest that is half suspended or half restored would
//! lose its files. Instead, each step that can be given up runs under the sandbox's
//! [`Cancellation`](crate::task::Cancellation), and a kill waits only for the other steps, which have timeouts.

mod checkpoint;
mod create;
mod pod;
mod replace;
mod restore;
mod resume;
mod save;
mod serve;
mod stop;
mod suspend;

use oci_spec::runtime::LinuxResources;
use tokio::net::UnixStream;

pub(crate) use self::stop::Stop;
use crate::activity::WakeReason;
use crate::backend::Backend;
use crate::containers::Container;
use crate::error::Result;
use crate::id::ContainerId;
use crate::request::{CheckpointKind, CreateRequest, NetworkChange, NewSizes, Response, StorageRequest};
use crate::standby::Observation;
use crate::state::Parts;
use crate::status::Phase;

pub(crate) enum Transition<B: Backend> {
    Create(Box<CreateRequest>),
    /// Starts a container's init process. A pod container may start from a checkpoint.
    Start(ContainerId, Option<B::Checkpoint>),
    Pause,
    /// Goes into standby because a client has asked for it.
    Standby,
    /// Goes into standby because the sandbox has been found idle.
    IdleStandby(Observation),
    /// Wakes the guest for a client, which learns of a failure.
    Wake(WakeReason),
    /// Wakes the guest for a packet or other activity.
    WakeOnActivity(WakeReason),
    Checkpoint(CheckpointKind),
    Rollback(String, B::Checkpoint),
    Reset,
    Resize(NewSizes),
    UpdateLimits(ContainerId, Box<LinuxResources>),
    Storage(StorageRequest),
    ChangeNetwork(NetworkChange),
    ReadSuspendedLog,
    /// Saves a container's upper, and tells the snapshotter on this connection.
    Save(ContainerId, UnixStream),
    AddContainer(ContainerId, Box<Container>),
    /// Stops a pod container, whose init process has exited with this status.
    StopContainer(ContainerId, u32),
    /// Freezes a pod container for the next pod, and reports this exit status for it.
    HoldContainer(ContainerId, u32),
    /// Stores a pod in standby, so that the next pod can continue it after a crash of the host.
    SaveStandbyState,
    Stop(Stop),
    /// Releases the resources of a sandbox that has stopped.
    Release,
    /// Deletes a container's task. The sandbox container must have stopped.
    Delete(ContainerId),
}

impl<B: Backend> Transition<B> {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Create(_) | Self::AddContainer(..) => "create",
            Self::Start(..) => "start",
            Self::Pause => "pause",
            Self::Standby | Self::IdleStandby(_) => "standby",
            Self::Wake(_) | Self::WakeOnActivity(_) => "wake",
            Self::Checkpoint(_) => "checkpoint",
            Self::Rollback(..) => "rollback",
            Self::Reset => "reset",
            Self::Resize(_) => "resize",
            Self::UpdateLimits(..) => "update",
            Self::Storage(_) => "storage",
            Self::ChangeNetwork(_) => "network",
            Self::ReadSuspendedLog => "console",
            Self::Save(..) | Self::SaveStandbyState => "save",
            Self::StopContainer(..) | Self::HoldContainer(..) | Self::Stop(_) => "stop",
            Self::Release => "release",
            Self::Delete(_) => "delete",
        }
    }

    /// Returns the phase that clients see while this transition runs, given the phase that it begins in.
    pub fn shown_as(&self, from: Phase) -> Phase {
        match (self, from) {
            (Self::Pause, Phase::Running) => Phase::Pausing,
            _ => from,
        }
    }

    pub async fn run(self, parts: &mut Parts<B>) -> Result<Response> {
        match self {
            Self::Create(request) => create::create(parts, request).await?,
            Self::Start(container, checkpoint) => create::start(parts, &container, checkpoint).await?,
            Self::Pause => suspend::pause(parts).await?,
            Self::Standby => suspend::standby_on_request(parts).await?,
            Self::IdleStandby(observation) => suspend::standby_when_idle(parts, observation).await?,
            Self::Wake(reason) => suspend::wake(parts, reason).await?,
            Self::WakeOnActivity(reason) => suspend::wake_on_activity(parts, reason).await?,
            Self::Checkpoint(kind) => {
                return checkpoint::checkpoint(parts, kind).await.map(Response::Checkpoint);
            }
            Self::Rollback(name, checkpoint) => {
                return replace::roll_back(parts, &name, checkpoint).await.map(Response::Rollback);
            }
            Self::Reset => replace::reset(parts).await?,
            Self::Resize(sizes) => serve::resize(parts, &sizes).await?,
            Self::UpdateLimits(container, limits) => serve::update_limits(parts, &container, &limits).await?,
            Self::Storage(request) => return serve::storage(parts, request).await,
            Self::ChangeNetwork(change) => parts.state.resources()?.0.change_network(change).await?,
            Self::ReadSuspendedLog => return serve::read_suspended_log(parts).await.map(Response::Log),
            Self::Save(container, snapshotter) => {
                save::save_for_snapshotter(parts, &container, snapshotter).await
            }
            Self::AddContainer(id, container) => pod::add_container(parts, &id, *container).await?,
            Self::StopContainer(id, status) => pod::stop_container(parts, &id, status).await,
            Self::HoldContainer(id, status) => resume::hold_container(parts, &id, status).await,
            Self::SaveStandbyState => resume::save_standby_state(parts).await,
            Self::Stop(cause) => stop::stop(parts, cause).await,
            Self::Release => stop::release(parts).await,
            Self::Delete(container) => stop::delete(parts, &container).await,
        }
        Ok(Response::Done)
    }
}
