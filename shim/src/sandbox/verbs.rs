//! What the owner does for each verb, but for creating, sleeping and waking.

use std::time::SystemTime;

use oci_spec::runtime::LinuxResources;
use smolder_config::Size;
use smolder_proto::{Forget, Inspect, ReadLog, Resize, Signal, Start, request};
use tokio::sync::oneshot;

use super::lifecycle::admit;
use super::owner::{Machine, Sandbox};
use super::{FIRST, KILLED, Life, Phase, Verb, host_pid, unix_millis};
use crate::containerd::METRIC_FILES;
use crate::error::{Error, Result};
use crate::spec;
use crate::stir::Cause;

const MOST_MISSED: usize = 4096;

impl Sandbox {
    pub async fn serve(&mut self, verb: Verb) -> Result<()> {
        admit(&verb, self.phase(), self.processes.life(verb.subject()))?;
        // Start does that itself, as it has more to do before.
        if let Some(cause) = verb.wakes(self.phase()).filter(|&cause| cause != Cause::Start) {
            self.wake(cause).await?;
        }
        let kills_the_task = verb.kills_the_task();
        match verb {
            Verb::Exec(name, process, stdio) => {
                let mut process = spec::process(&process, &stdio)?;
                process.capabilities = process.capabilities.or(self.processes.get(FIRST).spec.capabilities);
                let process = self.processes.prepare(process, stdio, &self.link).await?;
                self.processes.insert(&name, process);
                self.events.exec_added(&name);
            }
            Verb::Start(name) => self.start(&name).await?,
            Verb::Kill { process, signal, all } => self.kill(&process, signal, all, kills_the_task).await?,
            Verb::Resize { process, columns, rows } => self.resize(&process, columns, rows).await?,
            Verb::CloseStdin(name) => self.processes.get(&name).close_stdin(),
            Verb::Delete(name) => self.delete(&name).await,
            Verb::Update(resources) => self.update(&resources).await?,
            Verb::CountProcesses => self.inspect(&[]).await?,
            Verb::Measure => self.inspect(&METRIC_FILES).await?,
            Verb::Pause => self.pause().await?,
            Verb::Standby if self.phase() == Phase::Running => {
                let decision = self.await_calm().await?;
                self.stand_by(decision).await?;
            }
            Verb::Standby | Verb::Resume | Verb::Wake => self.restart_idleness(),
            Verb::ReadLog(sender) => self.read_log(sender).await?,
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
        if self.phase() == Phase::Created && name == FIRST {
            self.network.join(&self.link).await?;
        }
        let process = self.processes.get(name);
        let stdin = process.open_stdin()?;
        if name == FIRST {
            self.start_first().await?;
        } else {
            Cause::Exec.stir(self.link.stirs());
            let started = self.link.call(request::Kind::Exec(Box::new(process.spec.clone()))).await;
            if started.is_err() {
                // Its client may be waiting for the streams to end.
                process.end_streams();
            }
            let guest_pid = started?.pids.first().copied().unwrap_or_default();
            process.set_pids(host_pid(guest_pid), guest_pid);
        }
        self.processes.started(name, stdin);
        if name == FIRST {
            self.hooks.started(self.host.anchor.pid).await;
        }
        Ok(())
    }

    async fn start_first(&mut self) -> Result<()> {
        if self.phase() == Phase::Stored {
            let woken = self.wake(Cause::Start).await;
            // The next task can try again. This one's streams and network are half taken over.
            if let (Err(error), Phase::Stored) = (&woken, self.phase()) {
                self.lose(&error.to_string()).await;
            }
            return woken;
        }
        self.link.call(request::Kind::Start(Start {})).await?;
        let deadline = self.schedule.ttl.map(|ttl| unix_millis(SystemTime::now() + ttl));
        self.describe(|description| description.deadline_unix_millis = deadline);
        self.restart_idleness();
        self.enter(Phase::Running);
        Ok(())
    }

    async fn read_log(&mut self, sender: oneshot::Sender<Vec<u8>>) -> Result<()> {
        let read = self.link.call(request::Kind::ReadLog(ReadLog {}));
        let log = match self.machine {
            Machine::Awake(_) => read.await?.log,
            Machine::Asleep { .. } => self.peek(read).await?.log,
            Machine::Gone => return Ok(()),
        };
        // Each line begins with its priority, as `<6>`.
        let lines = log.split_inclusive(|&byte| byte == b'\n');
        let lines = lines.filter_map(|line| line.splitn(2, |&byte| byte == b'>').last());
        let _ = sender.send(lines.flatten().copied().take(1 << 20).collect());
        Ok(())
    }

    async fn kill(&mut self, name: &str, signal: i32, all: bool, kills_the_task: bool) -> Result<()> {
        let request =
            request::Kind::Signal(Signal { process: self.processes.get(name).spec.id, signal, all });
        if signal == libc::SIGKILL {
            self.processes.get(name).mark_killed();
        }
        if !kills_the_task {
            Cause::Signal.stir(self.link.stirs());
            return self.send(request).await;
        }
        // A guest gets the chance to send its last output, but this kill does not depend on it.
        // The owner ends one that is asleep.
        if let Machine::Awake(_) = self.machine {
            self.link.tell(request);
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
            self.hooks.stopped().await;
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
            let description = &mut published.description;
            (description.upper_bytes, description.upper_inodes) = (answer.upper_bytes, answer.upper_inodes);
            published.pids = answer.pids;
            published.pids.truncate(1 << 16);
            if !answer.files.is_empty() {
                published.cgroup_files = answer.files;
            }
        });
    }
}
