//! An upper that holds more than its memory.

use smolder_tests::host::{ROOT, with_checkpoints};
use smolder_tests::*;

const LIMIT: &str = "--memory-limit 33554432";
/// Writes 48 files of 1 MiB, each of which begins with its own number.
const WRITE: &str = "head -c 1048000 /dev/urandom > /seed; mkdir /d; for n in $(seq 48); do (echo $n; cat /seed) > /d/$n; done";
/// Prints a digest of the ends of those files that begin as they should.
const CHECK: &str =
    "for n in $(seq 48); do [ $(head -1 /d/$n) = $n ] && tail -c 4096 /d/$n; done | md5sum | cut -c-8";

fn write_files(container: &Container) -> String {
    container.exec(WRITE).ok();
    assert!(container.field("spill_bytes").as_u64() > Some(10 << 20));
    let expected = container.exec("for n in $(seq 48); do tail -c 4096 /seed; done | md5sum | cut -c-8").ok();
    assert_eq!(container.exec(CHECK).ok(), expected);
    expected
}

#[test]
fn files_beyond_the_memory_limit_spill_and_a_process_beyond_it_is_still_killed() {
    tidy(|| {
        let container = Runtime::Smolder.idle(LIMIT);
        let expected = write_files(&container);
        container.exec("exec dd if=/dev/zero of=/dev/null bs=16M count=1").ok();
        assert_eq!(container.exec("exec dd if=/dev/zero of=/dev/null bs=64M count=1").status, 137);
        container.cycle();
        assert_eq!(container.exec(CHECK).ok(), expected);
    });
}

#[test]
fn spilled_files_survive_a_rollback_a_fork_an_export_and_a_restart() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle(LIMIT);
        let expected = write_files(&container);
        container.checkpoint("one");
        container.exec(&format!("rm -r /d; {WRITE}")).ok();
        container.roll_back("one").ok();
        assert_eq!(container.exec(CHECK).ok(), expected);

        sh("smolder export one /var/tmp/one; smolder import /var/tmp/one two; rm /var/tmp/one");
        let clone = Runtime::Smolder.idle(&format!("{LIMIT} --annotation smolder.from=two"));
        assert_eq!(clone.exec(CHECK).ok(), expected);
        drop(clone);

        container.pause();
        assert!(container.smolder("diff").ok().contains("/d/48"));
        container.kill_shim();
        container.start_again();
        assert_eq!(container.exec(CHECK).ok(), expected);
        container.stop();
        container.start_again();
        assert_eq!(container.exec(CHECK).ok(), expected);
    });
}

#[test]
fn a_bake_leaves_nothing_of_a_removed_file_in_the_spill_file() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle(LIMIT);
        container
            .exec("mkdir -p /tmp; yes $(echo YRANAC | rev)-SPILLED | head -c 4000000 > /tmp/secret")
            .ok();
        let expected = write_files(&container);
        let canaries = |dir: &str| sh(&format!("tar cSf - -C {dir} spill | grep -ac CANARY-SPILLED || true"));
        assert_ne!(canaries(&container.sandbox_dir()), "0");
        sh(&format!("smolder bake {} baked", container.id));
        assert_eq!(canaries(&format!("{ROOT}/checkpoints/default/baked")), "0");
        let clone = Runtime::Smolder.idle(&format!("{LIMIT} --annotation smolder.from=baked"));
        assert_eq!(clone.exec(CHECK).ok(), expected);
    });
}

#[test]
fn files_beyond_the_upper_memory_setting_spill_without_any_pressure() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.upper.memory=4m");
        container.exec("head -c 3000000 /dev/urandom > /small; sleep 1").ok();
        assert_eq!(container.field("spill_bytes"), 0);
        container.exec("for n in 1 2 3 4; do cp /small /$n; done").ok();
        eventually("the files spill", || container.field("spill_bytes").as_u64() > Some(8 << 20));
        container.exec("for n in 1 2 3 4; do cmp /small /$n; done").ok();
    });
}
