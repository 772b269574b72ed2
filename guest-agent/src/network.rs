//! The network namespace that the containers share.
//!
//! The guest's NICs start outside the namespace. Each NIC that is needed moves in with the name, index and
//! MAC address of its counterpart on the host, so the containers never see an unused NIC.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result};
use libc::{IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_NET_NS_FD, IFLA_NET_NS_PID, IFLA_NEW_IFINDEX};
use nix::sched::{CloneFlags, setns, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with, sockopt};
use smolder_netlink::{APPEND, CREATE, REPLACE, Socket, attribute};

const LOOPBACK_INDEX: u32 = 1;
const AGENT_PID: u32 = 1;
/// How long the guest agent waits for the answer to a connection on the loopback. That answer is immediate unless the
/// server's backlog is full.
const CONNECT_WAIT: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The containers' network namespace, and the initial namespace outside it.
pub struct Network {
    /// A netlink socket in the initial namespace.
    outside: Socket,
    /// A netlink socket in the containers' namespace.
    inside: Socket,
    initial_namespace: File,
    /// The interface index that each NIC has in the initial namespace, in Firecracker's order.
    outside_indexes: Vec<u32>,
    /// The interface indexes of the NICs that have moved in, which are always the first ones.
    inside_indexes: Vec<u32>,
}

impl Network {
    /// Moves the agent, and so every process that it starts, into a new network namespace.
    pub fn unshare() -> Result<Self> {
        let outside_indexes = (0..).map_while(interface_index).collect();
        let outside = Socket::open()?;
        let initial_namespace = File::open("/proc/self/ns/net")?;
        unshare(CloneFlags::CLONE_NEWNET)?;
        let inside = Socket::open()?;
        inside.set_link(LOOPBACK_INDEX, true, &[])?;
        Ok(Self { outside, inside, initial_namespace, outside_indexes, inside_indexes: Vec::new() })
    }

    /// Runs `work` in the initial namespace.
    pub fn in_initial_namespace<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let own_namespace = File::open("/proc/self/ns/net")?;
        setns(&self.initial_namespace, CloneFlags::CLONE_NEWNET)?;
        let result = work();
        setns(own_namespace, CloneFlags::CLONE_NEWNET)?;
        result
    }

    /// Moves a NIC in for each interface, and adds the addresses, routes, neighbours and rules.
    pub fn configure(&mut self, spec: &smolder_proto::Network) -> Result<()> {
        for (interface, &outside_index) in spec.interfaces.iter().zip(&self.outside_indexes) {
            let attributes = [
                &attribute(IFLA_NET_NS_PID, &AGENT_PID.to_ne_bytes())[..],
                &attribute(IFLA_NEW_IFINDEX, &interface.index.to_ne_bytes()),
                &attribute(IFLA_IFNAME, &[&interface.name[..], b"\0"].concat()),
                &attribute(IFLA_ADDRESS, &interface.address),
                &attribute(IFLA_MTU, &interface.mtu.to_ne_bytes()),
            ];
            self.outside
                .set_link(outside_index, interface.up, &attributes)
                .with_context(|| format!("cannot set up {}", interface.name.escape_ascii()))?;
            self.inside_indexes.push(interface.index);
        }
        for addition in &spec.additions {
            let message_type = addition.r#type.try_into()?;
            // Routes are appended so that, of two default routes, the first one wins, as on the host.
            let flags = CREATE | if message_type == libc::RTM_NEWROUTE { APPEND } else { REPLACE };
            self.inside
                .request(message_type, flags, &[&addition.body])
                .with_context(|| format!("cannot add an address or route (netlink type {message_type})"))?;
        }
        Ok(())
    }

    /// Moves every NIC back to the initial namespace, which also clears its addresses, routes and neighbours.
    pub fn remove_nics(&mut self) -> Result<()> {
        let inside_indexes = std::mem::take(&mut self.inside_indexes);
        for (inside_index, outside_index) in inside_indexes.into_iter().zip(&self.outside_indexes) {
            let attributes = [
                &attribute(IFLA_NET_NS_FD, &self.initial_namespace.as_raw_fd().to_ne_bytes())[..],
                &attribute(IFLA_NEW_IFINDEX, &outside_index.to_ne_bytes()),
                &attribute(IFLA_IFNAME, format!("nic{outside_index}\0").as_bytes()),
            ];
            self.inside
                .set_link(inside_index, false, &attributes)
                .context("cannot take a NIC out of the container")?;
        }
        Ok(())
    }
}

/// Returns the interface index of `ethN`, if the guest has that NIC.
fn interface_index(nic: u32) -> Option<u32> {
    fs::read_to_string(format!("/sys/class/net/eth{nic}/ifindex")).ok()?.trim().parse().ok()
}

/// Connects to a TCP port on 127.0.0.1, or else on ::1. If both fail, returns the first error.
pub fn connect_to_loopback(port: u16) -> Result<OwnedFd> {
    let connect = |family, address: IpAddr| start_connection(family, SocketAddr::new(address, port));
    let socket = connect(AddressFamily::INET, Ipv4Addr::LOCALHOST.into())
        .or_else(|error| connect(AddressFamily::INET6, Ipv6Addr::LOCALHOST.into()).or(Err(error)));
    Ok(socket.map_err(std::io::Error::from)?)
}

/// Fails if the connection is refused. If the server's backlog is full, the socket is returned while it still connects.
fn start_connection(family: AddressFamily, address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    match rustix::net::connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => {}
        Err(error) => return Err(error),
    }
    retry_on_intr(|| poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(&CONNECT_WAIT)))?;
    sockopt::socket_error(&socket)??;
    Ok(socket)
}
