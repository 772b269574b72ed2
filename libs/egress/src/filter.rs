//! Decides on the frames that the eBPF programs divert to the shim.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;

use etherparse::IpNumber;
use ipnet::IpNet;

use crate::dns::{Query, Resolved};
use crate::dns_streams::DnsStreams;
use crate::flows::{self, FlowKey, Flows, INBOUND};
use crate::log::DenialLog;
use crate::neighbour_discovery::{claims_others_traffic, is_link_upkeep, link_local_address};
use crate::packet::Packet;
use crate::policy::{DNS_PORT, Policy, Surroundings};
use crate::programs::{Inputs, Nic, Programs};

/// The most fragmented packets that are tracked at once.
const MAX_FRAGMENTED_PACKETS: usize = 64;
const NOT_A_QUERY: &str = "it is not a plain DNS query";

/// What becomes of something that the guest has sent.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    /// It goes on to its destination.
    Allow,
    /// It is dropped, and the guest gets these bytes as the answer, if there are any.
    Deny(Option<Vec<u8>>),
}

/// The filter for all NICs of one guest.
pub struct Filter {
    policy: Policy,
    /// How often the policy has been replaced. The programs pass only the flows that the present policy has allowed.
    generation: i32,
    near: Surroundings,
    /// The map is large, so only a sandbox that has had rules has one.
    flows: Option<Flows>,
    /// Whether the guest has been connected at a time when there was no map.
    has_untracked_flows: bool,
    /// The destination, the protocol and the ID of each packet whose first fragment was allowed lately.
    fragmented: VecDeque<(IpAddr, IpNumber, u32)>,
    resolved: Resolved,
    streams: DnsStreams,
    log: DenialLog,
}

impl Filter {
    /// Creates a filter. Nothing is made in the kernel until [`Self::load_programs`].
    pub fn new(policy: Policy, near: Surroundings) -> Self {
        Self {
            policy,
            generation: 0,
            near,
            flows: None,
            has_untracked_flows: false,
            fragmented: VecDeque::new(),
            resolved: Resolved::default(),
            streams: DnsStreams::default(),
            log: DenialLog::default(),
        }
    }

    /// Returns the present policy.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// Replaces the policy. Each NIC then needs new programs.
    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
        self.generation += 1;
        self.fragmented.clear();
    }

    /// Notes that the guest is about to be connected with these addresses, each with the length of its subnet's prefix. Each NIC then needs new programs.
    pub fn set_addresses(&mut self, addresses: Vec<IpNet>) {
        self.near.addresses = addresses;
        self.has_untracked_flows = self.policy.is_off();
    }

    /// Returns the name servers whose answers are trusted.
    pub fn resolvers(&self) -> &[IpAddr] {
        &self.near.resolvers
    }

    /// Returns what has been denied.
    pub fn log(&self) -> &DenialLog {
        &self.log
    }

    /// Loads the programs that enforce the present policy on one NIC.
    pub fn load_programs(&mut self, nic: Nic) -> io::Result<Programs> {
        if self.flows.is_none() && self.policy.has_rules() {
            self.flows = Some(flows::create()?);
        }
        self.has_untracked_flows |= self.flows.is_none();
        let own_addresses = &self.own_addresses(nic.mac);
        Programs::load(&Inputs {
            nic,
            policy: &self.policy,
            own_addresses,
            flows: self.flows.as_ref(),
            generation: self.generation,
            knows_all_flows: !self.has_untracked_flows,
        })
    }

    /// Linux may send from the address of any of its interfaces, so each NIC has those of all NICs.
    fn own_addresses(&self, mac: [u8; 6]) -> Vec<IpAddr> {
        self.near.addresses.iter().map(IpNet::addr).chain([link_local_address(mac)]).collect()
    }

    /// Decides on a frame that the guest has sent from the NIC with this MAC address. A denial has the frame to send back.
    pub fn check_frame(&mut self, mac: [u8; 6], frame: &[u8]) -> Verdict {
        let packet = match Packet::parse(frame) {
            Ok(packet) => packet,
            Err(reason) => {
                self.log.add("frame".into(), String::new(), reason.into());
                return Verdict::Deny(None);
            }
        };
        if !self.policy.allows_spoofing && self.is_spoofed(mac, &packet) {
            self.log_packet(&packet, "its source is not the guest's".into());
            return Verdict::Deny(None);
        }
        if is_link_upkeep(&packet, &self.near.addresses) {
            return Verdict::Allow;
        }
        if self.policy.has_domains() && packet.ports().is_some_and(|(_, port)| port == DNS_PORT) {
            return self.check_dns_packet(&packet);
        }
        match self.check_destination(&packet) {
            Ok(()) => Verdict::Allow,
            Err(reason) => self.reject(&packet, reason),
        }
    }

    fn is_spoofed(&self, mac: [u8; 6], packet: &Packet<'_>) -> bool {
        let own = self.own_addresses(mac);
        let is_tentative = packet.source.is_unspecified() && is_link_upkeep(packet, &self.near.addresses);
        packet.source_mac() != mac
            || !(own.contains(&packet.source) || is_tentative)
            || claims_others_traffic(packet, |address| own.contains(&address))
    }

    /// Applies the rules to a packet, and notes what is needed to allow the rest of its flow.
    fn check_destination(&mut self, packet: &Packet<'_>) -> Result<(), String> {
        let fragment = packet.fragment.map(|fragment| (packet.destination, packet.protocol, fragment.id));
        if !packet.has_transport_header()
            && fragment.is_some_and(|fragment| self.fragmented.contains(&fragment))
        {
            return Ok(());
        }
        let key = FlowKey::of(packet);
        if !self.is_answer(packet, &key) {
            let port = packet.ports().map(|(_, port)| port);
            self.policy.check_address(
                &self.near,
                packet.destination,
                port,
                &self.resolved.names_of(packet.destination),
            )?;
            // The program diverts ICMP and later fragments in any case. If the insertion fails, it diverts this flow too.
            if let Some(flows) =
                self.flows.as_ref().filter(|_| packet.has_transport_header() && packet.icmp_type().is_none())
            {
                let _ = flows.insert(&key, &self.generation);
            }
        }
        if let Some(fragment) = fragment.filter(|_| packet.has_transport_header()) {
            self.fragmented.truncate(MAX_FRAGMENTED_PACKETS - 1);
            self.fragmented.push_front(fragment);
        }
        Ok(())
    }

    /// Returns whether the packet answers a peer that has opened the flow.
    fn is_answer(&self, packet: &Packet<'_>, key: &FlowKey) -> bool {
        let can_answer = match packet.protocol {
            IpNumber::TCP => packet.tcp().is_some_and(|tcp| tcp.ack() || !tcp.syn()),
            IpNumber::UDP => true,
            _ => packet.is_echo_reply(),
        };
        match &self.flows {
            Some(flows) => can_answer && flows.get(key) == Some(INBOUND),
            // Azure's health probes come from a metadata address. Without a SYN, a guest cannot open a connection to it.
            None => can_answer && packet.protocol == IpNumber::TCP && !self.policy.has_rules(),
        }
    }

    fn check_dns_packet(&mut self, packet: &Packet<'_>) -> Verdict {
        let server = packet.destination;
        if let Some(query) = packet.udp_payload() {
            return match self.check_query(Some(server), query) {
                Verdict::Deny(Some(answer)) => Verdict::Deny(packet.udp_reply(&answer)),
                Verdict::Deny(None) => Verdict::Deny(packet.rejection()),
                Verdict::Allow => Verdict::Allow,
            };
        }
        let Some(tcp) = packet.tcp() else { return self.reject(packet, NOT_A_QUERY.into()) };
        // The headers of a segment can carry data too, so even an empty one may go only where the guest may send.
        if !self.near.resolvers.contains(&server)
            && let Err(reason) = self.policy.check_address(&self.near, server, Some(DNS_PORT), &[])
        {
            return self.reject(packet, reason);
        }
        if tcp.payload().is_empty() {
            return Verdict::Allow;
        }
        let Some(queries) = self.streams.queries(server, &tcp) else {
            return self.reject(packet, NOT_A_QUERY.into());
        };
        if queries.iter().all(|query| self.check_query(Some(server), query) == Verdict::Allow) {
            Verdict::Allow
        } else {
            Verdict::Deny(packet.rejection())
        }
    }

    /// Decides on a DNS message for `server`, or else for the name server that Docker runs for the container. A denial has the
    /// DNS message to send back.
    pub fn check_query(&mut self, server: Option<IpAddr>, message: &[u8]) -> Verdict {
        if !self.policy.has_rules() {
            return Verdict::Allow;
        }
        let Some(query) = Query::parse(message) else {
            self.log.add("dns".into(), String::new(), NOT_A_QUERY.into());
            return Verdict::Deny(None);
        };
        let name = query.name();
        let Err(reason) = self.policy.check_query(&self.near, server, &name) else { return Verdict::Allow };
        self.log.add("dns".into(), name, reason);
        Verdict::Deny(query.no_such_name())
    }

    /// Reads a frame that has come for the guest from port 53. Call this before passing the frame on.
    pub fn read_answer_frame(&mut self, frame: &[u8]) {
        let Ok(packet) = Packet::parse(frame) else { return };
        let answers = match packet.tcp() {
            Some(tcp) => self.streams.answers(packet.source, &tcp),
            None => packet.udp_payload().map(Vec::from).into_iter().collect(),
        };
        if self.near.resolvers.contains(&packet.source) {
            answers.iter().for_each(|answer| self.read_answer(answer));
        }
    }

    /// Reads a DNS message from a trusted name server. Call this before passing the message on.
    pub fn read_answer(&mut self, message: &[u8]) {
        if self.policy.has_domains() {
            self.resolved.add(message);
        }
    }

    fn reject(&mut self, packet: &Packet<'_>, reason: String) -> Verdict {
        self.log_packet(packet, reason);
        // musl's resolver ignores ICMP errors, and would wait for its timeout.
        let query = packet.udp_payload().filter(|_| packet.ports().is_some_and(|(_, port)| port == DNS_PORT));
        let answer = query.and_then(Query::parse).and_then(Query::no_such_name);
        Verdict::Deny(answer.map_or_else(|| packet.rejection(), |answer| packet.udp_reply(&answer)))
    }

    fn log_packet(&mut self, packet: &Packet<'_>, reason: String) {
        let (protocol, destination) = packet.describe();
        self.log.add(protocol, destination, reason);
    }
}
