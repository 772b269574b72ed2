//! The traffic-control filters between one of CNI's interfaces and its taps.
//!
//! The filters separate the guest's *traffic*, which keeps the guest awake or wakes it, from *background traffic*,
//! which does neither. Background traffic is ARP, ICMP, and every multicast or broadcast frame, as well as frames
//! for another host.

use std::io;
use std::net::IpAddr;

use netlink_packet_route::link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute};
use smolder_egress::Programs;
use smolder_netlink::Socket;
use smolder_proto::Interface;

use super::netlink::encode;
use super::tc::{self, Action, ByteMatch, Counter, Filters};

/// The priorities of a link's filters. The kernel tries the lowest first.
///
/// The egress filter's program hands on each frame that it does not take. The filters for the node match only the node's TCP
/// segments, and the filters of the other two priorities match every frame.
#[derive(Clone, Copy)]
enum Priority {
    Program = 1,
    NodeSuspended = 2,
    Suspended = 3,
    NodeAwake = 4,
    Awake = 5,
}

impl Priority {
    fn on(self, link: u32) -> Filters {
        Filters { link, priority: self as u16 }
    }
}

// Offsets of header fields, from the start of the network header.
const DESTINATION_MAC: i32 = -14;
const ETHER_TYPE: i32 = -2;
const ARP_OPERATION: i32 = 6;

const ETHER_TYPE_ARP: u16 = 0x0806;
const ICMP: u8 = 1;
const TCP: u8 = 6;
const UDP: u8 = 17;
const ICMPV6: u8 = 58;
const NEIGHBOUR_ADVERTISEMENT: u8 = 136;

/// The EtherType of one version of IP, and the offsets of the fields in its header.
struct IpLayout {
    ether_type: u16,
    length: i32,
    protocol: i32,
    source: i32,
    destination: i32,
    /// Where the payload begins if the header has no options.
    payload: i32,
}

const IPV4: IpLayout =
    IpLayout { ether_type: 0x0800, length: 2, protocol: 9, source: 12, destination: 16, payload: 20 };
const IPV6: IpLayout =
    IpLayout { ether_type: 0x86dd, length: 4, protocol: 6, source: 8, destination: 24, payload: 40 };

/// Matches a frame whose destination is a unicast address.
const UNICAST: ByteMatch = ByteMatch { offset: DESTINATION_MAC, mask: 1, value: 0 };
const EVERY_FRAME: &[ByteMatch] = &[];

fn bytes_at(offset: i32, bytes: &[u8]) -> Vec<ByteMatch> {
    (offset..).zip(bytes).map(|(offset, &byte)| ByteMatch::equals(offset, byte)).collect()
}

fn addressed_to(interface: &Interface) -> Vec<ByteMatch> {
    bytes_at(DESTINATION_MAC, &interface.address)
}

fn ip_protocol(ip: &IpLayout, protocol: u8) -> Vec<ByteMatch> {
    let mut conditions = bytes_at(ETHER_TYPE, &ip.ether_type.to_be_bytes());
    conditions.push(ByteMatch::equals(ip.protocol, protocol));
    conditions
}

/// Matches TCP segments that have the address `node` in the IP header's field that `field` selects.
///
/// Only segments under 16 KiB match. No probe has larger ones, and they cost more to copy.
fn node_segments(node: IpAddr, field: fn(&IpLayout) -> i32) -> Vec<ByteMatch> {
    let (ip, address) = match node {
        IpAddr::V4(node) => (IPV4, node.octets().to_vec()),
        IpAddr::V6(node) => (IPV6, node.octets().to_vec()),
    };
    let mut conditions = ip_protocol(&ip, TCP);
    conditions.push(ByteMatch { offset: ip.length, mask: 0xc0, value: 0 });
    conditions.extend(bytes_at(field(&ip), &address));
    conditions
}

fn from_node_to_guest(node: IpAddr, interface: &Interface) -> Vec<ByteMatch> {
    [node_segments(node, |ip| ip.source), addressed_to(interface)].concat()
}

/// Adds filters that take every frame. A frame that meets the conditions `destination` and is neither ARP nor ICMP
/// gets the action `on_traffic`. All other frames get the actions `on_background`.
fn classify(
    socket: &Socket,
    filters: Filters,
    destination: &[ByteMatch],
    on_traffic: Action,
    on_background: &[Action],
) -> io::Result<()> {
    filters.add(socket, &bytes_at(ETHER_TYPE, &ETHER_TYPE_ARP.to_be_bytes()), on_background)?;
    filters.add(socket, &ip_protocol(&IPV4, ICMP), on_background)?;
    filters.add(socket, &ip_protocol(&IPV6, ICMPV6), on_background)?;
    filters.add(socket, destination, &[on_traffic])?;
    filters.add(socket, EVERY_FRAME, on_background)
}

/// Returns the index of the action that counts the traffic which arrives on `link`. The high bit keeps the index
/// apart from those that the kernel chooses.
fn counter_index(link: u32) -> u32 {
    1 << 30 | link
}

/// Gives a tap an ingress qdisc, and sets it up with this MTU.
fn set_up_tap(socket: &Socket, tap: u32, mtu: u32) -> io::Result<()> {
    tc::add_ingress_qdisc(socket, tap)?;
    bring_tap_up(socket, tap, mtu)
}

fn bring_tap_up(socket: &Socket, tap: u32, mtu: u32) -> io::Result<()> {
    // A tap without an IPv6 address of its own sends nothing to the guest. This fails on a host without IPv6.
    let no_address = AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
    let _ = socket.set_link(tap, false, &[&encode(&LinkAttribute::AfSpecUnspec(vec![no_address]))]);
    socket.set_link(tap, true, &[&encode(&LinkAttribute::Mtu(mtu))])
}

/// Lets `interface` and the tap of the guest's NIC have filters. The tap stays down, so the guest can send nothing yet.
pub(super) fn prepare(socket: &Socket, interface: &Interface, tap: u32) -> io::Result<()> {
    tc::add_ingress_qdisc(socket, tap)?;
    tc::add_ingress_qdisc(socket, interface.index)
}

/// Redirects every frame that arrives on the link `from` to the link `to`. Those that are traffic are counted for `counted_as`.
fn forward(
    socket: &Socket,
    from: u32,
    to: u32,
    destination: &[ByteMatch],
    counted_as: u32,
) -> io::Result<()> {
    let counted = Action::CountedRedirect { to, counter: counter_index(counted_as) };
    classify(socket, Priority::Awake.on(from), destination, counted, &[Action::Redirect { to }])
}

/// Redirects all frames between `interface` and the tap of the guest's NIC, in both directions, and sets the tap up.
/// [`prepare`] must come first. With `has_resolver`, the answers to a name server in the namespace stay there.
pub(super) fn connect(
    socket: &Socket,
    interface: &Interface,
    tap: u32,
    has_resolver: bool,
) -> io::Result<()> {
    if has_resolver {
        keep_resolver_answers(socket, interface, tap)?;
    }
    forward(socket, interface.index, tap, &addressed_to(interface), interface.index)?;
    forward(socket, tap, interface.index, &[UNICAST], tap)?;
    bring_tap_up(socket, tap, interface.mtu)
}

/// Redirects the frames that are written to `filter_tap` as if they had passed the NIC's `tap`: those for the guest to the
/// guest, and all others out of `interface`.
pub(super) fn connect_filter_tap(
    socket: &Socket,
    interface: &Interface,
    filter_tap: u32,
    tap: u32,
) -> io::Result<()> {
    set_up_tap(socket, filter_tap, interface.mtu)?;
    Priority::Awake.on(filter_tap).add(socket, &addressed_to(interface), &[Action::Redirect { to: tap }])?;
    forward(socket, filter_tap, interface.index, &[UNICAST], tap)
}

/// Puts the egress filter's programs before all other filters of `interface` and of the NIC's `tap`.
pub(super) fn set_programs(
    socket: &Socket,
    interface: &Interface,
    tap: u32,
    programs: &Programs,
) -> io::Result<()> {
    if let Some(incoming) = &programs.incoming {
        Priority::Program.on(interface.index).set_program(socket, incoming)?;
    }
    Priority::Program.on(tap).set_program(socket, &programs.outgoing)
}

/// The lowest of the ports of [`reserve_resolver_ports`].
pub(super) const FIRST_RESOLVER_PORT: u16 = 0xf000;

/// Has the sockets of this thread's namespace use only the highest 4096 ports, which a guest does not use by default.
///
/// Docker's name server forwards a query from the container's own address, so only the port tells its answer from the guest's.
pub(super) fn reserve_resolver_ports() -> io::Result<()> {
    std::fs::write("/proc/sys/net/ipv4/ip_local_port_range", format!("{FIRST_RESOLVER_PORT} {}", u16::MAX))
}

/// Leaves the DNS answers for the ports of [`reserve_resolver_ports`] to the namespace's own stack. That stack needs its
/// neighbours' addresses, so it also gets a copy of the replies to ARP and to neighbour discovery.
fn keep_resolver_answers(socket: &Socket, interface: &Interface, tap: u32) -> io::Result<()> {
    const DNS_PORT: u16 = 53;
    let filters = Priority::Awake.on(interface.index);
    for (ip, protocol) in [(IPV4, UDP), (IPV4, TCP), (IPV6, UDP), (IPV6, TCP)] {
        let mut conditions =
            [ip_protocol(&ip, protocol), bytes_at(ip.payload, &DNS_PORT.to_be_bytes())].concat();
        conditions.push(ByteMatch { offset: ip.payload + 2, mask: 0xf0, value: 0xf0 });
        filters.add(socket, &conditions, &[])?;
    }
    let arp_reply = [bytes_at(ETHER_TYPE, &ETHER_TYPE_ARP.to_be_bytes()), bytes_at(ARP_OPERATION, &[0, 2])];
    let advertisement = [ip_protocol(&IPV6, ICMPV6), bytes_at(IPV6.payload, &[NEIGHBOUR_ADVERTISEMENT])];
    [arp_reply, advertisement]
        .iter()
        .try_for_each(|reply| filters.add(socket, &reply.concat(), &[Action::Mirror { to: tap }]))
}

/// Returns the statistics of the traffic that has arrived on a connected interface or tap.
pub(super) fn traffic_from(socket: &Socket, link: u32) -> io::Result<Counter> {
    tc::read_counter(socket, counter_index(link))
}

/// Redirects the frames that are written to `standby_tap` to the guest's `tap`.
pub(super) fn connect_standby_tap(
    socket: &Socket,
    interface: &Interface,
    standby_tap: u32,
    tap: u32,
) -> io::Result<()> {
    set_up_tap(socket, standby_tap, interface.mtu)?;
    Priority::Awake.on(standby_tap).add(socket, EVERY_FRAME, &[Action::Redirect { to: tap }])
}

/// Sends the guest's incoming traffic to `standby_tap`, and background traffic to the namespace's own stack.
pub(super) fn divert(socket: &Socket, interface: &Interface, standby_tap: u32) -> io::Result<()> {
    let filters = Priority::Suspended.on(interface.index);
    classify(socket, filters, &addressed_to(interface), Action::Redirect { to: standby_tap }, &[])
}

/// Removes whichever filters [`divert`] has added.
pub(super) fn undivert(socket: &Socket, interface: &Interface) -> io::Result<()> {
    Priority::Suspended.on(interface.index).clear(socket)
}

/// Copies TCP between the guest and the node's addresses to `mirror_tap`, and leaves it out of the traffic counters.
pub(super) fn mirror_node(
    socket: &Socket,
    interface: &Interface,
    tap: u32,
    mirror_tap: u32,
    node_addresses: &[IpAddr],
) -> io::Result<()> {
    set_up_tap(socket, mirror_tap, interface.mtu)?;
    let mirror_and_redirect = |to| [Action::Mirror { to: mirror_tap }, Action::Redirect { to }];
    for &node in node_addresses {
        let incoming = from_node_to_guest(node, interface);
        Priority::NodeAwake.on(interface.index).add(socket, &incoming, &mirror_and_redirect(tap))?;
        let outgoing = node_segments(node, |ip| ip.destination);
        Priority::NodeAwake.on(tap).add(socket, &outgoing, &mirror_and_redirect(interface.index))?;
    }
    Ok(())
}

/// Redirects the frames that are written to `responder_tap`: those for the guest to `standby_tap`, and all others
/// out of `interface`.
pub(super) fn connect_responder_tap(
    socket: &Socket,
    interface: &Interface,
    responder_tap: u32,
    standby_tap: u32,
) -> io::Result<()> {
    set_up_tap(socket, responder_tap, interface.mtu)?;
    let filters = Priority::Awake.on(responder_tap);
    filters.add(socket, &addressed_to(interface), &[Action::Redirect { to: standby_tap }])?;
    filters.add(socket, EVERY_FRAME, &[Action::Redirect { to: interface.index }])
}

/// Sends TCP from the node's addresses to `responder_tap` instead of the guest.
pub(super) fn divert_node(
    socket: &Socket,
    interface: &Interface,
    responder_tap: u32,
    node_addresses: &[IpAddr],
) -> io::Result<()> {
    let filters = Priority::NodeSuspended.on(interface.index);
    for &node in node_addresses {
        filters.add(
            socket,
            &from_node_to_guest(node, interface),
            &[Action::Redirect { to: responder_tap }],
        )?;
    }
    Ok(())
}

/// Removes whichever filters [`divert_node`] has added.
pub(super) fn undivert_node(socket: &Socket, interface: &Interface) -> io::Result<()> {
    Priority::NodeSuspended.on(interface.index).clear(socket)
}
