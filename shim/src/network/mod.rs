//! Joins the guest to whatever CNI has put in the sandbox's network namespace.
//!
//! Each of the guest's cards is a tap there, and all traffic is redirected between it and one of
//! CNI's interfaces, whose addresses the guest takes over. Taps and filters belong to the
//! namespace, so they outlast each VMM and need no cleaning up.

mod redirect;
mod scan;

use std::io;

use smolder_netlink::Socket;
use smolder_proto::request;

use crate::error::{Doing, Error, Result};
use crate::host::{Host, create_tap};
use crate::link::Link;

/// Firecracker has about 17 device slots.
const MOST_CARDS: usize = 8;

#[derive(Clone, Default)]
pub struct Network {
    /// By their indexes on the host.
    taps: Vec<u32>,
    joined: Vec<u32>,
}

/// nerdctl leaves names that begin with `lo` out of its statistics, and would else count all twice.
pub fn tap_name(card: usize) -> String {
    format!("lower{card}")
}

async fn inside<T: Send + 'static>(
    host: &Host,
    what: &str,
    work: impl FnOnce(&Socket) -> io::Result<T> + Send + 'static,
) -> Result<T> {
    host.in_network(|| work(&Socket::open()?)).await.doing(what)
}

impl Network {
    /// Makes a tap for each interface. With none there is one, for what `ctr --cni` adds before Start.
    pub async fn prepare(host: &Host) -> Result<Self> {
        let uid = host.uid;
        let taps = inside(host, "create the guest's taps", move |socket| {
            let cards = scan::interfaces(socket, &[])?.len().max(1);
            if cards > MOST_CARDS {
                return Err(io::Error::other(format!(
                    "a container can be on {MOST_CARDS} networks, not {cards}"
                )));
            }
            let make = |name: String| create_tap(&name, uid).and_then(|()| scan::index_of(socket, &name));
            (0..cards).map(tap_name).map(make).collect()
        });
        Ok(Self { taps: taps.await?, joined: Vec::new() })
    }

    pub fn cards(&self) -> usize {
        self.taps.len()
    }

    /// Joins the interfaces that are there now, unless that is done.
    pub async fn join(&mut self, host: &Host, link: &Link) -> Result<()> {
        let Self { taps, joined } = self.clone();
        let found = inside(host, "join the guest to its network", move |socket| {
            let interfaces = scan::interfaces(socket, &taps)?;
            if interfaces.iter().map(|interface| interface.index).eq(joined.iter().copied()) {
                return Ok(None);
            }
            if !joined.is_empty() || interfaces.len() > taps.len() {
                return Err(io::Error::other("only one interface can be added between Create and Start"));
            }
            let additions = scan::additions(socket, &interfaces)?;
            for (interface, &tap) in interfaces.iter().zip(&taps) {
                redirect::connect(socket, interface, tap)?;
            }
            Ok(Some(smolder_proto::Network { interfaces, additions }))
        });
        if let Some(network) = found.await? {
            self.joined = network.interfaces.iter().map(|interface| interface.index).collect();
            link.call(request::Kind::Network(network)).await.map_err(|error| match error {
                Error::Guest(cause) => Error::Guest(format!("cannot set up the guest's network: {cause}")),
                error => error,
            })?;
        }
        Ok(())
    }

    /// While the guest sleeps, the namespace answers ARP and neighbour discovery for it. Its
    /// neighbours would otherwise give its address up as unreachable, and be slow to try it again.
    pub async fn stand_in(&self, host: &Host, asleep: bool) {
        let joined = self.joined.clone();
        let switch = move |socket: &Socket| {
            joined.iter().try_for_each(|&index| redirect::stand_in(socket, index, asleep))
        };
        if !self.joined.is_empty()
            && let Err(error) = inside(host, "switch who answers for the guest's address", switch).await
        {
            tracing::warn!("{error}");
        }
    }

    /// A guest whose state is to be thrown away must not acknowledge a packet.
    pub async fn plug(&self, host: &Host, plugged: bool) -> Result<()> {
        let taps = self.taps[..self.joined.len()].to_vec();
        let switch =
            move |socket: &Socket| taps.iter().try_for_each(|&tap| socket.set_link(tap, plugged, &[]));
        inside(host, "switch the guest's taps", switch).await
    }
}
