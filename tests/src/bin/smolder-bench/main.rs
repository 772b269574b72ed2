//! Times Smolder against a baseline, alternating, in one run. `hack/bench [TABLE]` runs it in the lab.

mod bare;
mod checkpoints;
mod commands;
mod footprint;
mod pods;
mod standby;
mod storage;
mod throughput;
mod vmm;

use std::process::ExitCode;
use std::time::Instant;

use smolder_tests::sh;

enum Row {
    /// A name, the baseline's and Smolder's seconds, and the most that their ratio may be.
    Ratio(&'static str, [f64; 2], Option<f64>),
    /// A name with its unit, Smolder's figure, and the most that it may be.
    Amount(&'static str, f64, Option<f64>),
}

/// Seconds for each step of a round, on each side. One more round comes first, and only warms up.
fn medians<const STEPS: usize>(rounds: usize, mut take: impl FnMut(usize, usize)) -> [[f64; 2]; STEPS] {
    medians_of(rounds, |side, step| seconds(|| take(side, step)))
}

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The same, for steps that say how long they took.
fn medians_of<const STEPS: usize>(
    rounds: usize,
    mut take: impl FnMut(usize, usize) -> f64,
) -> [[f64; 2]; STEPS] {
    let mut times: [[Vec<f64>; 2]; STEPS] = std::array::from_fn(|_| Default::default());
    for round in 0..=rounds {
        for side in [round % 2, 1 - round % 2] {
            for (step, times) in times.iter_mut().enumerate() {
                let time = take(side, step);
                times[side].extend((round > 0).then_some(time));
            }
        }
    }
    times.map(|sides| {
        sides.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[rounds / 2]
        })
    })
}

fn main() -> ExitCode {
    type Measure = fn() -> Vec<Row>;
    let tables: [(_, _, Measure); 10] = [
        ("commands", "runc", commands::measure),
        ("throughput", "bare", throughput::measure),
        ("standby", "bare", standby::measure),
        ("checkpoints", "base", checkpoints::measure),
        ("clones", "afresh", checkpoints::clones),
        ("storage", "tmpfs", storage::measure),
        ("sizes", "", footprint::sizes),
        ("memory", "", footprint::memory),
        ("pods", "", pods::measure),
        ("sleeps", "", footprint::sleeps),
    ];
    let wanted: Vec<_> = std::env::args().skip(1).collect();
    let names = tables.map(|(name, ..)| name);
    assert!(wanted.iter().all(|name| names.contains(&&**name)), "the tables are {names:?}");
    // The last takes longer than all the others.
    let is_wanted =
        |name: &str| if wanted.is_empty() { name != "sleeps" } else { wanted.contains(&name.into()) };

    println!("Times are medians of alternating runs, on: {}", sh("systemd-detect-virt || true"));
    let mut met = true;
    for (table, baseline, measure) in tables.into_iter().filter(|(name, ..)| is_wanted(name)) {
        println!(
            "\n{table:<44} {baseline:>8} {:>8} {:>7}  target",
            "Smolder",
            if baseline.is_empty() { "" } else { "ratio" }
        );
        for row in measure() {
            let (line, figure, target) = match row {
                Row::Ratio(name, [baseline, smolder], target) => {
                    let ratio = smolder / baseline;
                    (format!("{name:<44} {baseline:>7.2}s {smolder:>7.2}s {ratio:>7.2}"), ratio, target)
                }
                Row::Amount(name, amount, target) => {
                    (format!("{name:<53} {amount:>8.2} {:7}", ""), amount, target)
                }
            };
            let verdict = target
                .map(|target| format!("{target:.2}, {}", if figure <= target { "met" } else { "MISSED" }));
            met &= target.is_none_or(|target| figure <= target);
            println!("{line}  {}", verdict.unwrap_or_default());
        }
    }
    ExitCode::from(u8::from(!met))
}
