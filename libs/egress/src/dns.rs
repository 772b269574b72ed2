//! Reads DNS messages, and remembers which addresses names have resolved to.

use std::collections::VecDeque;
use std::net::IpAddr;

use hickory_proto::op::{Message, MessageType, OpCode, ResponseCode};
use hickory_proto::rr::Name;

/// The most pairs of an address and a name that are remembered.
const MAX_RESOLVED: usize = 4096;
/// The most addresses that are taken from one answer.
const MAX_ADDRESSES_PER_ANSWER: usize = 256;

/// A query that has one question and no records.
pub(crate) struct Query(Message);

impl Query {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let message = Message::from_vec(bytes).ok()?;
        let is_plain = message.metadata.message_type == MessageType::Query
            && message.metadata.op_code == OpCode::Query
            && message.queries.len() == 1
            && message.all_sections().next().is_none();
        is_plain.then_some(Self(message))
    }

    pub fn name(&self) -> String {
        text_of(&self.0.queries[0].name)
    }

    /// Builds the answer that the name does not exist. After any other error a resolver would try again, and would not go on
    /// to the next of its search domains.
    pub fn no_such_name(self) -> Option<Vec<u8>> {
        let mut answer = Message::error_msg(self.0.metadata.id, OpCode::Query, ResponseCode::NXDomain);
        answer.metadata.recursion_desired = self.0.metadata.recursion_desired;
        answer.metadata.recursion_available = true;
        answer.queries = self.0.queries;
        answer.to_vec().ok()
    }
}

/// Returns a name in lower case and without its final dot. A label can hold any byte, even a dot, so each unusual byte is
/// written as `\DDD`.
fn text_of(name: &Name) -> String {
    let escape = |&byte: &u8| match byte.to_ascii_lowercase() {
        plain @ (b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_') => char::from(plain).to_string(),
        _ => format!("\\{byte:03}"),
    };
    name.iter().map(|label| label.iter().map(escape).collect::<String>()).collect::<Vec<_>>().join(".")
}

/// The addresses that trusted name servers have given the guest, oldest first.
///
/// An address is kept beyond its time to live, because programs keep addresses and connections for longer than that.
#[derive(Default)]
pub(crate) struct Resolved(VecDeque<(IpAddr, String)>);

impl Resolved {
    /// Remembers the addresses in an answer under the name that was asked for, whichever aliases led to them.
    pub fn add(&mut self, answer: &[u8]) {
        let Ok(message) = Message::from_vec(answer) else { return };
        let [question] = &message.queries[..] else { return };
        let name = text_of(&question.name);
        let addresses = message.answers.iter().filter_map(|record| record.data.ip_addr());
        for address in addresses.take(MAX_ADDRESSES_PER_ANSWER) {
            let entry = (address, name.clone());
            self.0.retain(|other| *other != entry);
            if self.0.len() == MAX_RESOLVED {
                self.0.pop_front();
            }
            self.0.push_back(entry);
        }
    }

    pub fn names_of(&self, address: IpAddr) -> Vec<&str> {
        self.0.iter().filter(|(other, _)| *other == address).map(|(_, name)| name.as_str()).collect()
    }
}
