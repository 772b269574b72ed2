//! The pieces of eBPF code that read and compare the headers of a frame.

use std::mem::offset_of;
use std::net::IpAddr;

use etherparse::{EtherType, IpNumber};
use smolder_bpf::asm::Condition::{AnyBitSet, Equal, NotEqual};
use smolder_bpf::asm::Register::{Fp, R0, R1, R2, R3, R4, R6, R7};
use smolder_bpf::asm::{Assembler, Helper, Label, Size};

use crate::flows::{FlowKey, Flows};

/// `TC_ACT_UNSPEC`, the verdict that hands the frame to the next filter.
const CONTINUE: i32 = -1;
/// The offset of `vlan_present` in `struct __sk_buff`. The kernel has taken a frame's VLAN tag out before a filter runs.
pub const VLAN_PRESENT: i16 = 20;

// Offsets in a frame.
pub const SOURCE_MAC: i32 = 6;
const ETHER_TYPE: i32 = 12;
pub const NETWORK_HEADER: i32 = 14;
pub const ARP_SENDER_MAC: i32 = NETWORK_HEADER + 8;
pub const ARP_SENDER_ADDRESS: i32 = NETWORK_HEADER + 14;
// Offsets in a header.
const IPV4_FRAGMENT: i16 = 6;
const TCP_FLAGS: i32 = 13;

const IPV4_WITHOUT_OPTIONS: i32 = 0x45;
pub const MORE_FRAGMENTS: u16 = 0x2000;
pub const FRAGMENT_OFFSET: u16 = 0x1fff;
pub const SYN: i32 = 0x02;
const ACK: i32 = 0x10;

// The stack holds the flow's key, the IP header, and the last few bytes that were loaded.
const KEY: i16 = -24;
pub const HEADER: i16 = -64;
pub const SCRATCH: i16 = -72;

/// The layout of one version of IP's header.
pub struct Ip {
    pub ether_type: EtherType,
    pub bytes: i32,
    protocol: i16,
    pub source: i16,
    pub destination: i16,
    pub icmp: IpNumber,
}

pub const IPV4: Ip = Ip {
    ether_type: EtherType::IPV4,
    bytes: 20,
    protocol: 9,
    source: 12,
    destination: 16,
    icmp: IpNumber::ICMP,
};
pub const IPV6: Ip = Ip {
    ether_type: EtherType::IPV6,
    bytes: 40,
    protocol: 6,
    source: 8,
    destination: 24,
    icmp: IpNumber::IPV6_ICMP,
};

impl Ip {
    pub fn is_v4(&self) -> bool {
        self.ether_type == EtherType::IPV4
    }

    /// Returns the bytes of those `addresses` that are of this version.
    pub fn octets_of(&self, addresses: &[IpAddr]) -> Vec<Vec<u8>> {
        let octets = |address: &IpAddr| match address {
            IpAddr::V4(address) => address.octets().to_vec(),
            IpAddr::V6(address) => address.octets().to_vec(),
        };
        addresses.iter().filter(|address| address.is_ipv4() == self.is_v4()).map(octets).collect()
    }
}

#[expect(clippy::cast_possible_truncation, clippy::cast_possible_wrap, reason = "a key has 24 bytes")]
const fn key_field(offset: usize) -> i16 {
    KEY + offset as i16
}

const PEER: i16 = key_field(offset_of!(FlowKey, peer));
pub const OWN_PORT: i16 = key_field(offset_of!(FlowKey, own_port));
pub const PEER_PORT: i16 = key_field(offset_of!(FlowKey, peer_port));
const PROTOCOL: i16 = key_field(offset_of!(FlowKey, protocol));

pub fn number(protocol: IpNumber) -> i32 {
    protocol.0.into()
}

/// Returns what a load of two bytes gives if they hold `value` in network byte order.
pub fn big_endian(value: u16) -> i32 {
    value.to_be().into()
}

/// A program under construction. `R6` holds the context, and `R7` the protocol once an IP header has been loaded.
pub struct Code {
    pub asm: Assembler,
    pub pass: Label,
    pub divert: Label,
}

impl Code {
    pub fn new() -> Self {
        let mut asm = Assembler::new();
        asm.mov(R6, R1);
        Self { pass: asm.new_label(), divert: asm.new_label(), asm }
    }

    /// Appends the two endings. A frame that no earlier code has taken goes to `otherwise`.
    pub fn finish(mut self, divert_to: Option<u32>, otherwise: Label) -> Vec<u8> {
        self.asm.jump(otherwise);
        // The verifier refuses code that nothing jumps to.
        if let Some(tap) = divert_to {
            self.asm.bind(self.divert);
            self.asm.mov(R1, tap.cast_signed());
            self.asm.mov(R2, 0);
            self.asm.call(Helper::Redirect);
            self.asm.exit();
        }
        self.asm.bind(self.pass);
        self.asm.mov(R0, CONTINUE);
        self.asm.exit();
        self.asm.finish()
    }

    /// Copies bytes of the frame to the stack, or jumps to `too_short`.
    pub fn load_bytes(&mut self, offset: i32, length: i32, slot: i16, too_short: Label) {
        self.asm.mov(R1, R6);
        self.asm.mov(R2, offset);
        self.asm.mov(R3, Fp);
        self.asm.add(R3, i32::from(slot));
        self.asm.mov(R4, length);
        self.asm.call(Helper::SkbLoadBytes);
        self.asm.jump_if(R0, NotEqual, 0, too_short);
    }

    /// Has `body`, which must end in a jump, run for the frames of one type.
    pub fn for_ether_type(&mut self, ether_type: EtherType, too_short: Label, body: impl FnOnce(&mut Self)) {
        let other = self.asm.new_label();
        self.load_bytes(ETHER_TYPE, 2, SCRATCH, too_short);
        self.asm.load(Size::U16, R0, Fp, SCRATCH);
        self.asm.jump_if(R0, NotEqual, big_endian(ether_type.0), other);
        body(self);
        self.asm.bind(other);
    }

    /// Loads the IP header and its protocol, or jumps to `unusual` if the header is cut short or has options.
    pub fn load_ip_header(&mut self, ip: &Ip, unusual: Label) {
        self.load_bytes(NETWORK_HEADER, ip.bytes, HEADER, unusual);
        if ip.is_v4() {
            self.asm.load(Size::U8, R0, Fp, HEADER);
            self.asm.jump_if(R0, NotEqual, IPV4_WITHOUT_OPTIONS, unusual);
        }
        self.asm.load(Size::U8, R7, Fp, HEADER + ip.protocol);
    }

    /// Jumps if any of `bits` is set in an IPv4 header's field for fragments.
    pub fn jump_if_fragment_bits(&mut self, ip: &Ip, bits: u16, target: Label) {
        if ip.is_v4() {
            self.asm.load(Size::U16, R0, Fp, HEADER + IPV4_FRAGMENT);
            self.asm.jump_if(R0, AnyBitSet, big_endian(bits), target);
        }
    }

    /// Leaves TCP's flags SYN and ACK in `R0`.
    pub fn load_syn_and_ack(&mut self, ip: &Ip, too_short: Label) {
        self.load_bytes(NETWORK_HEADER + ip.bytes + TCP_FLAGS, 1, SCRATCH, too_short);
        self.asm.load(Size::U8, R0, Fp, SCRATCH);
        self.asm.and(R0, SYN | ACK);
    }

    /// Jumps to `target` if the stack has one of `values` at `slot`. Each value has an even number of bytes.
    pub fn jump_if_one_of(&mut self, slot: i16, values: &[Vec<u8>], target: Label) {
        for value in values {
            let next = self.asm.new_label();
            for (offset, chunk) in (slot..).step_by(4).zip(value.chunks(4)) {
                let mut word = [0; 4];
                word[..chunk.len()].copy_from_slice(chunk);
                self.asm.load(if chunk.len() == 4 { Size::U32 } else { Size::U16 }, R0, Fp, offset);
                self.asm.jump32_if(R0, NotEqual, i32::from_le_bytes(word), next);
            }
            self.asm.jump(target);
            self.asm.bind(next);
        }
    }

    /// Diverts the frame unless the stack has one of `values` at `slot`.
    pub fn require_one_of(&mut self, slot: i16, values: &[Vec<u8>]) {
        let found = self.asm.new_label();
        self.jump_if_one_of(slot, values, found);
        // This jump is always taken. With no values, a plain jump would leave code that the verifier sees is unreachable.
        self.asm.mov(R0, 0);
        self.asm.jump_if(R0, Equal, 0, self.divert);
        self.asm.bind(found);
    }

    /// Diverts the frame unless it has one of `values` at `offset`.
    pub fn require_in_frame(&mut self, offset: i32, length: i32, values: &[Vec<u8>]) {
        self.load_bytes(offset, length, SCRATCH, self.divert);
        self.require_one_of(SCRATCH, values);
    }

    /// Builds the flow's key. `peer` is the offset of the peer's address in the IP header, and `ports` are the key's fields
    /// for the source port and the destination port.
    pub fn fill_key(&mut self, ip: &Ip, peer: i16, ports: [i16; 2], too_short: Label) {
        [KEY, KEY + 8, KEY + 16].into_iter().for_each(|slot| self.asm.store(Size::U64, Fp, slot, 0));
        self.asm.store(Size::U32, Fp, PROTOCOL, R7);
        let start = if ip.is_v4() { 12 } else { 0 };
        if ip.is_v4() {
            self.asm.store(Size::U16, Fp, PEER + 10, 0xffff);
        }
        for offset in (start..16).step_by(4) {
            self.asm.load(Size::U32, R0, Fp, HEADER + peer + offset - start);
            self.asm.store(Size::U32, Fp, PEER + offset, R0);
        }

        let [has_ports, done] = [(); 2].map(|()| self.asm.new_label());
        self.asm.jump_if(R7, Equal, number(IpNumber::TCP), has_ports);
        self.asm.jump_if(R7, NotEqual, number(IpNumber::UDP), done);
        self.asm.bind(has_ports);
        self.load_bytes(NETWORK_HEADER + ip.bytes, 4, SCRATCH, too_short);
        for (from, to) in [SCRATCH, SCRATCH + 2].into_iter().zip(ports) {
            self.asm.load(Size::U16, R0, Fp, from);
            self.asm.store(Size::U16, Fp, to, R0);
        }
        self.asm.bind(done);
    }

    /// Sets the first two arguments of a helper for maps.
    pub fn pass_map_and_key(&mut self, flows: &Flows) {
        self.asm.load_map(R1, flows);
        self.asm.mov(R2, Fp);
        self.asm.add(R2, i32::from(KEY));
    }
}
