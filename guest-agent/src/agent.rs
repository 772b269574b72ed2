//! The event loop. It serves the shim's requests, and reports output, exits and OOM kills to the shim.
//!
//! `agent.proto` describes each request. An error in a request becomes a failure in the reply. Any other
//! error ends the loop, and with it the guest.

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, poll};
use smolder_proto::request::Kind;
use smolder_proto::{
    Credit, Data, FindPendingWork, FsRequest, Mount, QUIESCE_RESERVE, ROOTFS_PROXY, Reattach, Request,
    Response, Root, SHARES, SHARES_DIR, Save, StreamBinding, Track, Wake, WriteUpper, fs_request, save,
    to_guest, to_host,
};
use smolder_tracker::Restored;

use crate::clock::{self, Clock};
use crate::connection::{Connection, Outbox};
use crate::disks::Disks;
use crate::error::Gone;
use crate::fs_worker::FsReply;
use crate::network::Network;
use crate::peaks::MemoryPeaks;
use crate::pending_work::{Facts, Search};
use crate::process::{Process, ProcessEvent};
use crate::runtime::Runtime;
use crate::saves::{Saves, SavesEvent};
use crate::shares::{Shares, SharesEvent, relay_during};
use crate::spill::Spill;
use crate::staged::StagedDirs;
use crate::{bake, cgroup, container, disks, kernel_limits, kmsg, memory, modules, sys};

/// The failure of an exec that the shim forgot before the exec had started.
const EXEC_CANCELLED: &str = "the exec was cancelled before it started";

/// All of the agent's state.
pub struct Agent {
    connection: Connection,
    /// `/dev/urandom`, through which each wake reseeds the kernel.
    random: File,
    clock: Clock,
    network: Network,
    /// The shares, which are mounted when a container first needs them.
    shares: Option<Shares>,
    staged: StagedDirs,
    disks: Disks,
    spill: Option<Spill>,
    peaks: MemoryPeaks,
    runtime: Runtime,
    saves: Saves,
    search: Search,
    /// Whether a save has frozen the containers.
    is_frozen_for_save: bool,
    /// The ID of the Freeze request that is waiting for the containers to stop.
    pending_freeze: Option<u64>,
    /// Set from Freeze until the Wake that thaws the containers.
    is_frozen: bool,
    /// Set from Quiesce until Wake. A snapshot may then cut the connection at any moment, so the agent
    /// sends only replies.
    is_quiesced: bool,
}

/// What a ready file descriptor means. Each number is a container's number or a process's ID.
#[derive(Clone, Copy)]
enum Event {
    MemoryEvents(u32),
    /// Some container has reached a memory limit.
    MemoryPressure,
    /// The upper of a staged directory has grown.
    StagedGrowth,
    Freezer,
    FsWorker(u32),
    /// The search for pending work has a result.
    Search,
    Saves(SavesEvent),
    Shares(SharesEvent),
    Process(u32, ProcessEvent),
    Connection,
}

impl Agent {
    /// Connects to the shim.
    pub fn connect(network: Network) -> Result<Self> {
        let random = File::open("/dev/urandom")?;
        Ok(Self {
            connection: Connection::connect()?,
            random,
            clock: Clock::default(),
            network,
            shares: None,
            staged: StagedDirs::default(),
            disks: Disks::default(),
            spill: None,
            peaks: MemoryPeaks::new(),
            runtime: Runtime::default(),
            saves: Saves::default(),
            search: Search::default(),
            is_frozen_for_save: false,
            pending_freeze: None,
            is_frozen: false,
            is_quiesced: false,
        })
    }

    /// Handles events until a fatal error occurs.
    pub fn run(mut self) -> Result<Infallible> {
        loop {
            if !self.is_quiesced
                && let Some(report) = self.saves.take_report()
            {
                self.connection.send(to_host::Kind::SaveWanted(report))?;
            }
            self.shares.take_if(|shares| shares.has_lost_server());
            if let Some(shares) = &mut self.shares {
                shares.start_worker_if_needed()?;
                shares.adjust_transport(!self.is_frozen, &mut self.connection)?;
            }
            self.reply_if_frozen()?;
            self.runtime.processes.remove_ended_connections();
            self.connection.flush();
            for (event, flags) in self.wait()? {
                match event {
                    Event::MemoryEvents(number) => {
                        self.runtime.report_oom(number, self.connection.outbox())?
                    }
                    Event::MemoryPressure => self.balance_spill(),
                    Event::StagedGrowth => {
                        self.staged.take_growth();
                        self.balance_spill();
                    }
                    // The next round of the loop looks at the freezer.
                    Event::Freezer => {}
                    Event::FsWorker(number) => self.relay_fs_reply(number)?,
                    Event::Search => {
                        let reply = self.search.receive();
                        self.relay(reply)?;
                    }
                    Event::Saves(event) => self.handle_saves_event(event, flags)?,
                    Event::Shares(event) => self.handle_shares_event(event, flags)?,
                    Event::Process(id, ProcessEvent::SetupReport) => self.finish_setup(id)?,
                    Event::Process(id, event) => self.use_streams(id, |runtime, outbox| {
                        runtime.handle_event(id, event, flags, outbox)
                    })??,
                    Event::Connection => drop(self.connection.read()),
                }
            }
            self.handle_messages()?;
        }
    }

    // Events

    /// Waits until a descriptor is ready or the next memory sample is due, and returns the ready events.
    fn wait(&mut self) -> Result<Vec<(Event, PollFlags)>> {
        let is_sampling = !self.is_quiesced && !self.runtime.processes.is_empty();
        if is_sampling && self.peaks.sample_if_due() {
            self.balance_spill();
        }
        let timeout = if is_sampling { Some(self.peaks.time_to_next_sample().try_into()?) } else { None };
        let interests = self.interests();
        let mut fds: Vec<_> =
            interests.iter().map(|&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let events = interests.iter().zip(&fds).map(|(&(event, ..), fd)| (event, fd.revents()));
        Ok(events.filter(|(_, flags)| !flags.is_empty()).collect())
    }

    /// Lists the descriptors to poll, in the order in which their events are handled.
    fn interests(&self) -> Vec<(Event, BorrowedFd<'_>, PollFlags)> {
        let mut interests = Vec::new();
        for (number, container) in self.runtime.containers.iter() {
            if let Some(socket) = container.fs_worker_socket() {
                interests.push((Event::FsWorker(number), socket, PollFlags::IN));
            }
        }
        interests.extend(self.search.socket().map(|socket| (Event::Search, socket, PollFlags::IN)));
        for (event, fd) in self.saves.interests(self.is_quiesced) {
            interests.push((Event::Saves(event), fd, PollFlags::IN));
        }
        if !self.is_quiesced {
            for (number, container) in self.runtime.containers.iter() {
                let cgroup = container.cgroup();
                interests.push((Event::MemoryEvents(number), cgroup.memory_events(), PollFlags::PRI));
                if self.pending_freeze.is_some() {
                    interests.push((Event::Freezer, cgroup.events(), PollFlags::PRI));
                }
            }
            if let Some(spill) = &self.spill {
                interests.push((Event::MemoryPressure, spill.memory_events(), PollFlags::PRI));
            }
            interests.extend(self.staged.growth().map(|growth| (Event::StagedGrowth, growth, PollFlags::IN)));
            for (event, fd, flags) in self.shares.iter().flat_map(Shares::interests) {
                interests.push((Event::Shares(event), fd, flags));
            }
            for (id, process) in self.runtime.processes.iter() {
                for (event, fd, flags) in process.interests() {
                    interests.push((Event::Process(id, event), fd, flags));
                }
            }
        }
        // The connection comes last, because a request can remove what the other events refer to.
        interests.push((Event::Connection, self.connection.as_fd(), PollFlags::IN));
        interests
    }

    /// A failure is only logged, since the next round may succeed.
    fn balance_spill(&mut self) {
        if let Some(Err(error)) = self.spill.as_mut().map(|spill| spill.balance(&self.runtime.containers)) {
            kmsg::log(&format!("cannot spill the upper: {error:#}"));
        }
    }

    /// Answers the pending Freeze request if every container has stopped, and the shares have no direct connection.
    fn reply_if_frozen(&mut self) -> Result<()> {
        if let Some(request_id) = self.pending_freeze
            && self.runtime.containers.are_frozen()?
            && self.shares.iter().all(Shares::is_on_link)
        {
            self.pending_freeze = None;
            let response = Response { may_need_save: self.saves.may_need_save(), ..Response::default() };
            self.connection.reply(request_id, Ok(response))?;
        }
        Ok(())
    }

    fn relay_fs_reply(&mut self, number: u32) -> Result<()> {
        let reply = self.runtime.containers.receive_fs_reply(number)?;
        self.relay(reply)
    }

    fn relay(&mut self, reply: Option<FsReply>) -> Result<()> {
        reply.map_or(Ok(()), |(request_id, result)| self.connection.reply(request_id, result))
    }

    fn handle_shares_event(&mut self, event: SharesEvent, flags: PollFlags) -> Result<()> {
        let Some(shares) = &mut self.shares else { return Ok(()) };
        match shares.handle_event(event, flags, &mut self.connection)? {
            Some((caller, socket)) => {
                self.runtime.connect_to_host_socket(caller, socket, self.connection.outbox())
            }
            None => Ok(()),
        }
    }

    fn handle_saves_event(&mut self, event: SavesEvent, flags: PollFlags) -> Result<()> {
        let replies = self.saves.handle_event(event, flags);
        if self.pending_freeze.is_some() {
            self.saves.sync_calls_mut().restart_all();
        }
        self.relay_save_replies(replies)
    }

    /// Sends the replies to steps of a save. The containers thaw as soon as the changes are complete.
    fn relay_save_replies(&mut self, replies: Vec<FsReply>) -> Result<()> {
        for (request_id, result) in replies {
            if !result
                .as_ref()
                .is_ok_and(|response| response.changes.as_ref().is_some_and(|batch| !batch.is_complete))
            {
                self.set_frozen_for_save(false)?;
            }
            self.connection.reply(request_id, result)?;
        }
        Ok(())
    }

    /// Calls `work`, which reads, writes or closes the streams of the process `id`.
    fn use_streams<T>(&mut self, id: u32, work: impl FnOnce(&mut Runtime, &mut Outbox) -> T) -> Result<T> {
        if self.runtime.processes.get(id).is_none_or(Process::is_socket) {
            return Ok(work(&mut self.runtime, self.connection.outbox()));
        }
        self.use_pipes(work)
    }

    /// Calls `work`, which reads, writes or closes pipes. [`relay_during`] says why that needs care.
    fn use_pipes<T>(&mut self, work: impl FnOnce(&mut Runtime, &mut Outbox) -> T) -> Result<T> {
        match self.shares.as_mut().filter(|shares| !self.is_quiesced && shares.may_block_pipes()) {
            Some(shares) => {
                relay_during(shares, &mut self.connection, |outbox| work(&mut self.runtime, outbox))
            }
            None => Ok(work(&mut self.runtime, self.connection.outbox())),
        }
    }

    /// Answers the Create or Exec request of a child that has reported how its set-up went.
    fn finish_setup(&mut self, id: u32) -> Result<()> {
        let process = self.runtime.processes.get_mut(id).context("an event names an unknown process")?;
        let Some((request_id, mut outcome)) = process.receive_setup_report(self.saves.sync_calls_mut())?
        else {
            return Ok(());
        };
        let pid = process.pid().context("a reaped process reported on its set-up")?;
        // Tracking begins only now, so that the mount points which the set-up has made cause no save.
        let interval = self.runtime.containers.find_by_init(id).map(|container| container.sync_interval());
        if let Some(interval) = interval.filter(|interval| !interval.is_zero()) {
            outcome = outcome.and_then(|()| self.saves.track(interval, 0, Restored::default()));
        }
        if outcome.is_err() {
            sys::kill(pid, libc::SIGKILL)?;
            process.reap()?;
            self.runtime.processes.remove(id);
        }
        if let Some(container) = self.runtime.containers.find_by_init(id) {
            container.hold_mount_namespace(pid);
        }
        self.peaks.expect_change();
        let pids = vec![pid.as_raw_pid().cast_unsigned()];
        self.connection.reply(request_id, outcome.map(|()| Response { pids, ..Response::default() }))
    }

    // Messages from the shim

    /// Handles every whole message that has been read.
    fn handle_messages(&mut self) -> Result<()> {
        while let Some(message) = self.connection.next_message()? {
            match message.kind {
                Some(to_guest::Kind::Request(request)) => self.handle_request(request)?,
                Some(to_guest::Kind::Data(data)) => self.handle_data(data)?,
                Some(to_guest::Kind::Credit(credit)) => self.handle_credit(&credit),
                None => bail!("the shim sent a message that this agent does not know"),
            }
        }
        Ok(())
    }

    fn handle_request(&mut self, request: Request) -> Result<()> {
        let request_id = request.id;
        // If the guest has stalled, the shim may already have reported this exec as failed.
        if let Some(Kind::Exec(spec)) = &request.kind
            && self.connection.has_forget_for(spec.id)?
        {
            return self.connection.reply(request_id, Err(anyhow!(EXEC_CANCELLED)));
        }
        match self.serve(request).transpose() {
            Some(result) => self.connection.reply(request_id, result),
            None => Ok(()),
        }
    }

    fn handle_data(&mut self, data: Data) -> Result<()> {
        if data.process == SHARES
            && let Some(shares) = &mut self.shares
        {
            return shares.receive(data, &mut self.connection);
        }
        if data.process == ROOTFS_PROXY && data.offset == 0 {
            self.runtime.start_rootfs_proxy();
        }
        self.use_streams(data.process, |runtime, outbox| match runtime.processes.get_mut(data.process) {
            Some(process) => process.receive_input(data, outbox),
            None => Ok(()),
        })?
    }

    fn handle_credit(&mut self, credit: &Credit) {
        if credit.process == SHARES {
            if let Some(shares) = &mut self.shares {
                shares.credit(credit);
            }
        } else if let Some(process) = self.runtime.processes.get_mut(credit.process) {
            process.credit(credit);
        }
    }

    // Requests

    /// Carries out a request. Returns `None` if a later event sends the reply: a new process's report,
    /// the freezer, or a filesystem worker.
    fn serve(&mut self, request: Request) -> Result<Option<Response>> {
        let number = request.container;
        let mut response = Response::default();
        match request.kind.context("this guest's agent is too old for the request")? {
            Kind::Create(spec) => return self.create(request.id, number, &spec).map(|()| None),
            Kind::Exec(spec) => return self.runtime.exec(request.id, number, &spec).map(|()| None),
            Kind::Freeze(_) => return self.freeze(request.id).map(|()| None),
            Kind::FsRequest(FsRequest { kind: Some(fs_request::Kind::Stage(stage)), .. }) => {
                let signal = self.mount_shares()?.listen_for_changes();
                self.staged.mount(stage, signal)?;
            }
            // A quiesced guest is being inspected, and nothing serves its shares.
            Kind::FsRequest(FsRequest { kind: Some(fs_request::Kind::FlushStaged(_)), .. })
                if self.is_quiesced => {}
            Kind::FsRequest(work) => return self.send_to_fs_worker(request.id, number, work).map(|()| None),

            Kind::Save(save) => return self.save(request.id, save).map(|()| None),
            Kind::FindPendingWork(find) => return self.find_pending_work(request.id, find).map(|()| None),
            Kind::Start(_) => self.runtime.start(number)?,
            Kind::Signal(signal) => self.runtime.signal(number, signal)?,
            Kind::Resize(size) => self.runtime.processes.living(size.process)?.resize_terminal(&size)?,
            Kind::BindStreams(StreamBinding { process, streams, .. }) => {
                self.runtime.processes.living(process)?.rebind(process, &streams);
            }
            Kind::Dial(dial) => self.runtime.dial(dial)?,
            Kind::Forget(forget) => self.forget(forget.process)?,

            Kind::FindFreeSlot(_) => {
                response.free_slot = self.runtime.containers.find_free_slot().unwrap_or(0)
            }
            Kind::EnableSpill(enable) => self.spill = Some(Spill::enable(enable.disk, enable.bytes)?),
            Kind::MountModules(mount) => modules::enable(mount.disk)?,
            Kind::RaiseLimits(limits) => kernel_limits::raise(&limits, &self.network)?,
            Kind::MoveSpill(to) => {
                self.spill.as_mut().context("the guest has no spill file")?.move_to(to.offset)?
            }
            Kind::MountRoot(root) => self.mount_root(number, &root)?,
            Kind::Network(network) => self.network.configure(&network)?,
            Kind::Update(limits) => {
                self.runtime.containers.get_mut(number)?.cgroup_mut().set_limits(&limits)?
            }
            Kind::Inspect(inspect) => {
                response = self.inspect(number, &inspect.files, inspect.pod_containers)?;
                response.users = container::users_in_use(&response.pids, inspect.users);
            }
            Kind::Remove(_) => self.use_pipes(|runtime, _| runtime.remove_container(number))??,

            Kind::ReadUpper(read) => {
                if read.in_place {
                    self.disks.freeze()?;
                }
                response.pieces = self.runtime.containers.get_mut(number)?.rootfs_mut().read_upper(read)?;
            }
            Kind::WriteUpper(write) => self.write_upper(number, write)?,
            Kind::Track(track) => self.track(track)?,
            Kind::ResizeUpper(root) => self.resize_upper(number, &root)?,
            Kind::Grow(grow) => self.disks.grow(grow.disk, grow.bytes)?,
            Kind::Flush(_) => self.disks.freeze()?,

            Kind::Quiesce(quiesce) => response = self.quiesce(&quiesce.files)?,
            Kind::Bake(_) => response = self.bake()?,
            Kind::Reattach(reattach) => self.reattach(&reattach)?,
            Kind::Wake(wake) => self.wake(wake)?,
            Kind::ReadClock(_) => response.unix_nanos = clock::now().as_nanos().try_into()?,
            Kind::AdjustClock(adjust) => clock::adjust(adjust.nanos)?,
            Kind::ReadLog(_) => response.log = sys::read_kernel_log()?,
            Kind::ProbeMemory(_) => response.files = memory::probe(),
        }
        Ok(Some(response))
    }

    fn mount_root(&mut self, number: u32, root: &Root) -> Result<()> {
        if root.swap_bytes > 0 {
            self.peaks.count_swap();
        }
        self.spill.iter_mut().for_each(|spill| spill.configure(root));
        self.runtime.containers.mount(number, root, &mut self.disks)
    }

    fn resize_upper(&mut self, number: u32, root: &Root) -> Result<()> {
        self.runtime.containers.get_mut(number)?.rootfs_mut().resize_upper(root)?;
        self.spill.iter_mut().for_each(|spill| spill.configure(root));
        Ok(())
    }

    fn create(&mut self, request_id: u64, number: u32, spec: &smolder_proto::Container) -> Result<()> {
        let init = spec.init.as_ref().context("the container has no init process")?;
        self.runtime.containers.get_mut(number)?.configure(spec, init.id)?;
        if spec.room_bytes > 0 {
            self.limit_growth(number, spec.room_bytes)?;
        }
        let is_share = |mount: &Mount| mount.r#type == "bind" && mount.source.starts_with(SHARES_DIR);
        if spec.mounts.iter().any(is_share) {
            self.mount_shares()?;
        }
        for volume in spec.mounts.iter().filter(|mount| mount.r#type == disks::VOLUME_MOUNT_TYPE) {
            self.disks.mount_volume(volume, init)?;
        }
        self.runtime.create(request_id, number, spec, init)
    }

    fn forget(&mut self, id: u32) -> Result<()> {
        match self.use_streams(id, |runtime, _| runtime.processes.forget(id))?? {
            Some(exec_request_id) => self.connection.reply(exec_request_id, Err(anyhow!(EXEC_CANCELLED))),
            None => Ok(()),
        }
    }

    fn inspect(&mut self, number: u32, files: &[String], with_pod_containers: bool) -> Result<Response> {
        let mut response = self.runtime.containers.get(number)?.inspect(files)?;
        if with_pod_containers {
            for (number, container) in self.runtime.containers.iter().filter(|&(number, _)| number > 0) {
                response.pod_containers.insert(number, container.inspect(files)?);
            }
        }
        let share_wait = self.shares.as_mut().map(Shares::update_wait_time).unwrap_or_default();
        response.share_wait_micros = share_wait.as_micros().try_into()?;
        self.peaks.sample_now();
        response.peak_scratch_bytes = self.peaks.scratch_bytes();
        response.peak_process_bytes = self.peaks.process_bytes();
        Ok(response)
    }

    fn mount_shares(&mut self) -> Result<&mut Shares> {
        let shares = self.shares.take().map_or_else(Shares::mount, Ok)?;
        Ok(self.shares.insert(shares))
    }

    fn send_to_fs_worker(&mut self, request_id: u64, number: u32, request: FsRequest) -> Result<()> {
        if matches!(request.kind, Some(fs_request::Kind::Attach(_))) {
            self.mount_shares()?;
        }
        self.runtime.containers.get_mut(number)?.send_to_fs_worker(request_id, request)
    }

    fn write_upper(&mut self, number: u32, write: WriteUpper) -> Result<()> {
        let rootfs = self.runtime.containers.get_mut(number)?.rootfs_mut();
        // A write to a frozen filesystem would block the agent for ever.
        self.disks.thaw_one(rootfs.upper_disk());
        rootfs.write_upper(write)?;
        self.balance_spill();
        Ok(())
    }

    fn track(&mut self, Track { sync_millis, base_commit }: Track) -> Result<()> {
        let restored = self.runtime.containers.get_mut(0)?.rootfs_mut().take_restored();
        self.saves.track(Duration::from_millis(sync_millis), base_commit, restored)
    }

    fn save(&mut self, request_id: u64, save: Save) -> Result<()> {
        self.set_frozen_for_save(matches!(save.step, Some(save::Step::Read(read)) if read.freezes))?;
        if let Some(save::Step::End(end)) = save.step {
            self.limit_growth(0, end.room_bytes)?;
        }
        let flushes_staged = !self.is_quiesced && !matches!(save.step, Some(save::Step::End(_)));
        let replies = self.saves.request(request_id, Save { flushes_staged, ..save });
        self.relay_save_replies(replies)
    }

    /// Keeps a container's uppers from outgrowing the room that the host has for them.
    fn limit_growth(&mut self, number: u32, room_bytes: u64) -> Result<()> {
        self.runtime.containers.get_mut(number)?.rootfs_mut().limit_growth(room_bytes)
    }

    /// Stops or continues everything that writes to the uppers. Nothing waits until the processes have stopped,
    /// because a save reads on until it finds no more changes.
    fn set_frozen_for_save(&mut self, is_frozen: bool) -> Result<()> {
        if std::mem::replace(&mut self.is_frozen_for_save, is_frozen) == is_frozen {
            return Ok(());
        }
        if let Some(proxy) = self.runtime.processes.get(ROOTFS_PROXY).and_then(Process::pid) {
            sys::kill(proxy, if is_frozen { libc::SIGSTOP } else { libc::SIGCONT })?;
        }
        cgroup::set_all_frozen(is_frozen)
    }

    // Requests around snapshots

    fn find_pending_work(&mut self, request_id: u64, request: FindPendingWork) -> Result<()> {
        self.cancel_search()?;
        let facts = Facts {
            pids: self.runtime.containers.pids(),
            relays_a_connection: self.runtime.processes.has_connection(),
            clock_stops_in_sleep: self.clock.stops_in_sleep(),
        };
        self.search.start(request_id, request, &facts)
    }

    fn cancel_search(&mut self) -> Result<()> {
        let reply = self.search.cancel();
        self.relay(reply)
    }

    fn freeze(&mut self, request_id: u64) -> Result<()> {
        // No reply may be on its way when a snapshot cuts the connection.
        self.cancel_search()?;
        self.runtime.containers.freeze()?;
        self.saves.sync_calls_mut().restart_all();
        self.pending_freeze = Some(request_id);
        self.is_frozen = true;
        Ok(())
    }

    fn quiesce(&mut self, files: &[String]) -> Result<Response> {
        self.is_quiesced = true;
        if self.runtime.containers.is_empty() {
            return Ok(Response::default());
        }
        for (_, process) in self.runtime.processes.iter_mut() {
            process.pump_outputs(self.connection.outbox(), QUIESCE_RESERVE)?;
        }
        // The kernel drops only clean pages, so the dirty pages are written first.
        self.disks.sync()?;
        memory::shrink_caches().context("cannot drop the caches")?;
        self.disks.freeze()?;
        self.inspect(0, files, true)
    }

    fn bake(&mut self) -> Result<Response> {
        let report = self.runtime.bake()?;
        if let Some(shares) = &mut self.shares {
            shares.scrub();
        }
        self.saves.scrub();
        bake::overwrite_freed_memory().context("cannot clear the freed memory")?;
        Ok(report)
    }

    /// Binds the frozen guest to a task that did not see it freeze: after a reboot, a rollback or a fork.
    fn reattach(&mut self, request: &Reattach) -> Result<()> {
        if let Some(shares) = &mut self.shares {
            shares.restart(&mut self.connection)?;
        }
        self.runtime.reattach(&request.processes, self.connection.outbox())?;
        self.limit_growth(0, request.room_bytes)?;
        self.saves.reattach(request, self.runtime.containers.pids().into_iter())?;
        if !request.hostname.is_empty() {
            self.runtime.set_hostname(&request.hostname).context("cannot set the hostname")?;
        }
        if !request.keeps_network {
            self.network.remove_nics()?;
        }
        Ok(())
    }

    fn wake(&mut self, wake: Wake) -> Result<()> {
        self.clock.set(wake.unix_nanos)?;
        sys::reseed(self.random.as_fd(), wake.entropy[..].try_into()?).context("cannot reseed")?;
        self.disks.thaw();
        for request in wake.deferred {
            if let Err(error) = self.serve(request)
                && !error.is::<Gone>()
            {
                kmsg::log(&format!("{error:#}"));
            }
        }
        self.saves.forget_report();
        self.is_quiesced = false;
        self.pending_freeze = None;
        if !wake.stay_frozen {
            self.is_frozen = false;
            self.runtime.containers.thaw()?;
        }
        Ok(())
    }
}
