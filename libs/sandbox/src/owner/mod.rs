//! The one task that owns a sandbox.
//!
//! The owner holds the sandbox's [`State`] and its containers, and no other task can reach them. It never waits for
//! slow work. It waits in one place for the next call, event or finished job, handles that without waiting, and then
//! starts whatever can start.
//!
//! - A request waits in a queue until it can begin. It is then admitted or refused by the state of that moment.
//! - A request that changes the state, or that needs the guest to itself, becomes a *transition*. A transition waits
//!   for the jobs that use the guest, and later requests wait for the transition.
//! - Every other slow request becomes a [`Job`], and runs beside the others.
//! - A request for statistics does not wait for a transition, unless there are no last known values to give it.
//! - SIGKILL to the sandbox goes ahead of the queue, and cancels all work that can be given up. The guest's timeout
//!   for the kill starts only when the signal is sent, so earlier work cannot make the kill time out and lose the
//!   container's files.

mod dispatch;
mod events;
mod oom;
mod processes;
mod saves;
#[cfg(test)]
mod tests;
mod work;

use std::collections::VecDeque;
use std::time::Duration;

use smolder_proto::Forget;
use smolder_proto::request::Kind;
use tokio::sync::mpsc;
use tokio::time::Instant;

use self::dispatch::Scope;
use self::events::{Busy, Event};
use self::oom::OomReporter;
use self::saves::SaveSchedule;
use self::work::{Finished, Prepared, Step, Work};
use crate::activity::WakeReason;
use crate::admission::{Target, admit};
use crate::agent::AgentEvent;
use crate::backend::{Backend, HostEvent};
use crate::containers::{Containers, Process};
use crate::env::Env;
use crate::error::{Error, Result};
use crate::handle::{Call, Reply};
use crate::id::{ContainerId, ProcessId};
use crate::job::{self, Access, Job, Jobs, Lock, OnKill};
use crate::lifecycle::{Stop, Transition};
use crate::request::{ProcessRequest, Request, Response};
use crate::standby::{self, Counters};
use crate::state::{Parts, State, SuspendReason};
use crate::status::{KILLED, Phase};
use crate::task::sleep_until;
use crate::vm::{Limited, clock};

/// How long the owner waits after the last Delete if containerd has already asked for a shutdown. The delay lets
/// the response to that Delete reach containerd before the shim exits.
const LAST_RESPONSE_DELAY: Duration = Duration::from_secs(2);

pub(crate) struct Sandbox<B: Backend> {
    env: Env,
    calls: mpsc::UnboundedReceiver<Call>,
    state: State<B>,
    /// This is empty while a transition has the containers.
    containers: Containers,
    queue: VecDeque<Work<B>>,
    jobs: Jobs<Finished<B>>,
    /// The transition that begins when no job uses the guest any more.
    next_transition: Option<(Transition<B>, AfterTransition<B>)>,
    /// What follows the transition that is running.
    after_transition: AfterTransition<B>,
    ending: Ending,
    shutdown: Shutdown,
    oom: OomReporter,
    saves: SaveSchedule,
}

/// What the owner does when a transition has finished.
enum AfterTransition<B: Backend> {
    Nothing,
    /// Sends the transition's result to its caller.
    Reply(Reply),
    /// Sends an earlier transition's result, which has waited until the resources were released.
    ReplyWith(Reply, Result<Response>),
    /// Begins this work again, now that the guest has been woken for it.
    Retry(Box<Work<B>>),
}

/// How far the sandbox is on its way to `Stopped`.
enum Ending {
    No,
    /// The guest has been sent SIGKILL for the init process, and must report the exit by `deadline`.
    Killing {
        deadline: Instant,
        cause: &'static str,
    },
    /// The sandbox stops as soon as no job uses the guest any more.
    Due(Stop),
}

#[derive(PartialEq)]
enum Shutdown {
    No,
    /// containerd has asked for a shutdown while a pod's stopped containers were still to be deleted. It does not ask
    /// again after deleting them.
    WhenEmpty,
    Now,
}

impl<B: Backend> Sandbox<B> {
    pub fn new(env: Env, calls: mpsc::UnboundedReceiver<Call>) -> Self {
        Self {
            env,
            calls,
            state: State::Absent,
            containers: Containers::default(),
            queue: VecDeque::new(),
            jobs: Jobs::new(),
            next_transition: None,
            after_transition: AfterTransition::Nothing,
            ending: Ending::No,
            shutdown: Shutdown::No,
            oom: OomReporter::default(),
            saves: SaveSchedule::default(),
        }
    }

    /// Serves requests until the sandbox has been shut down.
    pub async fn run(mut self) {
        while self.shutdown != Shutdown::Now {
            let kill_deadline = match self.ending {
                Ending::Killing { deadline, .. } => Some(deadline),
                _ => None,
            };
            let is_left_over = self.shutdown == Shutdown::WhenEmpty
                && self.containers.is_empty()
                && !self.state.is_changing();
            let busy = Busy {
                is_killing: kill_deadline.is_some(),
                has_next_transition: self.next_transition.is_some(),
                is_sampling: self.jobs.holds(&Lock::IdleSample),
                save_at: self.saves.due_at().filter(|_| !self.jobs.holds(&Lock::BackgroundSave)),
            };
            let is_stop_due = matches!(self.ending, Ending::Due(_));
            let event = events::next(&mut self.state, &self.containers, &self.env.activity, busy);
            tokio::select! {
                // Jobs come before events, so that the start of a process is seen before its exit.
                biased;
                () = sleep_until(kill_deadline) => {
                    self.schedule_stop(Stop::Lost("the guest did not carry out SIGKILL in time".into()));
                }
                (finished, reply) = self.jobs.next_finished() => self.finish_job(finished, reply),
                Some(call) = self.calls.recv() => self.receive(call),
                event = event, if !is_stop_due => self.handle_event(event),
                () = sleep_until(is_left_over.then(|| Instant::now() + LAST_RESPONSE_DELAY)) => return,
            }
            self.advance();
        }
    }

    fn receive(&mut self, call: Call) {
        if let Request::Refresh(wanted) = call.request
            && !dispatch::is_first_sample(&self.scope(&call.container), wanted)
        {
            let step = dispatch::refresh(&self.scope(&call.container), wanted);
            return self.take_step(step, call.container, call.reply);
        }
        let work = Work::Call(call, None);
        // A kill that arrives before the task exists waits in the queue, since a Create ahead of it may be about to
        // create that task.
        if work.kills_sandbox() && self.state.phase() != Phase::Absent {
            self.cancel_slow_work();
            self.queue.push_front(work);
        } else {
            self.queue.push_back(work);
        }
    }

    /// Begins all work that can begin, and then the next transition if that can begin.
    fn advance(&mut self) {
        while !self.state.is_changing() && self.shutdown != Shutdown::Now {
            if let Some(work) = self.take_ready_work() {
                self.begin(work);
            } else if let Some((transition, after)) = self.take_ready_transition() {
                self.begin_transition(transition, after);
            } else {
                return;
            }
        }
    }

    fn take_ready_work(&mut self) -> Option<Work<B>> {
        let is_held_up = self.next_transition.is_some() || !matches!(self.ending, Ending::No);
        let has_task = self.state.phase() != Phase::Absent;
        let is_ready = |work: &Work<B>| {
            (!is_held_up || (work.is_urgent() && has_task))
                && !work.lock().is_some_and(|lock| self.jobs.holds(&lock))
        };
        let index = self.queue.iter().position(is_ready)?;
        self.queue.remove(index)
    }

    fn take_ready_transition(&mut self) -> Option<(Transition<B>, AfterTransition<B>)> {
        if self.jobs.are_using_guest() {
            return None;
        }
        match std::mem::replace(&mut self.ending, Ending::No) {
            Ending::No => self.next_transition.take(),
            Ending::Due(stop) => Some((Transition::Stop(stop), AfterTransition::Nothing)),
            killing @ Ending::Killing { .. } => {
                self.ending = killing;
                None
            }
        }
    }

    fn begin(&mut self, work: Work<B>) {
        match work {
            Work::Call(call, prepared) => self.begin_call(call, prepared),
            Work::ExecExited { container, process, guest_id, status } => {
                // The exec may have been ended and deleted since, and its ID given to another.
                if self
                    .containers
                    .process(&container, &process)
                    .is_some_and(|exec| exec.guest_id() == guest_id)
                {
                    self.jobs.start(
                        processes::report_exit(&mut self.containers, container, process, status),
                        None,
                    );
                }
            }
            Work::PodContainerExited(id, status) => self.schedule(Transition::StopContainer(id, status)),
            Work::Save(id, snapshotter) => self.schedule(Transition::Save(id, snapshotter)),
            Work::Connection(_) if self.state.phase() == Phase::Standby => {
                let wake = Transition::WakeOnActivity(WakeReason::Packet);
                self.next_transition = Some((wake, AfterTransition::Retry(Box::new(work))));
            }
            Work::Connection(client) => {
                if let State::Running { host, .. } = &mut self.state {
                    WakeReason::Packet.report(&self.env.activity);
                    let dialled = host.forward_port(client);
                    let work = async move {
                        dialled.await;
                        Finished::Reply(Ok(Response::Done))
                    };
                    self.jobs.start(Job::new("port-forward", Access::Shared, OnKill::Wait, work), None);
                }
            }
        }
    }

    fn begin_call(&mut self, mut call: Call, prepared: Option<Prepared<B>>) {
        match self.admit(&call.container, &call.request) {
            Err(refusal) => return call.reply.send(Err(refusal)),
            Ok(Some(reason)) => {
                let retry = AfterTransition::Retry(Box::new(Work::Call(call, prepared)));
                self.next_transition = Some((Transition::Wake(reason), retry));
                return;
            }
            Ok(None) => {}
        }
        if let Request::Process(process, request) = &call.request {
            let deletes_sandbox = call.container == ContainerId::Sandbox
                && matches!((process, request), (ProcessId::Init, ProcessRequest::Delete));
            // A task that was never started is stopped first.
            if deletes_sandbox && self.state.phase() != Phase::Stopped {
                self.schedule_stop(Stop::Exit { status: KILLED, cause: "delete" });
                return self.queue.push_front(Work::Call(call, prepared));
            }
            call.reply
                .report_process(self.containers.process(&call.container, process).map(Process::subscribe));
        }
        let Call { container, request, reply } = call;
        match dispatch::dispatch(self.scope(&container), request, prepared) {
            Ok(step) => self.take_step(step, container, reply),
            Err(error) => reply.send(Err(error)),
        }
    }

    fn admit(&self, container: &ContainerId, request: &Request) -> Result<Option<WakeReason>> {
        // A pod's stopped containers may outlast its sandbox container, and a new sandbox cannot take them over.
        if matches!((container, request), (ContainerId::Sandbox, Request::Create(_)))
            && !self.containers.is_empty()
        {
            return Err(Error::Exists("the task".into()));
        }
        let state_of = |process| self.containers.process(container, process).map(Process::state);
        let target = Target {
            sandbox: self.state.phase(),
            init: state_of(&ProcessId::Init),
            process: state_of(request.process()),
        };
        let wake = admit(container, request, target)?;
        Ok(wake.filter(|_| dispatch::exit_status_of_hold(&self.containers, container, request).is_none()))
    }

    fn scope<'a>(&'a mut self, id: &'a ContainerId) -> Scope<'a, B> {
        Scope { env: &self.env, state: &mut self.state, containers: &mut self.containers, id }
    }

    fn take_step(&mut self, step: Step<B>, container: ContainerId, reply: Reply) {
        match step {
            Step::Job(job) => return self.jobs.start(job, Some(reply)),
            Step::Transition(transition) => {
                self.next_transition = Some((transition, AfterTransition::Reply(reply)));
                return;
            }
            Step::Done => {}
            Step::KillSandbox => self.kill("kill"),
            Step::StopPodContainer => self.schedule(Transition::StopContainer(container, KILLED)),
            Step::Shutdown if self.containers.is_empty() => self.shutdown = Shutdown::Now,
            // containerd may ask for a shutdown after deleting any task, whether or not others remain.
            Step::Shutdown if self.state.phase() == Phase::Absent => self.shutdown = Shutdown::WhenEmpty,
            Step::Shutdown => {}
        }
        reply.send(Ok(Response::Done));
    }

    /// Makes `transition`, for which no caller waits, the next one.
    fn schedule(&mut self, transition: Transition<B>) {
        self.next_transition = Some((transition, AfterTransition::Nothing));
    }

    fn begin_transition(&mut self, transition: Transition<B>, after: AfterTransition<B>) {
        self.jobs.preempt();
        if let Transition::Create(_) = transition {
            self.shutdown = Shutdown::No;
        }
        let shown_as = transition.shown_as(self.state.phase());
        let mut parts = Parts {
            env: self.env.clone(),
            state: self.state.take(),
            containers: std::mem::take(&mut self.containers),
        };
        let job = job::instrument(transition.name(), async move {
            parts.state.limit_rates(Limited::Network);
            let result = transition.run(&mut parts).await;
            parts.state.limit_rates(Limited::All);
            (parts, result)
        });
        self.after_transition = after;
        self.enter(State::Changing { job, shown_as });
    }

    fn finish_transition(&mut self, parts: Parts<B>, result: Result<Response>) {
        self.containers = parts.containers;
        self.enter(parts.state);
        let answer = match (std::mem::replace(&mut self.after_transition, AfterTransition::Nothing), result) {
            (AfterTransition::Nothing, _) => None,
            (AfterTransition::Reply(reply), result) | (AfterTransition::ReplyWith(reply, result), _) => {
                Some((reply, result))
            }
            (AfterTransition::Retry(work), Ok(_)) => {
                self.queue.push_front(*work);
                None
            }
            (AfterTransition::Retry(work), Err(error)) => match *work {
                Work::Call(call, _) => Some((call.reply, Err(error))),
                _ => None,
            },
        };
        if let State::Stopped { unreleased: Some(_) } = self.state {
            self.jobs.cancel();
            let after = answer.map_or(AfterTransition::Nothing, |(reply, result)| {
                AfterTransition::ReplyWith(reply, result)
            });
            self.begin_transition(Transition::Release, after);
        } else if let Some((reply, result)) = answer {
            reply.send(result);
        }
    }

    fn enter(&mut self, state: State<B>) {
        if let State::Suspended { .. } | State::Stopped { .. } = state {
            self.saves.clear();
        }
        self.state = state;
        self.env.status.update(|status| status.phase = self.state.phase());
        self.publish_awake_reason();
    }

    fn publish_awake_reason(&self) {
        if let State::Running { idle: Some(idle), .. } = &self.state {
            self.env.status.update(|status| status.awake_reason = idle.reason());
        }
    }

    fn finish_job(&mut self, finished: Finished<B>, reply: Option<Reply>) {
        let result = match finished {
            Finished::Reply(result) => result,
            Finished::Complete(complete) => complete(&mut self.containers),
            Finished::Prepared(container, request, prepared) => {
                let call = reply.map(|reply| Call { container, request, reply });
                return call.map_or((), |call| self.queue.push_front(Work::Call(call, Some(prepared))));
            }
            Finished::IdleCounters(counters) => return self.consider_standby(counters),
            Finished::Saved(log, result) => {
                let interval = self.containers.sync_interval().unwrap_or_default();
                return self.saves.finish(log, result, interval, &self.env.status);
            }
        };
        if let Some(reply) = reply {
            reply.send(result);
        }
    }

    fn handle_event(&mut self, event: Event<B>) {
        match event {
            Event::Changed(parts, result) => self.finish_transition(*parts, result),
            Event::Host(event) => self.handle_host_event(event),
            Event::TtlExpired => self.kill_because("ttl", "its smolder.ttl has run out".into()),
            Event::PodKillExpired(id) => self.schedule(Transition::StopContainer(id, KILLED)),
            Event::IdleSampleDue => {
                if let State::Running { host, .. } = &self.state {
                    let counters = standby::read_counters(host, &self.containers);
                    let work = async move { Finished::IdleCounters(counters.await) };
                    let job = Job::new("idle", Access::Preemptible, OnKill::Cancel, work);
                    self.jobs.start(job.holding(Lock::IdleSample), None);
                }
            }
            Event::BackgroundSaveDue => {
                let log = self.saves.begin();
                if let Ok((host, _)) = self.state.resources() {
                    let saved = host.save_changes(&self.containers);
                    let work = async move { Finished::Saved(log, saved.await) };
                    let job = Job::new("save", Access::Shared, OnKill::Cancel, work);
                    self.jobs.start(job.holding(Lock::BackgroundSave), None);
                }
            }
            Event::Activity(reason) => self.schedule(Transition::WakeOnActivity(reason)),
            Event::BackoffEnded => {
                if let State::Suspended { reason: SuspendReason::Standby { backoff_until, .. }, .. } =
                    &mut self.state
                {
                    *backoff_until = None;
                }
            }
            Event::SaveRequested(id, snapshotter) => self.queue.push_back(Work::Save(id, snapshotter)),
        }
    }

    fn handle_host_event(&mut self, event: HostEvent) {
        match event {
            HostEvent::Agent(AgentEvent::Exited { process, status }) => self.handle_exit(process, status),
            HostEvent::Agent(AgentEvent::OutOfMemory { containers }) => {
                self.oom.report(&self.env, &self.containers, containers);
            }
            HostEvent::Agent(AgentEvent::SaveWanted { is_urgent }) => {
                if let Some(interval) = self.containers.sync_interval() {
                    self.saves.request(interval, is_urgent);
                }
            }
            HostEvent::Agent(AgentEvent::Disconnected(fault)) => {
                self.schedule_stop(Stop::Disconnected(fault))
            }
            HostEvent::VmmExited(report) => self.schedule_stop(Stop::Lost(report)),
            HostEvent::HostFailed(report) if self.state.has_running_guest() => {
                self.kill_because("failure", report)
            }
            // A shutdown of the host kills the placeholder process and the file server. A suspended guest must keep
            // its snapshot then, so the task is stopped without the kill that would discard the snapshot.
            HostEvent::HostFailed(report) => self.schedule_stop(Stop::Lost(report)),
            HostEvent::StandbyStateDue => self.schedule(Transition::SaveStandbyState),
            HostEvent::Packet => self.schedule(Transition::WakeOnActivity(WakeReason::Packet)),
            HostEvent::ClockCheckDue if self.containers.agent().speaks_version_6() => {
                let synchronized = clock::synchronize(self.containers.agent().clone());
                let work = async move { Finished::Reply(synchronized.await.map(|()| Response::Done)) };
                self.jobs.start(Job::new("clock", Access::Preemptible, OnKill::Cancel, work), None);
            }
            HostEvent::ClockCheckDue => {}
            HostEvent::DeadlockCheckDue => {
                if let Ok((host, _)) = self.state.resources() {
                    self.jobs.start(processes::end_deadlocks(host), None);
                }
            }
            HostEvent::Connection(client) => self.queue.push_back(Work::Connection(client)),
            HostEvent::ConnectionClosed(process) => {
                if let Ok((_, mut guest)) = self.state.resources() {
                    guest.send(self.containers.agent(), Kind::Forget(Forget { process }));
                }
            }
        }
    }

    fn handle_exit(&mut self, guest_id: u32, status: u32) {
        match self.containers.find_by_guest_id(guest_id) {
            Some((ContainerId::Sandbox, ProcessId::Init)) => {
                let cause = if let Ending::Killing { cause, .. } = self.ending { cause } else { "process" };
                // Nothing is cancelled here, so a read of the guest's files that has begun is finished first.
                self.ending = Ending::Due(Stop::Exit { status, cause });
            }
            Some((id, ProcessId::Init)) => self.queue.push_back(Work::PodContainerExited(id, status)),
            Some((container, process)) => {
                self.queue.push_back(Work::ExecExited { container, process, guest_id, status });
            }
            None => {}
        }
    }

    fn consider_standby(&mut self, counters: Result<Counters>) {
        let State::Running { host, idle: Some(idle), .. } = &mut self.state else { return };
        let observation = match counters {
            Ok(counters) => standby::observe(idle, &counters, host, &mut self.containers),
            Err(error) => {
                tracing::warn!("cannot tell whether the sandbox is idle: {error}");
                return idle.restart(Instant::now());
            }
        };
        self.publish_awake_reason();
        if let Some(observation) = observation
            && self.next_transition.is_none()
            && !self.jobs.are_using_guest()
        {
            self.schedule(Transition::IdleStandby(observation));
        }
    }

    /// Kills the task without a client having asked for it.
    fn kill_because(&mut self, cause: &'static str, failure: String) {
        // An expired `smolder.ttl` is not an error, since the user asked for it.
        if cause != "ttl" {
            tracing::error!("killing the task: {failure}");
        }
        self.env.status.update(|status| status.failure = failure);
        self.kill(cause);
    }

    /// Kills the sandbox container. A running guest does that itself, and a suspended guest is not woken for it.
    fn kill(&mut self, cause: &'static str) {
        if !matches!(self.ending, Ending::No) {
            return;
        }
        self.cancel_slow_work();
        // The guest of a pod with `smolder.resume` is saved with its sandbox container alive.
        if self.state.has_running_guest() && !self.containers.is_resumable() {
            // A process cannot exit while it waits for a disk.
            self.state.limit_rates(Limited::Network);
            self.ending =
                Ending::Killing { deadline: processes::kill_init(self.containers.sandbox()), cause };
        } else {
            self.schedule_stop(Stop::Exit { status: KILLED, cause });
        }
    }

    fn schedule_stop(&mut self, stop: Stop) {
        self.cancel_slow_work();
        self.ending = Ending::Due(stop);
    }

    fn cancel_slow_work(&mut self) {
        self.env.cancellation.cancel();
        self.jobs.cancel();
    }
}
