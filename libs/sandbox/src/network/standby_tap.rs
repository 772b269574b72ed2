//! A tap that receives the traffic of a suspended guest.
//!
//! The frames wait in the tap's queue in the kernel, which holds a thousand. When the guest is awake, they are read
//! and written back to the tap, whose filter redirects them to the guest.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use rustix::buffer::spare_capacity;
use tokio::io::unix::AsyncFd;

use crate::host::awaitable;

/// The largest IP packet, with an Ethernet header and a VLAN tag.
const MAX_FRAME_BYTES: usize = (64 << 10) + 18;
/// The most frames that one drain reads, so that it ends even while frames keep arriving.
const MAX_DRAINED_FRAMES: usize = 4096;
/// The number of receive buffers that a guest's NIC has.
const RX_RING_SIZE: usize = 256;
/// The EtherType that IEEE 802 reserves for local experiments.
const EXPERIMENTAL_ETHER_TYPE: u16 = 0x88b5;
/// A locally administered MAC address that belongs to no guest.
const UNUSED_MAC: [u8; 6] = [0x02, 0, 0, 0, 0, 0];

/// The standby tap of one NIC. Dropping it removes the tap.
pub(super) struct StandbyTap {
    index: u32,
    tap: AsyncFd<OwnedFd>,
    guest_mac: Vec<u8>,
    /// The frame that [`Self::poll_packet`] took from the queue to learn that traffic is waiting.
    peeked: Option<Vec<u8>>,
}

impl StandbyTap {
    pub(super) fn new(index: u32, tap: OwnedFd, guest_mac: Vec<u8>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&tap, true)?;
        Ok(Self { index, tap: awaitable(tap)?, guest_mac, peeked: None })
    }

    /// Returns the tap's interface index.
    pub(super) fn index(&self) -> u32 {
        self.index
    }

    /// Is ready while a frame waits for the guest. Once the tap has been deleted, it stays pending for ever.
    pub(super) fn poll_packet(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.peeked.is_none() {
            let Ok(mut readable) = ready!(self.tap.poll_read_ready(context)) else { return Poll::Pending };
            match readable.try_io(|tap| read_frame_for(tap.get_ref(), &self.guest_mac)) {
                Ok(Ok(frame)) => self.peeked = Some(frame),
                Ok(Err(_)) => return Poll::Pending,
                Err(_would_block) => {}
            }
        }
        Poll::Ready(())
    }

    /// Sends the guest one frame for each receive buffer of its NIC. The frames have an experimental EtherType and
    /// an unused address, so the guest drops them unread.
    pub(super) fn flush_rx_ring(&self) {
        let mut frame = [0; 60];
        frame[..6].copy_from_slice(&UNUSED_MAC);
        frame[6..12].copy_from_slice(&UNUSED_MAC);
        frame[12..14].copy_from_slice(&EXPERIMENTAL_ETHER_TYPE.to_be_bytes());
        for _ in 0..RX_RING_SIZE {
            let _ = rustix::io::write(&self.tap, &frame);
        }
    }

    /// Empties the queue. The frames go to the guest if `deliver` is set, and are otherwise dropped.
    pub(super) fn drain(&mut self, deliver: bool) {
        let queued = std::iter::from_fn(|| read_frame_for(self.tap.get_ref(), &self.guest_mac).ok());
        for frame in self.peeked.take().into_iter().chain(queued.take(MAX_DRAINED_FRAMES)) {
            if deliver {
                let _ = rustix::io::write(&self.tap, &frame);
            }
        }
    }
}

/// Reads the next frame that is addressed to `mac`. The namespace's own stack may send other frames to the tap.
fn read_frame_for(tap: &OwnedFd, mac: &[u8]) -> io::Result<Vec<u8>> {
    loop {
        let mut frame = Vec::with_capacity(MAX_FRAME_BYTES);
        rustix::io::read(tap, spare_capacity(&mut frame))?;
        if frame.starts_with(mac) {
            return Ok(frame);
        }
    }
}
