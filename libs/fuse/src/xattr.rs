//! The requests about extended attributes. Each function returns the body of its reply.

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, getxattr, listxattr, removexattr, setxattr};
use rustix::io::Result;

use crate::nodes::{Node, fd_path};
use crate::wire::{Body, encode, op};

/// Linux's limit on an attribute's value, and on a list of names.
const MAX_XATTR_BYTES: usize = 1 << 16;

/// Answers whichever of the four requests below has this opcode.
pub fn answer(node: &Node, opcode: u32, body: Body) -> Result<Vec<u8>> {
    match opcode {
        op::GETXATTR => get(node, body),
        op::LISTXATTR => list(node, body),
        op::SETXATTR => set(node, body),
        _ => remove(node, body),
    }
}

/// Answers a `GETXATTR`. A client that offers a size of 0 asks only for the value's length.
pub fn get(node: &Node, mut body: Body) -> Result<Vec<u8>> {
    let [size, _padding]: [u32; 2] = body.take()?;
    let name = body.string()?;
    if size == 0 {
        return Ok(encode(getxattr(fd_path(&node.fd), name, &mut [0_u8; 0])? as u64));
    }
    let mut value = buffer_for(size);
    getxattr(fd_path(&node.fd), name, spare_capacity(&mut value))?;
    Ok(value)
}

/// Answers a `LISTXATTR`. A client that offers a size of 0 asks only for the list's length.
pub fn list(node: &Node, mut body: Body) -> Result<Vec<u8>> {
    let [size, _padding]: [u32; 2] = body.take()?;
    if size == 0 {
        return Ok(encode(listxattr(fd_path(&node.fd), &mut [0_u8; 0])? as u64));
    }
    let mut names = buffer_for(size);
    listxattr(fd_path(&node.fd), spare_capacity(&mut names))?;
    Ok(names)
}

/// Carries out a `SETXATTR`. The value is all that follows the name.
pub fn set(node: &Node, mut body: Body) -> Result<Vec<u8>> {
    let [_size, flags]: [u32; 2] = body.take()?;
    let name = body.string()?;
    setxattr(fd_path(&node.fd), name, body.0, XattrFlags::from_bits_retain(flags))?;
    Ok(Vec::new())
}

/// Carries out a `REMOVEXATTR`.
pub fn remove(node: &Node, mut body: Body) -> Result<Vec<u8>> {
    removexattr(fd_path(&node.fd), body.string()?)?;
    Ok(Vec::new())
}

fn buffer_for(size: u32) -> Vec<u8> {
    Vec::with_capacity((size as usize).min(MAX_XATTR_BYTES))
}
