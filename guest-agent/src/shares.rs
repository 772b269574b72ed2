//! The bind mounts: one FUSE filesystem whose server is on the host. The agent holds `/dev/fuse`
//! and relays its messages, so the mount outlives every connection.
//!
//! The agent must never touch a file there: it would wait for itself.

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

use crate::link::Link;

pub struct Shares {
    device: File,
    request: Vec<u8>,
    sent: u64,
    limit: u64,
    replies: Messages,
    received: u64,
    crediting: FlowControl,
    /// By their numbers, and in full if they close a file.
    unanswered: BTreeMap<u64, Option<Vec<u8>>>,
    /// The time during which there were any, up to `counted`.
    waited: Duration,
    counted: Instant,
}

impl Shares {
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
        let (replies, crediting, unanswered) = Default::default();
        let request = Vec::with_capacity(MAX_MESSAGE_BYTES);
        let (sent, received, waited, counted) = (0, 0, Duration::ZERO, Instant::now());
        Ok(Self {
            device,
            request,
            sent,
            limit: WINDOW,
            replies,
            received,
            crediting,
            unanswered,
            waited,
            counted,
        })
    }

    /// For how long, in all, the container has waited for the host.
    pub fn count_wait(&mut self) -> Duration {
        let since = std::mem::replace(&mut self.counted, Instant::now());
        if !self.unanswered.is_empty() {
            self.waited += self.counted - since;
        }
        self.waited
    }

    pub fn awaited(&self) -> Option<BorrowedFd<'_>> {
        (self.sent < self.limit).then(|| self.device.as_fd())
    }

    /// The server is a new one, and will not answer what the last one was asked. Only a close is
    /// safe to ask twice, and without it the file would keep its locks.
    pub fn start_over(&mut self, link: &mut Link) -> Result<()> {
        (self.sent, self.received, self.replies, self.crediting) = Default::default();
        self.limit = WINDOW;
        std::mem::take(&mut self.unanswered).into_iter().try_for_each(|(unique, close)| {
            let mut reply = Vec::new();
            wire::reply(&mut reply, unique, Err(Errno::IO));
            let _ = rustix::io::write(&self.device, &reply);
            close.map_or(Ok(()), |request| self.send(request, link))
        })
    }

    /// Frees the room in which past messages still lie. Only [`Self::start_over`] may follow.
    pub fn scrub(&mut self) {
        (self.request, self.replies) = (Vec::with_capacity(MAX_MESSAGE_BYTES), Messages::default());
    }

    pub fn credit(&mut self, credit: &Credit) {
        self.limit = credit.delivered + WINDOW;
    }

    /// A request can be read only whole, so it may go past the credit, into the stream's reserve.
    pub fn pump(&mut self, link: &mut Link) -> Result<()> {
        self.request.clear();
        match rustix::io::read(&self.device, spare_capacity(&mut self.request)) {
            // Its process was killed meanwhile.
            Err(Errno::AGAIN | Errno::NOENT) => return Ok(()),
            // A privileged container can abort the filesystem.
            Err(Errno::NODEV) => {
                self.limit = 0;
                return Ok(());
            }
            read => read.context("cannot read from FUSE")?,
        };
        self.count_wait();
        let wire::Request { opcode, unique, .. } = Body(&self.request).take()?;
        if !matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT) {
            let closes = matches!(opcode, op::RELEASE | op::RELEASEDIR);
            self.unanswered.insert(unique, closes.then(|| self.request.clone()));
        }
        self.send(self.request.clone(), link)
    }

    fn send(&mut self, bytes: Vec<u8>, link: &mut Link) -> Result<()> {
        let offset = self.sent;
        self.sent += bytes.len() as u64;
        link.send(to_host::Kind::Data(Data { process: SHARES, stream: Stream::Stdout.into(), offset, bytes }))
    }

    pub fn receive(&mut self, data: Data, link: &mut Link) -> Result<()> {
        ensure!(data.offset == self.received, "FUSE jumped from byte {} to {}", self.received, data.offset);
        self.received += data.bytes.len() as u64;
        self.count_wait();
        self.replies.space().extend(data.bytes);
        while let Some(reply) = self.replies.take()? {
            self.unanswered.remove(&Body(reply).take::<wire::Reply>()?.unique);
            // It fails if nobody waits for the reply any more.
            let _ = rustix::io::write(&self.device, reply);
        }
        if self.crediting.due(self.received) {
            let (stream, delivered) = (Stream::Stdin.into(), self.received);
            link.send(to_host::Kind::Credit(Credit { process: SHARES, stream, delivered }))?;
        }
        Ok(())
    }
}
