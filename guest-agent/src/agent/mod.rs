//! The event loop. It passes the shim's requests to [`requests`], and reports output, exits and OOM kills to the shim.
//!
//! An error in a request becomes a failure in the reply. Any other error ends the loop, and with it the guest.

mod guest;
mod requests;
mod snapshots;

use std::convert::Infallible;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow, bail};
use rustix::event::{PollFd, PollFlags, poll};
use smolder_fuse::control::Caller;
use smolder_proto::request::Kind;
use smolder_proto::{
    Credit, Data, ROOTFS_PROXY, Request, Response, SHARES, SocketConnection, to_guest, to_host,
};

pub use self::guest::Guest;
use self::requests::EXEC_CANCELLED;
use crate::dns::{DnsEvent, DnsRelay};
use crate::process::ProcessEvent;
use crate::saves::{Saves, SavesEvent};
use crate::shares::{Shares, SharesEvent};
use crate::sys;

/// What a ready file descriptor means. Each number is a container's number or a process's ID.
#[derive(Clone, Copy)]
enum Event {
    MemoryEvents(u32),
    /// Some container has reached a memory limit.
    MemoryPressure,
    /// The upper of a staged directory has grown.
    StagedGrowth,
    Freezer,
    FsWorker(u32),
    /// The search for pending work has a result.
    Search,
    Saves(u32, SavesEvent),
    Shares(SharesEvent),
    Dns(DnsEvent),
    Process(u32, ProcessEvent),
    Connection,
}

/// Handles events until a fatal error occurs.
pub fn run(guest: &mut Guest) -> Result<Infallible> {
    loop {
        if !guest.is_quiesced {
            for report in guest.runtime.containers.saves_mut().filter_map(Saves::take_report) {
                guest.connection.send(to_host::Kind::SaveWanted(report))?;
            }
        }
        guest.shares.take_if(|shares| shares.has_lost_server());
        if let Some(shares) = &mut guest.shares {
            shares.start_worker_if_needed()?;
            shares.adjust_transport(!guest.is_frozen, &mut guest.connection)?;
        }
        reply_if_frozen(guest)?;
        guest.runtime.processes.remove_ended_connections();
        guest.connection.flush();
        for (event, flags) in wait(guest)? {
            match event {
                Event::MemoryEvents(number) => guest.runtime.report_oom(number, guest.connection.outbox())?,
                Event::MemoryPressure => guest.balance_spill(),
                Event::StagedGrowth => {
                    guest.staged.take_growth();
                    guest.balance_spill();
                }
                // The next round of the loop looks at the freezer.
                Event::Freezer => {}
                Event::FsWorker(number) => relay_fs_reply(guest, number)?,
                Event::Search => {
                    let reply = guest.search.receive();
                    guest.relay(reply)?;
                }
                Event::Saves(number, event) => handle_saves_event(guest, number, event, flags)?,
                Event::Shares(event) => handle_shares_event(guest, event, flags)?,
                Event::Dns(event) => handle_dns_event(guest, event)?,
                Event::Process(id, ProcessEvent::SetupReport) => finish_setup(guest, id)?,
                Event::Process(id, event) => guest
                    .use_streams(id, |runtime, outbox| runtime.handle_event(id, event, flags, outbox))??,
                Event::Connection => drop(guest.connection.read()),
            }
        }
        handle_messages(guest)?;
    }
}

/// Waits until a descriptor is ready or the next memory sample is due, and returns the ready events.
fn wait(guest: &mut Guest) -> Result<Vec<(Event, PollFlags)>> {
    let is_sampling = !guest.is_quiesced && !guest.runtime.processes.is_empty();
    if is_sampling && guest.peaks.sample_if_due() {
        guest.balance_spill();
    }
    let timeout = if is_sampling { Some(guest.peaks.time_to_next_sample().try_into()?) } else { None };
    let interests = interests(guest);
    let mut fds: Vec<_> =
        interests.iter().map(|&(_, fd, flags)| PollFd::from_borrowed_fd(fd, flags)).collect();
    rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
    let events = interests.iter().zip(&fds).map(|(&(event, ..), fd)| (event, fd.revents()));
    Ok(events.filter(|(_, flags)| !flags.is_empty()).collect())
}

/// Lists the descriptors to poll, in the order in which their events are handled.
fn interests(guest: &Guest) -> Vec<(Event, BorrowedFd<'_>, PollFlags)> {
    let mut interests = Vec::new();
    for (number, container) in guest.runtime.containers.iter() {
        if let Some(socket) = container.fs_worker_socket() {
            interests.push((Event::FsWorker(number), socket, PollFlags::IN));
        }
        for (event, fd) in container.saves().interests(guest.is_quiesced) {
            interests.push((Event::Saves(number, event), fd, PollFlags::IN));
        }
    }
    interests.extend(guest.search.socket().map(|socket| (Event::Search, socket, PollFlags::IN)));
    if !guest.is_quiesced {
        for (number, container) in guest.runtime.containers.iter() {
            let cgroup = container.cgroup();
            interests.push((Event::MemoryEvents(number), cgroup.memory_events(), PollFlags::PRI));
            if guest.pending_freeze.is_some() {
                interests.push((Event::Freezer, cgroup.events(), PollFlags::PRI));
            }
        }
        if let Some(spill) = &guest.spill {
            interests.push((Event::MemoryPressure, spill.memory_events(), PollFlags::PRI));
        }
        interests.extend(guest.staged.growth().map(|growth| (Event::StagedGrowth, growth, PollFlags::IN)));
        for (event, fd, flags) in guest.shares.iter().flat_map(Shares::interests) {
            interests.push((Event::Shares(event), fd, flags));
        }
        for (event, fd) in guest.dns.iter().flat_map(DnsRelay::interests) {
            interests.push((Event::Dns(event), fd, PollFlags::IN));
        }
        for (id, process) in guest.runtime.processes.iter() {
            for (event, fd, flags) in process.interests() {
                interests.push((Event::Process(id, event), fd, flags));
            }
        }
    }
    // The connection comes last, because a request can remove what the other events refer to.
    interests.push((Event::Connection, guest.connection.as_fd(), PollFlags::IN));
    interests
}

/// Answers the pending Freeze request if every container has stopped, and the shares have no direct connection.
fn reply_if_frozen(guest: &mut Guest) -> Result<()> {
    if let Some(request_id) = guest.pending_freeze
        && guest.runtime.containers.are_frozen()?
        && guest.shares.iter().all(Shares::is_on_link)
    {
        guest.pending_freeze = None;
        let may_need_save = guest.runtime.containers.saves_mut().any(|saves| saves.may_need_save());
        let response = Response { may_need_save, ..Response::default() };
        guest.connection.reply(request_id, Ok(response))?;
    }
    Ok(())
}

fn relay_fs_reply(guest: &mut Guest, number: u32) -> Result<()> {
    let reply = guest.runtime.containers.receive_fs_reply(number)?;
    guest.relay(reply)
}

fn handle_shares_event(guest: &mut Guest, event: SharesEvent, flags: PollFlags) -> Result<()> {
    let Some(shares) = &mut guest.shares else { return Ok(()) };
    match shares.handle_event(event, flags, &mut guest.connection)? {
        Some((Caller { node, uid, gid }, socket)) => {
            let connection = SocketConnection { node, uid, gid, ..SocketConnection::default() };
            guest.runtime.connect_to_host(connection, socket.into(), guest.connection.outbox())
        }
        None => Ok(()),
    }
}

fn handle_dns_event(guest: &mut Guest, event: DnsEvent) -> Result<()> {
    let Some((transport, socket)) = guest.dns.as_mut().and_then(|dns| dns.handle_event(event)) else {
        return Ok(());
    };
    let connection = SocketConnection { dns: Some(transport.into()), ..SocketConnection::default() };
    guest.runtime.connect_to_host(connection, socket, guest.connection.outbox())
}

fn handle_saves_event(guest: &mut Guest, number: u32, event: SavesEvent, flags: PollFlags) -> Result<()> {
    let saves = guest.runtime.containers.get_mut(number)?.saves_mut();
    let replies = saves.handle_event(event, flags);
    if guest.pending_freeze.is_some() {
        saves.sync_calls_mut().restart_all();
    }
    guest.relay_save_replies(replies)
}

/// Answers the Create or Exec request of a child that has reported how its set-up went.
fn finish_setup(guest: &mut Guest, id: u32) -> Result<()> {
    let process = guest.runtime.processes.get_mut(id).context("an event names an unknown process")?;
    let container = process.container().and_then(|number| guest.runtime.containers.get_mut(number).ok());
    let sync_calls = container.map(|container| container.saves_mut().sync_calls_mut());
    let Some((request_id, mut outcome)) = process.receive_setup_report(sync_calls)? else {
        return Ok(());
    };
    let pid = process.pid().context("a reaped process reported on its set-up")?;
    // Tracking begins only now, so that the mount points which the set-up has made cause no save.
    if let Some(container) = guest.runtime.containers.find_by_init(id) {
        outcome = outcome.and_then(|()| container.track_as_configured());
    }
    if outcome.is_err() {
        sys::kill(pid, libc::SIGKILL)?;
        process.reap()?;
        guest.runtime.processes.remove(id);
    }
    if let Some(container) = guest.runtime.containers.find_by_init(id) {
        container.hold_mount_namespace(pid);
    }
    guest.peaks.expect_change();
    let pids = vec![pid.as_raw_pid().cast_unsigned()];
    guest.connection.reply(request_id, outcome.map(|()| Response { pids, ..Response::default() }))
}

/// Handles every whole message that has been read.
fn handle_messages(guest: &mut Guest) -> Result<()> {
    while let Some(message) = guest.connection.next_message()? {
        match message.kind {
            Some(to_guest::Kind::Request(request)) => handle_request(guest, request)?,
            Some(to_guest::Kind::Data(data)) => handle_data(guest, data)?,
            Some(to_guest::Kind::Credit(credit)) => handle_credit(guest, &credit),
            None => bail!("the shim sent a message that this agent does not know"),
        }
    }
    Ok(())
}

fn handle_request(guest: &mut Guest, request: Request) -> Result<()> {
    let request_id = request.id;
    // If the guest has stalled, the shim may already have reported this exec as failed.
    if let Some(Kind::Exec(spec)) = &request.kind
        && guest.connection.has_forget_for(spec.id)?
    {
        return guest.connection.reply(request_id, Err(anyhow!(EXEC_CANCELLED)));
    }
    match requests::serve(guest, request).transpose() {
        Some(result) => guest.connection.reply(request_id, result),
        None => Ok(()),
    }
}

fn handle_data(guest: &mut Guest, data: Data) -> Result<()> {
    if data.process == SHARES
        && let Some(shares) = &mut guest.shares
    {
        return shares.receive(data, &mut guest.connection);
    }
    if data.process == ROOTFS_PROXY && data.offset == 0 {
        guest.runtime.start_rootfs_proxy();
    }
    guest.use_streams(data.process, |runtime, outbox| match runtime.processes.get_mut(data.process) {
        Some(process) => process.receive_input(data, outbox),
        None => Ok(()),
    })?
}

fn handle_credit(guest: &mut Guest, credit: &Credit) {
    if credit.process == SHARES {
        if let Some(shares) = &mut guest.shares {
            shares.credit(credit);
        }
    } else if let Some(process) = guest.runtime.processes.get_mut(credit.process) {
        process.credit(credit);
    }
}
