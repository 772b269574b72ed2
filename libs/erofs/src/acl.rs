//! Treats POSIX ACLs as Linux would while a layer is extracted, without extracting the layer.
//!
//! An ACL is a 4-byte version, followed by 8-byte entries. Each entry has a 2-byte tag, 2 bytes of
//! permissions and a 4-byte ID, all little-endian.

use crate::format::{ACCESS_ACL, DEFAULT_ACL};
use crate::tree::{Attributes, Content, Xattrs};

// The tags of entries, as `linux/posix_acl.h` names them.
const ACL_USER_OBJ: u8 = 0x01;
const ACL_USER: u8 = 0x02;
const ACL_GROUP_OBJ: u8 = 0x04;
const ACL_GROUP: u8 = 0x08;
const ACL_MASK: u8 = 0x10;
const ACL_OTHER: u8 = 0x20;

/// Returns whether the kernel accepts `acl`. An ACL that the kernel rejects makes its file unreadable.
pub fn is_valid(acl: &[u8]) -> bool {
    let Some((entries, [])) = acl.strip_prefix(&[2, 0, 0, 0]).map(<[u8]>::as_chunks::<8>) else {
        return false;
    };
    let count = |tag| entries.iter().filter(|entry| entry[0] == tag).count();
    let named = count(ACL_USER) + count(ACL_GROUP);
    let masks = count(ACL_MASK);
    let fields_are_valid = entries.iter().all(|entry| matches!(entry, [_, 0, 0..=7, 0, ..]));
    let has_each_base_entry_once = [ACL_USER_OBJ, ACL_GROUP_OBJ, ACL_OTHER].map(count) == [1; 3];
    // Entries for named users or groups require a mask, which is optional without them.
    let mask_is_valid = masks == 1 || (masks == 0 && named == 0);
    let has_only_known_tags = entries.len() == 3 + named + masks;
    fields_are_valid
        && entries.is_sorted_by_key(|entry| entry[0])
        && has_each_base_entry_once
        && mask_is_valid
        && has_only_known_tags
}

/// Returns the ACLs that a new node gets from the default ACL of its `parent`. `content` is `None` for a new
/// directory.
pub fn inherited(parent: &Attributes, content: Option<&Content>) -> Xattrs {
    let names: &[&[u8]] = match content {
        None => &[ACCESS_ACL, DEFAULT_ACL],
        Some(Content::Symlink(_) | Content::LowerLink(_)) => &[],
        Some(_) => &[ACCESS_ACL],
    };
    let Some(default) = parent.xattrs.get(DEFAULT_ACL) else { return Xattrs::new() };
    names.iter().map(|&name| (name.into(), default.clone())).collect()
}

/// Makes the access ACL agree with the mode, as `chmod` does. An ACL that has only the three entries that the
/// mode also expresses is removed.
pub fn sync_with_mode(attributes: &mut Attributes) {
    let Some(acl) = attributes.xattrs.get_mut(ACCESS_ACL) else { return };
    let (entries, _) = acl[4..].as_chunks_mut::<8>();
    if entries.len() == 3 {
        attributes.xattrs.remove(ACCESS_ACL);
        return;
    }
    for entry in entries {
        let shift = match entry[0] {
            ACL_USER_OBJ => 6,
            ACL_MASK => 3,
            ACL_OTHER => 0,
            _ => continue,
        };
        entry[2] = (attributes.permissions >> shift & 7) as u8;
    }
}
