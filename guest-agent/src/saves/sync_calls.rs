//! Holds the container's calls of `sync` and `syncfs` until the host has a durable copy of the uppers.
//!
//! On a tmpfs these calls do nothing, so a seccomp filter hands them to the agent. When the save has ended, the
//! kernel carries each call out as usual, which also writes out the volumes.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use anyhow::{Context, Result};
use libc::{BPF_ALU, BPF_AND, BPF_K};
use rustix::event::PollFlags;
use smolder_bpf::seccomp::{Answer, JUMP_IF_EQUAL, LOAD, Listener, NUMBER_OFFSET, RETURN};

/// The kernel's own `errno` for a call that is to be made again after a signal, whatever the signal's handler.
const ERESTARTNOINTR: i32 = 513;

/// Gives the calling process the filter, which its descendants inherit.
pub fn load_sync_filter() -> Result<Listener> {
    const ARCH_OFFSET: u32 = 4;
    const AUDIT_ARCH_I386: u32 = 0x4000_0003;
    const X32_BIT: u32 = 0x4000_0000;
    let program = [
        (LOAD, 0, 0, ARCH_OFFSET),
        (JUMP_IF_EQUAL, 4, 0, AUDIT_ARCH_I386),
        // `sync` and `syncfs` on x86-64 and x32.
        (LOAD, 0, 0, NUMBER_OFFSET),
        (BPF_ALU | BPF_AND | BPF_K, 0, 0, !X32_BIT),
        (JUMP_IF_EQUAL, 5, 0, 162),
        (JUMP_IF_EQUAL, 4, 3, 306),
        // The same calls on i386.
        (LOAD, 0, 0, NUMBER_OFFSET),
        (JUMP_IF_EQUAL, 2, 0, 36),
        (JUMP_IF_EQUAL, 1, 0, 344),
        (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
        (RETURN, 0, 0, libc::SECCOMP_RET_USER_NOTIF),
    ];
    Listener::load(&program).context("cannot intercept sync")
}

/// A held call: the key of its listener, and its ID there.
type Call = (i32, u64);

/// The listener of each process that the agent has started, and the calls that are held.
#[derive(Default)]
pub struct SyncCalls {
    /// Each listener by its descriptor's number. It stays until the last descendant of its process is gone.
    listeners: BTreeMap<i32, Listener>,
    /// The calls that came after the latest save began, and so need another.
    waiting: Vec<Call>,
    being_saved: Vec<Call>,
}

impl SyncCalls {
    pub fn add_listener(&mut self, listener: Listener) {
        self.listeners.insert(listener.0.as_raw_fd(), listener);
    }

    pub fn listeners(&self) -> impl Iterator<Item = (i32, BorrowedFd<'_>)> {
        self.listeners.iter().map(|(&key, listener)| (key, listener.as_fd()))
    }

    pub fn are_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Handles a listener for which `poll` has returned `flags`.
    pub fn receive(&mut self, key: i32, flags: PollFlags) {
        if flags.contains(PollFlags::IN) {
            self.waiting.extend(self.listeners.get(&key).and_then(Listener::receive).map(|id| (key, id)));
        } else if flags.contains(PollFlags::HUP) {
            self.listeners.remove(&key);
            self.waiting.retain(|call| call.0 != key);
            self.being_saved.retain(|call| call.0 != key);
        }
    }

    pub fn begin_save(&mut self) {
        self.being_saved.append(&mut self.waiting);
    }

    /// Answers the calls that came before the save began. As on any Linux, only `syncfs` shows a failure.
    pub fn end_save(&mut self, has_succeeded: bool) {
        self.answer(if has_succeeded { Answer::Continue } else { Answer::Fail(libc::EIO) });
    }

    /// Makes each held call restart after the thaw. The freezer must be asked first, because the kernel restarts a call
    /// only if a signal is pending.
    pub fn restart_all(&mut self) {
        self.begin_save();
        self.answer(Answer::Fail(ERESTARTNOINTR));
    }

    fn answer(&mut self, answer: Answer) {
        for (key, id) in self.being_saved.drain(..) {
            self.listeners[&key].answer(id, answer);
        }
    }
}
