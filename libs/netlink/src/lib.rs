//! Routing netlink, as much of it as joining a guest to a network takes. What the shim dumps on
//! the host, the agent adds in the guest as it is, so no address or route is ever taken apart.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use zerocopy::{FromBytes, Immutable, IntoBytes};

const REQUEST: u16 = 0x1;
const ACKNOWLEDGE: u16 = 0x4;
const DUMP: u16 = 0x300;
const ERROR: u16 = 2;
const DONE: u16 = 3;
pub const REPLACE: u16 = 0x100;
pub const CREATE: u16 = 0x400;
pub const APPEND: u16 = 0x800;

#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    unused: u64,
}

/// `ifinfomsg`
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Link {
    pub family: u16,
    pub kind: u16,
    pub index: u32,
    pub flags: u32,
    pub changed: u32,
}

/// Stays with the network namespace in which it was opened.
pub struct Socket(OwnedFd);

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let length = u16::try_from(4 + value.len()).expect("attributes are small");
    let mut bytes = [length.as_bytes(), kind.as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The value of the attribute `wanted` in a run of them.
pub fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(attributes).ok()?;
        let value = attributes.get(4..length.into())?;
        if kind & 0x3fff == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

impl Socket {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?))
    }

    /// For asking about sockets instead.
    pub fn diagnostics() -> io::Result<Self> {
        let protocol = Some(rustix::net::netlink::SOCK_DIAG);
        Ok(Self(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?))
    }

    pub fn request(&self, kind: u16, flags: u16, parts: &[&[u8]]) -> io::Result<()> {
        self.exchange(kind, flags | ACKNOWLEDGE, &parts.concat()).map(drop)
    }

    /// The body of the one thing that a `GET` names.
    pub fn get(&self, kind: u16, parts: &[&[u8]]) -> io::Result<Vec<u8>> {
        self.exchange(kind, ACKNOWLEDGE, &parts.concat())?.pop().ok_or(io::ErrorKind::NotFound.into())
    }

    /// The bodies of all that a `GET` lists, of every family.
    pub fn dump(&self, kind: u16) -> io::Result<Vec<Vec<u8>>> {
        self.exchange(kind, DUMP, &[0; 16])
    }

    /// Applies `attributes` to an interface, and then raises or lowers it.
    pub fn set_link(&self, index: u32, up: bool, attributes: &[&[u8]]) -> io::Result<()> {
        let link = Link { index, flags: up.into(), changed: 1, ..Link::default() };
        self.request(libc::RTM_SETLINK, 0, &[link.as_bytes(), &attributes.concat()])
    }

    /// The kernel answers within the call, so this never waits.
    fn exchange(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let length = u32::try_from(size_of::<Header>() + body.len()).map_err(io::Error::other)?;
        let header = Header { length, kind, flags: flags | REQUEST, unused: 0 };
        rustix::io::write(&self.0, &[header.as_bytes(), body].concat())?;
        let (mut bodies, mut received) = (Vec::new(), Vec::with_capacity(32 << 10));
        loop {
            received.clear();
            rustix::io::read(&self.0, spare_capacity(&mut received))?;
            let mut rest = &received[..];
            while let Ok((header, _)) = Header::read_from_prefix(rest) {
                let length = header.length as usize;
                let body = rest.get(size_of::<Header>()..length).ok_or(io::ErrorKind::InvalidData)?;
                if let ERROR | DONE = header.kind {
                    return match i32::read_from_prefix(body).map_or(0, |(code, _)| code) {
                        0 => Ok(bodies),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                bodies.push(body.into());
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}
