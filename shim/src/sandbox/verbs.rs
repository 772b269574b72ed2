//! What the owner does for each verb, but for creating, sleeping, waking, limits, checkpoints and storage.

use std::time::SystemTime;

use smolder_proto::{Forget, Inspect, ReadLog, Resize, Response, Signal, Start, request};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::lifecycle::{admit, admit_member, member_phase};
use super::owner::{Machine, Sandbox};
use super::tunnels::Change;
use super::{FIRST, KILLED, Life, OWN, Phase, Verb, host_pid, unix_millis};
use crate::activity::WakeReason;
use crate::containerd::METRIC_FILES;
use crate::error::{Error, Result};
use crate::spec;

const MAX_MISSED: usize = 4096;

impl Sandbox {
    /// Returns the phase in which the verb finds its container.
    fn admit(&self, key: &str, verb: &Verb) -> Result<Phase> {
        let (phase, life) = (self.phase(), |name| self.containers.get(key)?.processes.life(name));
        match verb {
            Verb::Create(_) if key == OWN => Err(Error::Exists("the task".into())),
            _ if key == OWN => admit(verb, phase, life(verb.subject())).map(|()| phase),
            Verb::Create(_) => admit_member(verb, phase, life(FIRST), life(FIRST)).map(|()| phase),
            _ => admit_member(verb, phase, life(FIRST), life(verb.subject()))
                .map(|()| member_phase(phase, life(FIRST))),
        }
    }

    pub async fn serve(&mut self, key: &str, verb: Verb) -> Result<()> {
        // Start does that itself, as it has more to do before.
        if let Some(cause) = verb.wakes(self.admit(key, &verb)?).filter(|&cause| cause != WakeReason::Start) {
            self.wake(cause).await?;
        }
        let kills_the_task = verb.kills_the_task();
        match verb {
            Verb::Create(request) => self.add_member(*request).await?,
            Verb::Exec(name, process, stdio) => {
                let (mut process, container) = (spec::process(&process, &stdio)?, self.container(key));
                process.capabilities =
                    process.capabilities.or(container.processes.get(FIRST).spec.capabilities);
                container.further_powers.extend(spec::capabilities(&process));
                let process = container.processes.prepare(process, stdio, &container.link, None).await?;
                container.processes.insert(&name, process);
                container.processes.events.exec_added(&name);
            }
            Verb::Start(name) => self.start(key, &name).await?,
            Verb::Kill { process, signal, all } => {
                self.kill(key, &process, signal, all, kills_the_task).await?
            }
            Verb::Resize { process, columns, rows } => self.resize(key, &process, columns, rows).await?,
            Verb::CloseStdin(name) => self.container(key).processes.get(&name).close_stdin(),
            Verb::Delete(name) => self.delete(key, &name).await,
            Verb::Update(resources) => self.update(key, &resources).await?,
            Verb::CountProcesses => self.inspect(key, &[], false).await?,
            Verb::Measure => self.inspect(key, &METRIC_FILES, false).await?,
            Verb::MeasureAll => self.inspect(key, &METRIC_FILES, true).await?,
            Verb::Pause => self.pause().await?,
            Verb::Standby if self.phase() == Phase::Running => {
                let decision = self.await_calm().await?;
                self.stand_by(decision).await?;
            }
            Verb::Standby | Verb::Resume | Verb::Wake => self.restart_idleness(),
            Verb::ReadLog(sender) => self.read_log(sender).await?,
            Verb::Checkpoint(wish, sender) => drop(sender.send(self.checkpoint(wish).await?)),
            Verb::Rollback(name, sender) => drop(sender.send(self.roll_back(&name).await?)),
            Verb::Storage(chore) => self.do_chore(chore).await?,
            // containerd may send it after deleting any task, whether or not others remain.
            Verb::Shutdown => self.is_dismissed = self.phase() == Phase::Absent,
        }
        Ok(())
    }

    /// Has the guest carry out `request`: now, or first thing when it wakes.
    pub async fn send(&mut self, key: &str, request: request::Kind) -> Result<()> {
        match &self.machine {
            Machine::Awake(_) => self.containers[key].link.call(request).await.map(drop),
            Machine::Asleep { deferred, .. } if deferred.len() < MAX_MISSED => {
                self.notify(key, request);
                Ok(())
            }
            Machine::Asleep { .. } => {
                Err(Error::Limit("4096 requests already wait for this container; resume it"))
            }
            Machine::Gone => Err(Error::finished()),
        }
    }

    /// The same, for a request whose outcome does not matter.
    pub fn notify(&mut self, key: &str, request: request::Kind) {
        let link = &self.containers[key].link;
        match &mut self.machine {
            Machine::Awake(_) => link.send(request),
            Machine::Asleep { deferred, .. } => deferred.push(link.address(request)),
            Machine::Gone => {}
        }
    }

    pub async fn tunnel(&mut self, change: Change) {
        match change {
            Change::Closed(process) => self.notify(OWN, request::Kind::Forget(Forget { process })),
            Change::Dialled(client) => {
                if self.phase() == Phase::Standby {
                    self.rouse(WakeReason::Packet).await;
                }
                if let (Machine::Awake(_), Some(tunnels)) = (&self.machine, &mut self.attachments.tunnels) {
                    WakeReason::Packet.report(self.link.activity());
                    let _ =
                        tunnels.open(client, &self.link).await.inspect_err(|error| tracing::warn!("{error}"));
                }
            }
        }
    }

    async fn start(&mut self, key: &str, name: &str) -> Result<()> {
        // A pod's network was complete before its Create.
        if self.phase() == Phase::Created && !self.is_pod && name == FIRST {
            crate::sandbox::boot::tell(&self.link, self.network.join().await?).await?;
        }
        let from = self.descent.from.clone().filter(|_| self.living_members().count() == 1);
        let container = self.container(key);
        let own_user = container.processes.first().spec.uid;
        let process = container.processes.get(name);
        let stdin = process.open_stdin()?;
        if (key, name) == (OWN, FIRST) {
            self.start_first().await?;
        } else if let (FIRST, Some(from)) = (name, from) {
            self.start_from(&from).await?;
        } else if name == FIRST {
            WakeReason::Exec.report(container.link.activity());
            container.link.call(request::Kind::Start(Start {})).await?;
        } else {
            WakeReason::Exec.report(container.link.activity());
            container.further_users.extend(Some(process.spec.uid).filter(|&user| user != own_user));
            let started = container.link.call(request::Kind::Exec(Box::new(process.spec.clone()))).await;
            if started.is_err() {
                // Its client may be waiting for the streams to end.
                process.end_streams();
            }
            let guest_pid = started?.pids.first().copied().unwrap_or_default();
            process.set_pids(host_pid(guest_pid), guest_pid);
        }
        self.container(key).processes.started(name, stdin);
        if name == FIRST {
            self.containers[key].hooks.run_poststart(self.host.placeholder.pid).await;
        }
        Ok(())
    }

    async fn start_first(&mut self) -> Result<()> {
        // A sleeper has the deadline that it had.
        if !self.host.cleanup.has_suspended_vm() {
            let deadline = self.schedule.ttl.map(|ttl| unix_millis(SystemTime::now() + ttl));
            self.describe(|description| description.deadline_unix_millis = deadline);
        }
        if self.phase() == Phase::Stored {
            return self.continue_stored().await;
        }
        self.link.call(request::Kind::Start(Start {})).await?;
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

    async fn kill(
        &mut self,
        key: &str,
        name: &str,
        signal: i32,
        all: bool,
        kills_the_task: bool,
    ) -> Result<()> {
        let process = self.container(key).processes.get(name);
        let request = request::Kind::Signal(Signal { process: process.spec.id, signal, all });
        if signal == libc::SIGKILL {
            process.mark_killed();
        }
        if name == FIRST && matches!(signal, libc::SIGTERM | libc::SIGINT | libc::SIGQUIT) {
            self.container(key).asked_to_stop = Some(Instant::now());
        }
        if !kills_the_task {
            WakeReason::Signal.report(self.link.activity());
            return self.send(key, request).await;
        }
        // A guest gets the chance to send its last output, but this kill does not depend on it.
        // The owner ends a container that is asleep.
        if let Machine::Awake(_) = self.machine {
            let container = self.container(key);
            container.overdue.get_or_insert(Instant::now() + container.link.timeout());
            container.link.send(request);
        }
        Ok(())
    }

    async fn resize(&mut self, key: &str, name: &str, columns: u16, rows: u16) -> Result<()> {
        let process = self.container(key).processes.get(name);
        let size = Resize { process: process.spec.id, columns: columns.into(), rows: rows.into() };
        process.spec.terminal = process.spec.terminal.and(Some(size));
        if name != FIRST && process.life() == Life::Created {
            return Ok(());
        }
        match self.send(key, request::Kind::Resize(size)).await {
            // A client cannot know that the process has just exited.
            Err(Error::NotFound(_)) => Ok(()),
            resized => resized,
        }
    }

    async fn delete(&mut self, key: &str, name: &str) {
        if name != FIRST {
            let process = self.container(key).processes.get(name).spec.id;
            self.notify(key, request::Kind::Forget(Forget { process }));
            return self.container(key).processes.remove(name).await;
        }
        if key != OWN {
            self.end_member(key, KILLED).await;
        } else if self.phase() != Phase::Stopped {
            self.finish(KILLED).await;
        }
        self.containers[key].hooks.run_poststop().await;
        if key == OWN {
            self.enter(Phase::Absent);
            self.control = None;
        }
        self.containers.remove(key).expect("admitted").processes.remove(name).await;
    }

    /// A guest that is not awake is not disturbed: what it last said still holds.
    pub async fn inspect(&self, key: &str, files: &[&str], pod_containers: bool) -> Result<()> {
        let container = &self.containers[key];
        if matches!(self.machine, Machine::Awake(_)) && !container.has_ended() {
            let inspect = Inspect {
                files: files.iter().map(|&name| name.into()).collect(),
                pod_containers,
                ..Inspect::default()
            };
            self.publish(key, container.link.call(request::Kind::Inspect(inspect)).await?);
        }
        Ok(())
    }

    pub fn publish(&self, key: &str, mut answer: Response) {
        for (_, member) in self.living_members() {
            answer
                .pod_containers
                .remove(&member.link.container())
                .into_iter()
                .for_each(|answer| member.publish(answer));
        }
        self.describe(|description| {
            (description.peak_scratch_bytes, description.peak_process_bytes) =
                (answer.peak_scratch_bytes, answer.peak_process_bytes)
        });
        self.containers[key].publish(answer);
    }
}
