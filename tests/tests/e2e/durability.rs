//! The host's copy of an upper in a tmpfs: what a crash leaves, and what keeping the copy costs.

use smolder_tests::host::with_checkpoints;
use smolder_tests::*;

use crate::upper::on_host;

const CRASH_NOTICE: &str = "ended without a save, so its files are as of 20";
/// No background save comes during a test with these flags.
const RARELY: &str = "--annotation smolder.upper.sync=1h";

#[test]
fn a_crash_keeps_what_was_synced_and_the_next_start_says_so() {
    tidy(|| {
        let dir = tempfile::tempdir().unwrap();
        let staged = format!(
            "--mount type=bind,src={},dst=/w,options=rbind:rw --annotation smolder.staged=/w",
            dir.path().display()
        );
        let container = Runtime::Smolder.idle(&format!("{RARELY} {staged}"));
        container
            .exec(
                "echo 1 > /a; echo 2 > /w/b; rm /etc/group; sync; echo 3 >> /a; sync -f /a; touch /unsynced",
            )
            .ok();
        container.crash();
        assert_eq!(on_host(&container, "cat a").ok(), "1\n3");
        container.start_again();
        assert_eq!(container.exec("cat /a /w/b; test ! -e /etc/group -a ! -e /unsynced").ok(), "1\n3\n2");
        assert!(
            container.log().contains(CRASH_NOTICE) && container.field("files_as_of_unix_millis").is_u64()
        );

        container.exec("mv /a /moved").ok();
        container.stop();
        container.start_again();
        assert_eq!(container.exec("cat /moved /w/b").ok(), "1\n3\n2");
        assert_eq!(container.log().matches(CRASH_NOTICE).count(), 1);
        assert!(container.field("files_as_of_unix_millis").is_null());
    });
}

#[test]
fn changes_are_saved_in_the_background_and_an_idle_sandbox_saves_nothing() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.upper.sync=1s");
        let journal = container.journal();
        container.exec("ls / > /dev/null; sleep 2").ok();
        assert!(!journal.exists());

        container.exec("echo kept > /f").ok();
        eventually("the change has been saved", || journal.exists());
        let length = journal.metadata().unwrap().len();
        container.exec("cat /f; sleep 2").ok();
        assert_eq!(journal.metadata().unwrap().len(), length);
        container.crash();
        container.start_again();
        assert_eq!(container.exec("cat /f").ok(), "kept");
    });
}

#[test]
fn without_any_sync_a_crash_loses_no_change_that_is_older_than_the_window() {
    tidy(|| {
        // Each line is a second or more after the one before, so 30 lines take at least the default window.
        let script = "for n in $(seq 1000); do echo $n >> /lines; echo line $n; sleep 1; done";
        let container = Runtime::Smolder.start("", script);
        for line in [20, 40, 60] {
            container.await_log(&format!("line {line}\n"));
        }
        let written = container.log().lines().count();
        container.crash();
        let kept: usize = on_host(&container, "wc -l < lines").ok().parse().unwrap();
        assert!(kept + 30 >= written, "{kept} of {written} lines were kept");
    });
}

#[test]
fn a_crash_after_a_wake_or_a_rollback_keeps_the_files_of_that_guest() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle(RARELY);
        container.exec("echo slept > /f").ok();
        container.cycle();
        container.crash();
        container.start_again();
        assert_eq!(container.exec("cat /f; head -c 2000000 /dev/urandom > /large; sync").ok(), "slept");

        container.checkpoint("before");
        container.exec("echo undone > /f; sync").ok();
        container.roll_back("before").ok();
        let length = container.journal().metadata().unwrap().len();
        container.exec("sync").ok();
        assert!(container.journal().metadata().unwrap().len() - length < 100_000);
        container.crash();
        container.start_again();
        assert_eq!(container.exec("cat /f; wc -c < /large").ok(), "slept\n2000000");
    });
}

#[test]
fn a_process_that_waits_in_sync_can_be_paused_and_never_sees_an_error() {
    tidy(|| {
        // Busybox's `sync` ignores errors, so the test uses the one from coreutils.
        let script =
            "n=0; while echo $n > /n && sync -f /n; do n=$((n + 1)); echo round $n; done; echo failed";
        let container = Runtime::Smolder.start_in(PYTHON, "", script);
        for _ in 0..4 {
            let rounds = container.log().lines().count();
            container.await_log(&format!("round {}\n", rounds + 2));
            container.cycle();
        }
        assert!(
            !container.log().contains("failed") && container.status() == "RUNNING",
            "{}",
            container.log()
        );
    });
}

#[test]
fn a_clone_of_a_sandbox_that_keeps_nothing_keeps_its_own_files() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let source = Runtime::Smolder.idle("--annotation nerdctl/auto-remove=true");
        source.exec("echo source > /a; sync").ok();
        assert!(!source.journal().exists());
        source.checkpoint("one");
        let clone = Runtime::Smolder.idle("--annotation smolder.from=one");
        clone.exec("echo clone > /b; sync").ok();
        clone.crash();
        clone.start_again();
        assert_eq!(clone.exec("cat /a /b").ok(), "source\nclone");
    });
}

#[test]
fn the_writes_to_a_large_open_file_are_logged_and_saved() {
    tidy(|| {
        let script = "exec 3<> /large; dd if=/dev/zero bs=1M count=40 >&3 2>/dev/null; sync; echo ready; exec sleep infinity";
        let container = Runtime::Smolder.start(&format!("{RARELY} --privileged"), script);
        container.await_log("ready");
        container.exec("echo changed | dd of=/large bs=1M seek=20 conv=notrunc 2>/dev/null; sync").ok();
        // The kernel lists the functions at which the writes are logged.
        let programs = "mount -t tracefs trace /sys/kernel/tracing; grep -c ^shmem_ /sys/kernel/tracing/enabled_functions";
        assert_eq!(container.exec(programs).ok(), "5");
        container.crash();
        assert_eq!(on_host(&container, "tr -d '\\0' < large").ok(), "changed");
    });
}

#[test]
fn a_crash_keeps_the_files_of_a_clone_that_has_only_synced() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let source = Runtime::Smolder.idle("");
        source.exec("echo inherited > /f; sync").ok();
        source.checkpoint("base");
        let clone = Runtime::Smolder.idle("--annotation smolder.from=base");
        clone.exec("sync").ok();
        sh("smolder forget base");
        clone.crash();
        clone.start_again();
        assert_eq!(clone.exec("cat /f").ok(), "inherited");
    });
}

#[test]
fn a_clone_with_a_volume_keeps_its_files_through_a_crash_right_after_its_start() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        sh("smolder volume create data --size 16m");
        let _volume = smolder_tests::host::Undo("smolder volume rm data".into());
        let volume = "--annotation smolder.volume.data=/data";
        let source = Runtime::Smolder.idle(volume);
        source.exec("head -c 20000000 /dev/urandom > /f").ok();
        source.checkpoint("one");
        let clone = Runtime::Smolder.idle(&format!("{volume} --annotation smolder.from=one"));
        clone.crash();
        clone.start_again();
        assert_eq!(clone.exec("wc -c < /f").ok(), "20000000");
    });
}
