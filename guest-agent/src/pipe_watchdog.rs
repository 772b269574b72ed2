//! A helper process that frees the agent when a container keeps a pipe locked.
//!
//! A process that waits in `splice` between a socket and one of its standard streams holds that pipe's lock until the
//! socket is ready. Reading, writing and closing the pipe all wait for the lock, even with `O_NONBLOCK`, so the agent
//! would answer no request meanwhile. The watchdog interrupts such a call. The kernel then restarts the call, and the
//! process notices nothing.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use anyhow::Result;
use nix::sys::ptrace;
use nix::sys::wait::{WaitPidFlag, WaitStatus, waitpid};
use nix::unistd::Pid;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use crate::system_calls::{ThreadState, threads_of};
use crate::{cgroup, helper};

/// The watchdog acts each time that the agent has spent this long on one use of a pipe.
const TIMEOUT: Duration = Duration::from_millis(200);

/// The agent's handle on the watchdog.
pub struct PipeWatchdog {
    /// The watchdog waits for this timer, which runs only while the agent uses a pipe.
    timer: OwnedFd,
}

/// Keeps the watchdog's timer running until it is dropped.
pub struct Watch<'a>(&'a PipeWatchdog);

impl PipeWatchdog {
    /// Forks the watchdog.
    pub fn start() -> Result<Self> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        helper::spawn(&[timer.as_raw_fd()], |_| {
            fs::write("/proc/self/oom_score_adj", "-1000")?;
            loop {
                rustix::io::retry_on_intr(|| rustix::io::read(&timer, &mut [0; 8]))?;
                interrupt_splices();
            }
        })?;
        Ok(Self { timer })
    }

    pub fn watch(&self) -> Result<Watch<'_>> {
        self.set_timer(TIMEOUT)?;
        Ok(Watch(self))
    }

    /// Has the timer expire at every `interval`, or never if that is zero.
    fn set_timer(&self, interval: Duration) -> Result<()> {
        let interval = interval.try_into()?;
        let times = Itimerspec { it_interval: interval, it_value: interval };
        timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &times)?;
        Ok(())
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let _ = self.0.set_timer(Duration::ZERO);
    }
}

fn interrupt_splices() {
    for (thread, state) in cgroup::pids_in(cgroup::CONTAINERS.as_ref()).into_iter().flat_map(threads_of) {
        if matches!(state, ThreadState::InCall(call) if [libc::SYS_splice, libc::SYS_sendfile].contains(&call.number))
        {
            // This fails if the thread has exited, or if a debugger traces it.
            let _ = interrupt(thread);
        }
    }
}

/// Stops a thread and lets it go on. Unlike with SIGSTOP, its parent is not told.
fn interrupt(thread: Pid) -> nix::Result<()> {
    ptrace::seize(thread, ptrace::Options::empty())?;
    ptrace::interrupt(thread)?;
    // A signal may have stopped the thread first, and must then still be delivered.
    match waitpid(thread, Some(WaitPidFlag::__WALL)) {
        Ok(WaitStatus::Stopped(_, signal)) => ptrace::detach(thread, signal),
        _ => ptrace::detach(thread, None),
    }
}
