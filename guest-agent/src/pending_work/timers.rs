//! Finds out when a process next has something to do by itself.

use std::fs;
use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::Result;
use rustix::net::sockopt::{Timeout, socket_timeout};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use rustix::thread::set_current_timer_slack;

use crate::cgroup;
use crate::system_calls::{Call, ThreadState, threads_of};

/// The kernel's functions that run when a process's timer falls due. All other timers are the kernel's own.
const PROCESS_TIMER_FUNCTIONS: [&str; 8] = [
    "hrtimer_wakeup",
    "timerfd_tmrproc",
    "posix_timer_fn",
    "it_real_fn",
    "alarmtimer_fired",
    "io_timeout_fn",
    "io_link_timeout_fn",
    "io_cqring_timer_wakeup",
];

/// The timer slack by which a helper's timers are told from the containers'. The list shows each timer's slack, and no
/// program chooses this one. It must exceed the 0.1% of a timeout that `poll` adds by itself, which is at most 100 ms.
const HELPER_SLACK_NANOS: u32 = 100_000_007;

/// The guest's timers at one moment.
pub struct TimerList {
    text: String,
    /// The CPU time that the containers had used by that moment.
    cpu_micros: u64,
}

impl TimerList {
    pub fn read() -> Result<Self> {
        Ok(Self { cpu_micros: cgroup::total_cpu_micros()?, text: fs::read_to_string("/proc/timer_list")? })
    }

    /// Returns the time until the first timer of any container.
    pub fn first(&self) -> Option<Duration> {
        first_in_list(&self.text)
    }

    /// Returns whether a container has run since the list was read. It may then have a timer that the list lacks.
    pub fn is_outdated(&self) -> bool {
        cgroup::total_cpu_micros().ok() != Some(self.cpu_micros)
    }
}

/// Keeps the timers of the calling helper from counting as a container's. They may then fire up to 100 ms late.
pub fn hide_own_timers() -> Result<()> {
    Ok(set_current_timer_slack(NonZeroU64::new(HELPER_SLACK_NANOS.into()))?)
}

fn first_in_list(timer_list: &str) -> Option<Duration> {
    let lines = || timer_list.lines();
    let is_of_process = |line: &str| {
        line.split(", ").nth(1).is_some_and(|function| PROCESS_TIMER_FUNCTIONS.contains(&function))
    };
    let remaining = |line: &str| {
        let (earliest, latest) = line.split_once("[in ")?.1.strip_suffix(" nsecs]")?.split_once(" to ")?;
        let (earliest, latest): (i64, i64) = (earliest.parse().ok()?, latest.parse().ok()?);
        let is_of_helper = latest.checked_sub(earliest) == Some(HELPER_SLACK_NANOS.into());
        (!is_of_helper).then(|| Duration::from_nanos(earliest.try_into().unwrap_or(0)))
    };
    lines()
        .zip(lines().skip(1))
        .filter(|(timer, _)| is_of_process(timer))
        .filter_map(|(_, times)| remaining(times))
        .min()
}

/// Returns whether a thread of the process is running, or waits with a timeout that a standby would prolong.
pub fn would_be_delayed(pid: u32, is_connected: bool) -> bool {
    threads_of(pid).any(|(_, state)| match state {
        ThreadState::Running => true,
        ThreadState::InCall(call) => {
            is_delayed_call(&call, is_connected, |fd| has_socket_timeout(pid, fd).unwrap_or(false))
        }
        ThreadState::Other => false,
    })
}

/// Returns whether a standby would prolong the call's timeout.
///
/// The freezer interrupts each waiting call. Most calls keep their original deadline, but those below fail with `EINTR`,
/// and their callers may begin anew.
///
/// Event loops keep their deadlines across a failed `epoll_wait`, but a simple caller does not. That risk is taken only
/// if no peer is connected, so that a background job in an event loop can sleep.
fn is_delayed_call(call: &Call, is_connected: bool, has_socket_timeout: impl Fn(i32) -> bool) -> bool {
    let [first, _, third, fourth, ..] = call.arguments;
    match call.number {
        libc::SYS_rt_sigtimedwait => third > 0,
        libc::SYS_semtimedop => fourth > 0,
        // The timeout is a 32-bit number of milliseconds, and a negative one means none.
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => is_connected && fourth & (1 << 31) == 0,
        libc::SYS_epoll_pwait2 => is_connected && fourth > 0,
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg
        | libc::SYS_recvmmsg
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_connect
        | libc::SYS_write
        | libc::SYS_writev
        | libc::SYS_sendto
        | libc::SYS_sendmsg => first.try_into().is_ok_and(has_socket_timeout),
        _ => false,
    }
}

/// Returns `None` if the descriptor is not a socket.
fn has_socket_timeout(pid: u32, fd: i32) -> Option<bool> {
    // Closing a copy of another kind of file could have side effects, so only a socket is copied.
    fs::read_link(format!("/proc/{pid}/fd/{fd}")).ok()?.to_str()?.strip_prefix("socket:")?;
    let process = pidfd_open(Pid::from_raw(pid.cast_signed())?, PidfdFlags::empty()).ok()?;
    let socket = pidfd_getfd(process, fd, PidfdGetfdFlags::empty()).ok()?;
    Some(
        [Timeout::Recv, Timeout::Send]
            .into_iter()
            .any(|kind| matches!(socket_timeout(&socket, kind), Ok(Some(_)))),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_timers_of_the_kernel_and_of_helpers_do_not_count() {
        let list = "active timers:
 #0: <0000000000000000>, tick_nohz_handler, S:01
 # expires at 5000-5000 nsecs [in 4000 to 4000 nsecs]
 #1: <0000000000000000>, timerfd_tmrproc, S:01
 # expires at 9000-9000 nsecs [in 8000 to 8000 nsecs]
 #2: <0000000000000000>, hrtimer_wakeup, S:01
 # expires at 7000-7050 nsecs [in 6000 to 6050 nsecs]
 #3: <0000000000000000>, hrtimer_wakeup, S:01
 # expires at 1010-100001017 nsecs [in 10 to 100000017 nsecs]
";
        assert_eq!(first_in_list(list), Some(Duration::from_nanos(6000)));
        assert_eq!(first_in_list(&list.replace("in 8000", "in -3")), Some(Duration::ZERO));
        assert_eq!(first_in_list(&list.replace("hrtimer_wakeup", "a").replace("timerfd_tmrproc", "b")), None);
    }

    #[test]
    fn a_call_is_delayed_if_its_timeout_would_begin_again() {
        let cases = [
            (libc::SYS_rt_sigtimedwait, [0x7ffc, 0, 0x7ffd, 8], true),
            (libc::SYS_rt_sigtimedwait, [0x7ffc, 0, 0, 8], false),
            (libc::SYS_recvfrom, [5, 0x7ffc, 16, 0], true),
            (libc::SYS_recvfrom, [6, 0x7ffc, 16, 0], false),
            (libc::SYS_clock_nanosleep, [1, 1, 0x7ffc, 0], false),
            (libc::SYS_epoll_wait, [3, 0x7ffc, 1, 30_000], true),
            (libc::SYS_epoll_wait, [3, 0x7ffc, 1, 0xffff_ffff], false),
        ];
        for (number, [first, second, third, fourth], expected) in cases {
            let call = Call { number, arguments: [first, second, third, fourth, 0, 0] };
            assert_eq!(is_delayed_call(&call, true, |fd| fd == 5), expected, "{call:?}");
        }
    }
}
