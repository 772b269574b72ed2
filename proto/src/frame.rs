//! Messages on a byte stream, each behind its length.

use prost::Message;

use crate::ToHost;
use crate::census::count_parts;

/// containerd's own limit on a call, and so on a spec.
const LARGEST: usize = 4 << 20;
/// A batch of an upper's pieces has the most, about 80,000.
const MAX_PARTS: usize = 1 << 17;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a message of {0} bytes is over the limit of {LARGEST}")]
    TooLarge(usize),
    #[error("a message is malformed, or has more than {MAX_PARTS} parts")]
    TooManyParts,
    #[error(transparent)]
    Malformed(#[from] prost::DecodeError),
}

/// Appends `message` to `output`.
pub fn encode(message: &impl Message, output: &mut Vec<u8>) -> Result<(), FrameError> {
    let length = message.encoded_len();
    let prefix =
        u32::try_from(length).ok().filter(|_| length <= LARGEST).ok_or(FrameError::TooLarge(length))?;
    output.extend(prefix.to_le_bytes());
    message.encode(output).expect("a vector grows");
    Ok(())
}

/// Bytes received, from which whole messages are taken.
#[derive(Default)]
pub struct Frames {
    bytes: Vec<u8>,
    taken: usize,
}

impl Frames {
    /// A vector to append received bytes to, with spare capacity for them.
    pub fn space(&mut self) -> &mut Vec<u8> {
        self.bytes.drain(..std::mem::take(&mut self.taken));
        self.bytes.reserve(2 * crate::CHUNK);
        &mut self.bytes
    }

    pub fn take<M: Message + Default>(&mut self) -> Result<Option<M>, FrameError> {
        Ok(self.body()?.map(M::decode).transpose()?)
    }

    /// Takes a message whose sender may want it to be costly.
    pub fn take_from_guest(&mut self) -> Result<Option<ToHost>, FrameError> {
        let Some(body) = self.body()? else { return Ok(None) };
        count_parts(body, MAX_PARTS).ok_or(FrameError::TooManyParts)?;
        Ok(Some(ToHost::decode(body)?))
    }

    fn body(&mut self) -> Result<Option<&[u8]>, FrameError> {
        let Some((prefix, rest)) = self.bytes[self.taken..].split_first_chunk() else { return Ok(None) };
        let length = u32::from_le_bytes(*prefix) as usize;
        if length > LARGEST {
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
        sent.iter().for_each(|message| encode(message, &mut wire).unwrap());

        let (mut frames, mut received, mut rest) = (Frames::default(), Vec::<Data>::new(), &wire[..]);
        while !rest.is_empty() {
            frames.space().extend(rest.split_off(..random.usize(1..=rest.len().min(2000))).unwrap());
            received.extend(std::iter::from_fn(|| frames.take().unwrap()));
        }
        assert_eq!(received, sent);
    }

    #[test]
    fn an_oversized_message_is_refused_by_its_length_alone() {
        let mut frames = Frames::default();
        frames.space().extend(u32::MAX.to_le_bytes());
        assert!(matches!(frames.take::<Data>(), Err(FrameError::TooLarge(_))));
    }

    #[test]
    fn the_greeting_of_version_1_never_changes() {
        let mut wire = Vec::new();
        encode(&ToHost { kind: Some(to_host::Kind::Hello(Hello { version: 1 })) }, &mut wire).unwrap();
        assert_eq!(wire, [4, 0, 0, 0, 0x0a, 2, 0x08, 1]);
    }
}
