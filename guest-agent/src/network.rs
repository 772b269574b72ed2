//! The container's network namespace. The guest's cards wait outside it, and each moves in with the
//! name, index and address that its counterpart has on the host. A card that is not needed never shows.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use libc::{IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_NET_NS_FD, IFLA_NET_NS_PID, IFLA_NEW_IFINDEX};
use smolder_netlink::{APPEND, CREATE, REPLACE, Socket, attribute};

use crate::sys;

const LOOPBACK: u32 = 1;

pub struct Network {
    outside: Socket,
    inside: Socket,
    outer_namespace: File,
    /// The indexes that the cards have outside, in Firecracker's order.
    cards: Vec<u32>,
    /// And those that the first few have inside.
    joined: Vec<u32>,
}

/// On the loopback the answer comes at once, unless the server's queue is full.
pub fn dial(port: u16) -> Result<OwnedFd> {
    let connect =
        |host: IpAddr| TcpStream::connect_timeout(&SocketAddr::new(host, port), Duration::from_millis(500));
    let stream = connect(Ipv4Addr::LOCALHOST.into())
        .or_else(|error| connect(Ipv6Addr::LOCALHOST.into()).or(Err(error)))?;
    stream.set_nodelay(true)?;
    Ok(stream.into())
}

impl Network {
    /// Moves the agent, and so all that it starts, into a new namespace.
    pub fn isolate() -> Result<Self> {
        let index =
            |card| fs::read_to_string(format!("/sys/class/net/eth{card}/ifindex")).ok()?.trim().parse().ok();
        let (cards, outside) = ((0..).map_while(index).collect(), Socket::open()?);
        let outer_namespace = File::open("/proc/self/ns/net")?;
        sys::new_network_namespace()?;
        let inside = Socket::open()?;
        inside.set_link(LOOPBACK, true, &[])?;
        Ok(Self { outside, inside, outer_namespace, cards, joined: Vec::new() })
    }

    /// A card that changes namespace loses its addresses, routes and neighbours.
    pub fn leave(&mut self) -> Result<()> {
        std::mem::take(&mut self.joined).into_iter().zip(&self.cards).try_for_each(|(index, card)| {
            let exit = [
                &attribute(IFLA_NET_NS_FD, &self.outer_namespace.as_raw_fd().to_ne_bytes())[..],
                &attribute(IFLA_NEW_IFINDEX, &card.to_ne_bytes()),
                &attribute(IFLA_IFNAME, format!("card{card}\0").as_bytes()),
            ];
            self.inside.set_link(index, false, &exit).context("cannot take a card out of the container")
        })
    }

    pub fn join(&mut self, network: &smolder_proto::Network) -> Result<()> {
        for (interface, &card) in network.interfaces.iter().zip(&self.cards) {
            let enter = [
                &attribute(IFLA_NET_NS_PID, &1_u32.to_ne_bytes())[..],
                &attribute(IFLA_NEW_IFINDEX, &interface.index.to_ne_bytes()),
                &attribute(IFLA_IFNAME, &[&interface.name[..], b"\0"].concat()),
                &attribute(IFLA_ADDRESS, &interface.address),
                &attribute(IFLA_MTU, &interface.mtu.to_ne_bytes()),
            ];
            self.outside
                .set_link(card, interface.up, &enter)
                .with_context(|| format!("cannot set up {}", interface.name.escape_ascii()))?;
            self.joined.push(interface.index);
        }
        network.additions.iter().try_for_each(|addition| {
            // Of two default routes, the first counts, as it does on the host.
            let kind = addition.r#type.try_into()?;
            let flags = CREATE | if kind == libc::RTM_NEWROUTE { APPEND } else { REPLACE };
            let added = self.inside.request(kind, flags, &[&addition.body]);
            added.with_context(|| format!("cannot add an address or route (netlink type {kind})"))
        })
    }
}
