//! Looks for firewall rules in a pod's network namespace on the host.
//!
//! The CNI plugins of service meshes put rules there that send the pod's traffic through a proxy. A guest's frames go
//! straight from its tap to the pod's interface and never meet those rules, so such a pod must not run.

use std::{fs, io};

use smolder_netlink::Socket;

use crate::error::{Context, Error, Result};
use crate::host::Host;

/// `NFT_MSG_GETRULE`, in the subsystem `NFNL_SUBSYS_NFTABLES`.
const GET_RULE: u16 = 10 << 8 | 7;
/// The kernel's `nfgenmsg`, in which zeros select every address family.
const ALL_FAMILIES: [u8; 4] = [0; 4];

/// Fails if the sandbox's network namespace has any rule of nftables, or any table of the older iptables.
pub async fn refuse_rules(host: &Host) -> Result<()> {
    let has_rules = || Ok(has_legacy_tables() || has_nftables_rules()?);
    if host.in_network(has_rules).await.context("read the pod's firewall rules")? {
        return Err(Error::Unsupported(
            "firewall rules that a CNI plugin has put in the pod's network namespace, since the guest's traffic would \
             bypass them; have the service mesh use an init container instead"
                .into(),
        ));
    }
    Ok(())
}

fn has_legacy_tables() -> bool {
    let lists = ["/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"];
    lists.into_iter().any(|list| fs::read(list).is_ok_and(|names| !names.is_empty()))
}

fn has_nftables_rules() -> io::Result<bool> {
    match Socket::netfilter().and_then(|socket| socket.dump_with(GET_RULE, &ALL_FAMILIES)) {
        // These errors mean that the kernel has no nftables.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(false),
        rules => Ok(!rules?.is_empty()),
    }
}
