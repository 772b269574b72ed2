//! A small blocking netlink socket, which sends one request at a time and returns the kernel's replies as bytes.
//!
//! The host builds and parses the messages with `netlink-packet-route`. The guest agent uses this crate alone,
//! because it only moves NICs and replays the addresses and routes that the host dumped, without parsing them.
#![deny(missing_docs)]

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{AddressFamily, Protocol, SocketFlags, SocketType, socket_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// `NLM_F_REPLACE`: the request replaces an object that already exists.
pub const REPLACE: u16 = 0x100;
/// `NLM_F_CREATE`: the request creates the object if it does not exist.
pub const CREATE: u16 = 0x400;
/// `NLM_F_APPEND`: the request adds the object after the existing ones that match it.
pub const APPEND: u16 = 0x800;

const NLM_F_REQUEST: u16 = 0x1;
const NLM_F_ACK: u16 = 0x4;
const NLM_F_DUMP: u16 = 0x300;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const IFF_UP: u32 = 1;

/// Messages and attributes start at multiples of this many bytes.
const ALIGNMENT: usize = 4;
const ATTRIBUTE_HEADER_BYTES: usize = 4;
/// The kernel puts at most this many bytes of a dump into one datagram.
const MAX_DATAGRAM_BYTES: usize = 32 << 10;

/// The kernel's `nlmsghdr`, which begins every message.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct MessageHeader {
    length: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The kernel's `ifinfomsg`, which begins the body of a message about a link.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
struct LinkHeader {
    family: u16,
    link_type: u16,
    index: u32,
    flags: u32,
    change_mask: u32,
}

/// Encodes one attribute, with its padding.
pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(ATTRIBUTE_HEADER_BYTES + value.len()).expect("attributes are small");
    let mut bytes = [length.as_bytes(), kind.as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(ALIGNMENT), 0);
    bytes
}

/// A netlink socket. It acts on the network namespace in which it was opened, whichever thread uses it.
pub struct Socket(OwnedFd);

impl Socket {
    /// Opens a `NETLINK_ROUTE` socket, for links, addresses, routes and traffic control.
    pub fn open() -> io::Result<Self> {
        Self::with_protocol(None)
    }

    /// Opens a `NETLINK_SOCK_DIAG` socket, for queries about other sockets.
    pub fn diagnostics() -> io::Result<Self> {
        Self::with_protocol(Some(rustix::net::netlink::SOCK_DIAG))
    }

    /// Opens a `NETLINK_NETFILTER` socket, for queries about the firewall.
    pub fn netfilter() -> io::Result<Self> {
        Self::with_protocol(Some(rustix::net::netlink::NETFILTER))
    }

    /// Joins the multicast group with this number, and returns a non-blocking descriptor from which its messages can be read.
    pub fn subscribe(self, group: u32) -> io::Result<OwnedFd> {
        rustix::net::bind(&self.0, &rustix::net::netlink::SocketAddrNetlink::new(0, 1 << (group - 1)))?;
        rustix::io::ioctl_fionbio(&self.0, true)?;
        Ok(self.0)
    }

    fn with_protocol(protocol: Option<Protocol>) -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    /// Sends a message of type `kind` whose body is the concatenation of `parts`, and returns the kernel's verdict.
    pub fn request(&self, kind: u16, flags: u16, parts: &[&[u8]]) -> io::Result<()> {
        self.exchange(kind, flags | NLM_F_ACK, &parts.concat()).map(drop)
    }

    /// Sends a `GET` request that names one object, and returns the body of the reply.
    pub fn get(&self, kind: u16, parts: &[&[u8]]) -> io::Result<Vec<u8>> {
        let mut replies = self.exchange(kind, NLM_F_ACK, &parts.concat())?;
        replies.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Sends a `GET` request for all objects of every address family, and returns the body of each reply.
    pub fn dump(&self, kind: u16) -> io::Result<Vec<Vec<u8>>> {
        // Zeros select everything, and no kind of object has a longer header than a link has.
        self.dump_with(kind, &[0; size_of::<LinkHeader>()])
    }

    /// Sends a `GET` request for all objects that `header` selects, and returns the body of each reply.
    pub fn dump_with(&self, kind: u16, header: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, NLM_F_DUMP, header)
    }

    /// Applies the encoded `attributes` to the link with this index, and then sets the link up or down.
    pub fn set_link(&self, index: u32, up: bool, attributes: &[&[u8]]) -> io::Result<()> {
        let flags = if up { IFF_UP } else { 0 };
        let header = LinkHeader { index, flags, change_mask: IFF_UP, ..LinkHeader::default() };
        self.request(libc::RTM_SETLINK, 0, &[header.as_bytes(), &attributes.concat()])
    }

    fn exchange(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = u32::try_from(size_of::<MessageHeader>() + body.len()).map_err(io::Error::other)?;
        let header = MessageHeader { length, kind, flags: flags | NLM_F_REQUEST, ..MessageHeader::default() };
        rustix::io::write(&self.0, &[header.as_bytes(), body].concat())?;
        self.receive_replies()
    }

    /// Collects the bodies of replies up to the acknowledgement, or the end of a dump.
    ///
    /// The kernel queues each datagram during the previous system call, so no read waits.
    fn receive_replies(&self) -> io::Result<Vec<Vec<u8>>> {
        let mut bodies = Vec::new();
        let mut datagram = Vec::with_capacity(MAX_DATAGRAM_BYTES);
        loop {
            datagram.clear();
            rustix::io::read(&self.0, spare_capacity(&mut datagram))?;
            let mut rest = &datagram[..];
            while let Ok((header, _)) = MessageHeader::read_from_prefix(rest) {
                let length = header.length as usize;
                let body = rest.get(size_of::<MessageHeader>()..length).ok_or(io::ErrorKind::InvalidData)?;
                if let NLMSG_ERROR | NLMSG_DONE = header.kind {
                    return match i32::read_from_prefix(body).map_or(0, |(code, _)| code) {
                        0 => Ok(bodies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                bodies.push(body.into());
                rest = rest.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
            }
        }
    }
}
