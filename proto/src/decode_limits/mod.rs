//! Bounds the memory that decoding a guest's message can take.
//!
//! An empty string or nested message takes two bytes on the wire and up to hundreds in memory, so the limit
//! on a frame's length is not enough. This module counts such length-delimited fields before any is decoded.
//! `build.rs` derives from `agent.proto` where the fields can be nested, so the count follows the schema.

#[cfg(test)]
mod nesting;

/// For each message type, the fields to look into: a field number, and the index of the field's own row.
/// Row 0 is `ToHost`.
type NestingTable<'a> = &'a [&'a [(u64, usize)]];

const NESTING: NestingTable = include!(concat!(env!("OUT_DIR"), "/nesting_table.rs"));

// The wire types of protobuf.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

const MAX_VARINT_BYTES: usize = 10;

/// Counts the strings and messages in an encoded `ToHost`, at every depth, except those inside a message
/// that has only single scalars and strings.
///
/// Returns `None` if there are more than `limit`, or if the encoding is malformed.
pub fn count_fields(to_host: &[u8], limit: usize) -> Option<usize> {
    count_with(NESTING, to_host, limit)
}

fn count_with(table: NestingTable, to_host: &[u8], limit: usize) -> Option<usize> {
    let mut unread = vec![(table[0], to_host)];
    let mut count = 0;
    while let Some((row, mut bytes)) = unread.pop() {
        while !bytes.is_empty() {
            let key = take_varint(&mut bytes)?;
            let (field_number, wire_type) = (key >> 3, key & 7);
            let value = take_value(&mut bytes, wire_type)?;
            if wire_type != LENGTH_DELIMITED {
                continue;
            }
            count += 1;
            if count > limit {
                return None;
            }
            if let Some(&(_, inner)) = row.iter().find(|&&(number, _)| number == field_number) {
                unread.push((table[inner], value));
            }
        }
    }
    Some(count)
}

/// Removes one field's value from the front of `bytes`. The value of a varint is returned as empty.
fn take_value<'a>(bytes: &mut &'a [u8], wire_type: u64) -> Option<&'a [u8]> {
    let length = match wire_type {
        VARINT => take_varint(bytes).map(|_| 0)?,
        FIXED_64 => 8,
        LENGTH_DELIMITED => take_varint(bytes)?.try_into().ok()?,
        FIXED_32 => 4,
        _ => return None,
    };
    bytes.split_off(..length)
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(MAX_VARINT_BYTES).position(|&byte| byte < 0x80)?;
    let digits = bytes.split_off(..=last)?;
    Some(digits.iter().rev().fold(0, |value, &digit| value << 7 | u64::from(digit & 0x7f)))
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::field_descriptor_proto::{Label, Type};
    use prost_types::{FieldDescriptorProto, FileDescriptorSet};

    use super::*;
    use crate::{Entry, Piece, Reply, Response, ToHost, Xattr, piece, reply, to_host};

    const LIMIT: usize = 100;

    fn descriptors() -> FileDescriptorSet {
        Message::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/agent_descriptors.bin"))[..]).unwrap()
    }

    fn length_delimited(field: &FieldDescriptorProto, value: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        prost::encoding::bytes::encode(field.number().unsigned_abs(), &value.to_vec(), &mut wire);
        wire
    }

    /// Returns, for each path from `message` to a repeated field, a message with over [`LIMIT`] elements there.
    fn oversized_messages(descriptors: &FileDescriptorSet, message: &str, depth: usize) -> Vec<Vec<u8>> {
        let mut oversized = Vec::new();
        for field in &nesting::messages(descriptors)[message].field {
            if field.label() == Label::Repeated {
                oversized.push(length_delimited(field, &[]).repeat(LIMIT + 1));
            }
            if field.r#type() == Type::Message && depth > 0 {
                let inner = oversized_messages(descriptors, field.type_name(), depth - 1);
                oversized.extend(inner.iter().map(|inner| length_delimited(field, inner)));
            }
        }
        oversized
    }

    fn bounds_every_repeated_field(table: NestingTable, descriptors: &FileDescriptorSet) -> bool {
        let oversized = oversized_messages(descriptors, nesting::ROOT, 10);
        assert!(oversized.len() > 10);
        assert!(oversized.iter().all(|wire| count_with(table, wire, 2 * LIMIT).is_some()));
        oversized.iter().all(|wire| count_with(table, wire, LIMIT).is_none())
    }

    /// Checks that the built-in table misses something in a changed schema, and that a derived table does not.
    fn assert_table_follows(changed: &FileDescriptorSet) {
        assert!(!bounds_every_repeated_field(NESTING, changed));
        let derived = nesting::table(changed);
        let derived: Vec<_> = derived.iter().map(Vec::as_slice).collect();
        assert!(bounds_every_repeated_field(&derived, changed));
    }

    #[test]
    fn every_repeated_field_of_the_schema_is_bounded() {
        assert!(bounds_every_repeated_field(NESTING, &descriptors()));
    }

    #[test]
    fn the_table_follows_renumbered_fields() {
        let mut changed = descriptors();
        for field in changed.file[0].message_type.iter_mut().flat_map(|message| &mut message.field) {
            field.number = Some(field.number() + 40);
        }
        assert_table_follows(&changed);
    }

    #[test]
    fn the_table_follows_a_new_repeated_field() {
        for name in ["Exited", "Failure", "Xattr", "Refusal"] {
            let mut changed = descriptors();
            let message = changed.file[0].message_type.iter_mut().find(|message| message.name() == name);
            message.unwrap().field.push(FieldDescriptorProto {
                number: Some(99),
                label: Some(Label::Repeated.into()),
                r#type: Some(Type::String.into()),
                ..FieldDescriptorProto::default()
            });
            assert_table_follows(&changed);
        }
    }

    #[test]
    fn fields_are_counted_at_every_depth() {
        let xattr = Xattr { name: b"user.a".into(), value: b"b".into() };
        let entry = Entry { xattrs: vec![xattr; 1000], size: u64::MAX, ..Entry::default() };
        let pieces = vec![Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) }; 3];
        let pod_container = Response { pieces, paths: vec![Vec::new(); 20], ..Response::default() };
        let response =
            Response { pod_containers: [(7, pod_container)].into(), upper_bytes: 300, ..Response::default() };
        let reply = Reply { id: 1, result: Some(reply::Result::Response(Box::new(response))) };
        let wire = ToHost { kind: Some(to_host::Kind::Reply(reply)) }.encode_to_vec();

        let fields = 4 + 20 + 3 * (2 + 1000);
        assert_eq!(count_fields(&wire, fields), Some(fields));
        assert_eq!(count_fields(&wire, fields - 1), None);
        assert!((1..wire.len()).all(|length| count_fields(&wire[..length], fields).is_none()));
    }
}
