//! Decides which requests are allowed in which state, and which of them wake a sandbox from standby.
//! Where runc has a rule, this follows it. This module has no side effects.

use crate::activity::WakeReason;
use crate::error::{Error, Result};
use crate::id::{ContainerId, ProcessId};
use crate::request::{ProcessRequest, Request, StorageRequest};
use crate::status::{Phase, ProcessState};

/// The states of the sandbox, the container and the process that a request is about.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub sandbox: Phase,
    /// The state of the container's init process, if the container exists.
    pub init: Option<ProcessState>,
    /// The state of [`Request::process`], if that exists.
    pub process: Option<ProcessState>,
}

pub(crate) fn no_such_process(process: &ProcessId) -> Error {
    Error::NotFound(match process {
        ProcessId::Init => "container not created".into(),
        ProcessId::Exec(id) => format!("no process {id:?}"),
    })
}

/// Refuses a request that is not allowed. Otherwise returns the reason for which the sandbox must first be woken
/// from standby, if it must.
pub(crate) fn admit(
    container: &ContainerId,
    request: &Request,
    target: Target,
) -> Result<Option<WakeReason>> {
    let phase = match container {
        ContainerId::Sandbox => target.sandbox,
        ContainerId::Pod(_) => {
            check_pod_container(request, target)?;
            pod_container_phase(target)
        }
    };
    check(request, phase, target.process)?;
    // A pod container that is being created has no phase yet, but needs the pod's guest.
    let is_create = matches!(request, Request::Create(_));
    let is_in_standby = Phase::Standby == if is_create { target.sandbox } else { phase };
    Ok(wake_reason(request).filter(|_| is_in_standby))
}

/// A pod container has the phase of its pod, except before it is created and after it has stopped.
fn pod_container_phase(target: Target) -> Phase {
    match target.init {
        None => Phase::Absent,
        Some(ProcessState::Stopped(_)) => Phase::Stopped,
        Some(_) => target.sandbox,
    }
}

fn check_pod_container(request: &Request, target: Target) -> Result<()> {
    let is_pod_alive = matches!(target.sandbox, Phase::Created | Phase::Running | Phase::Standby);
    match (request, target.init) {
        (Request::Create(_), None) if !is_pod_alive => {
            Err(Error::WrongState("the pod's sandbox is not running"))
        }
        (Request::Pause | Request::Resume, Some(_)) => {
            Err(Error::Unsupported("pausing one container of a pod; pause the pod's sandbox".into()))
        }
        (Request::Checkpoint(_) | Request::Rollback(_), Some(_)) => Err(Error::Unsupported(
            "a checkpoint of one container of a pod; use `smolder checkpoint` on the pod".into(),
        )),
        _ => Ok(()),
    }
}

fn refuse(reason: &'static str) -> Result<()> {
    Err(Error::WrongState(reason))
}

fn check(request: &Request, phase: Phase, process: Option<ProcessState>) -> Result<()> {
    use Phase::{Absent, Created, Paused, Pausing, Running, Standby, Stopped};
    match (request, phase) {
        (Request::Shutdown, _) | (Request::Create(_), Absent) => Ok(()),
        (Request::Create(_), _) => Err(Error::Exists("the task".into())),
        (_, Absent) => Err(no_such_process(&ProcessId::Init)),
        (Request::Process(id, request), _) => check_process(id, request, phase, process),
        (Request::Update(_), Stopped) => refuse("cannot update a stopped container"),
        (Request::Update(_) | Request::Refresh(_) | Request::ReadLog, _) => Ok(()),
        (Request::Resume, Paused) => Ok(()),
        (Request::Resume, _) => refuse("the container is not paused"),

        // Every other request needs a container that has been started, with these exceptions.
        (_, Running | Standby) => Ok(()),
        (Request::Checkpoint(_), Paused) | (Request::Storage(StorageRequest::SetGate(_)), Created) => Ok(()),
        (Request::ChangeNetwork(_), Created | Phase::Pending | Pausing | Paused) => Ok(()),
        (Request::Storage(request), Created | Paused) if request.needs_no_guest() => Ok(()),
        (Request::Pause, _) => refuse("only a running container can be paused"),
        (_, Pausing | Paused) => refuse("the container is paused, and only resume wakes it"),
        _ => refuse("the container is not running"),
    }
}

fn check_process(
    id: &ProcessId,
    request: &ProcessRequest,
    phase: Phase,
    state: Option<ProcessState>,
) -> Result<()> {
    use ProcessRequest::{Delete, Exec, Kill, Start};
    match (request, phase, state) {
        (Exec(..), _, Some(_)) => Err(Error::Exists(match id {
            ProcessId::Init => "the task".into(),
            ProcessId::Exec(id) => format!("process {id:?}"),
        })),
        (Exec(..) | Start, Phase::Pausing | Phase::Paused, _) => {
            refuse("cannot start a process in a paused container")
        }
        (Exec(..) | Start, Phase::Stopped, _) => refuse("cannot start a process in a stopped container"),
        (Exec(..), Phase::Pending, _) => {
            refuse("cannot start a process in a sleeping container that has not been started")
        }
        (Exec(..), ..) => Ok(()),
        (_, _, None) => Err(no_such_process(id)),
        (Start, _, Some(ProcessState::Created)) => Ok(()),
        (Start, ..) => refuse("the process has already started"),
        (Kill { .. }, _, Some(ProcessState::Stopped(_))) => Err(Error::finished()),
        (Kill { .. }, _, Some(ProcessState::Created)) if *id != ProcessId::Init => {
            refuse("the process has not started")
        }
        (Delete, _, Some(ProcessState::Running)) => refuse("cannot delete a process that has not stopped"),
        _ => Ok(()),
    }
}

/// Returns why a request needs a running guest, if it does. A rollback or a reset does not, since it replaces the
/// guest, and neither does SIGKILL to a container.
fn wake_reason(request: &Request) -> Option<WakeReason> {
    match request {
        _ if request.kills_container() => None,
        Request::Create(_) | Request::Process(_, ProcessRequest::Exec(..) | ProcessRequest::Start) => {
            Some(WakeReason::Exec)
        }
        Request::Process(_, ProcessRequest::Kill { .. }) => Some(WakeReason::Signal),
        Request::Process(_, ProcessRequest::Resize { .. }) => Some(WakeReason::Input),
        Request::Dial(_, target) => Some(target.wake_reason()),
        Request::Wake | Request::Update(_) | Request::Resize(_) => Some(WakeReason::Request),
        Request::Storage(request) if !request.needs_no_guest() => Some(WakeReason::Request),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::Exit;

    #[test]
    fn a_pod_container_can_be_removed_in_every_phase_of_its_pod_and_added_only_to_a_living_one() {
        use Phase::*;
        let stopped = Some(ProcessState::Stopped(Exit { status: 0, at: std::time::UNIX_EPOCH }));
        let running = Some(ProcessState::Running);
        let init = |request| Request::Process(ProcessId::Init, request);
        let container = ContainerId::Pod("app".into());
        for pod in [Absent, Created, Running, Standby, Paused, Stopped] {
            let admit = |request: Request, init| {
                let process = Option::filter(init, |_| *request.process() == ProcessId::Init);
                admit(&container, &request, Target { sandbox: pod, init, process })
            };
            let create = || Request::Create(Box::default());
            assert_eq!(admit(create(), None).is_ok(), matches!(pod, Created | Running | Standby));
            assert!(admit(create(), stopped).is_err());
            assert!(admit(init(ProcessRequest::Delete), stopped).is_ok(), "{pod:?}");
            let exec = ProcessRequest::Exec(Box::default(), Default::default());
            assert!(admit(Request::Process(ProcessId::Exec("a".into()), exec), stopped).is_err());
            assert!(admit(Request::Pause, running).is_err());
            // No container runs once its pod's task has been deleted, and a kill never wakes the pod.
            let kill = admit(init(ProcessRequest::Kill { signal: libc::SIGKILL, all: false }), running);
            assert_eq!(kill.ok(), (pod != Absent).then_some(None));
        }
    }
}
