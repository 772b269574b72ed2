//! The guest's part in incremental saves: it tells the shim when a save is wanted, and passes the steps of each save
//! to a worker.
//!
//! The worker is a [`helper`](crate::helper) process, because reading a file can wait for a lock whose holder waits
//! for a share. It is forked at the first event, so a container that leaves its upper alone has none.

mod sync_calls;
mod worker;

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use smolder_proto::{FsRequest, Reattach, Response, Save, SaveWanted, fs_request, save};
use smolder_tracker::{Restored, Tracker};

pub use self::sync_calls::{SyncCalls, load_sync_filter};
use crate::fs_worker::{FsReply, FsWorker, Reaper};
use crate::overlay::uppers_path;

/// An upper that may grow by less than this is on a host whose disk is nearly full.
const SMALL_ROOM_BYTES: u64 = 1 << 30;

/// The state of the saves of one container's uppers.
#[derive(Default)]
pub struct Saves {
    container: u32,
    /// The value of `smolder.upper.sync`.
    interval: Duration,
    state: State,
    /// The steps that wait for the worker, each with the ID of its request.
    queue: VecDeque<(u64, Save)>,
    /// The worker has reported a change, or the last save has to be repeated.
    has_changes: bool,
    /// The host needs a commit even if the tracker finds no change.
    needs_commit: bool,
    /// What the shim has been told since the last save ended.
    reported: Option<SaveWanted>,
    sync_calls: SyncCalls,
    reaper: Reaper,
}

#[derive(Default)]
enum State {
    #[default]
    Untracked,
    /// Nothing has happened to the uppers yet.
    Watching(Box<Tracker>),
    /// A worker has the tracker, and writes to the eventfd `changed` when the uppers have changed.
    Working { worker: FsWorker, changed: OwnedFd },
}

/// What a ready file descriptor of the saves means.
#[derive(Clone, Copy)]
pub enum SavesEvent {
    /// The tracker has its first event.
    FirstEvent,
    Changed,
    WorkerReply,
    /// The seccomp listener with this descriptor has a call, or has hung up.
    SyncCall(i32),
}

impl Saves {
    pub fn new(container: u32) -> Self {
        Self { container, ..Self::default() }
    }

    /// Begins to track the uppers, unless that has begun. They were restored from the commit `base`, if that is not 0,
    /// and `restored` describes their files.
    pub fn track(&mut self, interval: Duration, base: u64, restored: Restored) -> Result<()> {
        self.interval = interval;
        if let State::Untracked = self.state {
            let tracker = start_tracker(self.container, base, restored).context(
                "smolder.upper.sync needs a guest kernel of 6.5 or later, with fanotify; set it to never to do without",
            )?;
            self.state = State::Watching(Box::new(tracker));
        }
        Ok(())
    }

    /// Hands the saves to a new task, which may want none. `pids` lists the container's processes.
    pub fn reattach(&mut self, request: &Reattach, pids: impl FnOnce() -> Vec<u32>) -> Result<()> {
        let millis = if self.container == 0 { request.sync_millis } else { request.pod_sync_millis };
        let interval = Duration::from_millis(millis);
        self.queue.clear();
        self.reported = None;
        if let State::Working { worker, .. } = &mut self.state {
            worker.abandon_request();
        }
        if interval.is_zero() {
            self.stop();
            return Ok(());
        }
        // Writes through a mapping that was made before the tracker started cause no event.
        self.needs_commit |= request.needs_save
            || (matches!(self.state, State::Untracked) && pids().into_iter().any(has_writable_file_mapping));
        self.track(interval, 0, Restored::default())
    }

    /// Stops tracking, and frees all that the tracker knows of the files.
    pub fn stop(&mut self) {
        if let State::Working { worker, .. } = std::mem::take(&mut self.state) {
            self.reaper.retire(Some(worker));
        }
        self.has_changes = false;
        self.needs_commit = false;
    }

    /// Does what [`Self::stop`] does, and waits until the worker has zeroed its memory and exited.
    pub fn scrub(&mut self) {
        self.stop();
        self.reaper.wait_for_all();
    }

    /// Stops tracking for a container that is being removed, and leaves its workers to `reaper`.
    pub fn end(mut self, reaper: &mut Reaper) {
        self.stop();
        reaper.take_over(self.reaper);
    }

    pub fn sync_calls_mut(&mut self) -> &mut SyncCalls {
        &mut self.sync_calls
    }

    /// Returns whether the uppers may have changed since tracking began.
    pub fn may_need_save(&self) -> bool {
        match &self.state {
            State::Untracked => self.needs_commit,
            State::Watching(tracker) => self.needs_commit || is_readable(tracker.descriptors()[0]),
            State::Working { .. } => true,
        }
    }

    /// Notes that the shim may have dropped the last report, as it does when it suspends the guest.
    pub fn forget_report(&mut self) {
        self.reported = None;
    }

    /// Returns the next report to send to the shim, if there is one.
    pub fn take_report(&mut self) -> Option<SaveWanted> {
        let is_urgent = self.sync_calls.are_waiting();
        let is_wanted = is_urgent || self.has_changes || self.needs_commit;
        let is_news = self.reported.is_none_or(|reported| is_urgent && !reported.is_urgent);
        (is_wanted && is_news).then(|| *self.reported.insert(SaveWanted { is_urgent }))
    }

    /// Lists the descriptors to poll. A quiesced guest waits only for the worker's replies.
    pub fn interests(&self, is_quiesced: bool) -> Vec<(SavesEvent, BorrowedFd<'_>)> {
        let mut interests = match &self.state {
            State::Untracked => Vec::new(),
            State::Watching(tracker) => vec![(SavesEvent::FirstEvent, tracker.descriptors()[0])],
            State::Working { worker, changed } => {
                vec![(SavesEvent::Changed, changed.as_fd()), (SavesEvent::WorkerReply, worker.as_fd())]
            }
        };
        interests.extend(self.sync_calls.listeners().map(|(key, fd)| (SavesEvent::SyncCall(key), fd)));
        interests.retain(|(event, _)| !is_quiesced || matches!(event, SavesEvent::WorkerReply));
        interests
    }

    /// Handles an event, and returns the replies that are due to the shim.
    pub fn handle_event(&mut self, event: SavesEvent, flags: PollFlags) -> Vec<FsReply> {
        let mut replies = Vec::new();
        match (event, &mut self.state) {
            (SavesEvent::FirstEvent, _) => {
                if let Err(error) = self.start_worker() {
                    crate::kmsg::log(&format!("cannot track the container's files: {error:#}"));
                }
            }
            (SavesEvent::Changed, State::Working { changed, .. }) => {
                self.has_changes |= rustix::io::read(changed, &mut [0; 8]).is_ok();
            }
            (SavesEvent::WorkerReply, State::Working { worker, .. }) => match worker.receive() {
                Ok(reply) => replies.extend(reply),
                Err(error) => {
                    replies.extend(worker.awaited_request().map(|request_id| (request_id, Err(error))));
                    self.lose_tracker();
                }
            },
            (SavesEvent::SyncCall(key), state) => {
                self.sync_calls.receive(key, flags);
                if matches!(state, State::Untracked) && !self.needs_commit {
                    self.sync_calls.begin_save();
                    self.sync_calls.end_save(true);
                }
                // A clone that has changed nothing has no commit yet, and a sync must give it one.
                self.needs_commit |= self.sync_calls.are_waiting();
            }
            (SavesEvent::Changed | SavesEvent::WorkerReply, _) => {}
        }
        for (_, result) in &mut replies {
            if let Ok(response) = result {
                response.may_need_save |= self.needs_commit;
            }
        }
        replies.extend(self.dispatch());
        replies
    }

    /// Queues one step of a save, and returns the replies that are due to the shim.
    pub fn request(&mut self, request_id: u64, save: Save) -> Vec<FsReply> {
        match save.step {
            Some(save::Step::Begin(_)) => self.sync_calls.begin_save(),
            Some(save::Step::End(end)) => {
                self.sync_calls.end_save(!end.has_failed);
                self.needs_commit &= end.commit == 0;
                // The worker reports whatever changes after a successful save. The upper's size limit is recomputed
                // only at the end of a save, so saves also continue while the host is short of space.
                self.has_changes = end.has_failed || end.room_bytes < SMALL_ROOM_BYTES;
                self.reported = None;
            }
            Some(save::Step::Read(_)) | None => {}
        }
        self.queue.push_back((request_id, save));
        self.dispatch()
    }

    /// Gives the worker the next step, if it is free. Returns the failures of the steps that it cannot be given.
    fn dispatch(&mut self) -> Vec<FsReply> {
        let mut failures = Vec::new();
        while !matches!(&self.state, State::Working { worker, .. } if !worker.is_idle())
            && let Some((request_id, save)) = self.queue.pop_front()
        {
            if let Err(error) = self.send(request_id, save) {
                failures.push((request_id, Err::<Response, _>(error)));
            }
        }
        failures
    }

    fn send(&mut self, request_id: u64, save: Save) -> Result<()> {
        self.track(self.interval, 0, Restored::default())?;
        self.start_worker()?;
        let State::Working { worker, .. } = &mut self.state else {
            unreachable!("the worker has been started")
        };
        worker.send(request_id, &FsRequest { kind: Some(fs_request::Kind::Save(save)), namespace: 0 })
    }

    fn start_worker(&mut self) -> Result<()> {
        let tracker = match std::mem::take(&mut self.state) {
            State::Watching(tracker) => tracker,
            other => {
                self.state = other;
                return Ok(());
            }
        };
        let fork = || -> Result<State> {
            let changed = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let worker = worker::start(self.container, *tracker, changed.as_fd(), self.interval)?;
            Ok(State::Working { worker, changed })
        };
        self.state = fork().inspect_err(|_| self.needs_commit = true)?;
        Ok(())
    }

    /// Goes on without a worker that has died. The next save starts a new tracker, and sends everything.
    fn lose_tracker(&mut self) {
        self.stop();
        self.needs_commit = true;
    }
}

fn start_tracker(container: u32, base: u64, restored: Restored) -> Result<Tracker> {
    // Before Linux 6.5, a write through an overlay causes no event on the upper's filesystem.
    let uname = rustix::system::uname();
    let release: Vec<u32> =
        uname.release().to_str()?.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    ensure!(release[..] >= [6, 5][..], "the kernel is too old");
    Ok(Tracker::start(uppers_path(container).as_ref(), base, restored)?)
}

/// Returns whether a process has a shared, writable mapping of a file that has a name.
fn has_writable_file_mapping(pid: u32) -> bool {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    String::from_utf8_lossy(&maps).lines().any(|line| {
        let permissions = line.split(' ').nth(1).unwrap_or_default();
        permissions.contains('w') && permissions.ends_with('s') && !line.ends_with(" (deleted)")
    })
}

fn is_readable(fd: BorrowedFd) -> bool {
    poll(&mut [PollFd::from_borrowed_fd(fd, PollFlags::IN)], Some(&Timespec::default())) != Ok(0)
}
