//! Carries connections from programs on the host to a port in the guest, or to the guest's command server.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::Duration;

use smolder_proto::request::Kind;
use smolder_proto::{Dial, MAX_DATA_BYTES, Stream};
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::agent::{AgentClient, Streams};
use crate::error::{Error, Result};
use crate::request::DialTarget;

const MAX_CONNECTIONS: usize = 512;
/// How long the guest may go on taking a client's last bytes after the client has closed its end.
const LINGER: Duration = Duration::from_secs(5);

/// The open connections of one sandbox.
#[derive(Default)]
pub struct Connections {
    /// The streams of the open connections, by their process IDs in the guest.
    streams: BTreeMap<u32, Streams>,
    /// A task for each open connection, which ends with the connection's process ID.
    copiers: JoinSet<u32>,
}

impl Connections {
    pub fn count(&self) -> usize {
        self.streams.len()
    }

    /// Waits for a connection to close, and returns its process ID.
    pub async fn next_closed(&mut self) -> Option<u32> {
        let process = self.copiers.join_next().await?.ok()?;
        self.streams.remove(&process);
        Some(process)
    }

    /// Connects `client` to the running guest. The future has the guest's answer. If the guest refuses, the client's
    /// connection is reset.
    pub fn open<C: AsyncRead + AsyncWrite + AsFd + Send + Unpin + 'static>(
        &mut self,
        mut client: C,
        target: DialTarget,
        agent: &AgentClient,
    ) -> Result<impl Future<Output = Result<()>> + use<C>> {
        if self.count() >= MAX_CONNECTIONS {
            return Err(Error::Limit("a sandbox can have 512 connections from the host at a time"));
        }
        if target == DialTarget::Commands && !agent.speaks_version_6() {
            return Err(Error::Unsupported("the command server in a guest of release 0.1.0".into()));
        }
        let process = agent.new_process_id()?;
        let (to_guest, input) = tokio::io::duplex(MAX_DATA_BYTES);
        let (from_guest, output) = tokio::io::duplex(MAX_DATA_BYTES);
        let mut streams = agent.open_streams(process, vec![(Stream::Stdout, Box::new(output))]);
        streams.feed(input);
        let input_closed = agent.speaks_version_6().then(|| streams.input_closed());
        self.streams.insert(process, streams);

        let dialled = agent.execute(match target {
            DialTarget::Port(port) => Kind::Dial(Dial { process, port: port.into() }),
            DialTarget::Commands => Kind::DialCommands(Dial { process, port: 0 }),
        });
        let (answered, answer) = oneshot::channel();
        self.copiers.spawn(async move {
            if let Err(error) = dialled.await {
                let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
                let _ = answered.send(Err(error));
                return process;
            }
            let _ = answered.send(Ok(()));
            let abandoned = abandonment(&client);
            let copy = async {
                let mut guest = tokio::io::join(from_guest, to_guest);
                let copied = tokio::io::copy_bidirectional(&mut client, &mut guest).await;
                // The client's last bytes may still be on their way, and closing the connection would discard them.
                if let (Ok(_), Some(input_closed)) = (copied, input_closed) {
                    input_closed.await;
                }
            };
            tokio::select! {
                () = copy => {}
                Some(()) = abandoned => {}
            }
            process
        });
        Ok(async move { answer.await.unwrap_or_else(|_| Err(Error::finished())) })
    }

    /// Closes every connection, because the guest that had their other ends is gone.
    pub fn close_all(&mut self) {
        *self = Self::default();
    }

    pub fn output_bytes(&self) -> u64 {
        self.streams.values().map(Streams::output_bytes).sum()
    }
}

/// Completes `LINGER` after a Unix client has shut down its sending side. A guest that neither reads nor writes would otherwise
/// keep the connection open for ever. The result is `None` for a TCP socket, which has no such event.
fn abandonment<C: AsFd>(client: &C) -> impl Future<Output = Option<()>> + use<C> {
    let is_unix = rustix::net::sockopt::socket_domain(client) == Ok(rustix::net::AddressFamily::UNIX);
    let copy = is_unix.then(|| client.as_fd().try_clone_to_owned());
    async move {
        let socket = UnixStream::from_std(copy?.ok()?.into()).ok()?;
        // No urgent data ever comes, so this waits only for the client to end its direction.
        socket.ready(Interest::PRIORITY).await.ok()?;
        tokio::time::sleep(LINGER).await;
        Some(())
    }
}
