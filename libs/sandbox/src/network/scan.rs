//! Reads what CNI has set up in the sandbox's network namespace, in a form that the guest can replay.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use ipnet::IpNet;
use netlink_packet_core::{DecodeError, Emitable, parse_ip};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::address::{AddressAttribute, AddressFlags, AddressHeader, AddressScope};
use netlink_packet_route::link::{LinkFlags, LinkHeader, LinkLayerType};
use netlink_packet_route::neighbour::NeighbourHeader;
use netlink_packet_route::route::{RouteFlags, RouteHeader, RouteProtocol, RouteType};
use netlink_packet_route::rule::RuleHeader;
use smolder_netlink::Socket;
use smolder_proto::{Interface, Netlink};

use super::netlink::{RawMessage, encode};

const LOOPBACK_INDEX: u32 = 1;
/// The attribute of a routing rule that says who added the rule.
const FRA_PROTOCOL: u16 = 21;
const RUNNING_CHECK_INTERVAL: Duration = Duration::from_millis(1);
const MAX_RUNNING_CHECKS: u32 = 2000;

/// Lists all objects that the `RTM_GET*` request `kind` covers.
fn dump<H: Emitable>(
    socket: &Socket,
    kind: u16,
    parse_header: fn(&[u8]) -> Result<H, DecodeError>,
) -> io::Result<Vec<RawMessage<H>>> {
    Ok(socket.dump(kind)?.iter().filter_map(|body| RawMessage::parse(body, parse_header)).collect())
}

fn links(socket: &Socket) -> io::Result<Vec<(LinkLayerType, Interface)>> {
    let describe = |link: &RawMessage<LinkHeader>| {
        let interface = Interface {
            name: link.attribute(libc::IFLA_IFNAME)?.strip_suffix(b"\0")?.into(),
            index: link.header.index,
            address: link.attribute(libc::IFLA_ADDRESS).unwrap_or_default().into(),
            mtu: link.u32_attribute(libc::IFLA_MTU)?,
            up: link.header.flags.contains(LinkFlags::Up),
        };
        Some((link.header.link_layer_type, interface))
    };
    Ok(dump(socket, libc::RTM_GETLINK, LinkHeader::parse)?.iter().filter_map(describe).collect())
}

/// Returns the index of the link called `name`.
pub(super) fn index_of(socket: &Socket, name: &str) -> io::Result<u32> {
    let found = links(socket)?.into_iter().find(|(_, link)| link.name == name.as_bytes());
    let (_, link) = found.ok_or(io::ErrorKind::NotFound)?;
    Ok(link.index)
}

/// Blocks until the tap with this index is running.
///
/// The kernel drops frames for a tap until its link-watch worker has seen that the tap was opened. Since Linux
/// 6.8, a query of the link does that work at once. Older kernels need a short wait for the worker, which has
/// already been woken.
pub(super) fn await_running(socket: &Socket, index: u32) -> io::Result<()> {
    let request = encode(&LinkHeader { index, ..LinkHeader::default() });
    for _ in 0..MAX_RUNNING_CHECKS {
        let reply = socket.get(libc::RTM_GETLINK, &[&request])?;
        if LinkHeader::parse(&reply).map_err(io::Error::other)?.flags.contains(LinkFlags::Running) {
            return Ok(());
        }
        std::thread::sleep(RUNNING_CHECK_INTERVAL);
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// Returns the interfaces that the guest takes over: all that are up, except the loopback and the `taps`.
///
/// Interfaces that are down are left out because tunnel modules put one in every namespace.
pub(super) fn interfaces(socket: &Socket, taps: &[u32]) -> io::Result<Vec<Interface>> {
    let mut interfaces = Vec::new();
    for (link_type, link) in links(socket)? {
        if !link.up || link.index == LOOPBACK_INDEX || taps.contains(&link.index) {
            continue;
        }
        if link_type != LinkLayerType::Ether {
            let name = link.name.escape_ascii();
            return Err(io::Error::other(format!("{name} is not Ethernet, as a guest's NICs are")));
        }
        if link.address.iter().all(|&byte| byte == 0) {
            let name = link.name.escape_ascii();
            return Err(io::Error::other(format!(
                "{name} has no MAC address, which a guest's NIC needs; with Cilium, use the datapath mode veth"
            )));
        }
        interfaces.push(link);
    }
    Ok(interfaces)
}

/// Returns the addresses of global scope on the interface with this index, by which other hosts can reach it.
pub(super) fn global_addresses(socket: &Socket, index: u32) -> io::Result<Vec<IpAddr>> {
    let mut addresses = dump(socket, libc::RTM_GETADDR, AddressHeader::parse)?;
    addresses
        .retain(|address| address.header.index == index && address.header.scope == AddressScope::Universe);
    Ok(addresses.iter().filter_map(local_ip).collect())
}

fn local_ip(address: &RawMessage<AddressHeader>) -> Option<IpAddr> {
    // On a point-to-point link, IFA_ADDRESS is the peer's address.
    parse_ip(address.attribute(libc::IFA_LOCAL).or(address.attribute(libc::IFA_ADDRESS))?).ok()
}

/// Returns the addresses that the guest takes over, apart from the usual ones of the loopback. Each has its prefix's length.
pub(super) fn guest_addresses(socket: &Socket, interfaces: &[Interface]) -> io::Result<Vec<IpNet>> {
    let indexes: Vec<_> = interfaces.iter().map(|interface| interface.index).collect();
    let with_prefix = |address: &RawMessage<AddressHeader>| {
        IpNet::new(local_ip(address).filter(|ip| !ip.is_loopback())?, address.header.prefix_len).ok()
    };
    Ok(addresses(socket, &indexes)?.iter().filter_map(with_prefix).collect())
}

/// Returns whether the socket's namespace delivers packets for `address` to itself.
pub(super) fn is_local(socket: &Socket, address: IpAddr) -> io::Result<bool> {
    let (address_family, octets) = match address {
        IpAddr::V4(address) => (AddressFamily::Inet, address.octets().to_vec()),
        IpAddr::V6(address) => (AddressFamily::Inet6, address.octets().to_vec()),
    };
    let destination_prefix_length = IpNet::from(address).prefix_len();
    let header = encode(&RouteHeader { address_family, destination_prefix_length, ..RouteHeader::default() });
    match socket.get(libc::RTM_GETROUTE, &[&header, &smolder_netlink::attribute(libc::RTA_DST, &octets)]) {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENETUNREACH | libc::EHOSTUNREACH)) => {
            Ok(false)
        }
        reply => Ok(RouteHeader::parse(&reply?).map_err(io::Error::other)?.kind == RouteType::Local),
    }
}

/// Returns the requests that give the guest the namespace's addresses, routes, permanent neighbours and routing
/// rules, in the order in which to send them. Routes and rules that the guest's kernel adds by itself are left out.
pub(super) fn additions(socket: &Socket, interfaces: &[Interface]) -> io::Result<Vec<Netlink>> {
    let indexes: Vec<_> = interfaces.iter().map(|interface| interface.index).collect();
    let mut additions = Vec::new();
    additions.extend(requests(libc::RTM_NEWADDR, addresses(socket, &indexes)?));
    additions.extend(requests(libc::RTM_NEWROUTE, routes(socket)?));
    additions.extend(requests(libc::RTM_NEWNEIGH, permanent_neighbours(socket, &indexes)?));
    additions.extend(requests(libc::RTM_NEWRULE, rules(socket)?));
    Ok(additions)
}

fn requests<H: Emitable>(kind: u16, messages: Vec<RawMessage<H>>) -> impl Iterator<Item = Netlink> {
    messages.into_iter().map(move |message| Netlink { r#type: kind.into(), body: message.into_bytes() })
}

fn is_ip(family: AddressFamily) -> bool {
    matches!(family, AddressFamily::Inet | AddressFamily::Inet6)
}

/// Returns the addresses of the loopback and of the interfaces with these indexes.
fn addresses(socket: &Socket, indexes: &[u32]) -> io::Result<Vec<RawMessage<AddressHeader>>> {
    let mut addresses = dump(socket, libc::RTM_GETADDR, AddressHeader::parse)?;
    addresses.retain(|RawMessage { header, .. }| {
        is_ip(header.family) && (header.index == LOOPBACK_INDEX || indexes.contains(&header.index))
    });
    for address in &mut addresses {
        if address.header.family == AddressFamily::Inet6 {
            // The host has already run duplicate address detection, so the guest need not wait for it.
            let flags = AddressFlags::from_bits_retain(address.u32_attribute(libc::IFA_FLAGS).unwrap_or(0));
            address.push(&AddressAttribute::Flags(flags | AddressFlags::Nodad));
        }
    }
    Ok(addresses)
}

fn routes(socket: &Socket) -> io::Result<Vec<RawMessage<RouteHeader>>> {
    let mut routes = dump(socket, libc::RTM_GETROUTE, RouteHeader::parse)?;
    routes
        .retain(|route| is_ip(route.header.address_family) && route.header.protocol != RouteProtocol::Kernel);
    // Routes through a gateway come last, because the kernel accepts a gateway only once a route leads to it.
    routes.sort_by_key(|route| {
        route.attribute(libc::RTA_GATEWAY).is_some() || route.attribute(libc::RTA_MULTIPATH).is_some()
    });
    for route in &mut routes {
        // All flags except `onlink` report the route's state, and a request cannot set them.
        route.header.flags &= RouteFlags::Onlink;
    }
    Ok(routes)
}

fn permanent_neighbours(socket: &Socket, indexes: &[u32]) -> io::Result<Vec<RawMessage<NeighbourHeader>>> {
    let mut neighbours = dump(socket, libc::RTM_GETNEIGH, NeighbourHeader::parse)?;
    neighbours.retain(|RawMessage { header, .. }| {
        let is_permanent = u16::from(header.state) & libc::NUD_PERMANENT != 0;
        is_ip(header.family) && indexes.contains(&header.ifindex) && is_permanent
    });
    Ok(neighbours)
}

fn rules(socket: &Socket) -> io::Result<Vec<RawMessage<RuleHeader>>> {
    let mut rules = dump(socket, libc::RTM_GETRULE, RuleHeader::parse)?;
    rules.retain(|rule| {
        is_ip(rule.header.family) && rule.attribute(FRA_PROTOCOL) != Some(&[libc::RTPROT_KERNEL])
    });
    Ok(rules)
}
