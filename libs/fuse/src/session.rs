//! The event loop: moves bytes between a server and its client, and carries out control messages.
//!
//! A broken stream ends the session. A control message that fails is only reported to its sender.

use std::ffi::CString;
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use zerocopy::IntoBytes;

use crate::cache::OwnChanges;
use crate::control::{ControlSocket, Kind};
use crate::error::{ProtocolError, StateError};
use crate::server::Server;
use crate::transport::Transport;
use crate::wire::{Body, Messages, Request, op};
use crate::{sockets, state};

/// How often the server tries again for a lock that a request waits for. No event tells it that another
/// process has released a lock.
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// The least time between two reports of changes that no request has prompted. A busy writer on the host then wakes
/// the client only so often.
const REPORT_INTERVAL: Duration = Duration::from_millis(5);

/// The most bytes of requests, and also of replies, to buffer for a client that is not reading. A kernel
/// whose processes are frozen has at most a dozen requests in flight.
const MAX_BUFFERED_BYTES: usize = 16 << 20;

/// A server, with the requests that it has yet to carry out and the replies that it has yet to send.
pub struct Session {
    server: Server,
    label: String,
    input: Messages,
    output: Vec<u8>,
    /// The server's `mountinfo`, if a change to its mounts is to reach the client.
    mounts: Option<File>,
    next_report: Instant,
}

/// Which of a session's sources have something to read, or have ended.
struct Readiness {
    requests: bool,
    control: bool,
    changes: bool,
    mounts: bool,
}

impl Session {
    /// Makes a session that serves the directory `root`. `label` describes what `root` holds, and a saved
    /// state can be restored only under the label that it was saved with.
    pub fn new(root: OwnedFd, label: String) -> io::Result<Self> {
        Ok(Self {
            server: Server::new(root)?,
            label,
            input: Messages::default(),
            output: Vec::new(),
            mounts: None,
            next_report: Instant::now(),
        })
    }

    /// Sets how the session watches for changes, once its client has asked to cache. The watches count against the
    /// quota of the user `uid`. The entries `unwatched` of the served directory are never cached. `mounts` is the
    /// process's open `mountinfo`.
    pub fn with_watches(mut self, uid: u32, unwatched: Vec<CString>, mounts: File) -> Self {
        self.server.cache.configure(uid, unwatched);
        Self { mounts: Some(mounts), ..self }
    }

    /// Has the session give out only IDs above `last`, for a client that still has the nodes and handles of
    /// an earlier server.
    pub fn with_ids_after(mut self, last: u64) -> Self {
        self.server.nodes.set_last_id(last);
        self.server.handles.set_last_id(last);
        self
    }

    /// Has the session pass `trusted.*` attributes on under their own names, as a server inside the guest may.
    pub fn with_real_trusted_xattrs(mut self) -> Self {
        self.server.has_real_trusted_xattrs = true;
        self
    }

    /// Makes a session that continues from the state in `saved`. The server that saved the state must have
    /// ended, or it would still hold the client's locks.
    ///
    /// The records of the shares with the numbers `postponed` wait for [`Kind::RestoreShare`].
    pub fn restore(
        root: OwnedFd,
        label: String,
        saved: File,
        postponed: &[usize],
        when_full: state::WhenFull,
        copy_dir: Option<state::CopyDir>,
    ) -> io::Result<Self> {
        let mut session = Self::new(root, label)?;
        session.server.copy_dir = copy_dir;
        session.server.postponed =
            state::Postponed::new(postponed.iter().map(|number| number.to_string().into()));
        state::restore(&mut session.server, &session.label, saved, when_full)?;
        Ok(session)
    }

    /// Serves the client until `requests` or `control` ends.
    ///
    /// The thread's working directory must be its `/proc/self/fd`, through which inodes are opened. The
    /// server changes the thread's effective IDs and the umask to those of each request's caller. If there is
    /// a control socket, `replies` must be non-blocking, or a control message could wait for the client.
    pub fn serve(
        mut self,
        requests: &File,
        replies: &File,
        mut control: Option<ControlSocket>,
    ) -> io::Result<()> {
        let mut transport = Transport::new(requests, replies);
        loop {
            let ready = self.wait(&transport, control.as_ref())?;
            if ready.requests && !transport.receive(&mut self.input)? {
                return Ok(());
            }
            if ready.control
                && let Some(control) = &mut control
            {
                let Some((kind, file)) = control.receive()? else { return Ok(()) };
                let result = match file {
                    None => Err(ProtocolError::NoFile.into()),
                    Some(_)
                        if matches!(kind, Kind::Save { .. })
                            && !self.finish_pending_requests(&mut transport)? =>
                    {
                        Err(StateError::TooManyReplies.into())
                    }
                    Some(file) => self.handle_control_message(&mut transport, kind, file),
                };
                self.server.cache.flush(&mut self.output);
                control.answer(&result)?;
            }
            if ready.mounts {
                self.server.reset_cache();
                self.server.cache.flush(&mut self.output);
            }
            if ready.changes {
                self.next_report = Instant::now() + REPORT_INTERVAL;
            }
            // While the client is not reading, the changes wait in the kernel's queue, which is bounded.
            if self.output.is_empty() && (ready.changes || !ready.requests) {
                self.server.report_changes(OwnChanges::default(), &mut self.output);
            }
            // A request is carried out only when all earlier replies are sent, which bounds the output.
            while transport.send(&mut self.output)? && self.handle_next_request(&mut transport)? {}
            self.server.retry_locks(&mut self.output);
            transport.send(&mut self.output)?;
        }
    }

    /// Carries out the next request that has arrived, and returns false if there is none.
    fn handle_next_request(&mut self, transport: &mut Transport) -> io::Result<bool> {
        let Some(message) = self.input.take()? else { return Ok(false) };
        if Body(message).take::<Request>().is_ok_and(|request| request.opcode == op::SWITCH) {
            transport.switch()?;
        } else {
            self.server.handle(message, &mut self.output)?;
        }
        Ok(true)
    }

    /// Waits until there is something to read, room to write a reply, or work that is due.
    fn wait(&self, transport: &Transport, control: Option<&ControlSocket>) -> io::Result<Readiness> {
        let flag_if = |flag, is_wanted| if is_wanted { flag } else { PollFlags::empty() };
        // Requests are received even while replies wait, so that all of them can be here before a save.
        let has_room = self.input.buffered_bytes() < MAX_BUFFERED_BYTES;
        let now = Instant::now();
        let may_report = self.output.is_empty();
        let has_output = !self.output.is_empty() || transport.is_switch_due();
        let is_pausing = now < self.next_report;
        let sources = [
            (Some(transport.requests()), flag_if(PollFlags::IN, has_room)),
            (control.map(AsFd::as_fd), PollFlags::IN),
            (self.server.cache.fd().filter(|_| may_report && !is_pausing), PollFlags::IN),
            (self.mounts.as_ref().filter(|_| may_report).map(AsFd::as_fd), PollFlags::PRI),
            (Some(transport.replies().as_fd()), flag_if(PollFlags::OUT, has_output)),
        ];
        let mut fds: Vec<_> =
            sources.iter().filter_map(|&(fd, flags)| Some(PollFd::from_borrowed_fd(fd?, flags))).collect();
        let deadlines = [
            self.server.locks.has_waiters().then_some(now + LOCK_RETRY_INTERVAL),
            self.server.cache.deadline().filter(|_| may_report),
            is_pausing.then_some(self.next_report),
        ];
        let timeout = deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(now));
        let timeout = timeout.map(Timespec::try_from).transpose().map_err(io::Error::other)?;
        retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;

        let mut results = fds.iter().map(|fd| !fd.revents().is_empty());
        let [requests, control, changes, mounts, _] =
            sources.map(|(fd, _)| fd.is_some() && results.next() == Some(true));
        Ok(Readiness { requests, control, changes, mounts })
    }

    fn handle_control_message(
        &mut self,
        transport: &mut Transport,
        kind: Kind,
        mut file: File,
    ) -> io::Result<()> {
        match kind {
            Kind::Start { .. } => Err(ErrorKind::InvalidInput.into()),
            Kind::AddDirect => transport.add_direct(file),
            Kind::Connect(caller) => {
                Ok(sockets::connect(&self.server.nodes, &self.server.gates, caller, &file)?)
            }
            Kind::Save { max_data_bytes } => state::save(&mut self.server, &self.label, file, max_data_bytes),
            Kind::RestoreShare(number) => {
                state::restore_share(&mut self.server, number.to_string().as_bytes())
            }
            Kind::SetRules => {
                let mut rules = Vec::new();
                file.read_to_end(&mut rules)?;
                self.server.gates.set_rules(&rules);
                self.server.reset_cache();
                Ok(())
            }
            Kind::ReportDenials => file.write_all(&self.server.gates.take_denials()),
            Kind::ReportRestoredLocks => file.write_all(state::restored_locks(&mut self.server).as_bytes()),
            Kind::Withdraw => Ok(self.server.withdraw(file.into())?),
        }
    }

    /// Carries out every request that the client has sent, and buffers the replies. Returns false if the
    /// replies grow too large for that.
    fn finish_pending_requests(&mut self, transport: &mut Transport) -> io::Result<bool> {
        while self.output.len() < MAX_BUFFERED_BYTES {
            if !self.handle_next_request(transport)?
                && (!is_readable(transport.requests())? || !transport.receive(&mut self.input)?)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// Returns whether a read of `file` would return at once.
fn is_readable(file: BorrowedFd) -> io::Result<bool> {
    let mut fds = [PollFd::new(&file, PollFlags::IN)];
    Ok(retry_on_intr(|| poll(&mut fds, Some(&Timespec::default())))? > 0)
}
