//! Removes an applied entry from the upper, so that its path follows the host again.

use std::ffi::{CStr, CString};
use std::fs::File;
use std::path::Path;

use prost::Message;
use rustix::fs::{self, AtFlags, OFlags, XattrFlags};
use rustix::io::{Errno, Result};
use smolder_proto::AppliedEntry;

use super::layers::{Found, Stamp};
use super::tree::{Invalidation, Tree};
use crate::wire::ROOT;

/// Setting this extended attribute on the root is the request to release the entry that is encoded in the value.
pub const REQUEST_XATTR: &CStr = c"trusted.smolder.release";

/// Has the staged directory on `mount_point` release `entry`, unless the entry has changed since it was applied.
pub fn release(mount_point: &Path, entry: &AppliedEntry) -> Result<()> {
    fs::setxattr(mount_point, REQUEST_XATTR, &entry.encode_to_vec(), XattrFlags::empty())
}

/// Carries out what [`release`] has asked for.
pub fn handle(tree: &mut Tree, request: &[u8]) -> Result<()> {
    let entry = AppliedEntry::decode(request).or(Err(Errno::INVAL))?;
    let names = entry.path.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b"." | b".."));
    let mut names =
        names.map(CString::new).collect::<std::result::Result<Vec<_>, _>>().or(Err(Errno::INVAL))?;
    let name = names.pop().ok_or(Errno::INVAL)?;
    let mut dir = ROOT;
    for name in &names {
        let Some(child) = tree.find(dir, name)? else { break };
        dir = child;
    }
    let depth = std::iter::successors(Some(dir), |&id| Some(tree.get(id).ok()?.names.first()?.0)).count() - 1;
    let result = if depth == names.len() { release_name(tree, dir, &name, &entry) } else { Ok(()) };
    tree.tidy(dir);
    result
}

fn release_name(tree: &mut Tree, parent: u64, name: &CStr, entry: &AppliedEntry) -> Result<()> {
    let Some(upper) = tree.upper_at(parent, name)? else { return Ok(()) };
    if !is_as_applied(&upper, entry)? {
        return Ok(());
    }
    let lower = tree.lower_at(parent, name)?;
    let flags = if upper.is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match fs::unlinkat(&tree.upper(parent)?.fd, name, flags) {
        Err(Errno::NOTEMPTY) => return Ok(()),
        removed => removed?,
    }
    tree.invalidate_contents(parent);
    let Some(&id) = tree.get(parent)?.children.get(name) else {
        tree.invalidate(Invalidation::Entry { parent, name: name.into(), is_gone: false });
        return Ok(());
    };
    tree.invalidate_contents(id);
    // The inode is kept and pointed at the host's file, so that open descriptors stay valid.
    match lower.filter(|lower| {
        lower.node.kind == upper.node.kind && (upper.is_dir() || upper.metadata.stx_nlink == 1)
    }) {
        Some(lower) => {
            tree.set_upper(id, None)?;
            let inode = tree.get_mut(id)?;
            inode.stamp = Stamp::of(Some(&lower));
            inode.lower = (!lower.is_dir()).then_some(lower.node);
        }
        None => {
            tree.invalidate(Invalidation::Entry { parent, name: name.into(), is_gone: !upper.is_dir() });
            tree.detach(parent, name);
        }
    }
    Ok(())
}

fn is_as_applied(Found { node, metadata }: &Found, entry: &AppliedEntry) -> Result<bool> {
    let size = if node.kind.is_file() { metadata.stx_size } else { 0 };
    let status = (metadata.stx_mode.into(), metadata.stx_uid, metadata.stx_gid, size);
    let has_unapplied_names = !node.kind.is_dir() && metadata.stx_nlink.saturating_sub(1) > entry.other_names;
    if has_unapplied_names || status != (entry.mode, entry.uid, entry.gid, entry.size) {
        return Ok(false);
    }
    Ok(if node.kind.is_symlink() {
        fs::readlinkat(&node.fd, c"", [])?.as_bytes() == entry.content
    } else if size > 0 {
        let digest = smolder_sparse::digest(&File::from(node.open(OFlags::RDONLY)?), 0..size);
        digest.is_ok_and(|digest| digest[..] == entry.content)
    } else {
        true
    })
}
