//! Idle memory and the rows of `commands`, `standby` and `checkpoints`, with the last release as their baseline.
//!
//! Ratios from two runs differ by more than most changes do. So the release's shim and guest agent run in the same lab
//! as the working tree's, and the two take turns. Both use the working tree's snapshotter.

use smolder_tests::container::unique;
use smolder_tests::host::{ROOT, with_checkpoints};
use smolder_tests::{BUSYBOX, Container, Runtime, sh};

use crate::checkpoints::{SMALL_GUEST, Writer, after_settling};
use crate::footprint::{SANDBOXES, mib, total_pss};
use crate::standby::{drop_from_page_cache, drop_templates_from_page_cache, fill_page_cache};
use crate::{Row, collect_times, seconds, time_steps};

const ROUNDS: usize = 21;
/// The flags of `ctr run` that choose each side's shim.
const SIDES: [&str; 2] = ["--runtime /opt/lab/release/shim", ""];
/// No row may be worse than the release's by more than the lab's noise.
const TARGET: Option<f64> = Some(1.05);

/// Gives the release's shim a configuration of its own, whose initramfs has the release's guest agent and its libraries.
const SET_UP_RELEASE: &str = r#"
cd /opt/lab/release; rm -rf tools root; mkdir tools root
tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xz -C tools
(cd root; ../tools/bin/busybox cpio -id < /usr/local/lib/smolder/initramfs; cp ../smolder-agent init
  cp -L --parents $(ldd init | grep -o '/[^ ]*') .
  find . | ../tools/bin/busybox cpio -oH newc > ../initramfs)
(echo 'paths.initramfs = "/opt/lab/release/initramfs"'; cat /etc/smolder/config.toml) > config.toml
printf '#!/bin/sh\nSMOLDER_CONFIG=%s/config.toml exec %s/containerd-shim-smolder-v2 "$@"\n' "$PWD" "$PWD" > shim
chmod +x shim"#;

fn run(side: usize, flags: &str) {
    let ctr_run = Runtime::Smolder.ctr_run();
    sh(&format!("{ctr_run} {} {flags} --rm {BUSYBOX} {} true", SIDES[side], unique("bench")));
}

/// Builds the templates of both sides. A shim that builds a template removes those of every other guest agent, so
/// the release's templates wait elsewhere meanwhile.
fn build_templates() {
    let build = |side| ["", SMALL_GUEST].map(|flags| run(side, flags));
    build(0);
    sh(&format!("mv {ROOT}/templates {ROOT}/release-templates"));
    build(1);
    sh(&format!("cd {ROOT}; mv release-templates/* templates; rmdir release-templates"));
}

fn idle_memory() -> Vec<Row> {
    let [release, now] = SIDES.map(|side| {
        let _containers: Vec<_> = (0..SANDBOXES).map(|_| Runtime::Smolder.idle(side)).collect();
        mib(total_pss()) / f64::from(SANDBOXES)
    });
    vec![
        Row::Amount("each of the release's 20 idle sandboxes, PSS in MiB", release, None),
        Row::Amount("each of 20 idle sandboxes, PSS in MiB", now, TARGET.map(|ratio| ratio * release)),
    ]
}

fn commands(containers: &[Container; 2]) -> Vec<Row> {
    let [one] = time_steps(ROUNDS, |side, _| run(side, ""));
    let [ten] = collect_times(7, |side, _| {
        let start = || run(side, "");
        seconds(|| std::thread::scope(|scope| (0..10).for_each(|_| drop(scope.spawn(start))))) / 10.0
    });
    let [exec, pause, resume] = time_steps(ROUNDS, |side, step| {
        let container = &containers[side];
        match step {
            0 => sh(&format!("ctr task exec --exec-id {} {} true", unique("bench"), container.id)),
            1 => container.task("pause").ok(),
            _ => container.task("resume").ok(),
        };
    });
    vec![
        Row::Ratio("ctr run --rm ... true", one, TARGET),
        Row::Ratio("ten starts at once, per start", ten, TARGET),
        Row::Ratio("ctr task exec ... true", exec, TARGET),
        Row::Ratio("ctr task pause", pause, TARGET),
        Row::Ratio("ctr task resume", resume, TARGET),
    ]
}

fn standby(containers: &[Container; 2]) -> Vec<Row> {
    let memories = containers.each_ref().map(|container| format!("{}/memory", container.sandbox_dir()));
    containers.iter().for_each(Container::pause);
    let [cold, pause, warm, _] = collect_times(ROUNDS, |side, step| {
        let container = &containers[side];
        match step {
            0 | 2 => {
                container.await_snapshot();
                [drop_from_page_cache, fill_page_cache][step / 2](&memories[side]);
                if step == 0 {
                    drop_templates_from_page_cache();
                }
                seconds(|| container.resume())
            }
            _ => {
                let time = seconds(|| container.pause());
                container.await_snapshot();
                time
            }
        }
    });
    vec![
        Row::Ratio("wake from disk", cold, TARGET),
        Row::Ratio("wake from the page cache", warm, TARGET),
        Row::Ratio("pause", pause, TARGET),
    ]
}

fn checkpoints() -> Vec<Row> {
    let _checkpoints = with_checkpoints();
    let mut writers = SIDES.map(|side| Writer::start(&format!("{side} {SMALL_GUEST}")));
    let bases = writers.each_mut().map(|writer| writer.checkpoint().0);
    let [rollback, _, first_stop, _, stop] = collect_times(ROUNDS, |side, step| {
        let writer = &mut writers[side];
        after_settling(match step {
            0 => writer.roll_back(&bases[side]),
            1 | 3 => seconds(|| writer.write()),
            _ => writer.checkpoint().1,
        })
    });
    vec![
        Row::Ratio("stop for a checkpoint", stop, TARGET),
        Row::Ratio("the first such stop after a rollback", first_stop, TARGET),
        Row::Ratio("rollback", rollback, TARGET),
    ]
}

pub fn measure() -> Vec<Row> {
    sh(SET_UP_RELEASE);
    build_templates();
    let mut rows = idle_memory();
    let containers = SIDES.map(|side| Runtime::Smolder.idle(side));
    rows.extend(commands(&containers));
    rows.extend(standby(&containers));
    drop(containers);
    rows.extend(checkpoints());
    rows
}
