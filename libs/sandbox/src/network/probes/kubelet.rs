//! Decides whether a connection is kubelet's, by asking the host's kernel for the cgroup of the sending socket.
//!
//! The answer is needed at the first segment, because a connection that the responder has accepted cannot be
//! handed over to the guest.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use smolder_netlink::Socket;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::segment::Segment;
use crate::network::netlink::find_attribute;

/// Kubelet always listens on this path, even if its other files are elsewhere or it is built into another
/// program.
const KUBELET_SOCKET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";
const MIN_LOOKUP_INTERVAL: Duration = Duration::from_secs(1);

/// Kubelet's cgroup, as it was last looked up.
#[derive(Default)]
pub(super) struct Kubelet {
    cgroup_id: Option<u64>,
    last_lookup: Option<Instant>,
}

impl Kubelet {
    /// Returns whether the node's end of the segment's connection is a socket in kubelet's cgroup.
    pub(super) fn sent(&mut self, segment: &Segment) -> bool {
        let Ok(sender) = socket_cgroup_id(segment.node, segment.pod) else { return false };
        // A restart gives kubelet a new cgroup, so a mismatch causes a new lookup.
        let may_look_up = self.last_lookup.is_none_or(|last| last.elapsed() >= MIN_LOOKUP_INTERVAL);
        if self.cgroup_id != Some(sender) && may_look_up {
            self.last_lookup = Some(Instant::now());
            self.cgroup_id = kubelet_cgroup_id().inspect_err(log_failed_lookup).ok();
        }
        self.cgroup_id == Some(sender)
    }
}

fn log_failed_lookup(error: &io::Error) {
    match error.kind() {
        // Pods can run without kubelet, as under crictl or while kubelet restarts.
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            tracing::debug!("cannot find kubelet through {KUBELET_SOCKET}: {error}");
        }
        _ => tracing::warn!("cannot find kubelet through {KUBELET_SOCKET}: {error}"),
    }
}

/// Returns the cgroup ID of the process that listens on kubelet's socket. A cgroup's ID is its inode number.
fn kubelet_cgroup_id() -> io::Result<u64> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(KUBELET_SOCKET)?)?;
    let pid = rustix::net::sockopt::socket_peercred(&socket)?.pid.as_raw_pid();
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let path = cgroups.lines().find_map(|line| line.strip_prefix("0::")).ok_or(ErrorKind::NotFound)?;
    Ok(fs::metadata(format!("/sys/fs/cgroup{path}"))?.ino())
}

/// The `inet_diag_req_v2` of `linux/inet_diag.h`. The crate `netlink-packet-sock-diag` is not used, because it
/// does not know the cgroup attribute.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct InetDiagRequest {
    family: u8,
    protocol: u8,
    extensions: u8,
    padding: u8,
    states: u32,
    source_port: [u8; 2],
    destination_port: [u8; 2],
    source_address: [u8; 16],
    destination_address: [u8; 16],
    interface: u32,
    cookie: u64,
}

/// Returns the cgroup ID of the host's TCP socket that is connected from `local` to `peer`.
fn socket_cgroup_id(local: SocketAddr, peer: SocketAddr) -> io::Result<u64> {
    const AF_INET: u8 = 2;
    const AF_INET6: u8 = 10;
    const IPPROTO_TCP: u8 = 6;
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const INET_DIAG_CGROUP_ID: u16 = 21;
    const INET_DIAG_NOCOOKIE: u64 = u64::MAX;
    const ALL_STATES: u32 = u32::MAX;
    /// The size of the `inet_diag_msg` that precedes the reply's attributes.
    const REPLY_HEADER_BYTES: usize = 72;

    let request = InetDiagRequest {
        family: if local.is_ipv4() { AF_INET } else { AF_INET6 },
        protocol: IPPROTO_TCP,
        extensions: 0,
        padding: 0,
        states: ALL_STATES,
        source_port: local.port().to_be_bytes(),
        destination_port: peer.port().to_be_bytes(),
        source_address: padded_octets(local.ip()),
        destination_address: padded_octets(peer.ip()),
        interface: 0,
        cookie: INET_DIAG_NOCOOKIE,
    };
    let reply = Socket::diagnostics()?.get(SOCK_DIAG_BY_FAMILY, &[request.as_bytes()])?;
    let attributes = reply.get(REPLY_HEADER_BYTES..).unwrap_or_default();
    let id = find_attribute(attributes, INET_DIAG_CGROUP_ID).and_then(|id| u64::read_from_bytes(id).ok());
    id.ok_or(ErrorKind::NotFound.into())
}

fn padded_octets(ip: IpAddr) -> [u8; 16] {
    match ip {
        IpAddr::V4(ip) => {
            let mut octets = [0; 16];
            octets[..4].copy_from_slice(&ip.octets());
            octets
        }
        IpAddr::V6(ip) => ip.octets(),
    }
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn a_connections_cgroup_is_that_of_the_process_that_opened_it() {
        if !fs::exists("/sys/fs/cgroup/cgroup.controllers").unwrap() {
            eprintln!("skipped: this host does not use cgroup v2");
            return;
        }
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap();
        let path = cgroups.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
        let own_id = fs::metadata(format!("/sys/fs/cgroup{path}")).unwrap().ino();
        // A host may have no IPv6.
        for listener in
            [TcpListener::bind("127.0.0.1:0").unwrap()].into_iter().chain(TcpListener::bind("[::1]:0"))
        {
            let server = listener.local_addr().unwrap();
            let client = TcpStream::connect(server).unwrap();
            assert_eq!(socket_cgroup_id(client.local_addr().unwrap(), server).unwrap(), own_id);
        }
    }
}
