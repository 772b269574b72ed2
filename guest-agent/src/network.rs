//! The container's network namespace. The guest's cards wait outside it, and each moves in with the
//! name, index and address that its counterpart has on the host. A card that is not needed never shows.

use std::fs;

use anyhow::{Context, Result};
use libc::{IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_NET_NS_PID, IFLA_NEW_IFINDEX};
use smolder_netlink::{APPEND, CREATE, REPLACE, Socket, attribute};

use crate::sys;

const LOOPBACK: u32 = 1;

pub struct Network {
    outside: Socket,
    inside: Socket,
    /// The indexes of the cards that are still outside, in Firecracker's order.
    cards: Vec<u32>,
}

impl Network {
    /// Moves the agent, and so all that it starts, into a new namespace.
    pub fn isolate() -> Result<Self> {
        let index =
            |card| fs::read_to_string(format!("/sys/class/net/eth{card}/ifindex")).ok()?.trim().parse().ok();
        let (cards, outside) = ((0..).map_while(index).collect(), Socket::open()?);
        sys::new_network_namespace()?;
        let inside = Socket::open()?;
        inside.set_link(LOOPBACK, true, &[])?;
        Ok(Self { outside, inside, cards })
    }

    pub fn join(&mut self, network: &smolder_proto::Network) -> Result<()> {
        for (interface, card) in network.interfaces.iter().zip(std::mem::take(&mut self.cards)) {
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
