//! Typed requests to the guest agent.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use rustix::rand::{GetRandomFlags, getrandom};
use smolder_proto::request::Kind;
use smolder_proto::{
    self as proto, Empty, Piece, Request, Response, Root, Selection, Stream, fs_request, save,
};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot, watch};

use super::command::{Link, LinkCommand, Positions};
use super::connection::Connection;
use super::events::{AgentEvents, ShareRequest};
use super::router;
use super::streams::{Sink, Streams};
use super::timeout::with_guest_timeout;
use crate::activity::Activity;
use crate::error::{Context, Error, Result};

/// Sends requests about one of the guest's containers. All clones of a client share the link to the guest agent.
#[derive(Clone)]
pub struct AgentClient {
    link: Link,
    container: u32,
    timeout: Duration,
    last_process_id: Arc<AtomicU32>,
    /// The protocol version of the guest agent that connected last.
    version: Arc<AtomicU32>,
    /// The PID of the VMM whose guest agent connected last, or 0.
    vmm_pid: Arc<AtomicU32>,
    /// What is added to the timeout of each request, for as long as a [`TimeoutExtension`] exists.
    extension: watch::Sender<Weak<Duration>>,
}

/// Lengthens the timeouts of a guest's requests until it is dropped.
pub struct TimeoutExtension {
    _length: Arc<Duration>,
}

/// Whether a Wake request lets the containers run.
#[derive(Clone, Copy, PartialEq)]
pub enum Thaw {
    Now,
    /// The containers stay frozen until another Wake request.
    Later,
}

/// What the guest reports about a container. A compromised guest can report anything.
#[derive(Default)]
pub struct GuestStats {
    pub pids: Vec<u32>,
    /// The contents of the cgroup files that were asked for, by name.
    pub cgroup_files: BTreeMap<String, String>,
    pub upper_bytes: u64,
    pub upper_inodes: u64,
    /// For how long, in all, the guest has waited for the file server.
    pub share_wait_micros: u64,
    pub peak_scratch_bytes: u64,
    pub peak_process_bytes: u64,
    /// The statistics of the pod containers, by their numbers in the guest, if they were asked for.
    pub pod_containers: BTreeMap<u32, GuestStats>,
}

/// What the guest reports after it has cleaned itself for a baked checkpoint.
pub struct BakeReport {
    /// The paths that were removed. A long list is cut short.
    pub removed: Vec<String>,
    pub removed_count: u64,
    pub warnings: Vec<String>,
}

impl From<Response> for GuestStats {
    fn from(response: Response) -> Self {
        let pod_containers = response.pod_containers.into_iter();
        Self {
            pids: response.pids,
            cgroup_files: response.files,
            upper_bytes: response.upper_bytes,
            upper_inodes: response.upper_inodes,
            share_wait_micros: response.share_wait_micros,
            peak_scratch_bytes: response.peak_scratch_bytes,
            peak_process_bytes: response.peak_process_bytes,
            pod_containers: pod_containers.map(|(number, response)| (number, response.into())).collect(),
        }
    }
}

fn to_strings(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.into()).collect()
}

fn first_pid(response: Response) -> u32 {
    response.pids.first().copied().unwrap_or_default()
}

/// Builds a Wake request, which gives the guest the time and fresh randomness.
fn wake_request(deferred: Vec<Request>, thaw: Thaw) -> Result<Kind> {
    let mut entropy = vec![0; 32];
    getrandom(&mut entropy[..], GetRandomFlags::empty()).context("get random bytes")?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let unix_nanos = now.as_nanos().try_into().unwrap_or(u64::MAX);
    Ok(Kind::Wake(proto::Wake { unix_nanos, entropy, deferred, stay_frozen: thaw == Thaw::Later }))
}

impl AgentClient {
    /// Makes a link with no connection, and returns a client for container 0. `timeout` bounds each request.
    pub fn new(timeout: Duration, activity: Activity) -> (Self, AgentEvents) {
        let (link, events) = router::spawn(activity);
        (
            Self {
                link,
                container: 0,
                timeout,
                last_process_id: Arc::default(),
                version: Arc::default(),
                vmm_pid: Arc::default(),
                extension: watch::Sender::default(),
            },
            events,
        )
    }

    /// Returns a client for the container with this number in the guest.
    pub fn for_container(&self, container: u32) -> Self {
        Self { container, ..self.clone() }
    }

    /// Returns a client with another timeout, for requests whose work grows with the files that they are about.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { timeout, ..self.clone() }
    }

    pub fn container(&self) -> u32 {
        self.container
    }

    pub fn timeout(&self) -> Duration {
        self.timeout
    }

    /// Gives the guest this much more time for each request, from every client of the link.
    pub fn extend_timeouts(&self, length: Duration) -> TimeoutExtension {
        let length = Arc::new(length);
        self.extension.send_replace(Arc::downgrade(&length));
        TimeoutExtension { _length: length }
    }

    /// Returns how long the guest has for a request that is sent now.
    pub fn extended_timeout(&self) -> Duration {
        self.timeout
            .saturating_add(self.extension.borrow().upgrade().map_or(Duration::ZERO, |length| *length))
    }

    /// Returns the record to which the streams report that they need the guest.
    pub fn activity(&self) -> &Activity {
        &self.link.activity
    }

    /// Returns an ID that no process of this guest has had.
    pub fn new_process_id(&self) -> Result<u32> {
        let id = self.last_process_id() + 1;
        if id >= proto::SOCKET_CONNECTIONS.start {
            return Err(Error::Limit("the sandbox has had too many execs"));
        }
        self.set_last_process_id(id);
        Ok(id)
    }

    pub fn last_process_id(&self) -> u32 {
        self.last_process_id.load(Ordering::Relaxed)
    }

    /// Makes new IDs begin after `id`, for a guest that has run under an earlier task.
    pub fn set_last_process_id(&self, id: u32) {
        self.last_process_id.store(id, Ordering::Relaxed);
    }

    /// Uses `connection` in place of the last one. The link stays quiesced until the next Wake request.
    pub fn attach(&self, connection: Connection) {
        self.version.store(connection.version, Ordering::Relaxed);
        self.vmm_pid.store(connection.vmm_pid, Ordering::Relaxed);
        self.command(LinkCommand::Attach(connection));
    }

    /// Returns whether the guest agent has what `agent.proto` marks as new in version 6. A guest that has slept since
    /// release 0.1.0 has version 5.
    pub fn speaks_version_6(&self) -> bool {
        self.version.load(Ordering::Relaxed) >= 6
    }

    /// Gives the guest up, with its requests in flight and its undelivered events, and returns the positions at
    /// which another guest must continue the streams.
    ///
    /// If one of the processes in `unless_exited` has exited, this does nothing and returns `None`. Its clients
    /// have then seen its output end, so no other guest can continue it.
    pub async fn detach(&self, unless_exited: Vec<u32>) -> Option<Positions> {
        let (reply, positions) = oneshot::channel();
        self.command(LinkCommand::Detach { unless_exited, reply });
        positions.await.expect("the router runs as long as the link exists")
    }

    /// Connects a process's outputs to `sinks`.
    pub fn open_streams(&self, process: u32, sinks: Vec<(Stream, Sink)>) -> Streams {
        Streams::open(process, sinks, self.link.clone())
    }

    /// Copies between `socket` and a connection that the guest has announced, until the connection has ended.
    pub fn relay(
        &self,
        process: u32,
        socket: UnixStream,
        output_guard: tokio::sync::watch::Receiver<()>,
    ) -> impl Future<Output = ()> + use<> {
        Streams::relay(process, socket, self.link.clone(), output_guard)
    }

    /// Returns the queue that gets the guest's requests for its shares, in place of any earlier queue.
    pub fn share_requests(&self) -> mpsc::Receiver<ShareRequest> {
        let (sender, requests) = mpsc::channel(2 * proto::MAX_SOCKET_CONNECTIONS);
        self.command(LinkCommand::Subscribe(sender));
        requests
    }

    /// Holds back the stream traffic for a process that the guest does not have yet.
    pub fn hold_streams(&self, process: u32) {
        self.command(LinkCommand::Hold(Some(process)));
    }

    /// Sends the traffic that [`Self::hold_streams`] has held back.
    pub fn release_streams(&self) {
        self.command(LinkCommand::Hold(None));
    }

    /// Builds a request about this client's container, for a later Wake request to carry.
    pub fn address(&self, kind: Kind) -> Request {
        Request { id: 0, container: self.container, kind: Some(kind) }
    }

    /// Sends a request without waiting for its result.
    pub fn send(&self, kind: Kind) {
        self.command(LinkCommand::Call(self.address(kind), oneshot::channel().0));
    }

    /// Sends a request whose response has no content. The request is queued at once, before the future is polled.
    pub fn execute(&self, kind: Kind) -> impl Future<Output = Result<()>> + use<> {
        let response = self.call(kind);
        async move { response.await.map(drop) }
    }

    /// Freezes the processes of every container. [`Self::thaw`] or a Wake request must follow, even if this fails.
    /// Returns whether tracked uppers may have changed since they were last saved.
    pub async fn freeze(&self) -> Result<bool> {
        let frozen = self.call(Kind::Freeze(proto::Freeze {})).await.map(|response| response.may_need_save);
        frozen.map_err(|error| Error::Guest(format!("a process did not stop: {error}")))
    }

    /// Lets the containers run again. This does not wait, since a guest that was too busy to freeze in time is
    /// also too busy to answer.
    pub fn thaw(&self) -> Result<()> {
        wake_request(Vec::new(), Thaw::Now).map(|request| self.send(request))
    }

    /// Runs `work` while the processes of every container are frozen.
    pub async fn while_frozen<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let result = match self.freeze().await {
            Ok(_) => work.await,
            Err(error) => Err(error),
        };
        self.thaw().and(result)
    }

    /// Has a running guest drop a large page cache, which [`Self::quiesce`] would otherwise do while the containers are frozen.
    pub async fn drop_page_cache(&self) -> Result<()> {
        if !self.speaks_version_6() {
            return Ok(());
        }
        self.execute(Kind::DropPageCache(Empty {})).await
    }

    /// Prepares a frozen guest for a snapshot. If any cgroup files are named, this returns the guest's statistics with those files.
    pub async fn quiesce(&self, cgroup_files: &[&str]) -> Result<GuestStats> {
        self.call(Kind::Quiesce(proto::Quiesce { files: to_strings(cgroup_files) })).await.map(Into::into)
    }

    /// Ends the quiesced state. The guest sets its clock, reseeds its random numbers and carries out `deferred`.
    pub async fn wake(&self, deferred: Vec<Request>, thaw: Thaw) -> Result<()> {
        self.execute(wake_request(deferred, thaw)?).await
    }

    /// Creates the container's init process, which then waits for Start. Returns its PID in the guest.
    pub async fn create(&self, container: proto::Container) -> Result<u32> {
        self.call(Kind::Create(Box::new(container))).await.map(first_pid)
    }

    /// Starts an exec, and returns its PID in the guest. The request is queued before the future is polled.
    pub fn exec(&self, process: proto::Process) -> impl Future<Output = Result<u32>> + use<> {
        let is_supported =
            self.speaks_version_6() || (process.scheduler.is_none() && process.io_priority.is_none());
        let response = is_supported.then(|| self.call(Kind::Exec(Box::new(process))));
        async move {
            let refusal =
                || Error::Unsupported("a scheduler or an I/O priority in a guest of release 0.1.0".into());
            response.ok_or_else(refusal)?.await.map(first_pid)
        }
    }

    /// Returns the container's statistics with the named cgroup files, and optionally those of the pod containers.
    pub async fn stats(&self, cgroup_files: &[&str], pod_containers: bool) -> Result<GuestStats> {
        let inspect = proto::Inspect { files: to_strings(cgroup_files), pod_containers, users: Vec::new() };
        self.call(Kind::Inspect(inspect)).await.map(Into::into)
    }

    /// Returns the user IDs in `users` that still have a process in the container.
    pub async fn users_with_processes(&self, users: Vec<u32>) -> Result<Vec<u32>> {
        Ok(self.call(Kind::Inspect(proto::Inspect { users, ..Default::default() })).await?.users)
    }

    /// Returns the work that a standby would hold up.
    pub async fn find_pending_work(&self, request: proto::FindPendingWork) -> Result<proto::PendingWork> {
        Ok(self.call(Kind::FindPendingWork(request)).await?.pending_work.unwrap_or_default())
    }

    pub async fn find_lock_waits(&self) -> Result<Vec<proto::LockWait>> {
        Ok(self.call(Kind::FindLockWaits(Empty {})).await?.lock_waits)
    }

    /// Returns the guest's time since the Unix epoch.
    pub async fn read_clock(&self) -> Result<Duration> {
        Ok(Duration::from_nanos(self.call(Kind::ReadClock(Empty {})).await?.unix_nanos))
    }

    /// Returns how much of the guest's memory is free, and how much is in its balloon.
    pub async fn read_memory(&self) -> Result<proto::MemoryReport> {
        Ok(self.call(Kind::ReadMemory(Empty {})).await?.memory.unwrap_or_default())
    }

    /// Returns the guest kernel's log, without the priority (such as `<6>`) at the start of each line.
    pub async fn kernel_log(&self) -> Result<Vec<u8>> {
        const MAX_BYTES: usize = 1 << 20;
        let log = self.call(Kind::ReadLog(proto::ReadLog {})).await?.log;
        let lines = log.split_inclusive(|&byte| byte == b'\n');
        let lines = lines.filter_map(|line| line.splitn(2, |&byte| byte == b'>').last());
        Ok(lines.flatten().copied().take(MAX_BYTES).collect())
    }

    /// Returns the files in which the guest kernel describes its memory, by name.
    pub async fn probe_memory(&self) -> Result<BTreeMap<String, String>> {
        Ok(self.call(Kind::ProbeMemory(proto::ProbeMemory {})).await?.files)
    }

    /// Returns the number that the next pod container may take, or 0 if all are in use.
    pub async fn find_free_slot(&self) -> Result<u32> {
        Ok(self.call(Kind::FindFreeSlot(proto::FindFreeSlot {})).await?.free_slot)
    }

    /// Has a frozen guest remove its temporary files and clear its freed memory.
    pub async fn bake(&self) -> Result<BakeReport> {
        let Response { removed, removed_count, warnings, .. } = self.call(Kind::Bake(proto::Bake {})).await?;
        Ok(BakeReport { removed, removed_count, warnings })
    }

    /// Mounts the container's image under an empty upper.
    pub async fn mount_root(&self, root: Root) -> Result<()> {
        self.execute(Kind::MountRoot(root)).await
    }

    /// Returns the next pieces of a tree's whole upper. An empty list marks the end.
    pub async fn read_upper(&self, request: proto::ReadUpper) -> Result<Vec<Piece>> {
        Ok(self.call(Kind::ReadUpper(request)).await?.pieces)
    }

    /// Begins an incremental save. Returns whether the uppers may have changed, and the commit to which the changes
    /// will be relative.
    pub async fn begin_save(&self) -> Result<(bool, u64)> {
        let response = self.save_step(save::Step::Begin(Empty {})).await?;
        Ok((response.may_need_save, response.base_commit))
    }

    /// Returns the next changes of the save that has begun.
    pub async fn read_changes(&self, read: proto::ReadChanges) -> Result<proto::ChangeBatch> {
        Ok(self.save_step(save::Step::Read(read)).await?.changes.unwrap_or_default())
    }

    /// Tells the guest how a save has ended. This also thaws whatever the save has frozen.
    pub async fn end_save(&self, end: proto::EndSave) -> Result<()> {
        self.save_step(save::Step::End(end)).await.map(drop)
    }

    async fn save_step(&self, step: save::Step) -> Result<Response> {
        self.call(Kind::Save(proto::Save { step: Some(step), flushes_staged: false })).await
    }

    /// Mounts a share under an empty upper, as the staged tree with this number.
    pub async fn stage(&self, tree: u32, share: u32) -> Result<()> {
        self.fs_request(fs_request::Kind::Stage(proto::Stage { tree, share })).await.map(drop)
    }

    /// Has the guest write what has been stored to mappings of the shares' files to the host.
    pub async fn flush_shares(&self) -> Result<()> {
        self.fs_request(fs_request::Kind::FlushShares(proto::Empty {})).await.map(drop)
    }

    /// Brings the uppers of the staged directories up to date with what has been stored to mappings. In a guest of
    /// release 0.1.0, they always are.
    pub async fn flush_staged(&self) -> Result<()> {
        if !self.speaks_version_6() {
            return Ok(());
        }
        self.fs_request(fs_request::Kind::FlushStaged(proto::Empty {})).await.map(drop)
    }

    /// Removes applied entries from the uppers of the staged directories, unless they have changed since.
    pub async fn release(&self, applied: proto::Applied) -> Result<()> {
        self.fs_request(fs_request::Kind::Release(applied)).await.map(drop)
    }

    /// Returns the next pieces of a tree's upper. A selection begins a new read, and an empty list marks the end.
    pub async fn read_files(&self, tree: u32, selection: Option<Selection>) -> Result<Vec<Piece>> {
        Ok(self.fs_request(fs_request::Kind::Read(proto::ReadFiles { tree, selection })).await?.pieces)
    }

    /// Applies the next pieces to a tree. An empty list marks the end.
    pub async fn write_files(&self, tree: u32, from_start: bool, pieces: Vec<Piece>) -> Result<()> {
        let write = proto::WriteFiles { tree, from_start, pieces };
        self.fs_request(fs_request::Kind::Write(write)).await.map(drop)
    }

    /// Returns the container's mount points, as absolute paths.
    pub async fn mount_points(&self) -> Result<Vec<Vec<u8>>> {
        Ok(self.fs_request(fs_request::Kind::MountPoints(Empty {})).await?.paths)
    }

    /// Resolves the symbolic links in as much of a path of the container as exists.
    pub async fn resolve(&self, path: String) -> Result<Vec<u8>> {
        Ok(self
            .fs_request(fs_request::Kind::Resolve(path))
            .await?
            .paths
            .into_iter()
            .next()
            .unwrap_or_default())
    }

    /// Replaces the container's gates. Returns the request's `places` with their symbolic links resolved.
    pub async fn set_gates(&self, gates: proto::Gates) -> Result<Vec<Vec<u8>>> {
        Ok(self.fs_request(fs_request::Kind::Gates(gates)).await?.paths)
    }

    /// Returns what the gates in the guest have denied since the last call.
    pub async fn take_denials(&self) -> Result<Vec<proto::Refusal>> {
        Ok(self.fs_request(fs_request::Kind::Refusals(Empty {})).await?.refusals)
    }

    /// Mounts a share in the running container.
    pub async fn mount_share(&self, mount: proto::Mount) -> Result<()> {
        self.fs_request(fs_request::Kind::Attach(mount)).await.map(drop)
    }

    /// Unmounts the share that is at `path` in the running container.
    pub async fn unmount_share(&self, path: &Path) -> Result<()> {
        self.fs_request(fs_request::Kind::Detach(path.to_string_lossy().into())).await.map(drop)
    }

    async fn fs_request(&self, kind: fs_request::Kind) -> Result<Response> {
        self.call(Kind::FsRequest(proto::FsRequest { kind: Some(kind), namespace: 0 })).await
    }

    fn call(&self, kind: Kind) -> impl Future<Output = Result<Response>> + use<> {
        let (reply, response) = oneshot::channel();
        self.command(LinkCommand::Call(self.address(kind), reply));
        let lost = |_| Err(Error::Guest("the connection to the guest was lost".into()));
        with_guest_timeout(
            self.vmm_pid.load(Ordering::Relaxed),
            self.extended_timeout(),
            "the guest's answer",
            async move { response.await.unwrap_or_else(lost) },
        )
    }

    fn command(&self, command: LinkCommand) {
        let _ = self.link.commands.send(command);
    }
}
