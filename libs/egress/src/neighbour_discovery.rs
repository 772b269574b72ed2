//! Recognises the ICMPv6 messages without which IPv6 does not work on a link (RFC 4861 and RFC 3810).

use std::net::{IpAddr, Ipv6Addr};

use etherparse::IpNumber;
use ipnet::IpNet;

use crate::packet::Packet;

const LISTENER_REPORTS: [u8; 3] = [131, 132, 143];
const ROUTER_SOLICITATION: u8 = 133;
const ROUTER_ADVERTISEMENT: u8 = 134;
const NEIGHBOUR_SOLICITATION: u8 = 135;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;
const REDIRECT: u8 = 137;
/// The offset of the address that a neighbour advertisement claims.
const TARGET_OFFSET: usize = 8;
/// The first 16 bits of a multicast address whose scope is the link.
const LINK_MULTICAST: u16 = 0xff02;

fn message_type(packet: &Packet<'_>) -> Option<u8> {
    packet.icmp_type().filter(|_| packet.protocol == IpNumber::IPV6_ICMP)
}

/// Returns whether the packet is such a message, and stays on the link. `subnets` are those of the guest's addresses.
pub(crate) fn is_link_upkeep(packet: &Packet<'_>, subnets: &[IpNet]) -> bool {
    let (Some(kind), IpAddr::V6(destination), None) =
        (message_type(packet), packet.destination, packet.fragment)
    else {
        return false;
    };
    let stays_on_link = destination.segments()[0] == LINK_MULTICAST
        || destination.is_unicast_link_local()
        || subnets.iter().any(|subnet| subnet.contains(&packet.destination));
    stays_on_link
        && (LISTENER_REPORTS.contains(&kind)
            || matches!(kind, ROUTER_SOLICITATION | NEIGHBOUR_SOLICITATION | NEIGHBOUR_ADVERTISEMENT))
}

/// Returns whether the packet would draw traffic to the guest that is meant for another address.
pub(crate) fn claims_others_traffic(packet: &Packet<'_>, is_own: impl Fn(IpAddr) -> bool) -> bool {
    match message_type(packet) {
        Some(ROUTER_ADVERTISEMENT | REDIRECT) => true,
        Some(NEIGHBOUR_ADVERTISEMENT) => {
            let target = packet.payload.get(TARGET_OFFSET..).and_then(<[u8]>::first_chunk::<16>);
            !target.is_some_and(|&target| is_own(Ipv6Addr::from(target).into()))
        }
        _ => false,
    }
}

/// Returns the link-local address that the guest's kernel derives from a MAC address (RFC 4291, appendix A).
pub(crate) fn link_local_address([a, b, c, d, e, f]: [u8; 6]) -> IpAddr {
    [0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f].into()
}
