//! A network that `ctr --cni` sets up between Create and Start.

use smolder_tests::host::with_cni;
use smolder_tests::*;

under_both! {
    fn a_container_keeps_its_addresses_and_connections_across_a_pause(runtime) {
        let _network = with_cni();
        let container = runtime.start("--cni", "exec nc -ll -p 7 -e cat");
        assert_eq!(
            container.exec("cat /sys/class/net/eth0/mtu; (ip route; ip -6 route) | grep via | cut -d' ' -f1-3; until netstat -ltn | grep -q :7; do sleep .1; done").ok(),
            "1400\n10.99.0.0/16 via 10.9.0.1\ndefault via fd00:9::1"
        );
        // During the pause, ARP and neighbour discovery are answered, and data waits until the resume.
        let id = &container.id;
        let script = format!(
            "exec 3<>/dev/tcp/10.9.0.2/7 4<>/dev/tcp/fd00:9::2/7; echo a >&3; echo b >&4; head -1 <&3; head -1 <&4
            ctr task pause {id}; ip neigh flush dev test0; echo c >&3; echo d >&4
            until [ $(ip neigh show dev test0 nud reachable | grep -cE '^(10.9.0.2|fd00:9::2) ') = 2 ]; do sleep .2; done
            ctr task resume {id}; head -1 <&3; head -1 <&4; exec 5<>/dev/tcp/10.9.0.2/7; echo e >&5; head -1 <&5"
        );
        assert_eq!(sh(&script), "a\nb\nc\nd\ne");
    }
}
