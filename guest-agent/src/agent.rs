//! The event loop: serves the shim's requests, and tells it of output, exits and OOM kills.
//!
//! A request that fails gets a failure in reply. Any other error ends the guest.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::Pid;
use rustix::time::{ClockId, clock_settime};
use smolder_proto::request::Kind;
use smolder_proto::{
    Answer, EXIT_RESERVE, Exited, FREEZE_RESERVE, Failure, OutOfMemory, Reply, Request, Signal, Wake, reply,
    to_guest, to_host,
};

use crate::child::Role;
use crate::container::Container;
use crate::link::Link;
use crate::process::{Process, Source};
use crate::sys;

pub struct Agent {
    link: Link,
    random: File,
    container: Option<Container>,
    processes: BTreeMap<u32, Process>,
    /// From Freeze until Wake, when a snapshot may cut the link at any instant.
    silent: bool,
}

#[derive(Clone, Copy)]
enum Ready {
    Memory,
    Process(u32, Source),
    Link,
}

#[derive(Debug)]
struct Gone;

impl std::fmt::Display for Gone {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("process already finished")
    }
}

impl Agent {
    pub fn connect() -> Result<Self> {
        let random = File::open("/dev/urandom")?;
        Ok(Self {
            link: Link::connect()?,
            random,
            container: None,
            processes: BTreeMap::new(),
            silent: false,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        loop {
            self.link.flush();
            for (ready, flags) in self.wait()? {
                match ready {
                    Ready::Memory => self.report_oom()?,
                    Ready::Process(id, source) => self.attend(id, source, flags)?,
                    Ready::Link => self.receive()?,
                }
            }
        }
    }

    /// The link comes last: its requests change what the other events refer to.
    fn wait(&self) -> Result<Vec<(Ready, PollFlags)>> {
        let mut awaited = Vec::new();
        if let Some(container) = self.container.as_ref().filter(|_| !self.silent) {
            awaited.push((Ready::Memory, container.cgroup.memory_events(), PollFlags::PRI));
            for (&id, process) in &self.processes {
                let sources = process.awaited().into_iter();
                awaited.extend(sources.map(|(source, fd, flags)| (Ready::Process(id, source), fd, flags)));
            }
        }
        awaited.push((Ready::Link, self.link.socket(), PollFlags::IN));
        let mut polled: Vec<_> =
            awaited.iter().map(|&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, None))?;
        let events = awaited.iter().zip(&polled).map(|(&(ready, ..), polled)| (ready, polled.revents()));
        Ok(events.filter(|(_, flags)| !flags.is_empty()).collect())
    }

    fn report_oom(&mut self) -> Result<()> {
        if self.container()?.cgroup.has_new_oom_kill()? {
            self.link.send(to_host::Kind::OutOfMemory(OutOfMemory {}))?;
        }
        Ok(())
    }

    fn attend(&mut self, id: u32, source: Source, flags: PollFlags) -> Result<()> {
        let is_first = self.container()?.first == id;
        let process = self.processes.get_mut(&id).context("an event for no process")?;
        match (source, &mut process.input) {
            (Source::Input, Some(input)) if flags.contains(PollFlags::HUP) => input.close(),
            (Source::Input, input) => input.iter_mut().try_for_each(|input| input.pump(&mut self.link))?,
            (Source::Output(n), _) => process.outputs[n].pump(&mut self.link, 0)?,
            (Source::Report, _) => {
                let (request, outcome) = process.hear_report(is_first).context("a second report")?;
                let pid = process.pid.as_raw_pid().cast_unsigned();
                if outcome.is_err() {
                    sys::kill(process.pid, libc::SIGKILL)?;
                    process.reap()?;
                    self.processes.remove(&id);
                }
                self.reply(request, outcome.map(|()| Answer { pids: vec![pid], ..Answer::default() }))?;
            }
            (Source::Exit, _) => {
                let status = process.reap()?;
                // The guest ends with its first process, and takes unread output with it.
                for (_, process) in self.processes.iter_mut().filter(|&(&other, _)| is_first || other == id) {
                    process.pump_outputs(&mut self.link, EXIT_RESERVE)?;
                }
                self.report_oom()?;
                self.link.send(to_host::Kind::Exited(Exited { process: id, status }))?;
            }
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<()> {
        self.link.fill()?;
        while let Some(message) = self.link.next()? {
            match message.kind {
                Some(to_guest::Kind::Request(request)) => {
                    let id = request.id;
                    if let Some(result) = self.serve(request).transpose() {
                        self.reply(id, result)?;
                    }
                }
                Some(to_guest::Kind::Data(data)) => {
                    if let Some(input) = self.processes.get_mut(&data.process).and_then(|p| p.input.as_mut())
                    {
                        input.receive(data, &mut self.link)?;
                    }
                }
                Some(to_guest::Kind::Credit(credit)) => {
                    let outputs =
                        self.processes.get_mut(&credit.process).into_iter().flat_map(|p| &mut p.outputs);
                    outputs.for_each(|output| output.credit(&credit));
                }
                None => bail!("the shim sent a message that this agent does not know"),
            }
        }
        Ok(())
    }

    fn reply(&mut self, id: u64, result: Result<Answer>) -> Result<()> {
        let result = match result {
            Ok(answer) => reply::Result::Answer(answer),
            Err(error) => {
                reply::Result::Failure(Failure { message: format!("{error:#}"), gone: error.is::<Gone>() })
            }
        };
        self.link.send(to_host::Kind::Reply(Reply { id, result: Some(result) }))
    }

    /// `None` if the reply has to wait for a new process's report.
    fn serve(&mut self, request: Request) -> Result<Option<Answer>> {
        match request.kind.context("this guest's agent is too old for the request")? {
            Kind::Create(spec) => {
                ensure!(self.container.is_none(), "this guest already has its container");
                let first = spec.first.as_ref().context("no process")?;
                let container = self.container.insert(Container::create(&spec, first.id)?);
                let process =
                    Process::spawn(request.id, first, Role::First(&spec), container.cgroup.folder())?;
                self.processes.insert(first.id, process);
                return Ok(None);
            }
            Kind::Exec(spec) => {
                let container = self.container.as_ref().context("no container")?;
                let beside = self.processes.get(&container.first).and_then(Process::pidfd).context(Gone)?;
                let role = Role::Later { beside, seccomp: container.seccomp.as_ref() };
                let process = Process::spawn(request.id, &spec, role, container.cgroup.folder())?;
                self.processes.insert(spec.id, process);
                return Ok(None);
            }
            Kind::Freeze(freeze) => {
                self.silent = true;
                let Some(container) = &self.container else { return Ok(Some(Answer::default())) };
                container.cgroup.freeze(Duration::from_millis(freeze.timeout_ms.into()))?;
                self.processes
                    .values_mut()
                    .try_for_each(|process| process.pump_outputs(&mut self.link, FREEZE_RESERVE))?;
                return self.inspect(&freeze.files).map(Some);
            }
            Kind::Inspect(inspect) => return self.inspect(&inspect.files).map(Some),
            Kind::Wake(wake) => self.wake(wake)?,
            Kind::Start(_) => {
                let first = self.container()?.first;
                self.living(first)?.release()?;
            }
            Kind::Signal(signal) => self.signal(signal)?,
            Kind::Resize(size) => self.living(size.process)?.resize(&size)?,
            Kind::Update(limits) => self.container()?.cgroup.limit(&limits)?,
            Kind::Forget(forget) => {
                self.processes.retain(|&id, p| id != forget.process || p.pidfd().is_some())
            }
        }
        Ok(Some(Answer::default()))
    }

    fn container(&mut self) -> Result<&mut Container> {
        self.container.as_mut().context("no container")
    }

    fn living(&mut self, id: u32) -> Result<&mut Process> {
        self.processes.get_mut(&id).filter(|process| process.pidfd().is_some()).context(Gone)
    }

    fn inspect(&mut self, files: &[String]) -> Result<Answer> {
        let cgroup = &self.container()?.cgroup;
        Ok(Answer { pids: cgroup.pids(), files: cgroup.read(files) })
    }

    fn signal(&mut self, Signal { process, signal, all }: Signal) -> Result<()> {
        let pids = if all {
            self.container()?
                .cgroup
                .pids()
                .iter()
                .filter_map(|pid| Pid::from_raw(pid.cast_signed()))
                .collect()
        } else {
            vec![self.living(process)?.pid]
        };
        pids.into_iter().try_for_each(|pid| match sys::kill(pid, signal) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(()),
            sent => sent.with_context(|| format!("cannot send signal {signal}")),
        })
    }

    fn wake(&mut self, wake: Wake) -> Result<()> {
        let now = Duration::from_nanos(wake.unix_nanos).try_into()?;
        clock_settime(ClockId::Realtime, now).context("cannot set the clock")?;
        sys::reseed(self.random.as_fd(), wake.entropy[..].try_into()?).context("cannot reseed")?;
        for missed in wake.missed {
            if let Err(error) = self.serve(missed)
                && !error.is::<Gone>()
            {
                crate::log(&format!("{error:#}"));
            }
        }
        self.silent = false;
        self.container.as_ref().map_or(Ok(()), |container| container.cgroup.thaw())
    }
}
