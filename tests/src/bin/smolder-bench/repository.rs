//! `git status` on a repository of the host's, against a copy in the guest's upper.

use smolder_tests::host::{processes, read_counter};
use smolder_tests::shell::quote;
use smolder_tests::{PYTHON, Runtime, sh};

use crate::timing::Times;
use crate::{Row, collect_times, time_steps};

/// Times one `git status`, so that neither Python's start nor the exec counts.
const STATUS: &str = "import subprocess, sys, time
start = time.monotonic()
assert not subprocess.check_output(['git', '-C', sys.argv[1], 'status', '--short'])
print(time.monotonic() - start)";

/// Makes a directory with this many hundreds of small files.
fn make_files(hundreds: u32) -> tempfile::TempDir {
    let dir = tempfile::tempdir_in("/var/tmp").unwrap();
    for number in 0..hundreds * 100 {
        let parent = dir.path().join((number / 100).to_string());
        std::fs::create_dir_all(&parent).unwrap();
        std::fs::write(parent.join(number.to_string()), format!("{}\n", number % 10)).unwrap();
    }
    dir
}

fn bind(dir: &tempfile::TempDir, path: &str) -> String {
    format!("--mount type=bind,src={},dst={path},options=rbind:rw", dir.path().display())
}

pub fn measure() -> Vec<Row> {
    let [small, staged, bound] = [5, 50, 50].map(make_files);
    let stage = |dir| format!("{} --annotation smolder.staged=/staged", bind(dir, "/staged"));
    let [start] =
        time_steps(5, |side, _| drop(Runtime::Smolder.run(&stage([&small, &staged][side]), "true").ok()));

    // Each copy has an index of its own, because an index records the files' inode numbers.
    let commit = "git init -q; git add -A; git -c user.name=A -c user.email=a@example.org commit -qm first";
    let script = quote(&format!("cd /staged; {commit}; cp -a . /bound"));
    let mounts = format!("{} {}", bind(&staged, "/staged"), bind(&bound, "/bound"));
    sh(&format!("{} --rm {mounts} {PYTHON} commit sh -ec {script}", Runtime::Runc.ctr_run()));
    let flags = format!("{} {}", stage(&staged), bind(&bound, "/bound"));
    let container =
        Runtime::Smolder.start_in(PYTHON, &flags, "cp -a /bound /upper; echo ready; exec sleep infinity");
    while !container.log().contains("ready") {
        assert_eq!(container.status(), "RUNNING", "{}", container.log());
        std::thread::sleep(std::time::Duration::from_secs(5));
    }
    let time =
        |dir: &str| container.exec(&format!("python3 -Sc {} {dir}", quote(STATUS))).ok().parse().unwrap();
    let [[upper, staged, bound]]: [[Times; 3]; 1] =
        collect_times(7, |side, _| time(["/upper", "/staged", "/bound"][side]));
    // The file server writes each reply by itself, so its writes count the round trips.
    let server_io = processes("smolder-files")[0].join("io");
    let round_trips = |dir| {
        let before = read_counter(&server_io, "syscw:");
        time(dir);
        (read_counter(&server_io, "syscw:") - before) as f64
    };
    vec![
        Row::Ratio("git status on 5,000 files, staged", [upper.clone(), staged], Some(1.5)),
        Row::Ratio("the same, on a bind mount", [upper, bound], Some(2.5)),
        Row::Amount("round trips of one status, staged", round_trips("/staged"), None),
        Row::Amount("round trips of one status, on a bind mount", round_trips("/bound"), None),
        Row::Ratio("a start with 5,000 staged files, against 500", start, Some(11.0)),
    ]
}
