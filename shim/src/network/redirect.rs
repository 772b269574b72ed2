//! The traffic-control filters between an interface and its tap. The numbers are `linux/pkt_cls.h`'s.

use std::io;

use libc::{RTM_DELTFILTER, RTM_NEWQDISC, RTM_NEWTFILTER, TCA_KIND, TCA_OPTIONS};
use smolder_netlink::{CREATE, Socket, attribute};
use smolder_proto::Interface;
use zerocopy::IntoBytes;

const INGRESS: u32 = 0xffff_0000;
const INGRESS_PARENT: u32 = 0xffff_fff1;

/// A filter's priority, lowest first, and the frames that it looks at.
#[derive(Clone, Copy)]
struct Slot(u32, u16);
const ARP: Slot = Slot(1, 0x0806);
const SOLICITATIONS: Slot = Slot(2, 0x86dd);
const EVERYTHING: Slot = Slot(3, 0x0003);

/// A byte of the network header, by its offset, and the value that it must have.
type Key = (u32, u8);

impl Slot {
    fn header(self, index: u32) -> [u32; 5] {
        [0, index, 0, INGRESS, self.0 << 16 | u32::from(self.1.to_be())]
    }

    /// With no action, what matches goes to the namespace's own stack.
    fn fill(self, socket: &Socket, index: u32, keys: &[Key], action: &[u8]) -> io::Result<()> {
        const SELECTOR: u16 = 5;
        const TERMINAL: u8 = 1;
        let mut selector = vec![0; 16];
        (selector[0], selector[2]) = (TERMINAL, u8::try_from(keys.len()).expect("a few"));
        for &(offset, value) in keys {
            let shift = offset % 4 * 8;
            selector.extend([0xff << shift, u32::from(value) << shift, offset & !3, 0].as_bytes());
        }
        let options = attribute(TCA_OPTIONS, &[&attribute(SELECTOR, &selector), action].concat());
        socket.request(
            RTM_NEWTFILTER,
            CREATE,
            &[self.header(index).as_bytes(), &attribute(TCA_KIND, b"u32\0"), &options],
        )
    }
}

fn redirect_to(index: u32) -> Vec<u8> {
    const ACTIONS: u16 = 7;
    const STOLEN: u32 = 4;
    const EGRESS_REDIRECT: u32 = 1;
    let parameters = attribute(2, [0, 0, STOLEN, 0, 0, EGRESS_REDIRECT, index].as_bytes());
    let action = [attribute(1, b"mirred\0"), attribute(2 | 1 << 15, &parameters)].concat();
    attribute(ACTIONS, &attribute(1, &action))
}

pub fn connect(socket: &Socket, interface: &Interface, tap: u32) -> io::Result<()> {
    const IPV6: u16 = 10;
    const ADDRESS_GENERATION: u16 = 8;
    // Without an address of its own, the tap says nothing to the guest. A host may have no IPv6.
    let silent = attribute(libc::IFLA_AF_SPEC, &attribute(IPV6, &attribute(ADDRESS_GENERATION, &[1])));
    let _ = socket.set_link(tap, false, &[&silent]);
    socket.set_link(tap, true, &[&attribute(libc::IFLA_MTU, interface.mtu.as_bytes())])?;
    for (from, to) in [(interface.index, tap), (tap, interface.index)] {
        let header = [0, from, INGRESS, INGRESS_PARENT, 0];
        socket.request(RTM_NEWQDISC, CREATE, &[header.as_bytes(), &attribute(TCA_KIND, b"ingress\0")])?;
        EVERYTHING.fill(socket, from, &[], &redirect_to(to))?;
    }
    Ok(())
}

pub fn stand_in(socket: &Socket, index: u32, asleep: bool) -> io::Result<()> {
    const IS_ICMP: Key = (6, 58);
    const IS_SOLICITATION: Key = (40, 135);
    for (slot, keys) in [(ARP, &[][..]), (SOLICITATIONS, &[IS_ICMP, IS_SOLICITATION])] {
        if asleep {
            slot.fill(socket, index, keys, &[])?;
        } else {
            socket.request(RTM_DELTFILTER, 0, &[slot.header(index).as_bytes()])?;
        }
    }
    Ok(())
}
