//! Lets the client's processes connect to the Unix sockets that have a server on the host.
//!
//! A kernel finds a socket's listener by the socket's inode, so the client needs a [listener](crate::client) of its own
//! for each such socket. A socket's attributes are never cached, so every `connect` causes a `GETATTR`, and the reply
//! tells the client to make that listener.
//!
//! `bind` works only on a new name. The client therefore binds to an *alias* in the served directory. The server does
//! not create the alias, and answers with the node of the existing socket.

use std::ffi::CStr;
use std::fs::File;
use std::os::fd::AsFd;

use rustix::fs::{AtFlags, StatVfsMountFlags, StatxAttributes, StatxFlags, fstatvfs, statx};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};

use crate::control::Caller;
use crate::create::as_user;
use crate::gates::Enforcer;
use crate::nodes::{Nodes, fd_path};

const ALIAS_PREFIX: &str = "socket-";

/// What is bound to the file of a socket.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Binding {
    /// Nothing is, as when the socket's server has ended.
    None,
    /// A socket that takes connections.
    Stream,
    /// A socket that takes datagrams.
    Datagram,
}

/// Finds out what is bound to the socket file at `path`. A server does not notice this.
pub fn binding(path: &str) -> Result<Binding> {
    let probe = net::socket(AddressFamily::UNIX, SocketType::DGRAM, None)?;
    match net::connect(probe, &SocketAddrUnix::new(path)?) {
        Ok(()) => Ok(Binding::Datagram),
        Err(Errno::PROTOTYPE) => Ok(Binding::Stream),
        Err(Errno::CONNREFUSED) => Ok(Binding::None),
        Err(error) => Err(error),
    }
}

/// Returns the alias of a socket's node.
pub(crate) fn alias(node: u64) -> String {
    format!("{ALIAS_PREFIX}{node}")
}

/// Returns the socket whose alias is `name`.
pub(crate) fn find_by_alias(nodes: &Nodes, name: &CStr) -> Option<u64> {
    let id = name.to_str().ok()?.strip_prefix(ALIAS_PREFIX)?.parse().ok()?;
    nodes.get(id).ok()?.kind.is_socket().then_some(id)
}

/// Returns whether a socket has a server to which the client may connect.
pub(crate) fn has_server(nodes: &Nodes, gates: &Enforcer, id: u64) -> bool {
    reachable_path(nodes, gates, id).and_then(|path| binding(&path)) == Ok(Binding::Stream)
}

/// Connects `socket`, which must not block. The server at the other end sees the caller's IDs as those of its peer.
pub(crate) fn connect(nodes: &Nodes, gates: &Enforcer, caller: Caller, socket: &File) -> Result<()> {
    let address = SocketAddrUnix::new(reachable_path(nodes, gates, caller.node)?)?;
    as_user(caller.uid, caller.gid, || net::connect(socket.as_fd(), &address))
}

/// Returns a path to a socket, unless the client may not connect to it.
///
/// Linux lets a process connect through a read-only mount, and the socket's server may then change files on its behalf.
/// So a socket inside a read-only directory is refused. A socket that is a share by itself is allowed even if it is
/// read-only, because the user has named it.
fn reachable_path(nodes: &Nodes, gates: &Enforcer, id: u64) -> Result<String> {
    let node = nodes.get(id)?;
    let is_readonly = fstatvfs(&node.fd)?.f_flag.contains(StatVfsMountFlags::RDONLY);
    let attributes = statx(&node.fd, c"", AtFlags::EMPTY_PATH, StatxFlags::empty())?.stx_attributes;
    let is_shared_itself = || {
        attributes.contains(StatxAttributes::MOUNT_ROOT)
            && nodes.path(id).is_some_and(|path| !path.contains(&b'/'))
    };
    if !node.kind.is_socket() || (is_readonly && !is_shared_itself()) || !gates.allows_writing(nodes, id) {
        return Err(Errno::ACCESS);
    }
    Ok(fd_path(&node.fd))
}
