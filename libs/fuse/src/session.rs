//! Moves bytes between a server and its client, and carries out its owner's orders.
//! A broken stream ends the session. A failed order is only reported.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::orders::{ControlSocket, Kind};
use crate::server::Server;
use crate::state;
use crate::wire::Messages;

/// No event tells that another process has given up a lock.
const LOCK_RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The most bytes of requests, and of replies, to hold for a client that is not reading. A kernel
/// whose processes are frozen has a dozen requests open at most.
const MAX_HELD: usize = 16 << 20;

pub struct Session {
    server: Server,
    label: String,
    input: Messages,
    output: Vec<u8>,
}

impl Session {
    /// `label` says what `root` holds. A state is taken up only under the label it was saved with.
    pub fn new(root: OwnedFd, label: String) -> io::Result<Self> {
        Ok(Self { server: Server::new(root)?, label, input: Messages::default(), output: Vec::new() })
    }

    /// Gives out only numbers above `last`, for a client that still knows those of an earlier server.
    pub fn numbering_after(mut self, last: u64) -> Self {
        (self.server.nodes.last_id, self.server.files.last_handle) = (last, last);
        self
    }

    /// Goes on where the server that wrote `saved` was, which must have ended: it holds the locks.
    pub fn restore(root: OwnedFd, label: String, saved: File) -> io::Result<Self> {
        let mut session = Self::new(root, label)?;
        state::restore(&mut session.server, &session.label, saved)?;
        Ok(session)
    }

    /// Serves until `requests` ends. The thread's working directory must be its `/proc/self/fd`,
    /// through which inodes are opened. Its effective IDs and its umask follow the requests.
    /// With `orders`, `replies` must not block, or an order would wait for the client.
    pub fn serve(
        mut self,
        requests: &File,
        replies: &File,
        mut orders: Option<ControlSocket>,
    ) -> io::Result<()> {
        loop {
            let wanted = |flag, wanted| if wanted { flag } else { PollFlags::empty() };
            let mut events = vec![
                PollFd::new(requests, wanted(PollFlags::IN, self.has_room())),
                PollFd::new(replies, wanted(PollFlags::OUT, !self.output.is_empty())),
            ];
            events.extend(orders.as_ref().map(|orders| PollFd::new(orders, PollFlags::IN)));
            let patience = self.server.locks.has_waiters().then_some(&LOCK_RETRY);
            retry_on_intr(|| poll(&mut events, patience))?;
            let [readable, ordered] =
                [0, 2].map(|n| events.get(n).is_some_and(|event| !event.revents().is_empty()));

            if readable && !self.receive(requests)? {
                return Ok(());
            }
            if let Some(orders) = orders.as_mut().filter(|_| ordered) {
                let Some((kind, number, file)) = orders.next_order()? else { return Ok(()) };
                let done = match file {
                    None => Err(io::Error::other("the order came without a file")),
                    Some(_) if kind == Kind::Save && !self.catch_up(requests)? => {
                        Err(io::Error::other("too many replies are unread"))
                    }
                    Some(file) => self.obey(kind, file),
                };
                orders.answer(number, &done)?;
            }
            while self.send(replies)?
                && let Some(message) = self.input.take()?
            {
                self.server.handle(message, &mut self.output)?;
            }
            self.server.retry_locks(&mut self.output);
            self.send(replies)?;
        }
    }

    fn obey(&mut self, kind: Kind, mut file: File) -> io::Result<()> {
        let mut rules = Vec::new();
        match kind {
            Kind::Save => state::save(&mut self.server, &self.label, file),
            Kind::Gate => file.read_to_end(&mut rules).map(|_| self.server.gates.set(&rules)),
            Kind::Report => file.write_all(&self.server.gates.take_refused()),
            Kind::Withdraw => Ok(self.server.withdraw(file.into())?),
        }
    }

    /// Requests are taken in even while replies wait, so that all can be here before a save.
    fn has_room(&self) -> bool {
        self.input.waiting() < MAX_HELD
    }

    /// False at the stream's end.
    fn receive(&mut self, requests: &File) -> io::Result<bool> {
        Ok(rustix::io::read(requests, spare_capacity(self.input.space()))? > 0)
    }

    /// True if no reply is left.
    fn send(&mut self, mut replies: &File) -> io::Result<bool> {
        while !self.output.is_empty() {
            match replies.write(&self.output) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                written => drop(self.output.drain(..written?)),
            }
        }
        Ok(true)
    }

    /// Carries out each request that has arrived, and holds its reply. False if those grow too many.
    fn catch_up(&mut self, requests: &File) -> io::Result<bool> {
        while self.output.len() < MAX_HELD {
            if let Some(message) = self.input.take()? {
                self.server.handle(message, &mut self.output)?;
                continue;
            }
            let mut event = [PollFd::new(requests, PollFlags::IN)];
            if retry_on_intr(|| poll(&mut event, Some(&Timespec::default())))? == 0
                || !self.receive(requests)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
