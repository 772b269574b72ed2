//! How much of the host's disk and memory sandboxes use.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::Value;
use smolder_tests::host::{list, processes, read_counter};
use smolder_tests::image::{Image, Layer, large_busybox};
use smolder_tests::layers::{archive, entry};
use smolder_tests::{Container, Runtime, sh};

use crate::Row;

/// How many idle sandboxes a figure for memory is the average of.
pub const SANDBOXES: u32 = 20;
const WRITTEN_MIB: u32 = 200;

pub fn mib(bytes: u64) -> f64 {
    bytes as f64 / f64::from(1 << 20)
}

pub fn sizes() -> Vec<Row> {
    let image = large_busybox(100);
    let container = Runtime::Smolder.start_in(&image.name, "", "exec sleep infinity");
    let after = |script: &str| {
        container.exec(script).ok();
        mib(container.snapshot_bytes())
    };
    let idle = mib(container.snapshot_bytes());
    let read = after("cat /large > /dev/null");
    let written = after(&format!("dd if=/dev/urandom of=/file bs=1M count={WRITTEN_MIB}"));
    vec![
        Row::Amount("idle, MiB", idle, Some(8.0)),
        Row::Amount("after reading 100 MiB of the image, MiB", read, Some(32.0)),
        Row::Amount(
            "growth by writing 200 MiB, per MiB",
            (written - read) / f64::from(WRITTEN_MIB),
            Some(1.1),
        ),
        Row::Amount("after deleting that again, MiB", after("rm /file"), None),
        Row::Amount("five images on a base of 20 MiB, MiB", five_images(), Some(24.0)),
    ]
}

/// Returns the disk space of five images that share a base, in MiB, while each has a containerd snapshot.
fn five_images() -> f64 {
    let image_bytes = || sh("smolder df --json").parse::<Value>().unwrap()["image_bytes"].as_u64().unwrap();
    let layer = |text: &str| Layer::zstd(&archive(&[entry(tar::EntryType::Regular, "file", 0o644, text)]));
    let base = "x".repeat(20 << 20);
    let before = image_bytes();
    let in_use = |number: u32| {
        let image = Image::new(None, &[layer(&base), layer(&number.to_string())]);
        image.import("smolder").ok();
        let container = Container::named();
        sh(&format!("ctr containers create --snapshotter smolder {} {} true", image.name, container.id));
        (container, image)
    };
    let _images: Vec<_> = (0..5).map(in_use).collect();
    mib(image_bytes() - before)
}

pub fn sleeps() -> Vec<Row> {
    let container = Runtime::Smolder.idle("");
    let after = |cycles| {
        (0..cycles).for_each(|_| container.cycle());
        let bytes = container.snapshot_bytes();
        container.smolder("wake").ok();
        mib(bytes)
    };
    vec![
        Row::Amount("after 10 sleeps, MiB", after(9), None),
        Row::Amount("after 100, MiB", after(89), None),
        Row::Amount("after 1000, MiB", after(899), Some(16.0)),
    ]
}

/// Returns the `/proc` directories of all sandboxes' processes on the host.
pub fn all_processes() -> Vec<PathBuf> {
    ["containerd-shim", "smolder-task", "smolder-files", "firecracker"]
        .into_iter()
        .flat_map(processes)
        .collect()
}

/// Returns the proportional set size of all sandboxes together, in bytes.
pub fn total_pss() -> u64 {
    // Wait until the shims' idle threads have ended.
    std::thread::sleep(Duration::from_secs(15));
    all_processes().iter().map(|process| read_counter(&process.join("smaps_rollup"), "Pss:") << 10).sum()
}

pub fn memory() -> Vec<Row> {
    assert_eq!(all_processes(), [] as [PathBuf; 0], "other containers are running");
    // A bind mount makes the shim start a file server. Every container of nerdctl's has one.
    let flags = "--mount type=bind,src=/etc/hosts,dst=/etc/hosts,options=rbind:ro";
    let containers: Vec<_> = (0..SANDBOXES).map(|_| Runtime::Smolder.idle(flags)).collect();
    let each = |bytes: u64| mib(bytes) / f64::from(SANDBOXES);
    let pss = || each(total_pss());
    let switches = || -> u64 {
        let threads = all_processes().into_iter().flat_map(|process| list(process.join("task")));
        threads.map(|thread| read_counter(&thread.join("status"), "voluntary_ctxt_switches:")).sum()
    };

    let started = pss();
    containers.iter().for_each(|container| drop(container.smolder("standby").ok()));
    let asleep = pss();
    // The anonymous memory in a sandbox's cgroup is that of its processes, whose PSS has it already.
    let charged_beyond_pss = |container: &Container| {
        let cgroup = container.cgroup();
        read_counter(&cgroup.join("memory.current"), "") - read_counter(&cgroup.join("memory.stat"), "anon ")
    };
    let charged = each(containers.iter().map(charged_beyond_pss).sum());
    let before = switches();
    std::thread::sleep(Duration::from_secs(60));
    let wakeups = switches().abs_diff(before);
    sh(&containers.iter().map(|Container { id }| format!("smolder wake {id}\n")).collect::<String>());
    vec![
        Row::Amount("awake since its start, PSS in MiB", started, Some(25.0)),
        Row::Amount("awake after standby, PSS in MiB", pss(), Some(14.0)),
        Row::Amount("asleep, PSS in MiB", asleep, None),
        Row::Amount("asleep, with all that its cgroup is charged", asleep + charged, Some(2.5)),
        Row::Amount("wake-ups of 20 sleeping sandboxes in a minute", wakeups as f64, Some(0.0)),
    ]
}

pub fn freeing() -> Vec<Row> {
    const FREED_MIB: u32 = 300;
    let container = Runtime::Smolder.idle("");
    let host_mib = || mib(read_counter(&container.cgroup().join("memory.current"), ""));
    container.exec("true").ok();
    let before = host_mib();
    container.exec(&format!("dd if=/dev/zero of=/dev/null bs={FREED_MIB}M count=1")).ok();
    assert!(host_mib() > before + f64::from(FREED_MIB) * 0.9);
    std::thread::sleep(Duration::from_secs(30));
    let kept = (host_mib() - before) / f64::from(FREED_MIB);
    vec![Row::Amount("part kept 30 s after a guest frees 300 MiB", kept, Some(0.1))]
}
