//! Kubelet's HTTP and TCP probes, which must neither keep a pod awake nor wake it.
//!
//! They come from the node's address, as real traffic may. While the guest is awake, a task reads
//! copies of that TCP, and the [`ledger`] tells the two apart and learns which probes succeed. While
//! it is asleep the task answers those, and leaves all else to wait for the guest.

mod kubelet;
mod ledger;
mod segment;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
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

use self::kubelet::Kubelet;
use self::ledger::{Ledger, Verdict};
use self::segment::Segment;
use super::{redirect, scan};
use crate::activity::{Activity, WakeReason};
use crate::host::{Host, awaitable, open_tap};

/// Real traffic is read only this often, and what overflows the tap's queue meanwhile is not missed.
const REST: Duration = Duration::from_millis(100);
const QUEUE: usize = 1000;
const MAX_FRAME: usize = 17 << 10;

pub struct Probes {
    interface: Interface,
    node: Vec<IpAddr>,
    stand_in: u32,
    /// Until when a connection that may be a probe is waited for: at all, and one that the task is answering.
    open: watch::Receiver<[Option<Instant>; 2]>,
    forget: Arc<Notify>,
    _task: JoinSet<io::Result<()>>,
}

/// The address that the host gives its own connections to `pod`. Nothing is sent.
fn source_for(pod: IpAddr) -> Option<IpAddr> {
    let any: IpAddr = if pod.is_ipv4() { [0; 4].into() } else { [0_u8; 16].into() };
    let socket = UdpSocket::bind(SocketAddr::new(any, 0)).ok()?;
    socket.connect(SocketAddr::new(pod, 9)).and_then(|()| socket.local_addr()).ok().map(|local| local.ip())
}

impl Probes {
    /// `None` if the host has no route to the pod.
    pub async fn start(
        host: &Host,
        interface: Interface,
        tap: u32,
        lookout: u32,
        stirs: Activity,
    ) -> io::Result<Option<Self>> {
        let index = interface.index;
        let own = host.in_network(move || scan::addresses(&Socket::open()?, index)).await?;
        let node: Vec<_> = own.into_iter().filter_map(source_for).collect();
        if node.is_empty() {
            return Ok(None);
        }
        let posted = host.in_network(move || {
            let (socket, taps) = (Socket::open()?, [open_tap("lookout-watch")?, open_tap("lookout-stand")?]);
            let (watch, stand_in) =
                (scan::index_of(&socket, "lookout-watch")?, scan::index_of(&socket, "lookout-stand")?);
            redirect::connect_stand_in(&socket, &interface, stand_in, lookout)?;
            redirect::watch_node(&socket, &interface, tap, watch, &node)?;
            taps.iter().try_for_each(|tap| rustix::io::ioctl_fionbio(tap, true))?;
            Ok((interface, node, stand_in, taps))
        });
        let (interface, node, stand_in, [copies, diverted]) = posted.await?;
        let (taps, (opened, open)) =
            ([awaitable(copies.into())?, awaitable(diverted.into())?], watch::channel([None; 2]));
        let (mut task, forget) = (JoinSet::new(), Arc::new(Notify::new()));
        task.spawn(attend(taps, node.clone(), opened, Arc::clone(&forget), stirs));
        Ok(Some(Self { interface, node, stand_in, open, forget, _task: task }))
    }

    pub fn forget_successes(&self) {
        self.forget.notify_one();
    }

    pub fn is_under_way(&self) -> bool {
        self.open.borrow()[0] > Some(Instant::now())
    }

    pub fn divert(&self) -> impl FnOnce(&Socket) -> io::Result<()> + use<> {
        let (interface, node, stand_in) = (self.interface.clone(), self.node.clone(), self.stand_in);
        move |socket| redirect::divert_node(socket, &interface, stand_in, &node)
    }

    /// The guest would reset a connection that the task has begun to answer, so this gives that a moment.
    pub async fn undivert(&self) -> impl FnOnce(&Socket) -> io::Result<()> + use<> {
        let (mut open, interface) = (self.open.clone(), self.interface.clone());
        let _ =
            tokio::time::timeout(2 * REST, open.wait_for(|[_, ours]| *ours <= Some(Instant::now()))).await;
        move |socket| redirect::undivert_node(socket, &interface)
    }
}

fn read(tap: &OwnedFd) -> io::Result<Vec<u8>> {
    let mut frame = Vec::with_capacity(MAX_FRAME);
    rustix::io::read(tap, spare_capacity(&mut frame)).map(|_| frame).map_err(Into::into)
}

async fn attend(
    [copies, diverted]: [AsyncFd<OwnedFd>; 2],
    node: Vec<IpAddr>,
    open: watch::Sender<[Option<Instant>; 2]>,
    forget: Arc<Notify>,
    stirs: Activity,
) -> io::Result<()> {
    let (mut ledger, mut kubelet, mut rested) = (Ledger::default(), Kubelet::default(), Instant::now());
    loop {
        let copy = async {
            tokio::time::sleep_until(rested).await;
            copies.async_io(Interest::READABLE, read).await
        };
        tokio::select! {
            biased;
            () = forget.notified() => ledger.forget_successes(),
            first = copy => {
                let mut is_traffic = false;
                for frame in std::iter::once(first?).chain(std::iter::from_fn(|| read(copies.get_ref()).ok())).take(QUEUE) {
                    let segment = Segment::parse(&frame, &node);
                    is_traffic |= segment.is_some_and(|segment| ledger.is_traffic(&segment, Instant::now(), || kubelet.sent(&segment)));
                }
                if is_traffic {
                    WakeReason::Packet.report(&stirs);
                    rested = Instant::now() + REST;
                }
            }
            frame = diverted.async_io(Interest::READABLE, read) => {
                let frame = frame?;
                let verdict = Segment::parse(&frame, &node).map(|segment| ledger.stand_in(&segment, Instant::now(), || kubelet.sent(&segment)));
                let _ = match verdict.unwrap_or(Verdict::Pass) {
                    Verdict::Pass => rustix::io::write(&diverted, &frame),
                    Verdict::Answer(reply) => rustix::io::write(&diverted, &reply),
                    Verdict::Wake(reply) => {
                        WakeReason::Packet.report(&stirs);
                        rustix::io::write(&diverted, &reply)
                    }
                    Verdict::Ignore => Ok(0),
                };
            }
        }
        open.send_replace(ledger.open_until());
        tokio::task::coop::consume_budget().await;
    }
}
