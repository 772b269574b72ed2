//! The sandbox's handle on the process that serves its shares.
//!
//! That process lives in the container's cgroup and outlasts each VMM, so open files and locks survive a suspend.
//! For a guest to outlast the process too, as over a reboot of the host, the process's state is saved and given to
//! the next one.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use rustix::fs::{MemfdFlags, memfd_create};
use smolder_fuse::control::Kind;
use smolder_fuse::gates::{Denial, Rule};
use smolder_proto::{SHARES, Stream};
use smolder_store::ignore_not_found;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Take};
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

use super::connector::Connections;
use super::control::{self, ControlClient, MAX_LINE_BYTES};
use super::process::{self, Settings};
use super::table::ShareTable;
use crate::agent::{AgentClient, Streams};
use crate::error::{Context, Error, Result};
use crate::host::{Child, DELETED_FILES, Host, Program, create_dir_under};
use crate::network::Egress;
use crate::spec::Share;
use crate::task::{blocking, with_timeout};
use crate::text::printable;

/// What the server sends is bounded, because its guest may have taken it over.
const MAX_RESULT_BYTES: u64 = 8 << 20;

/// The shares that a file server starts with.
#[derive(Default)]
pub struct ShareSet {
    /// The sandbox container's bind mounts. They are numbered from 0 in this order, and never change.
    pub fixed: Vec<Share>,
    /// The shares that can be removed later: drives, and the bind mounts of a pod's containers. Each item is a
    /// container's number in the guest, and shares that it uses with their numbers.
    pub removable: Vec<(u32, Vec<(usize, Share)>)>,
    /// The numbers of the shares that the guest has mounted, and that [`FileServer::mount_postponed`] will provide.
    pub postponed: Vec<usize>,
    /// No new share gets a number below this one.
    pub next_number: usize,
    /// Whether the server starts even if a share has no room for a deleted file that the guest has open.
    pub drops_files_when_full: bool,
}

/// A file server that is ready. Dropping it kills the process.
pub struct FileServer {
    child: Child,
    stderr: Stderr,
    control: ControlClient,
    table: ShareTable,
    streams: Streams,
    connections: Connections,
    /// How long the server may take to answer a control message.
    timeout: Duration,
}

/// The server's stderr. The server writes an empty line when it is ready, and a message when it fails.
struct Stderr(BufReader<Take<pipe::Receiver>>);

impl FileServer {
    /// Starts a server, and waits until it is ready. With `saved_state`, it continues from what
    /// [`Self::save_state`] stored for a server that has since ended.
    pub async fn start(
        shares: ShareSet,
        saved_state: Option<File>,
        host: &Host,
        agent: &AgentClient,
        egress: &Egress,
    ) -> Result<Self> {
        let settings = Settings {
            fixed: shares.fixed.clone(),
            removable: shares.removable.iter().flat_map(|(_, shares)| shares.clone()).collect(),
            postponed: shares.postponed,
            uid: host.uid,
            drops_files_when_full: shares.drops_files_when_full,
            copy_dir: saved_state.is_some().then(|| host.cleanup.dir.join(DELETED_FILES)),
        };
        if settings.copy_dir.is_some() {
            create_dir_under(&host.cleanup.dir, DELETED_FILES)?;
        }
        let spawned = spawn(&settings, saved_state, host).await;
        let (child, mut stderr, control, fuse) = spawned.context("start the file server")?;
        let control = ControlClient::new(control);
        let connections = Connections::spawn(host, agent, control.clone(), egress.clone())
            .context("start the file server")?;
        let (replies, requests) = fuse.into_split();
        let mut streams = agent.open_streams(SHARES, vec![(Stream::Stdout, Box::new(requests))]);
        streams.feed(replies);

        let line = stderr.next_line().await;
        if line != "\n" {
            return Err(Error::Invalid(format!("cannot share the bind mounts: {}", printable(line.trim()))));
        }
        let mut table = ShareTable::new(child.pid, shares.fixed.len().max(shares.next_number))
            .context("find the file server")?;
        for (user, shares) in &shares.removable {
            for (number, share) in shares {
                table.register(*number, share, *user).await.context("share its volumes")?;
            }
        }
        Ok(Self { child, stderr, control, table, streams, connections, timeout: agent.timeout() })
    }

    /// Has the server finish the requests that have arrived, and stores its state durably at `path`. The guest must
    /// be frozen. This fails if the deleted files that the guest has open take more than `room_bytes`.
    pub async fn save_state(&mut self, path: PathBuf, room_bytes: u64, timeout: Duration) -> Result<()> {
        let save = async {
            // The state goes to a new file. A checkpoint may link to the last one, and a save that timed out may
            // still write to that.
            ignore_not_found(fs::remove_file(&path))?;
            let file = File::create_new(&path)?;
            // The guest's requests must all reach the server first. If a request to release a lock were lost, the
            // lock would be held for ever.
            self.streams.drained().await;
            let saved = self.control.call(Kind::Save { max_data_bytes: room_bytes }, &file).await;
            saved.inspect_err(|_| drop(file.set_len(0)))?;
            blocking(move || file.sync_all()).await
        };
        let saved = async { save.await.context("save the state of the bind mounts") };
        with_timeout(timeout, "saving the state of the bind mounts", saved).await
    }

    /// Gives the connections to the host's sockets a short time to deliver what the guest has sent.
    pub async fn drain_connections(&self) {
        self.connections.drain().await;
    }

    /// Replaces the rules by which the server denies access to paths.
    pub async fn set_path_rules(&mut self, rules: &[Rule]) -> Result<()> {
        self.exchange(Kind::SetRules, &Rule::encode(rules), "gate the bind mounts", self.timeout)
            .await
            .map(drop)
    }

    /// Returns what the path rules have denied since the last call.
    pub async fn take_denials(&mut self) -> Result<Vec<Denial>> {
        Ok(Denial::decode(
            &self.exchange(Kind::ReportDenials, &[], "ask the file server", self.timeout).await?,
        ))
    }

    /// Returns the guest's inode number of each file that is locked through a descriptor which was open in the saved state.
    pub fn restored_locks(&self) -> impl Future<Output = Result<Vec<u64>>> + use<> {
        let report = self.exchange(Kind::ReportRestoredLocks, &[], "ask the file server", self.timeout);
        async { Ok(report.await?.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect()) }
    }

    /// Offers a share to the container with the number `user`, and returns the share's number.
    pub async fn add_share(&mut self, share: &Share, user: u32) -> Result<usize> {
        let added =
            async { self.table.add(share, user).await.context(format_args!("share {:?}", share.source)) };
        with_timeout(self.timeout, "opening a bind mount's source", added).await
    }

    /// Offers a share to the container with the number `user`, under the number by which the guest already knows the share.
    pub async fn mount_postponed(&mut self, number: usize, share: &Share, user: u32) -> Result<()> {
        let added = async {
            self.table.add_as(number, share, user).await.context(format_args!("share {:?}", share.source))
        };
        with_timeout(self.timeout, "opening a bind mount's source", added).await
    }

    /// Has the server reopen the files that the guest has open in a share, after [`Self::mount_postponed`].
    /// The server copies the share's deleted files for this, which may take long, so the caller chooses the timeout.
    pub async fn restore_postponed(&mut self, number: usize, timeout: Duration) -> Result<()> {
        self.exchange(Kind::RestoreShare(number as u64), &[], "restore the open files", timeout)
            .await
            .map(drop)
    }

    /// Returns a number above that of every share which the guest has had.
    pub fn next_share_number(&self) -> usize {
        self.table.next_number()
    }

    /// Removes the shares that only the container with the number `user` has been using.
    pub async fn remove_shares_of(&mut self, user: u32) -> Result<()> {
        self.table.release(user, None).await.context("withdraw a share")
    }

    /// Removes a drive's share, and takes from the guest the files that it has open there.
    pub async fn revoke_share(&mut self, number: usize) -> Result<()> {
        let path = format!("/proc/{}/root/{number}", self.child.pid);
        let timeout = self.timeout;
        let revoke = async {
            let mount = match blocking(move || File::open(path)).await {
                // A server that was started after the drive had been detached never had the share.
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
                opened => opened?,
            };
            self.table.release(0, Some(number)).await?;
            self.control.call(Kind::Withdraw, &mount).await
        };
        with_timeout(timeout, "the file server's answer", async { revoke.await.context("withdraw a share") })
            .await
    }

    pub fn is_alive(&self) -> bool {
        self.child.is_alive()
    }

    /// Waits for the server to exit by itself, and returns a message that says how it ended.
    pub async fn exited(&mut self) -> String {
        let status = self.child.exited().await;
        format!("the file server ended ({status}) {}", printable(self.stderr.next_line().await.trim()))
    }

    /// Kills the server and waits for it, which releases the locks that it holds for the guest.
    pub async fn end(self) {
        self.child.end().await;
    }

    /// Sends a control message with a file that holds `bytes`, and returns what the file holds afterwards.
    fn exchange(
        &self,
        kind: Kind,
        bytes: &[u8],
        action: &'static str,
        timeout: Duration,
    ) -> impl Future<Output = Result<Vec<u8>>> + use<> {
        let control = self.control.clone();
        let bytes = bytes.to_vec();
        let exchange = async move {
            let mut file = File::from(memfd_create(c"control", MemfdFlags::CLOEXEC)?);
            file.write_all_at(&bytes, 0)?;
            control.call(kind, &file).await?;
            file.rewind()?;
            let mut result = Vec::new();
            file.take(MAX_RESULT_BYTES).read_to_end(&mut result).map(|_| result)
        };
        with_timeout(timeout, "the file server's answer", async move { exchange.await.context(action) })
    }
}

/// Starts the process and sends it its shares. Returns it with its stderr, its control socket and its FUSE socket.
async fn spawn(
    settings: &Settings,
    saved_state: Option<File>,
    host: &Host,
) -> io::Result<(Child, Stderr, UnixStream, UnixStream)> {
    // The server's end of the FUSE socket does not block, so unread replies cannot keep it from its control socket.
    let (fuse, child_fuse) = UnixStream::pair()?;
    let (mut control, child_control) = UnixStream::pair()?;
    let child_control = child_control.into_std()?;
    child_control.set_nonblocking(false)?;
    let (child_stderr, stderr) = pipe::pipe()?;
    let child_fds = [child_control.into(), child_fuse.into_std()?.into(), child_stderr.into_blocking_fd()?];
    let program = Program {
        argv: &["/proc/self/exe", process::COMMAND].map(OsStr::new),
        streams: child_fds.each_ref().map(OwnedFd::as_fd),
        cgroup: &host.cleanup.cgroup,
        has_huge_pages: false,
        filter: None,
    };
    let child = host.spawn(program).await?;
    // While these copies are open, the write below would not notice that the server has died.
    drop(child_fds);
    let json = serde_json::to_vec(settings)?;
    control::send(&control, Kind::Start { settings_bytes: json.len() as u64 }, saved_state.as_ref()).await?;
    control.write_all(&json).await?;
    Ok((child, Stderr(BufReader::new(stderr.take(MAX_LINE_BYTES))), control, fuse))
}

impl Stderr {
    async fn next_line(&mut self) -> String {
        let mut line = String::new();
        let _ = self.0.read_line(&mut line).await;
        line
    }
}
