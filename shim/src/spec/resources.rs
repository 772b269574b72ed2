//! Resource limits as cgroup v2 files. Ceilings hold in the guest, where the container's
//! processes are. Shares and CPU sets hold on the host, where its neighbours and the real CPUs are.

use oci_spec::runtime::LinuxResources;
use smolder_proto::{Limits, Setting};

use super::{filled, refuse};
use crate::error::{Error, Result};

#[derive(Debug, Default, PartialEq)]
pub struct Resources {
    pub guest: Limits,
    pub host: Vec<Setting>,
    pub bandwidth: Bandwidth,
    pub memory: Option<u64>,
}

/// A CPU limit, in microseconds. It is one cgroup file, but an update may give either half alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bandwidth {
    quota: Option<u64>,
    period: u64,
}

impl Default for Bandwidth {
    fn default() -> Self {
        Self { quota: None, period: 100_000 }
    }
}

impl Bandwidth {
    pub fn cpus(self) -> Option<u64> {
        self.quota.map(|quota| quota.div_ceil(self.period))
    }

    pub fn millicpus(self) -> Option<u64> {
        self.quota.map(|quota| quota.saturating_mul(1000) / self.period)
    }
}

fn setting(name: &str, value: impl ToString) -> Setting {
    Setting { name: name.into(), value: value.to_string() }
}

/// Zero says nothing, and a negative number lifts the limit.
fn ceiling(value: Option<i64>) -> Option<Option<u64>> {
    value.filter(|&value| value != 0).map(|value| value.try_into().ok())
}

fn or_max(limit: Option<u64>) -> String {
    limit.map_or("max".into(), |limit| limit.to_string())
}

/// The curve that runc and crun use, through 2 → 1, 1024 → 100 and 262144 → 10000.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "from 1 to 10000")]
fn weight(shares: u64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    (10_f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil() as u64
}

impl Resources {
    /// A member's neighbours are in the guest, and so its share holds there.
    pub fn for_pod_container(mut self) -> Self {
        self.guest.files.extend(self.host.extract_if(.., |setting| !setting.name.starts_with("cpuset.")));
        self
    }
}

pub fn resources(spec: &LinuxResources, previous: Bandwidth) -> Result<Resources> {
    let (memory, cpu) = (spec.memory().unwrap_or_default(), spec.cpu().clone().unwrap_or_default());
    refuse([
        (filled(spec.block_io()), "block I/O limits"),
        (spec.hugepage_limits().iter().flatten().any(|pages| pages.limit() > 0), "huge page limits"),
        (filled(spec.network()), "network classes and priorities"),
        (filled(spec.rdma()), "RDMA limits"),
        (filled(&cpu.realtime_runtime()) || filled(&cpu.realtime_period()), "real-time CPU limits"),
        (memory.disable_oom_killer() == Some(true), "turning the OOM killer off"),
    ])?;
    let mut resources = Resources::default();
    let (guest, host) = (&mut resources.guest.files, &mut resources.host);

    // The spec's is for memory and swap together.
    let swap = ceiling(memory.swap()).zip(ceiling(memory.limit()));
    guest.extend(swap.map(|(both, alone)| {
        setting("memory.swap.max", or_max(both.map(|both| both.saturating_sub(alone.unwrap_or(0)))))
    }));
    if let Some(limit) = ceiling(memory.limit()) {
        guest.push(setting("memory.max", or_max(limit)));
        resources.memory = limit;
    }
    guest.extend(ceiling(memory.reservation()).map(|low| setting("memory.low", or_max(low))));
    guest.extend(ceiling(spec.pids().map(|pids| pids.limit())).map(|most| setting("pids.max", or_max(most))));
    resources.bandwidth = Bandwidth {
        quota: ceiling(cpu.quota()).unwrap_or(previous.quota),
        period: cpu.period().filter(|&period| period != 0).unwrap_or(previous.period),
    };
    if resources.bandwidth != previous {
        let Bandwidth { quota, period } = resources.bandwidth;
        guest.push(setting("cpu.max", format!("{} {period}", or_max(quota))));
    }
    guest.extend(cpu.burst().map(|burst| setting("cpu.max.burst", burst)));

    host.extend(
        cpu.shares().filter(|&shares| shares != 0).map(|shares| setting("cpu.weight", weight(shares))),
    );
    host.extend(cpu.idle().map(|idle| setting("cpu.idle", idle)));
    for (name, set) in [("cpuset.cpus", cpu.cpus()), ("cpuset.mems", cpu.mems())] {
        host.extend(set.iter().filter(|set| !set.is_empty()).map(|set| setting(name, set)));
    }

    for (name, value) in spec.unified().iter().flatten() {
        match name.split_once('.') {
            _ if name.contains('/') => return Err(Error::Invalid(format!("{name:?} is not a cgroup file"))),
            Some(("cpuset", _) | ("cpu", "weight" | "weight.nice" | "idle")) => {
                host.push(setting(name, value))
            }
            Some(("cpu" | "memory" | "pids", _)) => guest.push(setting(name, value)),
            _ => return Err(Error::Unsupported(format!("the cgroup file {name:?}"))),
        }
    }
    Ok(resources)
}
