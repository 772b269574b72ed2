//! Times Smolder against a baseline, alternating, in one run. `hack/bench [TABLE]` runs it in the lab.

mod bare;
mod commands;
mod throughput;

use std::process::ExitCode;
use std::time::Instant;

use smolder_tests::sh;

/// A name, the baseline's and Smolder's seconds, and the most that their ratio may be.
type Row = (&'static str, [f64; 2], Option<f64>);

/// Seconds for each step of a round, on each side. One more round comes first, and only warms up.
fn medians<const STEPS: usize>(rounds: usize, mut take: impl FnMut(usize, usize)) -> [[f64; 2]; STEPS] {
    let mut times: [[Vec<f64>; 2]; STEPS] = std::array::from_fn(|_| Default::default());
    for round in 0..=rounds {
        for side in [round % 2, 1 - round % 2] {
            for (step, times) in times.iter_mut().enumerate() {
                let start = Instant::now();
                take(side, step);
                times[side].extend((round > 0).then(|| start.elapsed().as_secs_f64()));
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
    type Measure = fn() -> [Row; 4];
    let tables: [(_, _, Measure); 2] =
        [("commands", "runc", commands::measure), ("throughput", "bare", throughput::measure)];
    let only = std::env::args().nth(1);
    let tables: Vec<_> =
        tables.iter().filter(|(name, ..)| only.as_ref().is_none_or(|only| only == name)).collect();
    assert!(!tables.is_empty(), "the tables are commands and throughput");

    println!("Medians of alternating runs, on: {}", sh("systemd-detect-virt || true"));
    let mut met = true;
    for (table, baseline, measure) in tables {
        println!("\n{table:<28} {baseline:>8} {:>8} {:>6}  target", "Smolder", "ratio");
        for (name, [baseline, smolder], target) in measure() {
            let ratio = smolder / baseline;
            let verdict = target
                .map(|target| format!("{target:.2}, {}", if ratio <= target { "met" } else { "MISSED" }));
            met &= target.is_none_or(|target| ratio <= target);
            println!(
                "{name:<28} {baseline:>7.2}s {smolder:>7.2}s {ratio:>6.2}  {}",
                verdict.unwrap_or_default()
            );
        }
    }
    ExitCode::from(u8::from(!met))
}
