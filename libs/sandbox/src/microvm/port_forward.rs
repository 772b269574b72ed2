//! Serves `kubectl port-forward`.
//!
//! containerd dials localhost in the pod's network namespace on the host, and never tells the shim. The sandbox
//! therefore takes every such connection, and has the agent dial the same port on the guest's own loopback.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::AsFd;

use smolder_bpf::SocketLookup;
use tokio::net::{TcpListener, TcpStream};

use super::connections::Connections;
use crate::agent::AgentClient;
use crate::error::{Context, Result};
use crate::host::Host;
use crate::request::DialTarget;

/// Further connections wait in the listener's queue.
const MAX_CONNECTIONS: usize = 128;
const LOOPBACK_INDEX: u32 = 1;

pub struct PortForwards {
    listener: TcpListener,
    /// The eBPF program that gives the listener every connection to localhost.
    _socket_lookup: SocketLookup,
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
        Ok(Self { listener, _socket_lookup })
    }

    /// Waits for a connection. Returns `None` if the sandbox has too many open.
    pub async fn accept(&self, open_count: usize) -> Option<TcpStream> {
        if open_count >= MAX_CONNECTIONS {
            return None;
        }
        self.listener.accept().await.ok().map(|(client, _)| client)
    }
}

/// Connects `client` to the port that it dialled. The future has the guest's answer.
pub fn forward(
    client: TcpStream,
    connections: &mut Connections,
    agent: &AgentClient,
) -> Result<impl Future<Output = Result<()>> + use<>> {
    let port = client.local_addr().context("forward a port")?.port();
    let _ = client.set_nodelay(true);
    connections.open(client, DialTarget::Port(port), agent)
}
