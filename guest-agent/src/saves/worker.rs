//! The code that runs in the save worker. It keeps the tracker's events drained, and answers the steps of saves.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::event::{PollFd, PollFlags, poll};
use smolder_proto::{ChangeBatch, FsRequest, Response, fs_request, save};
use smolder_tracker::Tracker;
use smolder_upper::Pinned;

use crate::cgroup;
use crate::fs_worker::{FsWorker, Requests};
use crate::overlay::Overlay;

/// The least time between two drains. Meanwhile the kernel merges repeated events, and wakes nobody for them.
const DRAIN_INTERVAL: Duration = Duration::from_millis(250);
/// How often, within one `smolder.upper.sync`, the worker looks for changes that cause no event.
const CHECKS_PER_INTERVAL: u32 = 6;

/// Forks a worker that takes `tracker` over, and that writes to the eventfd `changed` when a save is wanted.
pub fn start(container: u32, tracker: Tracker, changed: BorrowedFd, interval: Duration) -> Result<FsWorker> {
    let [events, root] = tracker.descriptors();
    let kept = [events, root, changed].map(|fd| fd.as_raw_fd());
    let now = Instant::now();
    let worker = Worker {
        container,
        tracker,
        changed,
        has_reported: false,
        next_drain: now,
        check_interval: interval / CHECKS_PER_INTERVAL,
        next_check: now,
        cpu_micros: 0,
    };
    FsWorker::spawn(&kept, |socket| worker.run(&socket))
}

struct Worker<'a> {
    container: u32,
    tracker: Tracker,
    changed: BorrowedFd<'a>,
    /// Whether the agent has been told of a change since the last save ended.
    has_reported: bool,
    next_drain: Instant,
    check_interval: Duration,
    next_check: Instant,
    /// The CPU time that the containers had used when the last save began.
    cpu_micros: u64,
}

impl Worker<'_> {
    /// Works until the agent closes the socket.
    fn run(mut self, socket: &UnixStream) -> Result<()> {
        fs::write("/proc/self/oom_score_adj", "-1000")?;
        crate::pending_work::hide_own_timers()?;
        let mut requests = Requests::new(socket);
        loop {
            let [has_request, has_events] = self.wait(socket)?;
            if has_events {
                self.tracker.drain_events()?;
                self.next_drain = Instant::now() + DRAIN_INTERVAL;
            }
            if has_request && !requests.serve_next(|request| self.handle(request))? {
                return Ok(());
            }
            if !self.has_reported && self.wants_save()? {
                rustix::io::write(self.changed, &1_u64.to_ne_bytes())?;
                self.has_reported = true;
            }
        }
    }

    /// Waits for a request, for events, or for a timer. Returns whether there is a request, and whether there are events.
    fn wait(&self, socket: &UnixStream) -> Result<[bool; 2]> {
        let now = Instant::now();
        let may_drain = self.next_drain <= now;
        let needs_check = !self.has_reported
            && (self.tracker.has_opened_files() || self.tracker.has_files_open_for_writing());
        let timers = [(!may_drain).then_some(self.next_drain), needs_check.then_some(self.next_check)];
        let timeout =
            timers.into_iter().flatten().min().map(|at| at.saturating_duration_since(now).try_into());
        let timeout = timeout.transpose()?;
        let events = if may_drain { PollFlags::IN } else { PollFlags::empty() };
        let mut fds = [
            PollFd::new(socket, PollFlags::IN),
            PollFd::from_borrowed_fd(self.tracker.descriptors()[0], events),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        Ok(fds.map(|fd| !fd.revents().is_empty()))
    }

    fn wants_save(&mut self) -> Result<bool> {
        if self.tracker.has_changes() || Instant::now() < self.next_check {
            return Ok(self.tracker.has_changes());
        }
        self.next_check = Instant::now() + self.check_interval;
        self.tracker.check_opened_files()?;
        // A file that is open for writing can change without an event, but only if a process runs.
        Ok(self.tracker.has_changes()
            || (self.tracker.has_files_open_for_writing() && cgroup::total_cpu_micros()? != self.cpu_micros))
    }

    fn handle(&mut self, request: FsRequest) -> Result<Response> {
        let Some(fs_request::Kind::Save(save)) = request.kind else { bail!("this worker only saves") };
        if save.flushes_staged {
            crate::staged::flush_all();
        }
        let mut response = Response::default();
        match save.step.context("this guest's agent is too old for the request")? {
            save::Step::Begin(_) => {
                self.tracker.end_save(None);
                self.cpu_micros = cgroup::total_cpu_micros()?;
                self.tracker.check_opened_files()?;
                response.may_need_save =
                    self.tracker.has_changes() || self.tracker.has_files_open_for_writing();
                response.base_commit = self.tracker.base();
            }
            save::Step::Read(read) => response.changes = Some(self.read(read.ignores_base)?),
            save::Step::End(end) => {
                self.tracker.end_save(Some(end.commit).filter(|&commit| commit != 0));
                self.has_reported = false;
            }
        }
        Ok(response)
    }

    fn read(&mut self, ignores_base: bool) -> Result<ChangeBatch> {
        let mut batch = self.tracker.read(ignores_base)?;
        if batch.is_complete {
            let root = Pinned::new(File::open(Overlay::new(self.container, 0).upper_path())?)?;
            let stats = rustix::fs::fstatvfs(&root.file)?;
            batch.root = Some(root.status_entry());
            batch.used_bytes = (stats.f_blocks - stats.f_bfree) * stats.f_frsize;
        }
        Ok(batch)
    }
}
