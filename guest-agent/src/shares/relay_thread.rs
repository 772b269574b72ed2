//! A thread that relays the messages of the shares while the agent's main thread uses a pipe.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::thread;

use anyhow::{Result, anyhow};
use rustix::event::{PollFd, PollFlags, poll};
use smolder_proto::{SHARES, to_guest};

use super::{Shares, SharesEvent};
use crate::connection::{Connection, Outbox};

/// Calls `work`, and relays the messages of the shares meanwhile.
///
/// A process that copies from a share to a pipe with `sendfile` holds the pipe's lock while it waits for the host.
/// Reading, writing and closing the pipe all wait for that lock, even with `O_NONBLOCK`. If the agent did so on the
/// thread that relays the host's reply, both would wait for ever.
///
/// The thread has ended when this function returns, because the agent must have only one thread when it forks.
pub fn relay_during<T>(
    shares: &mut Shares,
    connection: &mut Connection,
    work: impl FnOnce(&mut Outbox) -> T,
) -> Result<T> {
    let mut outbox = Outbox::default();
    let done = io::pipe().ok();
    let result = thread::scope(|scope| {
        let (shares, connection) = (&mut *shares, &mut *connection);
        // If the thread cannot be started, `work` runs without it. That deadlocks only if a process is splicing from a
        // share at that moment.
        let relay = done.and_then(|(reader, writer)| {
            let thread =
                thread::Builder::new().spawn_scoped(scope, move || relay(shares, connection, reader.as_fd()));
            Some((thread.ok()?, writer))
        });
        let result = work(&mut outbox);
        if let Some((thread, writer)) = relay {
            drop(writer);
            thread.join().map_err(|_| anyhow!("the thread that relays the shares has panicked"))??;
        }
        anyhow::Ok(result)
    })?;
    connection.outbox().append(outbox);
    Ok(result)
}

/// Relays messages until `done` is ready, or until the host is gone.
fn relay(shares: &mut Shares, connection: &mut Connection, done: BorrowedFd) -> Result<()> {
    // The first round does not wait, because the main thread may have read messages that it has not handled yet.
    let mut ready = Vec::new();
    loop {
        for (event, flags) in ready {
            shares.handle_event(event, flags, connection)?;
        }
        for message in connection.take_stream_messages(SHARES)? {
            match message.kind {
                Some(to_guest::Kind::Data(data)) => shares.receive(data, connection)?,
                Some(to_guest::Kind::Credit(credit)) => shares.credit(&credit),
                _ => {}
            }
        }
        connection.flush();
        if connection.has_ended() || shares.has_lost_server() {
            return Ok(());
        }

        // The worker's events add processes, so they are left to the main thread.
        let interests: Vec<_> =
            shares.interests().filter(|(event, ..)| !matches!(event, SharesEvent::Worker)).collect();
        let mut fds = vec![PollFd::new(&done, PollFlags::IN), PollFd::new(connection, PollFlags::IN)];
        fds.extend(interests.iter().map(|&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags)));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            return Ok(());
        }
        let events = interests.iter().zip(&fds[2..]).map(|(&(event, ..), fd)| (event, fd.revents()));
        ready = events.filter(|(_, flags)| !flags.is_empty()).collect();
    }
}
