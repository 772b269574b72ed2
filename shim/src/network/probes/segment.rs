//! A TCP segment between the node and the pod, and the reply to it.

use std::net::{IpAddr, SocketAddr};

use etherparse::{LaxNetSlice, LaxSlicedPacket, PacketBuilder, TcpHeader, TcpSlice, TransportSlice};

pub struct Segment<'a> {
    /// The destination's and the source's.
    macs: &'a [u8; 12],
    pub node: SocketAddr,
    pub pod: SocketAddr,
    pub is_from_node: bool,
    pub tcp: TcpSlice<'a>,
}

pub enum Reply<'a> {
    Accept,
    /// These bytes, and then the end.
    Close(&'a [u8]),
    Acknowledge,
    Reset,
}

impl<'a> Segment<'a> {
    pub fn parse(frame: &'a [u8], node: &[IpAddr]) -> Option<Self> {
        let packet = LaxSlicedPacket::from_ethernet(frame).ok()?;
        let (source, destination): (IpAddr, IpAddr) = match packet.net? {
            LaxNetSlice::Ipv4(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Ipv6(ip) => {
                (ip.header().source_addr().into(), ip.header().destination_addr().into())
            }
            LaxNetSlice::Arp(_) => return None,
        };
        let TransportSlice::Tcp(tcp) = packet.transport? else { return None };
        let ends = (
            SocketAddr::new(source, tcp.source_port()),
            SocketAddr::new(destination, tcp.destination_port()),
        );
        let is_from_node = node.contains(&source);
        let (node, pod) = if is_from_node { ends } else { (ends.1, ends.0) };
        Some(Self { macs: frame.first_chunk()?, node, pod, is_from_node, tcp })
    }

    /// The pod's, to one from the node. It needs no state: that says what it expects next.
    pub fn reply(&self, reply: Reply) -> Vec<u8> {
        let tcp = &self.tcp;
        let length =
            u32::try_from(tcp.payload().len()).unwrap_or(0) + u32::from(tcp.syn()) + u32::from(tcp.fin());
        let sequence = if tcp.ack() { tcp.acknowledgment_number() } else { !tcp.sequence_number() };
        let header = TcpHeader {
            ack: true,
            acknowledgment_number: tcp.sequence_number().wrapping_add(length),
            syn: matches!(reply, Reply::Accept),
            fin: matches!(reply, Reply::Close(_)),
            rst: matches!(reply, Reply::Reset),
            ..TcpHeader::new(self.pod.port(), self.node.port(), sequence, u16::MAX)
        };
        let [pod, node]: [[u8; 6]; 2] = zerocopy::transmute!(*self.macs);
        let ip = match (self.pod.ip(), self.node.ip()) {
            (IpAddr::V4(from), IpAddr::V4(to)) => {
                PacketBuilder::ethernet2(pod, node).ipv4(from.octets(), to.octets(), 64)
            }
            (IpAddr::V6(from), IpAddr::V6(to)) => {
                PacketBuilder::ethernet2(pod, node).ipv6(from.octets(), to.octets(), 64)
            }
            _ => unreachable!("both are from one header"),
        };
        let (mut frame, payload) = (Vec::new(), if let Reply::Close(bytes) = reply { bytes } else { &[] });
        ip.tcp_header(header).write(&mut frame, payload).expect("it is small");
        frame
    }
}
