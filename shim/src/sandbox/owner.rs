//! The task that owns a sandbox. It does one thing at a time.
//!
//! Whatever ends the VM (the first process's exit, a kill, a crash of Firecracker, a guest that
//! breaks the protocol) goes through [`Sandbox::finish`], which reports the exits and releases all
//! that the sandbox holds. Delete then only forgets the task.

use std::path::PathBuf;

use smolder_config::{Config, Shape};
use smolder_proto::request;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::time::Instant;

use super::lifecycle::admit;
use super::processes::Processes;
use super::{Call, FIRST, KILLED, Phase, Published, Queue, Verb, create};
use crate::containerd::events::Events;
use crate::containerd::logger::Name;
use crate::containerd::rootfs::Writable;
use crate::error::blocking;
use crate::files::{Shares, View};
use crate::host::{Hooks, Host};
use crate::link::{Event, Inbox, Link};
use crate::network::Network;
use crate::spec;
use crate::vm::{Snapshot, Vm};

pub struct Sandbox {
    pub config: Config,
    pub shape: Shape,
    pub disk: PathBuf,
    pub writable: Option<Writable>,
    /// Its upper is not saved when it ends.
    pub ephemeral: bool,
    pub host: Host,
    pub hooks: Hooks,
    pub network: Network,
    pub attachments: Attachments,
    pub machine: Machine,
    pub link: Link,
    pub inbox: Inbox,
    pub processes: Processes,
    pub published: watch::Sender<Published>,
    pub events: Events,
    pub bandwidth: spec::Bandwidth,
}

/// What serves the container from its creation until it stops.
#[derive(Default)]
pub struct Attachments {
    pub _view: Option<View>,
    pub shares: Option<Shares>,
    pub snapshotter: Option<UnixListener>,
}

pub enum Machine {
    Awake(Box<Vm>),
    Asleep {
        snapshot: Snapshot,
        /// For the guest to carry out before it thaws.
        missed: Vec<request::Kind>,
        /// Whether its upper has been saved since it fell asleep.
        saved: bool,
    },
    Gone,
}

enum Work {
    Call(Call),
    Hear(Event),
    Save(UnixStream),
    /// Something that the container depends on is gone, but its guest is not.
    Kill(String),
    /// The first process has ended with this status, and the guest can still be read.
    End(u32),
    Lose(String),
}

pub(super) async fn run(name: Name, mut queue: Queue, published: watch::Sender<Published>, events: Events) {
    while let Some((verb, reply)) = queue.calls.recv().await {
        match (admit(&verb, Phase::Absent, None), verb) {
            (Ok(()), Verb::Create(request)) => {
                match create::create(&name, *request, published.clone(), events.clone()).await {
                    Ok(sandbox) => {
                        let _ = reply.send(Ok(None));
                        sandbox.run(&mut queue).await;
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

async fn next_asker(listener: Option<&UnixListener>) -> Option<UnixStream> {
    Some(listener?.accept().await.ok()?.0)
}

impl Machine {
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

    pub fn enter(&self, phase: Phase) {
        self.published.send_modify(|published| published.phase = phase);
    }

    /// Returns when the task has been deleted.
    async fn run(mut self, queue: &mut Queue) {
        // A guest's time to carry out SIGKILL does not run while its state is being stored or restored.
        let (patience, mut free_since) = (self.link.timeout(), Instant::now());
        while self.phase() != Phase::Absent {
            let (alive, mut killed) = (self.phase() != Phase::Stopped, queue.killed.subscribe());
            let overdue = async {
                let killed = killed.wait_for(Option::is_some).await.ok().and_then(|killed| *killed);
                tokio::time::sleep_until(killed?.max(free_since) + patience).await;
                Some(())
            };
            let step = async {
                let work = self.next(queue, alive).await;
                let is_killed = queue.killed.borrow().is_some();
                match work {
                    Work::Call((Verb::Pause | Verb::Resume, _)) if !is_killed => Some(work),
                    Work::End(_) | Work::Save(_) => Some(work),
                    work => self.perform(work, queue).await,
                }
            };
            tokio::select! {
                biased;
                // This cuts short whatever is under way.
                Some(()) = overdue, if alive => self.lose("the guest did not carry out SIGKILL in time").await,
                mut uncut = step => while let Some(work) = uncut {
                    uncut = self.perform(work, queue).await;
                    free_since = Instant::now();
                },
            }
        }
    }

    async fn next(&mut self, queue: &mut Queue, alive: bool) -> Work {
        let Attachments { shares, snapshotter, .. } = &mut self.attachments;
        let spared = alive && queue.killed.borrow().is_none();
        tokio::select! {
            event = self.inbox.next(), if alive => Work::Hear(event),
            last_words = self.machine.died() => Work::Lose(format!("Firecracker {last_words}")),
            () = self.host.anchor.died(), if spared => Work::Kill("the task's process was killed on the host".into()),
            Some(last_words) = async { Some(shares.as_mut()?.died().await) }, if spared => Work::Kill(last_words),
            // One that comes after a kill waits for the save at the end.
            Some(asker) = next_asker(snapshotter.as_ref()), if spared => Work::Save(asker),
            Some(call) = queue.calls.recv() => Work::Call(call),
        }
    }

    /// Returns what follows from it.
    async fn perform(&mut self, work: Work, queue: &Queue) -> Option<Work> {
        match work {
            Work::Hear(event) => return self.hear(event).await.map(Work::End),
            Work::Lose(cause) => self.lose(&cause).await,
            Work::Save(asker) => self.save_for(asker).await,
            Work::Kill(cause) => {
                tracing::error!("killing the task: {cause}");
                queue.killed.send_replace(Some(Instant::now()));
                let _ =
                    self.serve(Verb::Kill { process: FIRST.into(), signal: libc::SIGKILL, all: false }).await;
                return (self.phase() == Phase::Paused).then_some(Work::End(KILLED));
            }
            // The exit is reported only once the container's files are safe.
            Work::End(status) => {
                if !self.ephemeral && self.phase() != Phase::Created {
                    self.save_at_the_end().await;
                }
                self.finish(status).await;
            }
            Work::Call((verb, mut reply)) => {
                let subject = self.published.borrow().processes.get(verb.subject()).cloned();
                let only_looks = matches!(verb, Verb::CountProcesses | Verb::Measure);
                let kills_a_sleeper = verb.kills_the_task() && self.phase() == Phase::Paused;
                tokio::select! {
                    biased;
                    () = reply.closed(), if only_looks => {}
                    served = self.serve(verb) => {
                        let _ = reply.send(served.map(|()| subject.map(|view| view.borrow().clone())));
                    }
                }
                return kills_a_sleeper.then_some(Work::End(KILLED));
            }
        }
        None
    }

    /// Returns the task's exit status if that is what the guest has told.
    async fn hear(&mut self, event: Event) -> Option<u32> {
        match event {
            Event::Exited { process, status } => match self.processes.name_of(process).as_deref() {
                Some(FIRST) => return Some(status),
                Some(name) => self.processes.exited(name, status).await,
                None => {}
            },
            Event::OutOfMemory => self.events.out_of_memory(),
            Event::Broken(fault) => {
                // Usually Firecracker has just died, and has more to say.
                let last_words =
                    tokio::time::timeout(std::time::Duration::from_millis(200), self.machine.died()).await;
                self.lose(&last_words.map_or(fault, |words| format!("Firecracker {words}"))).await;
            }
        }
        None
    }

    pub async fn lose(&mut self, cause: &str) {
        tracing::error!("the sandbox is lost: {cause}");
        self.finish(KILLED).await;
    }

    pub async fn finish(&mut self, status: u32) {
        if let Machine::Awake(vm) = &mut self.machine {
            vm.kill();
        }

        self.published.send_modify(|published| published.pids.clear());
        self.processes.all_exited(status).await;
        self.enter(Phase::Stopped);
        self.release().await;
    }

    pub async fn release(&mut self) {
        let machine = std::mem::replace(&mut self.machine, Machine::Gone);
        let shares = std::mem::take(&mut self.attachments).shares;
        let shares_ended = async {
            if let Some(shares) = shares {
                shares.end().await;
            }
        };
        let vm_ended = async {
            if let Machine::Awake(vm) = machine {
                vm.end().await;
            }
        };
        tokio::join!(vm_ended, shares_ended, self.host.anchor.end());
        let footprint = self.host.footprint.clone();
        if let Err(error) = blocking(move || footprint.release()).await {
            tracing::warn!("{error}; the shim's delete command will try again");
        }
    }
}
