//! Follows DNS over TCP, so that its queries can be checked and its answers read.
//!
//! The name server must see the same messages as the filter. So the guest may only repeat bytes that it has sent, or add
//! whole messages directly after them.

use std::collections::VecDeque;
use std::net::IpAddr;

use etherparse::TcpSlice;

const MAX_STREAMS: usize = 32;
/// The most bytes of queries in one connection. A client whose connection is reset opens another.
const MAX_SENT_BYTES: usize = 4096;
/// Each message is preceded by its length, in this many bytes.
const LENGTH_BYTES: usize = 2;

/// The connections that name servers have accepted most recently.
#[derive(Default)]
pub(crate) struct DnsStreams(VecDeque<Stream>);

struct Stream {
    /// The name server's address and the guest's port.
    ends: (IpAddr, u16),
    /// The sequence number of the first byte of `sent`.
    first_sent: u32,
    sent: Vec<u8>,
    /// The sequence number of the name server's next byte.
    next_received: u32,
    /// The part of an answer that has arrived so far.
    received: Vec<u8>,
}

/// Splits `bytes` into whole messages, and returns them with what is left.
fn split_messages(mut bytes: &[u8]) -> (Vec<Vec<u8>>, &[u8]) {
    let mut messages = Vec::new();
    while let Some((length, rest)) = bytes.split_first_chunk()
        && let Some((message, rest)) = rest.split_at_checked(u16::from_be_bytes(*length).into())
    {
        messages.push(message.into());
        bytes = rest;
    }
    (messages, bytes)
}

impl DnsStreams {
    fn find(&mut self, ends: (IpAddr, u16)) -> Option<&mut Stream> {
        self.0.iter_mut().find(|stream| stream.ends == ends)
    }

    /// Takes a segment that has data from the guest, and returns all queries of its connection so far. Returns `None` if the
    /// segment must not be sent.
    pub fn queries(&mut self, server: IpAddr, tcp: &TcpSlice<'_>) -> Option<Vec<Vec<u8>>> {
        let stream = self.find((server, tcp.source_port())).filter(|_| !tcp.syn() && !tcp.urg())?;
        let offset = tcp.sequence_number().wrapping_sub(stream.first_sent) as usize;
        let earlier = stream.sent.get(offset..)?;
        let (repeated, new) = tcp.payload().split_at(earlier.len().min(tcp.payload().len()));
        let sent = [&stream.sent, new].concat();
        let (queries, rest) = split_messages(&sent);
        // Some clients write a message's length by itself.
        if !earlier.starts_with(repeated) || rest.len() > LENGTH_BYTES || sent.len() > MAX_SENT_BYTES {
            return None;
        }
        stream.sent = sent;
        Some(queries)
    }

    /// Takes a segment from a name server, and returns the answers that it completes.
    pub fn answers(&mut self, server: IpAddr, tcp: &TcpSlice<'_>) -> Vec<Vec<u8>> {
        let ends = (server, tcp.destination_port());
        if tcp.syn() && tcp.ack() {
            self.open(ends, tcp);
        }
        let Some(stream) = self.find(ends).filter(|stream| stream.next_received == tcp.sequence_number())
        else {
            return Vec::new();
        };
        stream.next_received = stream.next_received.wrapping_add(tcp.payload().len().try_into().unwrap_or(0));
        stream.received.extend(tcp.payload());
        let (answers, rest) = split_messages(&stream.received);
        stream.received = rest.into();
        answers
    }

    /// Begins a stream where the name server says that it begins, since the guest's own SYN proves nothing.
    fn open(&mut self, ends: (IpAddr, u16), syn_ack: &TcpSlice<'_>) {
        let first_sent = syn_ack.acknowledgment_number();
        if self.find(ends).is_some_and(|stream| stream.first_sent == first_sent) {
            return;
        }
        self.0.retain(|stream| stream.ends != ends);
        if self.0.len() == MAX_STREAMS {
            self.0.pop_front();
        }
        let next_received = syn_ack.sequence_number().wrapping_add(1);
        self.0.push_back(Stream { ends, first_sent, sent: Vec::new(), next_received, received: Vec::new() });
    }
}
