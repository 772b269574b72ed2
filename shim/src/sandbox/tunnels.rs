//! `kubectl port-forward`. containerd dials localhost in the pod's network namespace on the host, and
//! never tells the shim. So the shim takes every such connection, and has the agent dial the same
//! port on the guest's own loopback.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use smolder_proto::{CHUNK, Dial, Stream, request};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::agent::{AgentClient, Streams};
use crate::error::{Context, Error, Result};
use crate::host::{Host, catch_localhost};

/// Further connections wait in the listener's queue.
const MOST: usize = 128;

pub struct Tunnels {
    listener: TcpListener,
    _lookup: (OwnedFd, smolder_bpf::Map<u32, u64>),
    /// By their process IDs.
    open: BTreeMap<u32, Streams>,
    copiers: JoinSet<u32>,
}

pub enum Change {
    Dialled(TcpStream),
    /// The guest is to forget this one.
    Closed(u32),
}

impl Tunnels {
    pub async fn listen(host: &Host) -> Result<Self> {
        let listening = async {
            let (_lookup, listener) = host
                .in_network(|| {
                    smolder_netlink::Socket::open()?.set_link(1, true, &[])?;
                    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
                    listener.set_nonblocking(true)?;
                    Ok((catch_localhost(&listener)?, listener))
                })
                .await?;
            let (open, copiers) = Default::default();
            std::io::Result::Ok(Self { listener: TcpListener::from_std(listener)?, _lookup, open, copiers })
        };
        listening.await.context("listen for port forwarding")
    }

    pub async fn next(&mut self) -> Option<Change> {
        tokio::select! {
            Ok((client, _)) = self.listener.accept(), if self.open.len() < MOST => Some(Change::Dialled(client)),
            Some(Ok(process)) = self.copiers.join_next() => self.open.remove(&process).map(|_| Change::Closed(process)),
            else => None,
        }
    }

    /// The guest must be awake. If nothing listens there, the client's connection is reset.
    pub async fn open(&mut self, mut client: TcpStream, link: &AgentClient) -> Result<()> {
        let (process, port) =
            (link.new_process_id()?, client.local_addr().context("forward a port")?.port().into());
        let [(to_guest, input), (from_guest, output)] = [(); 2].map(|()| tokio::io::duplex(CHUNK));
        let mut streams = link.open(process, vec![(Stream::Stdout, Box::new(output))]);
        if let Err(error) = link.call(request::Kind::Dial(Dial { process, port })).await {
            let _ = rustix::net::sockopt::set_socket_linger(&client, Some(std::time::Duration::ZERO));
            return Err(Error::Guest(format!("cannot forward to port {port}: {error}")));
        }
        streams.feed(input);
        self.open.insert(process, streams);
        self.copiers.spawn(async move {
            let _ = client.set_nodelay(true);
            let _ =
                tokio::io::copy_bidirectional(&mut client, &mut tokio::io::join(from_guest, to_guest)).await;
            process
        });
        Ok(())
    }

    /// Their other ends were in a guest that is gone.
    pub fn close_all(&mut self) {
        (self.open, self.copiers) = Default::default();
    }

    pub fn output_bytes(&self) -> u64 {
        self.open.values().map(Streams::output_bytes).sum()
    }
}
