//! Converts between the typed messages of `netlink-packet-route` and the bytes that the socket carries.

use netlink_packet_core::{Emitable, NLA_HEADER_SIZE, NlaBuffer, NlasIterator, parse_u32};

/// Encodes the body of a message, a header or an attribute.
pub(super) fn encode(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

/// Returns the value of the first attribute of type `kind` in a sequence of encoded attributes.
pub(super) fn find_attribute(attributes: &[u8], kind: u16) -> Option<&[u8]> {
    let found = NlasIterator::new(attributes).map_while(Result::ok).find(|found| found.kind() == kind)?;
    let length = usize::from(found.length());
    NlaBuffer::into_inner(found).get(NLA_HEADER_SIZE..length)
}

/// A message from the kernel whose header is parsed, and whose attributes stay encoded.
///
/// `netlink-packet-route` rejects a whole message if it cannot parse one attribute, as happens with a newer
/// kernel or an interface name that is not UTF-8. Encoded attributes also reach the guest exactly as they were.
pub(super) struct RawMessage<H> {
    pub header: H,
    attributes: Vec<u8>,
}

impl<H: Emitable> RawMessage<H> {
    /// Splits `body` after its header. Returns `None` if `body` is too short to have one.
    pub(super) fn parse<E>(body: &[u8], parse_header: impl Fn(&[u8]) -> Result<H, E>) -> Option<Self> {
        let header = parse_header(body).ok()?;
        let attributes = body.get(header.buffer_len()..)?.into();
        Some(Self { header, attributes })
    }

    pub(super) fn attribute(&self, kind: u16) -> Option<&[u8]> {
        find_attribute(&self.attributes, kind)
    }

    pub(super) fn u32_attribute(&self, kind: u16) -> Option<u32> {
        parse_u32(self.attribute(kind)?).ok()
    }

    /// Appends an attribute. If a message has two attributes of one type, the kernel uses the last.
    pub(super) fn push(&mut self, attribute: &impl Emitable) {
        self.attributes.extend(encode(attribute));
    }

    pub(super) fn into_bytes(self) -> Vec<u8> {
        [encode(&self.header), self.attributes].concat()
    }
}
