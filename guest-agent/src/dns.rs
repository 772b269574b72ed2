//! Serves DNS at Docker's address, 127.0.0.11, by passing each query to the shim.
//!
//! Docker's own name server listens in the container's network namespace on the host, which the guest cannot reach. As with
//! Docker, port 53 stays free for a server of the container's: the sockets here have other ports, and an eBPF socket lookup
//! steers the queries to them.

use std::collections::BTreeMap;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, SocketAddrV4, TcpListener, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use rustix::net::{AddressFamily, SendFlags, SocketFlags, SocketType, ipproto, sendto, socket_with};
use smolder_bpf::SocketLookup;
use smolder_proto::{DOCKER_DNS, DnsTransport};

const MAX_QUERY_BYTES: usize = 4096;
const UDP_HEADER_BYTES: usize = 8;

/// The sockets that take queries, and the queries that wait for their answers.
pub struct DnsRelay {
    udp: UdpSocket,
    tcp: TcpListener,
    /// An answer must come from port 53, and only a raw socket can send from a port that it has not bound.
    raw: OwnedFd,
    _lookups: [SocketLookup; 2],
    /// The queries that came by UDP, by the descriptors on which their answers arrive.
    queries: BTreeMap<RawFd, Query>,
}

struct Query {
    client: SocketAddrV4,
    stream: UnixStream,
    answer: Vec<u8>,
}

/// What a ready file descriptor of the relay means.
#[derive(Clone, Copy)]
pub enum DnsEvent {
    Datagram,
    Connection,
    Answer(RawFd),
}

impl DnsRelay {
    pub fn start() -> Result<Self> {
        let (address, port) = (*DOCKER_DNS.ip(), Some(DOCKER_DNS.port()));
        let udp = UdpSocket::bind((address, 0))?;
        let tcp = TcpListener::bind((address, 0))?;
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        let _lookups = [
            SocketLookup::attach(udp.as_fd(), address, port)?,
            SocketLookup::attach(tcp.as_fd(), address, port)?,
        ];
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let raw = socket_with(AddressFamily::INET, SocketType::RAW, flags, Some(ipproto::RAW))?;
        Ok(Self { udp, tcp, raw, _lookups, queries: BTreeMap::new() })
    }

    /// Lists the descriptors to poll for reading.
    pub fn interests(&self) -> impl Iterator<Item = (DnsEvent, BorrowedFd<'_>)> {
        let answers = self.queries.iter().map(|(&key, query)| (DnsEvent::Answer(key), query.stream.as_fd()));
        answers.chain([(DnsEvent::Datagram, self.udp.as_fd()), (DnsEvent::Connection, self.tcp.as_fd())])
    }

    /// Handles an event, and returns any new connection that the shim is to carry to Docker. A query that fails is
    /// dropped, and its client asks again.
    pub fn handle_event(&mut self, event: DnsEvent) -> Option<(DnsTransport, OwnedFd)> {
        match event {
            DnsEvent::Datagram => Some((DnsTransport::Udp, self.receive_query()?.into())),
            DnsEvent::Connection => Some((DnsTransport::Tcp, self.tcp.accept().ok()?.0.into())),
            DnsEvent::Answer(key) => self.receive_answer(key).and(None),
        }
    }

    /// Returns a stream that has the next query in it, and that takes the answer.
    fn receive_query(&mut self) -> Option<UnixStream> {
        let mut message = [0; MAX_QUERY_BYTES];
        let (length, SocketAddr::V4(client)) = self.udp.recv_from(&mut message).ok()? else { return None };
        let (mut stream, shim_end) = UnixStream::pair().ok()?;
        stream.set_nonblocking(true).ok()?;
        stream.write_all(&message[..length]).ok()?;
        stream.shutdown(Shutdown::Write).ok()?;
        self.queries.insert(stream.as_raw_fd(), Query { client, stream, answer: Vec::new() });
        Some(shim_end)
    }

    /// Reads more of an answer, and sends it to its client once it is complete.
    fn receive_answer(&mut self, key: RawFd) -> Option<()> {
        let query = self.queries.get_mut(&key)?;
        let read = query.stream.read_to_end(&mut query.answer);
        if read.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            return None;
        }
        let Query { client, answer, .. } =
            self.queries.remove(&key).filter(|query| read.is_ok() && !query.answer.is_empty())?;
        sendto(&self.raw, &packet(client, &answer)?, SendFlags::empty(), &client).ok().map(drop)
    }
}

/// Returns an IPv4 packet with a UDP datagram from Docker's address to `client`. The kernel fills in the packet's length
/// and checksum, and a datagram needs no checksum.
fn packet(client: SocketAddrV4, payload: &[u8]) -> Option<Vec<u8>> {
    const IP_HEADER_START: [u8; 12] = [0x45, 0, 0, 0, 0, 0, 0, 0, 64, 17, 0, 0];
    let length = u16::try_from(UDP_HEADER_BYTES + payload.len()).ok()?;
    let addresses = [DOCKER_DNS.ip().octets(), client.ip().octets()];
    let udp_header = [DOCKER_DNS.port(), client.port(), length, 0].map(u16::to_be_bytes);
    Some([&IP_HEADER_START, addresses.as_flattened(), udp_header.as_flattened(), payload].concat())
}
