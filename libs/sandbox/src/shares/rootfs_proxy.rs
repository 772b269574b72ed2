//! Shows the container's files at `/proc/PID/root` of the task's PID, which is where `nerdctl cp` looks for them.
//!
//! The proxy is a FUSE filesystem whose server runs in the guest. It is mounted only for Docker. The guest decides what
//! is in it. Therefore only root can use it, the kernel follows no symbolic link in it and honours no device or
//! set-ID bit, and a request that the guest does not answer in time fails. [`LinkPolicy`] has the one exception for links.

use std::collections::BTreeMap;
use std::convert::Infallible;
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

use super::link_policy::LinkPolicy;
use crate::activity::{Activity, WakeReason};
use crate::agent::{AgentClient, Streams};
use crate::host::awaitable;
use crate::task::sleep_until;

const MAX_QUEUED_BYTES: usize = 16 * MAX_MESSAGE_BYTES;
/// The size of the kernel's `struct fuse_statfs_out`.
const STATFS_REPLY_BYTES: usize = 80;

/// The mounted proxy. Dropping it fails every request, now and later.
pub struct RootfsProxy {
    root: OwnedFd,
    _relay: JoinSet<()>,
    streams: Streams,
    reconnections: mpsc::UnboundedSender<Pipes>,
}

/// The relay's ends of the streams to the guest. Each direction has its own pipe, so that the relay sees when the
/// guest's server ends.
struct Pipes {
    to_guest: DuplexStream,
    from_guest: DuplexStream,
}

/// The task that carries messages between `/dev/fuse` and the guest.
struct Relay {
    device: AsyncFd<OwnedFd>,
    timeout: Duration,
    activity: Activity,
    outgoing: Vec<u8>,
    links: LinkPolicy,
    /// The unanswered requests, by their IDs. The kernel's IDs rise, so the first is the oldest.
    unanswered: BTreeMap<u64, Unanswered>,
}

struct Unanswered {
    deadline: Instant,
    /// The calling thread, if the request is a lookup.
    looked_up_by: Option<u32>,
}

fn connect(agent: &AgentClient) -> (Streams, Pipes) {
    let (to_guest, requests) = tokio::io::duplex(MAX_MESSAGE_BYTES);
    let (from_guest, replies) = tokio::io::duplex(MAX_MESSAGE_BYTES);
    let mut streams = agent.open_streams(ROOTFS_PROXY, vec![(Stream::Stdout, Box::new(replies))]);
    streams.feed(requests);
    (streams, Pipes { to_guest, from_guest })
}

/// Creates a FUSE filesystem that is served through `device`, and returns its detached mount.
fn mount_fuse(device: &OwnedFd) -> io::Result<OwnedFd> {
    let context = fsopen("fuse", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let fd = device.as_raw_fd().to_string();
    let max_read = MAX_DATA_BYTES.to_string();
    for (key, value) in
        [("fd", &*fd), ("rootmode", "40000"), ("user_id", "0"), ("group_id", "0"), ("max_read", &max_read)]
    {
        fsconfig_set_string(&context, key, value)?;
    }
    fsconfig_create(&context)?;
    let attributes = MountAttrFlags::MOUNT_ATTR_NOSYMFOLLOW
        | MountAttrFlags::MOUNT_ATTR_NODEV
        | MountAttrFlags::MOUNT_ATTR_NOSUID
        | MountAttrFlags::MOUNT_ATTR_NOEXEC;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?)
}

impl RootfsProxy {
    /// Mounts the proxy. While `can_answer` returns false, every request fails at once, so that a tool which walks
    /// `/proc` is not held up by a paused sandbox.
    pub fn mount(agent: &AgentClient, can_answer: impl Fn() -> bool + Send + 'static) -> io::Result<Self> {
        let device = OwnedFd::from(File::options().read(true).write(true).open("/dev/fuse")?);
        rustix::io::ioctl_fionbio(&device, true)?;
        let root = mount_fuse(&device)?;

        let (streams, pipes) = connect(agent);
        let (reconnections, new_pipes) = mpsc::unbounded_channel();
        let relay = Relay {
            device: awaitable(device)?,
            timeout: agent.timeout(),
            activity: agent.activity().clone(),
            outgoing: Vec::new(),
            links: LinkPolicy::new(&root)?,
            unanswered: BTreeMap::new(),
        };
        let mut task = JoinSet::new();
        task.spawn(async move {
            let Err(error) = relay.run(pipes, new_pipes, can_answer).await;
            tracing::warn!("the container's files can no longer be seen from the host: {error}");
        });
        Ok(Self { root, _relay: task, streams, reconnections })
    }

    /// Begins new streams, for a guest that has replaced the last one. Unanswered requests fail.
    pub fn reconnect(&mut self, agent: &AgentClient) {
        let (streams, pipes) = connect(agent);
        self.streams = streams;
        let _ = self.reconnections.send(pipes);
    }

    /// Returns the root directory of the mount.
    pub fn root(&self) -> BorrowedFd<'_> {
        self.root.as_fd()
    }
}

impl Relay {
    async fn run(
        mut self,
        mut pipes: Pipes,
        mut new_pipes: mpsc::UnboundedReceiver<Pipes>,
        can_answer: impl Fn() -> bool,
    ) -> io::Result<Infallible> {
        let mut replies = Messages::default();
        let mut request = Vec::with_capacity(MAX_MESSAGE_BYTES);
        loop {
            request.clear();
            let read_request = |device: &OwnedFd| Ok(rustix::io::read(device, spare_capacity(&mut request))?);
            let next_deadline = self.unanswered.values().next().map(|request| request.deadline);
            tokio::select! {
                // New pipes are taken first, because the old ones end at the same time.
                biased;
                Some(replacement) = new_pipes.recv() => {
                    pipes = replacement;
                    replies = Messages::default();
                    self.fail_unanswered();
                }
                written = pipes.to_guest.write(&self.outgoing), if !self.outgoing.is_empty() => {
                    self.outgoing.drain(..written?);
                }
                length = pipes.from_guest.read_buf(replies.receive_buffer()) => {
                    if length? == 0 {
                        return Err(io::ErrorKind::UnexpectedEof.into());
                    }
                    while let Some(reply) = replies.take()? {
                        self.forward_reply(reply).await?;
                    }
                }
                () = sleep_until(next_deadline) => {
                    if let Some((unique, _)) = self.unanswered.pop_first() {
                        self.reply(unique, Err(Errno::TIMEDOUT));
                    }
                }
                length = self.device.async_io(Interest::READABLE, read_request) => {
                    length?;
                    self.forward_request(&request, can_answer())?;
                }
            }
        }
    }

    fn fail_unanswered(&mut self) {
        self.outgoing.clear();
        for unique in std::mem::take(&mut self.unanswered).into_keys() {
            self.reply(unique, Err(Errno::IO));
        }
    }

    /// Gives the kernel a reply to an unanswered request. Anything else that the guest sends is dropped, since a
    /// FUSE notification would have the host's kernel act at the guest's wish.
    async fn forward_reply(&mut self, reply: &[u8]) -> io::Result<()> {
        let mut body = Body(reply);
        let unique = body.take::<wire::Reply>()?.unique;
        let Some(request) = self.unanswered.remove(&unique) else { return Ok(()) };
        if let Some(thread) = request.looked_up_by.filter(|_| wire::is_symlink_entry(body)) {
            self.links.allow_if_confined(thread).await;
        }
        if rustix::io::write(&self.device, reply).is_err() {
            // The kernel has refused the reply, and its caller would otherwise wait for ever.
            self.reply(unique, Err(Errno::IO));
        }
        Ok(())
    }

    fn forward_request(&mut self, message: &[u8], can_answer: bool) -> io::Result<()> {
        let mut body = Body(message);
        let wire::Request { opcode, unique, pid, .. } = body.take()?;
        let has_space = self.outgoing.len() < MAX_QUEUED_BYTES;
        match opcode {
            // INIT and ACCESS come with every mount. They are answered here, so that the guest need not start its
            // server for them.
            op::INIT => self.reply(unique, Ok(&wire::negotiate(body, 0)?)),
            op::ACCESS | op::INTERRUPT => self.reply(unique, Err(Errno::NOSYS)),
            // `df` asks this of every mount, and must not wake a sandbox. It leaves out a filesystem that has no blocks.
            op::STATFS => self.reply(unique, Ok(&[0; STATFS_REPLY_BYTES])),
            op::FORGET | op::BATCH_FORGET if has_space => self.outgoing.extend(message),
            op::RELEASE | op::RELEASEDIR if has_space => {
                self.outgoing.extend(message);
                self.reply(unique, Ok(&[]));
            }
            _ if has_space && can_answer => {
                self.outgoing.extend(message);
                WakeReason::Files.report(&self.activity);
                let looked_up_by = (opcode == op::LOOKUP).then_some(pid);
                self.unanswered
                    .insert(unique, Unanswered { deadline: Instant::now() + self.timeout, looked_up_by });
            }
            _ => self.reply(unique, Err(Errno::AGAIN)),
        }
        Ok(())
    }

    fn reply(&self, unique: u64, result: rustix::io::Result<&[u8]>) {
        let mut reply = Vec::new();
        wire::reply(&mut reply, unique, result);
        // The write fails if nobody waits for the reply any more.
        let _ = rustix::io::write(&self.device, &reply);
    }
}
