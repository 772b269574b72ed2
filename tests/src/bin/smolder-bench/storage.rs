//! Many small files, each synced, on each kind of storage against the tmpfs upper.

use smolder_tests::container::unique;
use smolder_tests::host::Undo;
use smolder_tests::shell::quote;
use smolder_tests::{Container, PYTHON, Runtime, sh};

use crate::timing::Times;
use crate::{Row, collect_times};

/// The number of rounds, each of which writes 250 files.
const ROUNDS: usize = 30;
/// A script that writes 250 files and times itself, so that neither Python's start nor the exec counts.
const WRITER: &str = "import os, sys, tempfile, time
os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
start = time.monotonic()
for n in range(250):
    file = os.open(str(n), os.O_WRONLY | os.O_CREAT); os.write(file, bytes(1000)); os.fsync(file); os.close(file)
print(time.monotonic() - start)";

fn time(container: &Container, dir: &str) -> f64 {
    container.exec(&format!("python3 -c {} {dir}", quote(WRITER))).ok().parse().unwrap()
}

pub fn measure() -> Vec<Row> {
    let name = unique("bench");
    let _storage = [("volume", "--size 1g"), ("drive", "")].map(|(kind, flags)| {
        sh(&format!("smolder {kind} create {name} {flags}"));
        Undo(format!("smolder {kind} rm {name}"))
    });
    let start = |flags: &str| Runtime::Smolder.start_in(PYTHON, flags, "exec sleep infinity");
    let plain = start(&format!(
        "--annotation smolder.volume.{name}=/volume --annotation smolder.drive.{name}=/drive"
    ));
    let on_disk = start("--annotation smolder.upper=disk");
    let targets = [(&plain, "/opt"), (&on_disk, "/opt"), (&plain, "/volume"), (&plain, "/drive")];
    let [times]: [[Times; 4]; 1] = collect_times(ROUNDS, |side, _| time(targets[side].0, targets[side].1));
    let totals = times.each_ref().map(Times::total);
    let [tmpfs, disk, volume, drive] = times;
    vec![
        Row::Ratio("250 of 7,500 synced files, upper on disk", [tmpfs.clone(), disk], None),
        Row::Ratio("the same, on a volume", [tmpfs.clone(), volume], None),
        Row::Ratio("the same, on a drive", [tmpfs, drive], None),
        Row::Amount("all 7,500 on the tmpfs upper, seconds", totals[0], None),
        Row::Amount("on the upper on disk", totals[1], None),
        Row::Amount("on a volume", totals[2], None),
        Row::Amount("on a drive", totals[3], None),
    ]
}
