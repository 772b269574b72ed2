//! One result, as `hack/bench --json` gives it.

use serde::{Deserialize, Serialize};

use crate::timing::Times;

/// One row of a table, as it was measured.
pub enum Row {
    /// A name, the baseline's and Smolder's times, and the maximum for the ratio of their medians.
    Ratio(&'static str, [Times; 2], Option<f64>),
    /// A name with its unit, Smolder's value, and the maximum for that value.
    Amount(&'static str, f64, Option<f64>),
}

/// The kind of machine that a result was measured on.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Machine {
    Hardware,
    Virtual,
    Emulator,
}

/// One row with its context, as a line of `hack/bench --json`.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub machine: Machine,
    pub table: String,
    pub name: String,
    /// The ratio of the medians if there are `times`, and otherwise an amount.
    pub value: f64,
    pub target: Option<f64>,
    pub is_met: bool,
    pub times: Option<Comparison>,
}

#[derive(Serialize, Deserialize)]
pub struct Comparison {
    pub against: String,
    pub rounds: usize,
    pub baseline: Seconds,
    pub smolder: Seconds,
}

#[derive(Serialize, Deserialize)]
pub struct Seconds {
    pub median: f64,
    pub p95: f64,
}

impl Machine {
    /// Finds the kind of the machine on which `sh` runs its scripts.
    pub fn detect(sh: impl FnOnce(&str) -> String) -> Self {
        // systemd-detect-virt says `qemu` only when QEMU emulates the CPU, and exits with 1 on hardware.
        match &*sh("systemd-detect-virt --vm || [ $? = 1 ]") {
            "none" => Self::Hardware,
            "qemu" | "bochs" => Self::Emulator,
            _ => Self::Virtual,
        }
    }

    pub fn caption(self) -> &'static str {
        match self {
            Self::Hardware => "On hardware",
            Self::Virtual => "In a virtual machine, so these are not hardware times",
            Self::Emulator => "On an emulated CPU, so only the ratios mean anything",
        }
    }
}

impl Figure {
    pub fn new(machine: Machine, table: &str, against: &str, row: Row) -> Self {
        let (name, value, target, times) = match row {
            Row::Amount(name, amount, target) => (name, amount, target, None),
            Row::Ratio(name, times, target) => {
                let rounds = times[1].rounds();
                let [baseline, smolder] =
                    times.map(|times| Seconds { median: times.median(), p95: times.percentile(95) });
                let ratio = smolder.median / baseline.median;
                (name, ratio, target, Some(Comparison { against: against.into(), rounds, baseline, smolder }))
            }
        };
        let is_met = target.is_none_or(|target| value <= target);
        Self { machine, table: table.into(), name: name.into(), value, target, is_met, times }
    }
}
