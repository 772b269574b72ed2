//! Makes the timeouts of `select` and `ppoll` run on during a standby.
//!
//! When the freezer interrupts one of these calls, the kernel writes the remaining time to the caller's memory, and
//! reads it from there when it restarts the call. The agent takes the length of the standby off that time.

use std::io::{IoSlice, IoSliceMut};
use std::time::{Duration, Instant};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;
use zerocopy::IntoBytes;

use crate::system_calls::{Call, ThreadState, threads_of};

/// The timeouts that a standby has interrupted.
#[derive(Default)]
pub struct Timeouts {
    is_standby_expected: bool,
    /// When the timeouts were found, and the timeouts.
    found: Option<(Instant, Vec<Timeout>)>,
}

/// A `timespec` or a `timeval` in the memory of a frozen thread.
struct Timeout {
    thread: Pid,
    address: usize,
    /// The unit of the structure's second field.
    unit_nanos: u32,
}

impl Timeouts {
    /// Notes that the next freeze is for a standby. A pause leaves the timeouts alone, as it does under runc.
    pub fn expect_standby(&mut self) {
        self.is_standby_expected = true;
    }

    /// Before a standby, finds the timeouts of the frozen processes that `pids` lists.
    pub fn find(&mut self, pids: impl FnOnce() -> Vec<u32>) {
        if std::mem::take(&mut self.is_standby_expected) {
            let threads = pids().into_iter().flat_map(threads_of);
            let timeouts = threads.filter_map(|(thread, state)| Timeout::of(thread, &state)).collect();
            self.found = Some((Instant::now(), timeouts));
        }
    }

    /// Takes the time since [`Self::find`] off each timeout. The processes must still be frozen.
    pub fn shorten(&mut self) {
        let Some((found_at, timeouts)) = self.found.take() else { return };
        for timeout in timeouts {
            // This fails only if the process has been killed.
            let _ = timeout.shorten(found_at.elapsed());
        }
    }
}

impl Timeout {
    fn of(thread: Pid, state: &ThreadState) -> Option<Self> {
        let ThreadState::InCall(Call { number, arguments }) = state else { return None };
        let (address, unit_nanos) = match *number {
            libc::SYS_select => (arguments[4], 1000),
            libc::SYS_pselect6 => (arguments[4], 1),
            libc::SYS_ppoll => (arguments[2], 1),
            _ => return None,
        };
        Some(Self { thread, address: address.try_into().ok().filter(|&address| address != 0)?, unit_nanos })
    }

    fn shorten(&self, elapsed: Duration) -> Option<()> {
        let mut fields = [0_u64; 2];
        let remote = [RemoteIoVec { base: self.address, len: size_of_val(&fields) }];
        process_vm_readv(self.thread, &mut [IoSliceMut::new(fields.as_mut_bytes())], &remote).ok()?;
        let fraction = Duration::from_nanos(fields[1].checked_mul(self.unit_nanos.into())?);
        let remaining = Duration::from_secs(fields[0]).checked_add(fraction)?.saturating_sub(elapsed);
        let fields = [remaining.as_secs(), (remaining.subsec_nanos() / self.unit_nanos).into()];
        process_vm_writev(self.thread, &[IoSlice::new(fields.as_bytes())], &remote).ok().map(drop)
    }
}
