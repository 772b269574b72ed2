//! Chooses the step that carries out an admitted request. Nothing here waits.

use tokio::time::Instant;

use super::processes;
use super::work::{Finished, Prepared, Step};
use crate::activity::WakeReason;
use crate::backend::Backend;
use crate::containers::Containers;
use crate::env::Env;
use crate::error::Result;
use crate::id::{ContainerId, ProcessId};
use crate::job::{Access, Job, Lock, OnKill};
use crate::lifecycle::Transition;
use crate::request::{ChangesQuery, ProcessRequest, Request, Response, StatsScope, StorageRequest};
use crate::state::State;
use crate::status::{METRIC_FILES, Phase};
use crate::task::BoxFuture;

/// What a step is chosen from. The sandbox has been woken if the request needs that.
pub(super) struct Scope<'a, B: Backend> {
    pub env: &'a Env,
    pub state: &'a mut State<B>,
    pub containers: &'a mut Containers,
    /// The container that the request is about.
    pub id: &'a ContainerId,
}

pub(super) fn dispatch<B: Backend>(
    scope: Scope<'_, B>,
    request: Request,
    prepared: Option<Prepared<B>>,
) -> Result<Step<B>> {
    let id = scope.id.clone();
    if let Some(status) = exit_status_of_hold(scope.containers, &id, &request) {
        return Ok(Step::Transition(Transition::HoldContainer(id, status)));
    }
    let transition = match (request, prepared) {
        (Request::Process(process, request), prepared) => {
            return process_step(scope, process, request, prepared);
        }
        (Request::Create(request), _) if id == ContainerId::Sandbox => Transition::Create(request),
        (Request::Create(_), Some(Prepared::Container(container))) => Transition::AddContainer(id, container),
        (Request::Create(request), _) => {
            let opened = scope.state.resources()?.0.open_container(scope.containers, request.clone());
            let lock = Lock::Process(id.clone(), ProcessId::Init);
            let job =
                prepare(id, Request::Create(request), opened, |opened| Prepared::Container(Box::new(opened)));
            return Ok(Step::Job(job.holding(lock)));
        }
        (Request::Rollback(name), Some(Prepared::Checkpoint(checkpoint))) => {
            Transition::Rollback(name, checkpoint)
        }
        (Request::Rollback(name), _) => {
            let opened = scope.state.resources()?.0.open_checkpoint(scope.containers, &name);
            return Ok(Step::Job(prepare(id, Request::Rollback(name), opened, Prepared::Checkpoint)));
        }
        (Request::Storage(StorageRequest::ReadChanges(query)), _) => return read_changes(scope, query),
        (Request::Storage(request), _) => Transition::Storage(request),
        (Request::ChangeNetwork(change), _) => Transition::ChangeNetwork(change),
        (Request::Update(limits), _) => Transition::UpdateLimits(id, limits),
        (Request::Pause, _) => Transition::Pause,
        (Request::Resume, _) => Transition::Wake(WakeReason::Resume),
        (Request::Standby, _) if scope.state.has_running_guest() => Transition::Standby,
        (Request::Standby | Request::Wake, _) => {
            scope.state.restart_idle_time();
            return Ok(Step::Done);
        }
        (Request::Checkpoint(kind), _) => Transition::Checkpoint(kind),
        (Request::Reset, _) => Transition::Reset,
        (Request::Resize(sizes), _) => Transition::Resize(sizes),
        (Request::Refresh(wanted), _) => return Ok(refresh(&scope, wanted)),
        (Request::ReadLog, _) => return Ok(read_log(&scope)),
        (Request::Dial(client, target), _) => {
            target.wake_reason().report(&scope.env.activity);
            return Ok(processes::reply_when("dial", scope.state.resources()?.0.dial(client, target)));
        }
        (Request::Shutdown, _) => return Ok(Step::Shutdown),
    };
    Ok(Step::Transition(transition))
}

/// If `request` stops a container of a pod with `smolder.resume`, returns the exit status that the signal would have caused.
///
/// An image may name any signal as its stop signal, and Kubernetes sends a container no other signals.
pub(super) fn exit_status_of_hold(
    containers: &Containers,
    id: &ContainerId,
    request: &Request,
) -> Option<u32> {
    let Request::Process(ProcessId::Init, ProcessRequest::Kill { signal: signal @ 1..=64, .. }) = request
    else {
        return None;
    };
    (containers.is_resumable() && *id != ContainerId::Sandbox).then(|| 128 + signal.cast_unsigned())
}

fn process_step<B: Backend>(
    scope: Scope<'_, B>,
    process: ProcessId,
    request: ProcessRequest,
    prepared: Option<Prepared<B>>,
) -> Result<Step<B>> {
    let Scope { env, state, containers, id } = scope;
    match (request, process, prepared) {
        (ProcessRequest::Exec(..), ProcessId::Exec(exec_id), Some(Prepared::Exec(exec))) => {
            processes::add_exec(&mut containers[id], exec_id, *exec).map(|()| Step::Done)
        }
        (ProcessRequest::Exec(spec, stdio), process, _) => {
            processes::prepare_exec(env, containers, id, &process, spec, stdio)
        }
        (ProcessRequest::Start, ProcessId::Init, Some(Prepared::Checkpoint(checkpoint))) => {
            Ok(Step::Transition(Transition::Start(id.clone(), Some(checkpoint))))
        }
        (ProcessRequest::Start, ProcessId::Init, _) => Ok(start_init(state.resources()?.0, containers, id)),
        (ProcessRequest::Start, process, _) => processes::start_exec(containers, id, &process),
        (ProcessRequest::Kill { signal: libc::SIGKILL, .. }, ProcessId::Init, _) => Ok(match id {
            ContainerId::Sandbox => Step::KillSandbox,
            ContainerId::Pod(_) => kill_pod_container(state, containers, id),
        }),
        (ProcessRequest::Kill { signal, all }, process, _) => {
            Ok(processes::signal(&mut containers[id], state.resources()?.1, &process, signal, all))
        }
        (ProcessRequest::Resize { columns, rows }, process, _) => Ok(match state.resources() {
            Ok((_, guest)) => processes::resize(&mut containers[id], guest, &process, columns, rows),
            Err(_stopped) => Step::Done,
        }),
        (ProcessRequest::CloseStdin, process, _) => {
            containers[id].processes[&process].close_stdin();
            Ok(Step::Done)
        }
        (ProcessRequest::Delete, ProcessId::Init, _) => Ok(Step::Transition(Transition::Delete(id.clone()))),
        (ProcessRequest::Delete, process, _) => {
            let guest = state.resources().ok().map(|(_, guest)| guest);
            Ok(processes::delete_exec(containers, guest, id, &process))
        }
    }
}

fn start_init<B: Backend>(host: &B, containers: &Containers, id: &ContainerId) -> Step<B> {
    let is_only_pod_container =
        *id != ContainerId::Sandbox && containers.living_pod_containers().count() == 1;
    let Some(name) = host.pod_checkpoint().filter(|_| is_only_pod_container) else {
        return Step::Transition(Transition::Start(id.clone(), None));
    };
    let request = Request::Process(ProcessId::Init, ProcessRequest::Start);
    Step::Job(prepare(id.clone(), request, host.open_checkpoint(containers, name), Prepared::Checkpoint))
}

fn kill_pod_container<B: Backend>(
    state: &State<B>,
    containers: &mut Containers,
    id: &ContainerId,
) -> Step<B> {
    let container = &mut containers[id];
    if !state.has_running_guest() {
        container.deadlines.kill = Some(Instant::now());
        return Step::StopPodContainer;
    }
    let deadline = processes::kill_init(container);
    container.deadlines.kill.get_or_insert(deadline);
    Step::Done
}

/// Makes the detached job that prepares `request`.
fn prepare<B: Backend, T: 'static>(
    id: ContainerId,
    request: Request,
    preparation: BoxFuture<Result<T>>,
    wrap: fn(T) -> Prepared<B>,
) -> Job<Finished<B>> {
    let work = async move {
        match preparation.await {
            Ok(prepared) => Finished::Prepared(id, request, wrap(prepared)),
            Err(error) => Finished::Reply(Err(error)),
        }
    };
    Job::new("prepare", Access::Detached, OnKill::Cancel, work)
}

fn read_changes<B: Backend>(scope: Scope<'_, B>, query: ChangesQuery) -> Result<Step<B>> {
    let (access, lock) = if query.checkpoint.is_some() {
        (Access::Detached, Lock::CheckpointJail)
    } else if scope.state.has_running_guest() && !query.freeze {
        (Access::Shared, Lock::GuestFiles)
    } else {
        return Ok(Step::Transition(Transition::Storage(StorageRequest::ReadChanges(query))));
    };
    let read = scope.state.resources()?.0.read_changes(scope.containers, query);
    let work = async move { Finished::Reply(read.await.map(Response::Changes)) };
    Ok(Step::Job(Job::new("changes", access, OnKill::Cancel, work).holding(lock)))
}

/// Asks a running guest for its statistics. For any other guest, what it last reported still holds.
pub(super) fn refresh<B: Backend>(scope: &Scope<'_, B>, wanted: StatsScope) -> Step<B> {
    let container = scope.containers.get(scope.id).filter(|container| !container.has_stopped());
    let Some(container) = container.filter(|_| scope.state.has_running_guest()) else { return Step::Done };
    let access = if is_first_sample(scope, wanted) { Access::Shared } else { Access::Preemptible };
    let agent = container.agent.clone();
    let status = scope.env.status.clone();
    let id = scope.id.clone();
    let work = async move {
        let cgroup_files: &[&str] = if wanted == StatsScope::Pids { &[] } else { &METRIC_FILES };
        let stats = agent.stats(cgroup_files, wanted == StatsScope::AllMetrics).await;
        Finished::Complete(Box::new(move |containers| {
            containers.record_stats(&status, &id, stats?);
            Ok(Response::Done)
        }))
    };
    Step::Job(Job::new("stats", access, OnKill::Wait, work))
}

/// Returns whether a container's metrics are asked for, and none are known yet. Such a request must get the guest's
/// answer, because there are no earlier values to give instead.
pub(super) fn is_first_sample<B: Backend>(scope: &Scope<'_, B>, wanted: StatsScope) -> bool {
    let status = scope.env.status.subscribe();
    let has_none =
        status.borrow().containers.get(scope.id).is_some_and(|known| known.cgroup_files.is_empty());
    wanted == StatsScope::Metrics && has_none
}

fn read_log<B: Backend>(scope: &Scope<'_, B>) -> Step<B> {
    if scope.state.has_running_guest() {
        let agent = scope.containers.agent().clone();
        let work = async move { Finished::Reply(agent.kernel_log().await.map(Response::Log)) };
        Step::Job(Job::new("console", Access::Shared, OnKill::Cancel, work))
    } else if matches!(scope.state.phase(), Phase::Stopped | Phase::Absent) {
        Step::Done
    } else {
        Step::Transition(Transition::ReadSuspendedLog)
    }
}
