//! A network that `ctr --cni` sets up between Create and Start.

use std::fs;

use smolder_tests::host::Undo;
use smolder_tests::*;

const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "test", "plugins": [{
    "type": "bridge", "bridge": "test0", "isGateway": true, "mtu": 1400,
    "ipam": {"type": "host-local", "dataDir": "/run/test-addresses",
        "ranges": [[{"subnet": "10.9.0.0/24"}], [{"subnet": "fd00:9::/64"}]],
        "routes": [{"dst": "10.99.0.0/16"}, {"dst": "::/0"}]}}]}"#;

fn with_network() -> Undo {
    sh("mkdir -p /etc/cni/net.d /opt/cni; ln -s /usr/lib/cni /opt/cni/bin");
    fs::write("/etc/cni/net.d/0-test.conflist", NETWORK).unwrap();
    Undo("rm -r /etc/cni/net.d/0-test.conflist /opt/cni /run/test-addresses; ip link del test0".into())
}

under_both! {
    fn a_container_keeps_its_addresses_and_connections_across_a_pause(runtime) {
        let _network = with_network();
        let container = runtime.start("--cni", "exec nc -ll -p 7 -e cat");
        assert_eq!(
            container.exec("cat /sys/class/net/eth0/mtu; (ip route; ip -6 route) | grep via | cut -d' ' -f1-3; until netstat -ltn | grep -q :7; do sleep .1; done").ok(),
            "1400\n10.99.0.0/16 via 10.9.0.1\ndefault via fd00:9::1"
        );
        // Who asks for its address during the pause is answered, and what is sent arrives afterwards.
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
