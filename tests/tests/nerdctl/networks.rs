//! Networks. All traffic stays in the lab.

scenarios! {
    none: "once 'ls /sys/class/net; ip route | wc -l'" => "lo\n0";
    address_routes_and_dns: r#"NET=bridge once 'ip -o -4 addr | awk "{print \$2, \$4}"; ip route | cut -d" " -f1-3; cat /sys/class/net/eth0/address
        grep nameserver /etc/resolv.conf; grep -c far /etc/hosts; ping -qc1 10.4.0.1 >/dev/null' \
        --ip 10.4.0.77 --mac-address 02:00:00:00:00:77 --dns 10.4.0.1 --add-host far:10.4.0.9"#
        => "lo 127.0.0.1/8\neth0 10.4.0.77/24\ndefault via 10.4.0.1\n10.4.0.0/24 dev eth0\n02:00:00:00:00:77\nnameserver 10.4.0.1\n1";
    a_published_port: "NET=bridge start 'echo page > /tmp/index.html; exec httpd -f -h /tmp' -p 127.0.0.1:8080:80 --log-driver none
        await curl -f 127.0.0.1:8080; quietly pause box; quietly unpause box; curl -sf 127.0.0.1:8080" => "page";
    two_networks_with_ipv6_and_an_mtu: r#"later nerdctl network rm six
        quietly network create six --ipv6 --subnet fd00:6::/64 --subnet 10.6.0.0/24 -o mtu=1300
        NET=six once 'cd /sys/class/net; ls; cat eth0/mtu eth1/mtu; ip -6 route | grep -o "fd00:6::/64 dev eth0"; ip route | grep -c default
            for peer in fd00:6::1 10.6.0.1 10.4.0.1; do ping -qc1 $peer | grep -o "1 packets received"; done' --network bridge"#
        => "eth0\neth1\nlo\n1300\n1500\nfd00:6::/64 dev eth0\n2\n1 packets received\n1 packets received\n1 packets received";
    compose_with_a_peer_that_comes_later: r#"cat > compose.yml <<YAML
name: pair
services:
  client:
    {image: $BUSYBOX, runtime: $RUNTIME, volumes: [".:/w"], logging: {driver: none},
     command: [sh, -c, "until grep -q server /etc/hosts && wget -q http://server/etc/group -O /w/got; do sleep 1; done"]}
  server:
    {image: $BUSYBOX, runtime: $RUNTIME, depends_on: [client], logging: {driver: none}, stop_signal: SIGKILL, command: [httpd, -f]}
YAML
        later nerdctl compose down; quietly compose up -d; await grep root got; head -1 got"# => "root:x:0:";
}
