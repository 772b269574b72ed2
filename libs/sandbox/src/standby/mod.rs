//! Measures whether a running sandbox is idle.
//!
//! A suspend is never broken off. Whatever arrives after standby has been decided on is noticed when the suspend is
//! complete, and wakes the sandbox then. An [`Observation`] marks the moment of the decision for that purpose.

mod idle;
mod pending_work;

use std::time::Duration;

use tokio::time::Instant;

pub(crate) use self::idle::IdleTracker;
use self::idle::Sample;
pub(crate) use self::pending_work::PendingWork;
use crate::activity::{AwakeReason, WakeReason};
use crate::agent::GuestStats;
use crate::backend::Backend;
use crate::containers::Containers;
use crate::error::Result;
use crate::network::Traffic;

/// How long after the last activity a requested standby waits for the container to finish what it is doing.
const BUSY_TIMEOUT: Duration = Duration::from_secs(5);
const BUSY_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A container that was asked to stop stays awake for this long. The shim is not told the real grace period.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(600);

/// The moment at which a standby was decided on.
#[derive(Clone, Copy)]
pub(crate) struct Observation {
    pub at: Instant,
    /// The bytes of traffic that the guest had received by then.
    pub received_bytes: u64,
}

/// The counters that take time to read.
pub(crate) struct Counters {
    cpu: Duration,
    traffic: Traffic,
}

/// Reads the guest's CPU counters and the host's traffic counters.
pub(crate) fn read_counters<B: Backend>(
    host: &B,
    containers: &Containers,
) -> impl Future<Output = Result<Counters>> + use<B> {
    let agent = containers.agent().clone();
    let traffic = host.traffic();
    async move {
        let cpu = cpu_demand(&agent.stats(&["cpu.stat"], true).await?);
        Ok(Counters { cpu, traffic: traffic.await? })
    }
}

/// Gives `tracker` the counters that were just read. Returns an observation if it is time for standby.
pub(crate) fn observe<B: Backend>(
    tracker: &mut IdleTracker,
    counters: &Counters,
    host: &B,
    containers: &mut Containers,
) -> Option<Observation> {
    let (sample, observation) = sample(counters, host, containers);
    let mut stop_requests =
        containers.living().filter_map(|(_, container)| container.deadlines.asked_to_stop_at);
    let is_stopping = stop_requests.any(|asked_at| asked_at.elapsed() < STOP_GRACE_PERIOD);
    let is_idle = tracker.observe(sample);
    if is_idle && is_stopping {
        tracker.keep_awake(AwakeReason::Stopping, sample.at);
    }
    if is_idle && host.is_paging() {
        tracker.keep_awake(AwakeReason::Paging, sample.at);
    }
    (is_idle && !host.is_being_probed() && !host.is_paging() && !is_stopping).then_some(observation)
}

/// Waits briefly until a container that has just had activity is idle, before a standby that a client asked for.
///
/// A network request that the guest has acknowledged is not sent again, so freezing the container before it replies
/// would hang that request. A container with no recent activity is frozen at once, however busy it is.
pub(crate) async fn wait_until_idle<B: Backend>(
    host: &B,
    containers: &mut Containers,
) -> Result<Observation> {
    let traffic = host.traffic().await?;
    let mut observation = Observation { at: Instant::now(), received_bytes: traffic.received_bytes };
    let deadline = last_activity(&traffic, containers).map(|(_, time)| time + BUSY_TIMEOUT);
    let mut previous: Option<Sample> = None;
    while deadline.is_some_and(|deadline| Instant::now() < deadline) {
        let counters = read_counters(host, containers).await?;
        let latest;
        (latest, observation) = sample(&counters, host, containers);
        let is_idle_since = |earlier: Sample| {
            latest.last_activity.is_none_or(|(_, time)| time < earlier.at)
                && !latest.exceeds(&earlier, host.schedule().idle_cpu, latest.at - earlier.at)
        };
        if previous.replace(latest).is_some_and(is_idle_since) {
            break;
        }
        tokio::time::sleep(BUSY_SAMPLE_INTERVAL).await;
    }
    Ok(observation)
}

fn sample<B: Backend>(counters: &Counters, host: &B, containers: &mut Containers) -> (Sample, Observation) {
    let now = Instant::now();
    let clients = containers.client_activity();
    let sample = Sample {
        at: now,
        cpu: counters.cpu,
        output: clients.output_bytes + host.forwarded_bytes(),
        last_activity: if clients.awaits_an_exec {
            Some((WakeReason::Exec, now))
        } else {
            last_activity(&counters.traffic, containers)
        },
    };
    (sample, Observation { at: now, received_bytes: counters.traffic.received_bytes })
}

fn last_activity(traffic: &Traffic, containers: &Containers) -> Option<(WakeReason, Instant)> {
    let packet = Instant::now().checked_sub(traffic.since_last).map(|time| (WakeReason::Packet, time));
    packet.into_iter().chain(containers.agent().activity().latest()).max_by_key(|&(_, time)| time)
}

/// Adds up the CPU time that all containers have used or been denied, and the time spent waiting for bind mounts.
fn cpu_demand(stats: &GuestStats) -> Duration {
    let containers = stats.pod_containers.values().chain([stats]);
    let lines =
        containers.flat_map(|container| container.cgroup_files.values()).flat_map(|text| text.lines());
    let micros = lines
        .filter_map(|line| line.split_once(' '))
        .filter(|(name, _)| matches!(*name, "usage_usec" | "throttled_usec"))
        .filter_map(|(_, micros)| micros.parse().ok());
    Duration::from_micros(micros.fold(stats.share_wait_micros, u64::saturating_add))
}
