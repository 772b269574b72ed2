//! What Linux does to POSIX ACLs while a layer is extracted, done without extracting it.
//!
//! An ACL is a 4-byte version and then 8-byte entries: tag, permissions, ID.

use crate::format::{ACCESS_ACL, DEFAULT_ACL};
use crate::tree::{Attributes, Content, Xattrs};

const OWNER: u8 = 0x01;
const USER: u8 = 0x02;
const OWNING_GROUP: u8 = 0x04;
const GROUP: u8 = 0x08;
const MASK: u8 = 0x10;
const OTHER: u8 = 0x20;

/// Whether the kernel would take it. One that it would not makes its file unreadable.
pub fn is_valid(acl: &[u8]) -> bool {
    let Some((entries, [])) = acl.strip_prefix(&[2, 0, 0, 0]).map(<[u8]>::as_chunks::<8>) else {
        return false;
    };
    let count = |tag| entries.iter().filter(|entry| entry[0] == tag).count();
    let named = count(USER) + count(GROUP);
    entries.iter().all(|entry| matches!(entry, [_, 0, 0..=7, 0, ..]))
        && entries.is_sorted_by_key(|entry| entry[0])
        && [OWNER, OWNING_GROUP, OTHER].map(count) == [1; 3]
        && (usize::from(named > 0)..=1).contains(&count(MASK))
        && entries.len() == 3 + named + count(MASK)
}

/// The ACLs that a new node gets from its directory's default ACL.
pub fn inherited(parent: &Attributes, content: Option<&Content>) -> Xattrs {
    let names: &[&[u8]] = match content {
        None => &[ACCESS_ACL, DEFAULT_ACL],
        Some(Content::Symlink(_) | Content::LinkDown(_)) => &[],
        Some(_) => &[ACCESS_ACL],
    };
    let default = parent.xattrs.get(DEFAULT_ACL);
    names.iter().filter_map(|&name| Some((name.into(), default?.clone()))).collect()
}

/// Makes the access ACL agree with the mode, as `chmod` does, and drops one that says no more.
pub fn follow_mode(attributes: &mut Attributes) {
    let Some(acl) = attributes.xattrs.get_mut(ACCESS_ACL) else { return };
    let (entries, _) = acl[4..].as_chunks_mut::<8>();
    if entries.len() == 3 {
        attributes.xattrs.remove(ACCESS_ACL);
        return;
    }
    for entry in entries {
        let shift = match entry[0] {
            OWNER => 6,
            MASK => 3,
            OTHER => 0,
            _ => continue,
        };
        entry[2] = (attributes.permissions >> shift & 7) as u8;
    }
}
