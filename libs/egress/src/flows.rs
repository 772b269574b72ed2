//! The map of flows that the eBPF programs share with the filter.

use std::io;
use std::net::IpAddr;

use smolder_bpf::Map;
use zerocopy::{Immutable, IntoBytes};

use crate::packet::Packet;

const MAX_FLOWS: u32 = 8192;

/// The value of a flow that a peer has opened. Any other value is the generation of the rules that allowed the flow.
pub(crate) const INBOUND: i32 = -1;

pub(crate) type Flows = Map<FlowKey, i32>;

/// Identifies a flow. The ports are in network byte order, and are zero unless the protocol is TCP or UDP.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct FlowKey {
    /// An IPv4 address is mapped to IPv6.
    pub peer: [u8; 16],
    pub own_port: [u8; 2],
    pub peer_port: [u8; 2],
    pub protocol: u32,
}

impl FlowKey {
    /// Returns the flow of a packet that the guest has sent.
    pub fn of(packet: &Packet<'_>) -> Self {
        let peer = match packet.destination {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        let (own_port, peer_port) = packet.ports().unwrap_or_default();
        Self {
            peer: peer.octets(),
            own_port: own_port.to_be_bytes(),
            peer_port: peer_port.to_be_bytes(),
            protocol: packet.protocol.0.into(),
        }
    }
}

pub(crate) fn create() -> io::Result<Flows> {
    Map::lru_hash(MAX_FLOWS)
}
