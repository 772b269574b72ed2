//! The traffic-control filters between an interface and its taps. The numbers are `linux/pkt_cls.h`'s.
//!
//! They tell a guest's *traffic*, which keeps it awake or wakes it, from *chatter*, which does
//! neither: ARP, ICMP, and whatever is addressed to a group or to somebody else.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use libc::{RTM_DELTFILTER, RTM_GETACTION, RTM_NEWQDISC, RTM_NEWTFILTER, TCA_KIND, TCA_OPTIONS};
use smolder_netlink::{CREATE, Socket, attribute, find};
use smolder_proto::Interface;
use zerocopy::{FromBytes, IntoBytes};

const INGRESS: u32 = 0xffff_0000;
const INGRESS_PARENT: u32 = 0xffff_fff1;

/// A set of filters, by its priority. The lowest comes first. Those for the node take only its frames,
/// and the others every frame.
#[derive(Clone, Copy)]
enum Slot {
    NodeAsleep = 1,
    Asleep = 2,
    NodeAwake = 3,
    Awake = 4,
}

/// A byte by its offset from the network header, the bits of it that count, and their value.
type Key = (i32, u8, u8);

const DESTINATION: i32 = -14;
const CHATTER: [&[Key]; 3] = [
    &[(-2, 0xff, 0x08), (-1, 0xff, 0x06)],
    &[(-2, 0xff, 0x08), (-1, 0xff, 0x00), (9, 0xff, 1)],
    &[(-2, 0xff, 0x86), (-1, 0xff, 0xdd), (6, 0xff, 58)],
];

fn bytes_at(offset: i32, bytes: &[u8]) -> Vec<Key> {
    (offset..).zip(bytes).map(|(offset, &byte)| (offset, 0xff, byte)).collect()
}

fn addressed_to(interface: &Interface) -> Vec<Key> {
    bytes_at(DESTINATION, &interface.address)
}

/// TCP segments from and to `node` that are under 16 KiB. No probe has larger ones, and they cost more to copy.
fn segments(node: IpAddr) -> [Vec<Key>; 2] {
    let (kind, protocol, length, source, address) = match node {
        IpAddr::V4(node) => ([0x08, 0x00], 9, 2, 12, node.octets().to_vec()),
        IpAddr::V6(node) => ([0x86, 0xdd], 6, 4, 8, node.octets().to_vec()),
    };
    let tcp = [bytes_at(-2, &kind), vec![(protocol, 0xff, 6), (length, 0xc0, 0)]].concat();
    let destination = source + i32::try_from(address.len()).expect("a few");
    [source, destination].map(|offset| [&tcp[..], &bytes_at(offset, &address)].concat())
}

impl Slot {
    fn header(self, index: u32) -> [u32; 5] {
        const EVERY_PROTOCOL: u16 = 3;
        [0, index, 0, INGRESS, (self as u32) << 16 | u32::from(EVERY_PROTOCOL.to_be())]
    }

    /// They are tried in the order in which they were added. With no action, what matches goes to
    /// the namespace's own stack.
    fn add(self, socket: &Socket, index: u32, keys: &[Key], action: &[u8]) -> io::Result<()> {
        const SELECTOR: u16 = 5;
        const TERMINAL: u8 = 1;
        let mut selector = vec![0; 16];
        (selector[0], selector[2]) = (TERMINAL, u8::try_from(keys.len()).expect("a few"));
        for &(offset, mask, value) in keys {
            let [mask, value] = [mask, value].map(|byte| u32::from(byte) << (offset.rem_euclid(4) * 8));
            selector.extend([mask, value, (offset & !3).cast_unsigned(), 0].as_bytes());
        }
        let options = attribute(TCA_OPTIONS, &[&attribute(SELECTOR, &selector), action].concat());
        socket.request(
            RTM_NEWTFILTER,
            CREATE,
            &[self.header(index).as_bytes(), &attribute(TCA_KIND, b"u32\0"), &options],
        )
    }

    fn clear(self, socket: &Socket, index: u32) -> io::Result<()> {
        socket.request(RTM_DELTFILTER, 0, &[self.header(index).as_bytes()])
    }

    fn sort(
        self,
        socket: &Socket,
        index: u32,
        unicast: &[Key],
        traffic: &[u8],
        chatter: &[u8],
    ) -> io::Result<()> {
        CHATTER.iter().try_for_each(|keys| self.add(socket, index, keys, chatter))?;
        self.add(socket, index, unicast, traffic)?;
        self.add(socket, index, &[], chatter)
    }
}

/// The number of the action that counts the traffic which comes in by this interface or tap.
fn counter(index: u32) -> u32 {
    1 << 30 | index
}

const ACTIONS: u16 = 7;
/// What becomes of a frame, and what is done with it before.
const REDIRECT: [u32; 2] = [4, 1];
const COPY: [u32; 2] = [3, 2];

/// With `counter` 0 the kernel chooses the number.
fn action(place: u16, [verdict, kind]: [u32; 2], index: u32, counter: u32) -> Vec<u8> {
    let parameters = attribute(2, [counter, 0, verdict, 0, 0, kind, index].as_bytes());
    attribute(place, &[attribute(1, b"mirred\0"), attribute(2 | 1 << 15, &parameters)].concat())
}

fn redirect_to(index: u32, counter: u32) -> Vec<u8> {
    attribute(ACTIONS, &action(1, REDIRECT, index, counter))
}

fn copy_and_redirect(copy: u32, index: u32) -> Vec<u8> {
    attribute(ACTIONS, &[action(1, COPY, copy, 0), action(2, REDIRECT, index, 0)].concat())
}

fn filter_ingress(socket: &Socket, index: u32) -> io::Result<()> {
    let header = [0, index, INGRESS, INGRESS_PARENT, 0];
    socket.request(RTM_NEWQDISC, CREATE, &[header.as_bytes(), &attribute(TCA_KIND, b"ingress\0")])
}

fn raise(socket: &Socket, tap: u32, mtu: u32) -> io::Result<()> {
    const IPV6: u16 = 10;
    const ADDRESS_GENERATION: u16 = 8;
    // Without an address of its own, the tap says nothing to the guest. A host may have no IPv6.
    let silent = attribute(libc::IFLA_AF_SPEC, &attribute(IPV6, &attribute(ADDRESS_GENERATION, &[1])));
    let _ = socket.set_link(tap, false, &[&silent]);
    socket.set_link(tap, true, &[&attribute(libc::IFLA_MTU, mtu.as_bytes())])?;
    filter_ingress(socket, tap)
}

pub fn connect(socket: &Socket, interface: &Interface, tap: u32) -> io::Result<()> {
    const TO_ONE: &[Key] = &[(DESTINATION, 1, 0)];
    raise(socket, tap, interface.mtu)?;
    filter_ingress(socket, interface.index)?;
    [(interface.index, tap, &*addressed_to(interface)), (tap, interface.index, TO_ONE)]
        .into_iter()
        .try_for_each(|(from, to, unicast)| {
            Slot::Awake.sort(socket, from, unicast, &redirect_to(to, counter(from)), &redirect_to(to, 0))
        })
}

/// What is written to `lookout` then goes to the guest.
pub fn connect_lookout(socket: &Socket, interface: &Interface, lookout: u32, tap: u32) -> io::Result<()> {
    raise(socket, lookout, interface.mtu)?;
    Slot::Awake.add(socket, lookout, &[], &redirect_to(tap, 0))
}

/// Sends traffic to `lookout`, and leaves chatter to the namespace's own stack.
pub fn divert(socket: &Socket, interface: &Interface, lookout: u32) -> io::Result<()> {
    Slot::Asleep.sort(socket, interface.index, &addressed_to(interface), &redirect_to(lookout, 0), &[])
}

pub fn undivert(socket: &Socket, interface: &Interface) -> io::Result<()> {
    Slot::Asleep.clear(socket, interface.index)
}

/// TCP between the guest and these addresses of the node no longer counts as traffic, and `watch` gets a copy.
pub fn watch_node(
    socket: &Socket,
    interface: &Interface,
    tap: u32,
    watch: u32,
    node: &[IpAddr],
) -> io::Result<()> {
    raise(socket, watch, interface.mtu)?;
    node.iter().try_for_each(|&node| {
        let [from_node, to_node] = segments(node);
        let from_node = [from_node, addressed_to(interface)].concat();
        Slot::NodeAwake.add(socket, interface.index, &from_node, &copy_and_redirect(watch, tap))?;
        Slot::NodeAwake.add(socket, tap, &to_node, &copy_and_redirect(watch, interface.index))
    })
}

/// What is written to `stand_in` goes to `lookout` if it is for the guest, and else out.
pub fn connect_stand_in(
    socket: &Socket,
    interface: &Interface,
    stand_in: u32,
    lookout: u32,
) -> io::Result<()> {
    raise(socket, stand_in, interface.mtu)?;
    Slot::Awake.add(socket, stand_in, &addressed_to(interface), &redirect_to(lookout, 0))?;
    Slot::Awake.add(socket, stand_in, &[], &redirect_to(interface.index, 0))
}

pub fn divert_node(socket: &Socket, interface: &Interface, stand_in: u32, node: &[IpAddr]) -> io::Result<()> {
    node.iter().try_for_each(|&node| {
        let [from_node, _] = segments(node);
        let from_node = [from_node, addressed_to(interface)].concat();
        Slot::NodeAsleep.add(socket, interface.index, &from_node, &redirect_to(stand_in, 0))
    })
}

pub fn undivert_node(socket: &Socket, interface: &Interface) -> io::Result<()> {
    Slot::NodeAsleep.clear(socket, interface.index)
}

/// The bytes of traffic that have passed from this interface or tap, and how long ago the last did.
pub fn traffic_from(socket: &Socket, index: u32) -> io::Result<(u64, Duration)> {
    const OPTIONS: u16 = 2;
    const NUMBER: u16 = 3;
    const STATISTICS: u16 = 4;
    let wanted = [attribute(1, b"mirred\0"), attribute(NUMBER, counter(index).as_bytes())].concat();
    let reply = socket.get(RTM_GETACTION, &[&[0; 4], &attribute(1, &attribute(1, &wanted))])?;
    let read = || {
        // The one action in the list, whatever its number there.
        let action = find(reply.get(4..)?, 1)?.get(4..)?;
        let first_of = |part| Some(<[u64; 2]>::read_from_prefix(find(find(action, part)?, 1)?).ok()?.0);
        let ([bytes, _], [_, hundredths]) = (first_of(STATISTICS)?, first_of(OPTIONS)?);
        Some((bytes, Duration::from_millis(hundredths * 10)))
    };
    read().ok_or(io::ErrorKind::InvalidData.into())
}
