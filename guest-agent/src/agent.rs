//! The event loop: takes the shim's messages, and tells it of output, exits and OOM kills.
//!
//! A request that fails gets a failure in reply. Any other error ends the guest.

mod adopt;
mod errands;
mod requests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::fs::File;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use smolder_proto::{
    Data, EXIT_RESERVE, Exited, Failure, OutOfMemory, ROOTFS_PROXY, Reply, Response, SHARES, reply, to_guest,
    to_host,
};

use crate::container::Container;
use crate::disks::Disks;
use crate::link::Link;
use crate::network::Network;
use crate::peaks::Peaks;
use crate::process::{Process, Source};
use crate::shares::Shares;
use crate::{sys, view};

pub struct Agent {
    link: Link,
    random: File,
    network: Network,
    shares: Option<Shares>,
    disks: Disks,
    peaks: Peaks,
    /// The pidfds of clerks that are yet to be reaped.
    dismissed: Vec<OwnedFd>,
    containers: BTreeMap<u32, Container>,
    processes: BTreeMap<u32, Process>,
    /// The Still request that waits for the containers to stop.
    stilling: Option<u64>,
    /// From Freeze until Wake, when a snapshot may cut the link at any instant.
    silent: bool,
}

#[derive(Clone, Copy)]
enum Ready {
    Memory(u32),
    Freezer,
    Clerk(u32),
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
            shares: None,
            disks: Disks::default(),
            peaks: Peaks::new(),
            dismissed: Vec::new(),
            stilling: None,
            containers: BTreeMap::new(),
            processes: BTreeMap::new(),
            silent: false,
        })
    }

    pub fn run(mut self) -> Result<Infallible> {
        loop {
            self.link.flush();
            for (ready, flags) in self.wait()? {
                match ready {
                    Ready::Memory(number) => self.report_oom(number)?,
                    Ready::Freezer => self.report_stillness()?,
                    Ready::Clerk(number) => self.hear_clerk(number)?,
                    Ready::Shares => {
                        self.shares.iter_mut().try_for_each(|shares| shares.pump(&mut self.link))?
                    }
                    Ready::Process(id, source) => self.attend(id, source, flags)?,
                    Ready::Link => self.receive()?,
                }
            }
        }
    }

    /// The link comes last: its requests change what the other events refer to.
    fn wait(&mut self) -> Result<Vec<(Ready, PollFlags)>> {
        let is_sampled = !self.silent && !self.processes.is_empty();
        let patience = is_sampled.then(|| self.peaks.attend().try_into()).transpose()?;
        let mut awaited = Vec::new();
        for (&number, container) in &self.containers {
            awaited.extend(
                container.clerk.as_ref().map(|clerk| (Ready::Clerk(number), clerk.socket(), PollFlags::IN)),
            );
        }
        if !self.silent {
            for (&number, Container { cgroup, .. }) in &self.containers {
                awaited.push((Ready::Memory(number), cgroup.memory_events(), PollFlags::PRI));
                awaited.extend(self.stilling.map(|_| (Ready::Freezer, cgroup.events(), PollFlags::PRI)));
            }
            let shares = self.shares.as_ref().and_then(|shares| shares.awaited());
            awaited.extend(shares.map(|device| (Ready::Shares, device, PollFlags::IN)));
            for (&id, process) in &self.processes {
                let sources = process.awaited().into_iter();
                awaited.extend(sources.map(|(source, fd, flags)| (Ready::Process(id, source), fd, flags)));
            }
        }
        awaited.push((Ready::Link, self.link.socket(), PollFlags::IN));
        let mut polled: Vec<_> =
            awaited.iter().map(|&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        rustix::io::retry_on_intr(|| poll(&mut polled, patience.as_ref()))?;
        let events = awaited.iter().zip(&polled).map(|(&(ready, ..), polled)| (ready, polled.revents()));
        Ok(events.filter(|(_, flags)| !flags.is_empty()).collect())
    }

    fn report_oom(&mut self, container: u32) -> Result<()> {
        if self.container(container)?.cgroup.has_new_oom_kill()? {
            self.link.send(to_host::Kind::OutOfMemory(OutOfMemory { container }))?;
        }
        Ok(())
    }

    fn report_stillness(&mut self) -> Result<()> {
        let mut is_still = true;
        // Each is read, or it would stay ready for `poll`.
        for container in self.containers.values() {
            is_still &= container.cgroup.is_frozen()?;
        }
        self.stilling
            .take_if(|_| is_still)
            .map_or(Ok(()), |request| self.reply(request, Ok(Response::default())))
    }

    fn attend(&mut self, id: u32, source: Source, flags: PollFlags) -> Result<()> {
        let is_first = self.containers.values().any(|container| container.first == Some(id));
        let process = self.processes.get_mut(&id).context("an event for no process")?;
        match (source, &mut process.input) {
            (Source::Input, Some(input)) if flags.contains(PollFlags::HUP) => input.close(),
            (Source::Input, input) => input.iter_mut().try_for_each(|input| input.pump(&mut self.link))?,
            (Source::Output(n), _) => process.outputs[n].pump(&mut self.link, 0)?,
            (Source::Report, _) => {
                let (request, outcome) = process.hear_report(is_first).context("a second report")?;
                let pid = process.pid().context("a report from no process")?;
                if outcome.is_err() {
                    sys::kill(pid, libc::SIGKILL)?;
                    process.reap()?;
                    self.processes.remove(&id);
                }
                if let Some(container) =
                    self.containers.values_mut().find(|container| container.first == Some(id))
                {
                    container.namespace = File::open(format!("/proc/{}/ns/mnt", pid.as_raw_pid())).ok();
                }
                self.peaks.expect_change();
                let pids = vec![pid.as_raw_pid().cast_unsigned()];
                self.reply(request, outcome.map(|()| Response { pids, ..Response::default() }))?;
            }
            (Source::Exit, _) => match (process.reap()?, process.container) {
                (status, Some(container)) => self.report_exit(id, container, is_first, status)?,
                (_, None) => drop(self.processes.remove(&id)),
            },
        }
        Ok(())
    }

    fn report_exit(&mut self, id: u32, container: u32, is_first: bool, status: u32) -> Result<()> {
        // A container ends with its first process, and takes unread output with it.
        let ends =
            |other, process: &Process| other == id || (is_first && process.container == Some(container));
        for (_, process) in self.processes.iter_mut().filter(|(other, process)| ends(**other, process)) {
            process.pump_outputs(&mut self.link, EXIT_RESERVE)?;
        }
        if is_first {
            let ended = self.container(container)?;
            // Its tmpfs mounts go with its namespace, and may hold all of the guest's memory.
            (ended.status, ended.namespace) = (Some(status), None);
        }
        self.report_oom(container)?;
        self.link.send(to_host::Kind::Exited(Exited { process: id, status }))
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
                    self.shares.iter_mut().for_each(|shares| shares.credit(&credit))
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
        if let (SHARES, Some(shares)) = (data.process, &mut self.shares) {
            if data.bytes.is_empty() {
                // The server is gone. This fails every request, so that its process can be killed.
                self.shares = None;
                return Ok(());
            }
            return shares.receive(data, &mut self.link);
        }
        if (data.process, data.offset) == (ROOTFS_PROXY, 0)
            && let Some(first) = self.first_of(0).ok().and_then(Process::pid)
        {
            // The container may have used up the guest's memory or PIDs. The host's request then times out.
            match view::start(first) {
                Ok(server) => drop(self.processes.insert(ROOTFS_PROXY, server)),
                Err(error) => crate::log(&format!("cannot serve the container's files: {error:#}")),
            }
        }
        let input = self.processes.get_mut(&data.process).and_then(|process| process.input.as_mut());
        input.map_or(Ok(()), |input| input.receive(data, &mut self.link))
    }

    fn reply(&mut self, id: u64, result: Result<Response>) -> Result<()> {
        let result = match result {
            Ok(answer) => reply::Result::Response(Box::new(answer)),
            Err(error) => {
                reply::Result::Failure(Failure { message: format!("{error:#}"), gone: error.is::<Gone>() })
            }
        };
        self.link.send(to_host::Kind::Reply(Reply { id, result: Some(result) }))
    }

    fn container(&mut self, number: u32) -> Result<&mut Container> {
        self.containers.get_mut(&number).context(Gone)
    }

    fn first_of(&self, number: u32) -> Result<&Process> {
        self.containers.get(&number).and_then(|container| self.processes.get(&container.first?)).context(Gone)
    }
}
