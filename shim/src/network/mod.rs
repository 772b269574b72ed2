//! Joins the guest to whatever CNI has put in the sandbox's network namespace.
//!
//! Each of the guest's cards is a tap there, and all traffic is redirected between it and one of
//! CNI's interfaces, whose addresses the guest takes over. Taps and filters belong to the
//! namespace, so they outlast each VMM and need no cleaning up.

mod lookout;
mod probes;
mod redirect;
mod scan;

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use smolder_netlink::Socket;
use smolder_proto::Interface;

use self::lookout::Lookout;
use self::probes::Probes;
use crate::activity::Activity;
use crate::error::{Context, Result, blocking};
use crate::host::{Host, create_tap, open_tap};

/// Firecracker has about 17 device slots.
const MAX_CARDS: usize = 8;

/// It keeps the namespace in being until it is dropped.
#[derive(Default)]
pub struct Network {
    socket: Option<Arc<Mutex<Socket>>>,
    /// By their indexes on the host.
    taps: Vec<u32>,
    joined: Vec<Interface>,
    /// One for each of those, from the first sleep.
    lookouts: Vec<Lookout>,
    probes: Option<Probes>,
}

pub struct Traffic {
    pub received_bytes: u64,
    /// In either direction.
    pub since_last: Duration,
}

/// nerdctl leaves names that begin with `lo` out of its statistics, and would else count all twice.
pub fn tap_name(card: usize) -> String {
    format!("lower{card}")
}

impl Network {
    /// Makes a tap for each interface. With none there is one, for what `ctr --cni` adds before Start.
    pub async fn prepare(host: &Host) -> Result<Self> {
        let uid = host.uid;
        let prepared = host.in_network(move || {
            let socket = Socket::open()?;
            let cards = scan::interfaces(&socket, &[])?.len().max(1);
            if cards > MAX_CARDS {
                return Err(io::Error::other(format!(
                    "a container can be on {MAX_CARDS} networks, not {cards}"
                )));
            }
            let make = |name: String| create_tap(&name, uid).and_then(|()| scan::index_of(&socket, &name));
            Ok(((0..cards).map(tap_name).map(make).collect::<io::Result<_>>()?, socket))
        });
        let (taps, socket) = prepared.await.context("create the guest's taps")?;
        Ok(Self { socket: Some(Arc::new(Mutex::new(socket))), taps, ..Self::default() })
    }

    /// Taps that lead nowhere.
    pub async fn create_dummy_taps(host: &Host, cards: usize) -> Result<()> {
        let uid = host.uid;
        let made = host.in_network(move || (0..cards).try_for_each(|card| create_tap(&tap_name(card), uid)));
        made.await.context("create the guest's taps")
    }

    pub fn nic_count(&self) -> usize {
        self.taps.len()
    }

    /// Each call may wait for a lock that all of the host's networks share.
    async fn netlink<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Socket) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let socket = self.socket.clone().ok_or(io::ErrorKind::NotConnected)?;
        blocking(move || work(&socket.lock().expect("a panic aborts the shim"))).await
    }

    /// Does `work` with the number, interface and tap of each card that is joined.
    async fn each<T: Send + 'static>(
        &self,
        work: impl Fn(&Socket, usize, &Interface, u32) -> io::Result<T> + Send + 'static,
    ) -> io::Result<Vec<T>> {
        let cards: Vec<_> = self.joined.iter().cloned().zip(self.taps.clone()).enumerate().collect();
        if cards.is_empty() {
            return Ok(Vec::new());
        }
        self.netlink(move |socket| {
            cards.iter().map(|(n, (interface, tap))| work(socket, *n, interface, *tap)).collect()
        })
        .await
    }

    /// Joins the interfaces that are there now, unless that is done. Returns what the guest must be sent.
    pub async fn join(&mut self) -> Result<Option<smolder_proto::Network>> {
        let (taps, joined) = (self.taps.clone(), self.joined.clone());
        let found = self.netlink(move |socket| {
            let interfaces = scan::interfaces(socket, &taps)?;
            if interfaces.iter().map(|interface| interface.index).eq(joined.iter().map(|known| known.index)) {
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
        let found = found.await.context("join the guest to its network")?;
        if let Some(network) = &found {
            self.joined.clone_from(&network.interfaces);
        }
        Ok(found)
    }

    /// The same, for a guest whose cards have left its container, and that may not be the first here.
    pub async fn rejoin(&mut self) -> Result<Option<smolder_proto::Network>> {
        if self.joined.is_empty() {
            return self.join().await;
        }
        let interfaces = self.joined.clone();
        let found = self.netlink(|socket| {
            Ok(smolder_proto::Network { additions: scan::additions(socket, &interfaces)?, interfaces })
        });
        found.await.map(Some).context("join the guest to its network")
    }

    pub async fn traffic(&self) -> Result<Traffic> {
        let both_ways = |socket: &Socket, _, interface: &Interface, tap| {
            Ok([redirect::traffic_from(socket, interface.index)?, redirect::traffic_from(socket, tap)?])
        };
        let cards = self.each(both_ways).await.context("count the guest's traffic")?;
        Ok(Traffic {
            received_bytes: cards.iter().map(|[(bytes, _), _]| bytes).sum(),
            since_last: cards.iter().flatten().map(|&(_, age)| age).min().unwrap_or(Duration::MAX),
        })
    }

    async fn post_lookouts(&mut self, host: &Host) -> io::Result<()> {
        for card in self.lookouts.len()..self.joined.len() {
            let (interface, tap) = (self.joined[card].clone(), self.taps[card]);
            let posted = host.in_network(move || {
                let (name, socket) = (format!("lookout{card}"), Socket::open()?);
                let (lookout, index) = (open_tap(&name)?, scan::index_of(&socket, &name)?);
                redirect::connect_lookout(&socket, &interface, index, tap)?;
                Ok((index, lookout, interface.address))
            });
            let (index, lookout, address) = posted.await?;
            self.lookouts.push(Lookout::new(index, lookout.into(), address)?);
        }
        Ok(())
    }

    /// Keeps kubelet's probes of the first interface from counting as traffic, and answers them in standby.
    pub async fn watch_probes(&mut self, host: &Host, stirs: &Activity) -> Result<()> {
        let watched = async {
            self.post_lookouts(host).await?;
            let Some(interface) = self.joined.first() else { return Ok(None) };
            Probes::start(host, interface.clone(), self.taps[0], self.lookouts[0].index, stirs.clone()).await
        };
        self.probes = watched.await.context("watch for kubelet's probes")?;
        Ok(())
    }

    /// A new container must pass its probes itself, and nothing says which are whose.
    pub fn reset_probes(&self) {
        self.probes.iter().for_each(Probes::forget_successes);
    }

    /// A sleep now would cut a probe in two.
    pub fn is_being_probed(&self) -> bool {
        self.probes.as_ref().is_some_and(Probes::is_under_way)
    }

    /// From now on the guest's traffic waits, and the namespace answers ARP, neighbour discovery and
    /// pings for it. Its neighbours would otherwise give its address up, and be slow to try it again.
    pub async fn hold_traffic(&mut self, host: &Host) -> Result<()> {
        let held = async {
            self.post_lookouts(host).await?;
            if let Some(probes) = &self.probes {
                self.netlink(probes.divert()).await?;
            }
            let lookouts: Vec<_> = self.lookouts.iter().map(|lookout| lookout.index).collect();
            self.each(move |socket, card, interface, _| redirect::divert(socket, interface, lookouts[card]))
                .await
        };
        held.await.map(drop).context("hold the guest's traffic")
    }

    /// Undoes that, as far as it was done, and gives the guest what has waited.
    pub async fn release_traffic(&mut self) {
        if self.lookouts.is_empty() {
            return;
        }
        let undone = self.each(|socket, _, interface, tap| {
            let undone = scan::await_running(socket, tap).and(redirect::undivert(socket, interface));
            Ok(undone.inspect_err(|error| tracing::warn!("cannot let the guest's traffic in: {error}")))
        });
        let _ = undone.await;
        if let Some(probes) = &self.probes {
            let _ = self.netlink(probes.undivert().await).await;
        }
        self.drain_standby_taps(true);
    }

    /// Uses up the receive buffers that Firecracker took from the guest before a snapshot. The traffic must be held.
    pub fn flush_rx_ring(&self) {
        self.lookouts.iter().for_each(Lookout::send_filler);
    }

    /// Returns while a packet waits.
    pub async fn packet_waiting(&mut self) {
        std::future::poll_fn(|context| {
            let is_any = self.lookouts.iter_mut().any(|lookout| lookout.poll_packet(context).is_ready());
            if is_any { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    pub fn drain_standby_taps(&mut self, delivers: bool) {
        self.lookouts.iter_mut().for_each(|lookout| lookout.empty(delivers));
    }

    /// A guest whose state is to be thrown away must not send a packet.
    pub async fn set_link_up(&self, plugged: bool) -> Result<()> {
        let switched = self.each(move |socket, _, _, tap| socket.set_link(tap, plugged, &[]));
        switched.await.map(drop).context("switch the guest's taps")
    }
}
