//! Looks for firewall rules in a pod's network namespace on the host.
//!
//! The CNI plugins of service meshes put rules there that send the pod's traffic through a proxy. A guest's frames go
//! straight from its tap to the pod's interface and never meet those rules, so such a pod must not run. An ambient mesh
//! adds its rules to pods that already run, and Smolder then ends the pod.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use smolder_netlink::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::Instant;

use crate::error::{Context, Error, Result};
use crate::host::{Host, awaitable, count_iptables_rules};

/// `NFT_MSG_GETRULE`, in the subsystem `NFNL_SUBSYS_NFTABLES`.
const GET_RULE: u16 = 10 << 8 | 7;
/// The kernel's `nfgenmsg`, in which zeros select every address family.
const ALL_FAMILIES: [u8; 4] = [0; 4];
/// `NFNLGRP_NFTABLES`, the multicast group in which the kernel announces each change to nftables.
const NFTABLES_GROUP: u32 = 7;
/// The kernel announces no change to the older iptables, so their tables are listed this often while the guest runs.
const LEGACY_CHECK_INTERVAL: Duration = Duration::from_secs(10);
const BYPASSED_RULES: &str = "firewall rules that a CNI plugin has put in the pod's network namespace, since the guest's traffic \
    would bypass them; have the service mesh use an init container instead";

/// Notices the rules of nftables and of the older iptables in a sandbox's network namespace.
pub struct FirewallWatch {
    /// A process in the namespace.
    pid: u32,
    /// An IPv4 socket and an IPv6 socket in the namespace, through which the older iptables are read. A kernel may lack IPv6.
    legacy_sockets: [Option<OwnedFd>; 2],
    /// This is `None` if the kernel has no nftables.
    nftables: Option<Nftables>,
    next_legacy_check: Instant,
}

struct Nftables {
    queries: Socket,
    announcements: AsyncFd<OwnedFd>,
}

impl FirewallWatch {
    /// Fails if the namespace has rules already.
    pub async fn start(host: &Host) -> Result<Self> {
        const ACTION: &str = "read the pod's firewall rules";
        let open = || {
            let socket = |family| socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok();
            Ok((open_nftables()?, [AddressFamily::INET, AddressFamily::INET6].map(socket)))
        };
        let (nftables, legacy_sockets) = host.in_network(open).await.context(ACTION)?;
        let nftables = match nftables {
            Some((queries, announcements)) => {
                Some(Nftables { queries, announcements: awaitable(announcements).context(ACTION)? })
            }
            None => None,
        };
        let watch = Self {
            pid: host.placeholder.pid,
            legacy_sockets,
            nftables,
            next_legacy_check: Instant::now() + LEGACY_CHECK_INTERVAL,
        };
        if watch.has_rules().context(ACTION)? {
            Err(Error::Unsupported(BYPASSED_RULES.into()))
        } else {
            Ok(watch)
        }
    }

    /// Waits until the namespace has rules, and returns why the pod must end. Nothing is missed if the future is dropped.
    pub async fn rules_added(&mut self, is_running: bool) -> String {
        loop {
            tokio::select! {
                () = Nftables::changed(self.nftables.as_ref()) => {}
                () = tokio::time::sleep_until(self.next_legacy_check), if is_running => {
                    self.next_legacy_check = Instant::now() + LEGACY_CHECK_INTERVAL;
                }
            }
            match self.has_rules() {
                Ok(true) => return Error::Unsupported(BYPASSED_RULES.into()).to_string(),
                Ok(false) => {}
                Err(error) => tracing::warn!("cannot read the pod's firewall rules: {error}"),
            }
        }
    }

    fn has_rules(&self) -> io::Result<bool> {
        let families = [("ip_tables_names", libc::IPPROTO_IP), ("ip6_tables_names", libc::IPPROTO_IPV6)];
        for ((list, level), socket) in families.into_iter().zip(&self.legacy_sockets) {
            let Some(socket) = socket else { continue };
            // Merely listing a table's rules creates the table, so an empty table does not count.
            for table in
                fs::read_to_string(format!("/proc/{}/net/{list}", self.pid)).unwrap_or_default().lines()
            {
                if count_iptables_rules(socket.as_fd(), level, table)? > 0 {
                    return Ok(true);
                }
            }
        }
        self.nftables.as_ref().map_or(Ok(false), |nftables| has_nftables_rules(&nftables.queries))
    }
}

impl Nftables {
    /// Waits for an announcement. A failed read counts as one, since it means that announcements have been dropped.
    async fn changed(nftables: Option<&Self>) {
        let Some(Self { announcements, .. }) = nftables else { return std::future::pending().await };
        let _ = announcements
            .async_io(Interest::READABLE, |socket| Ok(rustix::io::read(socket, &mut [0])?))
            .await;
    }
}

/// Opens a socket for queries and one for announcements, in this thread's network namespace.
fn open_nftables() -> io::Result<Option<(Socket, OwnedFd)>> {
    let open = || -> io::Result<_> {
        let queries = Socket::netfilter()?;
        has_nftables_rules(&queries)?;
        Ok((queries, Socket::netfilter()?.subscribe(NFTABLES_GROUP)?))
    };
    match open() {
        // These errors mean that the kernel has no nftables.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EPROTONOSUPPORT | libc::EINVAL)) => Ok(None),
        sockets => sockets.map(Some),
    }
}

fn has_nftables_rules(socket: &Socket) -> io::Result<bool> {
    Ok(!socket.dump_with(GET_RULE, &ALL_FAMILIES)?.is_empty())
}
