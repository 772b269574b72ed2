//! The task that reads the node's TCP segments from two taps, and the handle by which the network controls it.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use smolder_netlink::Socket;
use smolder_proto::Interface;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::kubelet::Kubelet;
use super::segment::Segment;
use super::tracker::{Deadlines, ProbeTracker, Verdict};
use crate::activity::{Activity, WakeReason};
use crate::host::{Host, awaitable, open_tap};
use crate::network::{redirect, scan};

/// The tap that gets copies of the node's segments while the guest is awake.
const MIRROR_TAP: &str = "lookout-watch";
/// The tap that gets the node's segments themselves while the guest is suspended.
const RESPONDER_TAP: &str = "lookout-stand";

/// How long the mirror tap is left unread after it showed real traffic. Copies that overflow its queue meanwhile
/// do not matter, because the guest is already known to be busy.
const TRAFFIC_BACKOFF: Duration = Duration::from_millis(100);
/// How long a wake waits for the connections that the responder has accepted.
const RESPONDER_TIMEOUT: Duration = Duration::from_millis(200);
/// How long a suspend waits for the probes that the guest has begun to answer.
const GUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How often the guest gets the node's segments during that wait.
const DELIVERY_INTERVAL: Duration = Duration::from_millis(10);
/// The most copies that are read in one batch, which is as many as a tap's queue holds.
const MAX_BATCH_FRAMES: usize = 1000;
/// The filters pass only segments under 16 KiB, and this leaves room for their headers.
const MAX_FRAME_BYTES: usize = 17 << 10;

/// A handle to the task that tracks and answers a pod's probes. Dropping it ends the task.
pub(in crate::network) struct ProbeMonitor {
    interface: Interface,
    node_addresses: Vec<IpAddr>,
    responder_tap: u32,
    deadlines: watch::Receiver<Deadlines>,
    forget_successes: Arc<Notify>,
    activity: Activity,
    _task: JoinSet<io::Result<()>>,
}

impl ProbeMonitor {
    /// Starts to track the probes of `interface`. Returns `None` if the host has no route to the pod.
    pub async fn start(
        host: &Host,
        interface: Interface,
        tap: u32,
        standby_tap: u32,
        activity: Activity,
    ) -> io::Result<Option<Self>> {
        let index = interface.index;
        let pod_addresses = host.in_network(move || scan::global_addresses(&Socket::open()?, index)).await?;
        let node_addresses: Vec<_> = pod_addresses.into_iter().filter_map(source_address_for).collect();
        if node_addresses.is_empty() {
            return Ok(None);
        }
        let create = {
            let interface = interface.clone();
            let node_addresses = node_addresses.clone();
            move || create_taps(&interface, tap, standby_tap, &node_addresses)
        };
        let taps = host.in_network(create).await?;

        let (deadlines_sender, deadlines) = watch::channel(Deadlines::default());
        let forget_successes = Arc::new(Notify::new());
        let monitor_task = MonitorTask {
            mirror_tap: awaitable(taps.mirror)?,
            responder_tap: awaitable(taps.responder)?,
            node_addresses: node_addresses.clone(),
            tracker: ProbeTracker::default(),
            kubelet: Kubelet::default(),
            backoff_until: Instant::now(),
            deadlines: deadlines_sender,
            forget_successes: Arc::clone(&forget_successes),
            activity: activity.clone(),
        };
        let mut task = JoinSet::new();
        task.spawn(monitor_task.run());
        let responder_tap = taps.responder_index;
        Ok(Some(Self {
            interface,
            node_addresses,
            responder_tap,
            deadlines,
            forget_successes,
            activity,
            _task: task,
        }))
    }

    /// Makes the task forget which probes have succeeded.
    pub fn forget_successes(&self) {
        self.forget_successes.notify_one();
    }

    /// Returns whether a connection that may be a probe is waiting for the guest's answer.
    pub fn is_probe_in_progress(&self) -> bool {
        self.deadlines.borrow().guest > Some(Instant::now())
    }

    /// Returns the netlink work that sends the node's segments to the responder.
    pub fn divert_request(&self) -> impl FnOnce(&Socket) -> io::Result<()> + use<> {
        let interface = self.interface.clone();
        let node_addresses = self.node_addresses.clone();
        let responder_tap = self.responder_tap;
        move |socket| redirect::divert_node(socket, &interface, responder_tap, &node_addresses)
    }

    /// Waits for the guest to answer the probes that it has begun, while the responder takes the new ones. `deliver`
    /// must give the guest the segments that the responder has queued for it.
    ///
    /// A connection that is still waiting when the time is up counts as traffic, so it wakes the guest again.
    pub async fn wait_for_guest(&self, mut deliver: impl FnMut()) {
        let deadline = Instant::now() + GUEST_TIMEOUT;
        deliver();
        while self.is_probe_in_progress() {
            if Instant::now() >= deadline {
                WakeReason::Packet.report(&self.activity);
                return;
            }
            tokio::time::sleep(DELIVERY_INTERVAL).await;
            deliver();
        }
    }

    /// Waits briefly for the responder to finish the connections that it has accepted, which the guest would reset.
    pub async fn wait_for_responder(&self) {
        let mut deadlines = self.deadlines.clone();
        let finished = deadlines.wait_for(|deadlines| deadlines.responder <= Some(Instant::now()));
        let _ = tokio::time::timeout(RESPONDER_TIMEOUT, finished).await;
    }

    /// Returns the netlink work that sends the node's segments to the guest again.
    pub fn undivert_request(&self) -> impl FnOnce(&Socket) -> io::Result<()> + use<> {
        let interface = self.interface.clone();
        move |socket| redirect::undivert_node(socket, &interface)
    }
}

/// Returns the source address of the host's own connections to `pod`. Connecting a UDP socket sends nothing.
fn source_address_for(pod: IpAddr) -> Option<IpAddr> {
    const DISCARD_PORT: u16 = 9;
    let any: IpAddr = if pod.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
    socket.connect(SocketAddr::new(pod, DISCARD_PORT)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

struct Taps {
    mirror: OwnedFd,
    responder: OwnedFd,
    responder_index: u32,
}

/// Creates the mirror tap and the responder tap in this thread's namespace, with their filters.
fn create_taps(
    interface: &Interface,
    tap: u32,
    standby_tap: u32,
    node_addresses: &[IpAddr],
) -> io::Result<Taps> {
    let socket = Socket::open()?;
    let mirror = open_tap(MIRROR_TAP)?;
    let responder = open_tap(RESPONDER_TAP)?;
    let mirror_index = scan::index_of(&socket, MIRROR_TAP)?;
    let responder_index = scan::index_of(&socket, RESPONDER_TAP)?;
    redirect::connect_responder_tap(&socket, interface, responder_index, standby_tap)?;
    redirect::mirror_node(&socket, interface, tap, mirror_index, node_addresses)?;
    rustix::io::ioctl_fionbio(&mirror, true)?;
    rustix::io::ioctl_fionbio(&responder, true)?;
    Ok(Taps { mirror: mirror.into(), responder: responder.into(), responder_index })
}

struct MonitorTask {
    mirror_tap: AsyncFd<OwnedFd>,
    responder_tap: AsyncFd<OwnedFd>,
    node_addresses: Vec<IpAddr>,
    tracker: ProbeTracker,
    kubelet: Kubelet,
    /// The mirror tap is not read before this time.
    backoff_until: Instant,
    deadlines: watch::Sender<Deadlines>,
    forget_successes: Arc<Notify>,
    activity: Activity,
}

impl MonitorTask {
    async fn run(mut self) -> io::Result<()> {
        loop {
            let next_copy = async {
                tokio::time::sleep_until(self.backoff_until).await;
                self.mirror_tap.async_io(Interest::READABLE, read_frame).await
            };
            tokio::select! {
                biased;
                () = self.forget_successes.notified() => self.tracker.forget_successes(),
                frame = next_copy => self.observe_batch(frame?),
                frame = self.responder_tap.async_io(Interest::READABLE, read_frame) => self.respond(&frame?),
            }
            self.deadlines.send_replace(self.tracker.deadlines());
            // A flood of segments must not starve the runtime's other tasks.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Tracks the copy `first` and those queued behind it, and reports activity if any of them is real traffic.
    fn observe_batch(&mut self, first: Vec<u8>) {
        let queued = std::iter::from_fn(|| read_frame(self.mirror_tap.get_ref()).ok());
        let mut is_traffic = false;
        for frame in std::iter::once(first).chain(queued).take(MAX_BATCH_FRAMES) {
            if let Some(segment) = Segment::parse(&frame, &self.node_addresses) {
                is_traffic |= self.tracker.observe(&segment, Instant::now(), || self.kubelet.sent(&segment));
            }
        }
        if is_traffic {
            WakeReason::Packet.report(&self.activity);
            self.backoff_until = Instant::now() + TRAFFIC_BACKOFF;
        }
    }

    /// Handles a frame that the node sent to the suspended guest.
    fn respond(&mut self, frame: &[u8]) {
        let verdict = match Segment::parse(frame, &self.node_addresses) {
            Some(segment) => self.tracker.respond(&segment, Instant::now(), || self.kubelet.sent(&segment)),
            None => Verdict::Pass,
        };
        // The tap's filters send a frame for the guest to the standby tap, and a reply to the node.
        let outgoing = match &verdict {
            Verdict::Pass => frame,
            Verdict::Answer(reply) => reply,
            Verdict::Wake(reply) => {
                WakeReason::Packet.report(&self.activity);
                reply
            }
            Verdict::Ignore => return,
        };
        let _ = rustix::io::write(&self.responder_tap, outgoing);
    }
}

fn read_frame(tap: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(MAX_FRAME_BYTES);
    rustix::io::read(tap, spare_capacity(&mut frame))?;
    Ok(frame)
}
