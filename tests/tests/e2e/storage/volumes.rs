//! `smolder volume`: disks that outlive their containers.

use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use smolder_tests::host::{ROOT, fill_disk, processes};

use super::*;

const DATA: &str = "--annotation smolder.volume.data=/v";

fn run_once(flags: &str, script: &str) -> String {
    Runtime::Smolder.run(flags, script).ok()
}

#[test]
fn a_volume_has_one_user_at_a_time_and_grows_and_survives_a_killed_vmm() {
    test(|| {
        assert_eq!(run_once(&format!("{DATA} --user 1000"), "ls -A /v; echo unsynced > /v/first"), "");
        let container = start_repl(DATA);
        assert_eq!(json("smolder volume ls --json")[0]["sandbox"], container.id);
        Runtime::Smolder
            .run(DATA, "true")
            .fails_with(&format!("the volume data is in use by {}", container.id));
        Runtime::Smolder
            .run("--annotation smolder.volume.other=/v", "true")
            .fails_with("there is no volume other");
        for (command, message) in [
            ("volume rm data", "is in use by"),
            ("volume grow data --size 16m", "never shrinks"),
            ("volume create DATA --size 16m", "there is already a volume data"),
            ("volume create ../up --size 16m", "is not a name"),
            ("volume create tiny --size 1m", "must be from 16 MiB to 1 TiB"),
            ("-n other volume rm data", "there is no volume data in namespace \"other\""),
        ] {
            try_sh(&format!("smolder {command}")).fails_with(message);
        }
        let fill =
            |mib: u32| eval(&container, &format!("fallocate -l {mib}M /v/room && echo fits; rm /v/room"));
        assert!(fill(100).contains("No space left"));
        sh("smolder volume grow data --size 0.125G");
        assert_eq!(fill(100), "fits");
        sh(&format!("smolder standby {}; smolder volume grow data --size 512m", container.id));
        assert_eq!(fill(400), "fits");

        eval(&container, "echo synced | dd of=/v/second conv=fsync");
        assert!(!sh("losetup --list").contains("/volumes/"), "the host has mounted it");
        sh(&format!("kill -9 {}", processes("firecracker")[0].file_name().unwrap().display()));
        assert_eq!(container.wait(), 137);
        container.stop();
        let changed = || sh(&format!("stat -c %y {ROOT}/volumes/default/data/data.ext4"));
        let before = changed();
        let script =
            "cat /v/first /v/second; touch /v/no 2>&1; mount -o remount,rw /v && touch /v/forced && sync";
        assert_eq!(
            run_once(&format!("{DATA}:ro --privileged"), script),
            "unsynced\nsynced\ntouch: /v/no: Read-only file system"
        );
        assert_eq!(changed(), before);
    });
}

#[test]
fn a_checkpoint_has_the_volume_as_of_the_same_instant_and_a_clone_has_its_own() {
    test(|| {
        let container = start_repl(DATA);
        eval(
            &container,
            "(n=0; while :; do n=$((n + 1)); echo $n >> /v/count; done) > /dev/null 2>&1 & counter=$!",
        );
        container.checkpoint("counting");
        let check = |word: &str| {
            format!(
                "kill $counter; wait; awk '$1 != NR' /v/count; cat /v/mark 2>/dev/null; echo {word} > /v/mark"
            )
        };
        assert_eq!(eval(&container, &check("source")), "");
        sh("smolder export counting /tmp/export; smolder import /tmp/export imported; rm /tmp/export");
        let clone = clone_of("counting", DATA);
        let twin = clone_of("imported", DATA);
        assert_eq!([eval(&clone, &check("clone")), eval(&twin, &check("twin"))], ["", ""]);
        Runtime::Smolder
            .run("--annotation smolder.from=counting", "true")
            .fails_with("it has a volume mount on /v");
        on(&container, "bake", "baked").fails_with("where what is removed would linger");
        drop(twin);

        assert_eq!(eval(&container, "cat /v/mark"), "source");
        assert!(
            container.roll_back("counting").stderr.contains("these volumes have rolled back with it: data")
        );
        assert_eq!(eval(&container, &check("again")), "");
        // Reading a suspended sandbox's files must not change its disk, which has to match its memory.
        container.smolder("standby").ok();
        container.smolder("diff").ok();
        drop(container);
        sh(&format!("e2fsck -fn {ROOT}/volumes/default/data/data.ext4"));
        assert_eq!(run_once(DATA, "cat /v/mark"), "again");
        clone.stop();
        clone.start_again();
        eventually("the clone's own command has run", || clone.status() == "STOPPED");
        let own = format!("debugfs -R 'cat mark' {ROOT}/snapshots/*/volumes/data/data.ext4");
        assert_eq!(sh(&own), "clone");
    });
}

#[test]
fn a_clone_that_writes_only_to_its_volume_keeps_its_inherited_files_through_a_crash() {
    test(|| {
        let flags = format!("{DATA} --annotation smolder.upper.sync=1h");
        let source = Runtime::Smolder.idle(&flags);
        source.exec("echo inherited > /f; sync").ok();
        source.checkpoint("base");
        let clone = Runtime::Smolder.idle(&format!("{flags} --annotation smolder.from=base"));
        eventually("the clone has been saved", || clone.journal().exists());
        clone.exec("echo own | dd of=/v/f conv=fsync").ok();
        clone.crash();
        clone.start_again();
        assert_eq!(clone.exec("cat /f /v/f").ok(), "inherited\nown");
    });
}

/// Runs `action`, and fills the host's disk at the first use of `disk` after some volume has been copied.
///
/// A reflink takes almost no space, so no margin of free space would run out between two copies. Instead,
/// fanotify holds up each use of `disk` until this thread has allowed it.
fn with_disk_full_after_one_copy(disk: &str, action: impl FnOnce() -> Outcome + Send) -> Outcome {
    let flags = InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC | InitFlags::FAN_NONBLOCK;
    let uses = MaskFlags::FAN_OPEN_PERM | MaskFlags::FAN_ACCESS_PERM;
    std::thread::scope(|scope| {
        let watch = Fanotify::init(flags, EventFFlags::O_RDONLY | EventFFlags::O_CLOEXEC).unwrap();
        watch.mark(MarkFlags::FAN_MARK_ADD, uses, nix::fcntl::AT_FDCWD, Some(disk)).unwrap();
        let action = scope.spawn(action);
        let mut filler = None;
        eventually("the action has ended", || {
            for event in watch.read_events().unwrap_or_default() {
                if filler.is_none() && !sh(&format!("find {ROOT}/snapshots -xdev -name data.ext4")).is_empty()
                {
                    filler = Some(fill_disk(0));
                }
                watch
                    .write_response(FanotifyResponse::new(event.fd().unwrap(), Response::FAN_ALLOW))
                    .unwrap();
            }
            action.is_finished()
        });
        action.join().unwrap()
    })
}

#[test]
fn a_clone_that_ran_out_of_space_between_two_volumes_gets_copies_of_both_at_its_next_start() {
    test(|| {
        sh("smolder volume create second --size 16m");
        let _volume = Undo("smolder volume rm second".into());
        let flags = format!("{DATA} --annotation smolder.volume.second=/w");
        let source = Runtime::Smolder.idle(&flags);
        source.exec("echo source | tee /v/mark /w/mark").ok();
        source.checkpoint("base");
        drop(source);
        let modified = || sh(&format!("stat -c %y {ROOT}/volumes/default/*/data.ext4"));
        let before = modified();

        let clone = Container::named();
        let create = Runtime::Smolder.ctr_run().replacen("run", "container create", 1);
        sh(&format!("{create} --annotation smolder.from=base {flags} {BUSYBOX} {} sleep infinity", clone.id));
        let second_disk = format!("{ROOT}/checkpoints/default/base/store1");
        with_disk_full_after_one_copy(&second_disk, || clone.task("start -d --null-io"))
            .fails_with("No space left");

        clone.start_again();
        let marks = clone.exec("cat /v/mark /w/mark; echo clone | tee /v/mark > /w/mark; sync").ok();
        assert_eq!(marks, "source\nsource");
        drop(clone);
        assert_eq!(modified(), before, "the clone wrote to a volume of its source");
    });
}
