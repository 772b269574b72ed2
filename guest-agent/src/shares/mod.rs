//! The shares: one FUSE filesystem, served by the host, that holds the sources of the bind mounts.
//!
//! The agent keeps `/dev/fuse` open and relays its messages, so the mount outlives every connection to the
//! shim. The agent must therefore never touch a file in a share: it would wait for itself.

mod direct;
mod relay_thread;
mod transport;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::buffer::spare_capacity;
use rustix::event::PollFlags;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Signal, WaitId, WaitIdOptions, pidfd_send_signal, waitid};
use smolder_fuse::client::{ChangeSignal, Client, Outcome, answered_request, run_worker};
use smolder_fuse::control::{self, Caller, Kind};
use smolder_fuse::wire::{self, Body, MAX_DATA_BYTES, MAX_MESSAGE_BYTES, op};
use smolder_proto::{Credit, Data, SHARES_DIR};

pub use self::relay_thread::relay_during;
use self::transport::Transport;
use crate::connection::Connection;
use crate::sys::Child;
use crate::{helper, kmsg};

/// The worker must not fall behind the containers, which read old files until it has done its work.
const WORKER_NICENESS: i32 = -20;

/// What a ready file descriptor of the shares means.
#[derive(Clone, Copy)]
pub enum SharesEvent {
    /// The kernel has a request.
    Request,
    /// The direct connection to the file server, or its listener, is ready.
    Direct,
    /// The worker has a connection to one of the host's sockets, or has ended.
    Worker,
}

/// The relay between the guest's kernel and the host's file server.
pub struct Shares {
    device: File,
    client: Client,
    signal: Arc<ChangeSignal>,
    /// The [`helper`] that acts on those of the server's messages that can wait for the server, and its socket. The
    /// first such message starts it.
    worker: Option<(Child, UnixStream)>,
    /// The messages that wait for the worker to be started.
    for_worker: Vec<u8>,
    /// The workers that have been killed, and that may not have exited yet.
    killed_workers: Vec<Child>,
    /// The buffer into which each request is read.
    request: Vec<u8>,
    /// A privileged container has aborted the filesystem.
    is_aborted: bool,
    transport: Transport,
    has_lost_server: bool,
    /// The requests that await a reply, by their `unique` IDs.
    unanswered: BTreeMap<u64, Unanswered>,
    open_files: usize,
    has_staged_dirs: bool,
    /// The total time during which any request was unanswered, up to `wait_time_updated`.
    wait_time: Duration,
    wait_time_updated: Instant,
}

/// A request that awaits its reply.
enum Unanswered {
    Open,
    /// A request that closes a file or a directory is kept whole.
    Close(Vec<u8>),
    Other,
}

/// Mounts a FUSE filesystem on the new directory `target`, and returns the device through which to serve it.
pub fn mount_fuse(source: &str, target: &str) -> Result<File> {
    let device =
        File::options().read(true).write(true).open("/dev/fuse").context("the kernel has no FUSE")?;
    let options = CString::new(format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read={MAX_DATA_BYTES}",
        device.as_raw_fd()
    ))?;
    fs::create_dir(target)?;
    mount(source, target, "fuse", MountFlags::empty(), &*options).context("cannot mount FUSE")?;
    Ok(device)
}

impl Shares {
    /// Mounts the filesystem on [`SHARES_DIR`].
    pub fn mount() -> Result<Self> {
        let device = mount_fuse("host", SHARES_DIR)?;
        ioctl_fionbio(&device, true)?;
        let signal = Arc::new(ChangeSignal::new()?);
        Ok(Self {
            device,
            client: Client::new(Arc::clone(&signal)),
            signal,
            worker: None,
            for_worker: Vec::new(),
            killed_workers: Vec::new(),
            request: Vec::with_capacity(MAX_MESSAGE_BYTES),
            is_aborted: false,
            transport: Transport::default(),
            has_lost_server: false,
            unanswered: BTreeMap::new(),
            open_files: 0,
            has_staged_dirs: false,
            wait_time: Duration::ZERO,
            wait_time_updated: Instant::now(),
        })
    }

    /// Returns the signal for a staged directory. It is raised from now on whenever the host has changed a share.
    pub fn listen_for_changes(&mut self) -> Arc<ChangeSignal> {
        self.has_staged_dirs = true;
        self.client.add_listener();
        Arc::clone(&self.signal)
    }

    /// Lists the descriptors to poll.
    pub fn interests(&self) -> impl Iterator<Item = (SharesEvent, BorrowedFd<'_>, PollFlags)> {
        let takes_requests = self.transport.has_room() && !self.is_aborted;
        let device = takes_requests.then(|| (SharesEvent::Request, self.device.as_fd(), PollFlags::IN));
        let worker =
            self.worker.as_ref().map(|(_, socket)| (SharesEvent::Worker, socket.as_fd(), PollFlags::IN));
        let direct = self.transport.interest().map(|(fd, flags)| (SharesEvent::Direct, fd, flags));
        [device, worker, direct].into_iter().flatten()
    }

    /// Returns whether a snapshot would lose no message.
    pub fn is_on_link(&self) -> bool {
        self.transport.is_on_link()
    }

    /// Returns whether a process can be waiting for a share while it holds the lock of a pipe. It can only while a
    /// file of a share is open. The open files of staged directories are not counted, so any staged directory suffices.
    pub fn may_block_pipes(&self) -> bool {
        !self.has_lost_server && (self.open_files > 0 || self.has_staged_dirs)
    }

    /// Returns whether the host's file server has exited. Every request fails from then on.
    pub fn has_lost_server(&self) -> bool {
        self.has_lost_server
    }

    /// Handles an event. Returns a new connection to one of the host's sockets, if the worker has passed one on.
    pub fn handle_event(
        &mut self,
        event: SharesEvent,
        flags: PollFlags,
        connection: &mut Connection,
    ) -> Result<Option<(Caller, File)>> {
        match event {
            SharesEvent::Request => self.forward_request(connection)?,
            SharesEvent::Direct => match self.transport.handle_event(flags, connection) {
                Ok(()) => self.handle_messages()?,
                Err(error) => {
                    kmsg::log(&format!("the direct connection to the file server has failed: {error:#}"));
                    self.abort();
                }
            },
            SharesEvent::Worker => return Ok(self.take_connection()),
        }
        Ok(None)
    }

    /// Moves towards a direct connection to the file server if the shares are busy, or away from it unless `is_allowed`.
    pub fn adjust_transport(&mut self, is_allowed: bool, connection: &mut Connection) -> Result<()> {
        self.transport.advance(is_allowed, connection)
    }

    /// Takes the host's credit for the stream of requests.
    pub fn credit(&mut self, credit: &Credit) {
        self.transport.credit(credit);
    }

    /// Reads one request from the kernel, and sends it to the host unless it can be answered here.
    fn forward_request(&mut self, connection: &mut Connection) -> Result<()> {
        self.reap_killed_workers();
        self.request.clear();
        match rustix::io::read(&self.device, spare_capacity(&mut self.request)) {
            // The process that made the request has been killed since `poll` returned.
            Err(Errno::AGAIN | Errno::NOENT) => return Ok(()),
            Err(Errno::NODEV) => {
                self.is_aborted = true;
                return Ok(());
            }
            result => result.context("cannot read from FUSE")?,
        };
        let bytes = self.client.handle_request(&self.device, &self.request)?;
        if bytes.is_empty() {
            return Ok(());
        }
        self.update_wait_time();
        let wire::Request { opcode, unique, .. } = Body(&self.request).take()?;
        let unanswered = match opcode {
            op::FORGET | op::BATCH_FORGET | op::INTERRUPT => None,
            op::OPEN | op::CREATE | op::TMPFILE => Some(Unanswered::Open),
            op::RELEASE | op::RELEASEDIR => Some(Unanswered::Close(self.request.clone())),
            _ => Some(Unanswered::Other),
        };
        self.unanswered.extend(unanswered.map(|request| (unique, request)));
        self.open_files = self.open_files.saturating_sub((opcode == op::RELEASE).into());
        self.transport.send(bytes, connection)
    }

    /// Takes bytes from the link, and acts on each whole message. The stream ends when the file server exits.
    pub fn receive(&mut self, data: Data, connection: &mut Connection) -> Result<()> {
        if data.bytes.is_empty() {
            self.abort();
            return Ok(());
        }
        self.transport.receive(data, connection)?;
        self.handle_messages()
    }

    /// Fails every request, so that the processes that wait for an answer can be killed. Closing the device would not do
    /// that, because the worker has it open too.
    fn abort(&mut self) {
        self.has_lost_server = true;
        let _ = unmount(SHARES_DIR, UnmountFlags::FORCE | UnmountFlags::DETACH);
    }

    fn take_connection(&mut self) -> Option<(Caller, File)> {
        match control::receive(&self.worker.as_ref()?.1) {
            Ok(Some((Kind::Connect(caller), socket))) => Some((caller, socket?)),
            _ => {
                kmsg::log("the worker for the bind mounts has ended");
                self.end_worker();
                None
            }
        }
    }

    fn handle_messages(&mut self) -> Result<()> {
        self.update_wait_time();
        while let Some(message) = self.transport.next_message()? {
            if let Some(Unanswered::Open) = self.unanswered.remove(&answered_request(message)?) {
                self.open_files += usize::from(Body(message).take::<wire::Reply>()?.error == 0);
            }
            match self.client.handle_message(&self.device, message)? {
                Outcome::Done => {}
                Outcome::ForWorker => self.for_worker.extend_from_slice(message),
                Outcome::Switched => self.transport.follow_server()?,
            }
        }
        self.feed_worker();
        Ok(())
    }

    /// Passes the waiting messages to the worker, if there is one. The worker always reads, so this blocks only briefly.
    fn feed_worker(&mut self) {
        let Some((_, socket)) = &mut self.worker else { return };
        match socket.write_all(&self.for_worker) {
            Ok(()) => self.for_worker = Vec::new(),
            Err(error) => {
                kmsg::log(&format!("the worker for the bind mounts has ended: {error}"));
                self.end_worker();
            }
        }
    }

    /// Starts the worker if it is needed and not running. It is needed when messages wait for it, or when a directory is
    /// staged. This forks, so the agent must have no second thread.
    pub fn start_worker_if_needed(&mut self) -> Result<()> {
        if self.worker.is_some() || (self.for_worker.is_empty() && !self.has_staged_dirs) {
            return Ok(());
        }
        let [changed, unwatched] = self.signal.descriptors();
        let kept = [self.device.as_fd(), changed, unwatched].map(|fd| fd.as_raw_fd());
        let (child, socket) = helper::spawn(&kept, |socket| {
            fs::write("/proc/self/oom_score_adj", "-1000")?;
            rustix::process::setpriority_process(None, WORKER_NICENESS)?;
            Ok(run_worker(&socket, &self.device, SHARES_DIR.as_ref(), &self.signal)?)
        })
        .context("cannot keep the cache of the bind mounts right")?;
        self.client.add_replayer(child.pid.as_raw_pid().cast_unsigned());
        self.worker = Some((child, socket));
        self.feed_worker();
        Ok(())
    }

    /// Kills the worker. It may be waiting for a share, so nothing waits for it.
    fn end_worker(&mut self) {
        if let Some((child, _)) = self.worker.take() {
            // This fails only if the worker has exited already.
            let _ = pidfd_send_signal(&child.pidfd, Signal::KILL);
            self.killed_workers.push(child);
        }
    }

    /// Until a worker has exited, its requests must still be marked as replays, or the server would carry them out.
    fn reap_killed_workers(&mut self) {
        self.killed_workers.retain(|child| {
            let waited =
                waitid(WaitId::PidFd(child.pidfd.as_fd()), WaitIdOptions::EXITED | WaitIdOptions::NOHANG);
            let is_alive = matches!(waited, Ok(None));
            if !is_alive {
                self.client.remove_replayer(child.pid.as_raw_pid().cast_unsigned());
            }
            is_alive
        });
    }

    /// Restarts both streams at byte 0 for a new file server, and fails the unanswered requests with `EIO`.
    ///
    /// A request that closes a file is also sent to the new server, since the file would otherwise keep its
    /// locks. No other request is safe to repeat.
    pub fn restart(&mut self, connection: &mut Connection) -> Result<()> {
        self.transport = Transport::default();
        let greeting = self.client.restart()?;
        if !greeting.is_empty() {
            self.transport.send(greeting, connection)?;
        }
        for (unique, request) in std::mem::take(&mut self.unanswered) {
            let mut reply = Vec::new();
            wire::reply(&mut reply, unique, Err(Errno::IO));
            let _ = rustix::io::write(&self.device, &reply);
            if let Unanswered::Close(request) = request {
                self.transport.send(request, connection)?;
            }
        }
        Ok(())
    }

    /// Frees the buffers that still hold past messages. This can drop part of a reply, so the relay works
    /// again only after [`Self::restart`].
    pub fn scrub(&mut self) {
        self.request = Vec::with_capacity(MAX_MESSAGE_BYTES);
        self.transport.scrub();
        self.end_worker();
    }

    /// Brings up to date, and returns, the total time that the containers have waited for the host.
    pub fn update_wait_time(&mut self) -> Duration {
        let now = Instant::now();
        if !self.unanswered.is_empty() {
            self.wait_time += now - self.wait_time_updated;
        }
        self.wait_time_updated = now;
        self.wait_time
    }
}
