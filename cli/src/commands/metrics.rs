//! Encodes a list of sandboxes as Prometheus metrics. Nothing is kept between scrapes, so a sandbox's series end
//! with the sandbox.

use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;
use smolder_node::sandbox::{Sandbox, State, Stats};

use crate::output::escape_line;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct SandboxCollector(Vec<Sandbox>);

/// Returns the metrics in Prometheus's own text format, since node_exporter's textfile collector does not read
/// OpenMetrics.
pub fn encode(sandboxes: Vec<Sandbox>) -> Result<String> {
    let mut registry = Registry::with_prefix("smolder");
    registry.register_collector(Box::new(SandboxCollector(sandboxes)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

impl Collector for SandboxCollector {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let encoder = &mut encoder;
        let states = State::ALL.map(|state| {
            let count = self.0.iter().filter(|sandbox| sandbox.state == state).count();
            (vec![("state", state.name().to_owned())], ConstGauge::new(count as u64))
        });
        encode_family(encoder, "sandboxes", "Sandboxes on this node, by state.", states.into())?;

        let mut gauge = |name, help, read: fn(&Stats) -> Option<u64>| {
            encode_family(encoder, name, help, self.series(|stats| read(stats).map(ConstGauge::new)))
        };
        gauge("sandbox_memory_bytes", "Memory that the container uses in its guest.", |stats| {
            stats.memory_bytes
        })?;
        gauge("sandbox_host_memory_bytes", "Memory that it uses on the host.", |stats| {
            stats.host_memory_bytes
        })?;
        gauge("sandbox_upper_bytes", "Space used in its upper.", |stats| stats.upper_bytes)?;
        gauge("sandbox_upper_limit_bytes", "The size of its upper.", |stats| stats.upper_limit_bytes)?;
        gauge("sandbox_snapshot_bytes", "Disk space that only its snapshot holds.", |stats| {
            stats.snapshot_bytes
        })?;

        let cpu = self.series(|stats| stats.cpu_micros.map(seconds).map(ConstCounter::new));
        encode_family(
            encoder,
            "sandbox_cpu_seconds",
            "CPU time that the container has used in its guest.",
            cpu,
        )?;
        let sleeps = self.series(|stats| stats.sleeps.map(ConstCounter::new));
        encode_family(encoder, "sandbox_sleeps", "Times that it went into standby or was paused.", sleeps)?;
        let wakes = self.series(|stats| stats.wakes.map(ConstCounter::new));
        encode_family(encoder, "sandbox_wakes", "Times that it woke or was resumed.", wakes)?;
        let denials = self.series(|stats| stats.network_denials.map(ConstCounter::new));
        encode_family(
            encoder,
            "sandbox_network_denials",
            "Packets and DNS queries that its network rules denied.",
            denials,
        )?;

        let mut phases = Vec::new();
        for sandbox in &self.0 {
            for phase in sandbox.stats.last_wake.iter().flat_map(|wake| &wake.phases) {
                let labels = [labels(sandbox), vec![("phase", escape_line(&phase.name))]].concat();
                phases.push((labels, ConstGauge::new(seconds(phase.micros))));
            }
        }
        encode_family(
            encoder,
            "sandbox_last_wake_seconds",
            "The time that its last wake took, by phase.",
            phases,
        )
    }
}

impl SandboxCollector {
    /// Returns one series for each sandbox whose value is known. A zero for an unknown value would read as the reset
    /// of a counter.
    fn series<M>(&self, read: impl Fn(&Stats) -> Option<M>) -> Vec<(Labels, M)> {
        self.0.iter().filter_map(|sandbox| Some((labels(sandbox), read(&sandbox.stats)?))).collect()
    }
}

/// Encodes a metric family, or nothing if it has no series.
fn encode_family(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: Vec<(Labels, impl EncodeMetric)>,
) -> fmt::Result {
    let Some(kind) = series.first().map(|(_, metric)| metric.metric_type()) else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    series.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))
}

/// Returns a sandbox's labels. They are escaped, since the format lets control characters through and the text
/// may go to a terminal.
fn labels(Sandbox { key, name, .. }: &Sandbox) -> Labels {
    let name = name.as_deref().unwrap_or_default();
    [("namespace", key.namespace.as_str()), ("id", key.id.as_str()), ("name", name)]
        .map(|(label, value)| (label, escape_line(value)))
        .into()
}

fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

#[cfg(test)]
mod tests {
    use smolder_node::Key;

    use super::*;
    use crate::commands::example;

    #[test]
    fn known_values_become_series_and_unknown_ones_do_not() {
        let stored = Sandbox::stored(Key::new("default", "b").unwrap());
        let text = encode(vec![example::sandbox("a", "x\"\n"), stored]).unwrap();
        let labels = r#"namespace="default",id="a",name="x\"\\n""#;
        for line in [
            "smolder_sandboxes{state=\"running\"} 0",
            "smolder_sandboxes{state=\"stored\"} 1",
            "# TYPE smolder_sandbox_wakes_total counter",
            &format!("smolder_sandbox_wakes_total{{{labels}}} 2"),
            &format!("smolder_sandbox_memory_bytes{{{labels}}} 3145728"),
            &format!("smolder_sandbox_cpu_seconds_total{{{labels}}} 2.5"),
            &format!("smolder_sandbox_last_wake_seconds{{{labels},phase=\"load\"}} 0.0015"),
        ] {
            assert!(text.lines().any(|found| found == line), "no {line} in\n{text}");
        }
        assert!(!text.contains("id=\"b\"") && !text.contains("snapshot_bytes"), "{text}");
    }
}
