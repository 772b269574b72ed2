//! Parses a TCP segment between the node and the pod, and builds the pod's reply to one.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TcpHeader, TcpSlice, TransportSlice};

const HOP_LIMIT: u8 = 64;

/// A TCP segment in either direction between the node and the pod.
pub(super) struct Segment<'a> {
    destination_mac: [u8; 6],
    source_mac: [u8; 6],
    /// The node's end of the connection.
    pub node: SocketAddr,
    /// The pod's end of the connection.
    pub pod: SocketAddr,
    pub is_from_node: bool,
    pub tcp: TcpSlice<'a>,
}

/// What the responder sends to the node. Each reply also acknowledges the node's segment.
pub(super) enum Reply<'a> {
    /// A SYN, which accepts the connection.
    Accept,
    /// These bytes, with a FIN.
    Close(&'a [u8]),
    /// An acknowledgement alone.
    Acknowledge,
    /// An RST.
    Reset,
}

impl<'a> Segment<'a> {
    /// Parses an Ethernet frame. Returns `None` if the frame is not TCP.
    pub(super) fn parse(frame: &'a [u8], node_addresses: &[IpAddr]) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let (source_ip, destination_ip): (IpAddr, IpAddr) = match packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let TransportSlice::Tcp(tcp) = packet.transport? else { return None };
        let source = SocketAddr::new(source_ip, tcp.source_port());
        let destination = SocketAddr::new(destination_ip, tcp.destination_port());
        let is_from_node = node_addresses.contains(&source_ip);
        let (node, pod) = if is_from_node { (source, destination) } else { (destination, source) };
        let (&destination_mac, rest) = frame.split_first_chunk()?;
        let &source_mac = rest.first_chunk()?;
        Some(Self { destination_mac, source_mac, node, pod, is_from_node, tcp })
    }

    /// Returns whether this is the first segment of a connection.
    pub(super) fn opens_connection(&self) -> bool {
        self.tcp.syn() && !self.tcp.ack()
    }

    /// Returns whether the sender closes or resets the connection with this segment.
    pub(super) fn ends_connection(&self) -> bool {
        self.tcp.fin() || self.tcp.rst()
    }

    /// Builds the frame of the pod's reply to this segment, which must be from the node.
    ///
    /// The reply needs no connection state, because the node's segment says which sequence number it expects next.
    pub(super) fn reply(&self, reply: Reply) -> Vec<u8> {
        let tcp = &self.tcp;
        let sequence_length =
            u32::try_from(tcp.payload().len()).unwrap_or(0) + u32::from(tcp.syn()) + u32::from(tcp.fin());
        // Deriving the initial sequence number from the node's gives a repeated SYN the same reply.
        let sequence = if tcp.ack() { tcp.acknowledgment_number() } else { !tcp.sequence_number() };
        let header = TcpHeader {
            ack: true,
            acknowledgment_number: tcp.sequence_number().wrapping_add(sequence_length),
            syn: matches!(reply, Reply::Accept),
            fin: matches!(reply, Reply::Close(_)),
            rst: matches!(reply, Reply::Reset),
            ..TcpHeader::new(self.pod.port(), self.node.port(), sequence, u16::MAX)
        };
        let ethernet = PacketBuilder::ethernet2(self.destination_mac, self.source_mac);
        let ip = match (self.pod.ip(), self.node.ip()) {
            (IpAddr::V4(pod), IpAddr::V4(node)) => ethernet.ipv4(pod.octets(), node.octets(), HOP_LIMIT),
            (IpAddr::V6(pod), IpAddr::V6(node)) => ethernet.ipv6(pod.octets(), node.octets(), HOP_LIMIT),
            _ => unreachable!("both addresses are from one IP header"),
        };
        let payload = if let Reply::Close(bytes) = reply { bytes } else { &[] };
        let mut frame = Vec::new();
        ip.tcp_header(header).write(&mut frame, payload).expect("a reply fits in one packet");
        frame
    }
}
