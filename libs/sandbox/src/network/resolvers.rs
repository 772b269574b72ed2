//! Finds the name servers whose answers the egress filter trusts.

use std::fs;
use std::io;
use std::net::IpAddr;
use std::path::Path;

use smolder_config::name_servers::{self, RESOLV_CONF};
use smolder_store::layout::snapshot::RESOLVERS;

use crate::containers::Bundle;

/// Returns the `configured` name servers, the host's, and with `trusts_container` also the container's. This blocks.
pub fn trusted(configured: &[IpAddr], bundle: &Bundle, trusts_container: bool) -> io::Result<Vec<IpAddr>> {
    let mut servers = of_container(bundle)?;
    servers.retain(|_| trusts_container);
    servers.extend(name_servers::of_host());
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
        return Ok(name_servers::in_file(source));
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
            name_servers::in_file(source)
                .iter()
                .map(|server| format!("nameserver {server}\n"))
                .collect::<String>(),
        )?;
    }
    Ok(name_servers::in_file(&record))
}
