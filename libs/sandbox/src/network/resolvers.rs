//! Finds the name servers whose answers the egress filter trusts.

use std::fs::{self, File};
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::Path;

use smolder_store::layout::snapshot::RESOLVERS;

use crate::containers::Bundle;

const RESOLV_CONF: &str = "/etc/resolv.conf";
/// The file in which systemd-resolved lists the name servers behind its own, which containers are given instead.
const UPSTREAM_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// Returns the `configured` name servers, the host's, and with `trusts_container` also the container's. This blocks.
pub fn trusted(configured: &[IpAddr], bundle: &Bundle, trusts_container: bool) -> io::Result<Vec<IpAddr>> {
    let mut servers = of_container(bundle)?;
    servers.retain(|_| trusts_container);
    servers
        .extend([RESOLV_CONF, UPSTREAM_RESOLV_CONF].into_iter().flat_map(|file| name_servers(file.as_ref())));
    servers.extend(configured);
    servers.retain(|server| !server.is_loopback());
    servers.sort_unstable();
    servers.dedup();
    Ok(servers)
}

/// Returns the name servers in the container's `resolv.conf` mount, unless a guest may have chosen them.
///
/// Docker and nerdctl make a writable file for each container, in a directory that is named after the container. That file is read
/// before the container's first task, and its name servers are recorded for the later tasks.
fn of_container(bundle: &Bundle) -> io::Result<Vec<IpAddr>> {
    let mount =
        bundle.spec.mounts().iter().flatten().rfind(|mount| mount.destination() == Path::new(RESOLV_CONF));
    let Some((mount, source)) = mount.and_then(|mount| Some((mount, mount.source().as_deref()?))) else {
        return Ok(Vec::new());
    };
    if mount.options().iter().flatten().any(|option| option == "ro") {
        return Ok(name_servers(source));
    }
    // What Smolder keeps for a `--rootfs` container does not last from one task to the next.
    let can_record = !bundle.request.rootfs.is_empty() || bundle.docker.is_some();
    if !can_record || !source.with_file_name("").ends_with(&bundle.task.id) {
        return Ok(Vec::new());
    }
    let record = bundle.rootfs.snapshot_dir.join(RESOLVERS);
    if !record.exists() {
        fs::write(
            &record,
            name_servers(source).iter().map(|server| format!("nameserver {server}\n")).collect::<String>(),
        )?;
    }
    Ok(name_servers(&record))
}

/// A file that is missing, or is not a regular file, lists no name server.
fn name_servers(path: &Path) -> Vec<IpAddr> {
    let mut bytes = Vec::new();
    if path.is_file() {
        let _ = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    }
    let address = |line: &str| {
        line.strip_prefix("nameserver")?.split_whitespace().next()?.split('%').next()?.parse().ok()
    };
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines().filter_map(address).collect()
}
