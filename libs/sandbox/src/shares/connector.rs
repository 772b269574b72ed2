//! Makes the connections that a guest asks for: its direct connection to the file server, and those of its processes
//! to the host's sockets in a share and to Docker's name server.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use smolder_firecracker::Jail;
use smolder_fuse::control::{Caller, Kind};
use smolder_proto::{MAX_SOCKET_CONNECTIONS, SocketConnection};
use tokio::net::UnixStream;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::control::ControlClient;
use super::dns;
use crate::agent::{AgentClient, ShareRequest};
use crate::host::{Host, NetworkNamespace};
use crate::network::Egress;

/// The host allows more connections than the guest does, because a connection that the guest has closed lasts until its
/// last bytes are delivered.
const MAX_RELAYS: usize = 2 * MAX_SOCKET_CONNECTIONS;
/// How long a task's end waits for the host's servers to take what the container has sent them.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);

/// The task that serves one file server's guest. Dropping this ends the task and its connections.
pub(super) struct Connections {
    _task: JoinSet<()>,
    undelivered: watch::Sender<()>,
}

struct Connector {
    agent: AgentClient,
    control: ControlClient,
    jail: Jail,
    network: NetworkNamespace,
    egress: Egress,
    relays: JoinSet<()>,
    /// Each connection holds a receiver of this channel until all of the guest's output has been delivered.
    undelivered: watch::Sender<()>,
}

impl Connections {
    pub fn spawn(
        host: &Host,
        agent: &AgentClient,
        control: ControlClient,
        egress: Egress,
    ) -> io::Result<Self> {
        let undelivered = watch::Sender::new(());
        let connector = Connector {
            agent: agent.clone(),
            control,
            jail: host.jail(),
            network: host.network_namespace()?,
            egress,
            relays: JoinSet::new(),
            undelivered: undelivered.clone(),
        };
        let mut task = JoinSet::new();
        task.spawn(connector.run(agent.share_requests()));
        Ok(Self { _task: task, undelivered })
    }

    /// Waits, for a short time at most, until the guest's connections have delivered their output.
    pub async fn drain(&self) {
        if tokio::time::timeout(DRAIN_TIMEOUT, self.undelivered.closed()).await.is_err() {
            tracing::warn!("a server on the host has not read all that the container sent to its socket");
        }
    }
}

impl Connector {
    async fn run(mut self, mut requests: mpsc::Receiver<ShareRequest>) {
        loop {
            tokio::select! {
                Some(request) = requests.recv(), if self.relays.len() < MAX_RELAYS => self.serve(request).await,
                Some(_) = self.relays.join_next() => {}
                else => return,
            }
        }
    }

    /// No failure is logged, because a guest can cause them at will. Without its direct connection, a guest goes on
    /// using the link. A process whose connection fails finds it closed.
    async fn serve(&mut self, request: ShareRequest) {
        match request {
            ShareRequest::Direct(shares) => drop(self.add_direct(shares.port).await),
            ShareRequest::Socket(connection) if connection.dns.is_some() => drop(self.ask_docker(connection)),
            ShareRequest::Socket(connection) => {
                let output_guard = self.undelivered.subscribe();
                let socket =
                    self.connect(connection).await.or_else(|_| UnixStream::pair().map(|pair| pair.0));
                if let Ok(socket) = socket {
                    self.relays.spawn(self.agent.relay(connection.process, socket, output_guard));
                }
            }
        }
    }

    fn ask_docker(&mut self, connection: SocketConnection) -> io::Result<()> {
        let (guest_end, server_end) = UnixStream::pair()?;
        let to_guest = self.agent.relay(connection.process, guest_end, self.undelivered.subscribe());
        let to_server = dns::relay(self.network.clone(), self.egress.clone(), connection.dns(), server_end);
        self.relays.spawn(async { drop(tokio::join!(to_guest, to_server)) });
        Ok(())
    }

    async fn add_direct(&self, port: u32) -> io::Result<()> {
        let socket = tokio::time::timeout(self.agent.timeout(), self.jail.connect_vsock(port)).await??;
        self.control.call(Kind::AddDirect, &OwnedFd::from(socket.into_std()?).into()).await
    }

    async fn connect(
        &self,
        SocketConnection { node, uid, gid, .. }: SocketConnection,
    ) -> io::Result<UnixStream> {
        // The socket is made in the sandbox's network namespace. With a socket of the host's namespace, a file server
        // that its guest has taken over could reach the host's abstract sockets.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let create = move || Ok(socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?);
        let socket = File::from(self.network.run(create).await?);
        self.control.call(Kind::Connect(Caller { node, uid, gid }), &socket).await?;
        UnixStream::from_std(OwnedFd::from(socket).into())
    }
}
