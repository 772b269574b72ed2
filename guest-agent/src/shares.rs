//! The shares: one FUSE filesystem, served by the host, that holds the sources of the bind mounts.
//!
//! The agent keeps `/dev/fuse` open and relays its messages, so the mount outlives every connection to the
//! shim. The agent must therefore never touch a file in a share: it would wait for itself.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, ioctl_fionbio};
use rustix::mount::{MountFlags, mount};
use smolder_fuse::wire::{self, Body, MAX_DATA_BYTES, MAX_MESSAGE_BYTES, Messages, op};
use smolder_proto::{Credit, Data, FlowControl, SHARES, SHARES_DIR, Stream, WINDOW, to_host};

use crate::connection::Connection;

/// The relay between the guest's kernel and the host's file server.
pub struct Shares {
    device: File,
    /// The buffer into which each request is read.
    request: Vec<u8>,
    /// The offset of the next byte in the stream of requests.
    sent: u64,
    /// The offset up to which the host has given credit.
    limit: u64,
    replies: Messages,
    /// The offset of the next byte in the stream of replies.
    received: u64,
    flow_control: FlowControl,
    /// The requests that await a reply, by their `unique` IDs. A request that closes a file is kept whole.
    unanswered: BTreeMap<u64, Option<Vec<u8>>>,
    /// The total time during which any request was unanswered, up to `wait_time_updated`.
    wait_time: Duration,
    wait_time_updated: Instant,
}

impl Shares {
    /// Mounts the filesystem on [`SHARES_DIR`].
    pub fn mount() -> Result<Self> {
        let device =
            File::options().read(true).write(true).open("/dev/fuse").context("the kernel has no FUSE")?;
        ioctl_fionbio(&device, true)?;
        let options = CString::new(format!(
            "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read={MAX_DATA_BYTES}",
            device.as_raw_fd()
        ))?;
        fs::create_dir(SHARES_DIR)?;
        mount("host", SHARES_DIR, "fuse", MountFlags::empty(), &*options).context("cannot mount FUSE")?;
        Ok(Self {
            device,
            request: Vec::with_capacity(MAX_MESSAGE_BYTES),
            sent: 0,
            limit: WINDOW,
            replies: Messages::default(),
            received: 0,
            flow_control: FlowControl::default(),
            unanswered: BTreeMap::new(),
            wait_time: Duration::ZERO,
            wait_time_updated: Instant::now(),
        })
    }

    /// Returns the descriptor to poll for requests, if the host has given credit.
    pub fn poll_fd(&self) -> Option<BorrowedFd<'_>> {
        (self.sent < self.limit).then(|| self.device.as_fd())
    }

    /// Takes the host's credit for the stream of requests.
    pub fn credit(&mut self, credit: &Credit) {
        self.limit = credit.delivered + WINDOW;
    }

    /// Reads one request from the kernel, and sends it to the host.
    ///
    /// A request can only be read whole, so it may go past the credit, into the stream's reserve.
    pub fn forward_request(&mut self, connection: &mut Connection) -> Result<()> {
        self.request.clear();
        match rustix::io::read(&self.device, spare_capacity(&mut self.request)) {
            // The process that made the request has been killed since `poll` returned.
            Err(Errno::AGAIN | Errno::NOENT) => return Ok(()),
            // A privileged container has aborted the filesystem. Without credit the device is not polled.
            Err(Errno::NODEV) => {
                self.limit = 0;
                return Ok(());
            }
            result => result.context("cannot read from FUSE")?,
        };
        self.update_wait_time();
        let wire::Request { opcode, unique, .. } = Body(&self.request).take()?;
        let expects_reply = !matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT);
        if expects_reply {
            let closes_file = matches!(opcode, op::RELEASE | op::RELEASEDIR);
            self.unanswered.insert(unique, closes_file.then(|| self.request.clone()));
        }
        self.send(self.request.clone(), connection)
    }

    fn send(&mut self, bytes: Vec<u8>, connection: &mut Connection) -> Result<()> {
        let data = Data { process: SHARES, stream: Stream::Stdout.into(), offset: self.sent, bytes };
        self.sent += data.bytes.len() as u64;
        connection.send(to_host::Kind::Data(data))
    }

    /// Takes bytes from the host, and passes each whole reply to the kernel.
    pub fn receive(&mut self, data: Data, connection: &mut Connection) -> Result<()> {
        ensure!(data.offset == self.received, "FUSE jumped from byte {} to {}", self.received, data.offset);
        self.received += data.bytes.len() as u64;
        self.update_wait_time();
        self.replies.receive_buffer().extend(data.bytes);
        while let Some(reply) = self.replies.take()? {
            self.unanswered.remove(&Body(reply).take::<wire::Reply>()?.unique);
            // The write fails if no process waits for the reply any more.
            let _ = rustix::io::write(&self.device, reply);
        }
        if self.flow_control.due(self.received) {
            let credit = Credit { process: SHARES, stream: Stream::Stdin.into(), delivered: self.received };
            connection.send(to_host::Kind::Credit(credit))?;
        }
        Ok(())
    }

    /// Restarts both streams at byte 0 for a new file server, and fails the unanswered requests with `EIO`.
    ///
    /// A request that closes a file is also sent to the new server, since the file would otherwise keep its
    /// locks. No other request is safe to repeat.
    pub fn restart(&mut self, connection: &mut Connection) -> Result<()> {
        self.sent = 0;
        self.limit = WINDOW;
        self.received = 0;
        self.replies = Messages::default();
        self.flow_control = FlowControl::default();
        for (unique, close_request) in std::mem::take(&mut self.unanswered) {
            let mut reply = Vec::new();
            wire::reply(&mut reply, unique, Err(Errno::IO));
            let _ = rustix::io::write(&self.device, &reply);
            if let Some(request) = close_request {
                self.send(request, connection)?;
            }
        }
        Ok(())
    }

    /// Frees the buffers that still hold past messages. This can drop part of a reply, so the relay works
    /// again only after [`Self::restart`].
    pub fn scrub(&mut self) {
        self.request = Vec::with_capacity(MAX_MESSAGE_BYTES);
        self.replies = Messages::default();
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
