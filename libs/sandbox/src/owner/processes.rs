//! What the owner does for requests about one process. None of these needs the sandbox to itself.

use smolder_proto::request::Kind;
use smolder_proto::{Forget, Signal};
use tokio::time::Instant;

use super::work::{Finished, Prepared, Step};
use crate::activity::WakeReason;
use crate::backend::{Backend, Deadlock, GuestRef};
use crate::containers::{Container, Containers, Process};
use crate::env::Env;
use crate::error::{Error, Result};
use crate::id::{ContainerId, ProcessId, TaskId};
use crate::job::{Access, Job, Lock, OnKill};
use crate::request::{ProcessRequest, Request, Response};
use crate::spec;
use crate::status::{KILLED, ProcessState, client_pid};
use crate::stdio::Stdio;

/// Opens an exec's outputs, which may wait for a client or a logger.
pub(super) fn prepare_exec<B: Backend>(
    env: &Env,
    containers: &Containers,
    id: &ContainerId,
    process: &ProcessId,
    oci_spec: Box<oci_spec::runtime::Process>,
    stdio: Stdio,
) -> Result<Step<B>> {
    let container = &containers[id];
    container.processes.check_capacity()?;
    let mut spec = spec::process(&oci_spec, &stdio)?;
    spec.capabilities = spec.capabilities.or(container.processes.init().spec().capabilities);
    let task = TaskId { namespace: env.task.namespace.clone(), id: env.containerd_id(id).into() };
    let opened = Process::open(spec, stdio.clone(), task, container.agent.clone());
    let request = Request::Process(process.clone(), ProcessRequest::Exec(oci_spec, stdio));
    let lock = Lock::Process(id.clone(), process.clone());
    let id = id.clone();
    let work = async move {
        match opened.await {
            Ok(exec) => Finished::Prepared(id, request, Prepared::Exec(Box::new(exec))),
            Err(error) => Finished::Reply(Err(error)),
        }
    };
    Ok(Step::Job(Job::new("exec", Access::Detached, OnKill::Cancel, work).holding(lock)))
}

pub(super) fn add_exec(container: &mut Container, exec_id: String, exec: Process) -> Result<()> {
    container.privileges.add(spec::capabilities(exec.spec()));
    container.processes.add_exec(exec_id, exec)
}

pub(super) fn start_exec<B: Backend>(
    containers: &mut Containers,
    id: &ContainerId,
    process: &ProcessId,
) -> Result<Step<B>> {
    let container = &mut containers[id];
    let spec = container.processes[process].spec().clone();
    let stdin = container.processes[process].open_stdin()?;
    if spec.uid != container.processes.init().spec().uid {
        container.privileges.add_exec_user(spec.uid);
    }
    WakeReason::Exec.report(container.agent.activity());
    let started = container.agent.exec(spec);
    let lock = Lock::Process(id.clone(), process.clone());
    let id = id.clone();
    let process = process.clone();
    let work = async move {
        let started = started.await;
        Finished::Complete(Box::new(move |containers| {
            let container = &mut containers[&id];
            let guest_pid = started.inspect_err(|error| abandon_exec(container, &process, error))?;
            container.processes[&process].set_guest_pid(guest_pid);
            container.processes[&process].set_pid(client_pid(guest_pid));
            container.processes.mark_started(&process, stdin);
            Ok(Response::Done)
        }))
    };
    Ok(Step::Job(Job::new("exec", Access::Shared, OnKill::Wait, work).holding(lock)))
}

/// Makes sure that an exec whose start has failed does not run.
fn abandon_exec(container: &mut Container, process: &ProcessId, error: &Error) {
    // The exec's client may be waiting for the streams to end.
    container.processes[process].end_streams();
    if let Error::Timeout(..) = error {
        // The guest has not refused the request, and may still get to it. These requests follow it on the same
        // connection. The first Forget makes the agent cancel the exec, or kill it with its process group. The
        // guest agent of release 0.1.0 ignores the first Forget, and needs the other two requests.
        let guest_id = container.processes[process].guest_id();
        container.agent.send(Kind::Forget(Forget { process: guest_id }));
        container.agent.send(Kind::Signal(Signal { process: guest_id, signal: libc::SIGKILL, all: false }));
        container.agent.send(Kind::Forget(Forget { process: guest_id }));
        container.processes[process].mark_failed(KILLED);
    }
}

/// Sends a signal to a process. SIGKILL to an init process does not come here, but goes to [`kill_init`].
pub(super) fn signal<B: Backend>(
    container: &mut Container,
    mut guest: GuestRef<'_, B>,
    process: &ProcessId,
    signal: i32,
    all: bool,
) -> Step<B> {
    if signal == libc::SIGKILL {
        container.processes[process].mark_killed();
    }
    if *process == ProcessId::Init && matches!(signal, libc::SIGTERM | libc::SIGINT | libc::SIGQUIT) {
        container.deadlines.asked_to_stop_at = Some(Instant::now());
    }
    WakeReason::Signal.report(container.agent.activity());
    let request = Kind::Signal(Signal { process: container.processes[process].guest_id(), signal, all });
    reply_when("signal", guest.execute(&container.agent, request))
}

/// Sends SIGKILL to the init process of a container whose guest is running, and returns the time by which the guest
/// must have reported the exit. The guest gets the chance to send its last output, but the kill does not depend on it.
pub(super) fn kill_init(container: &Container) -> Instant {
    let init = container.processes.init();
    init.mark_killed();
    container.agent.send(Kind::Signal(Signal {
        process: init.guest_id(),
        signal: libc::SIGKILL,
        all: false,
    }));
    Instant::now() + container.agent.extended_timeout()
}

pub(super) fn resize<B: Backend>(
    container: &mut Container,
    mut guest: GuestRef<'_, B>,
    process: &ProcessId,
    columns: u16,
    rows: u16,
) -> Step<B> {
    let size = container.processes[process].resize_terminal(columns, rows);
    // The guest does not have an exec before it is started, and gets the size with its spec then.
    if *process != ProcessId::Init && container.processes[process].state() == ProcessState::Created {
        return Step::Done;
    }
    let resized = guest.execute(&container.agent, Kind::Resize(size));
    reply_when("resize", async move {
        match resized.await {
            // The client cannot know that the process has just exited.
            Err(Error::NotFound(_)) => Ok(()),
            resized => resized,
        }
    })
}

/// `guest` is `None` if the sandbox has stopped.
pub(super) fn delete_exec<B: Backend>(
    containers: &mut Containers,
    guest: Option<GuestRef<'_, B>>,
    id: &ContainerId,
    process: &ProcessId,
) -> Step<B> {
    let container = &mut containers[id];
    if let Some(mut guest) = guest {
        let forget = Forget { process: container.processes[process].guest_id() };
        guest.send(&container.agent, Kind::Forget(forget));
    }
    let status = container.processes.status_without_exit(process);
    let stopped = container.processes.stop(process, status);
    let lock = Lock::Process(id.clone(), process.clone());
    let id = id.clone();
    let process = process.clone();
    let work = async move {
        stopped.await;
        Finished::Complete(Box::new(move |containers| {
            containers[&id].processes.remove_exec(&process);
            Ok(Response::Done)
        }))
    };
    Step::Job(Job::new("delete", Access::Shared, OnKill::Wait, work).holding(lock))
}

/// Returns the job that reports an exec's exit, once its last output is delivered.
pub(super) fn report_exit<B: Backend>(
    containers: &mut Containers,
    id: ContainerId,
    process: ProcessId,
    status: u32,
) -> Job<Finished<B>> {
    let stopped = containers[&id].processes.stop(&process, status);
    let work = async move {
        stopped.await;
        Finished::Reply(Ok(Response::Done))
    };
    Job::new("exit", Access::Shared, OnKill::Wait, work).holding(Lock::Process(id, process))
}

/// Makes a job of one request to the agent.
pub(super) fn reply_when<B: Backend>(
    name: &'static str,
    answered: impl Future<Output = Result<()>> + 'static,
) -> Step<B> {
    let work = async move { Finished::Reply(answered.await.map(|()| Response::Done)) };
    Step::Job(Job::new(name, Access::Shared, OnKill::Wait, work))
}

/// Returns a job that kills each container which waits for a lock that will never be released, and says why in the container's log.
pub(super) fn end_deadlocks<B: Backend>(host: &mut B) -> Job<Finished<B>> {
    let found = host.find_deadlocks();
    let work = async move {
        let deadlocks = found.await;
        Finished::Complete(Box::new(|containers| {
            for Deadlock { container: number, explanation } in deadlocks? {
                let mut living = containers.living_pod_containers().map(|(_, container)| container);
                let Some(container) = living.find(|container| container.agent.container() == number) else {
                    continue;
                };
                tracing::warn!(container = container.name, "{explanation}");
                container.processes.init().warn(&explanation);
                kill_init(container);
            }
            Ok(Response::Done)
        }))
    };
    Job::new("deadlocks", Access::Preemptible, OnKill::Cancel, work)
}
