//! The page fault handler's side of Firecracker's `Uffd` memory backend.
//!
//! Firecracker sends its userfaultfd, and keeps a copy. So if the handler dies, the guest hangs at its next fault, and never
//! gets a page of zeros by mistake.
#![expect(unsafe_code, reason = "neither nix nor rustix has a safe form of the userfaultfd requests")]

use std::io::{self, ErrorKind, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use nix::errno::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

const PAGE_BYTES: u64 = 4096;
const MAX_HANDSHAKE_BYTES: usize = 16 << 10;
/// The first byte of a `struct uffd_msg` that reports a fault.
const EVENT_PAGEFAULT: u8 = 0x12;
/// How long to wait before a retry. The kernel refuses to fill pages while the balloon is removing some, and reports no end of that.
const REMOVAL_DELAY: Duration = Duration::from_millis(1);

mod ioctl {
    // `struct uffdio_copy` is the destination, the source, the length, a mode and the result.
    nix::ioctl_readwrite!(copy, 0xaa, 3, [u64; 5]);
    // `struct uffdio_zeropage` is the same without the source.
    nix::ioctl_readwrite!(zero, 0xaa, 4, [u64; 4]);
}

/// A part of the guest's memory, which is at an address in Firecracker and at an offset in the memory file.
#[derive(Deserialize)]
struct Region {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
}

/// The memory of one VM. All offsets are those of the snapshot's memory file.
pub struct GuestMemory {
    uffd: AsyncFd<OwnedFd>,
    regions: Vec<Region>,
}

impl GuestMemory {
    /// Receives the one message that Firecracker sends after it has connected.
    pub async fn receive(socket: UnixStream) -> io::Result<Self> {
        let mut json = vec![0; MAX_HANDSHAKE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let receive = || {
            Ok(recvmsg(&socket, &mut [IoSliceMut::new(&mut json)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?
                .bytes)
        };
        let length = socket.async_io(Interest::READABLE, receive).await?;
        let uffd = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
            _ => None,
        });
        let uffd = uffd.ok_or(ErrorKind::InvalidData)?;
        let regions: Vec<Region> = serde_json::from_slice(&json[..length])?;
        let fits = |region: &Region| {
            region.base_host_virt_addr.max(region.offset).checked_add(region.size).is_some()
        };
        // A compromised Firecracker could send any file, and the two requests mean something else to other files.
        let kind = std::fs::read_link(format!("/proc/self/fd/{}", uffd.as_raw_fd()))?;
        if kind.as_os_str() != "anon_inode:[userfaultfd]" || !regions.iter().all(fits) {
            return Err(ErrorKind::InvalidData.into());
        }
        // SAFETY: an owned descriptor stays open, and refers to the same file, for as long as it is held.
        Ok(Self { uffd: unsafe { AsyncFd::register_with_interest(uffd, Interest::READABLE) }?, regions })
    }

    /// Waits until the VM touches a page that it lacks, and returns that page's offset.
    ///
    /// The other kind of event reports pages that the balloon has removed. It needs no answer, because a guest expects
    /// nothing of a page that it takes out of its balloon.
    pub async fn next_fault(&self) -> io::Result<u64> {
        loop {
            let mut event = [0; 32];
            self.uffd.async_io(Interest::READABLE, |uffd| Ok(rustix::io::read(uffd, &mut event)?)).await?;
            if event[0] != EVENT_PAGEFAULT {
                continue;
            }
            let address = u64::from_ne_bytes(event.as_chunks().0[2]);
            let offset_in = |region: &Region| {
                let distance = address.checked_sub(region.base_host_virt_addr)?;
                (distance < region.size).then(|| region.offset + distance)
            };
            return self.regions.iter().find_map(offset_in).ok_or_else(|| ErrorKind::InvalidData.into());
        }
    }

    /// Gives the VM those of `pages` that it lacks. They begin at `offset`.
    pub async fn copy(&self, offset: u64, pages: &[u8]) -> io::Result<()> {
        let copy = |address, skipped: u64, length| {
            let mut request = [address, pages.as_ptr() as u64 + skipped, length, 0, 0];
            // SAFETY: the kernel writes only the last word of `request`, and reads only within `pages`.
            (unsafe { ioctl::copy(self.uffd.as_raw_fd(), &raw mut request) }, request[4])
        };
        self.fill(offset..offset + pages.len() as u64, copy).await
    }

    /// Gives the VM zeros for the pages in `offsets` that it lacks.
    pub async fn zero(&self, offsets: Range<u64>) -> io::Result<()> {
        let zero = |address, _, length| {
            let mut request = [address, length, 0, 0];
            // SAFETY: the kernel writes only the last word of `request`.
            (unsafe { ioctl::zero(self.uffd.as_raw_fd(), &raw mut request) }, request[3])
        };
        self.fill(offsets, zero).await
    }

    /// Fills as much of `offsets` as lies in the region of its start. `request` takes an address, the distance from the start of
    /// `offsets` and a length. It returns the kernel's result, and the bytes done.
    async fn fill(
        &self,
        offsets: Range<u64>,
        request: impl Fn(u64, u64, u64) -> (nix::Result<i32>, u64),
    ) -> io::Result<()> {
        let region = self
            .regions
            .iter()
            .find(|region| (region.offset..region.offset + region.size).contains(&offsets.start));
        let region = region.ok_or(ErrorKind::InvalidData)?;
        let end = offsets.end.min(region.offset + region.size);
        let mut position = offsets.start;
        let mut max_bytes = u64::MAX;
        while position < end {
            let length = max_bytes.min(end - position);
            let address = region.base_host_virt_addr + (position - region.offset);
            match request(address, position - offsets.start, length) {
                (Ok(_), _) => position += length,
                (Err(Errno::EAGAIN), done) if done.cast_signed() > 0 => position += done,
                (Err(Errno::EAGAIN), _) => tokio::time::sleep(REMOVAL_DELAY).await,
                // The balloon has put another mapping over a part of the range, so the rest goes page by page.
                (Err(Errno::ENOENT), _) if length > PAGE_BYTES => max_bytes = PAGE_BYTES,
                (Err(Errno::EEXIST | Errno::ENOENT), _) => position += PAGE_BYTES,
                // Firecracker has ended.
                (Err(Errno::ESRCH), _) => break,
                (Err(error), _) => return Err(error.into()),
            }
        }
        Ok(())
    }
}
