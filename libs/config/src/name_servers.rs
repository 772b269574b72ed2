//! Reads the name servers in `resolv.conf` files.

use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::path::Path;

/// The file that lists a system's name servers.
pub const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The file in which systemd-resolved lists the name servers behind its own, which containers are given instead.
const UPSTREAM_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// Returns those of the host's name servers that a container can reach, which leaves out loopback addresses.
pub fn of_host() -> Vec<IpAddr> {
    let all = [RESOLV_CONF, UPSTREAM_RESOLV_CONF].into_iter().flat_map(|file| in_file(file.as_ref()));
    all.filter(|server| !server.is_loopback()).collect()
}

/// Returns the name servers in one file. A file that is missing, or is not a regular file, lists no name server.
pub fn in_file(path: &Path) -> Vec<IpAddr> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    }
    let address = |line: &str| {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.split('%').next()?.parse().ok()
    };
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines().filter_map(address).collect()
}
