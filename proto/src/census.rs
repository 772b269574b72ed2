//! Counts the parts of a guest's message before it is decoded. A part can take two bytes on the wire
//! and hundreds in memory, so the limit on a message's length does not bound what it costs.

/// The messages on the way to a repeated field.
#[derive(Clone, Copy)]
enum Within {
    ToHost,
    Reply,
    Response,
    Member,
    Piece,
    Entry,
}

impl Within {
    fn field(self, number: u64) -> Option<Self> {
        match (self, number) {
            (Self::ToHost, 2) => Some(Self::Reply),
            (Self::Reply, 3) | (Self::Member, 2) => Some(Self::Response),
            (Self::Response, 3) => Some(Self::Piece),
            (Self::Response, 8) => Some(Self::Member),
            (Self::Piece, 1) => Some(Self::Entry),
            _ => None,
        }
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let digits = bytes.split_off(..=bytes.iter().take(10).position(|&byte| byte < 0x80)?)?;
    Some(digits.iter().rev().fold(0, |value, &digit| value << 7 | u64::from(digit & 0x7f)))
}

/// Its strings and messages, at any depth. `None` if it has more than `most`, or is malformed.
pub fn count_parts(message: &[u8], most: usize) -> Option<usize> {
    let (mut unread, mut count) = (vec![(Within::ToHost, message)], 0);
    while let Some((within, mut bytes)) = unread.pop() {
        while !bytes.is_empty() {
            let key = varint(&mut bytes)?;
            let length = match key & 7 {
                0 => varint(&mut bytes).map(|_| 0)?,
                1 => 8,
                2 => varint(&mut bytes)?.try_into().ok()?,
                5 => 4,
                _ => return None,
            };
            let value = bytes.split_off(..length)?;
            if key & 7 == 2 {
                count = Some(count + 1).filter(|&count| count <= most)?;
                unread.extend(within.field(key >> 3).map(|inner| (inner, value)));
            }
        }
    }
    Some(count)
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::{Entry, Piece, Reply, Response, ToHost, Xattr, piece, reply, to_host};

    #[test]
    fn it_finds_the_parts_at_every_depth() {
        let entry = Entry { xattrs: vec![Xattr::default(); 1000], size: u64::MAX, ..Entry::default() };
        let pieces = vec![Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) }; 3];
        let member = Response { pieces, paths: vec![Vec::new(); 20], ..Response::default() };
        let answer =
            Response { pod_containers: [(7, member)].into(), upper_bytes: 300, ..Response::default() };
        let reply = Reply { id: 1, result: Some(reply::Result::Response(Box::new(answer))) };
        let wire = ToHost { kind: Some(to_host::Kind::Reply(reply)) }.encode_to_vec();
        let parts = 4 + 20 + 3 * (2 + 1000);
        assert_eq!([count_parts(&wire, parts), count_parts(&wire, parts - 1)], [Some(parts), None]);
        assert!((1..wire.len()).all(|length| count_parts(&wire[..length], parts).is_none()));
    }
}
