//! Serves `kubectl port-forward`.
//!
//! containerd dials localhost in the pod's network namespace on the host, and never tells the shim. The sandbox
//! therefore takes every such connection, and has the agent dial the same port on the guest's own loopback.

use std::collections::BTreeMap;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::time::Duration;

use smolder_bpf::SocketLookup;
use smolder_proto::request::Kind;
use smolder_proto::{Dial, MAX_DATA_BYTES, Stream};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use crate::agent::{AgentClient, Streams};
use crate::backend::HostEvent;
use crate::error::{Context, Result};
use crate::host::Host;

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 128;
const LOOPBACK_INDEX: u32 = 1;

pub struct PortForwards {
    listener: TcpListener,
    /// The eBPF program that gives the listener every connection to localhost.
    _socket_lookup: SocketLookup,
    /// The streams of the open connections, by their process IDs in the guest.
    streams: BTreeMap<u32, Streams>,
    /// A task for each open connection, which ends with the connection's process ID.
    copiers: JoinSet<u32>,
}

impl PortForwards {
    pub async fn listen(host: &Host) -> Result<Self> {
        let listen = || -> io::Result<_> {
            smolder_netlink::Socket::open()?.set_link(LOOPBACK_INDEX, true, &[])?;
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            listener.set_nonblocking(true)?;
            Ok((SocketLookup::attach(listener.as_fd(), Ipv4Addr::LOCALHOST, None)?, listener))
        };
        let (_socket_lookup, listener) =
            host.in_network(listen).await.context("listen for port forwarding")?;
        let listener = TcpListener::from_std(listener).context("listen for port forwarding")?;
        Ok(Self { listener, _socket_lookup, streams: BTreeMap::new(), copiers: JoinSet::new() })
    }

    /// Waits for a connection to arrive or to close.
    pub async fn next_event(&mut self) -> HostEvent {
        tokio::select! {
            Ok((client, _)) = self.listener.accept(), if self.streams.len() < MAX_CONNECTIONS => {
                HostEvent::Connection(client)
            }
            Some(Ok(process)) = self.copiers.join_next() => {
                self.streams.remove(&process);
                HostEvent::ConnectionClosed(process)
            }
            else => std::future::pending().await,
        }
    }

    /// Connects `client` to the running guest. The future completes when the guest has answered. If nothing listens on
    /// the port there, the client's connection is reset.
    pub fn forward(
        &mut self,
        mut client: TcpStream,
        agent: &AgentClient,
    ) -> Result<impl Future<Output = ()> + use<>> {
        let process = agent.new_process_id()?;
        let port = client.local_addr().context("forward a port")?.port();
        let (to_guest, input) = tokio::io::duplex(MAX_DATA_BYTES);
        let (from_guest, output) = tokio::io::duplex(MAX_DATA_BYTES);
        let mut streams = agent.open_streams(process, vec![(Stream::Stdout, Box::new(output))]);
        streams.feed(input);
        let input_closed = agent.speaks_version_6().then(|| streams.input_closed());
        self.streams.insert(process, streams);

        let dialled = agent.execute(Kind::Dial(Dial { process, port: port.into() }));
        let (answered, answer) = oneshot::channel::<()>();
        self.copiers.spawn(async move {
            let dialled = dialled.await;
            drop(answered);
            if let Err(error) = dialled {
                tracing::warn!("cannot forward to port {port}: {error}");
                let _ = rustix::net::sockopt::set_socket_linger(&client, Some(Duration::ZERO));
                return process;
            }
            let _ = client.set_nodelay(true);
            let copied =
                tokio::io::copy_bidirectional(&mut client, &mut tokio::io::join(from_guest, to_guest)).await;
            // The client's last bytes may still be on their way, and closing the connection would discard them.
            if let (Ok(_), Some(input_closed)) = (copied, input_closed) {
                input_closed.await;
            }
            process
        });
        Ok(async move { drop(answer.await) })
    }

    /// Closes every connection, because the guest that had their other ends is gone.
    pub fn close_all(&mut self) {
        self.streams.clear();
        self.copiers = JoinSet::new();
    }

    pub fn output_bytes(&self) -> u64 {
        self.streams.values().map(Streams::output_bytes).sum()
    }
}
