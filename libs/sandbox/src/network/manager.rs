//! A sandbox's network through its life: creating taps, joining interfaces, and holding traffic during standby.

use std::io;
use std::sync::{Arc, Mutex};
use std::task::Poll;
use std::time::Duration;

use smolder_netlink::Socket;
use smolder_proto::Interface;

use super::egress::Egress;
use super::filtered_nic::FilteredNic;
use super::probes::ProbeMonitor;
use super::standby_tap::StandbyTap;
use super::{redirect, scan};
use crate::activity::Activity;
use crate::error::{Context, Result};
use crate::host::{Host, NetworkNamespace, create_tap, open_tap};
use crate::task::blocking;

/// The most NICs that a guest can have. Firecracker has about 17 slots for all devices.
const MAX_NICS: usize = 8;

/// The taps and filters in a sandbox's network namespace. Its socket keeps the namespace alive until it is dropped.
#[derive(Default)]
pub struct Network {
    /// A netlink socket in the namespace. A default `Network`, which stands for no network, has none.
    socket: Option<Arc<Mutex<Socket>>>,
    /// The interface index of each NIC's tap.
    taps: Vec<u32>,
    /// CNI's interfaces that are joined to the first NICs, in the same order.
    joined: Vec<Interface>,
    /// One tap for each joined interface, created when it is first needed.
    standby_taps: Vec<StandbyTap>,
    probes: Option<ProbeMonitor>,
    /// Whether a name server in the namespace sends queries of its own through the interfaces.
    has_resolver: bool,
    filtering: Option<Filtering>,
}

/// The egress filter, with what is needed to attach it to NICs.
#[derive(Clone)]
struct Filtering {
    egress: Egress,
    namespace: NetworkNamespace,
    nics: Arc<Mutex<Vec<FilteredNic>>>,
}

/// A guest's traffic on all of its NICs, without background traffic and probes.
pub struct Traffic {
    /// The bytes that the guest has received.
    pub received_bytes: u64,
    /// The time since the last frame in either direction.
    pub since_last: Duration,
}

/// A NIC that is joined to one of CNI's interfaces.
struct JoinedNic {
    /// The NIC's position among the guest's NICs.
    number: usize,
    interface: Interface,
    tap: u32,
}

/// Returns the name of the tap of the guest's NIC with this number.
///
/// nerdctl leaves names that begin with `lo` out of its statistics, and would otherwise count all traffic twice.
/// The other taps' names begin with `lo` for the same reason.
pub fn tap_name(nic: usize) -> String {
    format!("lower{nic}")
}

impl Network {
    /// Creates a tap for each interface in the sandbox's namespace.
    ///
    /// There are at least `expected_nics` taps, and at least one for the interface that `ctr --cni` adds before Start.
    /// `has_resolver` says that Docker runs a name server in the namespace.
    pub async fn prepare(
        host: &Host,
        expected_nics: usize,
        has_resolver: bool,
        egress: Egress,
    ) -> Result<Self> {
        let uid = host.uid;
        let prepare = move || {
            let socket = Socket::open()?;
            let taps = create_taps(&socket, uid, expected_nics)?;
            if has_resolver {
                redirect::reserve_resolver_ports()?;
            }
            Ok((socket, taps))
        };
        let (socket, taps) = host.in_network(prepare).await.context("create the guest's taps")?;
        let namespace = host.network_namespace().context("create the guest's taps")?;
        let filtering = Some(Filtering { egress, namespace, nics: Arc::default() });
        Ok(Self {
            socket: Some(Arc::new(Mutex::new(socket))),
            taps,
            has_resolver,
            filtering,
            ..Self::default()
        })
    }

    /// Creates taps that are joined to nothing, for an inspection VM whose snapshot has `nic_count` NICs.
    pub async fn create_dummy_taps(host: &Host, nic_count: usize) -> Result<()> {
        let uid = host.uid;
        let create = move || (0..nic_count).try_for_each(|nic| create_tap(&tap_name(nic), uid));
        host.in_network(create).await.context("create the guest's taps")
    }

    /// Returns the number of NICs that the guest has, whether or not they are joined.
    pub fn nic_count(&self) -> usize {
        self.taps.len()
    }

    /// Runs `work` with the socket on a blocking thread, because a request may wait for the RTNL lock, which all
    /// of the host's network namespaces share.
    fn with_socket<T, F>(&self, work: F) -> impl Future<Output = io::Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&Socket) -> io::Result<T> + Send + 'static,
    {
        let socket = self.socket.clone();
        async move {
            let socket = socket.ok_or(io::ErrorKind::NotConnected)?;
            blocking(move || work(&socket.lock().expect("a panic aborts the process"))).await
        }
    }

    /// Like [`Self::with_socket`], but on a thread in the namespace, where `work` can create the egress filter's taps.
    async fn with_filter<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Socket, &Egress, &mut Vec<FilteredNic>) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (socket, filtering) =
            self.socket.clone().zip(self.filtering.clone()).ok_or(io::ErrorKind::NotConnected)?;
        let Filtering { egress, namespace, nics } = filtering;
        let runtime = tokio::runtime::Handle::current();
        let run = move || {
            let _runtime = runtime.enter();
            let socket = socket.lock().expect("a panic aborts the process");
            work(&socket, &egress, &mut nics.lock().expect("a panic aborts the process"))
        };
        namespace.run(run).await
    }

    /// Makes the joined NICs follow the egress filter's present policy. A NIC that is joined later does so from the start.
    pub async fn enforce_policy(&self) -> Result<()> {
        if self.joined.is_empty() {
            return Ok(());
        }
        self.with_filter(|socket, egress, nics| {
            nics.iter_mut().try_for_each(|nic| nic.enforce(socket, egress))
        })
        .await
        .context("enforce the network rules")
    }

    fn joined_nics(&self) -> Vec<JoinedNic> {
        let pairs = self.joined.iter().cloned().zip(&self.taps);
        pairs.enumerate().map(|(number, (interface, &tap))| JoinedNic { number, interface, tap }).collect()
    }

    /// Runs `work` for each joined NIC on a blocking thread, and stops at the first failure.
    fn for_each_nic<T, F>(&self, work: F) -> impl Future<Output = io::Result<Vec<T>>> + use<T, F>
    where
        T: Send + 'static,
        F: Fn(&Socket, &JoinedNic) -> io::Result<T> + Send + 'static,
    {
        let nics = self.joined_nics();
        let has_nics = !nics.is_empty();
        let results = self.with_socket(move |socket| nics.iter().map(|nic| work(socket, nic)).collect());
        async move { if has_nics { results.await } else { Ok(Vec::new()) } }
    }

    /// Joins the namespace's interfaces to the taps, and returns the configuration to send to the guest.
    /// Returns `None` if there is no new interface.
    pub async fn join(&mut self) -> Result<Option<smolder_proto::Network>> {
        let (taps, has_resolver) = (self.taps.clone(), self.has_resolver);
        let joined: Vec<_> = self.joined.iter().map(|interface| interface.index).collect();
        let network = self
            .with_filter(move |socket, egress, nics| {
                join_new_interfaces(socket, &taps, &joined, has_resolver, egress, nics)
            })
            .await
            .context("join the guest to its network")?;
        if let Some(network) = &network {
            self.joined.clone_from(&network.interfaces);
        }
        Ok(network)
    }

    /// Like [`Self::join`], but also returns the configuration of interfaces that are already joined.
    ///
    /// This is for a restored guest whose NICs a Reattach request has taken out of its container's network
    /// namespace. An earlier guest of this task may have joined the interfaces already.
    pub async fn rejoin(&mut self) -> Result<Option<smolder_proto::Network>> {
        if self.joined.is_empty() {
            return self.join().await;
        }
        let interfaces = self.joined.clone();
        let describe = |socket: &Socket| {
            let additions = scan::additions(socket, &interfaces)?;
            Ok(Some(smolder_proto::Network { interfaces, additions }))
        };
        self.with_socket(describe).await.context("join the guest to its network")
    }

    /// Reads the guest's traffic counters.
    pub fn traffic(&self) -> impl Future<Output = Result<Traffic>> + use<> {
        let read_counters = |socket: &Socket, nic: &JoinedNic| {
            Ok((
                redirect::traffic_from(socket, nic.interface.index)?,
                redirect::traffic_from(socket, nic.tap)?,
            ))
        };
        let counters = self.for_each_nic(read_counters);
        async move {
            let mut traffic = Traffic { received_bytes: 0, since_last: Duration::MAX };
            for (received, sent) in counters.await.context("count the guest's traffic")? {
                traffic.received_bytes += received.bytes;
                traffic.since_last = traffic.since_last.min(received.idle).min(sent.idle);
            }
            Ok(traffic)
        }
    }

    /// Creates the standby tap of each joined NIC that has none.
    async fn create_standby_taps(&mut self, host: &Host) -> io::Result<()> {
        for nic in self.joined_nics().into_iter().skip(self.standby_taps.len()) {
            let guest_mac = nic.interface.address.clone();
            let create = move || {
                let name = format!("lookout{}", nic.number);
                let socket = Socket::open()?;
                let file = open_tap(&name)?;
                let index = scan::index_of(&socket, &name)?;
                redirect::connect_standby_tap(&socket, &nic.interface, index, nic.tap)?;
                Ok((index, file))
            };
            let (index, file) = host.in_network(create).await?;
            self.standby_taps.push(StandbyTap::new(index, file.into(), guest_mac)?);
        }
        Ok(())
    }

    /// Keeps kubelet's probes of the first interface from counting as traffic, and answers them during standby.
    /// The node's other TCP connections are reported to `activity`.
    pub async fn watch_probes(&mut self, host: &Host, activity: &Activity) -> Result<()> {
        self.probes = self.start_probe_monitor(host, activity).await.context("watch for kubelet's probes")?;
        Ok(())
    }

    async fn start_probe_monitor(
        &mut self,
        host: &Host,
        activity: &Activity,
    ) -> io::Result<Option<ProbeMonitor>> {
        self.create_standby_taps(host).await?;
        let Some(interface) = self.joined.first() else { return Ok(None) };
        let standby_tap = self.standby_taps[0].index();
        ProbeMonitor::start(host, interface.clone(), self.taps[0], standby_tap, activity.clone()).await
    }

    /// Forgets which probes have succeeded. A new container must pass its probes itself, and a probe does not say
    /// which container it is for.
    pub fn reset_probes(&self) {
        if let Some(probes) = &self.probes {
            probes.forget_successes();
        }
    }

    /// Returns whether a probe may be waiting for the guest's answer, which a suspend would interrupt.
    pub fn is_being_probed(&self) -> bool {
        self.probes.as_ref().is_some_and(ProbeMonitor::is_probe_in_progress)
    }

    /// Queues the guest's incoming traffic in the standby taps until [`Self::release_traffic`].
    ///
    /// Meanwhile the namespace's own stack answers ARP, neighbour discovery and pings. The guest's neighbours
    /// would otherwise give up on its address, and be slow to try it again.
    pub async fn hold_traffic(&mut self, host: &Host) -> Result<()> {
        self.divert_node(host).await.context("hold the guest's traffic")?;
        self.divert_others().await.context("hold the guest's traffic")
    }

    /// Like [`Self::hold_traffic`], but first lets the running guest answer the probes that it has begun.
    ///
    /// Only the guest can finish such a probe, so the probe would otherwise time out or wake the guest at once.
    pub async fn finish_probes_and_hold_traffic(&mut self, host: &Host) -> Result<()> {
        self.divert_node(host).await.context("hold the guest's traffic")?;
        if let Some(probes) = &self.probes {
            probes.wait_for_guest(|| self.standby_taps[0].drain(true)).await;
        }
        self.divert_others().await.context("hold the guest's traffic")
    }

    /// Sends the node's TCP segments to the probe responder, if there is one.
    async fn divert_node(&mut self, host: &Host) -> io::Result<()> {
        self.create_standby_taps(host).await?;
        match &self.probes {
            Some(probes) => self.with_socket(probes.divert_request()).await,
            None => Ok(()),
        }
    }

    /// Sends all other incoming frames to the standby taps.
    async fn divert_others(&mut self) -> io::Result<()> {
        let standby_taps: Vec<_> = self.standby_taps.iter().map(StandbyTap::index).collect();
        self.for_each_nic(move |socket, nic| {
            redirect::divert(socket, &nic.interface, standby_taps[nic.number])
        })
        .await?;
        Ok(())
    }

    /// Undoes as much of [`Self::hold_traffic`] as was done, and delivers the queued frames to the guest.
    pub async fn release_traffic(&mut self) {
        if self.standby_taps.is_empty() {
            return;
        }
        let undivert = |socket: &Socket, nic: &JoinedNic| {
            // The filters are removed even if the tap is not running, and a failure does not stop the other NICs.
            let running = scan::await_running(socket, nic.tap);
            let undiverted = redirect::undivert(socket, &nic.interface);
            if let Err(error) = running.and(undiverted) {
                tracing::warn!("cannot release the guest's traffic: {error}");
            }
            Ok(())
        };
        let _ = self.for_each_nic(undivert).await;
        if let Some(probes) = &self.probes {
            probes.wait_for_responder().await;
            let _ = self.with_socket(probes.undivert_request()).await;
        }
        self.drain_standby_taps(true);
    }

    /// Uses up the receive buffers that Firecracker took from the guest before a snapshot. Traffic must be held.
    pub fn flush_rx_ring(&self) {
        self.standby_taps.iter().for_each(StandbyTap::flush_rx_ring);
    }

    /// Waits until a standby tap has a frame for the guest. The frame stays queued.
    pub async fn packet_waiting(&mut self) {
        std::future::poll_fn(|context| {
            let is_waiting = self.standby_taps.iter_mut().any(|tap| tap.poll_packet(context).is_ready());
            if is_waiting { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    /// Empties the standby taps. Their frames go to the guest if `deliver` is set, and are otherwise dropped.
    pub fn drain_standby_taps(&mut self, deliver: bool) {
        for tap in &mut self.standby_taps {
            tap.drain(deliver);
        }
    }

    /// Sets the taps of the joined NICs up or down. A guest whose state will be discarded must not send a frame.
    pub async fn set_link_up(&self, up: bool) -> Result<()> {
        let set_link = move |socket: &Socket, nic: &JoinedNic| socket.set_link(nic.tap, up, &[]);
        self.for_each_nic(set_link).await.map(drop).context("switch the guest's taps")
    }
}

/// Creates the taps of the guest's NICs in this thread's namespace, and returns their interface indexes.
fn create_taps(socket: &Socket, uid: u32, expected_nics: usize) -> io::Result<Vec<u32>> {
    let nic_count = scan::interfaces(socket, &[])?.len().max(expected_nics).max(1);
    if nic_count > MAX_NICS {
        return Err(io::Error::other(format!("a container can be on {MAX_NICS} networks, not {nic_count}")));
    }
    let mut taps = Vec::new();
    for name in (0..nic_count).map(tap_name) {
        create_tap(&name, uid)?;
        taps.push(scan::index_of(socket, &name)?);
    }
    Ok(taps)
}

/// Connects the namespace's interfaces to `taps`, unless their indexes are exactly those in `joined`.
fn join_new_interfaces(
    socket: &Socket,
    taps: &[u32],
    joined: &[u32],
    has_resolver: bool,
    egress: &Egress,
    nics: &mut Vec<FilteredNic>,
) -> io::Result<Option<smolder_proto::Network>> {
    let own_links: Vec<_> = nics.iter().flat_map(FilteredNic::taps).chain(taps.iter().copied()).collect();
    let interfaces = scan::interfaces(socket, &own_links)?;
    if interfaces.iter().map(|interface| &interface.index).eq(joined) {
        return Ok(None);
    }
    if !joined.is_empty() || interfaces.len() > taps.len() {
        return Err(io::Error::other("only one interface can be added between Create and Start"));
    }
    let additions = scan::additions(socket, &interfaces)?;
    egress.lock().set_addresses(scan::guest_addresses(socket, &interfaces)?);
    nics.clear();
    for (number, (interface, &tap)) in interfaces.iter().zip(taps).enumerate() {
        redirect::prepare(socket, interface, tap)?;
        // The rules are in force before the guest can send its first frame.
        let mut nic = FilteredNic::new(number, interface.clone(), tap, has_resolver);
        nic.enforce(socket, egress)
            .map_err(|error| io::Error::other(format!("cannot enforce the network rules: {error}")))?;
        nics.push(nic);
        redirect::connect(socket, interface, tap, has_resolver)?;
    }
    Ok(Some(smolder_proto::Network { interfaces, additions }))
}
