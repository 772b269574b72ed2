//! Memory that a guest gives back, and guests that grow and shrink.

use smolder_tests::host::{read_counter, with_checkpoints};
use smolder_tests::*;

const GROWING: &str = "--annotation smolder.memory=384m --annotation smolder.memory.max=1g --annotation smolder.upper.memory=100%";
/// Writes 64 MiB that no other guest has to the file `/kept`, and prints their digest.
const WRITE: &str =
    "head -c 1m /dev/urandom > /seed; for n in $(seq 64); do cat /seed; done > /kept; md5sum < /kept";
const CHECK: &str = "md5sum < /kept";

/// Returns the guest's size as Smolder reports it, and as far as the guest's kernel has it, in MiB.
fn sizes(container: &Container) -> (u64, u64) {
    let total_kib: u64 = container.exec("awk '/MemTotal/ {print $2}' /proc/meminfo").ok().parse().unwrap();
    (container.field("guest_memory_bytes").as_u64().unwrap() >> 20, total_kib >> 10)
}

fn anonymous_mib(container: &Container) -> u64 {
    read_counter(&container.cgroup().join("memory.stat"), "anon ") >> 20
}

#[test]
fn a_running_guest_gives_freed_memory_back_and_keeps_the_rest() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle("--annotation smolder.memory=512m");
        let digest = container.exec(WRITE).ok();
        let before = anonymous_mib(&container);
        container.exec("dd if=/dev/zero of=/freed bs=1M count=100 2>&1").ok();
        let full = anonymous_mib(&container);
        assert!(full > before + 90);
        container.checkpoint("full");
        // The checkpoint has left a copy of the same pages in the page cache.
        assert!(container.field("host_memory_bytes").as_u64().unwrap() >> 20 < before + 180);

        container.exec("rm /freed").ok();
        eventually("the host has the memory back", || anonymous_mib(&container) < full - 85);
        container.cycle();
        assert_eq!(container.exec(CHECK).ok(), digest);
        let balloon =
            "awk '/balloon_inflate/ {n += $2} /balloon_deflate/ {n -= $2} END {print n}' /proc/vmstat";
        eventually("the balloon is empty", || container.exec(balloon).ok() == "0");
        container.roll_back("full").ok();
        assert_eq!(
            container.exec(&format!("{CHECK}; wc -c < /freed")).ok(),
            format!("{digest}\n{}", 100 << 20)
        );
    });
}

#[test]
fn a_guest_grows_and_shrinks_and_its_size_follows_it() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle(GROWING);
        let (first, first_total) = sizes(&container);
        assert_eq!(first, 384);
        container.smolder("resize --memory 2g").fails_with("from 384 MiB to 1 GiB");
        container.smolder("resize --memory 600m").ok();
        let grown = (640, first_total + 256);
        assert_eq!(sizes(&container), grown);

        // The guest fills the added memory first, so a smaller guest has to move these pages.
        let digest = container.exec(WRITE).ok();
        container.checkpoint("grown");
        container.smolder("resize --memory 384m").ok();
        assert_eq!((sizes(&container), container.exec(CHECK).ok()), ((first, first_total), digest.clone()));
        assert!(container.snapshot_bytes() >> 20 < 100, "the snapshot has the pages of offline memory");

        container.roll_back("grown").ok();
        assert_eq!((sizes(&container), container.exec(CHECK).ok()), (grown, digest.clone()));
        let clone = Runtime::Smolder.idle("--annotation smolder.from=grown");
        clone.smolder("resize --memory 1g").ok();
        assert_eq!(sizes(&clone), (1024, first_total + 640));

        drop(clone);
        sh("smolder export grown /var/tmp/grown; smolder import /var/tmp/grown imported; rm /var/tmp/grown");
        container.roll_back("imported").ok();
        assert_eq!((sizes(&container), container.exec(CHECK).ok()), (grown, digest));

        container.exec("rm /kept").ok();
        container.stop();
        container.start_again();
        assert_eq!(sizes(&container), grown);
        container.smolder("reset").ok();
        assert_eq!(sizes(&container), grown);
        let fork = Container::named();
        sh(&format!("smolder fork {} {}", container.id, fork.id));
        fork.smolder("resize --memory 384m").ok();
        fork.stop();
        fork.start_again();
        assert_eq!(sizes(&fork), (first, first_total));
    });
}

#[test]
fn a_guest_that_cannot_take_a_size_keeps_its_own() {
    tidy(|| {
        Runtime::Smolder.idle("").smolder("resize --memory 3g").fails_with("smolder.memory.max");
        let container = Runtime::Smolder.idle(GROWING);
        container.smolder("resize --memory 640m").ok();
        let grown = sizes(&container);
        container.exec("dd if=/dev/zero of=/large bs=1M count=330 2>&1").ok();
        container.smolder("resize --memory 384m").fails_with("too much of its memory is in use");
        assert_eq!(sizes(&container), grown);
        assert_eq!(container.exec("wc -c < /large").ok(), (330 << 20).to_string());
    });
}

#[test]
fn a_guest_follows_its_memory_limit() {
    tidy(|| {
        let _container = host::Undo("nerdctl rm -f follows".into());
        let run = "nerdctl run -d --name follows --net none --snapshotter smolder --runtime io.containerd.smolder.v2";
        sh(&format!("{run} -m 256m --annotation smolder.memory.max=1g {BUSYBOX} sleep infinity"));
        let update = |limit: &str| {
            sh(&format!(
                "nerdctl update -m {limit} --memory-swap {limit} follows > /dev/null; nerdctl exec follows cat /sys/fs/cgroup/memory.max
                smolder inspect --json follows | grep -o 'guest_memory_bytes\": *[0-9]*' | grep -o '[0-9]*$'"
            ))
        };
        assert_eq!(update("700m"), format!("{}\n{}", 700 << 20, 896 << 20));
        try_sh("smolder resize follows --memory 512m").fails_with("no room for its memory limit");
        try_sh("nerdctl update -m 1g --memory-swap 1g follows").fails_with("cannot grow");
        assert_eq!(update("300m"), format!("{}\n{}", 300 << 20, 512 << 20));
    });
}

#[test]
fn a_guest_whose_limit_was_raised_during_a_pause_grows_when_it_next_runs() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle(GROWING);
        let (_, first_total) = sizes(&container);
        container.pause();
        let limits = containerd_shim_protos::protobuf::well_known_types::any::Any {
            type_url: "types.containerd.io/opencontainers/runtime-spec/1/LinuxResources".into(),
            value: format!(r#"{{"memory": {{"limit": {}}}}}"#, 500 << 20).into(),
            ..Default::default()
        };
        let update = containerd_shim_protos::api::UpdateTaskRequest {
            id: container.id.clone(),
            resources: Some(limits).into(),
            ..Default::default()
        };
        container.shim().update(container::call_context(), &update).unwrap();
        container.checkpoint("paused");
        container.resume();
        assert_eq!(sizes(&container), (640, first_total + 256));
        let clone = Runtime::Smolder.idle("--annotation smolder.from=paused");
        assert_eq!(sizes(&clone), (640, first_total + 256));
    });
}

/// Returns the inode number of the file from which the container's VMM has mapped the guest's memory.
fn mapped_inode(container: &Container) -> String {
    sh(&format!("awk '/memory/ {{print $5; exit}}' {}/maps", container.vmm().display()))
}

#[test]
fn a_guest_that_has_slept_shares_its_origins_memory_while_it_has_changed_little() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle("--annotation smolder.memory=512m");
        let template = mapped_inode(&container);
        let append = "head -c 1m /dev/urandom >> /kept; md5sum < /kept";
        for round in 0..3 {
            let digest = container.exec(append).ok();
            if round == 1 {
                container.checkpoint("awake");
                container.exec("dd if=/dev/zero of=/freed bs=1M count=40 2>&1; rm /freed").ok();
            }
            container.pause();
            container.smolder("diff").ok();
            container.resume();
            assert_eq!((mapped_inode(&container), container.exec(CHECK).ok()), (template.clone(), digest));
        }
        let digest =
            container.exec("dd if=/dev/zero bs=1M count=30 >> /kept 2> /dev/null; md5sum < /kept").ok();
        container.cycle();
        assert_ne!(mapped_inode(&container), template);
        assert_eq!(container.exec(CHECK).ok(), digest);

        // After a rollback the origin is the checkpoint, which the guest can do without.
        container.roll_back("awake").ok();
        let checkpoint = mapped_inode(&container);
        let digest = container.exec(append).ok();
        container.cycle();
        assert_eq!(mapped_inode(&container), checkpoint);
        container.pause();
        sh("smolder forget awake");
        container.resume();
        assert_ne!(mapped_inode(&container), checkpoint);
        assert_eq!(container.exec(CHECK).ok(), digest);
    });
}
