//! What the agent does for each of the shim's requests. `agent.proto` describes them.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::Pid;
use rustix::time::{ClockId, clock_settime};
use smolder_proto::request::Kind;
use smolder_proto::{FREEZE_RESERVE, Request, Response, SHARES_DIR, Signal, Wake};

use super::{Agent, Gone};
use crate::child::{First, Role};
use crate::container::{self, Container};
use crate::process::Process;
use crate::shares::Shares;
use crate::streams::Input;
use crate::{bake, disks, memory, network, sys};

/// There is a letter for each.
const MAX_DRIVES: u32 = 26;

impl Agent {
    /// `None` if the reply has to wait: for a new process's report, the freezer or a clerk.
    pub(super) fn serve(&mut self, request: Request) -> Result<Option<Response>> {
        let (mut answer, number) = (Response::default(), request.container);
        match request.kind.context("this guest's agent is too old for the request")? {
            Kind::Create(spec) => return self.create(request.id, number, &spec).map(|()| None),
            Kind::Exec(spec) => {
                let beside = self.first_of(number)?.pidfd().context(Gone)?;
                let Container { seccomp, cgroup, .. } = &self.containers[&number];
                let role = Role::Later { beside, seccomp: seccomp.as_ref() };
                let process = Process::spawn(request.id, number, &spec, role, cgroup.folder())?;
                self.processes.insert(spec.id, process);
                return Ok(None);
            }
            Kind::Freeze(_) => {
                self.containers.values().try_for_each(|container| container.cgroup.freeze())?;
                self.stilling = Some(request.id);
                return self.report_stillness().map(|()| None);
            }
            Kind::FsRequest(errand) => return self.delegate(request.id, number, errand).map(|()| None),
            Kind::Flush(_) => self.disks.freeze()?,
            Kind::Grow(grow) => self.disks.grow(grow.disk, grow.bytes)?,
            Kind::ResizeUpper(root) => self.container(number)?.root.resize(&root)?,
            Kind::BindStreams(handover) => {
                self.living(handover.process)?.go_on(handover.process, &handover.streams)
            }
            Kind::Quiesce(freeze) => answer = self.freeze(&freeze.files)?,
            Kind::Inspect(inspect) => {
                answer = self.inspect(number, &inspect.files, inspect.pod_containers)?;
                answer.users = container::living_users(&answer.pids, inspect.users);
            }
            Kind::ReadUpper(read) => answer.pieces = self.container(number)?.root.read(read)?,
            Kind::ReadLog(_) => answer.log = sys::kernel_log()?,
            Kind::ProbeMemory(_) => answer.files = memory::survey(),
            Kind::FindFreeSlot(_) => {
                let is_vacant =
                    |number| !self.containers.contains_key(&number) && container::is_vacant(number);
                answer.free_slot = (1..MAX_DRIVES).find(|&number| is_vacant(number)).unwrap_or(0);
            }
            Kind::Reattach(adopt) => self.adopt(&adopt)?,
            Kind::Bake(_) => answer = self.bake()?,
            Kind::WriteUpper(write) => {
                let drive = self.container(number)?.root.upper_disk;
                self.disks.thaw_one(drive);
                self.container(number)?.root.write(write.pieces)?;
            }
            Kind::MountRoot(root) => {
                ensure!(!self.containers.contains_key(&number), "this guest already has that container");
                self.containers.insert(number, Container::mount(number, &root, &mut self.disks)?);
            }
            Kind::Remove(_) => self.remove(number)?,
            Kind::Network(network) => self.network.join(&network)?,
            Kind::Dial(dial) => {
                let socket = network::dial(dial.port.try_into()?)?;
                self.processes.insert(dial.process, Process::behind(dial.process, None, socket)?);
            }
            Kind::Wake(wake) => self.wake(wake)?,
            Kind::Start(_) => {
                let first = self.container(number)?.first.context(Gone)?;
                self.living(first)?.release()?;
            }
            Kind::Signal(signal) => self.signal(number, signal)?,
            Kind::Resize(size) => self.living(size.process)?.resize(&size)?,
            Kind::Update(limits) => self.container(number)?.cgroup.limit(&limits)?,
            Kind::Forget(forget) => {
                self.processes.retain(|&id, p| id != forget.process || p.pidfd().is_some())
            }
        }
        Ok(Some(answer))
    }

    fn living(&mut self, id: u32) -> Result<&mut Process> {
        self.processes.get_mut(&id).filter(|process| process.pidfd().is_some()).context(Gone)
    }

    fn create(&mut self, request: u64, number: u32, spec: &smolder_proto::Container) -> Result<()> {
        let first = spec.init.as_ref().context("no process")?;
        self.container(number)?.configure(spec, first.id)?;
        let is_shared =
            |mount: &smolder_proto::Mount| mount.r#type == "bind" && mount.source.starts_with(SHARES_DIR);
        if spec.mounts.iter().any(is_shared) {
            self.mount_shares()?;
        }
        for volume in spec.mounts.iter().filter(|mount| mount.r#type == disks::VOLUME) {
            self.disks.provide(volume, first)?;
        }
        let pidfd_of = |number| {
            let pidfd = self.first_of(number).ok().and_then(Process::pidfd);
            pidfd.context("the container whose namespaces it is to join has ended")
        };
        let Container { root, cgroup, .. } = &self.containers[&number];
        let role = Role::First(First {
            container: spec,
            root: &root.path(),
            pod: (number > 0).then(|| pidfd_of(0)).transpose()?,
            pids_of: spec.pids_of.map(pidfd_of).transpose()?,
        });
        let process = Process::spawn(request, number, first, role, cgroup.folder())?;
        self.processes.insert(first.id, process);
        Ok(())
    }

    pub(super) fn mount_shares(&mut self) -> Result<()> {
        if self.shares.is_none() {
            self.shares = Some(Shares::mount()?);
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, number: u32) -> Result<()> {
        self.processes.retain(|_, process| {
            if process.container == Some(number) {
                process.disown();
            }
            process.container.is_some() || process.pidfd().is_some()
        });
        let Some(container) = self.containers.remove(&number) else { return Ok(()) };
        let killed = container.cgroup.kill();
        self.dismiss(container.clerk);
        killed
    }

    fn freeze(&mut self, files: &[String]) -> Result<Response> {
        self.silent = true;
        if self.containers.is_empty() {
            return Ok(Response::default());
        }
        self.processes
            .values_mut()
            .try_for_each(|process| process.pump_outputs(&mut self.link, FREEZE_RESERVE))?;
        // What is written first can be dropped.
        self.disks.sync()?;
        memory::shed_caches().context("cannot drop the caches")?;
        self.disks.freeze()?;
        self.inspect(0, files, true)
    }

    fn inspect(&mut self, number: u32, files: &[String], pod_containers: bool) -> Result<Response> {
        let mut answer = self.container(number)?.inspect(files)?;
        for (&number, member) in self.containers.range(1..).filter(|_| pod_containers) {
            answer.pod_containers.insert(number, member.inspect(files)?);
        }
        let waited = self.shares.as_mut().map(Shares::count_wait).unwrap_or_default();
        self.peaks.sample();
        (answer.peak_scratch_bytes, answer.peak_process_bytes) = (self.peaks.scratch, self.peaks.processes);
        Ok(Response { share_wait_micros: waited.as_micros().try_into()?, ..answer })
    }

    fn bake(&mut self) -> Result<Response> {
        let mut report = Response::default();
        for (&number, container) in &self.containers {
            let first = self.first_of(number)?.pid().context(Gone)?;
            bake::clean(first, &container.root.upper(), &container.cgroup.pids(), &mut report)?;
        }
        self.processes.values_mut().filter_map(|process| process.input.as_mut()).for_each(Input::scrub);
        self.shares.iter_mut().for_each(Shares::scrub);
        self.containers.values_mut().for_each(|container| container.root.scrub());
        bake::overwrite_freed().context("cannot clear the freed memory").map(|()| report)
    }

    fn signal(&mut self, number: u32, Signal { process, signal, all }: Signal) -> Result<()> {
        let pids: Vec<_> = if all {
            let pids = self.container(number)?.cgroup.pids();
            pids.iter().filter_map(|pid| Pid::from_raw(pid.cast_signed())).collect()
        } else {
            self.living(process)?.pid().into_iter().collect()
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
        self.disks.thaw();
        for deferred in wake.deferred {
            if let Err(error) = self.serve(deferred)
                && !error.is::<Gone>()
            {
                crate::log(&format!("{error:#}"));
            }
        }
        (self.silent, self.stilling) = (false, None);
        self.containers
            .values()
            .filter(|_| !wake.stay_frozen)
            .try_for_each(|container| container.cgroup.thaw())
    }
}
