//! Parses an IP packet in an Ethernet frame, and builds the errors that answer one.

use std::net::{IpAddr, SocketAddr};

use etherparse::{
    EtherType, Ethernet2Header, Icmpv4Type, Icmpv6Type, IpHeaders, IpNumber, Ipv4HeaderSlice,
    Ipv6FragmentHeaderSlice, Ipv6HeaderSlice, Ipv6RawExtHeaderSlice, PacketBuilder, PacketBuilderStep,
    TcpHeader, TcpSlice, icmpv4, icmpv6,
};

const HOP_LIMIT: u8 = 64;
const UDP_HEADER_BYTES: usize = 8;
/// An ICMP error quotes this much of the packet, which has the packet's ports whatever its IP header is.
const QUOTED_BYTES: usize = 128;
/// The only IPv4 option that may be sent. IGMP uses it.
const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
const ECHO_REPLIES: [(IpNumber, u8); 2] = [(IpNumber::ICMP, 0), (IpNumber::IPV6_ICMP, 129)];
pub(crate) const ECHO_REQUESTS: [(IpNumber, u8); 2] = [(IpNumber::ICMP, 8), (IpNumber::IPV6_ICMP, 128)];

/// The headers that can come between an IPv6 header and its payload.
pub(crate) const IPV6_EXTENSIONS: [IpNumber; 4] = [
    IpNumber::IPV6_HEADER_HOP_BY_HOP,
    IpNumber::IPV6_ROUTE_HEADER,
    IpNumber::IPV6_FRAGMENTATION_HEADER,
    IpNumber::IPV6_DESTINATION_OPTIONS,
];

/// An IPv4 or IPv6 packet.
pub(crate) struct Packet<'a> {
    ethernet: Ethernet2Header,
    /// The packet from its IP header on.
    bytes: &'a [u8],
    pub source: IpAddr,
    pub destination: IpAddr,
    pub protocol: IpNumber,
    pub fragment: Option<Fragment>,
    /// What follows the IP header and its extensions.
    pub payload: &'a [u8],
}

#[derive(Clone, Copy)]
pub(crate) struct Fragment {
    /// The number that all fragments of one packet share.
    pub id: u32,
    pub is_first: bool,
}

impl<'a> Packet<'a> {
    /// Parses a frame. A packet that could name a further destination in an option or in a routing header is an error.
    pub fn parse(frame: &'a [u8]) -> Result<Self, &'static str> {
        let (ethernet, bytes) = Ethernet2Header::from_slice(frame).map_err(|_| "it is malformed")?;
        let packet = match ethernet.ether_type {
            EtherType::IPV4 => Self::parse_ipv4(ethernet, bytes),
            EtherType::IPV6 => Self::parse_ipv6(ethernet, bytes),
            EtherType::ARP => return Err("its source is not the guest's"),
            _ => return Err("it is neither IP nor ARP"),
        };
        let is_complete = |packet: &Self| !packet.has_ports() || packet.ports().is_some();
        packet.filter(is_complete).ok_or("it is malformed, or has IP options")
    }

    fn parse_ipv4(ethernet: Ethernet2Header, bytes: &'a [u8]) -> Option<Self> {
        let header = Ipv4HeaderSlice::from_slice(bytes).ok()?;
        let fragment =
            Fragment { id: header.identification().into(), is_first: header.fragments_offset().value() == 0 };
        (header.options().is_empty() || header.options() == ROUTER_ALERT).then_some(Self {
            ethernet,
            bytes,
            source: header.source_addr().into(),
            destination: header.destination_addr().into(),
            protocol: header.protocol(),
            fragment: header.is_fragmenting_payload().then_some(fragment),
            payload: bytes.get(header.slice().len()..header.total_len().into())?,
        })
    }

    fn parse_ipv6(ethernet: Ethernet2Header, bytes: &'a [u8]) -> Option<Self> {
        let header = Ipv6HeaderSlice::from_slice(bytes).ok()?;
        let mut payload = bytes[header.slice().len()..].get(..header.payload_length().into())?;
        let mut protocol = header.next_header();
        let mut fragment = None;
        if protocol == IpNumber::IPV6_HEADER_HOP_BY_HOP {
            let options = Ipv6RawExtHeaderSlice::from_slice(payload).ok()?;
            (protocol, payload) = (options.next_header(), &payload[options.slice().len()..]);
        }
        if protocol == IpNumber::IPV6_FRAGMENTATION_HEADER {
            let header = Ipv6FragmentHeaderSlice::from_slice(payload).ok()?;
            fragment = Some(Fragment {
                id: header.identification(),
                is_first: header.fragment_offset().value() == 0,
            });
            (protocol, payload) = (header.next_header(), &payload[header.slice().len()..]);
        }
        let source = IpAddr::from(header.source_addr());
        let destination = IpAddr::from(header.destination_addr());
        // An IPv4 address in IPv6's notation is never valid in a packet, and no rule for IPv6 would cover it.
        let is_valid = !IPV6_EXTENSIONS.contains(&protocol) && destination == destination.to_canonical();
        is_valid.then_some(Self { ethernet, bytes, source, destination, protocol, fragment, payload })
    }

    pub fn source_mac(&self) -> [u8; 6] {
        self.ethernet.source
    }

    /// Returns whether the payload begins with the protocol's header, which is not so in a later fragment.
    pub fn has_transport_header(&self) -> bool {
        self.fragment.is_none_or(|fragment| fragment.is_first)
    }

    fn has_ports(&self) -> bool {
        matches!(self.protocol, IpNumber::TCP | IpNumber::UDP) && self.has_transport_header()
    }

    /// Returns the source port and the destination port of TCP or UDP.
    pub fn ports(&self) -> Option<(u16, u16)> {
        let &[a, b, c, d] = self.payload.first_chunk().filter(|_| self.has_ports())?;
        Some((u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d])))
    }

    /// Returns the message type of ICMP or ICMPv6.
    pub fn icmp_type(&self) -> Option<u8> {
        let is_icmp = matches!(self.protocol, IpNumber::ICMP | IpNumber::IPV6_ICMP);
        self.payload.first().copied().filter(|_| is_icmp && self.has_transport_header())
    }

    pub fn is_echo_reply(&self) -> bool {
        self.icmp_type().is_some_and(|kind| ECHO_REPLIES.contains(&(self.protocol, kind)))
    }

    pub fn tcp(&self) -> Option<TcpSlice<'a>> {
        TcpSlice::from_slice(self.payload)
            .ok()
            .filter(|_| self.protocol == IpNumber::TCP && self.fragment.is_none())
    }

    pub fn udp_payload(&self) -> Option<&'a [u8]> {
        self.payload
            .get(UDP_HEADER_BYTES..)
            .filter(|_| self.protocol == IpNumber::UDP && self.fragment.is_none())
    }

    /// Returns the protocol and the destination as the log shows them.
    pub fn describe(&self) -> (String, String) {
        let protocol = match self.protocol {
            IpNumber::TCP => "tcp".into(),
            IpNumber::UDP => "udp".into(),
            IpNumber::ICMP | IpNumber::IPV6_ICMP => "icmp".into(),
            IpNumber(other) => other.to_string(),
        };
        let with_port = self.ports().map(|(_, port)| SocketAddr::new(self.destination, port).to_string());
        (protocol, with_port.unwrap_or_else(|| self.destination.to_string()))
    }

    /// Begins a frame from this packet's destination to its source.
    fn reply(&self) -> PacketBuilderStep<IpHeaders> {
        let ethernet = PacketBuilder::ethernet2(self.ethernet.destination, self.ethernet.source);
        match (self.destination, self.source) {
            (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), HOP_LIMIT),
            (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), HOP_LIMIT),
            _ => unreachable!("both addresses are from one IP header"),
        }
    }

    /// Builds the frame that answers this UDP datagram with `payload`.
    pub fn udp_reply(&self, payload: &[u8]) -> Option<Vec<u8>> {
        let (source_port, destination_port) = self.ports()?;
        let mut frame = Vec::new();
        self.reply().udp(destination_port, source_port).write(&mut frame, payload).ok()?;
        Some(frame)
    }

    /// Builds the frame that makes the sender fail at once: a reset for TCP, and otherwise ICMP's "administratively prohibited".
    /// As RFC 1122 requires, no error answers another error, a multicast or a later fragment.
    pub fn rejection(&self) -> Option<Vec<u8>> {
        let is_error = self.icmp_type().is_some_and(|kind| !ECHO_REQUESTS.contains(&(self.protocol, kind)));
        let is_multicast = self.ethernet.destination[0] & 1 != 0;
        if is_error || is_multicast || !self.has_transport_header() {
            return None;
        }
        let quoted = &self.bytes[..self.bytes.len().min(QUOTED_BYTES)];
        let mut frame = Vec::new();
        let written = match (self.tcp(), self.destination) {
            (Some(tcp), _) => self.reply().tcp_header(reset_for(&tcp)?).write(&mut frame, &[]),
            (None, IpAddr::V4(_)) => {
                let error =
                    Icmpv4Type::DestinationUnreachable(icmpv4::DestUnreachableHeader::FilterProhibited);
                self.reply().icmpv4(error).write(&mut frame, quoted)
            }
            (None, IpAddr::V6(_)) => {
                let error = Icmpv6Type::DestinationUnreachable(icmpv6::DestUnreachableCode::Prohibited);
                self.reply().icmpv6(error).write(&mut frame, quoted)
            }
        };
        written.ok().map(|()| frame)
    }
}

/// Returns the reset for a segment of a connection that does not exist (RFC 9293, section 3.10.7.1).
fn reset_for(tcp: &TcpSlice<'_>) -> Option<TcpHeader> {
    let length = u32::try_from(tcp.payload().len()).ok()? + u32::from(tcp.syn()) + u32::from(tcp.fin());
    let sequence = if tcp.ack() { tcp.acknowledgment_number() } else { 0 };
    (!tcp.rst()).then(|| TcpHeader {
        rst: true,
        ack: !tcp.ack(),
        acknowledgment_number: tcp.sequence_number().wrapping_add(length),
        ..TcpHeader::new(tcp.destination_port(), tcp.source_port(), sequence, 0)
    })
}
