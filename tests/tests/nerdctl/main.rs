//! What a user of nerdctl sees. `hack/test nerdctl` runs these tests in the lab.
//!
//! A scenario is a script that runs after `prelude.sh`. The script runs under runc and then under Smolder,
//! and must give the expected output and exit status both times. If its container outlives a command, the
//! script runs a third time, with a standby forced before each step. Without `FULL`, only the last of these
//! runs is made.

use smolder_tests::*;

macro_rules! scenarios {
    ($($name:ident: $script:literal => $output:literal $(, exits $status:literal)?;)*) => {$(
        #[test]
        fn $name() {
            crate::compare($script, $output, 0 $(+ $status)?);
        }
    )*};
}

mod checkpoints;
mod files;
mod flags;
mod lifecycle;
mod mounts;
mod networks;
mod refusals;
mod standby;
mod storage;
mod streams;

/// Returns `script` after `prelude.sh`, set up for `runtime`.
fn with_prelude(runtime: Runtime, script: &str) -> String {
    let (runtime, snapshotter) = match runtime {
        Runtime::Smolder => ("io.containerd.smolder.v2", "smolder"),
        _ => ("io.containerd.runc.v2", "overlayfs"),
    };
    format!(
        "RUNTIME={runtime}; export CONTAINERD_SNAPSHOTTER={snapshotter}\n{}\n{script}",
        include_str!("prelude.sh")
    )
}

/// Makes the runs of one scenario, and asserts the output and the exit status of each.
fn compare(script: &str, output: &str, status: i32) {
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
