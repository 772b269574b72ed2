//! What a suspended sandbox's snapshot holds.

use smolder_tests::host::{ROOT, with_checkpoints};
use smolder_tests::image::large_busybox;
use smolder_tests::repl::{eval, start_repl};
use smolder_tests::*;

const MIB: u64 = 1 << 20;

#[test]
fn a_snapshot_holds_what_was_written_and_not_the_image_or_what_was_freed() {
    tidy(|| {
        let image = large_busybox(100);
        // Background saves would take disk space beside the snapshot's, and a few MiB of the guest's memory.
        let flags = "--annotation smolder.upper.sync=never";
        let container = Runtime::Smolder.start_in(&image.name, flags, "exec sleep infinity");
        let free =
            || sh(&format!("sync -f {ROOT}; echo $(($(stat -fc '%f * %S' {ROOT})))")).parse::<u64>().unwrap();
        let free_at_first = free();
        let after = |script: &str| (container.exec(script).ok(), container.snapshot_bytes());

        let idle = container.snapshot_bytes();
        let (_, read) = after("cat /large > /dev/null");
        let (sum, written) = after("dd if=/dev/urandom of=/kept bs=1M count=20; md5sum /kept");
        assert!(idle <= 16 * MIB && read <= 16 * MIB, "{idle} and then {read}");
        assert!((18 * MIB..=22 * MIB).contains(&(written - read)), "{read} and then {written}");
        // The reported size matches the disk space that was really taken.
        eventually("the changed pages are gone", || {
            free_at_first.saturating_sub(free()).abs_diff(written) < 3 * MIB
        });

        let (again, deleted) = after("md5sum /kept; rm /kept");
        assert!(again == sum && deleted <= 16 * MIB, "{deleted}");
        assert_eq!(container.exec("head -c 3 /large").ok(), "\x07\x07\x07");
        // Leaving freed pages out is safe only if the guest's kernel does not trust them to be zeros.
        container.exec("grep -q init_on_free=0 /proc/cmdline").ok();
    });
}

/// The guest kernel's page records for memory above 4 GiB are not at the file offset that their address
/// suggests, because of the gap below 4 GiB.
#[test]
fn freed_pages_go_from_a_guest_with_memory_above_4_gib_and_the_others_stay() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.memory=5g");
        let sum = container
            .exec("head -c 9000000 /dev/urandom > /big; yes | head -c 30000000 > /gone; md5sum /big")
            .ok();
        container.cycle();
        container.exec("rm /gone").ok();
        assert!(container.snapshot_bytes() < 25 * MIB);
        assert_eq!(container.exec("md5sum /big").ok(), sum);
    });
}

/// Under an extent size hint, XFS reports pages as data that were never written. The lab has no ZFS, which
/// Smolder treats in the same way.
#[test]
fn snapshots_are_whole_on_a_filesystem_whose_holes_are_not_exact() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = start_repl("--annotation smolder.memory=256m");
        sh(&format!("xfs_io -c 'extsize 1m' {}", container.sandbox_dir()));
        eval(&container, "n=then");
        container.checkpoint("then");
        eval(&container, "n=now");
        // A snapshot that was merged over a blank base shares nothing with the template or the checkpoint.
        assert!(container.snapshot_bytes() > 16 * MIB);
        assert_eq!(eval(&container, "echo $n"), "now");
        container.roll_back("then").ok();
        assert_eq!(eval(&container, "echo $n"), "then");
    });
}

#[test]
fn a_wake_prefetches_the_working_set_of_the_last_wake() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        container.snapshot_bytes();
        // Without `vmstate` the wake fails early, so all that it reads of the memory file is the prefetch.
        let dir = container.sandbox_dir();
        sh(&format!("cd {dir}; mv vmstate away"));
        container.smolder("wake").fails_with("still in standby");
        let cached = format!("python3 -c {} {dir}/memory", shell::quote(crate::pause::RESIDENT_PAGES));
        eventually("the wake has prefetched the working set", || {
            sh(&cached).parse::<u64>().unwrap() * 4096 > 2 * MIB
        });
        sh(&format!("cd {dir}; mv away vmstate"));
        container.exec("true").ok();
    });
}
