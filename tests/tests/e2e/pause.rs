//! Pause and resume.

use std::collections::HashSet;
use std::fs;
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use smolder_tests::host::{fill_disk, processes};
use smolder_tests::*;

/// A script that prints 1, 2, 3 and so on.
const COUNT: &str = "n=0; while :; do n=$((n + 1)); echo $n; done";

/// Asserts that `text` is the output of [`COUNT`], with no line lost or repeated.
#[track_caller]
fn assert_counts_up(text: &str) {
    // A kill may cut the last line short.
    let (whole, _) = text.rsplit_once('\n').unwrap();
    for (expected, line) in (1_u64..).zip(whole.lines()) {
        assert_eq!(line, expected.to_string());
    }
}

fn await_more_output(container: &Container) {
    let length = || fs::metadata(container.log_path()).unwrap().len();
    let before = length();
    eventually("the container prints more", || length() > before);
}

under_both! {
    fn the_first_example_of_the_readme_works(runtime) {
        let readme = include_str!("../../../README.md");
        let example = readme.split("```").find(|block| block.contains("ctr task pause box")).unwrap();
        let _container = Container { id: "box".into() };
        let flags = |runtime: Runtime| runtime.ctr_run().replace("ctr run", "");
        let script = example.trim_start_matches("sh").replace(&flags(Runtime::Smolder), &flags(runtime));
        assert_eq!(sh(&script), "kept");
    }

    fn fifty_cycles_lose_and_repeat_no_line(runtime) {
        let container = runtime.start("--cpus 0.1", COUNT);
        for _ in 0..50 {
            await_more_output(&container);
            container.cycle();
        }
        await_more_output(&container);
        container.task("kill -s KILL").ok();
        container.wait();
        assert_counts_up(&container.log());
    }

    fn input_and_output_in_flight_survive(runtime) {
        let container = runtime.idle("--annotation smolder.cpus=2 --annotation smolder.memory=256m");
        let mut exec = Command::new("bash");
        exec.args(["-c", &container.exec_command("", "exec cat")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut exec = exec.spawn().unwrap();
        let mut stdin = exec.stdin.take().unwrap();
        let mut stdout = exec.stdout.take().unwrap();
        let mut sent = vec![0; 8 << 20];
        fastrand::Rng::with_seed(7).fill(&mut sent);
        let mut received = Vec::new();
        std::thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || stdin.write_all(sent).unwrap());
            // Every buffer on the way is full at each pause.
            for _ in 0..8 {
                (&mut stdout).take(700_000).read_to_end(&mut received).unwrap();
                container.task("pause").ok();
                container.task("resume").ok();
            }
            stdout.read_to_end(&mut received).unwrap();
        });
        assert!(exec.wait().unwrap().success());
        assert!(received == sent, "{} of {} bytes", received.len(), sent.len());
    }

    fn processes_open_files_and_the_upper_come_back(runtime) {
        let script = "head -c 2000000 /dev/urandom > /kept; echo unlinked > /gone; exec 3< /gone; rm /gone
            trap 'cat <&3' USR1; echo ready; while :; do sleep 1000 & wait $!; done";
        let container = runtime.start("", script);
        container.await_log("ready");
        let fingerprint = "md5sum /kept /bin/busybox; cut -d' ' -f1,2,22 /proc/1/stat; cat /proc/sys/kernel/random/boot_id";
        let before = container.exec(fingerprint).ok();
        let pid = container.pids().task_pid;
        for round in 0..3 {
            container.exec(&format!("echo {round} >> /rounds")).ok();
            container.cycle();
        }
        assert_eq!((container.exec(fingerprint).ok(), container.pids().task_pid), (before, pid));
        assert_eq!(container.exec("cat /rounds").ok(), "0\n1\n2");
        container.task("kill -s USR1").ok();
        container.await_log("unlinked");
    }

    fn the_clock_is_right_at_the_start_and_at_once_after_a_pause(runtime) {
        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let started = now();
        let container = runtime.start("", "while :; do date +%s; done");
        let times = || container.log().lines().map(|line| line.parse::<u64>().unwrap()).collect::<Vec<_>>();
        container.await_log("\n");
        container.task("pause").ok();
        let paused = now();
        std::thread::sleep(Duration::from_secs(6));
        let before = times().len();
        let resumed = now();
        container.task("resume").ok();
        eventually("the container prints more", || times().len() > before + 2);
        let times = times();
        let ended = now();
        // The first line after the resume may have been read from the clock before the pause. A guest's clock
        // lags by the transit time of the message that set it, so one second is allowed.
        assert!((started - 1..=paused).contains(&times[0]), "{started} {times:?}");
        assert!(times[before + 1..].iter().all(|time| (resumed - 1..=ended).contains(time)), "{resumed} {times:?}");
    }

    fn a_paused_task_answers_and_keeps_signals_for_later(runtime) {
        let container = runtime.start("", "trap 'exit 9' TERM; sleep 1000 & echo ready; wait");
        container.await_log("ready");
        assert_ne!(container.task("resume").status, 0);
        container.task("pause").ok();
        assert_eq!(container.status(), "PAUSED");
        assert_eq!(container.task("ps").ok().lines().count(), 3);
        assert!(container.task("metrics").ok().contains("pids.current"));
        assert_ne!(container.task("pause").status, 0);
        container.exec("true").fails_with("paused");
        container.task("kill").ok();
        assert_eq!(container.status(), "PAUSED");
        container.task("resume").ok();
        assert_eq!(container.wait(), 9);
    }

    fn killing_a_paused_task_loses_no_output_to_a_slow_reader(runtime) {
        let container = Container::named();
        let script = "while head -c 4096 /dev/zero; do echo >> /pages; done";
        let mut run = Command::new("bash");
        run.args(["-c", &format!("{} {BUSYBOX} {} sh -c '{script}'", runtime.ctr_run(), container.id)]);
        let run = run.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap();
        eventually("the task runs", || container.status() == "RUNNING");
        let pages = container.exec("until grep -qs pipe_write /proc/[0-9]*/wchan && [ \"$n\" = $(wc -l < /pages) ]; do n=$(wc -l < /pages); sleep 1; done; echo $n").ok();
        container.task("pause").ok();
        // The reader starts only after the pause, when output that stayed in the guest would be out of reach.
        let reader = std::thread::spawn(|| run.wait_with_output().unwrap().stdout.len());
        container.task("kill -s KILL").ok();
        assert!(reader.join().unwrap() >= pages.parse::<usize>().unwrap() * 4096);
    }

    fn a_paused_task_can_be_killed_or_removed(runtime) {
        let [killed, removed] = [(); 2].map(|()| runtime.idle(""));
        sh(&format!("ctr task pause {0}; ctr task pause {1}; ctr task kill -s KILL {0}", killed.id, removed.id));
        assert_eq!((killed.wait(), &*killed.status()), (137, "STOPPED"));
        removed.task("rm -f");
        assert_eq!(removed.status(), "ABSENT");
    }
}

#[test]
fn a_paused_task_has_no_vmm_and_no_guest_memory() {
    tidy(|| {
        let container = Runtime::Smolder
            .start("", "head -c 30000000 /dev/urandom > /big; echo ready; while :; do :; done");
        container.await_log("ready");
        let figure = |file: &str, name: &str| -> u64 {
            let text = fs::read_to_string(container.cgroup().join(file)).unwrap();
            text.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().parse().unwrap()
        };
        assert!(figure("memory.stat", "anon ") > 30_000_000);
        container.task("pause").ok();
        assert_eq!(processes("firecracker").len(), 0);
        assert!(figure("memory.stat", "anon ") < 1 << 20);
        let dir = container.sandbox_dir();
        container.await_snapshot();
        let resident = format!(
            "cd {dir}; [ ! -e jail ]; [ ! -e changes ]; python3 -c {} memory",
            shell::quote(RESIDENT_PAGES)
        );
        assert_eq!(sh(&resident), "0");
        let cpu = figure("cpu.stat", "usage_usec");
        assert_eq!(container.status(), "PAUSED");
        assert_eq!(figure("cpu.stat", "usage_usec"), cpu);
    });
}

/// A Python script that prints how many pages of the file `argv[1]` are in the page cache.
pub const RESIDENT_PAGES: &str = "
import ctypes, os, sys
counts = (ctypes.c_uint64 * 5)()
assert ctypes.CDLL(None).syscall(451, os.open(sys.argv[1], 0), (ctypes.c_uint64 * 2)(), counts, 0) == 0  # cachestat
print(counts[0])";

#[test]
fn a_pause_writes_only_what_changed() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        container.exec("head -c 40000000 /dev/urandom > /big").ok();
        let written = || {
            let stat = fs::read_to_string(container.cgroup().join("io.stat")).unwrap();
            stat.split_whitespace()
                .filter_map(|field| field.strip_prefix("wbytes=")?.parse::<u64>().ok())
                .sum::<u64>()
        };
        container.cycle();
        let first = written();
        container.cycle();
        assert!(
            first > 40_000_000 && written() - first < 15_000_000,
            "{first} and then {}",
            written() - first
        );
    });
}

/// Every start from a template restores one snapshot again. The second half of this test does so with a
/// container that is already running.
#[test]
fn no_two_restores_of_one_snapshot_draw_the_same_random_numbers() {
    tidy(|| {
        let ids: HashSet<_> = (0..3)
            .map(|_| Runtime::Smolder.run("", "cd /proc/sys/kernel/random; cat boot_id uuid").ok())
            .collect();
        assert_eq!(ids.iter().flat_map(|ids| ids.lines()).collect::<HashSet<_>>().len(), 6);

        // The container reads a random number first thing after the thaw, into a file that the next restore
        // resets.
        let script = "trap 'read -r id < /proc/sys/kernel/random/uuid; echo $id > /drawn' USR1; touch /ready; while :; do sleep 1000 & wait $!; done";
        let container = Runtime::Smolder.start("", script);
        container.exec("until [ -e /ready ]; do sleep .1; done").ok();
        container.task("pause").ok();
        let dir = container.sandbox_dir();
        container.await_snapshot();
        sh(&format!("cd {dir}; mkdir saved; cp --preserve=xattr memory sums vmstate checksums.json saved"));
        let draw = |_| {
            container.await_snapshot();
            sh(&format!("cd {dir}; cp --preserve=xattr saved/* ."));
            sh(&format!("ctr task kill -s USR1 {0}; ctr task resume {0}", container.id));
            let drawn = container
                .exec("until [ -s /drawn ]; do sleep .1; done; echo >> /visits; wc -l < /visits; cat /drawn")
                .ok();
            container.task("pause").ok();
            drawn.strip_prefix("1\n").expect("the same snapshot again").to_owned()
        };
        assert_eq!((0..3).map(draw).collect::<HashSet<_>>().len(), 3);
    });
}

#[test]
fn a_pause_on_a_full_disk_leaves_the_task_running_and_says_why() {
    tidy(|| {
        let container = Runtime::Smolder.start(
            "",
            &format!("head -c 30000000 /dev/urandom > /big; {}", COUNT.replace("; done", "; sleep 1; done")),
        );
        container.await_log("\n");
        let sum = container.exec("md5sum /big").ok();
        // With the first margin the pause cannot begin. With the second, Firecracker fails halfway.
        for margin in [0, 15_000_000] {
            let _full = fill_disk(margin);
            container.task("pause").fails_with("No space left on device");
            assert_eq!(container.status(), "RUNNING");
            await_more_output(&container);
        }
        container.cycle();
        assert_eq!(container.exec("md5sum /big").ok(), sum);
        assert_counts_up(&container.log());
    });
}

/// Firecracker clears its record of dirty pages with each snapshot, so the next incremental snapshot would
/// lack the pages of one that was discarded.
#[test]
fn a_snapshot_that_was_written_but_not_kept_loses_nothing() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--annotation smolder.memory=256m");
        let sum = container.exec("head -c 9000000 /dev/urandom > /big; md5sum /big").ok();
        let obstacle = format!("{}/asleep.json.new", container.sandbox_dir());
        fs::create_dir(&obstacle).unwrap();
        container.task("pause").fails_with("the task is still running");
        fs::remove_dir(obstacle).unwrap();
        container.cycle();
        container.cycle();
        assert_eq!(container.exec("md5sum /big").ok(), sum);
    });
}

#[test]
fn a_snapshot_that_does_not_load_is_kept() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        container.task("pause").ok();
        let state = format!("{}/vmstate", container.sandbox_dir());
        let whole = fs::read(&state).unwrap();
        fs::write(&state, &whole[..whole.len() / 2]).unwrap();
        container.task("resume").fails_with("the task is still paused");
        assert_eq!(processes("firecracker").len(), 0);
        fs::write(&state, whole).unwrap();
        container.task("resume").ok();
        container.exec("true").ok();
    });
}
