//! Looks for work that a standby would hold up: timers that a peer may be waiting for, and holds on the sandbox.
//!
//! A [helper](crate::helper) does the search, because some files in `/proc` cannot be read while their process waits for
//! a share.

mod connections;
mod lock_failures;
mod lock_waits;
mod timeouts;
mod timers;

use std::fs;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use anyhow::{Result, anyhow};
use smolder_proto::{FindPendingWork, PendingWork, Response};

use self::connections::Peers;
pub use self::lock_waits::{LockWaitSearch, LockWatch};
pub use self::timeouts::Timeouts;
use self::timers::TimerList;
pub use self::timers::hide_own_timers;
use crate::fs_worker::{FsReply, FsWorker, Reaper};

/// The ends of the paths of the files that hold a sandbox awake while they are open.
const HOLD_SUFFIXES: [&[u8]; 2] = [b"/smolder.awake", b"/smolder.awake (deleted)"];

/// What the agent knows at the start of a search.
pub struct Facts {
    /// The processes of all containers.
    pub pids: Vec<u32>,
    /// Whether the agent carries a connection for the shim: a forwarded port, or a socket of the host's.
    pub relays_a_connection: bool,
    pub lock_waits: LockWaitSearch,
    /// Whether the guest's clocks stand still while it sleeps, so that a sleep would delay every timer.
    pub clock_stops_in_sleep: bool,
}

/// The search that is under way, if there is one.
#[derive(Default)]
pub struct Search {
    worker: Option<FsWorker>,
    reaper: Reaper,
}

impl Search {
    /// Starts a search. [`Self::cancel`] must have ended the last one.
    pub fn start(&mut self, request_id: u64, request: FindPendingWork, facts: &Facts) -> Result<()> {
        // The list names no owners, so the agent reads it before arming a timer of its own.
        let timer_list = TimerList::read()?;
        let search =
            || Response { pending_work: Some(find(request, facts, &timer_list)), ..Response::default() };
        self.worker = Some(FsWorker::spawn_for_request(request_id, search)?);
        Ok(())
    }

    /// Does what [`Self::start`] does, but looks only for waits for the locks of held containers.
    pub fn start_for_lock_waits(&mut self, request_id: u64, search: &LockWaitSearch) -> Result<()> {
        let search = || Response { lock_waits: search.run(), ..Response::default() };
        self.worker = Some(FsWorker::spawn_for_request(request_id, search)?);
        Ok(())
    }

    /// Returns the socket that is readable when [`Self::receive`] has work to do.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        self.worker.as_ref().map(AsFd::as_fd)
    }

    /// Reads from the helper, and returns the reply to send to the shim once the search has ended.
    pub fn receive(&mut self) -> Option<FsReply> {
        match self.worker.as_mut()?.receive() {
            Ok(None) => None,
            Ok(Some(reply)) => {
                self.reaper.retire(self.worker.take());
                Some(reply)
            }
            Err(_) => self.cancel(),
        }
    }

    /// Gives up any search that is under way, and returns the reply to its request.
    pub fn cancel(&mut self) -> Option<FsReply> {
        let request_id = self.worker.as_ref().and_then(FsWorker::awaited_request);
        self.reaper.retire(self.worker.take());
        Some((request_id?, Err(anyhow!("the search for timers did not finish"))))
    }
}

fn find(request: FindPendingWork, facts: &Facts, timer_list: &TimerList) -> PendingWork {
    let peers = Peers::of(&facts.pids);
    let is_connected = request.has_attached_client || facts.relays_a_connection || peers.count > 0;
    let timers_count = request.timers_always || (request.timers_if_connected && is_connected);
    let next_timer = if timers_count { next_timer(facts, timer_list, &peers, is_connected) } else { None };
    PendingWork {
        // The shim can end a wait for a held container's lock only while the guest is awake.
        is_held: facts.pids.iter().copied().any(holds_awake) || facts.lock_waits.finds_any(),
        next_timer_millis: next_timer.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
    }
}

fn next_timer(facts: &Facts, timer_list: &TimerList, peers: &Peers, is_connected: bool) -> Option<Duration> {
    /// A process that waits for longer than this, as `sleep infinity` does, is not waiting for its timer.
    const NEVER: Duration = Duration::from_secs(365 * 24 * 3600);
    if facts.pids.iter().any(|&pid| timers::would_be_delayed(pid, is_connected)) || timer_list.is_outdated() {
        return Some(Duration::ZERO);
    }
    let first = timer_list.first().into_iter().chain(peers.next_retransmission).min();
    first
        .filter(|&time| time < NEVER)
        .map(|time| if facts.clock_stops_in_sleep { Duration::ZERO } else { time })
}

fn holds_awake(pid: u32) -> bool {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let mut paths = descriptors.filter_map(|descriptor| fs::read_link(descriptor.path()).ok());
    paths.any(|path| HOLD_SUFFIXES.iter().any(|suffix| path.as_os_str().as_bytes().ends_with(suffix)))
}
