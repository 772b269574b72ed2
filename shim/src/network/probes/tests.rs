use std::net::IpAddr;
use std::time::Duration;

use etherparse::{PacketBuilder, TcpHeader};
use tokio::time::Instant;

use super::ledger::{Ledger, Verdict};
use super::segment::Segment;

const NODE: [u8; 4] = [10, 0, 0, 1];
const POD: [u8; 4] = [10, 0, 0, 2];
const PROBE: &str = "> GET /health HTTP/1.1\r\nHost: pod\r\nUser-Agent: kube-probe/1.34\r\n\r\n";
const HOOK: &str = "> GET /stop HTTP/1.1\r\nUser-Agent: kube-lifecycle/1.34\r\n\r\n";
const CURL: &str = "> GET /health HTTP/1.1\r\nUser-Agent: curl/8\r\n\r\n";
const HANDSHAKE: [&str; 3] = [">S", "<SA", ">A"];

/// `>` is from the node and `<` from the pod. Flags follow, or a space and the payload.
fn frame(port: u16, text: &str) -> Vec<u8> {
    let (flags, payload) = text.split_once(' ').unwrap_or((text, ""));
    let (from, to) =
        if flags.starts_with('>') { ((NODE, port), (POD, 80)) } else { ((POD, 80), (NODE, port)) };
    let [syn, fin, rst] = ['S', 'F', 'R'].map(|flag| flags.contains(flag));
    let header = TcpHeader { syn, fin, rst, ack: flags != ">S", ..TcpHeader::new(from.1, to.1, 7, 100) };
    let mut frame = Vec::new();
    let packet = PacketBuilder::ethernet2([1; 6], [2; 6]).ipv4(from.0, to.0, 64).tcp_header(header);
    packet.write(&mut frame, payload.as_bytes()).unwrap();
    frame
}

fn parse(frame: &[u8]) -> Segment<'_> {
    Segment::parse(frame, &[IpAddr::from(NODE)]).unwrap()
}

/// Whether a connection with these segments after its handshake is traffic.
fn awake(ledger: &mut Ledger, rest: &[&str]) -> bool {
    let port = fastrand::u16(1024..);
    let traffic = |text: &&&str| ledger.is_traffic(&parse(&frame(port, text)), Instant::now(), || true);
    HANDSHAKE.iter().chain(rest).filter(traffic).count() > 0
}

/// What becomes of each segment: the reply's flags and first line, with `!` if the guest wakes.
fn asleep(ledger: &mut Ledger, is_kubelets: bool, segments: &[&str]) -> Vec<String> {
    let show = |reply: &[u8]| {
        let tcp = parse(reply).tcp;
        let flags = [(tcp.syn(), "S"), (tcp.fin(), "F"), (tcp.rst(), "R")]
            .map(|(is, flag)| if is { flag } else { "" });
        flags.concat() + str::from_utf8(tcp.payload()).unwrap().get(8..12).unwrap_or_default()
    };
    let take = |text: &&str| match ledger.stand_in(&parse(&frame(99, text)), Instant::now(), || is_kubelets) {
        Verdict::Pass => "!".into(),
        Verdict::Ignore => "-".into(),
        Verdict::Answer(reply) => show(&reply),
        Verdict::Wake(reply) => format!("!{}", show(&reply)),
    };
    segments.iter().map(take).collect()
}

fn healthy() -> Ledger {
    let mut ledger = Ledger::default();
    assert!(!awake(&mut ledger, &[PROBE, "<A", "< HTTP/1.0 200 OK\r\n", "< more", "<F", ">F", "<A"]));
    ledger
}

#[test]
fn probes_that_succeed_are_no_traffic_and_all_else_is() {
    assert!(!awake(&mut healthy(), &["< a server's greeting", ">R"]));
    assert!(!awake(&mut healthy(), &[">F", "<F", ">A"]));
    for rest in
        [&[CURL][..], &[HOOK], &["> \x16\x03"], &[PROBE, "< HTTP/1.1 503 No"], &[PROBE, ">F"], &[PROBE, "<R"]]
    {
        assert!(awake(&mut healthy(), rest), "{rest:?}");
    }
    let (mut ledger, later) = (Ledger::default(), Instant::now() + Duration::from_secs(11));
    assert!(
        !ledger.is_traffic(&parse(&frame(5, ">S")), Instant::now(), || true)
            && ledger.open_until()[0].is_some()
    );
    assert!(ledger.is_traffic(&parse(&frame(5, "< a stream")), later, || true));
}

#[test]
fn only_kubelets_probes_that_last_succeeded_are_answered_for_a_sleeper() {
    assert_eq!(asleep(&mut healthy(), true, &[">S", ">A", PROBE, ">F"]), ["S", "-", "F 200", ""]);
    assert_eq!(asleep(&mut healthy(), true, &[">S", ">A", ">F", ">A"]), ["S", "-", "F", "-"]);
    assert_eq!(asleep(&mut healthy(), false, &[">S"]), ["!"]);
    assert_eq!(asleep(&mut healthy(), true, &[PROBE]), ["!"]);
    assert_eq!(asleep(&mut Ledger::default(), true, &[">S"]), ["!"]);

    let mut ledger = healthy();
    awake(&mut ledger, &[PROBE, "< HTTP/1.1 500 No"]);
    assert_eq!(asleep(&mut ledger, true, &[">S", PROBE]), ["S", "!F 307"]);
}

#[test]
fn a_hook_is_sent_round_again_and_then_waits_for_the_guest() {
    assert_eq!(asleep(&mut healthy(), true, &[">S", HOOK, ">S"]), ["S", "!F 307", "!"]);
}

#[test]
fn a_port_that_kubelet_speaks_tls_to_is_left_to_the_guest() {
    let (mut seen_awake, mut seen_asleep) = (healthy(), healthy());
    awake(&mut seen_awake, &["> \x16\x03"]);
    assert_eq!(asleep(&mut seen_asleep, true, &[">S", "> \x16\x03"]), ["S", "!R"]);
    for mut ledger in [seen_awake, seen_asleep] {
        awake(&mut ledger, &[">F"]);
        assert_eq!(asleep(&mut ledger, true, &[">S"]), ["!"]);
    }
}
