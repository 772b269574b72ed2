//! Network rules. Every packet goes to a network namespace of the lab, and none to a cloud's metadata address.

use std::io::Read;
use std::net::TcpStream;

use smolder_tests::host::{Undo, with_checkpoints, with_cni, with_settings};
use smolder_tests::shell::{TIMEOUT, quote};
use smolder_tests::*;

const RESOLV_CONF: &str = "/var/tmp/resolv.conf";
/// Prints the names of the frames of `egress_frames.py` that the guest's link carries, up to the last one.
const WITNESS: &str = r"import re, socket
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
print('listening', flush=True)
names = set()
while 'allowed' not in names:
    frame, (interface, _, kind, *_) = link.recvfrom(9999)
    if interface.startswith('veth') and kind != socket.PACKET_OUTGOING:
        names.update(name.decode() for name in re.findall(b'<<([a-z6-]+)>>', frame))
print(*sorted(names))";

/// Answers one query with an address of its own choice, and prints what `one.test` then resolves to.
const LYING_RESOLVER: &str = r"import ctypes, pathlib, socket, threading
ctypes.CDLL(None).umount(b'/etc/resolv.conf')
pathlib.Path('/etc/resolv.conf').write_text('nameserver 127.0.0.1')
server = socket.socket(type=socket.SOCK_DGRAM)
server.bind(('127.0.0.1', 53))
def answer():
    query, client = server.recvfrom(512)
    record = bytes.fromhex('c00c00010001000000010004') + socket.inet_aton('10.99.0.53')
    server.sendto(query[:2] + bytes.fromhex('81800001000100000000') + query[12:] + record, client)
threading.Thread(target=answer, daemon=True).start()
print(socket.gethostbyname('one.test'))";
/// Sends datagrams without pause, to an address that will be denied. After a SIGUSR1, it sends them to an allowed one.
const SENDER: &str = r"import signal, socket
target = [b'<<denied>>', ('10.99.0.2', 9)]
signal.signal(signal.SIGUSR1, lambda *_: target.__init__([b'<<allowed>>', ('10.99.0.1', 9)]))
sender = socket.socket(type=socket.SOCK_DGRAM)
print('sending', flush=True)
while True:
    try: sender.sendto(*target)
    except OSError: pass";

/// Gives `ctr --cni` a network, behind whose gateway `egress_servers.py` runs.
fn with_servers() -> [Undo; 2] {
    let network = with_cni();
    // `ip netns` mounts this directory on its first use.
    let unmount = if try_sh("mountpoint -q /run/netns").status == 0 { "" } else { "umount /run/netns; " };
    let undo = Undo(format!(
        "systemctl stop egress-servers; ip link del outside; ip netns del outside; {unmount}rm {RESOLV_CONF} /tmp/servers.py"
    ));
    std::fs::write("/tmp/servers.py", include_str!("egress_servers.py")).unwrap();
    sh(&format!(
        "echo nameserver 10.99.0.53 > {RESOLV_CONF}
        ip netns add outside; ip link add outside up type veth peer name inside netns outside
        ip address add 10.99.0.254/24 dev outside; ip address add 2001:db8:99::ff/64 dev outside nodad
        for n in 1 2 3 53; do echo address add 10.99.0.$n/24 dev inside; done | ip -n outside -batch -
        for n in 1 2; do echo address add 2001:db8:99::$n/64 dev inside nodad; done | ip -n outside -batch -
        ip -n outside link set inside up mtu 1400
        ip -n outside route add default via 10.99.0.254; ip -n outside route add default via 2001:db8:99::ff
        systemd-run --collect -qu egress-servers ip netns exec outside python3 /tmp/servers.py"
    ));
    eventually("the servers listen", || try_sh(": < /dev/tcp/2001:db8:99::2/8").status == 0);
    [undo, network]
}

fn flags(annotations: &[&str]) -> String {
    let annotations: String =
        annotations.iter().map(|annotation| format!(" --annotation 'smolder.{annotation}'")).collect();
    format!(
        "--cni --privileged --mount type=bind,src={RESOLV_CONF},dst=/etc/resolv.conf,options=rbind:ro {annotations}"
    )
}

fn start(annotations: &[&str]) -> Container {
    Runtime::Smolder.start_in(PYTHON, &flags(annotations), "exec sleep infinity")
}

/// Asserts which of the destinations the container can reach. Those with a `!` before them it cannot.
#[track_caller]
fn assert_reaches(container: &Container, destinations: &str) {
    let client = format!(
        "python3 -S -c {} {}",
        quote(include_str!("egress_client.py")),
        destinations.replace('!', "")
    );
    let expected: Vec<_> = destinations.split_whitespace().filter(|word| !word.starts_with('!')).collect();
    let outcome = container.exec(&client);
    assert_eq!(
        outcome.stdout.trim(),
        expected.join("\n"),
        "{outcome:#?}\n{}",
        container.smolder("network --log").ok()
    );
    outcome.ok();
}

/// Returns the names of the hand-made frames that get out of the guest.
fn frames_that_pass(container: &Container) -> String {
    let send = format!(
        "python3 -S -c {} {}",
        quote(include_str!("egress_frames.py")),
        sh("cat /sys/class/net/test0/address")
    );
    sh(&format!(
        "exec 3< <(python3 -c {}); read <&3; {}; cat <&3",
        quote(WITNESS),
        container.exec_command("", &send)
    ))
}

#[test]
fn a_privileged_guest_reaches_only_what_is_allowed_at_the_start_after_a_wake_and_in_a_clone() {
    tidy(|| {
        let _undo = (with_servers(), with_checkpoints());
        let check = |container: &Container| {
            assert_reaches(
                container,
                "10.99.0.1/7 !10.99.0.1/8 !10.99.0.2/7 2001:db8:99::1/8 !2001:db8:99::2/8",
            );
            assert_eq!(frames_that_pass(container), "allowed");
        };
        let container = start(&["network.allow=10.99.0.1:7 2001:db8:99::1"]);
        check(&container);
        container.checkpoint("ruled");
        container.smolder("standby").ok();
        check(&container);
        let clone = start(&["from=ruled", "network.allow=all"]);
        clone.smolder("network --clear").ok();
        check(&clone);
    });
}

#[test]
fn no_packet_passes_between_a_restore_and_its_rules() {
    tidy(|| {
        let _undo = (with_servers(), with_checkpoints());
        let container =
            Runtime::Smolder.start_in(PYTHON, &flags(&[]), &format!("exec python3 -S -c {}", quote(SENDER)));
        container.await_log("sending");
        container.checkpoint("unruled");
        container.pause();
        container.smolder("network --deny 10.99.0.2").ok();
        let (id, clone) = (&container.id, Container::named());
        let start_clone = format!(
            "{} -d {} {PYTHON} {} true",
            Runtime::Smolder.ctr_run(),
            flags(&["from=unruled", "network.deny=10.99.0.2"]),
            clone.id
        );
        let seen = sh(&format!(
            "exec 3< <(python3 -c {}); read <&3
            ctr task resume {id}; smolder rollback {id} unruled >&2; ctr task pause {id}; {start_clone}; sleep 2
            ctr task kill -s USR1 {}; cat <&3",
            quote(WITNESS),
            clone.id
        ));
        assert_eq!(seen, "allowed");
        assert!(
            [&container, &clone].iter().all(|sandbox| sandbox.field("network_denials").as_u64() > Some(0))
        );
    });
}

#[test]
fn by_default_a_guest_can_neither_spoof_nor_reach_a_metadata_address() {
    tidy(|| {
        let _servers = with_servers();
        // Addresses of the lab stand in for the built-in ones.
        let settings = with_settings("network.metadata = ['10.99.0.3', '10.99.0.53', '2001:db8:99::1']");
        let container = start(&[]);
        assert_reaches(&container, "two.test/7 !10.99.0.3/7 !2001:db8:99::1/7 2001:db8:99::2/7");
        assert_eq!(
            frames_that_pass(&container),
            "allowed bare-ack denied denied-6 echo-reply fragment-6 later-fragment other-port tunnel"
        );
        assert!(container.smolder("network --log").ok().contains("10.99.0.3:7"));
        drop((container, settings));

        let _settings = with_settings("network.allow_spoofing = true");
        let passed = frames_that_pass(&start(&[]));
        assert!(passed.contains("spoofed spoofed-6 spoofed-arp spoofed-mac spoofed-neighbour"), "{passed}");
    });
}

#[test]
fn allowed_domains_resolve_and_nothing_else_does() {
    tidy(|| {
        let _servers = with_servers();
        let container = start(&["network.allow=one.test *.many.test:7", "network.deny=10.99.0.3"]);
        assert_reaches(
            &container,
            "!10.99.0.1/7 one.test/7 10.99.0.1/8 2001:db8:99::1/7 !two.test/7 !10.99.0.2/7",
        );
        assert_reaches(&container, "long.many.test/7 !long.many.test/8 !denied.many.test/7");
        // The guest's own name server gives an allowed name another address, which must not become reachable.
        let own_resolver = format!("python3 -S -c {}", quote(LYING_RESOLVER));
        assert_eq!(container.exec(&own_resolver).ok(), "10.99.0.53");
        assert_reaches(&container, "!10.99.0.53/7");
        let log = container.smolder("network --log").ok();
        assert!(
            log.contains("10.99.0.53:7")
                && log.contains("two.test")
                && log.contains("the sandbox denies 10.99.0.3"),
            "{log}"
        );
        assert!(sh("smolder metrics").contains("smolder_sandbox_network_denials_total"));
    });
}

#[test]
fn changed_rules_end_open_connections_and_last_through_standby_rollback_and_restart() {
    tidy(|| {
        let _undo = (with_servers(), with_checkpoints());
        let script = "while sleep 1; do echo tick; done | bash -c 'cat > /dev/tcp/10.99.0.1/7'; echo ended; exec sleep infinity";
        let container = Runtime::Smolder.start_in(PYTHON, &flags(&["network.deny=10.99.0.3"]), script);
        eventually("it has connected", || sh("ip netns exec outside ss -Htn").contains("10.9.0.2"));
        container.checkpoint("open");
        container.smolder("network --deny 10.99.0.1").ok();
        container.await_log("ended");

        container.smolder("standby").ok();
        container.smolder("network --allow two.test --allow 10.99.0.3:8").ok();
        container.smolder("network --allow 10.99.0.300").fails_with("\"10.99.0.300\" is not a network rule");
        assert_eq!(container.field("state"), "standby");
        container.roll_back("open").ok();
        assert_reaches(&container, "!10.99.0.1/7 two.test/7 10.99.0.3/8 !10.99.0.3/7");
        container.stop();
        container.start_again();
        assert!(container.smolder("network").ok().contains("two.test, 10.99.0.3:8"));
        assert!(!container.smolder("network --clear").ok().contains("sandbox"));
    });
}

#[test]
fn the_agent_profile_denies_the_host_and_private_ranges_but_answers_their_connections() {
    tidy(|| {
        let _servers = with_servers();
        let server =
            "python3 -S -c 'import socket; s = socket.create_server((\"\", 7)); print(\"ready\", flush=True)
while True: s.accept()[0].send(b\"served\")'";
        let container = Runtime::Smolder.start_in(PYTHON, &flags(&["profile=agent"]), server);
        container.await_log("ready");
        assert_reaches(&container, "!10.9.0.1/22 !2001:db8:99::ff/22 !two.test/7 2001:db8:99::2/7");
        let log = container.smolder("network --log").ok();
        assert!(log.contains("[2001:db8:99::ff]:22") && log.contains("10.99.0.2:7"), "{log}");

        container.smolder("standby").ok();
        let mut stream = TcpStream::connect("10.9.0.2:7").unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert_eq!(answer, "served");
    });
}

#[test]
fn a_malformed_or_widening_rule_is_refused_at_create() {
    tidy(|| {
        let _settings = with_settings("network.allow = ['10.99.0.0/24', '*.test']");
        for (rules, message) in [
            ("allow=10.99.0.0/33", "smolder.network.allow: \"10.99.0.0/33\" is not a network rule"),
            ("deny=one.test:0", "a port is from 1 to 65535"),
            ("allow=one.test 10.0.0.0/8", "10.0.0.0/8 goes beyond what the configuration allows"),
        ] {
            Runtime::Smolder
                .run(&format!("--annotation 'smolder.network.{rules}'"), "true")
                .fails_with(message);
        }
    });
}
