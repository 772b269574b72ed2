//! Tests of the filter's decisions. No frame here reaches a network.

use std::net::{IpAddr, SocketAddr};

use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep};
use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, Record, RecordType};
use smolder_config::{NetworkConfig, NetworkRules};

use crate::*;

const MAC: [u8; 6] = [2, 0, 0, 0, 0, 2];
const GUEST: [&str; 2] = ["10.9.0.2", "2001:db8:9::2"];
const RESOLVER: &str = "10.9.0.1";
const PUBLIC_HOST_ADDRESS: &str = "203.0.113.1";

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn set(source: Source, allow: &str, deny: &str) -> RuleSet {
    RuleSet { source, rules: NetworkRules { allow: allow.parse().unwrap(), deny: deny.parse().unwrap() } }
}

fn policy(sets: Vec<RuleSet>) -> Policy {
    Policy { metadata: vec![ip("192.0.2.254")], allows_spoofing: false, sets }
}

fn filter_with(sets: Vec<RuleSet>) -> Filter {
    let addresses = ["10.9.0.2/24", "2001:db8:9::2/64"].map(|address| address.parse().unwrap()).into();
    let is_host = Box::new(|address| [RESOLVER, PUBLIC_HOST_ADDRESS].map(ip).contains(&address));
    Filter::new(policy(sets), Surroundings { addresses, resolvers: vec![ip(RESOLVER)], is_host })
}

fn filter(allow: &str, deny: &str) -> Filter {
    filter_with(vec![set(Source::Sandbox, allow, deny)])
}

fn between(source: IpAddr, destination: IpAddr) -> PacketBuilderStep<IpHeaders> {
    let ethernet = PacketBuilder::ethernet2(MAC, [2, 0, 0, 0, 0, 1]);
    match (source, destination) {
        (IpAddr::V4(from), IpAddr::V4(to)) => ethernet.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => ethernet.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!(),
    }
}

fn to(destination: IpAddr) -> PacketBuilderStep<IpHeaders> {
    between(ip(GUEST[usize::from(destination.is_ipv6())]), destination)
}

macro_rules! frame {
    ($builder:expr, $payload:expr) => {{
        let mut frame = Vec::new();
        $builder.write(&mut frame, $payload).unwrap();
        frame
    }};
}

fn allows(filter: &mut Filter, frame: &[u8]) -> bool {
    filter.check_frame(MAC, frame) == Verdict::Allow
}

/// Asserts which of the destinations the guest can connect to. Those with a `!` before them it cannot.
#[track_caller]
fn assert_reaches(filter: &mut Filter, destinations: &str) {
    for word in destinations.split_whitespace() {
        let destination: SocketAddr = word.trim_start_matches('!').parse().unwrap();
        let syn = frame!(to(destination.ip()).tcp(4000, destination.port(), 1, 1).syn(), &[]);
        assert_eq!(allows(filter, &syn), !word.starts_with('!'), "{word}");
    }
}

fn message(name: &str, addresses: &[&str]) -> Vec<u8> {
    let name = Name::from_ascii(name).unwrap();
    let kind = if addresses.is_empty() { MessageType::Query } else { MessageType::Response };
    let mut message = Message::new(7, kind, OpCode::Query);
    message.add_query(Query::query(name.clone(), RecordType::A));
    message.add_answers(
        addresses.iter().map(|address| Record::from_rdata(name.clone(), 1, RData::from(ip(address)))),
    );
    message.to_vec().unwrap()
}

fn resolves(filter: &mut Filter, server: &str, name: &str) -> bool {
    allows(filter, &frame!(to(ip(server)).udp(4000, 53), &message(name, &[])))
}

fn answer(filter: &mut Filter, server: &str, name: &str, addresses: &[&str]) {
    filter.read_answer_frame(&frame!(
        between(ip(server), ip(GUEST[0])).udp(53, 4000),
        &message(name, addresses)
    ));
}

#[test]
fn the_built_in_list_has_the_clouds_addresses_and_none_that_a_cni_uses() {
    let metadata = NetworkConfig::default().metadata;
    assert!(
        ["169.254.169.254", "fd00:ec2::254", "168.63.129.16"]
            .iter()
            .all(|address| metadata.contains(&ip(address)))
    );
    // These are Calico's gateway, NodeLocal DNSCache, and the name server of a VPC.
    assert!(
        !["169.254.1.1", "169.254.20.10", "169.254.169.253"]
            .iter()
            .any(|address| metadata.contains(&ip(address)))
    );
    assert_reaches(&mut filter("", ""), "!192.0.2.254:80 192.0.2.254:53 192.0.2.253:80");
}

#[test]
fn a_denial_holds_unless_an_allow_rule_is_narrower_in_both_address_and_ports() {
    for (allow, deny, destinations) in [
        (
            "192.0.2.0/25:80-90 2001:db8::/48",
            "",
            "192.0.2.1:85 !192.0.2.1:91 !192.0.2.200:80 [2001:db8::1]:1 ![2001:db8:1::1]:1",
        ),
        ("10.0.0.0/8", "10.1.0.0/16", "10.2.0.1:80 !10.1.0.1:80"),
        ("192.0.2.1", "all", "192.0.2.1:80 !192.0.2.2:80"),
        ("192.0.2.1", "192.0.2.1", "!192.0.2.1:80"),
        ("192.0.2.0/24", "all:25", "192.0.2.1:80 !192.0.2.1:25"),
        ("all host:8080", "host private", "10.9.0.1:8080 !10.9.0.1:22 192.0.2.1:22"),
        ("", "host", "!203.0.113.1:22 203.0.113.2:22"),
        ("", "neighbours", "![2001:db8:9::3]:80 [2001:db8:8::3]:80 !10.9.0.3:80"),
        ("", "host neighbours private", "10.9.0.1:53 !10.9.0.3:53 !172.16.0.1:80 ![fd00::1]:80 192.0.2.1:80"),
        ("", "10.0.0.0/8", "!10.9.0.1:53"),
    ] {
        assert_reaches(&mut filter(allow, deny), destinations);
    }
}

#[test]
fn no_set_of_rules_lets_through_what_another_denies() {
    let rules = [
        "all",
        "private",
        "host",
        "10.9.0.1",
        "10.0.0.0/8:80",
        "all:22",
        "192.0.2.0/24",
        "a.org",
        "*.org:80",
    ];
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let mut list = || rules.iter().filter(|_| rng.u8(..4) == 0).copied().collect::<Vec<_>>().join(",");
        let operator = set(Source::Configuration, &list(), &list());
        let own = set(Source::Sandbox, &list(), &list());
        let mut filters = [filter_with(vec![operator.clone()]), filter_with(vec![operator, own])];
        for (address, port) in [RESOLVER, "10.1.1.1", "192.0.2.1"]
            .into_iter()
            .flat_map(|address| [22, 80].map(|port| (address, port)))
        {
            let syn = frame!(to(ip(address)).tcp(4000, port, 1, 1).syn(), &[]);
            let [alone, together] = filters.each_mut().map(|filter| allows(filter, &syn));
            assert!(alone || !together, "{address}:{port} with {:?}", filters[1].policy());
        }
    }
}

#[test]
fn a_rule_that_asks_for_more_than_the_operator_allows_is_refused() {
    for (allow, deny, accepted, refused) in [
        ("", "", "all 192.0.2.254:53", "192.0.2.254"),
        ("", "host private", "all a.org 192.0.2.1", "10.1.1.1 host:80 private"),
        ("10.0.0.0/24 *.a.org:443", "", "10.0.0.1:80 b.a.org:443", "10.0.0.0/8 all b.a.org a.org:443 b.org"),
        ("all 10.1.1.1", "private", "10.1.1.1:5432", "10.1.1.2"),
    ] {
        let check = |own| {
            policy(vec![set(Source::Profile, allow, deny), set(Source::Sandbox, own, "")]).refuse_widening()
        };
        assert_eq!(check(accepted), Ok(()));
        refused.split(' ').for_each(|rule| assert!(check(rule).unwrap_err().starts_with(rule)));
    }
}

#[test]
fn only_allowed_names_resolve_and_only_a_trusted_answer_opens_an_address() {
    let mut filter = filter_with(vec![
        set(Source::Profile, "", "host neighbours private"),
        set(Source::Sandbox, "pypi.org *.github.com:443", "gist.github.com"),
    ]);
    for (name, expected) in [
        ("PyPI.org.", true),
        ("a.b.github.com.", true),
        ("github.com.", false),
        ("gist.github.com.", false),
        ("notpypi.org.", false),
        ("a.pypi.org.", false),
        (r"a\.github.com.", false),
    ] {
        assert_eq!(resolves(&mut filter, RESOLVER, name), expected, "{name}");
    }
    assert!(!resolves(&mut filter, "192.0.2.53", "pypi.org."));
    assert!(!allows(&mut filter, &frame!(to(ip(RESOLVER)).udp(4000, 53), b"not a query")));

    answer(&mut filter, "192.0.2.53", "pypi.org.", &["192.0.2.9"]);
    answer(&mut filter, RESOLVER, "pypi.org.", &["192.0.2.1", "2001:db8::1", "10.1.1.1", "192.0.2.254"]);
    answer(&mut filter, RESOLVER, "api.github.com.", &["192.0.2.2"]);
    assert_reaches(
        &mut filter,
        "192.0.2.1:1 [2001:db8::1]:1 192.0.2.2:443 !192.0.2.2:22 !192.0.2.9:1 !10.1.1.1:1 !192.0.2.254:1",
    );
    filter.set_policy(policy(vec![set(Source::Sandbox, "*.github.com", "")]));
    assert_reaches(&mut filter, "!192.0.2.1:1 192.0.2.2:22");
}

#[test]
fn dockers_name_server_resolves_what_the_rules_allow() {
    for (allow, deny, expected) in [
        ("", "private ::/0", true),
        ("a.org", "all", true),
        ("192.0.2.1", "", false),
        ("", "all", false),
        ("", "a.org", false),
    ] {
        match filter(allow, deny).check_query(None, &message("a.org.", &[])) {
            Verdict::Allow => assert!(expected, "{allow}; {deny}"),
            Verdict::Deny(answer) => {
                assert!(!expected, "{allow}; {deny}");
                assert_eq!(
                    Message::from_vec(&answer.unwrap()).unwrap().metadata.response_code,
                    ResponseCode::NXDomain
                );
            }
        }
    }
}

#[test]
fn queries_over_tcp_are_checked_as_the_name_server_will_read_them() {
    let framed =
        |message: Vec<u8>| [&u16::try_from(message.len()).unwrap().to_be_bytes(), &message[..]].concat();
    let [allowed, denied] = ["a.org.", "b.org."].map(|name| framed(message(name, &[])));
    let from_server = |sequence| between(ip(RESOLVER), ip(GUEST[0])).tcp(53, 4000, sequence, 1).ack(100);
    let segment = |offset: usize, bytes: &[u8]| {
        frame!(to(ip(RESOLVER)).tcp(4000, 53, 100 + u32::try_from(offset).unwrap(), 1).ack(1), bytes)
    };
    let mut filter = filter("a.org", "");
    assert!(!allows(&mut filter, &segment(0, &allowed)), "the name server has accepted no connection");
    filter.read_answer_frame(&frame!(from_server(0).syn(), &[]));

    assert!(
        allows(&mut filter, &segment(0, &allowed[..2])) && allows(&mut filter, &segment(2, &allowed[2..]))
    );
    assert!(allows(&mut filter, &segment(0, &allowed)), "a repeat");
    assert!(!allows(&mut filter, &segment(5, &allowed)), "an overlap");
    assert!(!allows(&mut filter, &segment(allowed.len() + 1, &allowed)), "a gap");
    assert!(!allows(&mut filter, &segment(allowed.len(), &denied[..9])), "a part of a query");
    assert!(!allows(&mut filter, &segment(allowed.len(), &denied)));

    let answer = framed(message("a.org.", &["192.0.2.1"]));
    filter.read_answer_frame(&frame!(from_server(1), &answer[..9]));
    filter.read_answer_frame(&frame!(from_server(10), &answer[9..]));
    assert_reaches(&mut filter, "192.0.2.1:443");
}

#[test]
fn a_later_fragment_passes_only_after_an_allowed_first_one() {
    let fragment = |port, flags_and_offset: u16| {
        let mut frame = frame!(to(ip("192.0.2.1")).udp(4000, port), &[0; 8]);
        frame[20..22].copy_from_slice(&flags_and_offset.to_be_bytes());
        frame
    };
    let mut filter = filter("192.0.2.1:7", "");
    let verdicts = [(7, 2), (8, 0x2000), (7, 2), (7, 0x2000), (8, 2)]
        .map(|(port, field)| allows(&mut filter, &fragment(port, field)));
    assert_eq!(verdicts, [false, false, false, true, true]);
}

#[test]
fn neighbour_discovery_works_under_any_rules_but_claims_no_other_address() {
    let discovery = |kind, destination, target: &str| {
        let target: std::net::Ipv6Addr = target.parse().unwrap();
        frame!(to(ip(destination)).icmpv6_raw(kind, 0, [0; 4]), &target.octets())
    };
    let mut closed = filter("", "all");
    assert!(allows(&mut closed, &discovery(135, "ff02::1:ff00:1", "2001:db8:9::1")));
    assert!(allows(&mut closed, &discovery(136, "2001:db8:9::1", GUEST[1])));
    assert!(!allows(&mut closed, &discovery(135, "2001:db8::1", GUEST[1])), "it would leave the link");
    let mut open = filter("", "");
    assert!(!allows(&mut open, &discovery(136, "ff02::1", "2001:db8:9::1")));
    assert!(!allows(&mut open, &discovery(134, "ff02::1", "::")));
}

#[test]
fn damaged_frames_never_pass_to_a_denied_address_and_the_log_stays_short() {
    let frames = [
        frame!(to(ip("192.0.2.1")).tcp(4000, 80, 1, 1).syn(), &[]),
        frame!(to(ip("2001:db8::1")).udp(4000, 80), &[0; 40]),
        frame!(to(ip(RESOLVER)).udp(4000, 53), &message("denied.example.", &[])),
    ];
    let mut filter = filter("a.org", "");
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..30_000 {
        let mut frame = frames[rng.usize(..frames.len())].clone();
        for _ in 0..rng.u8(1..4) {
            let index = rng.usize(..frame.len());
            frame[index] = rng.u8(..);
        }
        frame.truncate(rng.usize(..frame.len() * 8));
        filter.read_answer_frame(&frame);
        // A damaged datagram may have become an empty TCP segment for the trusted name server.
        assert!(
            !allows(&mut filter, &frame) || frame[30..34] == [10, 9, 0, 1] && frame[23] == 6,
            "{frame:?}"
        );
    }
    assert_eq!(filter.log().entries().count(), 256);
    assert!(filter.log().total() > 29_000);
}

#[test]
fn by_default_a_guest_can_answer_a_probe_from_a_metadata_address() {
    let syn_ack = frame!(to(ip("192.0.2.254")).tcp(80, 4000, 1, 1).syn().ack(1), &[]);
    assert!(allows(&mut filter("", ""), &syn_ack));
}

#[test]
fn a_query_to_a_denied_name_server_gets_a_dns_answer() {
    let query = frame!(to(ip(RESOLVER)).udp(4000, 53), &message("a.org.", &[]));
    let Verdict::Deny(Some(reply)) = filter("", "all").check_frame(MAC, &query) else { panic!("no answer") };
    assert_eq!(Message::from_vec(&reply[42..]).unwrap().metadata.response_code, ResponseCode::NXDomain);
}
