//! The same work over and over leaves memory, descriptors and disk as they were.

use std::path::PathBuf;

use smolder_tests::host::{ROOT, figure, list, processes};
use smolder_tests::servant::{servant, told};
use smolder_tests::*;

use crate::{is_full_run, report};

const SHARE: &str = "--mount type=bind,src=/etc/hosts,dst=/etc/hosts,options=rbind:ro";
const NAMES: [&str; 4] = ["KiB of memory", "descriptors", "KiB of disk", "mounts"];

/// Of Smolder's processes that last, in the order of [`NAMES`].
fn usage() -> [u64; 4] {
    let lasting: Vec<PathBuf> = ["smolder-", "containerd-shim"].into_iter().flat_map(processes).collect();
    sh(&format!("sync -f {ROOT}"));
    let disk = rustix::fs::statvfs(ROOT).unwrap();
    [
        lasting.iter().map(|process| figure(&process.join("status"), "RssAnon:")).sum(),
        lasting.iter().map(|process| list(process.join("fd")).len() as u64).sum(),
        ((disk.f_blocks - disk.f_bfree) * disk.f_frsize) >> 10,
        sh("wc -l < /proc/self/mounts").parse().unwrap(),
    ]
}

/// The first tenth warms up. Descriptors and mounts may not grow after that, nor the others by more than this.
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
    let changes = [0, 1, 2, 3].map(|n| format!("{} to {} {}", first[n], last[n], NAMES[n])).join(", ");
    report(&format!("over {rounds} {what}: {changes}"));
    assert!(is_flat(last), "{changes}");
}

#[test]
fn sleeps_and_wakes() {
    tidy(|| {
        let container = servant(SHARE);
        told(&container, "n=kept; exec 5< /etc/hosts");
        container.pause();
        let round = || {
            container.resume();
            container.pause();
        };
        let settle = || eventually("its snapshot is finished", || container.field("snapshot_bytes").is_u64());
        soak("sleeps and wakes", if is_full_run() { 1000 } else { 30 }, [1 << 10, 4 << 10], round, settle);
        container.resume();
        assert_eq!(told(&container, "echo $n; cmp - /etc/hosts <&5"), "kept");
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
