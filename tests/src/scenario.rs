//! Scenarios: scripts that do with nerdctl or Docker what a user would.
//!
//! A scenario runs after `prelude.sh`. The script runs under runc and then under Smolder, and must give the expected
//! output and exit status both times. If its container outlives a command, the script runs a third time, with a standby
//! forced before each step. Without `FULL`, only the last of these runs is made.

use crate::{Runtime, tidy, try_sh};

/// Returns `script` after `prelude.sh`, set up for `runtime`. If `SNAPSHOTTER` is set, Smolder runs on that snapshotter.
pub fn with_prelude(runtime: Runtime, script: &str) -> String {
    let chosen = std::env::var("SNAPSHOTTER").unwrap_or("smolder".into());
    let (runtime, snapshotter) = match runtime {
        Runtime::Smolder => ("io.containerd.smolder.v2", chosen.as_str()),
        _ => ("io.containerd.runc.v2", "overlayfs"),
    };
    format!(
        "RUNTIME={runtime}; export CONTAINERD_SNAPSHOTTER={snapshotter}\n{}\n{script}",
        include_str!("prelude.sh")
    )
}

/// Makes the runs of one scenario, and asserts the output and the exit status of each.
pub fn compare(script: &str, output: &str, status: i32) {
    let has_steps = ["idle", "start '", "up -d"].iter().any(|command| script.contains(command));
    let forced = has_steps.then_some((Runtime::Smolder, "force_standby; "));
    let runs = Vec::from_iter([(Runtime::Runc, ""), (Runtime::Smolder, "")].into_iter().chain(forced));
    for &(runtime, setup) in &runs[if std::env::var_os("FULL").is_some() { 0 } else { runs.len() - 1 }..] {
        tidy(|| {
            let outcome = try_sh(&with_prelude(runtime, &format!("{setup}{script}")));
            assert_eq!(
                (outcome.stdout.trim_end(), outcome.status),
                (output, status),
                "{runtime:?} {setup}: {}",
                outcome.stderr
            );
        });
    }
}
