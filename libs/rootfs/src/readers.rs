//! Holds up each program that opens a container's root filesystem on the host, until the files there are current.
//!
//! Another snapshotter does not tell Smolder when `commit`, `diff` or `export` is about to read a container. But each of
//! them begins by opening the container's own directory, and fanotify can delay that.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};
use std::thread;

use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyEvent, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use rustix::event::{PollFd, PollFlags, poll};

/// The watch on one directory. When it is dropped, or its process ends, every open goes ahead.
pub struct ReaderWatch {
    _stop: PipeWriter,
}

impl ReaderWatch {
    /// Calls `refresh` whenever another process opens `dir`. If that returns false, the open fails with `EPERM`.
    pub fn start(dir: &File, refresh: impl Fn() -> bool + Send + 'static) -> io::Result<Self> {
        let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
        let group = Arc::new(Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC)?);
        let mask = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_ONDIR;
        let (stopped, _stop) = io::pipe()?;
        let (readers, waiting) = mpsc::channel();

        // A write-back opens the directory too, so one thread must go on answering while the other waits for it.
        let responder = Arc::clone(&group);
        thread::Builder::new().spawn(move || {
            while let Ok(first) = waiting.recv() {
                let events: Vec<FanotifyEvent> = waiting.try_iter().chain([first]).collect();
                let response = if refresh() { Response::FAN_ALLOW } else { Response::FAN_DENY };
                events.iter().for_each(|event| respond(&responder, event, response));
            }
        })?;
        let receiver = Arc::clone(&group);
        thread::Builder::new().spawn(move || {
            if let Err(error) = receive(&receiver, &stopped, &readers) {
                tracing::error!("cannot watch for readers of the container's files: {error}");
            }
        })?;
        group.mark(MarkFlags::FAN_MARK_ADD, mask, dir, None::<&str>)?;
        Ok(Self { _stop })
    }
}

/// Lets the opens of this process and of its parser processes go ahead, and passes all others to `readers`, until `stopped` ends.
fn receive(group: &Fanotify, stopped: &PipeReader, readers: &mpsc::Sender<FanotifyEvent>) -> io::Result<()> {
    loop {
        let mut fds = [stopped.as_fd(), group.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[0].revents().is_empty() {
            // The other thread may still wait for a write-back, whose opens nobody would answer now.
            group.mark(MarkFlags::FAN_MARK_FLUSH, MaskFlags::empty(), stopped, None::<&str>)?;
            while let Ok(events) = group.read_events() {
                events.iter().for_each(|event| respond(group, event, Response::FAN_ALLOW));
            }
            return Ok(());
        }
        for event in group.read_events().unwrap_or_default() {
            let pid = event.pid().cast_unsigned();
            if pid == std::process::id() || smolder_confine::is_own_process(pid) {
                respond(group, &event, Response::FAN_ALLOW);
            } else if let Err(mpsc::SendError(event)) = readers.send(event) {
                respond(group, &event, Response::FAN_DENY);
            }
        }
    }
}

/// A response fails only if the waiting process has been killed.
fn respond(group: &Fanotify, event: &FanotifyEvent, response: Response) {
    if let Some(fd) = event.fd() {
        let _ = group.write_response(FanotifyResponse::new(fd, response));
    }
}
