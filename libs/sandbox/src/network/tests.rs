//! Tests against the kernel. Each runs in a new network namespace, and is skipped without the privilege for one.

use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::net::IpAddr;
use std::process::Command;
use std::time::Duration;

use etherparse::PacketBuilder;
use nix::errno::Errno;
use nix::sched::{CloneFlags, unshare};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smolder_netlink::{APPEND, CREATE, REPLACE, Socket};
use smolder_proto::Interface;

use super::{redirect, scan};
use crate::host::open_tap;

const GUEST_MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const PEER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 1];
const GUEST_IP: [u8; 4] = [192, 0, 2, 2];
const NODE_IP: [u8; 4] = [192, 0, 2, 1];
const CLIENT_IP: [u8; 4] = [192, 0, 2, 9];

/// Runs `test` on a thread in a new network namespace. Returns `None` if this user may not create one.
fn in_new_namespace<T: Send>(test: impl FnOnce(&Socket) -> T + Send) -> Option<T> {
    let run = || match unshare(CloneFlags::CLONE_NEWNET) {
        Err(Errno::EPERM) => {
            eprintln!("skipped: creating a network namespace needs root");
            None
        }
        result => {
            result.unwrap();
            Some(test(&Socket::open().unwrap()))
        }
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

fn ip(arguments: &str) -> String {
    let output = Command::new("ip").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A tap, whose file plays whatever is at the far end of the link.
struct Tap {
    file: File,
    index: u32,
}

impl Tap {
    fn new(socket: &Socket, name: &str) -> Self {
        let file = open_tap(name).unwrap();
        rustix::io::ioctl_fionbio(&file, true).unwrap();
        Self { file, index: scan::index_of(socket, name).unwrap() }
    }

    /// Creates the link that stands for CNI's interface.
    fn cni(socket: &Socket) -> (Self, Interface) {
        let tap = Self::new(socket, "eth0");
        ip("link set eth0 addrgenmode none");
        ip("link set eth0 address 02:00:00:00:00:02 mtu 1400 up");
        let interface = scan::interfaces(socket, &[]).unwrap().remove(0);
        (tap, interface)
    }

    fn send(&self, frame: &[u8]) {
        (&self.file).write_all(frame).unwrap();
    }

    /// Returns the next IPv4 frame, if one is queued. The namespace's own stack may send IPv6 frames, which are skipped.
    fn try_receive(&self) -> Option<Vec<u8>> {
        loop {
            let mut frame = vec![0; 2048];
            match (&self.file).read(&mut frame) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return None,
                read => frame.truncate(read.unwrap()),
            }
            if frame[12..14] == [0x08, 0x00] {
                return Some(frame);
            }
        }
    }

    fn receive(&self) -> Vec<u8> {
        loop {
            if let Some(frame) = self.try_receive() {
                return frame;
            }
            let timeout = Timespec { tv_sec: 5, tv_nsec: 0 };
            let ready = poll(&mut [PollFd::new(&self.file, PollFlags::IN)], Some(&timeout)).unwrap();
            assert_eq!(ready, 1, "no frame arrived");
        }
    }
}

fn tcp(macs: ([u8; 6], [u8; 6]), source: [u8; 4], destination: [u8; 4]) -> Vec<u8> {
    let mut frame = Vec::new();
    let packet = PacketBuilder::ethernet2(macs.0, macs.1).ipv4(source, destination, 64).tcp(1, 2, 3, 4);
    packet.write(&mut frame, b"data").unwrap();
    frame
}

fn tcp_from(source: [u8; 4]) -> Vec<u8> {
    tcp((PEER_MAC, GUEST_MAC), source, GUEST_IP)
}

fn tcp_to(destination: [u8; 4]) -> Vec<u8> {
    tcp((GUEST_MAC, PEER_MAC), GUEST_IP, destination)
}

fn ping() -> Vec<u8> {
    let mut frame = Vec::new();
    let packet = PacketBuilder::ethernet2(PEER_MAC, GUEST_MAC).ipv4(CLIENT_IP, GUEST_IP, 64);
    packet.icmpv4_echo_request(1, 1).write(&mut frame, &[]).unwrap();
    frame
}

fn assert_passes(frame: &[u8], from: &Tap, to: &Tap) {
    from.send(frame);
    assert_eq!(to.receive(), frame);
}

fn connect_guest(socket: &Socket, interface: &Interface) -> Tap {
    let guest = Tap::new(socket, "lower0");
    redirect::prepare(socket, interface, guest.index).unwrap();
    redirect::connect(socket, interface, guest.index, false).unwrap();
    scan::await_running(socket, guest.index).unwrap();
    guest
}

#[test]
fn all_frames_pass_but_background_traffic_is_not_counted() {
    in_new_namespace(|socket| {
        let (outside, interface) = Tap::cni(socket);
        let guest = connect_guest(socket, &interface);
        let counter = |tap: &Tap| redirect::traffic_from(socket, tap.index).unwrap();

        assert_passes(&ping(), &outside, &guest);
        assert_passes(&tcp((PEER_MAC, [2, 0, 0, 0, 0, 7]), CLIENT_IP, GUEST_IP), &outside, &guest);
        assert_passes(&tcp((GUEST_MAC, [0xff; 6]), GUEST_IP, CLIENT_IP), &guest, &outside);
        assert_eq!((counter(&outside).bytes, counter(&guest).bytes), (0, 0));

        std::thread::sleep(Duration::from_millis(100));
        assert_passes(&tcp_from(CLIENT_IP), &outside, &guest);
        assert!(counter(&outside).bytes > 0);
        assert!(counter(&outside).idle < counter(&guest).idle);
        assert_passes(&tcp_to(CLIENT_IP), &guest, &outside);
        assert_eq!(counter(&guest).bytes, counter(&outside).bytes);
    });
}

#[test]
fn diverted_traffic_waits_in_the_standby_tap() {
    in_new_namespace(|socket| {
        let (outside, interface) = Tap::cni(socket);
        let guest = connect_guest(socket, &interface);
        let standby = Tap::new(socket, "lookout0");
        redirect::connect_standby_tap(socket, &interface, standby.index, guest.index).unwrap();

        redirect::divert(socket, &interface, standby.index).unwrap();
        outside.send(&ping());
        assert_passes(&tcp_from(CLIENT_IP), &outside, &standby);
        assert_eq!(guest.try_receive(), None);

        redirect::undivert(socket, &interface).unwrap();
        assert_passes(&tcp_from(CLIENT_IP), &standby, &guest);
        assert_passes(&tcp_from(CLIENT_IP), &outside, &guest);
        redirect::undivert(socket, &interface).expect("traffic that is not held needs no release");
    });
}

#[test]
fn the_nodes_tcp_is_mirrored_while_awake_and_goes_to_the_responder_while_suspended() {
    in_new_namespace(|socket| {
        let (outside, interface) = Tap::cni(socket);
        let guest = connect_guest(socket, &interface);
        let [standby, mirror, responder] =
            ["standby", "mirror", "responder"].map(|name| Tap::new(socket, name));
        let node = [IpAddr::from(NODE_IP), "2001:db8::1".parse().unwrap()];
        redirect::connect_standby_tap(socket, &interface, standby.index, guest.index).unwrap();
        redirect::connect_responder_tap(socket, &interface, responder.index, standby.index).unwrap();
        redirect::mirror_node(socket, &interface, guest.index, mirror.index, &node).unwrap();

        assert_passes(&tcp_from(NODE_IP), &outside, &guest);
        assert_passes(&tcp_to(NODE_IP), &guest, &outside);
        assert_eq!([mirror.receive(), mirror.receive()], [tcp_from(NODE_IP), tcp_to(NODE_IP)]);
        assert_eq!(redirect::traffic_from(socket, outside.index).unwrap().bytes, 0);

        redirect::divert_node(socket, &interface, responder.index, &node).unwrap();
        redirect::divert(socket, &interface, standby.index).unwrap();
        assert_passes(&tcp_from(NODE_IP), &outside, &responder);
        assert_passes(&tcp_to(NODE_IP), &responder, &outside);
        assert_passes(&tcp_from(NODE_IP), &responder, &standby);

        redirect::undivert_node(socket, &interface).unwrap();
        assert_passes(&tcp_from(NODE_IP), &outside, &standby);
    });
}

#[test]
fn replaying_the_additions_reproduces_the_namespace() {
    let show = || {
        let listing = ["-4 address", "route show table all", "neighbour", "rule", "-6 rule"].map(ip).concat();
        // Each kernel derives routes of its own from the addresses.
        listing.lines().filter(|line| !line.contains("proto kernel")).collect::<Vec<_>>().join("\n")
    };
    let Some((additions, expected)) = in_new_namespace(|socket| {
        let (_outside, interface) = Tap::cni(socket);
        for command in [
            "link set lo up",
            "address add 192.0.2.2/24 dev eth0 label eth0:main",
            "address add 2001:db8::2/64 dev eth0 nodad",
            "route add 203.0.113.1 dev eth0 scope link",
            "route add default via 203.0.113.1 mtu 1300 initcwnd 20",
            "route add 198.51.100.0/25 via 198.51.100.200 dev eth0 onlink table 1000 proto 77",
            "route add 198.51.100.128/26 nexthop via 192.0.2.3 weight 2 nexthop via 192.0.2.4",
            "-6 route add default via 2001:db8::1 pref high",
            "neighbour add 203.0.113.1 lladdr 02:00:00:00:00:01 dev eth0",
            "rule add priority 5 fwmark 1/3 uidrange 7-9 ipproto tcp dport 80-90 table 1000",
            "-6 rule add priority 6 from 2001:db8::2 table 1000",
        ] {
            ip(command);
        }
        let global = scan::global_addresses(socket, interface.index).unwrap();
        assert_eq!(global, [IpAddr::from(GUEST_IP), "2001:db8::2".parse().unwrap()]);
        (scan::additions(socket, &[interface]).unwrap(), show())
    }) else {
        return;
    };
    in_new_namespace(|socket| {
        let _outside = Tap::cni(socket);
        ip("link set lo up");
        for addition in additions {
            let kind = addition.r#type.try_into().unwrap();
            let flags = CREATE | if kind == libc::RTM_NEWROUTE { APPEND } else { REPLACE };
            socket.request(kind, flags, &[&addition.body]).unwrap();
        }
        assert_eq!(show(), expected);
    });
}

#[test]
fn a_link_that_the_netlink_crate_cannot_parse_is_still_found() {
    in_new_namespace(|socket| {
        let tap = Tap::new(socket, "eth0");
        let name = smolder_netlink::attribute(libc::IFLA_IFNAME, b"not-utf8-\xff\0");
        socket.set_link(tap.index, true, &[&name]).unwrap();
        assert_eq!(scan::interfaces(socket, &[]).unwrap()[0].name, b"not-utf8-\xff");
    });
}
