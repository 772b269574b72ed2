//! Networks. All traffic stays in the lab.

scenarios! {
    a_published_port: "NET=bridge start 'echo page > /tmp/index.html; exec httpd -f -h /tmp' -p 127.0.0.1:8080:80
        await curl -f 127.0.0.1:8080; quietly pause box; quietly unpause box; curl -sf 127.0.0.1:8080" => "page";
    three_networks: r#"for n in 1 2 3; do later docker network rm n$n; quietly network create n$n --subnet 10.6.$n.0/24; done
        NET=n1 once 'ls /sys/class/net | xargs; for n in 1 2 3; do ping -qc1 10.6.$n.1 | grep -c "1 packets received"; done | xargs' --network n2 --network n3"#
        => "eth0 eth1 eth2 lo\n1 1 1";
    names_resolve_beside_a_server_on_port_53: r#"later docker network rm named; quietly network create named --subnet 10.6.1.0/24; NET=named
        start 'httpd -p 53; exec sleep infinity' --ip 10.6.1.9 --network-alias other
        inside 'nslookup -type=a other | grep -o 10.6.1.9; wget -qO- http://box:53/etc/group | head -1'"# => "10.6.1.9\nroot:x:0:";
    other_names_are_forwarded: r#"later docker network rm named; quietly network create named --subnet 10.6.1.0/24; NET=named
        cat > server.py <<'PY'
import socket
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(("10.6.1.1", 53))
open("up", "w")
while True:
    query, client = server.recvfrom(999)
    question = query[12:query.index(0, 12) + 5]
    server.sendto(query[:2] + bytes.fromhex("81800001000100000000") + question + bytes.fromhex("c00c000100010000003c00040a060707"), client)
PY
        python3 server.py & later "kill $!"; await ls up
        idle --dns 10.6.1.1; inside 'nslookup -type=a far.invalid | grep -o 10.6.7.7'"# => "10.6.7.7";
    compose_services_find_each_other: r#"cat > compose.yml <<YAML
name: pair
services:
  client:
    {image: $BUSYBOX, runtime: $RUNTIME, volumes: [".:/w"], stop_signal: SIGKILL,
     command: [sh, -c, "until wget -q http://server/etc/group -O /w/got; do sleep 1; done"]}
  server: {image: $BUSYBOX, runtime: $RUNTIME, depends_on: [client], stop_signal: SIGKILL, command: [httpd, -f]}
YAML
        later docker compose down; quietly compose up -d; await grep root got; head -1 got"# => "root:x:0:";
}
