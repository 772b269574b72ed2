//! The eBPF programs for the frames that a guest sends and receives.
//!
//! They refuse nothing themselves. A frame either goes on to the next filter of traffic control, or is *diverted* to the shim.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use etherparse::{EtherType, IpNumber};
use smolder_bpf::asm::Condition::{Equal, NotEqual};
use smolder_bpf::asm::Register::{Fp, R0, R3, R4, R6, R7};
use smolder_bpf::asm::{Helper, Size};
use smolder_bpf::{Program, ProgramType};

use crate::flows::{Flows, INBOUND};
use crate::frame_code::*;
use crate::packet::{ECHO_REQUESTS, IPV6_EXTENSIONS};
use crate::policy::{DNS_PORT, Policy};

const BPF_ANY: i32 = 0;
const BPF_NOEXIST: i32 = 1;

/// One of the guest's NICs, with the taps through which the shim reads its diverted frames.
#[derive(Clone, Copy)]
pub struct Nic {
    /// The guest's MAC address.
    pub mac: [u8; 6],
    /// The index of the tap for the frames that the guest sends.
    pub outgoing_tap: u32,
    /// The index of the tap for DNS answers. Only a policy that has domains needs one.
    pub answers_tap: Option<u32>,
    /// The lowest of the ports that the host uses for its own queries in the namespace, if it makes any.
    pub first_host_port: Option<u16>,
}

/// The programs for one NIC.
pub struct Programs {
    /// The program for the frames that the guest sends.
    pub outgoing: Program,
    /// The program for the frames that arrive for the guest. It exists once the sandbox has had rules.
    pub incoming: Option<Program>,
}

/// Everything that the programs depend on.
pub(crate) struct Inputs<'a> {
    pub nic: Nic,
    pub policy: &'a Policy,
    pub own_addresses: &'a [IpAddr],
    pub flows: Option<&'a Flows>,
    pub generation: i32,
    /// Whether the map has had every flow that the guest opened. If not, a datagram may be the answer to an unknown flow.
    pub knows_all_flows: bool,
}

impl Programs {
    pub(crate) fn load(inputs: &Inputs<'_>) -> io::Result<Self> {
        let load = |code: Vec<u8>| Program::load(ProgramType::Classifier, &code, c"Apache-2.0");
        Ok(Self {
            outgoing: load(outgoing(inputs))?,
            incoming: inputs.flows.map(|flows| load(incoming(inputs, flows))).transpose()?,
        })
    }
}

fn outgoing(inputs: &Inputs<'_>) -> Vec<u8> {
    let mut code = Code::new();
    let (pass, divert) = (code.pass, code.divert);
    code.asm.load(Size::U32, R0, R6, VLAN_PRESENT);
    code.asm.jump_if(R0, NotEqual, 0, divert);
    if !inputs.policy.allows_spoofing {
        code.require_in_frame(SOURCE_MAC, 6, &[inputs.nic.mac.into()]);
    }
    for ip in [IPV4, IPV6] {
        code.for_ether_type(ip.ether_type, divert, |code| outgoing_ip(code, inputs, &ip));
    }
    code.for_ether_type(EtherType::ARP, divert, |code| {
        if !inputs.policy.allows_spoofing {
            // A host that is only probing for an address sends from the unspecified one.
            let senders = [inputs.own_addresses, &[Ipv4Addr::UNSPECIFIED.into()]].concat();
            code.require_in_frame(ARP_SENDER_MAC, 6, &[inputs.nic.mac.into()]);
            code.require_in_frame(ARP_SENDER_ADDRESS, 4, &IPV4.octets_of(&senders));
        }
        code.asm.jump(pass);
    });
    code.finish(Some(inputs.nic.outgoing_tap), divert)
}

fn outgoing_ip(code: &mut Code, inputs: &Inputs<'_>, ip: &Ip) {
    let (pass, divert) = (code.pass, code.divert);
    code.load_ip_header(ip, divert);
    if !ip.is_v4() {
        // Neighbour discovery can claim an address, so the shim looks at all of ICMPv6.
        code.asm.jump_if(R7, Equal, number(ip.icmp), divert);
        IPV6_EXTENSIONS
            .into_iter()
            .for_each(|extension| code.asm.jump_if(R7, Equal, number(extension), divert));
    }
    if !inputs.policy.allows_spoofing {
        code.require_one_of(HEADER + ip.source, &ip.octets_of(inputs.own_addresses));
    }
    let Some(flows) = inputs.flows else {
        code.jump_if_one_of(HEADER + ip.destination, &ip.octets_of(&inputs.policy.metadata), divert);
        return code.asm.jump(pass);
    };

    code.asm.jump_if(R7, Equal, number(ip.icmp), divert);
    code.jump_if_fragment_bits(ip, MORE_FRAGMENTS | FRAGMENT_OFFSET, divert);
    code.fill_key(ip, ip.destination, [OWN_PORT, PEER_PORT], divert);
    if inputs.policy.has_domains() {
        code.asm.load(Size::U16, R0, Fp, PEER_PORT);
        code.asm.jump_if(R0, Equal, big_endian(DNS_PORT), divert);
    }
    code.pass_map_and_key(flows);
    code.asm.call(Helper::MapLookupElem);
    code.asm.jump_if(R0, Equal, 0, divert);
    code.asm.load(Size::U32, R0, R0, 0);
    code.asm.jump32_if(R0, Equal, inputs.generation, pass);
    code.asm.jump32_if(R0, NotEqual, INBOUND, divert);
    // The guest may answer on a peer's flow, but not open a connection of its own with the same ports.
    code.asm.jump_if(R7, NotEqual, number(IpNumber::TCP), pass);
    code.load_syn_and_ack(ip, divert);
    code.asm.jump_if(R0, Equal, SYN, divert);
    code.asm.jump(pass);
}

fn incoming(inputs: &Inputs<'_>, flows: &Flows) -> Vec<u8> {
    let mut code = Code::new();
    let pass = code.pass;
    let answers_tap = inputs.nic.answers_tap.filter(|_| inputs.policy.has_domains());
    for ip in [IPV4, IPV6] {
        code.for_ether_type(ip.ether_type, pass, |code| {
            code.load_ip_header(&ip, pass);
            code.jump_if_fragment_bits(&ip, FRAGMENT_OFFSET, pass);
            code.fill_key(&ip, ip.source, [PEER_PORT, OWN_PORT], pass);
            if answers_tap.is_some() {
                divert_answers(code, inputs.nic.first_host_port);
            }
            if !inputs.policy.allows_spoofing {
                pass_unless_sent_to(code, inputs.nic.mac);
            }
            record_inbound_flow(code, &ip, flows, inputs.knows_all_flows);
        });
    }
    code.finish(answers_tap, pass)
}

fn divert_answers(code: &mut Code, first_host_port: Option<u16>) {
    let other = code.asm.new_label();
    code.asm.load(Size::U16, R0, Fp, PEER_PORT);
    code.asm.jump_if(R0, NotEqual, big_endian(DNS_PORT), other);
    if let Some(port) = first_host_port {
        // The host's ports are all those that have the high bits of the first one set.
        code.asm.load(Size::U16, R0, Fp, OWN_PORT);
        code.asm.and(R0, big_endian(port));
        code.asm.jump_if(R0, Equal, big_endian(port), code.pass);
    }
    code.asm.jump(code.divert);
    code.asm.bind(other);
}

/// Passes a broadcast, or a frame for another host, without recording its flow. Its sender has not asked the guest for an answer.
fn pass_unless_sent_to(code: &mut Code, mac: [u8; 6]) {
    let is_own = code.asm.new_label();
    code.load_bytes(0, 6, SCRATCH, code.pass);
    code.jump_if_one_of(SCRATCH, &[mac.into()], is_own);
    code.asm.jump(code.pass);
    code.asm.bind(is_own);
}

/// Records the flow of a SYN, of a ping, or of a datagram that is not the answer to one of the guest's.
fn record_inbound_flow(code: &mut Code, ip: &Ip, flows: &Flows, records_datagrams: bool) {
    let pass = code.pass;
    let [tcp, icmp, record] = [(); 3].map(|()| code.asm.new_label());
    code.asm.jump_if(R7, Equal, number(IpNumber::TCP), tcp);
    code.asm.jump_if(R7, Equal, number(ip.icmp), icmp);
    if records_datagrams {
        code.asm.jump_if(R7, NotEqual, number(IpNumber::UDP), pass);
        // The lookup comes first, since even a failed insertion can evict another flow.
        code.pass_map_and_key(flows);
        code.asm.call(Helper::MapLookupElem);
        code.asm.jump_if(R0, NotEqual, 0, pass);
        code.asm.mov(R4, BPF_NOEXIST);
        code.asm.jump(record);
    } else {
        code.asm.jump(pass);
    }

    code.asm.bind(icmp);
    let (_, echo_request) = ECHO_REQUESTS[usize::from(!ip.is_v4())];
    code.load_bytes(NETWORK_HEADER + ip.bytes, 1, SCRATCH, pass);
    code.asm.load(Size::U8, R0, Fp, SCRATCH);
    code.asm.jump_if(R0, NotEqual, i32::from(echo_request), pass);
    code.asm.mov(R4, BPF_ANY);
    code.asm.jump(record);

    code.asm.bind(tcp);
    code.load_syn_and_ack(ip, pass);
    code.asm.jump_if(R0, NotEqual, SYN, pass);
    code.asm.mov(R4, BPF_ANY);

    code.asm.bind(record);
    code.asm.store(Size::U32, Fp, SCRATCH, INBOUND);
    code.pass_map_and_key(flows);
    code.asm.mov(R3, Fp);
    code.asm.add(R3, i32::from(SCRATCH));
    code.asm.call(Helper::MapUpdateElem);
    code.asm.jump(pass);
}
