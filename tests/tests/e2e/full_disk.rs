//! A host whose disk is full loses no file, and keeps no sandbox from waking.

use smolder_tests::host::{fill_disk, with_checkpoints};
use smolder_tests::*;

#[test]
fn on_a_full_disk_new_work_is_refused_and_a_wake_and_a_stop_succeed() {
    tidy(|| {
        let _checkpoints = with_checkpoints();
        let container = Runtime::Smolder.idle("--annotation smolder.upper.sync=1h");
        let full = fill_disk(100 << 20);
        Runtime::Smolder.run("", "true").fails_with("No space left for new work");
        container.smolder("checkpoint").fails_with("No space left for new work");
        try_sh("ctr -n other images import --snapshotter smolder --local /opt/lab/images/busybox.tar")
            .fails_with("No space left for new work");
        sh(
            "ctr -n other images ls -q | xargs -r ctr -n other images rm --sync; ctr namespaces rm other || true",
        );
        drop(full);

        container.pause();
        container.await_snapshot();
        let full = fill_disk(0);
        container.resume();
        container.exec("head -c 5000000 /dev/urandom > /f").ok();
        drop(full);
        let full = fill_disk(0);
        container.stop();
        drop(full);
        container.start_again();
        assert_eq!(container.exec("wc -c < /f").ok(), "5000000");
    });
}

#[test]
fn an_upper_stops_growing_while_its_changes_cannot_be_saved() {
    tidy(|| {
        // Busybox's `sync` ignores errors.
        let container =
            Runtime::Smolder.start_in(PYTHON, "--annotation smolder.upper.sync=1h", "sleep infinity");
        let full = fill_disk(0);
        container.exec("echo kept > /f; sync -f /f").fails_with("Input/output error");
        assert!(container.field("failure").as_str().unwrap().contains("No space left"));
        container.exec("head -c 3000000 /dev/urandom > /more").fails_with("No space left");
        drop(full);
        container.exec("sync -f /f; head -c 3000000 /dev/urandom > /more").ok();
        assert!(container.field("failure").is_null());
        container.crash();
        container.start_again();
        assert_eq!(container.exec("cat /f").ok(), "kept");
    });
}

#[test]
fn every_sandbox_that_reports_a_sleep_on_a_filling_disk_wakes() {
    tidy(|| {
        let script = "head -c 20000000 /dev/zero | tr '\\0' x > /dev/shm/f; echo ready; exec sleep infinity";
        let containers = [(); 4].map(|()| Runtime::Smolder.start("", script));
        containers.iter().for_each(|container| container.await_log("ready"));
        let _full = fill_disk(260 << 20);
        let have_slept = std::thread::scope(|scope| {
            let pauses =
                containers.each_ref().map(|container| scope.spawn(|| container.task("pause").status == 0));
            pauses.map(|pause| pause.join().unwrap())
        });
        assert!(have_slept.contains(&true));
        for (container, has_slept) in containers.iter().zip(have_slept) {
            if has_slept {
                container.resume();
            }
            assert_eq!(container.exec("wc -c < /dev/shm/f").ok(), "20000000");
        }
    });
}

#[test]
fn an_upper_that_spills_is_no_larger_than_the_hosts_free_space() {
    tidy(|| {
        let _full = fill_disk(400 << 20);
        let flags = "--annotation smolder.upper.sync=never --annotation smolder.upper.memory=4m";
        let size_kib = Runtime::Smolder.run(flags, "df -k / | awk 'END { print $2 }'").ok();
        assert!((4 << 10..400 << 10).contains(&size_kib.parse::<u64>().unwrap()), "{size_kib}");
    });
}
