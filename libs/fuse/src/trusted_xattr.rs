//! The extended attributes of a share on the host. Each function returns the body of its reply.
//!
//! An overlay inside the guest needs `trusted.*` attributes on its layers. The host's kernel would act on those, so the
//! server stores `trusted.NAME` as `user.smolder.trusted.NAME`, and lets no client use that name directly.

use rustix::io::{Errno, Result};

use crate::nodes::Node;
use crate::wire::{Body, Request, encode, op};
use crate::xattr;

const TRUSTED: &[u8] = b"trusted.";
const STORED_PREFIX: &[u8] = b"user.smolder.";

/// Carries out a `GETXATTR`, a `SETXATTR` or a `REMOVEXATTR`.
pub fn access(node: &Node, request: &Request, body: Body) -> Result<Vec<u8>> {
    let name_offset = if request.opcode == op::REMOVEXATTR { 0 } else { size_of::<[u32; 2]>() };
    let (arguments, name_and_value) = body.0.split_at_checked(name_offset).ok_or(Errno::INVAL)?;
    if as_trusted(name_and_value).is_some() {
        return Err(Errno::PERM);
    }
    let prefix = if name_and_value.starts_with(TRUSTED) { STORED_PREFIX } else { b"" };
    let body = [arguments, prefix, name_and_value].concat();
    xattr::answer(node, request.opcode, Body(&body))
}

/// Answers a `LISTXATTR`. As on a local filesystem, only root is shown the `trusted.*` attributes.
pub fn list(node: &Node, request: &Request, mut body: Body) -> Result<Vec<u8>> {
    let [size, _padding]: [u32; 2] = body.take()?;
    let stored = xattr::list(node, Body(&encode([u32::MAX, 0])))?;
    let shown = stored.split_inclusive(|&byte| byte == 0).filter_map(|name| match as_trusted(name) {
        Some(trusted) => (request.uid == 0).then_some(trusted),
        None => Some(name),
    });
    let names = shown.collect::<Vec<_>>().concat();
    match size {
        0 => Ok(encode(names.len() as u64)),
        _ if names.len() > size as usize => Err(Errno::RANGE),
        _ => Ok(names),
    }
}

/// Returns the `trusted.*` name that a stored name stands for, if it stands for one.
fn as_trusted(stored: &[u8]) -> Option<&[u8]> {
    stored.strip_prefix(STORED_PREFIX).filter(|name| name.starts_with(TRUSTED))
}
