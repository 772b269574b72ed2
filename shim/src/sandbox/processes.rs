//! A container's processes that containerd knows of: their streams, their published state, and their events.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use smolder_proto::Stream;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Exit, FIRST, KILLED, Life, OWN, Published, Shown, View};
use crate::agent::{AgentClient, Streams};
use crate::containerd::events::Events;
use crate::error::{Error, Result};
use crate::stdio::logger::TaskId;
use crate::stdio::{Readers, Stdio};

const MOST: usize = 1024;
/// How long an exit waits for a client to take the last pipeful of output. It is delivered even
/// so, but nobody may be reading.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);

pub struct Processes {
    table: BTreeMap<String, Process>,
    name: TaskId,
    /// The container's name in its sandbox.
    key: String,
    published: watch::Sender<Published>,
    pub events: Events,
}

pub struct Process {
    pub spec: smolder_proto::Process,
    view: watch::Sender<View>,
    streams: Streams,
    readers: Readers,
    stdin: Stdin,
}

/// What clients have of a container's processes.
pub struct Attention {
    /// The bytes that those with a client have written.
    pub output: u64,
    /// One with no terminal is running. Were it to wait for a timer in standby, its client would wait for ever.
    pub awaits_an_exec: bool,
}

enum Stdin {
    Unopened,
    /// This writer keeps the FIFO from ending.
    Open {
        _writer: pipe::Sender,
    },
    Closed,
}

impl Process {
    pub fn life(&self) -> Life {
        self.view.borrow().life
    }

    pub fn guest_pid(&self) -> u32 {
        self.view.borrow().guest_pid
    }

    pub fn is_running(&self) -> bool {
        self.life() == Life::Running && self.streams.status().is_none()
    }

    pub fn set_pids(&self, pid: u32, guest_pid: u32) {
        self.view.send_modify(|view| (view.pid, view.guest_pid) = (pid, guest_pid));
    }

    pub fn set_guest_pid(&self, guest_pid: u32) {
        self.view.send_modify(|view| view.guest_pid = guest_pid);
    }

    pub fn open_stdin(&self) -> Result<Option<(pipe::Receiver, pipe::Sender)>> {
        self.view.borrow().stdio.open_stdin()
    }

    pub fn mark_killed(&self) {
        self.streams.killed();
    }

    pub fn end_streams(&self) {
        self.streams.end();
    }

    /// What the client has already written is still delivered.
    pub fn close_stdin(&mut self) {
        self.stdin = Stdin::Closed;
    }
}

impl Processes {
    pub fn new(key: &str, name: TaskId, published: watch::Sender<Published>, events: Events) -> Self {
        Self { table: BTreeMap::new(), name, key: key.into(), published, events }
    }

    /// Clients see the container from its first change until it is removed.
    pub fn show(&self, change: impl FnOnce(&mut Shown)) {
        self.published
            .send_modify(|published| change(published.containers.entry(self.key.clone()).or_default()));
    }

    /// Gives a process its ID and opens its outputs. Nobody sees it before [`Self::insert`].
    pub async fn prepare(
        &mut self,
        spec: smolder_proto::Process,
        stdio: Stdio,
        link: &AgentClient,
        warning: Option<String>,
    ) -> Result<Process> {
        if self.table.len() > MOST {
            return Err(Error::Limit("a container can have 1024 execs at a time; delete some"));
        }
        let id = link.new_process_id()?;
        let (mut sinks, readers) = stdio.open_outputs(&self.name).await?;
        // containerd has no other way from a Create that succeeds to its user.
        let errors = sinks.iter_mut().find(|(stream, _)| stdio.terminal || *stream == Stream::Stderr);
        if let (Some(warning), Some((_, sink))) = (warning, errors) {
            let line = format!("smolder: warning: {warning}{}\n", if stdio.terminal { "\r" } else { "" });
            let _ = sink.write_all(line.as_bytes()).await.and(sink.flush().await);
        }
        let streams = link.open(id, sinks);
        let view = watch::Sender::new(View { life: Life::Created, pid: 0, guest_pid: 0, stdio });
        Ok(Process {
            spec: smolder_proto::Process { id, ..spec },
            view,
            streams,
            readers,
            stdin: Stdin::Unopened,
        })
    }

    pub fn insert(&mut self, name: &str, process: Process) -> &mut Process {
        self.show(|shown| drop(shown.processes.insert(name.into(), process.view.subscribe())));
        self.table.entry(name.into()).insert_entry(process).into_mut()
    }

    pub fn life(&self, name: &str) -> Option<Life> {
        self.table.get(name).map(Process::life)
    }

    pub fn pid(&self) -> Option<u32> {
        self.table.get(FIRST).map(|first| first.view.borrow().pid)
    }

    pub fn get(&mut self, name: &str) -> &mut Process {
        self.table.get_mut(name).expect("admitted, so it exists")
    }

    /// What reads a member's first process is containerd, for its log.
    pub fn add_attention(&mut self, attention: &mut Attention) {
        for (name, process) in &mut self.table {
            let is_logged = name == FIRST && self.key != OWN;
            if !is_logged && process.is_running() && process.readers.include_a_client() {
                attention.output += process.streams.output_bytes();
                attention.awaits_an_exec |= name != FIRST && process.spec.terminal.is_none();
            }
        }
    }

    /// Whether a process has ended whose exit the guest has yet to tell.
    pub fn any_is_missing(&self) -> bool {
        let published = self.published.borrow();
        let guest_pids = published.containers.get(&self.key).map_or(&[][..], |shown| &shown.pids);
        self.table.values().any(|process| process.is_running() && !guest_pids.contains(&process.guest_pid()))
    }

    pub fn running(&self) -> impl Iterator<Item = &Process> {
        self.table.values().filter(|process| process.is_running())
    }

    pub fn first(&self) -> &Process {
        &self.table[FIRST]
    }

    /// After a rollback: ends the execs that began after these were running.
    pub async fn end_all_but(&mut self, kept: &[u32]) {
        let deadline = Instant::now() + DRAIN_PATIENCE;
        let ends = |(name, process): &(&String, &Process)| {
            *name != FIRST && process.is_running() && !kept.contains(&process.spec.id)
        };
        for name in Vec::from_iter(self.table.iter().filter(ends).map(|(name, _)| name.clone())) {
            self.get(&name).end_streams();
            self.stop(&name, KILLED, deadline).await;
        }
    }

    pub fn name_of(&self, id: u32) -> Option<String> {
        self.table.iter().find(|(_, process)| process.spec.id == id).map(|(name, _)| name.clone())
    }

    pub fn started(&mut self, name: &str, stdin: Option<(pipe::Receiver, pipe::Sender)>) {
        let process = self.get(name);
        if let Some((reader, writer)) = stdin {
            process.streams.feed(reader);
            if matches!(process.stdin, Stdin::Unopened) {
                process.stdin = Stdin::Open { _writer: writer };
            }
        }
        process.view.send_modify(|view| view.life = Life::Running);
        let pid = process.view.borrow().pid;
        self.events.started(name, pid);
    }

    pub async fn exited(&mut self, name: &str, status: u32) {
        self.stop(name, status, Instant::now() + DRAIN_PATIENCE).await;
    }

    /// The container is gone: ends every stream and every process, the first one last.
    pub async fn all_exited(&mut self, status: u32) {
        let deadline = Instant::now() + DRAIN_PATIENCE;
        self.show(|shown| shown.pids.clear());
        self.table.values().for_each(Process::end_streams);
        for name in self.table.keys().filter(|name| *name != FIRST).cloned().collect::<Vec<_>>() {
            self.stop(&name, KILLED, deadline).await;
        }
        self.stop(FIRST, status, deadline).await;
    }

    async fn stop(&mut self, name: &str, status: u32, deadline: Instant) {
        let process = self.get(name);
        let exit = Exit { status: process.streams.status().unwrap_or(status), at: SystemTime::now() };
        let life = process.life();
        if let Life::Stopped(_) = life {
            return;
        }
        process.close_stdin();
        process.streams.stop_feeding();
        let _ = tokio::time::timeout_at(deadline, process.streams.drained()).await;
        // nerdctl's logger stops reading when it hears of the exit.
        if let Some(logger) = process.readers.logger.take() {
            process.streams.end();
            logger.finish().await;
        }
        process.view.send_modify(|view| view.life = Life::Stopped(exit));
        let pid = process.view.borrow().pid;
        // An exec that never ran has no exit to tell of.
        if life == Life::Running || name == FIRST {
            self.events.exited(name, pid, exit);
        }
    }

    /// Removing the first process removes them all.
    pub async fn remove(&mut self, name: &str) {
        self.exited(name, KILLED).await;
        let View { life, pid, .. } = *self.get(name).view.borrow();
        let goes = |other: &String| name == FIRST || other == name;
        self.table.retain(|other, _| !goes(other));
        self.show(|shown| shown.processes.retain(|other, _| !goes(other)));
        if let (FIRST, Life::Stopped(exit)) = (name, life) {
            self.published.send_modify(|published| drop(published.containers.remove(&self.key)));
            self.events.deleted(pid, exit);
        }
    }
}
