//! Many small files, each synced, on each kind of storage against the tmpfs upper.

use smolder_tests::host::Undo;
use smolder_tests::shell::quote;
use smolder_tests::{Container, PYTHON, Runtime, sh};

use crate::Row;
use crate::timing::Times;

/// Of 250 files each.
const ROUNDS: usize = 30;
/// It times itself, so that neither Python's start nor the exec counts.
const WRITER: &str = "import os, sys, tempfile, time
os.chdir(tempfile.mkdtemp(dir=sys.argv[1]))
start = time.monotonic()
for n in range(250):
    file = os.open(str(n), os.O_WRONLY | os.O_CREAT); os.write(file, bytes(1000)); os.fsync(file); os.close(file)
print(time.monotonic() - start)";

fn time(container: &Container, folder: &str) -> f64 {
    container.exec(&format!("python3 -c {} {folder}", quote(WRITER))).ok().parse().unwrap()
}

pub fn measure() -> Vec<Row> {
    let _storage = Undo("smolder volume rm bench; smolder drive rm bench".into());
    sh("smolder volume create bench --size 1g; smolder drive create bench");
    let start = |flags| Runtime::Smolder.start_in(PYTHON, flags, "exec sleep infinity");
    let plain = start("--annotation smolder.volume.bench=/volume --annotation smolder.drive.bench=/drive");
    let on_disk = start("--annotation smolder.upper=disk");
    let places = [(&plain, "/opt"), (&on_disk, "/opt"), (&plain, "/volume"), (&plain, "/drive")];
    let rounds = [(); ROUNDS].map(|()| places.map(|(container, folder)| time(container, folder)));
    let [tmpfs, disk, volume, drive] =
        std::array::from_fn(|place| Times::new(rounds.iter().map(|round| round[place]).collect()));
    let total = |place: usize| rounds.iter().map(|round| round[place]).sum();
    vec![
        Row::Ratio("250 of 7,500 synced files, upper on disk", [tmpfs.clone(), disk], None),
        Row::Ratio("the same, on a volume", [tmpfs.clone(), volume], None),
        Row::Ratio("the same, on a drive", [tmpfs, drive], None),
        Row::Amount("all 7,500 on the tmpfs upper, seconds", total(0), None),
        Row::Amount("on the upper on disk", total(1), None),
        Row::Amount("on a volume", total(2), None),
        Row::Amount("on a drive", total(3), None),
    ]
}
