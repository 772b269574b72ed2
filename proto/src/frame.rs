//! Framing: on the byte stream, each message follows its length as four little-endian bytes.

use prost::Message;

use crate::decode_limits::count_fields;
use crate::flow_control::MAX_DATA_BYTES;
use crate::{ToHost, commands};

/// The longest message. It equals containerd's own limit on a call, and so on a spec.
const MAX_FRAME_BYTES: usize = 4 << 20;
/// The most strings and nested messages in a guest's message. The largest honest message, a batch of an
/// upper's pieces, has about 80,000.
const MAX_FIELDS: usize = 1 << 17;
/// The longest event of a command server. Its length also bounds the number of its parts.
pub const MAX_EVENT_BYTES: usize = 2 * MAX_FIELDS;

/// Why a message could not be encoded or decoded.
#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    /// The message has this length, which is over the limit.
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    /// A guest's message would take too much memory to decode, or its fields cannot be counted.
    #[error("a message is malformed, or has more than {MAX_FIELDS} parts")]
    TooManyFields,
    /// The bytes are not a message of the expected type.
    #[error(transparent)]
    Malformed(#[from] prost::DecodeError),
}

/// Appends `message` to `output` as one frame.
pub fn encode(message: &impl Message, output: &mut Vec<u8>) -> Result<(), FrameError> {
    let length = message.encoded_len();
    let prefix = match u32::try_from(length) {
        Ok(prefix) if length <= MAX_FRAME_BYTES => prefix,
        _ => return Err(FrameError::TooLarge(length)),
    };
    output.extend(prefix.to_le_bytes());
    message.encode(output).expect("a vector grows");
    Ok(())
}

/// A buffer of received bytes, from which whole messages are taken.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    /// How many bytes at the front belong to messages that have already been taken.
    taken: usize,
}

impl Frames {
    /// Returns the vector to append received bytes to, with spare capacity for a read.
    pub fn receive_buffer(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.reserve(2 * MAX_DATA_BYTES);
        &mut self.bytes
    }

    /// Takes the next message from a trusted sender. Returns `None` until the whole message has arrived.
    pub fn take<M: Message + Default>(&mut self) -> Result<Option<M>, FrameError> {
        Ok(self.take_body()?.map(M::decode).transpose()?)
    }

    /// Takes the next message from a guest, and refuses a message that would be costly to decode. Returns
    /// `None` until the whole message has arrived.
    pub fn take_from_guest(&mut self) -> Result<Option<ToHost>, FrameError> {
        let Some(body) = self.take_body()? else { return Ok(None) };
        count_fields(body, MAX_FIELDS).ok_or(FrameError::TooManyFields)?;
        Ok(Some(ToHost::decode(body)?))
    }

    /// Takes the next event from a guest's command server. Returns `None` until the whole event has arrived.
    pub fn take_event(&mut self) -> Result<Option<commands::Event>, FrameError> {
        match self.take_body()? {
            Some(body) if body.len() > MAX_EVENT_BYTES => Err(FrameError::TooManyFields),
            body => Ok(body.map(Message::decode).transpose()?),
        }
    }

    fn take_body(&mut self) -> Result<Option<&[u8]>, FrameError> {
        let Some((prefix, rest)) = self.bytes[self.taken..].split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*prefix) as usize;
        if length > MAX_FRAME_BYTES {
            return Err(FrameError::TooLarge(length));
        }
        let Some(body) = rest.get(..length) else { return Ok(None) };
        self.taken += prefix.len() + length;
        Ok(Some(body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Data, Hello, to_host};

    #[test]
    fn messages_survive_any_split_of_their_bytes() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent: Vec<_> = (0..300)
            .map(|offset| Data { offset, bytes: vec![7; random.usize(..900)], ..Data::default() })
            .collect();
        let mut wire = Vec::new();
        for message in &sent {
            encode(message, &mut wire).unwrap();
        }

        let mut frames = Frames::default();
        let mut received = Vec::<Data>::new();
        let mut rest = &wire[..];
        while !rest.is_empty() {
            let length = random.usize(1..=rest.len().min(2000));
            frames.receive_buffer().extend(rest.split_off(..length).unwrap());
            received.extend(std::iter::from_fn(|| frames.take().unwrap()));
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn an_oversized_message_is_refused_by_its_length_alone() {
        let mut frames = Frames::default();
        frames.receive_buffer().extend(u32::MAX.to_le_bytes());
        assert!(matches!(frames.take::<Data>(), Err(FrameError::TooLarge(_))));
    }

    #[test]
    fn the_encoding_of_hello_never_changes() {
        let mut wire = Vec::new();
        encode(&ToHost { kind: Some(to_host::Kind::Hello(Hello { version: 5 })) }, &mut wire).unwrap();
        assert_eq!(wire, [4, 0, 0, 0, 0x0a, 2, 0x08, 5]);
    }
}
