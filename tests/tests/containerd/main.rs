//! Runs the container tests of containerd's `integration/client` under runc and then under Smolder, in parts so that several
//! labs can share the work. They start a containerd of their own, with its default snapshotter.
//!
//! A test that passes under runc must pass under Smolder, unless it is in `skips.txt`. A test in `skips.txt` must not pass.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;

use serde_json::json;
use smolder_tests::cri::{Registry, script};
use smolder_tests::layers::entry;
use smolder_tests::*;
use tar::EntryType::Regular;

/// The directory that has the test program, and a certificate for the host from which it pulls its images.
const TOOLS: &str = "/opt/lab/containerd-tests";
/// Selects the tests that run a task. The others are about images and content, and some of those dial public registries.
/// The tests of the issues 9103 and 10589 need a special build of runc.
const TASK_TESTS: &str = "Container|Task|Process|Shim|DaemonRe(start|connects)|UserNamespaces|UIDNoGID|BindLowPort|Issue(4769|6429)";
const NOT_RUN: [&str; 2] = [
    // This runs 100 execs that each print 7 MB through a terminal, which takes about 15 minutes in the lab even under runc.
    "TestContainerExecLargeOutputWithTTY",
    // This deletes its container with the `runc` command, and leaves the task behind if that has no effect.
    "TestKillContainerDeletedByRunc",
];
/// These allow 1 to 4 s for containerd or a process to start. The lab manages that only while its machine does nothing else.
const TIMED: [&str; 4] = [
    "TestContainerPids",
    "TestDaemonReconnectsToShimIOPipesOnRestart",
    "TestDaemonRestart",
    "TestDaemonRestartWithRunningShim",
];
const PARTS: usize = 4;

macro_rules! parts {
    ($($name:ident: $index:literal,)*) => { $(#[test] fn $name() { compare(|untimed| untimed.into_iter().skip($index).step_by(PARTS).collect()); })* };
}

parts! {
    first: 0,
    second: 1,
    third: 2,
    fourth: 3,
}

#[test]
fn timed() {
    compare(|_| TIMED.into());
}

/// Runs the tests with this runtime. Returns whether each test passed, by its name, and the program's output.
fn run(runtime: &str, tests: &[&str]) -> (BTreeMap<String, bool>, String) {
    let output = Command::new(format!("{TOOLS}/client"))
        .args(["-test.root", "-test.v", "-test.parallel=1", "-test.timeout=10m"])
        .arg(format!("-test.run=^({})$", tests.join("|")))
        .env("TEST_RUNTIME", runtime)
        .env("SSL_CERT_FILE", format!("{TOOLS}/certificate"))
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let results = stdout.lines().filter_map(|line| {
        let (result, rest) = line.strip_prefix("--- ")?.split_once(": ")?;
        Some((rest.split(' ').next()?.to_owned(), result == "PASS"))
    });
    let results = BTreeMap::from_iter(results);
    assert_eq!(results.len(), tests.len(), "not every test finished with {runtime}: {stdout}{stderr}");
    (results, stdout.into())
}

/// Runs the tests that `choose` returns under both runtimes, and asserts that they differ in exactly the tests of `skips.txt`.
/// `choose` is given all tests that are not timed.
fn compare(choose: fn(Vec<&str>) -> Vec<&str>) {
    let (registry, _undo) = Registry::start(false);
    let _tls = registry.serve_as(&sh(&format!("cat {TOOLS}/host")), TOOLS);
    let passwd = entry(
        Regular,
        "etc/passwd",
        0o644,
        "root:x:0:0::/:\nbin:x:2:2::/:\nsys:x:3:3::/:\nwww-data:x:33:33::/:\nbackup:x:34:34::/:\n",
    );
    let group =
        entry(Regular, "etc/group", 0o644, "root:x:0:\nbin:x:2:\nsys:x:3:\nwww-data:x:33:\nbackup:x:34:\n");
    // The tests expect `nc` to exit on SIGTERM even as PID 1, which Debian's does not.
    let nc = script("bin/nc", r#"trap 'exit 143' TERM; busybox nc "$@" & wait $!"#);
    let files = [passwd, group, nc];
    registry.add("containerd/busybox", &["1.36"], &files, json!({}));
    registry.add("containerd/volume-ownership", &["2.1"], &files, json!({}));

    let all = sh(&format!("{TOOLS}/client -test.short -test.list '^Test.*({TASK_TESTS})' | grep ^Test"));
    let tests = choose(all.lines().filter(|name| !NOT_RUN.contains(name) && !TIMED.contains(name)).collect());
    let (under_runc, _) = run("io.containerd.runc.v2", &tests);
    let (under_smolder, output) = run("io.containerd.smolder.v2", &tests);

    let skips = include_str!("skips.txt").lines().filter(|line| !line.starts_with('#'));
    let skips: Vec<_> = skips.filter_map(|line| Some(line.split_once(" | ")?.0)).collect();
    let outcome = |has_passed| if has_passed { "passed" } else { "did not pass" };
    // The test harness would capture what `println!` prints.
    let mut report = std::io::stdout();
    let mut surprises = Vec::new();
    for (name, &runc) in &under_runc {
        let smolder = under_smolder[name];
        writeln!(report, "\nspec: runc {}, smolder {}: {name}", outcome(runc), outcome(smolder)).unwrap();
        if runc && smolder == skips.contains(&name.as_str()) {
            surprises.push(name);
        }
    }
    assert!(under_runc.values().any(|&has_passed| has_passed), "nothing passed under runc");
    assert!(surprises.is_empty(), "{output}\nThese differ from skips.txt: {surprises:?}");
}
