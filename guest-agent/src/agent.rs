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
    Adopt, Answer, Data, EXIT_RESERVE, Exited, FREEZE_RESERVE, Failure, OutOfMemory, Reply, Request, SHARES,
    Signal, VIEW, Wake, reply, to_guest, to_host,
};

use crate::child::Role;
use crate::container::Container;
use crate::link::Link;
use crate::network::Network;
use crate::process::{Process, Source};
use crate::{memory, root, sys, view};

pub struct Agent {
    link: Link,
    random: File,
    network: Network,
    upper: root::Transfers,
    container: Option<Container>,
    processes: BTreeMap<u32, Process>,
    /// The Still request that waits for the container to stop.
    stilling: Option<u64>,
    /// From Freeze until Wake, when a snapshot may cut the link at any instant.
    silent: bool,
}

#[derive(Clone, Copy)]
enum Ready {
    Memory,
    Freezer,
    Shares,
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
    pub fn connect(network: Network) -> Result<Self> {
        let random = File::open("/dev/urandom")?;
        Ok(Self {
            link: Link::connect()?,
            random,
            network,
            upper: root::Transfers::default(),
            stilling: None,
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
                    Ready::Freezer => self.report_stillness()?,
                    Ready::Shares => {
                        let shares = self.container.as_mut().and_then(|container| container.shares.as_mut());
                        shares.map_or(Ok(()), |shares| shares.pump(&mut self.link))?
                    }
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
            awaited
                .extend(self.stilling.map(|_| (Ready::Freezer, container.cgroup.events(), PollFlags::PRI)));
            let shares = container.shares.as_ref().and_then(|shares| shares.awaited());
            awaited.extend(shares.map(|device| (Ready::Shares, device, PollFlags::IN)));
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

    fn report_stillness(&mut self) -> Result<()> {
        if self.container()?.cgroup.is_frozen()?
            && let Some(request) = self.stilling.take()
        {
            self.reply(request, Ok(Answer::default()))?;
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
                if is_first {
                    self.container()?.status = Some(status);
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
                Some(to_guest::Kind::Data(data)) => self.deliver(data)?,
                Some(to_guest::Kind::Credit(credit)) if credit.process == SHARES => {
                    self.container()?.shares.iter_mut().for_each(|shares| shares.credit(&credit))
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

    fn deliver(&mut self, data: Data) -> Result<()> {
        let Some(container) = &mut self.container else { return Ok(()) };
        if let (SHARES, Some(shares)) = (data.process, &mut container.shares) {
            if data.bytes.is_empty() {
                // The server is gone. This fails every request, so that its process can be killed.
                container.shares = None;
                return Ok(());
            }
            return shares.receive(data, &mut self.link);
        }
        if (data.process, data.offset) == (VIEW, 0)
            && let Some(first) = self.processes.get(&container.first)
        {
            // The container may have used up the guest's memory or PIDs. The host's request then times out.
            match view::start(first.pid) {
                Ok(server) => drop(self.processes.insert(VIEW, server)),
                Err(error) => crate::log(&format!("cannot serve the container's files: {error:#}")),
            }
        }
        let input = self.processes.get_mut(&data.process).and_then(|process| process.input.as_mut());
        input.map_or(Ok(()), |input| input.receive(data, &mut self.link))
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

    /// `None` if the reply has to wait: for a new process's report, or for the freezer.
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
            Kind::Still(_) => {
                self.container()?.cgroup.freeze()?;
                self.stilling = Some(request.id);
                return self.report_stillness().map(|()| None);
            }
            Kind::Freeze(freeze) => {
                self.silent = true;
                if self.container.is_none() {
                    return Ok(Some(Answer::default()));
                }
                self.processes
                    .values_mut()
                    .try_for_each(|process| process.pump_outputs(&mut self.link, FREEZE_RESERVE))?;
                memory::shed_caches().context("cannot drop the caches")?;
                return self.inspect(&freeze.files).map(Some);
            }
            Kind::Inspect(inspect) => return self.inspect(&inspect.files).map(Some),
            Kind::ReadUpper(read) => {
                return Ok(Some(Answer { pieces: self.upper.read(read.from_start)?, ..Answer::default() }));
            }
            Kind::ReadLog(_) => return Ok(Some(Answer { log: sys::kernel_log()?, ..Answer::default() })),
            Kind::Survey(_) => return Ok(Some(Answer { files: memory::survey(), ..Answer::default() })),
            Kind::Adopt(adopt) => self.adopt(&adopt)?,
            Kind::WriteUpper(write) => self.upper.write(write.pieces)?,
            Kind::MountRoot(root) => root::mount_all(&root)?,
            Kind::Network(network) => self.network.join(&network)?,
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
        let Container { cgroup, shares, .. } = self.container()?;
        let waited = shares.as_mut().map(|shares| shares.count_wait()).unwrap_or_default();
        let (upper_bytes, upper_inodes) = root::usage()?;
        Ok(Answer {
            pids: cgroup.pids(),
            files: cgroup.read(files),
            upper_bytes,
            upper_inodes,
            share_wait_micros: waited.as_micros().try_into()?,
            ..Answer::default()
        })
    }

    fn adopt(&mut self, adopt: &Adopt) -> Result<()> {
        let container = self.container.as_mut().context("no container")?;
        container.shares.iter_mut().try_for_each(|shares| shares.start_over(&mut self.link))?;
        let first = container.first;
        if let Some(status) = container.status {
            self.link.send(to_host::Kind::Exited(Exited { process: first, status }))?;
        }
        if let Some(mut server) = self.processes.remove(&VIEW).filter(|server| server.pidfd().is_some()) {
            // It may be waiting for a bind mount, which only the agent can answer.
            sys::kill(server.pid, libc::SIGKILL)?;
            (server.input, server.outputs) = (None, Vec::new());
            let unused =
                (1..VIEW).rev().find(|id| !self.processes.contains_key(id)).context("no ID is free")?;
            self.processes.insert(unused, server);
        }
        self.processes.retain(|_, process| process.pidfd().is_some());
        for (&id, process) in &mut self.processes {
            process.input.iter_mut().for_each(|input| input.start_over(id != first));
            for output in &mut process.outputs {
                output.start_over(id == first && adopt.streams().any(|stream| stream == output.stream));
            }
        }
        self.network.leave()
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
        (self.silent, self.stilling) = (false, None);
        self.container.as_ref().map_or(Ok(()), |container| container.cgroup.thaw())
    }
}
