//! Translates resource limits into cgroup v2 files.
//!
//! Upper limits, such as those on memory and CPU time, are set in the guest, where the container's processes are.
//! CPU weights and CPU sets are set on the host, where the sandbox competes with other containers for the real
//! CPUs.

use oci_spec::runtime::{LinuxCpu, LinuxMemory, LinuxResources};
use smolder_proto::{Limits, Setting};

use super::disk_rates::DiskRates;
use super::oci::{is_set, refuse_unsupported};
use crate::error::{Error, Result};

/// The kernel's default period for a CPU limit, in microseconds.
const DEFAULT_PERIOD: u64 = 100_000;

/// A container's resource limits, or an update of them.
#[derive(Debug, Default, PartialEq)]
pub struct Resources {
    /// The files to write in the container's cgroup in the guest.
    pub guest: Limits,
    /// The files to write in the sandbox's cgroup on the host.
    pub host: Vec<Setting>,
    /// The CPU limit that holds once the files are written.
    pub bandwidth: Bandwidth,
    /// The memory limit in bytes, if the spec sets one.
    pub memory: Option<u64>,
    /// The limits that Firecracker enforces on the guest's disks.
    pub disk_rates: DiskRates,
}

/// A CPU limit: a quota for each period, both in microseconds.
///
/// The two values share one cgroup file, but an update may give either of them alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    quota: Option<u64>,
    period: u64,
}

impl Default for Bandwidth {
    fn default() -> Self {
        Self { quota: None, period: DEFAULT_PERIOD }
    }
}

impl Bandwidth {
    /// Returns the limit in whole CPUs, rounded up, or `None` if there is no limit.
    pub fn cpus(self) -> Option<u64> {
        self.quota.map(|quota| quota.div_ceil(self.period))
    }

    /// Returns the limit in thousandths of a CPU, rounded down, or `None` if there is no limit.
    pub fn millicpus(self) -> Option<u64> {
        self.quota.map(|quota| quota.saturating_mul(1000) / self.period)
    }
}

/// Translates the limits of a new container, or of an update. `previous` is the CPU limit that holds so far.
pub fn resources(spec: &LinuxResources, previous: Bandwidth) -> Result<Resources> {
    let memory = spec.memory().unwrap_or_default();
    let cpu = spec.cpu().clone().unwrap_or_default();
    refuse_unsupported([
        (
            spec.hugepage_limits().iter().flatten().any(|pages| pages.limit() > 0),
            "huge page limits, as the host's huge pages are outside the VM",
        ),
        (is_set(spec.network()), "network classes and priorities"),
        (is_set(spec.rdma()), "RDMA limits"),
        (is_set(&cpu.realtime_runtime()) || is_set(&cpu.realtime_period()), "real-time CPU limits"),
        (memory.disable_oom_killer() == Some(true), "turning the OOM killer off"),
    ])?;
    let disk_rates = spec.block_io().as_ref().map(DiskRates::of).transpose()?.unwrap_or_default();
    let mut resources = Resources { disk_rates, ..Resources::default() };
    resources.add_memory(&memory);
    if let Some(limit) = requested_limit(spec.pids().map(|pids| pids.limit())) {
        resources.set_in_guest("pids.max", or_max(limit));
    }
    resources.add_cpu_limit(&cpu, previous);
    resources.add_cpu_scheduling(&cpu);
    for (name, value) in spec.unified().iter().flatten() {
        resources.add_unified(name, value)?;
    }
    Ok(resources)
}

impl Resources {
    /// Moves all settings except CPU sets from the host to the guest, where a pod container competes with the
    /// pod's other containers.
    pub fn for_pod_container(mut self) -> Self {
        self.guest.files.extend(self.host.extract_if(.., |setting| !setting.name.starts_with("cpuset.")));
        self
    }

    fn set_in_guest(&mut self, name: &str, value: impl ToString) {
        self.guest.files.push(Setting { name: name.into(), value: value.to_string() });
    }

    fn set_on_host(&mut self, name: &str, value: impl ToString) {
        self.host.push(Setting { name: name.into(), value: value.to_string() });
    }

    fn add_memory(&mut self, memory: &LinuxMemory) {
        if let Some(limit) = requested_limit(memory.limit()) {
            // The spec limits memory and swap together, but cgroup v2 limits swap alone.
            if let Some(total) = requested_limit(memory.swap()) {
                let swap = total.map(|total| total.saturating_sub(limit.unwrap_or(0)));
                self.set_in_guest("memory.swap.max", or_max(swap));
            }
            self.set_in_guest("memory.max", or_max(limit));
            self.memory = limit;
        }
        if let Some(reservation) = requested_limit(memory.reservation()) {
            self.set_in_guest("memory.low", or_max(reservation));
        }
    }

    fn add_cpu_limit(&mut self, cpu: &LinuxCpu, previous: Bandwidth) {
        let quota = requested_limit(cpu.quota()).unwrap_or(previous.quota);
        let period = cpu.period().filter(|&period| period != 0).unwrap_or(previous.period);
        self.bandwidth = Bandwidth { quota, period };
        if self.bandwidth != previous {
            self.set_in_guest("cpu.max", format!("{} {period}", or_max(quota)));
        }
        if let Some(burst) = cpu.burst() {
            self.set_in_guest("cpu.max.burst", burst);
        }
    }

    fn add_cpu_scheduling(&mut self, cpu: &LinuxCpu) {
        if let Some(shares) = cpu.shares().filter(|&shares| shares != 0) {
            self.set_on_host("cpu.weight", shares_to_weight(shares));
        }
        if let Some(idle) = cpu.idle() {
            self.set_on_host("cpu.idle", idle);
        }
        for (name, set) in [("cpuset.cpus", cpu.cpus()), ("cpuset.mems", cpu.mems())] {
            if let Some(set) = set.as_ref().filter(|set| !set.is_empty()) {
                self.set_on_host(name, set);
            }
        }
    }

    /// Adds one entry of the spec's `unified` map, which names a cgroup v2 file directly.
    fn add_unified(&mut self, name: &str, value: &str) -> Result<()> {
        if name.contains('/') {
            return Err(Error::Invalid(format!("{name:?} is not a cgroup file")));
        }
        match name.split_once('.') {
            Some(("cpuset", _) | ("cpu", "weight" | "weight.nice" | "idle")) => self.set_on_host(name, value),
            Some(("cpu" | "memory" | "pids", _)) => self.set_in_guest(name, value),
            _ => return Err(Error::Unsupported(format!("the cgroup file {name:?}"))),
        }
        Ok(())
    }
}

/// Interprets a limit in a spec. Zero or no value changes nothing (`None`), and a negative value removes the limit
/// (`Some(None)`).
fn requested_limit(value: Option<i64>) -> Option<Option<u64>> {
    value.filter(|&value| value != 0).map(|value| value.try_into().ok())
}

/// Formats a limit for a cgroup file, in which `max` means no limit.
fn or_max(limit: Option<u64>) -> String {
    limit.map_or("max".into(), |limit| limit.to_string())
}

/// Converts cgroup v1 CPU shares into a cgroup v2 weight, along the curve that runc and crun use. The curve maps
/// 2 to 1, 1024 to 100, and 262144 to 10000.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the weight is from 1 to 10000")]
fn shares_to_weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    (10_f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil() as u64
}
