//! The container's files as the host sees them in `/proc/PID/root` of the task, which is how
//! `nerdctl cp` reaches them: a FUSE filesystem that is mounted nowhere, with its server in the guest.
//!
//! The guest decides what is there. So only root can look, the kernel follows no link and honours
//! no device or set-ID bit in it, and a request that the guest does not answer in time fails.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
};
use smolder_fuse::wire::{self, Body, MAX_DATA_BYTES, MAX_MESSAGE_BYTES, Messages, op};
use smolder_proto::{ROOTFS_PROXY, Stream};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, Interest};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::activity::{Activity, WakeReason};
use crate::agent::{AgentClient, Streams};
use crate::host::awaitable;

/// Dropping it fails every request, now and later.
pub struct RootfsProxy {
    root: OwnedFd,
    _relay: JoinSet<()>,
    streams: Streams,
    restarts: mpsc::UnboundedSender<Pipes>,
}

/// To the guest and from it. There is one for each way, so that the end of the guest's server is seen.
type Pipes = [DuplexStream; 2];

fn connect(link: &AgentClient) -> (Streams, Pipes) {
    let [(to_guest, requests), (from_guest, replies)] =
        [(); 2].map(|()| tokio::io::duplex(MAX_MESSAGE_BYTES));
    let mut streams = link.open(ROOTFS_PROXY, vec![(Stream::Stdout, Box::new(replies))]);
    streams.feed(requests);
    (streams, [to_guest, from_guest])
}

struct Relay {
    device: AsyncFd<OwnedFd>,
    patience: Duration,
    stirs: Activity,
    outgoing: Vec<u8>,
    /// The kernel numbers its requests in order, so the first is the oldest.
    deadlines: BTreeMap<u64, Instant>,
}

impl RootfsProxy {
    /// While `is_served` is false, a request fails at once, so a tool that walks `/proc` is not held up.
    pub fn mount(link: &AgentClient, is_served: impl Fn() -> bool + Send + 'static) -> io::Result<Self> {
        let device = OwnedFd::from(File::options().read(true).write(true).open("/dev/fuse")?);
        rustix::io::ioctl_fionbio(&device, true)?;
        let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
        let (fd, largest) = (device.as_raw_fd().to_string(), MAX_DATA_BYTES.to_string());
        for (key, value) in
            [("fd", &*fd), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0"), ("max_read", &largest)]
        {
            fsconfig_set_string(&context, key, value)?;
        }
        fsconfig_create(&context)?;
        let inert = MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW
            | MountAttrFlags::MOUNT_ATTR_NODEV
            | MountAttrFlags::MOUNT_ATTR_NOSUID
            | MountAttrFlags::MOUNT_ATTR_NOEXEC;
        let root = fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, inert)?;

        let ((streams, pipes), (restarts, restarted)) = (connect(link), mpsc::unbounded_channel());
        let relay = Relay {
            device: awaitable(device)?,
            patience: link.timeout(),
            stirs: link.activity().clone(),
            outgoing: Vec::new(),
            deadlines: BTreeMap::new(),
        };
        let mut task = JoinSet::new();
        task.spawn(async move {
            let Err(error) = relay.run(pipes, restarted, is_served).await;
            tracing::warn!("the container's files can no longer be seen from the host: {error}");
        });
        Ok(Self { root, _relay: task, streams, restarts })
    }

    /// For a guest that starts a new server. The requests that are open fail.
    pub fn reconnect(&mut self, link: &AgentClient) {
        let pipes;
        (self.streams, pipes) = connect(link);
        let _ = self.restarts.send(pipes);
    }

    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

impl Relay {
    async fn run(
        mut self,
        [mut to_guest, mut from_guest]: Pipes,
        mut restarts: mpsc::UnboundedReceiver<Pipes>,
        is_served: impl Fn() -> bool,
    ) -> io::Result<std::convert::Infallible> {
        let (mut replies, mut request) = (Messages::default(), Vec::with_capacity(MAX_MESSAGE_BYTES));
        loop {
            request.clear();
            let read = |device: &OwnedFd| Ok(rustix::io::read(device, spare_capacity(&mut request))?);
            let oldest = self.deadlines.first_key_value().map(|(&unique, &deadline)| (unique, deadline));
            let overdue = async {
                let (unique, deadline) = oldest?;
                tokio::time::sleep_until(deadline).await;
                Some(unique)
            };
            tokio::select! {
                // Before the old pipes are seen to end.
                biased;
                Some(pipes) = restarts.recv() => {
                    ([to_guest, from_guest], replies) = (pipes, Messages::default());
                    self.outgoing.clear();
                    std::mem::take(&mut self.deadlines).into_keys().for_each(|unique| self.answer(unique, Err(Errno::IO)));
                }
                written = to_guest.write(&self.outgoing), if !self.outgoing.is_empty() => {
                    self.outgoing.drain(..written?);
                }
                read = from_guest.read_buf(replies.space()) => {
                    if read? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    while let Some(reply) = replies.take()? {
                        // Whatever else a server may send would have the kernel act unasked.
                        let unique = Body(reply).take::<wire::Reply>()?.unique;
                        if self.deadlines.remove(&unique).is_some() && rustix::io::write(&self.device, reply).is_err() {
                            // The kernel has refused it, and the caller would wait for ever.
                            self.answer(unique, Err(Errno::IO));
                        }
                    }
                }
                Some(unique) = overdue => {
                    self.deadlines.remove(&unique);
                    self.answer(unique, Err(Errno::TIMEDOUT));
                }
                read = self.device.async_io(Interest::READABLE, read) => {
                    read?;
                    self.pass_on(&request, is_served())?;
                }
            }
        }
    }

    fn pass_on(&mut self, message: &[u8], is_served: bool) -> io::Result<()> {
        let mut body = Body(message);
        let wire::Request { opcode, unique, .. } = body.take()?;
        let has_room = self.outgoing.len() < 16 * MAX_MESSAGE_BYTES;
        match opcode {
            // These two come with every mount, and the guest need not start its server for them.
            op::INIT => self.answer(unique, Ok(&wire::negotiate(body, 0)?)),
            op::ACCESS | op::INTERRUPT => self.answer(unique, Err(Errno::NOSYS)),
            op::FORGET | op::BATCH_FORGET if has_room => self.outgoing.extend(message),
            op::RELEASE | op::RELEASEDIR if has_room => {
                self.outgoing.extend(message);
                self.answer(unique, Ok(&[]));
            }
            _ if has_room && is_served => {
                self.outgoing.extend(message);
                WakeReason::Files.report(&self.stirs);
                self.deadlines.insert(unique, Instant::now() + self.patience);
            }
            _ => self.answer(unique, Err(Errno::AGAIN)),
        }
        Ok(())
    }

    fn answer(&self, unique: u64, result: rustix::io::Result<&[u8]>) {
        let mut reply = Vec::new();
        wire::reply(&mut reply, unique, result);
        // It fails if nobody waits for the reply.
        let _ = rustix::io::write(&self.device, &reply);
    }
}
