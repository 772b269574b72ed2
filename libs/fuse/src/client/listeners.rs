//! Listens in the client's kernel in place of the servers of the host's [sockets](crate::sockets).

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;

use rustix::net::sockopt::socket_peercred;
use rustix::net::{Shutdown, shutdown};

use super::kernel;
use crate::control::{self, Caller, Kind};
use crate::sockets::alias;

/// The most listeners. Beyond that, the least recently used one is closed until its socket is next used.
const MAX_LISTENERS: usize = 64;

/// A reply about a socket, which waits until the socket has a listener if, and only if, it has a server.
pub struct Check {
    pub node: u64,
    pub has_server: bool,
    pub reply: Vec<u8>,
}

/// A listener with a thread that accepts its connections. Dropping it ends both.
struct Listener {
    node: u64,
    socket: Arc<UnixListener>,
}

/// Carries out `checks` until the channel is closed. Each connection is sent to `owner` as a control message.
pub fn run(device: &File, mount_point: &Path, owner: &UnixStream, checks: Receiver<Check>) {
    let mut listeners = VecDeque::new();
    for Check { node, has_server, reply } in checks {
        let index = listeners.iter().position(|listener: &Listener| listener.node == node);
        let known = index.and_then(|index| listeners.remove(index));
        // If the listener cannot be started, the kernel refuses the connection.
        let start = || Listener::start(mount_point, node, owner).ok();
        listeners.extend(has_server.then(|| known.or_else(start)).flatten());
        if listeners.len() > MAX_LISTENERS {
            listeners.pop_front();
        }
        kernel::send(device, &reply);
    }
}

impl Listener {
    fn start(mount_point: &Path, node: u64, owner: &UnixStream) -> io::Result<Self> {
        let socket = Arc::new(UnixListener::bind(mount_point.join(alias(node)))?);
        let listener = Self { node, socket: Arc::clone(&socket) };
        let owner = owner.try_clone()?;
        thread::Builder::new().spawn(move || while pass_on_connection(&socket, node, &owner).is_ok() {})?;
        Ok(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This refuses further connections, and makes `accept` fail once it has returned those that are queued.
        let _ = shutdown(&self.socket, Shutdown::Read);
    }
}

fn pass_on_connection(listener: &UnixListener, node: u64, owner: &UnixStream) -> io::Result<()> {
    let (connection, _) = listener.accept()?;
    let peer = socket_peercred(&connection)?;
    let caller = Caller { node, uid: peer.uid.as_raw(), gid: peer.gid.as_raw() };
    control::send(owner, Kind::Connect(caller), Some(&OwnedFd::from(connection).into()))
}
