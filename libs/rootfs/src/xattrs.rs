//! Translates extended attributes between a guest and the container's root filesystem on the host.
//!
//! The host's kernel acts on `security.*` and `trusted.*` attributes, so a guest must not choose those. As on a bind mount,
//! the host keeps a `trusted.*` attribute under a `user.*` name.

use rustix::fs::FileType;
use smolder_proto::Entry;

const TRUSTED: &[u8] = b"trusted.";
const RENAMED: &[u8] = b"user.smolder.";
/// The attributes that are written under their own names, apart from `user.*`.
const KEPT: [&[u8]; 3] = [b"security.capability", b"system.posix_acl_access", b"system.posix_acl_default"];
/// ext4 keeps all attributes of a file in one block, and one that it refused would fail the whole write-back.
const MAX_BYTES_PER_FILE: usize = 4000;
/// The space that an attribute takes there beyond its name and its value.
const OVERHEAD_BYTES: usize = 24;
const MAX_NAME_BYTES: usize = 255;

/// Keeps the attributes that the host may have and can store. The journal still has the others.
pub fn for_host(entry: &mut Entry) {
    let takes_user_names =
        matches!(FileType::from_raw_mode(entry.mode), FileType::RegularFile | FileType::Directory);
    let mut room = MAX_BYTES_PER_FILE;
    entry.xattrs.sort_by_key(|xattr| !KEPT.contains(&&xattr.name[..]));
    entry.xattrs.retain_mut(|xattr| {
        if xattr.name.starts_with(TRUSTED) {
            xattr.name = [RENAMED, &xattr.name].concat();
        }
        let is_user =
            takes_user_names && xattr.name.starts_with(b"user.") && xattr.name.len() <= MAX_NAME_BYTES;
        let rest = room.checked_sub(OVERHEAD_BYTES + xattr.name.len() + xattr.value.len());
        let rest = rest.filter(|_| is_user || KEPT.contains(&&xattr.name[..]));
        room = rest.unwrap_or(room);
        rest.is_some()
    });
}

/// Returns whether an attribute on the host is one that no guest sets, such as a security label. A write-back leaves those alone.
pub fn belongs_to_host(name: &[u8]) -> bool {
    !name.starts_with(b"user.") && !KEPT.contains(&name)
}

/// Drops the host's own `trusted.*` attributes. A write-back never removes those, so they would come back after a guest had
/// removed them.
pub fn hide_trusted(entry: &mut Entry) {
    entry.xattrs.retain(|xattr| !xattr.name.starts_with(TRUSTED));
}

/// Undoes the renaming, and drops the label of the host's policy, which means nothing in a guest.
pub fn for_guest(entry: &mut Entry) {
    entry.xattrs.retain(|xattr| xattr.name != b"security.selinux");
    for xattr in &mut entry.xattrs {
        if let Some(name) = xattr.name.strip_prefix(RENAMED).filter(|name| name.starts_with(TRUSTED)) {
            xattr.name = name.into();
        }
    }
}

#[cfg(test)]
mod tests {
    use smolder_proto::Xattr;

    use super::*;

    #[test]
    fn the_host_gets_nothing_that_its_kernel_acts_on_or_that_ext4_would_refuse() {
        let names = |entry: &Entry| {
            Vec::from_iter(entry.xattrs.iter().map(|xattr| xattr.name.escape_ascii().to_string()))
        };
        let given = [
            ("user.large", 5000),
            ("security.selinux", 1),
            ("trusted.overlay.redirect", 1),
            ("security.capability", 20),
        ];
        let xattrs = given.map(|(name, bytes)| Xattr { name: name.into(), value: vec![0; bytes] });
        let mut entry =
            Entry { mode: FileType::RegularFile.as_raw_mode(), xattrs: xattrs.into(), ..Entry::default() };
        for_host(&mut entry);
        assert_eq!(names(&entry), ["security.capability", "user.smolder.trusted.overlay.redirect"]);
        for_guest(&mut entry);
        assert_eq!(names(&entry), ["security.capability", "trusted.overlay.redirect"]);
    }
}
