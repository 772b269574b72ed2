//! Gives the memory that a running guest has freed back to the host.
//!
//! The host keeps each page that a guest has touched. When the guest frees memory, its free memory rises and its VMM's memory does not
//! fall, so a rise in the sum of the two is memory that the host keeps needlessly. A task then inflates the guest's balloon, which makes
//! Firecracker discard the pages in it, and deflates the balloon again at once. Linux hands out the most recently freed pages first, so
//! the balloon gets the right ones. The balloon is empty at all other times.
//!
//! The task also drops the pages of zeros that the host caches when a guest first writes to a hole of its memory file.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_config::MIB;
use smolder_firecracker::Api;
use smolder_proto::MemoryReport;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at, sleep};

use super::vmm::anonymous_bytes;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::task::{blocking, with_timeout};

/// Memory is given back once two checks in a row have found it free, so a program that soon needs it again keeps it.
const CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Less memory than this is not worth giving back.
const MIN_FREED_BYTES: u64 = 24 * MIB;
/// The balloon leaves the guest this much free memory.
const MIN_FREE_BYTES: u64 = 32 * MIB;
/// The balloon grows in steps of this size.
const STEP_MIB: u32 = 16;
const STEP_BYTES: u64 = STEP_MIB as u64 * MIB;
/// The balloon gives up if none of this many first steps gives memory back. The sum also rises when a guest rewrites pages of its
/// snapshot, and no balloon can give those back.
const MAX_FIRST_STEPS: u32 = 3;
/// Firecracker has no event for a balloon that has reached its size, so the guest is asked at this interval.
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
const DEFLATE_TIMEOUT: Duration = Duration::from_secs(2);
/// Firecracker makes a new mapping for each run of pages that it discards, which adds up to two mappings for each page of a step. It must
/// never reach the kernel's limit, because it needs further mappings for its own memory.
const MIN_SPARE_MAPPINGS: u64 = 2 * STEP_BYTES / 4096 + 4096;

/// The handle of the task that works the balloon. Dropping it ends the task. The default is for a VM without a balloon.
#[derive(Default)]
pub(super) struct Balloon {
    holds: Option<mpsc::UnboundedSender<HoldRequest>>,
    timeout: Duration,
    _task: JoinSet<()>,
}

/// Keeps the balloon empty, and the task from asking the guest anything, until this is dropped.
pub struct Hold {
    _release: oneshot::Sender<()>,
}

struct HoldRequest {
    granted: oneshot::Sender<()>,
    released: oneshot::Receiver<()>,
}

struct Worker {
    api: Api,
    agent: AgentClient,
    vmm_pid: u32,
    /// The memory file that the VMM has mapped, if it has mapped one.
    memory: Option<Arc<File>>,
    /// The VMM's memory when the cached zeros were last dropped.
    vmm_bytes_at_drop: u64,
    /// The size that the balloon was last told to have.
    target_mib: u32,
    /// The lowest [`Sample::sum`] since the balloon was last used.
    baseline: Option<u64>,
    checks: Interval,
    /// How many checks in a row have found freed memory.
    findings: u8,
}

#[derive(Clone, Copy)]
struct Sample {
    guest: MemoryReport,
    /// The sum of the VMM's memory and the guest's free memory, in which the balloon counts as free.
    sum: u64,
}

impl Balloon {
    /// Starts the task. `api` must have no timeout, because a request that timed out could leave the balloon inflated.
    pub fn start(api: Api, agent: AgentClient, vmm_pid: u32, memory: Option<Arc<File>>) -> Self {
        let (holds, requests) = mpsc::unbounded_channel();
        let timeout = agent.timeout();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut checks = interval_at(Instant::now() + CHECK_INTERVAL, CHECK_INTERVAL);
            checks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            let worker = Worker {
                api,
                agent,
                vmm_pid,
                memory,
                vmm_bytes_at_drop: 0,
                target_mib: 0,
                baseline: None,
                checks,
                findings: 0,
            };
            if let Err(error) = worker.run(requests).await {
                tracing::warn!("the guest keeps its freed memory until it next sleeps: {error}");
            }
        });
        Self { holds: Some(holds), timeout, _task: task }
    }

    /// Tells the balloon to empty. A snapshot must wait for this, because its guest would otherwise keep the balloon inflated.
    pub async fn hold(&self) -> Result<Hold> {
        let (granted, grant) = oneshot::channel();
        let (release, released) = oneshot::channel();
        // If the task has ended, or never ran, the request is dropped and the wait ends at once.
        let request = HoldRequest { granted, released };
        drop(self.holds.as_ref().map(move |holds| holds.send(request)));
        let wait = async { grant.await.or(Ok(())) };
        with_timeout(self.timeout + DEFLATE_TIMEOUT, "emptying the balloon", wait).await?;
        Ok(Hold { _release: release })
    }
}

/// The requests for a hold. The worker gives up each of its waits as soon as one arrives.
type Requests = mpsc::UnboundedReceiver<HoldRequest>;

/// Why the worker has stopped looking for freed memory.
enum Interruption {
    Hold(HoldRequest),
    /// The guest has not answered or has not filled the balloon in time, which may be because it is busy.
    NoAnswer,
    Failure(Error),
}

impl From<Error> for Interruption {
    fn from(error: Error) -> Self {
        if matches!(error, Error::Timeout(..)) { Self::NoAnswer } else { Self::Failure(error) }
    }
}

async fn unless_held<T>(requests: &mut Requests, work: impl Future<Output = T>) -> Result<T, Interruption> {
    tokio::select! {
        biased;
        Some(request) = requests.recv() => Err(Interruption::Hold(request)),
        output = work => Ok(output),
    }
}

impl Worker {
    async fn run(mut self, mut requests: Requests) -> Result<()> {
        loop {
            let outcome = self.give_back_once(&mut requests).await;
            self.deflate().await?;
            match outcome {
                Ok(()) | Err(Interruption::NoAnswer) => {}
                Err(Interruption::Hold(HoldRequest { granted, released })) => {
                    let _ = granted.send(());
                    let _ = released.await;
                }
                Err(Interruption::Failure(error)) => return Err(error),
            }
        }
    }

    /// Waits until the guest has freed memory, and then inflates the balloon.
    async fn give_back_once(&mut self, requests: &mut Requests) -> Result<(), Interruption> {
        while self.findings < 2 {
            unless_held(requests, self.checks.tick()).await?;
            if self.has_written_much()? {
                unless_held(requests, self.drop_cached_zeros()).await??;
            }
            let has_freed = unless_held(requests, self.has_freed_memory()).await??;
            self.findings = if has_freed { self.findings + 1 } else { 0 };
        }
        self.findings = 0;
        let began_at = Instant::now();
        let before = unless_held(requests, self.measure()).await??;
        let latest = self.inflate(before, requests).await?;
        unless_held(requests, self.drop_cached_zeros()).await??;
        // What the balloon could not reach is no reason to try again, but what the guest has freed meanwhile is.
        self.baseline = Some(latest.sum.min(before.sum));
        let bytes = before.sum.saturating_sub(latest.sum);
        tracing::debug!(bytes, duration = ?began_at.elapsed(), "gave freed memory back");
        Ok(())
    }

    /// Inflates the balloon until it gives nothing more back. Returns the last sample.
    async fn inflate(&mut self, mut latest: Sample, requests: &mut Requests) -> Result<Sample, Interruption> {
        let goal = self.baseline.unwrap_or(0).saturating_add(STEP_BYTES / 2);
        let mut tries = MAX_FIRST_STEPS;
        while tries > 0 && latest.sum > goal && self.has_room_for_step(latest).await? {
            let next = self.inflate_one_step(requests).await?;
            let has_given_back = latest.sum.saturating_sub(next.sum) >= STEP_BYTES / 8;
            tries = if has_given_back { 1 } else { tries - 1 };
            latest = next;
        }
        Ok(latest)
    }

    /// Returns whether the guest has written enough since the cached zeros were last dropped to drop them again.
    fn has_written_much(&self) -> Result<bool> {
        Ok(anonymous_bytes(self.vmm_pid)? >= self.vmm_bytes_at_drop + MIN_FREED_BYTES)
    }

    async fn drop_cached_zeros(&mut self) -> Result<()> {
        self.vmm_bytes_at_drop = anonymous_bytes(self.vmm_pid)?;
        let Some(memory) = self.memory.clone() else { return Ok(()) };
        blocking(move || drop_cached_holes(&memory)).await.context("drop the cached holes of the memory file")
    }

    async fn has_freed_memory(&mut self) -> Result<bool> {
        if anonymous_bytes(self.vmm_pid)? < MIN_FREED_BYTES {
            return Ok(false);
        }
        let Sample { guest, sum } = self.measure().await?;
        // A VMM that has just loaded a snapshot has little memory of its own.
        let baseline = self.baseline.unwrap_or(guest.free_bytes_at_snapshot).min(sum);
        self.baseline = Some(baseline);
        Ok(sum - baseline >= MIN_FREED_BYTES)
    }

    async fn measure(&self) -> Result<Sample> {
        let guest = self.agent.read_memory().await?;
        let sum = anonymous_bytes(self.vmm_pid)?
            .saturating_add(guest.free_bytes)
            .saturating_add(guest.balloon_bytes);
        Ok(Sample { guest, sum })
    }

    async fn has_room_for_step(&self, sample: Sample) -> Result<bool> {
        let pid = self.vmm_pid;
        let spare_mappings =
            blocking(move || spare_mappings(pid)).await.context("count Firecracker's mappings")?;
        Ok(spare_mappings >= MIN_SPARE_MAPPINGS && sample.guest.free_bytes >= MIN_FREE_BYTES + STEP_BYTES)
    }

    async fn inflate_one_step(&mut self, requests: &mut Requests) -> Result<Sample, Interruption> {
        self.set_target(self.target_mib + STEP_MIB).await?;
        let deadline = Instant::now() + STEP_TIMEOUT;
        while Instant::now() < deadline {
            unless_held(requests, sleep(POLL_INTERVAL)).await?;
            let sample = unless_held(requests, self.measure()).await??;
            if sample.guest.balloon_bytes >= u64::from(self.target_mib) * MIB {
                return Ok(sample);
            }
        }
        Err(Interruption::NoAnswer)
    }

    /// Empties the balloon. The wait for the guest is short, because it only keeps the balloon's pages out of a snapshot.
    async fn deflate(&mut self) -> Result<()> {
        if self.target_mib > 0 {
            self.set_target(0).await?;
            let emptied = async {
                while self.agent.read_memory().await.is_ok_and(|guest| guest.balloon_bytes > 0) {
                    sleep(POLL_INTERVAL).await;
                }
            };
            let _ = tokio::time::timeout(DEFLATE_TIMEOUT, emptied).await;
        }
        Ok(())
    }

    async fn set_target(&mut self, mib: u32) -> Result<()> {
        self.api.resize_balloon(mib).await?;
        self.target_mib = mib;
        Ok(())
    }
}

fn drop_cached_holes(file: &File) -> io::Result<()> {
    const MIN_HOLE_BYTES: u64 = 256 << 10;
    let length = file.metadata()?.len();
    let mut hole_start = 0;
    for extent in smolder_sparse::extents(file, 0..length).chain([Ok(length..length)]) {
        let extent = extent?;
        if extent.start - hole_start >= MIN_HOLE_BYTES {
            fadvise(file, hole_start, (extent.start - hole_start).try_into().ok(), Advice::DontNeed)?;
        }
        hole_start = extent.end;
    }
    Ok(())
}

/// Returns how many more mappings the kernel allows a process to make.
fn spare_mappings(pid: u32) -> io::Result<u64> {
    let limit: u64 =
        fs::read_to_string("/proc/sys/vm/max_map_count")?.trim().parse().map_err(io::Error::other)?;
    let mut lines = BufReader::with_capacity(1 << 16, File::open(format!("/proc/{pid}/maps"))?).split(b'\n');
    let mappings = lines.try_fold(0, |count, line| line.map(|_| count + 1))?;
    Ok(limit.saturating_sub(mappings))
}
