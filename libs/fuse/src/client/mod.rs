//! The part of a client that lies between its kernel's `/dev/fuse` and the stream to the server.
//!
//! It keeps the kernel's caches right, by acting on the server's notices. Whatever can wait for the server must not
//! be done by the thread that relays the server's messages, so that work goes to a [worker](run_worker).

pub(crate) mod kernel;
mod listeners;
mod replay;
mod signal;
mod watchers;
mod worker;

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

pub(crate) use self::signal::ChangeListener;
pub use self::signal::ChangeSignal;
pub use self::worker::run_worker;
use crate::notice::Notice;
use crate::wire::{
    self, Body, FOPEN_CACHE_DIR, FOPEN_KEEP_CACHE, Init, NO_HANDLE, OpenOut, Reply, Request, op,
};

/// The first minor version of FUSE that can let a name expire without unmounting what is mounted on it.
const MIN_MINOR_VERSION: u32 = 38;
/// The answer to opening a directory whose cached listing is right.
const CACHED_DIR: OpenOut =
    OpenOut { handle: NO_HANDLE, open_flags: FOPEN_CACHE_DIR | FOPEN_KEEP_CACHE, unused: 0 };

/// What is left to do with a message from the server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// Nothing is left.
    Done,
    /// The message must be passed to the worker.
    ForWorker,
    /// The server's later messages come on its other stream.
    Switched,
}

/// What a client knows of its kernel's caches and requests.
pub struct Client {
    signal: Arc<ChangeSignal>,
    /// Whether anybody waits for the signal, which the worker raises.
    has_listeners: bool,
    /// Whether the kernel is recent enough to cache.
    can_cache: bool,
    /// Whether any server has let the kernel cache.
    has_cached: bool,
    /// Whether any process has asked for a lock.
    has_locked: bool,
    /// The directories that the kernel may open without asking the server.
    cached_dirs: HashSet<u64>,
    /// The directory of each unanswered `OPENDIR`, by the request's ID.
    opening: HashMap<u64, u64>,
    /// The IDs of the unanswered requests whose replies must wait for the notices that come before them.
    barriers: HashSet<u64>,
    /// The sockets for which the worker may have a listener.
    sockets: HashSet<u64>,
    /// Whether any message has been passed to the worker.
    has_worker: bool,
    /// The IDs of the threads that replay events.
    replayers: HashSet<u32>,
}

impl Client {
    /// Makes the client of a new mount. `signal` is raised when the served files change.
    pub fn new(signal: Arc<ChangeSignal>) -> Self {
        Self {
            signal,
            has_listeners: false,
            can_cache: false,
            has_cached: false,
            has_locked: false,
            cached_dirs: HashSet::new(),
            opening: HashMap::new(),
            barriers: HashSet::new(),
            sockets: HashSet::new(),
            has_worker: false,
            replayers: HashSet::new(),
        }
    }

    /// Notes that a [staged directory](crate::staged) waits for the signal from now on.
    pub fn add_listener(&mut self) {
        self.has_listeners = true;
    }

    /// Notes the ID of a thread that calls [`run_worker`].
    pub fn add_replayer(&mut self, thread: u32) {
        self.replayers.insert(thread);
    }

    /// Forgets such a thread, which must have exited.
    pub fn remove_replayer(&mut self, thread: u32) {
        self.replayers.remove(&thread);
    }

    /// Takes one request from the kernel, and returns the bytes to send to the server. They are empty if the request
    /// has been answered here.
    pub fn handle_request(&mut self, device: &File, message: &[u8]) -> Result<Vec<u8>> {
        let mut body = Body(message);
        let mut request: Request = body.take()?;
        let mut bytes = Vec::new();
        let mut arguments = body;
        match request.opcode {
            op::INIT => {
                self.can_cache = arguments.take::<Init>()?.minor >= MIN_MINOR_VERSION;
                if !self.can_cache {
                    self.signal.give_up();
                }
                bytes = self.greeting();
            }
            op::OPENDIR if self.cached_dirs.contains(&request.node) => {
                return Ok(answer(device, request.unique, CACHED_DIR.as_bytes()));
            }
            op::RELEASEDIR if arguments.take() == Ok(NO_HANDLE) => {
                return Ok(answer(device, request.unique, &[]));
            }
            op::OPENDIR => drop(self.opening.insert(request.unique, request.node)),
            // All that the server does at a flush is to release the process's locks.
            op::FLUSH if !self.has_locked => return Ok(answer(device, request.unique, &[])),
            op::SETLK | op::SETLKW => {
                self.has_locked = true;
                self.barriers.insert(request.unique);
            }
            op::STATFS => drop(self.barriers.insert(request.unique)),
            op::FORGET => self.forget(request.node),
            op::BATCH_FORGET => {
                arguments.take::<u64>()?;
                while let Ok([node, _lookups]) = arguments.take::<[u64; 2]>() {
                    self.forget(node);
                }
            }
            _ => {}
        }
        // While the worker replays an event, its group ID is the event's number.
        request.replayed_event = if self.replayers.contains(&request.pid) { request.gid } else { 0 };
        bytes.extend_from_slice(request.as_bytes());
        bytes.extend_from_slice(body.0);
        Ok(bytes)
    }

    /// Takes one message from the server.
    pub fn handle_message(&mut self, device: &File, message: &[u8]) -> io::Result<Outcome> {
        let mut is_for_worker = false;
        match Notice::decode(message)? {
            None => is_for_worker = self.handle_reply(device, message)?,
            Some(Notice::Switched) => return Ok(Outcome::Switched),
            Some(Notice::Caching) => self.has_cached = true,
            Some(Notice::Unwatched) => self.signal.give_up(),
            Some(Notice::DropUnused) => self.drop_unused()?,
            Some(Notice::Attributes { node, .. }) => {
                self.cached_dirs.remove(&node);
                // If the kernel lacks the node, it may be about to add it with the old attributes.
                is_for_worker =
                    kernel::invalidate_attributes(device, node) == Err(Errno::NOENT) || self.has_listeners;
            }
            Some(Notice::Recheck { node, .. }) => {
                self.cached_dirs.remove(&node);
                is_for_worker = kernel::invalidate_attributes(device, node).is_ok() || self.has_listeners;
            }
            Some(Notice::Entry { .. } | Notice::Event(_)) => is_for_worker = true,
            Some(Notice::Socket { node, has_server, reply }) => {
                is_for_worker = self.sockets.remove(&node) || has_server;
                self.sockets.extend(has_server.then_some(node));
                if !is_for_worker {
                    kernel::send(device, &reply);
                }
            }
        }
        self.has_worker |= is_for_worker;
        Ok(if is_for_worker { Outcome::ForWorker } else { Outcome::Done })
    }

    /// Prepares for a new server, which knows nothing of what has changed since the kernel cached it. Returns the first
    /// bytes to send to that server.
    pub fn restart(&mut self) -> io::Result<Vec<u8>> {
        self.opening.clear();
        self.barriers.clear();
        if self.has_cached {
            self.drop_unused()?;
        }
        Ok(self.greeting())
    }

    fn greeting(&self) -> Vec<u8> {
        if self.can_cache { own_request(op::ENABLE_CACHE, &[self.has_cached.into()]) } else { Vec::new() }
    }

    fn forget(&mut self, node: u64) {
        self.cached_dirs.remove(&node);
        self.sockets.remove(&node);
    }

    fn drop_unused(&mut self) -> io::Result<()> {
        self.cached_dirs.clear();
        kernel::drop_unused_names()
    }

    fn handle_reply(&mut self, device: &File, message: &[u8]) -> Result<bool> {
        let mut body = Body(message);
        let unique = body.take::<Reply>()?.unique;
        // A process that gets a lock must find the names as the last holder left them, so the worker passes the reply
        // on after the notices that came before it. With `statfs`, a process can wait for those notices without a lock.
        if self.barriers.remove(&unique) && self.has_worker {
            return Ok(true);
        }
        if let Some(node) = self.opening.remove(&unique)
            && body.take::<OpenOut>().is_ok_and(|opened| opened.open_flags & FOPEN_CACHE_DIR != 0)
        {
            self.cached_dirs.insert(node);
        }
        kernel::send(device, message);
        Ok(false)
    }
}

/// Returns the request which says that the client's later requests come on its other stream.
pub fn switch_request() -> Vec<u8> {
    own_request(op::SWITCH, &[])
}

/// Returns the ID of the kernel's request that a message from the server answers, or 0 if it answers none.
pub fn answered_request(message: &[u8]) -> Result<u64> {
    Ok(match Notice::decode(message)? {
        Some(Notice::Socket { reply, .. }) => Body(&reply).take::<Reply>()?.unique,
        _ => Body(message).take::<Reply>()?.unique,
    })
}

/// Encodes a request that does not come from the kernel.
fn own_request(opcode: u32, body: &[u8]) -> Vec<u8> {
    let length = u32::try_from(size_of::<Request>() + body.len()).expect("the request is short");
    [Request { length, opcode, ..Request::default() }.as_bytes(), body].concat()
}

/// Answers a request without the server, and returns that there is nothing to send.
fn answer(device: &File, unique: u64, body: &[u8]) -> Vec<u8> {
    let mut reply = Vec::new();
    wire::reply(&mut reply, unique, Ok(body));
    kernel::send(device, &reply);
    Vec::new()
}
