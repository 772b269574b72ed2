//! The shim's hold on the process that serves a sandbox's bind mounts. It lives in the container's
//! cgroup and outlasts each VMM, and with it every open file and lock. For a guest to outlast the
//! process too, as at a reboot of the host, its state is saved and given to the next one.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use smolder_fuse::gates::{Denial, Rule};
use smolder_fuse::orders::{self, Kind};
use smolder_proto::{SHARES, Stream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, Interest, Lines, Take};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe};

use super::{Share, process};
use crate::agent::{AgentClient, Streams};
use crate::error::{Context, Error, Result, printable};
use crate::host::{Child, Host, Program};

/// The server may have been taken over by its guest.
const MAX_REPORT: u64 = 8192;

pub struct FileServer {
    child: Child,
    /// An empty line when the server is ready, and any other when it fails.
    report: BufReader<Take<pipe::Receiver>>,
    orders: OwnedWriteHalf,
    answers: Lines<BufReader<Take<OwnedReadHalf>>>,
    last_order: u64,
    streams: Streams,
}

async fn order(socket: &UnixStream, kind: Kind, number: u64, file: Option<&File>) -> io::Result<()> {
    socket.async_io(Interest::WRITABLE, || orders::send(socket, kind, number, file)).await
}

impl FileServer {
    /// With `saved`, it goes on from a [`Self::save`] of a server that has ended. The shares of
    /// members that that one had are `numbered`.
    pub async fn start(
        shares: &[Share],
        numbered: &[(usize, Share)],
        saved: Option<File>,
        host: &Host,
        link: &AgentClient,
    ) -> Result<Self> {
        let start = async {
            // Their end does not block either, so unread replies keep the server from no order.
            let (ours, theirs) = UnixStream::pair()?;
            let (mut control, their_control) = UnixStream::pair()?;
            let their_control = their_control.into_std()?;
            their_control.set_nonblocking(false)?;
            let (their_report, report) = pipe::pipe()?;
            let their_ends =
                [their_control.into(), theirs.into_std()?.into(), their_report.into_blocking_fd()?];
            let program = Program {
                argv: &["/proc/self/exe", process::VERB].map(OsStr::new),
                streams: their_ends.each_ref().map(OwnedFd::as_fd),
                cgroup: &host.cleanup.cgroup,
                has_huge_pages: false,
            };
            let child = Child::run(program, host).await?;
            // They would hide the server's death from the write below.
            drop(their_ends);
            let report = BufReader::new(report.take(MAX_REPORT));
            let shares = serde_json::to_vec(&(shares, numbered))?;
            order(&control, Kind::Save, shares.len() as u64, saved.as_ref()).await?;
            control.write_all(&shares).await?;
            let (answers, orders) = control.into_split();
            let answers = BufReader::new(answers.take(0)).lines();
            let (replies, requests) = ours.into_split();
            let mut streams = link.open(SHARES, vec![(Stream::Stdout, Box::new(requests))]);
            streams.feed(replies);
            io::Result::Ok(Self { child, report, orders, answers, last_order: 0, streams })
        };
        start.await.context("start the file server")
    }

    /// Has the server carry out the requests that have come over the link, and replace the contents
    /// of `to` with its state. If this is dropped it may still do so, but before any later save.
    pub async fn save(&mut self, to: File) -> Result<()> {
        // A release that is left behind here would leave its lock held for good.
        self.streams.drained().await;
        self.ask(Kind::Save, &to).await.context("save the state of the bind mounts")
    }

    async fn ask(&mut self, kind: Kind, file: &File) -> io::Result<()> {
        self.last_order += 1;
        order(self.orders.as_ref(), kind, self.last_order, Some(file)).await?;
        loop {
            self.answers.get_mut().get_mut().set_limit(MAX_REPORT);
            let line = self.answers.next_line().await?;
            let line = line.ok_or_else(|| io::Error::other("the file server has ended"))?;
            if let Some(outcome) = orders::outcome(&line, self.last_order) {
                return outcome.map_err(|error| io::Error::other(printable(error)));
            }
        }
    }

    /// Gives the server a file with `bytes`, and returns what is in that afterwards.
    async fn exchange(&mut self, kind: Kind, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let (mut file, mut answer) = (File::from(memfd_create(c"order", MemfdFlags::CLOEXEC)?), Vec::new());
        file.write_all_at(bytes, 0)?;
        self.ask(kind, &file).await.and_then(|()| file.rewind())?;
        file.take(8 << 20).read_to_end(&mut answer).map(|_| answer)
    }

    pub async fn set_path_rules(&mut self, rules: &[Rule]) -> Result<()> {
        self.exchange(Kind::Gate, &Rule::encode(rules)).await.map(drop).context("gate the bind mounts")
    }

    /// Since it was last asked.
    pub async fn take_denials(&mut self) -> Result<Vec<Denial>> {
        self.exchange(Kind::Report, &[])
            .await
            .map(|bytes| Denial::decode(&bytes))
            .context("ask the file server")
    }

    /// The share's own mount, for [`Self::withdraw`].
    pub fn find(&self, share: usize) -> Result<File> {
        File::open(format!("/proc/{}/root/{share}", self.pid())).context("find the share")
    }

    /// Takes from the guest what it has open in a share that it can no longer reach.
    pub async fn withdraw(&mut self, share: File) -> Result<()> {
        self.ask(Kind::Withdraw, &share).await.context("withdraw a share")
    }

    pub async fn ready(&mut self) -> Result<()> {
        match self.next_line().await {
            line if line == "\n" => Ok(()),
            line => Err(Error::Invalid(format!("cannot share the bind mounts: {}", printable(line.trim())))),
        }
    }

    pub fn pid(&self) -> u32 {
        self.child.pid
    }

    pub fn is_alive(&self) -> bool {
        self.child.is_alive()
    }

    async fn next_line(&mut self) -> String {
        let mut line = String::new();
        let _ = self.report.read_line(&mut line).await;
        line
    }

    /// Returns its last words.
    pub async fn died(&mut self) -> String {
        let status = self.child.exited().await;
        format!("the file server ended ({status}) {}", printable(self.next_line().await.trim()))
    }

    pub async fn end(self) {
        self.child.end().await;
    }
}
