//! Standby: a sleep that containerd does not see, and that ends when the sandbox is needed.
//!
//! A sleep is never broken off. What arrives once it is decided on is noticed when it is complete,
//! and wakes the sandbox then.

use std::time::Duration;

use smolder_proto::{Inspect, request};
use tokio::time::Instant;

use super::Phase;
use super::idle::Sample;
use super::owner::Sandbox;
use super::processes::Attention;
use super::tunnels::Tunnels;
use crate::activity::WakeReason;
use crate::error::Result;

/// How long a standby by hand waits for a reply that the container may be working on.
const GRACE: Duration = Duration::from_secs(5);
const MOMENT: Duration = Duration::from_millis(100);
/// After a wake has failed, packets do not cause another for this long.
const BACK_OFF: Duration = Duration::from_secs(1);
/// A container that was asked to stop has this long to do so awake. A shim is not told the grace period.
const STOPPING: Duration = Duration::from_secs(600);

/// The bytes of traffic that the sandbox had received when its standby was decided on.
pub struct Decision(u64);

impl Sandbox {
    async fn cpu_demand(&self) -> Result<Duration> {
        let inspect = Inspect { files: vec!["cpu.stat".into()], pod_containers: true, ..Inspect::default() };
        let answer = self.link.call(request::Kind::Inspect(inspect)).await?;
        let files =
            answer.pod_containers.values().chain([&answer]).flat_map(|container| container.files.values());
        let counters = files.flat_map(|text| text.lines()).filter_map(|line| line.split_once(' '));
        let demand = counters.filter(|(name, _)| matches!(*name, "usage_usec" | "throttled_usec"));
        let micros = demand.filter_map(|(_, micros)| micros.parse().ok());
        Ok(Duration::from_micros(micros.fold(answer.share_wait_micros, u64::saturating_add)))
    }

    async fn last_activity(&mut self) -> Result<(Option<Instant>, Decision)> {
        let traffic = self.network.traffic().await?;
        let stirred = self.stirs.borrow_and_update().map(|(_, at)| at);
        Ok((Instant::now().checked_sub(traffic.since_last).max(stirred), Decision(traffic.received_bytes)))
    }

    async fn sample(&mut self) -> Result<(Sample, Decision)> {
        let cpu = self.cpu_demand().await?;
        let (last_activity, decision) = self.last_activity().await?;
        let output = self.attachments.tunnels.as_ref().map_or(0, Tunnels::output_bytes);
        let (at, mut attention) = (Instant::now(), Attention { output, awaits_an_exec: false });
        self.containers.values_mut().for_each(|container| container.processes.add_attention(&mut attention));
        let last_activity = if attention.awaits_an_exec { Some(at) } else { last_activity };
        Ok((Sample { at, cpu, output: attention.output, last_activity }, decision))
    }

    /// Takes the next sample, and decides on standby if the time has come.
    pub async fn look(&mut self) -> Option<Decision> {
        let sampled = self.sample().await.inspect_err(|error| tracing::warn!("{error}"));
        let idleness = self.idleness.as_mut()?;
        let (sample, decision) = sampled.inspect_err(|_| idleness.restart(Instant::now())).ok()?;
        (idleness.observe(sample) && !self.network.is_being_probed() && !self.is_stopping())
            .then_some(decision)
    }

    fn is_stopping(&self) -> bool {
        let living = self.containers.values().filter(|container| !container.has_ended());
        living.filter_map(|container| container.asked_to_stop).any(|asked| asked.elapsed() < STOPPING)
    }

    /// A request that the guest has acknowledged is not sent again, so to freeze it then would hang
    /// the client. A container that has not been disturbed lately may be frozen however busy it is.
    pub async fn await_calm(&mut self) -> Result<Decision> {
        let (disturbed, mut decision) = self.last_activity().await?;
        let (deadline, mut last) = (disturbed.map(|at| at + GRACE), None);
        while deadline.is_some_and(|deadline| Instant::now() < deadline) {
            let sample;
            (sample, decision) = self.sample().await?;
            let is_calm = |last: Sample| {
                sample.last_activity < Some(last.at)
                    && !sample.exceeds(&last, self.schedule.idle_cpu, sample.at - last.at)
            };
            if last.replace(sample).is_some_and(is_calm) {
                break;
            }
            tokio::time::sleep(MOMENT).await;
        }
        Ok(decision)
    }

    pub async fn stand_by(&mut self, Decision(received): Decision) -> Result<()> {
        self.fall_asleep("go into standby").await?;
        self.enter(Phase::Standby);
        if self.network.traffic().await.ok().is_none_or(|traffic| traffic.received_bytes != received) {
            WakeReason::Packet.report(self.link.activity());
        } else if self.containers.values().any(|container| container.processes.any_is_missing()) {
            WakeReason::Exit.report(self.link.activity());
        }
        Ok(())
    }

    /// For a wake that no caller waits for.
    pub async fn rouse(&mut self, cause: WakeReason) {
        if let Err(error) = self.wake(cause).await {
            tracing::error!("{error}");
            self.network.drain_standby_taps(false);
            self.deaf_until = Some(Instant::now() + BACK_OFF);
        }
    }

    pub fn restart_idleness(&mut self) {
        self.idleness.iter_mut().for_each(|idleness| idleness.restart(Instant::now()));
    }
}
