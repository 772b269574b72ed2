//! A suspended sandbox outlives its shim and the daemons. `reboot.rs` tests that it outlives the host.

use smolder_tests::host::{ROOT, Undo, await_snapshotter, fill_disk, with_settings};
use smolder_tests::*;

/// A script that counts each SIGUSR1 in its memory, and prints the count.
const COUNTER: &str =
    "n=0; trap 'n=$((n + 1)); echo count $n' USR1; echo count 0; while :; do sleep 1000 & wait $!; done";

/// Starts [`COUNTER`], and has it count to 1.
fn counter() -> Container {
    let container = Runtime::Smolder.start("", COUNTER);
    container.await_log("count 0");
    assert_counts(&container, 1);
    container
}

/// Signals the counter, and waits until it prints `count`.
fn assert_counts(container: &Container, count: u32) {
    container.task("kill -s USR1").ok();
    container.await_log(&format!("count {count}"));
}

fn start(container: &Container) -> Outcome {
    container.task(&format!("start -d --log-uri file://{}", container.log_path().display()))
}

#[test]
fn a_suspended_sandbox_whose_shim_was_killed_continues_with_its_execs() {
    tidy(|| {
        let container = counter();
        let noisy = "trap 'head -c 2000000 /dev/zero && touch /said' USR2; echo $$ > /pid; while :; do sleep 1000 & wait $!; done";
        sh(&container.exec_command("-d", noisy));
        container.exec("until [ -s /pid ]; do sleep .1; done").ok();
        let passwd = || sh(&format!("head -c4 /proc/{}/root/etc/passwd", container.pids().task_pid));
        assert_eq!(passwd(), "root");
        for count in 2..4 {
            container.smolder("standby").ok();
            container.kill_shim();
            assert_eq!(container.field("state"), "stored");
            start(&container).ok();
            assert_counts(&container, count);
            assert_eq!(passwd(), "root");
        }
        container.exec("kill -USR2 $(cat /pid); until [ -e /said ]; do sleep .1; done").ok();
        assert_eq!(container.log(), "count 0\ncount 1\ncount 2\ncount 3\n");
    });
}

#[test]
fn a_suspended_sandbox_outlives_containerd_the_snapshotter_and_the_installed_firecracker() {
    tidy(|| {
        let container = counter();
        container.smolder("standby").ok();
        let _restore =
            Undo("cd /usr/local/lib/smolder; mv firecracker.old firecracker; mv jailer.old jailer".into());
        sh(&format!(
            "cd /usr/local/lib/smolder; for name in firecracker jailer; do mv $name $name.old; cp /bin/false $name; done
            mv {ROOT}/templates {ROOT}/templates.old; systemctl restart smolder-snapshotter containerd"
        ));
        let _templates = Undo(format!("mv -T {ROOT}/templates.old {ROOT}/templates"));
        await_snapshotter();
        assert_counts(&container, 2);
        container.smolder("standby").ok();
        container.kill_shim();
        start(&container).ok();
        assert_counts(&container, 3);
    });
}

#[test]
fn a_snapshot_that_cannot_be_continued_is_named_and_kept() {
    tidy(|| {
        let container = counter();
        container.snapshot_bytes();
        let dir = container.sandbox_dir();
        let damage = |file: &str, script: &str| {
            sh(&format!("cd {dir}; mv {file} whole; cp whole {file}; {script}"));
            Undo(format!("cd {dir}; mv whole {file}"))
        };
        // The guest's kernel is loaded at 16 MiB, so the page at 17 MiB is in use and has a checksum.
        let flip = "printf damage | dd of=memory bs=1 seek=17M conv=notrunc";
        let damaged = damage("memory", flip);
        container.exec("true").fails_with("memory or sums is damaged: the page at byte 17825792");
        assert!(container.field("failure").as_str().unwrap().contains("still in standby"));
        drop(damaged);

        container.kill_shim();
        for (file, script, message) in [
            ("memory", flip, "memory or sums is damaged"),
            (
                "manifest.json",
                r#"sed -z -i 's/"host_cpu":"/&Other/; s/\n.*//' manifest.json"#,
                "it slept on the CPU model",
            ),
            (
                "manifest.json",
                r#"sed -z -i 's/"host_cpu_flags":\[/&"avx9000",/; s/\n.*//' manifest.json"#,
                "it needs the CPU flags",
            ),
            ("asleep.json", "truncate -s 9 asleep.json", "asleep.json is damaged"),
            ("vmstate", "truncate -s -9 vmstate", "vmstate is damaged"),
        ] {
            let _damaged = damage(file, script);
            let refused = start(&container);
            assert!(refused.stderr.contains(message), "{refused:?}");
            refused.fails_with("its snapshot is kept");
            container.task("rm -f");
        }
        start(&container).ok();
        assert_counts(&container, 2);
    });
}

#[test]
fn a_task_killed_in_standby_starts_afresh_with_its_files() {
    tidy(|| {
        let container = counter();
        container.exec("echo kept > /f").ok();
        container.smolder("standby").ok();
        container.task("rm -f");
        start(&container).ok();
        container.await_log("count 1\ncount 0");
        assert_eq!(container.exec("cat /f").ok(), "kept");
    });
}

#[test]
fn a_task_killed_in_standby_keeps_its_snapshot_if_its_files_cannot_be_saved() {
    tidy(|| {
        // By default the files would have been saved before the standby, or with the reserve.
        let _settings = with_settings("reserve = \"0\"");
        let container = Runtime::Smolder.idle("--annotation smolder.upper.sync=never");
        container.exec("head -c 8000000 /dev/zero | tr '\\0' x > /f").ok();
        container.snapshot_bytes();
        let full = fill_disk(6 << 20);
        container.task("rm -f");
        drop(full);
        start(&container).fails_with("its snapshot is kept");
        start(&container).ok();
        assert_eq!(container.exec("wc -c < /f").ok(), "8000000");
    });
}

#[test]
fn an_exit_that_waited_for_its_reader_is_reported_when_the_task_continues() {
    tidy(|| {
        let container = Container::named();
        let run = Runtime::Smolder.ctr_run();
        let id = &container.id;
        let script = "head -c 200000 /dev/zero; exit 7";
        sh(&format!("{run} -d --annotation smolder.standby.after=2s {BUSYBOX} {id} sh -c '{script}'"));
        container.await_state("standby");
        container.kill_shim();
        start(&container).ok();
        assert_eq!(container.wait(), 7);
    });
}
