//! What it costs to keep the host's copy of an upper up to date.

use smolder_tests::container::unique;
use smolder_tests::host::Undo;
use smolder_tests::shell::quote;
use smolder_tests::{Container, PYTHON, Runtime, sh};

use crate::timing::Times;
use crate::{Row, collect_times, time_steps};

/// Writes 7,500 small files, and syncs each.
const SMALL_FILES: &str = "for n in range(7500):
    file = os.open(str(n), os.O_WRONLY | os.O_CREAT); os.write(file, bytes(1000)); os.fsync(file); os.close(file)";
/// Computes and writes as a build does: each output is a temporary file, and then an object file of 16 KiB.
const BUILD: &str = "for n in range(300):
    text = str(sum(i * n for i in range(20000))).encode().ljust(16, b'.') * 1024
    for name in 'temporary', f'{n}.o': open(name, 'wb').write(text)
    os.unlink('temporary')";
/// Writes `sys.argv[1]` files of 16 KiB.
const FILL: &str = "import os, sys
os.mkdir('/files'); data = os.urandom(16384)
for n in range(int(sys.argv[1])): open(f'/files/{n}', 'wb').write(data)
os.sync()";
/// Changes 1 MiB of those files, and prints the seconds that the save takes.
const CHANGE_AND_SAVE: &str = "import os, time
for n in range(64): open(f'/files/{n}', 'r+b').write(os.urandom(16384))
start = time.monotonic(); os.sync(); print(time.monotonic() - start)";

fn python(container: &Container, program: &str, arguments: &str) -> String {
    container.exec(&format!("python3 -S -c {} {arguments}", quote(program))).ok()
}

pub fn against_never() -> Vec<Row> {
    let sides = ["--annotation smolder.upper.sync=never", "--annotation smolder.upper.sync=30s"];
    // Each run is one stretch in a new container. It includes a save only if it lasts for more than 15 s.
    let time = |side: usize, work: &str| {
        let container = Runtime::Smolder.start_in(PYTHON, sides[side], "exec sleep infinity");
        let program = format!(
            "import os, time\nos.chdir('/opt'); start = time.monotonic()\n{work}\nprint(time.monotonic() - start)"
        );
        let seconds = python(&container, &program, "").parse().unwrap();
        container.crash();
        seconds
    };
    let [small_files, build] = collect_times(3, |side, step| time(side, [SMALL_FILES, BUILD][step]));
    vec![
        Row::Ratio("7,500 small files with fsync", small_files, Some(1.05)),
        Row::Ratio("a build that writes steadily", build, Some(1.05)),
    ]
}

pub fn against_small_uppers() -> Vec<Row> {
    const NERDCTL: &str = "nerdctl --snapshotter smolder";
    let start = |files: u32| {
        let name = unique("bench");
        let run =
            format!("{NERDCTL} run -d --runtime io.containerd.smolder.v2 --network none --log-driver none");
        let id = sh(&format!("{run} --name {name} {PYTHON} sleep infinity"));
        let container = Container { id };
        python(&container, FILL, &files.to_string());
        (Undo(format!("{NERDCTL} rm -f {name}")), container)
    };
    let [(_a, empty), (_b, small), (_c, large)] = &[0, 500, 5000].map(start);

    let [save]: [[Times; 2]; 1] =
        collect_times(7, |side, _| python([small, large][side], CHANGE_AND_SAVE, "").parse().unwrap());
    let [exec] = time_steps(7, |side, _| {
        drop(sh(&format!("{NERDCTL} exec {} {} true", ["", "--user nobody"][side], large.id)))
    });
    let [restart] = time_steps(3, |side, _| {
        let id = &[empty, large][side].id;
        sh(&format!("{NERDCTL} stop -t 0 {id}; {NERDCTL} start {id}"));
    });
    vec![
        Row::Ratio("a save of 1 MiB, in ten times the upper", save, Some(1.5)),
        Row::Ratio("exec --user, against a plain exec", exec, Some(1.5)),
        Row::Ratio("stop and start with 5,000 files and 80 MiB", restart, Some(1.5)),
    ]
}
