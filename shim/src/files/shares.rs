//! The shim's hold on the process that serves a sandbox's bind mounts. It lives in the container's
//! cgroup and outlasts each VMM, and with it every open file and lock.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use smolder_proto::{SHARES, Stream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, ChildStderr, Command};

use super::server;
use crate::error::{Doing, Error, Result, printable};
use crate::host::Host;
use crate::link::{Link, Streams};

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub source: PathBuf,
    pub destination: PathBuf,
    pub readonly: bool,
    /// With the mounts beneath it.
    pub recursive: bool,
    /// And those that the host makes later.
    pub follows_host: bool,
}

pub struct Shares {
    child: Child,
    /// An empty line when the server is ready, and any other when it fails.
    report: BufReader<tokio::io::Take<ChildStderr>>,
    _streams: Streams,
}

impl Shares {
    pub async fn start(shares: &[Share], host: &Host, link: &Link) -> Result<Self> {
        let start = async {
            let (ours, theirs) = UnixStream::pair()?;
            let theirs = theirs.into_std()?;
            theirs.set_nonblocking(false)?;
            let mut command = Command::new("/proc/self/exe");
            command
                .arg(server::VERB)
                .env_clear()
                .stdin(Stdio::piped())
                .stderr(Stdio::piped())
                .kill_on_drop(true);
            host.adopt(command.stdout(OwnedFd::from(theirs)))?;
            let mut child = command.spawn()?;
            let (mut stdin, stderr) = child.stdin.take().zip(child.stderr.take()).expect("both are piped");
            stdin.write_all(&serde_json::to_vec(shares)?).await?;
            let (replies, requests) = ours.into_split();
            let mut streams = link.open(SHARES, vec![(Stream::Stdout, Box::new(requests))]);
            streams.feed(replies);
            std::io::Result::Ok(Self { child, report: BufReader::new(stderr.take(8192)), _streams: streams })
        };
        start.await.doing("start the file server")
    }

    pub async fn ready(&mut self) -> Result<()> {
        match self.next_line().await {
            line if line == "\n" => Ok(()),
            line => Err(Error::Invalid(format!("cannot share the bind mounts: {}", printable(line.trim())))),
        }
    }

    async fn next_line(&mut self) -> String {
        let mut line = String::new();
        let _ = self.report.read_line(&mut line).await;
        line
    }

    /// Returns its last words.
    pub async fn died(&mut self) -> String {
        let status =
            self.child.wait().await.map_or_else(|error| error.to_string(), |status| status.to_string());
        format!("the file server ended ({status}) {}", printable(self.next_line().await.trim()))
    }

    pub async fn end(mut self) {
        let _ = self.child.kill().await;
    }
}
