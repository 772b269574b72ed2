//! Derives from the descriptors of `agent.proto` which fields of a guest's message must be looked into.
//!
//! `build.rs` runs this code. The library compiles it only for its tests.

use std::collections::BTreeMap;

use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};

/// The message that a guest sends.
pub const ROOT: &str = ".smolder.agent.v1.ToHost";

/// Returns every message type by its full name. The entry of a map is a message type too.
pub fn messages(descriptors: &FileDescriptorSet) -> BTreeMap<String, &DescriptorProto> {
    let mut scopes: Vec<_> =
        descriptors.file.iter().map(|file| (format!(".{}", file.package()), &file.message_type)).collect();
    let mut messages = BTreeMap::new();
    while let Some((scope, members)) = scopes.pop() {
        for message in members {
            let name = format!("{scope}.{}", message.name());
            scopes.push((name.clone(), &message.nested_type));
            messages.insert(name, message);
        }
    }
    messages
}

/// Returns whether a message type has only single scalars and strings, so that its fields need no counting.
fn is_flat(message: &DescriptorProto) -> bool {
    message.field.iter().all(|field| field.label() != Label::Repeated && field.r#type() != Type::Message)
}

/// Returns a row for [`ROOT`], and then a row for each message type within it that is not flat.
///
/// A row lists the fields that hold such a type, each as its field number and the index of that type's row.
pub fn table(descriptors: &FileDescriptorSet) -> Vec<Vec<(u64, usize)>> {
    let messages = messages(descriptors);
    let mut row_names = vec![ROOT];
    let mut rows = Vec::new();
    while let Some(&name) = row_names.get(rows.len()) {
        let mut row = Vec::new();
        for field in &messages[name].field {
            let inner = field.type_name();
            if field.r#type() != Type::Message || is_flat(messages[inner]) {
                continue;
            }
            let index = row_names.iter().position(|&known| known == inner).unwrap_or_else(|| {
                row_names.push(inner);
                row_names.len() - 1
            });
            row.push((field.number().unsigned_abs().into(), index));
        }
        rows.push(row);
    }
    rows
}
