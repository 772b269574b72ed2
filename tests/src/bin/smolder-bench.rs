//! Times Smolder against runc, alternating, in one run. `hack/bench` runs it in the lab.

use std::process::ExitCode;
use std::time::Instant;

use smolder_tests::container::unique;
use smolder_tests::{BUSYBOX, Container, Runtime, sh};

const ROUNDS: usize = 15;
const RUNTIMES: [Runtime; 2] = [Runtime::Runc, Runtime::Smolder];

/// Seconds, for each step of a round, under runc and under Smolder. The first round only warms up.
fn medians<const STEPS: usize>(commands: impl Fn(usize) -> [String; STEPS]) -> [[f64; 2]; STEPS] {
    let mut times: [[Vec<f64>; 2]; STEPS] = std::array::from_fn(|_| Default::default());
    for round in 0..=ROUNDS {
        for side in [round % 2, 1 - round % 2] {
            for (step, command) in commands(side).iter().enumerate() {
                let start = Instant::now();
                sh(command);
                times[step][side].extend((round > 0).then(|| start.elapsed().as_secs_f64()));
            }
        }
    }
    times.map(|sides| {
        sides.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        })
    })
}

fn main() -> ExitCode {
    let [run] =
        medians(|side| [format!("{} --rm {BUSYBOX} {} true", RUNTIMES[side].ctr_run(), unique("bench"))]);
    let containers: [Container; 2] = RUNTIMES.map(|runtime| runtime.idle(""));
    let [exec, pause, resume] = medians(|side| {
        let id = &containers[side].id;
        [
            format!("ctr task exec --exec-id {} {id} true", unique("bench")),
            format!("ctr task pause {id}"),
            format!("ctr task resume {id}"),
        ]
    });

    println!("Medians of {ROUNDS} alternating runs, on: {}", sh("systemd-detect-virt || true"));
    println!("{:<28} {:>8} {:>8} {:>6}  target", "", "runc", "Smolder", "ratio");
    let mut met = true;
    for (name, [runc, smolder], target) in [
        ("ctr run --rm ... true", run, Some(2.0)),
        ("ctr task exec ... true", exec, None),
        ("ctr task pause", pause, None),
        ("ctr task resume", resume, None),
    ] {
        let ratio = smolder / runc;
        let verdict =
            target.map(|target| format!("{target:.2}, {}", if ratio <= target { "met" } else { "MISSED" }));
        met &= target.is_none_or(|target| ratio <= target);
        println!("{name:<28} {runc:>7.2}s {smolder:>7.2}s {ratio:>6.2}  {}", verdict.unwrap_or_default());
    }
    ExitCode::from(u8::from(!met))
}
