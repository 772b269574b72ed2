//! Repeating the same work leaks no memory, file descriptors, disk space or mounts.

use std::path::PathBuf;

use smolder_tests::host::{ROOT, list, processes, read_counter};
use smolder_tests::repl::{eval, start_repl};
use smolder_tests::*;

use crate::{is_full_run, report};

const SHARE: &str = "--mount type=bind,src=/etc/hosts,dst=/etc/hosts,options=rbind:ro";
const UNITS: [&str; 4] = ["KiB of memory", "descriptors", "KiB of disk", "mounts"];

/// Measures what Smolder's long-lived processes use, in the order of [`UNITS`].
fn usage() -> [u64; 4] {
    let daemons: Vec<PathBuf> = ["smolder-", "containerd-shim"].into_iter().flat_map(processes).collect();
    sh(&format!("sync -f {ROOT}"));
    let disk = rustix::fs::statvfs(ROOT).unwrap();
    [
        daemons.iter().map(|process| read_counter(&process.join("status"), "RssAnon:")).sum(),
        daemons.iter().map(|process| list(process.join("fd")).len() as u64).sum(),
        ((disk.f_blocks - disk.f_bfree) * disk.f_frsize) >> 10,
        sh("wc -l < /proc/self/mounts").parse().unwrap(),
    ]
}

/// Runs `round` that many times, and compares the usage after the first tenth with the usage at the end.
///
/// Descriptors and mounts must not grow. Memory and disk space may grow by `memory` and `disk` KiB. `settle`
/// waits for background work before each measurement.
fn soak(what: &str, rounds: u32, [memory, disk]: [u64; 2], round: impl Fn(), settle: impl Fn()) {
    let after = |rounds| {
        (0..rounds).for_each(|_| round());
        settle();
        usage()
    };
    let first = after(rounds / 10);
    let is_flat = |last: [u64; 4]| (0..4).all(|n| last[n] <= first[n] + [memory, 0, disk, 0][n]);
    after(rounds - rounds / 10);
    // A client's connection may be about to close.
    shell::within(std::time::Duration::from_secs(20), || is_flat(usage()));
    let last = usage();
    let changes = [0, 1, 2, 3].map(|n| format!("{} to {} {}", first[n], last[n], UNITS[n])).join(", ");
    report(&format!("over {rounds} {what}: {changes}"));
    assert!(is_flat(last), "{changes}");
}

#[test]
fn sleeps_and_wakes() {
    tidy(|| {
        let container = start_repl(SHARE);
        eval(&container, "n=kept; exec 5< /etc/hosts");
        container.pause();
        let round = || {
            container.resume();
            container.pause();
        };
        let settle = || container.await_snapshot();
        soak("sleeps and wakes", if is_full_run() { 1000 } else { 30 }, [1 << 10, 4 << 10], round, settle);
        container.resume();
        assert_eq!(eval(&container, "echo $n; cmp - /etc/hosts <&5"), "kept");
    });
}

#[test]
fn creates_and_deletes() {
    tidy(|| {
        let round = || assert_eq!(Runtime::Smolder.run(SHARE, "echo text > /f; cat /f").ok(), "text");
        let settle = || {
            host::collect_garbage();
            eventually("the last shim has gone", || processes("containerd-shim").is_empty());
        };
        soak("creates and deletes", if is_full_run() { 300 } else { 10 }, [1 << 10, 1 << 10], round, settle);
    });
}
