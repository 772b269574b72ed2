//! Finds the TCP connections between the guest and its peers, in all of the containers' network namespaces.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::time::Duration;

/// The states in which one end may be waiting for the other's data: ESTABLISHED, SYN_SENT and CLOSE_WAIT.
const OPEN_STATES: [&str; 3] = ["01", "02", "08"];
/// The code of the retransmission timer, and the separator that follows it.
const RETRANSMISSION_TIMER: &str = "01:";
/// The unit of the tables' times.
const TICK: Duration = Duration::from_millis(10);
/// What comes before an IPv4 address in the table of IPv6 sockets.
const IPV4_MAPPED_PREFIX: &str = "0000000000000000FFFF0000";

/// The connections whose other end is outside the guest.
#[derive(Debug, Default, PartialEq)]
pub struct Peers {
    pub count: usize,
    /// The time until the kernel next sends a segment again.
    pub next_retransmission: Option<Duration>,
}

/// One row of `/proc/net/tcp`.
struct Socket<'a> {
    local: &'a str,
    remote: &'a str,
    is_open: bool,
    retransmits_in: Option<Duration>,
}

impl<'a> Socket<'a> {
    fn parse(row: &'a str) -> Option<Self> {
        let fields: Vec<_> = row.split_whitespace().take(6).collect();
        let [_, local, remote, state, _, timer] = fields[..] else { return None };
        let address = |text: &'a str| text.strip_prefix(IPV4_MAPPED_PREFIX).unwrap_or(text);
        let ticks =
            timer.strip_prefix(RETRANSMISSION_TIMER).and_then(|hex| u32::from_str_radix(hex, 16).ok());
        Some(Self {
            local: address(local),
            remote: address(remote),
            // A socket that is closing may still have data to send again.
            is_open: OPEN_STATES.contains(&state) || ticks.is_some(),
            retransmits_in: ticks.map(|ticks| TICK * ticks),
        })
    }

    fn is_on_loopback(&self) -> bool {
        let (address, _) = self.remote.split_once(':').unwrap_or_default();
        (address.len() == 8 && address.ends_with("7F")) || address == "00000000000000000000000001000000"
    }
}

impl Peers {
    /// Reads the tables of each network namespace that one of the processes is in.
    pub fn of(pids: &[u32]) -> Self {
        let mut namespaces = BTreeSet::new();
        let mut tables = String::new();
        for pid in pids {
            if fs::read_link(format!("/proc/{pid}/ns/net"))
                .is_ok_and(|namespace| namespaces.insert(namespace))
            {
                for table in ["tcp", "tcp6"] {
                    tables += &fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
                }
            }
        }
        Self::parse(&tables)
    }

    fn parse(tables: &str) -> Self {
        let sockets: Vec<_> = tables.lines().filter_map(Socket::parse).collect();
        let ends: HashSet<_> = sockets.iter().map(|socket| (socket.local, socket.remote)).collect();
        let has_peer = |socket: &&Socket| {
            socket.is_open && !socket.is_on_loopback() && !ends.contains(&(socket.remote, socket.local))
        };
        let with_peers = sockets.iter().filter(has_peer);
        Self {
            count: with_peers.clone().count(),
            next_retransmission: with_peers.filter_map(|socket| socket.retransmits_in).min(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WITHOUT_PEERS: &str = "\
  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt   uid  timeout inode
   0: 00000000:0050 00000000:0000 0A 00000000:00000000 00:00000000 00000000     0        0 1
   1: 0100007F:0050 0100007F:9C40 08 00000000:00000000 00:00000000 00000000     0        0 2
   2: 0200090A:0050 0100090A:9C41 06 00000000:00000000 03:00001000 00000000     0        0 0
   3: 020011AC:9C42 030011AC:1538 01 00000000:00000000 01:00000005 00000000     0        0 3
   0: 0000000000000000FFFF0000030011AC:1538 0000000000000000FFFF0000020011AC:9C42 01 0:0 00:00000000 0
";

    #[test]
    fn only_an_open_connection_that_leaves_the_guest_has_a_peer() {
        assert_eq!(Peers::parse(WITHOUT_PEERS), Peers::default());
        let tables = format!(
            "{WITHOUT_PEERS}\
             4: 0200090A:0050 0100090A:9C43 01 00000000:00000000 02:00000001 00000000\n\
             5: 0200090A:9C44 0100090A:01BB 02 00000001:00000000 01:00000064 00000000\n"
        );
        assert_eq!(
            Peers::parse(&tables),
            Peers { count: 2, next_retransmission: Some(Duration::from_secs(1)) }
        );
    }
}
