//! The task that owns a sandbox. It does one thing at a time.

use std::collections::{BTreeMap, BTreeSet};
use std::task::Poll;
use std::time::{Duration, SystemTime};

use smolder_config::{Config, Schedule, VmSize};
use smolder_proto::Request;
use smolder_proto::control::Description;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::time::Instant;

use super::boot::Beginning;
use super::checkpoints::Descent;
use super::container::Container;
use super::idle::Idleness;
use super::kill::Kill;
use super::lifecycle::{admit, admit_member};
use super::standby::Decision;
use super::storage::Storage;
use super::tunnels::{Change, Tunnels};
use super::{Call, Chore, FIRST, Handle, KILLED, OWN, Phase, Published, Queue, Verb, create};
use crate::activity::WakeReason;
use crate::agent::{AgentClient, AgentEvent, AgentEvents};
use crate::containerd::events::Events;
use crate::control::Control;
use crate::host::Host;
use crate::network::Network;
use crate::shares::{FileServer, RootfsProxy, ShareTable};
use crate::stdio::logger::TaskId;
use crate::vm::{Snapshot, Vm};

pub struct Sandbox {
    pub config: Config,
    pub name: TaskId,
    pub is_pod: bool,
    pub vm_size: VmSize,
    pub schedule: Schedule,
    /// From Create until Delete. Members may outlast the sandbox's own, but only as stopped tasks.
    pub containers: BTreeMap<String, Container>,
    pub host: Host,
    pub network: Network,
    pub attachments: Attachments,
    pub control: Option<Control>,
    pub machine: Machine,
    pub snapshot: Snapshot,
    pub descent: Descent,
    pub beginning: Beginning,
    pub storage: Storage,
    pub idleness: Option<Idleness>,
    pub stirs: watch::Receiver<Option<(WakeReason, Instant)>>,
    pub deaf_until: Option<Instant>,
    /// containerd has asked for a shutdown after deleting the pod's own task. It does not ask again after a member's.
    pub is_dismissed: bool,
    pub kill: Kill,
    pub link: AgentClient,
    pub inbox: AgentEvents,
    pub published: watch::Sender<Published>,
    pub events: Events,
}

/// What serves the sandbox from its creation until it stops.
#[derive(Default)]
pub struct Attachments {
    pub view: Option<RootfsProxy>,
    pub shares: Option<FileServer>,
    /// Made anew with each file server.
    pub roster: Option<ShareTable>,
    /// A pod's.
    pub tunnels: Option<Tunnels>,
}

pub enum Machine {
    Awake(Box<Vm>),
    Asleep {
        /// For the guest to carry out before it thaws.
        deferred: Vec<Request>,
        /// The containers whose uppers have been saved since it fell asleep.
        saved: BTreeSet<String>,
    },
    Gone,
}

enum Work {
    Call(Call),
    Hear(AgentEvent),
    Save(String, UnixStream),
    Tunnel(Change),
    Look,
    StandBy(Decision),
    Rouse(WakeReason),
    /// A packet that set out while the guest slept has arrived since.
    Deliver,
    /// Something that the container depends on is gone, but its guest is not.
    Bereave(String),
    Kill(String),
    /// The first process has ended with this status, and the guest can still be read.
    End(u32),
    EndMember(String, u32),
    Lose(String),
}

impl Work {
    fn end(key: String, status: u32) -> Self {
        if key == OWN { Self::End(status) } else { Self::EndMember(key, status) }
    }
}

pub(super) async fn run(
    name: TaskId,
    mut queue: Queue,
    handle: Handle,
    published: watch::Sender<Published>,
    events: Events,
) {
    let mut is_dismissed = false;
    loop {
        // The wait lets the answer to the last Delete get out.
        let patience = if is_dismissed { Duration::from_secs(2) } else { Duration::MAX };
        let Ok(Some((key, verb, reply))) = tokio::time::timeout(patience, queue.recv()).await else {
            return events.flush().await;
        };
        let admitted = if key == OWN {
            admit(&verb, Phase::Absent, None)
        } else {
            admit_member(&verb, Phase::Absent, None, None)
        };
        match (admitted, verb) {
            (Ok(()), Verb::Create(request)) => {
                match create::create(&name, *request, handle.clone(), published.clone(), events.clone()).await
                {
                    Ok(sandbox) => {
                        let _ = reply.send(Ok(None));
                        is_dismissed = sandbox.run(&mut queue).await;
                    }
                    Err(error) => drop(reply.send(Err(error))),
                }
            }
            (Ok(()), _shutdown) => {
                events.flush().await;
                return drop(reply.send(Ok(None)));
            }
            (refusal, _) => drop(reply.send(refusal.map(|()| None))),
        }
    }
}

async fn next_asker(containers: &BTreeMap<String, Container>) -> (String, UnixStream) {
    std::future::poll_fn(|context| {
        let asker = containers.iter().find_map(|(key, container)| {
            match container.snapshotter.as_ref()?.poll_accept(context) {
                Poll::Ready(Ok((asker, _))) => Some((key.clone(), asker)),
                _ => None,
            }
        });
        asker.map_or(Poll::Pending, Poll::Ready)
    })
    .await
}

async fn until(time: Option<Instant>) -> Option<()> {
    tokio::time::sleep_until(time?).await;
    Some(())
}

impl Machine {
    pub fn asleep() -> Self {
        Self::Asleep { deferred: Vec::new(), saved: BTreeSet::new() }
    }

    async fn died(&mut self) -> String {
        match self {
            Self::Awake(vm) => vm.died().await,
            Self::Asleep { .. } | Self::Gone => std::future::pending().await,
        }
    }
}

impl Sandbox {
    pub fn phase(&self) -> Phase {
        self.published.borrow().phase
    }

    pub fn container(&mut self, key: &str) -> &mut Container {
        self.containers.get_mut(key).expect("admitted, so it exists")
    }

    pub fn enter(&self, phase: Phase) {
        self.published.send_modify(|published| published.phase = phase);
    }

    pub fn describe(&self, change: impl FnOnce(&mut Description)) {
        self.published.send_modify(|published| change(&mut published.description));
    }

    /// When `smolder.ttl` ends it. That is a time of day, so that it holds across a reboot.
    fn deadline(&self) -> Option<Instant> {
        let deadline = self.published.borrow().description.deadline_unix_millis?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Instant::now().checked_add(Duration::from_millis(deadline).saturating_sub(now))
    }

    /// Returns when every task has been deleted, and whether the shim is then to exit unasked.
    async fn run(mut self, queue: &mut Queue) -> bool {
        // A guest's time to carry out SIGKILL does not run while its state is being stored or restored.
        let (patience, mut free_since) = (self.link.timeout(), Instant::now());
        while !self.containers.is_empty() {
            let (alive, kill) = (!matches!(self.phase(), Phase::Stopped | Phase::Absent), self.kill.clone());
            let overdue =
                async { tokio::time::sleep_until(kill.sent().await.max(free_since) + patience).await };
            let step = async {
                let work = self.next(queue, alive).await;
                let is_killed = kill.is_sent();
                let moves_the_guest = |verb: &Verb| {
                    matches!(verb, Verb::Pause | Verb::Standby | Verb::Checkpoint(..) | Verb::Rollback(..))
                        || matches!(verb, Verb::Storage(Chore::Reset | Chore::Resize(_)))
                        || verb.wakes(self.phase()).is_some()
                };
                match &work {
                    Work::Call((_, verb, _)) if !is_killed && moves_the_guest(verb) => Some(work),
                    Work::End(_) | Work::Save(..) | Work::Rouse(_) | Work::Tunnel(_) => Some(work),
                    _ => self.perform(work).await,
                }
            };
            tokio::select! {
                biased;
                // This cuts short whatever is under way.
                () = overdue, if alive => self.lose("the guest did not carry out SIGKILL in time").await,
                mut uncut = step => while let Some(work) = uncut {
                    uncut = self.perform(work).await;
                    free_since = Instant::now();
                },
            }
        }
        self.is_dismissed
    }

    async fn next(&mut self, queue: &mut Queue, alive: bool) -> Work {
        let (phase, spared) = (self.phase(), alive && !self.kill.is_sent());
        let [is_running, is_in_standby] =
            [Phase::Running, Phase::Standby].map(|wanted| spared && phase == wanted);
        let (deadline, next_look) = (self.deadline(), self.idleness.as_ref().map(Idleness::next_look));
        let overdue =
            self.living_members().filter_map(|(key, member)| Some((member.overdue?, key.clone()))).min();
        let Attachments { shares, tunnels, .. } = &mut self.attachments;
        let packet = async {
            until(self.deaf_until).await;
            self.network.packet_waiting().await;
        };
        tokio::select! {
            event = self.inbox.next(), if alive => Work::Hear(event),
            last_words = self.machine.died() => Work::Lose(format!("Firecracker {last_words}")),
            _ = self.host.placeholder.exited(), if spared => Work::Bereave("the task's process was killed on the host".into()),
            Some(last_words) = async { Some(shares.as_mut()?.died().await) }, if spared => Work::Bereave(last_words),
            Some(()) = until(deadline), if spared && phase != Phase::Stored => Work::Kill("its smolder.ttl has run out".into()),
            Some(()) = until(next_look), if is_running => Work::Look,
            () = packet, if is_running || is_in_standby => if is_running { Work::Deliver } else { Work::Rouse(WakeReason::Packet) },
            Ok(()) = self.stirs.changed(), if is_in_standby => {
                Work::Rouse(self.stirs.borrow().map_or(WakeReason::Input, |(cause, _)| cause))
            }
            // One that comes after a kill waits for the save at the end.
            (key, asker) = next_asker(&self.containers), if spared => Work::Save(key, asker),
            Some(change) = async { tunnels.as_mut()?.next().await }, if is_running || is_in_standby => Work::Tunnel(change),
            Some(key) = async { let (at, key) = overdue?; until(Some(at)).await.map(|()| key) } => Work::EndMember(key, KILLED),
            Some(call) = queue.recv() => Work::Call(call),
        }
    }

    /// Returns what follows from it.
    async fn perform(&mut self, work: Work) -> Option<Work> {
        match work {
            Work::Hear(event) => return self.hear(event).await,
            Work::Lose(cause) => self.lose(&cause).await,
            Work::Save(key, asker) => self.save_for(&key, asker).await,
            Work::Tunnel(change) => self.tunnel(change).await,
            Work::EndMember(key, status) => self.end_member(&key, status).await,
            Work::Look => return self.look().await.map(Work::StandBy),
            Work::StandBy(decision) => {
                if let Err(error) = self.stand_by(decision).await {
                    tracing::error!("{error}");
                }
            }
            Work::Rouse(cause) => self.rouse(cause).await,
            Work::Deliver => self.network.drain_standby_taps(true),
            // That is what a shutdown of the host does, and it must not cost a sleeper its snapshot.
            Work::Bereave(cause) if self.phase().is_asleep() => self.lose(&cause).await,
            Work::Bereave(cause) | Work::Kill(cause) => {
                tracing::error!("killing the task: {cause}");
                self.describe(|description| description.failure = cause);
                self.kill.send();
                let _ = self
                    .serve(OWN, Verb::Kill { process: FIRST.into(), signal: libc::SIGKILL, all: false })
                    .await;
                return self.phase().is_asleep().then_some(Work::End(KILLED));
            }
            Work::End(status) => self.end(status).await,
            Work::Call((key, verb, mut reply)) => {
                let subject = self
                    .published
                    .borrow()
                    .containers
                    .get(&key)
                    .and_then(|shown| shown.processes.get(verb.subject()).cloned());
                let only_looks = matches!(verb, Verb::CountProcesses | Verb::Measure | Verb::MeasureAll);
                let kills_a_sleeper = subject.is_some() && verb.kills_the_task() && self.phase().is_asleep();
                tokio::select! {
                    biased;
                    () = reply.closed(), if only_looks => {}
                    served = self.serve(&key, verb) => {
                        let _ = reply.send(served.map(|()| subject.map(|view| view.borrow().clone())));
                    }
                }
                return kills_a_sleeper.then(|| Work::end(key, KILLED));
            }
        }
        None
    }

    async fn hear(&mut self, event: AgentEvent) -> Option<Work> {
        match event {
            AgentEvent::Exited { process, status } => {
                let mut containers = self.containers.iter_mut();
                let (name, key, container) =
                    containers.find_map(|(key, c)| Some((c.processes.name_of(process)?, key, c)))?;
                if name == FIRST {
                    return Some(Work::end(key.clone(), status));
                }
                container.processes.exited(&name, status).await;
            }
            AgentEvent::OutOfMemory(numbers) => {
                let is_hit = |container: &&Container| {
                    !container.has_ended() && numbers & 1 << container.link.container() != 0
                };
                self.containers
                    .values()
                    .filter(is_hit)
                    .for_each(|container| container.processes.events.out_of_memory());
            }
            AgentEvent::Broken(fault) => {
                // Usually Firecracker has just died, and has more to say.
                let last_words = tokio::time::timeout(Duration::from_millis(200), self.machine.died()).await;
                self.lose(&last_words.map_or(fault, |words| format!("Firecracker {words}"))).await;
            }
        }
        None
    }
}
