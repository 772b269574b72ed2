//! Tests of the tracker, with made-up TCP segments.

use std::net::IpAddr;
use std::time::Duration;

use etherparse::{PacketBuilder, TcpHeader};
use tokio::time::Instant;

use super::segment::Segment;
use super::tracker::{ProbeTracker, Verdict};

const NODE: [u8; 4] = [10, 0, 0, 1];
const POD: [u8; 4] = [10, 0, 0, 2];
const PROBE: &str = "> GET /health HTTP/1.1\r\nHost: pod\r\nUser-Agent: kube-probe/1.34\r\n\r\n";
const HOOK: &str = "> GET /stop HTTP/1.1\r\nUser-Agent: kube-lifecycle/1.34\r\n\r\n";
const CURL: &str = "> GET /health HTTP/1.1\r\nUser-Agent: curl/8\r\n\r\n";
const HANDSHAKE: [&str; 3] = [">S", "<SA", ">A"];

/// Builds the frame that `text` describes: `>` for a segment from the node or `<` for one from the pod, and then
/// either TCP flags, or a space and the payload. `port` is the node's port.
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

/// Shows the tracker a connection to an awake guest, with the segments `rest` after its handshake. Returns whether
/// any segment counts as traffic.
fn is_traffic(tracker: &mut ProbeTracker, rest: &[&str]) -> bool {
    let port = fastrand::u16(1024..);
    let traffic = |text: &&&str| tracker.observe(&parse(&frame(port, text)), Instant::now(), || true);
    HANDSHAKE.iter().chain(rest).filter(traffic).count() > 0
}

/// Sends `segments` to a suspended guest, and describes each verdict: the reply's flags and HTTP status, `-` if the
/// segment is ignored, and `!` if the guest wakes.
fn verdicts(tracker: &mut ProbeTracker, is_from_kubelet: bool, segments: &[&str]) -> Vec<String> {
    let show = |reply: &[u8]| {
        let tcp = parse(reply).tcp;
        let flags = [(tcp.syn(), "S"), (tcp.fin(), "F"), (tcp.rst(), "R")]
            .map(|(is_set, flag)| if is_set { flag } else { "" });
        flags.concat() + str::from_utf8(tcp.payload()).unwrap().get(8..12).unwrap_or_default()
    };
    let verdict =
        |text: &&str| match tracker.respond(&parse(&frame(99, text)), Instant::now(), || is_from_kubelet) {
            Verdict::Pass => "!".into(),
            Verdict::Ignore => "-".into(),
            Verdict::Answer(reply) => show(&reply),
            Verdict::Wake(reply) => format!("!{}", show(&reply)),
        };
    segments.iter().map(verdict).collect()
}

/// Returns a tracker that has seen one HTTP probe succeed.
fn healthy() -> ProbeTracker {
    let mut tracker = ProbeTracker::default();
    assert!(!is_traffic(&mut tracker, &[PROBE, "<A", "< HTTP/1.0 200 OK\r\n", "< more", "<F", ">F", "<A"]));
    tracker
}

#[test]
fn everything_but_a_successful_probe_is_traffic() {
    assert!(!is_traffic(&mut healthy(), &["< a server's greeting", ">R"]));
    assert!(!is_traffic(&mut healthy(), &[">F", "<F", ">A"]));
    for rest in
        [&[CURL][..], &[HOOK], &["> \x16\x03"], &[PROBE, "< HTTP/1.1 503 No"], &[PROBE, ">F"], &[PROBE, "<R"]]
    {
        assert!(is_traffic(&mut healthy(), rest), "{rest:?}");
    }
    let mut tracker = ProbeTracker::default();
    let later = Instant::now() + Duration::from_secs(11);
    assert!(!tracker.observe(&parse(&frame(5, ">S")), Instant::now(), || true));
    assert!(tracker.deadlines().guest.is_some());
    assert!(tracker.observe(&parse(&frame(5, "< a stream")), later, || true));
}

#[test]
fn only_kubelets_probes_that_last_succeeded_are_answered_for_a_suspended_guest() {
    assert_eq!(verdicts(&mut healthy(), true, &[">S", ">A", PROBE, ">F"]), ["S", "-", "F 200", ""]);
    assert_eq!(verdicts(&mut healthy(), true, &[">S", ">A", ">F", ">A"]), ["S", "-", "F", "-"]);
    assert_eq!(verdicts(&mut healthy(), false, &[">S"]), ["!"]);
    assert_eq!(verdicts(&mut healthy(), true, &[PROBE]), ["!"]);
    assert_eq!(verdicts(&mut ProbeTracker::default(), true, &[">S"]), ["!"]);

    let mut tracker = healthy();
    is_traffic(&mut tracker, &[PROBE, "< HTTP/1.1 500 No"]);
    assert_eq!(verdicts(&mut tracker, true, &[">S", PROBE]), ["S", "!F 307"]);
}

#[test]
fn the_responder_acknowledges_the_end_of_a_probe_that_the_guest_has_answered() {
    let mut tracker = ProbeTracker::default();
    for text in HANDSHAKE.iter().chain(&[PROBE, "< HTTP/1.0 200 OK\r\n", "<F"]) {
        tracker.observe(&parse(&frame(99, text)), Instant::now(), || true);
    }
    assert_eq!(verdicts(&mut tracker, true, &[">A", ">F"]), ["-", ""]);
}

#[test]
fn a_lifecycle_hook_is_redirected_and_then_waits_for_the_guest() {
    assert_eq!(verdicts(&mut healthy(), true, &[">S", HOOK, ">S"]), ["S", "!F 307", "!"]);
}

#[test]
fn a_port_that_kubelet_speaks_tls_to_is_left_to_the_guest() {
    let mut seen_awake = healthy();
    let mut seen_suspended = healthy();
    is_traffic(&mut seen_awake, &["> \x16\x03"]);
    assert_eq!(verdicts(&mut seen_suspended, true, &[">S", "> \x16\x03"]), ["S", "!R"]);
    for mut tracker in [seen_awake, seen_suspended] {
        is_traffic(&mut tracker, &[">F"]);
        assert_eq!(verdicts(&mut tracker, true, &[">S"]), ["!"]);
    }
}
