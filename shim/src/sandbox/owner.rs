//! The task that owns a sandbox. It does one thing at a time.
//!
//! Whatever ends the VM (the first process's exit, a kill, a crash of Firecracker, a guest that
//! breaks the protocol) goes through [`Sandbox::finish`], which reports the exits and releases all
//! that the sandbox holds. Delete then only forgets the task.

use std::path::PathBuf;

use oci_spec::runtime::LinuxResources;
use smolder_config::{Config, Shape, Size};
use smolder_proto::{Capabilities, Forget, Inspect, Resize, Signal, Start, request};
use tokio::sync::{mpsc, watch};

use super::lifecycle::admit;
use super::processes::Processes;
use super::{Call, FIRST, KILLED, Life, Phase, Published, Queue, Verb, create, host_pid};
use crate::containerd::METRIC_FILES;
use crate::containerd::events::Events;
use crate::error::{Error, Result, blocking};
use crate::host::Host;
use crate::link::{Event, Inbox, Link};
use crate::spec;
use crate::vm::{Snapshot, Vm};

const MOST_MISSED: usize = 4096;

pub struct Sandbox {
    pub config: Config,
    pub shape: Shape,
    /// The first process's, which an exec gets if it names none.
    pub capabilities: Option<Capabilities>,
    pub disk: PathBuf,
    pub host: Host,
    pub machine: Machine,
    pub link: Link,
    pub inbox: Inbox,
    pub processes: Processes,
    pub published: watch::Sender<Published>,
    pub events: Events,
    pub bandwidth: spec::Bandwidth,
}

pub enum Machine {
    Awake(Box<Vm>),
    Asleep {
        snapshot: Snapshot,
        /// For the guest to carry out before it thaws.
        missed: Vec<request::Kind>,
    },
    Gone,
}

pub(super) async fn run(name: String, mut queue: Queue, published: watch::Sender<Published>, events: Events) {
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

impl Machine {
    async fn died(&mut self) -> String {
        match self {
            Self::Awake(vm) => vm.died().await,
            Self::Asleep { .. } | Self::Gone => std::future::pending().await,
        }
    }
}

impl Sandbox {
    fn phase(&self) -> Phase {
        self.published.borrow().phase
    }

    pub fn enter(&self, phase: Phase) {
        self.published.send_modify(|published| published.phase = phase);
    }

    /// Returns when the task has been deleted.
    async fn run(mut self, queue: &mut Queue) {
        let patience = self.link.timeout();
        while self.phase() != Phase::Absent {
            let alive = self.phase() != Phase::Stopped;
            let overdue = async {
                let killed = queue.killed.wait_for(Option::is_some).await.ok().and_then(|killed| *killed);
                tokio::time::sleep_until(killed? + patience).await;
                Some(())
            };
            tokio::select! {
                biased;
                // This cuts short whatever is under way.
                Some(()) = overdue, if alive => self.lose("the guest did not carry out SIGKILL in time").await,
                () = self.step(&mut queue.calls, alive) => {}
            }
        }
    }

    async fn step(&mut self, calls: &mut mpsc::UnboundedReceiver<Call>, alive: bool) {
        tokio::select! {
            event = self.inbox.next(), if alive => self.hear(event).await,
            last_words = self.machine.died() => self.lose(&format!("Firecracker {last_words}")).await,
            () = self.host.anchor.died(), if alive => self.lose("the task's process was killed on the host").await,
            Some((verb, mut reply)) = calls.recv() => {
                let subject = self.published.borrow().processes.get(verb.subject()).cloned();
                let only_looks = matches!(verb, Verb::CountProcesses | Verb::Measure);
                tokio::select! {
                    biased;
                    () = reply.closed(), if only_looks => {}
                    served = self.serve(verb) => {
                        let _ = reply.send(served.map(|()| subject.map(|view| view.borrow().clone())));
                    }
                }
            }
        }
    }

    async fn hear(&mut self, event: Event) {
        match event {
            Event::Exited { process, status } => match self.processes.name_of(process).as_deref() {
                Some(FIRST) => self.finish(status).await,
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
    }

    pub async fn lose(&mut self, cause: &str) {
        tracing::error!("the sandbox is lost: {cause}");
        self.finish(KILLED).await;
    }

    async fn finish(&mut self, status: u32) {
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
        let vm_ended = async {
            if let Machine::Awake(vm) = machine {
                vm.end().await;
            }
        };
        tokio::join!(vm_ended, self.host.anchor.end());
        let footprint = self.host.footprint.clone();
        if let Err(error) = blocking(move || footprint.release()).await {
            tracing::warn!("{error}; the shim's delete command will try again");
        }
    }

    async fn serve(&mut self, verb: Verb) -> Result<()> {
        admit(&verb, self.phase(), self.processes.life(verb.subject()))?;
        match verb {
            Verb::Exec(name, process, stdio) => {
                let mut process = spec::process(&process, &stdio)?;
                process.capabilities = process.capabilities.or(self.capabilities);
                let process = self.processes.prepare(process, stdio, &self.link).await?;
                self.processes.insert(&name, process);
                self.events.exec_added(&name);
            }
            Verb::Start(name) => self.start(&name).await?,
            Verb::Kill { process, signal, all } => self.kill(&process, signal, all).await?,
            Verb::Resize { process, columns, rows } => self.resize(&process, columns, rows).await?,
            Verb::CloseStdin(name) => self.processes.get(&name).close_stdin(),
            Verb::Delete(name) => self.delete(&name).await,
            Verb::Update(resources) => self.update(&resources).await?,
            Verb::CountProcesses => self.inspect(&[]).await?,
            Verb::Measure => self.inspect(&METRIC_FILES).await?,
            Verb::Pause => self.pause().await?,
            Verb::Resume => self.resume().await?,
            // containerd sends Shutdown after deleting any task, whether or not others remain.
            Verb::Create(_) | Verb::Shutdown => {}
        }
        Ok(())
    }

    /// Has the guest carry out `request`: now, or first thing when it wakes.
    async fn send(&mut self, request: request::Kind) -> Result<()> {
        match &mut self.machine {
            Machine::Awake(_) => self.link.call(request).await.map(drop),
            Machine::Asleep { missed, .. } if missed.len() < MOST_MISSED => {
                missed.push(request);
                Ok(())
            }
            Machine::Asleep { .. } => {
                Err(Error::Limit("4096 requests already wait for this container; resume it"))
            }
            Machine::Gone => Err(Error::finished()),
        }
    }

    async fn start(&mut self, name: &str) -> Result<()> {
        if name == FIRST && self.host.anchor.has_network() {
            return Err(Error::Unsupported("networking: the guest has only a loopback interface".into()));
        }
        let process = self.processes.get(name);
        let stdin = process.open_stdin()?;
        if name == FIRST {
            self.link.call(request::Kind::Start(Start {})).await?;
            self.enter(Phase::Running);
        } else {
            let started = self.link.call(request::Kind::Exec(Box::new(process.spec.clone()))).await;
            if started.is_err() {
                // Its client may be waiting for the streams to end.
                process.end_streams();
            }
            let guest_pid = started?.pids.first().copied().unwrap_or_default();
            process.set_pids(host_pid(guest_pid), guest_pid);
        }
        self.processes.started(name, stdin);
        Ok(())
    }

    async fn kill(&mut self, name: &str, signal: i32, all: bool) -> Result<()> {
        let request =
            request::Kind::Signal(Signal { process: self.processes.get(name).spec.id, signal, all });
        if signal == libc::SIGKILL {
            self.processes.get(name).mark_killed();
        }
        if name != FIRST || signal != libc::SIGKILL {
            return self.send(request).await;
        }
        // A guest gets the chance to send its last output, but this kill does not depend on it.
        if let Machine::Awake(_) = self.machine {
            self.link.tell(request);
        } else {
            self.finish(KILLED).await;
        }
        Ok(())
    }

    async fn resize(&mut self, name: &str, columns: u16, rows: u16) -> Result<()> {
        let process = self.processes.get(name);
        let size = Resize { process: process.spec.id, columns: columns.into(), rows: rows.into() };
        if name != FIRST && process.life() == Life::Created {
            process.spec.terminal = process.spec.terminal.and(Some(size));
            return Ok(());
        }
        match self.send(request::Kind::Resize(size)).await {
            // A client cannot know that the process has just exited.
            Err(Error::NotFound(_)) => Ok(()),
            resized => resized,
        }
    }

    async fn delete(&mut self, name: &str) {
        if name == FIRST {
            if self.phase() != Phase::Stopped {
                self.finish(KILLED).await;
            }
            self.enter(Phase::Absent);
        } else {
            let forget = request::Kind::Forget(Forget { process: self.processes.get(name).spec.id });
            match &mut self.machine {
                Machine::Awake(_) => self.link.tell(forget),
                Machine::Asleep { missed, .. } => missed.push(forget),
                Machine::Gone => {}
            }
        }
        self.processes.remove(name).await;
    }

    async fn update(&mut self, resources: &LinuxResources) -> Result<()> {
        let spec::Resources { guest, host, bandwidth, memory } = spec::resources(resources, self.bandwidth)?;
        let cpus = bandwidth.cpus().filter(|_| bandwidth != self.bandwidth);
        let (most_cpus, most_memory) = (self.shape.cpus, self.shape.container_memory());
        if cpus > Some(most_cpus.into()) || memory.map(Size) > Some(most_memory) {
            return Err(Error::Invalid(format!(
                "this guest has room for {most_cpus} CPUs and {most_memory}, and cannot grow; \
                 create the container with smolder.cpus or smolder.memory to leave room"
            )));
        }
        self.host.footprint.cgroup.limit(&host)?;
        self.send(request::Kind::Update(guest)).await?;
        self.bandwidth = bandwidth;
        Ok(())
    }

    /// A guest that is not awake is not disturbed: what it last said still holds.
    async fn inspect(&mut self, files: &[&str]) -> Result<()> {
        if let Machine::Awake(_) = self.machine {
            let inspect = Inspect { files: files.iter().map(|&name| name.into()).collect() };
            self.publish(self.link.call(request::Kind::Inspect(inspect)).await?);
        }
        Ok(())
    }

    pub fn publish(&self, answer: smolder_proto::Answer) {
        self.published.send_modify(|published| {
            published.pids = answer.pids;
            published.pids.truncate(1 << 16);
            if !answer.files.is_empty() {
                published.cgroup_files = answer.files;
            }
        });
    }
}
