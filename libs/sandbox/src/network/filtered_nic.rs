//! Attaches the egress filter to one NIC, and carries the frames that its programs divert.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use rustix::buffer::spare_capacity;
use smolder_egress::{Filter, Nic, Verdict};
use smolder_netlink::Socket;
use smolder_proto::Interface;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::egress::Egress;
use super::{redirect, scan};
use crate::host::{awaitable, open_tap};

/// The shim takes at most this many frames from a tap in each [`BATCH_INTERVAL`], which limits the CPU time that a guest can
/// have it spend. Further frames wait in the tap's queue, or are dropped when that is full.
const MAX_BATCH_FRAMES: usize = 50;
const BATCH_INTERVAL: Duration = Duration::from_millis(10);
/// An Ethernet header with a VLAN tag.
const LINK_HEADER_BYTES: usize = 18;

/// The filter's part in one NIC. Dropping it removes its taps, and the kernel then drops the frames that are diverted.
pub(super) struct FilteredNic {
    number: usize,
    interface: Interface,
    tap: u32,
    has_resolver: bool,
    /// The tap for the guest's frames. The shim also writes to it whatever it sends on, in either direction.
    outgoing: Option<Tap>,
    /// The tap for DNS answers. They have one of their own, so that the guest cannot pass a frame off as an answer.
    answers: Option<Tap>,
    readers: JoinSet<()>,
}

#[derive(Clone)]
struct Tap {
    index: u32,
    file: Arc<AsyncFd<OwnedFd>>,
}

impl FilteredNic {
    pub(super) fn new(number: usize, interface: Interface, tap: u32, has_resolver: bool) -> Self {
        Self { number, interface, tap, has_resolver, outgoing: None, answers: None, readers: JoinSet::new() }
    }

    /// Returns the indexes of the filter's own taps.
    pub(super) fn taps(&self) -> impl Iterator<Item = u32> {
        self.outgoing.iter().chain(&self.answers).map(|tap| tap.index)
    }

    /// Makes the NIC follow the filter's present policy. This blocks. Its thread must be in the sandbox's network namespace,
    /// and have entered the shim's runtime.
    pub(super) fn enforce(&mut self, socket: &Socket, egress: &Egress) -> io::Result<()> {
        let policy = egress.lock().policy().clone();
        if policy.is_off() && self.outgoing.is_none() {
            return Ok(());
        }
        let mac = self.interface.address[..].try_into().map_err(io::Error::other)?;
        let outgoing = match self.outgoing.clone() {
            Some(tap) => tap,
            None => {
                let tap = self.open_tap(socket, "lofilter")?;
                self.read(&tap, &tap, egress, move |filter, frame| filter.check_frame(mac, frame));
                self.outgoing.insert(tap).clone()
            }
        };
        if policy.has_domains() && self.answers.is_none() {
            let tap = self.open_tap(socket, "loanswers")?;
            self.read(&tap, &outgoing, egress, move |filter, frame| {
                // A bridge also floods other hosts' frames to this interface, and those would be sent back out.
                if !frame.starts_with(&mac) {
                    return Verdict::Deny(None);
                }
                filter.read_answer_frame(frame);
                Verdict::Allow
            });
            self.answers = Some(tap);
        }
        let programs = egress.lock().load_programs(Nic {
            mac,
            outgoing_tap: outgoing.index,
            answers_tap: self.answers.as_ref().map(|tap| tap.index),
            first_host_port: self.has_resolver.then_some(redirect::FIRST_RESOLVER_PORT),
        })?;
        redirect::set_programs(socket, &self.interface, self.tap, &programs)
    }

    fn open_tap(&self, socket: &Socket, prefix: &str) -> io::Result<Tap> {
        let name = format!("{prefix}{}", self.number);
        let file = open_tap(&name)?;
        rustix::io::ioctl_fionbio(&file, true)?;
        let index = scan::index_of(socket, &name)?;
        redirect::connect_filter_tap(socket, &self.interface, index, self.tap)?;
        Ok(Tap { index, file: Arc::new(awaitable(file.into())?) })
    }

    /// Starts the task that has `decide` judge each frame on `input`, and writes the outcome to `output`.
    fn read(
        &mut self,
        input: &Tap,
        output: &Tap,
        egress: &Egress,
        decide: impl Fn(&mut Filter, &[u8]) -> Verdict + Send + 'static,
    ) {
        let (input, output, egress) = (Arc::clone(&input.file), Arc::clone(&output.file), egress.clone());
        // The kernel splits a large segment before it queues the segment in a tap that has no offloads.
        let mut frame = Vec::with_capacity(self.interface.mtu as usize + LINK_HEADER_BYTES);
        self.readers.spawn(async move {
            loop {
                let batch_began = Instant::now();
                for _ in 0..MAX_BATCH_FRAMES {
                    frame.clear();
                    let read = |tap: &OwnedFd| Ok(rustix::io::read(tap, spare_capacity(&mut frame))?);
                    if input.async_io(Interest::READABLE, read).await.is_err() {
                        return;
                    }
                    let verdict = decide(&mut egress.lock(), &frame);
                    // A frame that cannot be written is lost, as any frame may be.
                    let _ = match verdict {
                        Verdict::Allow => rustix::io::write(&*output, &frame),
                        Verdict::Deny(Some(answer)) => rustix::io::write(&*output, &answer),
                        Verdict::Deny(None) => Ok(0),
                    };
                }
                tokio::time::sleep_until(batch_began + BATCH_INTERVAL).await;
            }
        });
    }
}
