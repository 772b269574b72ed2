//! Reads what CNI has set up, in the form in which the guest can set it up again.

use std::io;
use std::net::IpAddr;

use libc::{
    RTM_GETADDR, RTM_GETLINK, RTM_GETNEIGH, RTM_GETROUTE, RTM_GETRULE, RTM_NEWADDR, RTM_NEWNEIGH,
    RTM_NEWROUTE, RTM_NEWRULE,
};
use smolder_netlink::{Link, Socket, attribute, find};
use smolder_proto::{Interface, Netlink};
use zerocopy::{FromBytes, IntoBytes};

const LOOPBACK: u32 = 1;
const RULE_PROTOCOL: u16 = 21;

fn number(bytes: &[u8]) -> u32 {
    u32::read_from_prefix(bytes).map_or(0, |(number, _)| number)
}

fn links(socket: &Socket) -> io::Result<Vec<(u16, Interface)>> {
    let describe = |body: &Vec<u8>| {
        let (link, attributes) = Link::read_from_prefix(body).ok()?;
        let interface = Interface {
            name: find(attributes, libc::IFLA_IFNAME)?.strip_suffix(b"\0")?.into(),
            index: link.index,
            address: find(attributes, libc::IFLA_ADDRESS).unwrap_or_default().into(),
            mtu: number(find(attributes, libc::IFLA_MTU)?),
            up: link.flags & libc::IFF_UP.cast_unsigned() != 0,
        };
        Some((link.kind, interface))
    };
    Ok(socket.dump(RTM_GETLINK)?.iter().filter_map(describe).collect())
}

pub fn index_of(socket: &Socket, name: &str) -> io::Result<u32> {
    let link = links(socket)?.into_iter().find(|(_, link)| link.name == name.as_bytes());
    Ok(link.ok_or(io::ErrorKind::NotFound)?.1.index)
}

/// The kernel drops what is sent to a tap until a moment after it is opened. Since Linux 6.8 asking
/// ends that moment, and before it the wait is for a worker that has already been woken.
pub fn await_running(socket: &Socket, index: u32) -> io::Result<()> {
    for _ in 0..2000 {
        let body = socket.get(RTM_GETLINK, &[Link { index, ..Link::default() }.as_bytes()])?;
        if number(&body[8..]) & libc::IFF_RUNNING.cast_unsigned() != 0 {
            return Ok(());
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// Those that are down are left out: tunnel modules put one in every namespace.
pub fn interfaces(socket: &Socket, taps: &[u32]) -> io::Result<Vec<Interface>> {
    let links = links(socket)?.into_iter();
    let used = links.filter(|(_, link)| link.up && link.index != LOOPBACK && !taps.contains(&link.index));
    used.map(|(kind, link)| match kind {
        libc::ARPHRD_ETHER => Ok(link),
        _ => Err(io::Error::other(format!(
            "{} is not Ethernet, as a guest's cards are",
            link.name.escape_ascii()
        ))),
    })
    .collect()
}

/// Those that others can reach it by.
pub fn addresses(socket: &Socket, index: u32) -> io::Result<Vec<IpAddr>> {
    let global =
        socket.dump(RTM_GETADDR)?.into_iter().filter(|body| body[3] == 0 && number(&body[4..]) == index);
    let address = |body: Vec<u8>| {
        let bytes = find(&body[8..], libc::IFA_LOCAL).or(find(&body[8..], libc::IFA_ADDRESS))?;
        <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
    };
    Ok(global.filter_map(address).collect())
}

/// Leaves out what the guest's kernel will add by itself.
pub fn additions(socket: &Socket, interfaces: &[Interface]) -> io::Result<Vec<Netlink>> {
    // Every one of these messages begins with a family, and eight bytes of header or more.
    let dump = |kind, wanted: &dyn Fn(&[u8]) -> bool| -> io::Result<Vec<_>> {
        let is_ip = |body: &[u8]| matches!(body[0].into(), libc::AF_INET | libc::AF_INET6);
        Ok(socket.dump(kind)?.into_iter().filter(|body| is_ip(body) && wanted(body)).collect())
    };
    let is_joined = |body: &[u8]| interfaces.iter().any(|interface| interface.index == number(&body[4..]));

    let mut addresses = dump(RTM_GETADDR, &|body| is_joined(body) || number(&body[4..]) == LOOPBACK)?;
    for address in addresses.iter_mut().filter(|body| i32::from(body[0]) == libc::AF_INET6) {
        // The host has checked that it is unique. Of two such attributes, the last counts.
        let flags = find(&address[8..], libc::IFA_FLAGS).map_or(0, number) | libc::IFA_F_NODAD;
        address.extend(attribute(libc::IFA_FLAGS, &flags.to_ne_bytes()));
    }

    let mut routes = dump(RTM_GETROUTE, &|body| body[5] != libc::RTPROT_KERNEL)?;
    // A gateway can be used only once a route leads to it.
    routes.sort_by_key(|body| {
        [libc::RTA_GATEWAY, libc::RTA_MULTIPATH].iter().any(|&kind| find(&body[12..], kind).is_some())
    });
    for route in &mut routes {
        const ON_LINK: u8 = 4;
        // The other flags tell of its state, and cannot be set.
        let flags = [route[8] & ON_LINK, 0, 0, 0];
        route[8..12].copy_from_slice(&flags);
    }

    let neighbours =
        dump(RTM_GETNEIGH, &|body| is_joined(body) && u16::from(body[8]) & libc::NUD_PERMANENT != 0)?;
    let rules = dump(RTM_GETRULE, &|body| find(&body[12..], RULE_PROTOCOL) != Some(&[libc::RTPROT_KERNEL]))?;

    let all =
        [(RTM_NEWADDR, addresses), (RTM_NEWROUTE, routes), (RTM_NEWNEIGH, neighbours), (RTM_NEWRULE, rules)];
    let tagged = |(kind, bodies): (u16, Vec<_>)| {
        bodies.into_iter().map(move |body| Netlink { r#type: kind.into(), body })
    };
    Ok(all.into_iter().flat_map(tagged).collect())
}
