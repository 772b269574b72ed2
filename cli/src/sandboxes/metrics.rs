//! A listing as Prometheus metrics. Nothing is kept between scrapes, so a sandbox's series end with it.

use std::fmt;

use anyhow::Result;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric, prometheus_text};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::sandbox::{Figures, Sandbox, State};
use crate::output::escape_line;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

type Labels = Vec<(&'static str, String)>;

#[derive(Debug)]
struct Listing(Vec<Sandbox>);

/// In Prometheus's own text format, since node_exporter's textfile collector does not read OpenMetrics.
pub fn text(sandboxes: Vec<Sandbox>) -> Result<String> {
    let mut registry = Registry::with_prefix("smolder");
    registry.register_collector(Box::new(Listing(sandboxes)));
    let mut text = String::new();
    prometheus_text::encode(&mut text, &registry)?;
    Ok(text)
}

impl Collector for Listing {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let encoder = &mut encoder;
        let states = State::ALL.map(|state| {
            let count = self.0.iter().filter(|sandbox| sandbox.state == state).count();
            (vec![("state", state.word().to_owned())], ConstGauge::new(count as u64))
        });
        family(encoder, "sandboxes", "Sandboxes on this node, by state.", states.into())?;

        let mut gauge = |name, help, read: fn(&Figures) -> Option<u64>| {
            family(encoder, name, help, self.series(|figures| read(figures).map(ConstGauge::new)))
        };
        gauge("sandbox_memory_bytes", "Memory that the container uses in its guest.", |f| f.memory_bytes)?;
        gauge("sandbox_host_memory_bytes", "Memory charged to it on the host.", |f| f.host_memory_bytes)?;
        gauge("sandbox_upper_bytes", "Space used in its upper.", |f| f.upper_bytes)?;
        gauge("sandbox_upper_limit_bytes", "The size of its upper.", |f| f.upper_limit_bytes)?;
        gauge("sandbox_snapshot_bytes", "Disk space that only its snapshot holds.", |f| f.snapshot_bytes)?;

        let cpu = self.series(|figures| figures.cpu_micros.map(seconds).map(ConstCounter::new));
        family(encoder, "sandbox_cpu_seconds", "CPU time that the container has used in its guest.", cpu)?;
        let sleeps = self.series(|figures| figures.sleeps.map(ConstCounter::new));
        family(encoder, "sandbox_sleeps", "Times that it went into standby or was paused.", sleeps)?;
        let wakes = self.series(|figures| figures.wakes.map(ConstCounter::new));
        family(encoder, "sandbox_wakes", "Times that it woke or was resumed.", wakes)?;

        let mut phases = Vec::new();
        for sandbox in &self.0 {
            for phase in sandbox.figures.last_wake.iter().flat_map(|wake| &wake.phases) {
                let labels = [labels(sandbox), vec![("phase", escape_line(&phase.name))]].concat();
                phases.push((labels, ConstGauge::new(seconds(phase.micros))));
            }
        }
        family(encoder, "sandbox_last_wake_seconds", "The time that its last wake took, by phase.", phases)
    }
}

impl Listing {
    /// An unknown figure has no series: a zero would read as a counter's reset.
    fn series<M>(&self, read: impl Fn(&Figures) -> Option<M>) -> Vec<(Labels, M)> {
        self.0.iter().filter_map(|sandbox| Some((labels(sandbox), read(&sandbox.figures)?))).collect()
    }
}

fn family(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    series: Vec<(Labels, impl EncodeMetric)>,
) -> fmt::Result {
    let Some(kind) = series.first().map(|(_, metric)| metric.metric_type()) else { return Ok(()) };
    let mut family = encoder.encode_descriptor(name, help, None, kind)?;
    series.iter().try_for_each(|(labels, metric)| metric.encode(family.encode_family(labels)?))
}

/// Escaped, since the format lets control characters through and this may go to a terminal.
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
    use super::super::key::Key;
    use super::*;

    #[test]
    fn known_figures_become_series_and_unknown_ones_do_not() {
        let stored = Sandbox::stored(Key::new("default", "b").unwrap());
        let text = text(vec![Sandbox::example("a", "x\"\n"), stored]).unwrap();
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
