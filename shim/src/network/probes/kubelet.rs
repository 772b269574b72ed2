//! Whether a connection is kubelet's. That has to be known from its first segment: once it has been
//! accepted in the guest's place, it cannot be handed over. The host's kernel says which cgroup the
//! socket belongs to.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, socket_with};
use smolder_netlink::{Socket, find};
use zerocopy::{FromBytes, IntoBytes};

use super::segment::Segment;

/// Kubelet listens here wherever its other files are, and whatever program it is part of.
const SOCKET: &str = "/var/lib/kubelet/device-plugins/kubelet.sock";

#[derive(Default)]
pub struct Kubelet {
    cgroup: Option<u64>,
    asked: Option<Instant>,
}

impl Kubelet {
    pub fn sent(&mut self, segment: &Segment) -> bool {
        let Ok(sender) = cgroup_of(segment) else { return false };
        // A restart gives it a new cgroup.
        if self.cgroup != Some(sender) && self.asked.is_none_or(|asked| asked.elapsed().as_secs() > 0) {
            self.asked = Some(Instant::now());
            self.cgroup =
                its_cgroup().inspect_err(|error| tracing::warn!("cannot find kubelet: {error}")).ok();
        }
        self.cgroup == Some(sender)
    }
}

fn its_cgroup() -> io::Result<u64> {
    let socket = socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(SOCKET)?)?;
    let pid = rustix::net::sockopt::socket_peercred(&socket)?.pid.as_raw_pid();
    let listed = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
    let path = listed.lines().find_map(|line| line.strip_prefix("0::")).ok_or(io::ErrorKind::NotFound)?;
    Ok(fs::metadata(format!("/sys/fs/cgroup{path}"))?.ino())
}

/// The numbers and the layout are `linux/inet_diag.h`'s.
fn cgroup_of(segment: &Segment) -> io::Result<u64> {
    const BY_FAMILY: u16 = 20;
    const CGROUP: u16 = 21;
    let address = |ip| match ip {
        IpAddr::V4(ip) => [&ip.octets()[..], &[0; 12]].concat(),
        IpAddr::V6(ip) => ip.octets().into(),
    };
    let (family, ends) = (if segment.node.is_ipv4() { 2 } else { 10 }, [segment.node, segment.pod]);
    let (any_state, any_interface_and_cookie) = ([0xff; 4], [0, u32::MAX, u32::MAX]);
    let reply = Socket::diagnostics()?.get(
        BY_FAMILY,
        &[
            &[family, 6, 0, 0],
            &any_state,
            ends.map(|end| end.port().to_be()).as_bytes(),
            &ends.map(|end| address(end.ip())).concat(),
            any_interface_and_cookie.as_bytes(),
        ],
    )?;
    let cgroup = reply.get(72..).and_then(|attributes| u64::read_from_bytes(find(attributes, CGROUP)?).ok());
    cgroup.ok_or(io::ErrorKind::NotFound.into())
}
