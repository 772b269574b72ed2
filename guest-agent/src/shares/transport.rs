//! Carries the FUSE messages of the shares: on two streams of the link to the shim, or on a [`Direct`] connection.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::event::PollFlags;
use smolder_fuse::client::switch_request;
use smolder_fuse::wire::Messages;
use smolder_proto::{Credit, Data, FlowControl, SHARES, SharesPort, Stream, WINDOW, to_host};

use super::direct::{Direct, Stage};
use crate::connection::Connection;
use crate::sys;

/// The shares count as busy when the link has carried this many of their bytes.
const BUSY_BYTES: u64 = 64 << 10;

/// The way to one file server.
#[derive(Default)]
pub struct Transport {
    /// The offset of the next byte in the link's stream of requests.
    sent: u64,
    /// How many bytes of that stream the shim has passed on.
    delivered: u64,
    /// The offset of the next byte in the link's stream of replies.
    received: u64,
    flow_control: FlowControl,
    replies: Messages,
    /// How many bytes the link had carried when a direct connection was last asked for, or last forbidden.
    counted_from: u64,
    /// The socket to which the shim has been asked to make a direct connection.
    listener: Option<OwnedFd>,
    direct: Option<Direct>,
}

impl Transport {
    /// Returns whether another request may be sent. A request is sent whole, so on the link it may go past the credit,
    /// into the stream's reserve.
    pub fn has_room(&self) -> bool {
        match self.direct.as_ref().filter(|direct| direct.carries_requests()) {
            Some(direct) => !direct.has_unsent_bytes(),
            None => self.sent < self.delivered + WINDOW,
        }
    }

    /// Returns whether a snapshot would lose no message.
    pub fn is_on_link(&self) -> bool {
        self.direct.is_none()
    }

    /// Returns the descriptor for [`Self::handle_event`], with the events to poll it for.
    pub fn interest(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        let listener = self.listener.as_ref().map(|listener| (listener.as_fd(), PollFlags::IN));
        self.direct.as_ref().map(Direct::interest).or(listener)
    }

    pub fn send(&mut self, bytes: Vec<u8>, connection: &mut Connection) -> Result<()> {
        if let Some(direct) = self.direct.as_mut().filter(|direct| direct.carries_requests()) {
            // A broken connection is noticed when it is next polled.
            let _ = direct.send(&bytes);
            return Ok(());
        }
        let data = Data { process: SHARES, stream: Stream::Stdout.into(), offset: self.sent, bytes };
        self.sent += data.bytes.len() as u64;
        connection.send(to_host::Kind::Data(data))
    }

    /// Takes the shim's credit for the stream of requests.
    pub fn credit(&mut self, credit: &Credit) {
        self.delivered = credit.delivered;
    }

    /// Takes bytes of the link's stream of replies.
    pub fn receive(&mut self, data: Data, connection: &mut Connection) -> Result<()> {
        ensure!(data.offset == self.received, "FUSE jumped from byte {} to {}", self.received, data.offset);
        self.received += data.bytes.len() as u64;
        self.replies.receive_buffer().extend(data.bytes);
        if self.flow_control.due(self.received) {
            let stream = Stream::Stdin.into();
            let credit = Credit { process: SHARES, stream, delivered: self.received, is_closed: false };
            connection.send(to_host::Kind::Credit(credit))?;
        }
        Ok(())
    }

    /// Handles an event of the listener or of the direct connection. Fails if the file server has ended.
    pub fn handle_event(&mut self, flags: PollFlags, connection: &mut Connection) -> Result<()> {
        match &mut self.direct {
            None => {
                let accepted =
                    self.listener.as_ref().and_then(|listener| sys::accept_from_host(listener.as_fd()).ok());
                self.direct = accepted.map(Direct::new);
                self.listener.take_if(|_| self.direct.is_some());
            }
            Some(direct) if direct.stage() == Stage::Accepted => {
                if direct.receive_greeting() {
                    return self.switch(Stage::Opening, connection);
                }
                self.direct = None;
            }
            Some(direct) => {
                direct.flush()?;
                if !(flags - PollFlags::OUT).is_empty() {
                    direct.receive()?;
                }
            }
        }
        Ok(())
    }

    /// Takes the server's next message, if all of it has arrived.
    pub fn next_message(&mut self) -> Result<Option<&[u8]>> {
        Ok(self.direct.as_mut().and_then(Direct::replies).unwrap_or(&mut self.replies).take()?)
    }

    /// Notes that the server's later messages come on its other stream.
    pub fn follow_server(&mut self) -> Result<()> {
        let direct = self.direct.as_mut().context("the file server has switched unasked")?;
        match direct.stage() {
            Stage::Opening => direct.set_stage(Stage::Open),
            _ => self.direct = None,
        }
        Ok(())
    }

    /// Asks for a direct connection if the shares are busy, or takes the next step in giving it up unless `is_allowed`.
    pub fn advance(&mut self, is_allowed: bool, connection: &mut Connection) -> Result<()> {
        let carried = self.sent + self.received;
        if !is_allowed {
            self.counted_from = carried;
            self.listener = None;
            self.direct.take_if(|direct| direct.stage() == Stage::Accepted);
            if self.direct.as_ref().is_some_and(|direct| direct.stage() == Stage::Open) {
                self.switch(Stage::Closing, connection)?;
            }
        } else if self.listener.is_none()
            && self.direct.is_none()
            && carried - self.counted_from >= BUSY_BYTES
        {
            self.counted_from = carried;
            // If the guest has no memory for the socket, the link goes on carrying the messages.
            if let Ok((listener, port)) = sys::listen_for_host() {
                self.listener = Some(listener);
                connection.send(to_host::Kind::SharesPort(SharesPort { port }))?;
            }
        }
        Ok(())
    }

    /// Frees the buffer that still holds past replies.
    pub fn scrub(&mut self) {
        self.replies = Messages::default();
    }

    fn switch(&mut self, next: Stage, connection: &mut Connection) -> Result<()> {
        self.send(switch_request(), connection)?;
        self.direct.iter_mut().for_each(|direct| direct.set_stage(next));
        Ok(())
    }
}
