//! The shares: one FUSE filesystem, served by the host, that holds the sources of the bind mounts.
//!
//! The agent keeps `/dev/fuse` open and relays its messages, so the mount outlives every connection to the
//! shim. The agent must therefore never touch a file in a share: it would wait for itself.

mod direct;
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
    /// The workers that have been killed, and that may not have exited yet.
    killed_workers: Vec<Child>,
    /// The buffer into which each request is read.
    request: Vec<u8>,
    /// A privileged container has aborted the filesystem.
    is_aborted: bool,
    transport: Transport,
    /// The requests that await a reply, by their `unique` IDs. A request that closes a file is kept whole.
    unanswered: BTreeMap<u64, Option<Vec<u8>>>,
    /// The total time during which any request was unanswered, up to `wait_time_updated`.
    wait_time: Duration,
    wait_time_updated: Instant,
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
            killed_workers: Vec::new(),
            request: Vec::with_capacity(MAX_MESSAGE_BYTES),
            is_aborted: false,
            transport: Transport::default(),
            unanswered: BTreeMap::new(),
            wait_time: Duration::ZERO,
            wait_time_updated: Instant::now(),
        })
    }

    /// Returns the signal that is raised from now on whenever the host has changed a share.
    pub fn listen_for_changes(&mut self) -> Arc<ChangeSignal> {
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

    /// Moves towards a direct connection to the file server if the shares are busy, or away from it unless `is_allowed`.
    pub fn adjust_transport(&mut self, is_allowed: bool, connection: &mut Connection) -> Result<()> {
        self.transport.advance(is_allowed, connection)
    }

    /// Takes the host's credit for the stream of requests.
    pub fn credit(&mut self, credit: &Credit) {
        self.transport.credit(credit);
    }

    /// Reads one request from the kernel, and sends it to the host unless it can be answered here.
    pub fn forward_request(&mut self, connection: &mut Connection) -> Result<()> {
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
        let expects_reply = !matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT);
        if expects_reply {
            let closes_file = matches!(opcode, op::RELEASE | op::RELEASEDIR);
            self.unanswered.insert(unique, closes_file.then(|| self.request.clone()));
        }
        self.transport.send(bytes, connection)
    }

    /// Takes bytes from the link, and acts on each whole message.
    pub fn receive(&mut self, data: Data, connection: &mut Connection) -> Result<()> {
        self.transport.receive(data, connection)?;
        self.handle_messages()
    }

    /// Handles [`SharesEvent::Direct`]. Returns false if the file server has ended.
    pub fn serve_direct(&mut self, flags: PollFlags, connection: &mut Connection) -> Result<bool> {
        if self.transport.handle_event(flags, connection).is_err() {
            return Ok(false);
        }
        self.handle_messages().map(|()| true)
    }

    /// Handles [`SharesEvent::Worker`], and returns the new connection if there is one.
    pub fn take_connection(&mut self) -> Option<(Caller, File)> {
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
        let mut for_worker = Vec::new();
        while let Some(message) = self.transport.next_message()? {
            self.unanswered.remove(&answered_request(message)?);
            match self.client.handle_message(&self.device, message)? {
                Outcome::Done => {}
                Outcome::ForWorker => for_worker.extend_from_slice(message),
                Outcome::Switched => self.transport.follow_server()?,
            }
        }
        if !for_worker.is_empty() {
            self.send_to_worker(&for_worker).context("cannot keep the cache of the bind mounts right")?;
        }
        Ok(())
    }

    /// The worker always reads, so this blocks only briefly. A worker that has died is replaced.
    fn send_to_worker(&mut self, messages: &[u8]) -> Result<()> {
        if let Some((_, socket)) = &mut self.worker {
            let Err(error) = socket.write_all(messages) else { return Ok(()) };
            kmsg::log(&format!("the worker for the bind mounts has ended: {error}"));
            self.end_worker();
        }
        let [changed, unwatched] = self.signal.descriptors();
        let kept = [self.device.as_fd(), changed, unwatched].map(|fd| fd.as_raw_fd());
        let (child, mut socket) = helper::spawn(&kept, |socket| {
            fs::write("/proc/self/oom_score_adj", "-1000")?;
            rustix::process::setpriority_process(None, WORKER_NICENESS)?;
            Ok(run_worker(&socket, &self.device, SHARES_DIR.as_ref(), &self.signal)?)
        })?;
        self.client.add_replayer(child.pid.as_raw_pid().cast_unsigned());
        socket.write_all(messages)?;
        self.worker = Some((child, socket));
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
        for (unique, close_request) in std::mem::take(&mut self.unanswered) {
            let mut reply = Vec::new();
            wire::reply(&mut reply, unique, Err(Errno::IO));
            let _ = rustix::io::write(&self.device, &reply);
            if let Some(request) = close_request {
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

impl Drop for Shares {
    /// Fails every request. Closing the device would not do that, because the worker has it open too.
    fn drop(&mut self) {
        let _ = unmount(SHARES_DIR, UnmountFlags::FORCE | UnmountFlags::DETACH);
    }
}
