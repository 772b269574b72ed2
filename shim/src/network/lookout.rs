//! A tap that takes a sleeping guest's traffic. The packets wait in the kernel's queue for it, which
//! holds a thousand, and are passed on when the guest is awake.

use std::io;
use std::os::fd::OwnedFd;
use std::task::{Context, Poll, ready};

use rustix::buffer::spare_capacity;
use tokio::io::unix::AsyncFd;

use crate::host::awaitable;

const MAX_FRAME: usize = (64 << 10) + 18;

pub struct Lookout {
    pub index: u32,
    tap: AsyncFd<OwnedFd>,
    /// The guest's. The namespace itself may send the tap a frame, which is not for the guest.
    address: Vec<u8>,
    first: Option<Vec<u8>>,
}

fn next_frame(tap: &OwnedFd, address: &[u8]) -> io::Result<Vec<u8>> {
    loop {
        let mut frame = Vec::with_capacity(MAX_FRAME);
        rustix::io::read(tap, spare_capacity(&mut frame))?;
        if frame.starts_with(address) {
            return Ok(frame);
        }
    }
}

impl Lookout {
    pub fn new(index: u32, tap: OwnedFd, address: Vec<u8>) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&tap, true)?;
        Ok(Self { index, tap: awaitable(tap)?, address, first: None })
    }

    /// Ready while a packet waits. Never, once the tap has been deleted.
    pub fn poll_packet(&mut self, context: &mut Context<'_>) -> Poll<()> {
        while self.first.is_none() {
            let Ok(mut readable) = ready!(self.tap.poll_read_ready(context)) else { return Poll::Pending };
            match readable.try_io(|tap| next_frame(tap.get_ref(), &self.address)) {
                Ok(Ok(frame)) => self.first = Some(frame),
                Ok(Err(_)) => return Poll::Pending,
                Err(_would_block) => {}
            }
        }
        Poll::Ready(())
    }

    /// Sends as many frames as a card has receive buffers. They are of an experimental type and
    /// for a made-up address, so the guest drops them unread.
    pub fn send_filler(&self) {
        let mut frame = [0; 60];
        (frame[0], frame[6], frame[12], frame[13]) = (0x02, 0x02, 0x88, 0xb5);
        for _ in 0..256 {
            let _ = rustix::io::write(&self.tap, &frame);
        }
    }

    /// Empties the queue: to the guest, or else for good.
    pub fn empty(&mut self, delivers: bool) {
        let rest = std::iter::from_fn(|| next_frame(self.tap.get_ref(), &self.address).ok());
        for frame in self.first.take().into_iter().chain(rest.take(4096)).filter(|_| delivers) {
            let _ = rustix::io::write(&self.tap, &frame);
        }
    }
}
