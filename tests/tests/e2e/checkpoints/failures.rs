//! A checkpoint that is cut short harms no other.

use std::mem::MaybeUninit;
use std::process::{Command, Stdio};

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::process::{Pid, Signal, kill_process};
use smolder_tests::host::{ROOT, fill_disk};

use super::*;

/// Each run takes every so many steps. `SEED` chooses which.
const STRIDE: usize = 4;

fn with_two_checkpoints() -> Container {
    let container = servant("");
    for name in ["one", "two"] {
        told(&container, &format!("n={name}; echo {name} > /f"));
        container.checkpoint(name);
    }
    container
}

fn assert_all_load(container: &Container) {
    for name in names() {
        container.roll_back(&name).ok();
        assert_eq!(told(container, "echo $n; cat /f"), format!("{name}\n{name}"));
    }
}

/// Kills the shim once it has created, renamed or removed this many files for a checkpoint.
/// Returns false if it was finished before.
fn kill_at(step: usize, container: &Container, name: &str) -> bool {
    let (events, folder, shim) =
        (inotify::init(CreateFlags::CLOEXEC).unwrap(), container.folder(), container.pids().shim_pid);
    let watch = |path: &str| {
        inotify::add_watch(&events, path, WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::DELETE)
    };
    let marks = tempfile::tempdir().unwrap();
    let marks = marks.path().to_str().unwrap();
    watch(&folder).and(watch(&format!("{ROOT}/checkpoints/default"))).and(watch(marks)).unwrap();
    // A standby waits for the work that follows a checkpoint, and leaves a mark.
    let script =
        format!("smolder checkpoint {0} {name} && smolder standby {0}; touch {marks}/end", container.id);
    let mut client = Command::new("sh").args(["-c", &script]).stdout(Stdio::null()).spawn().unwrap();
    // So that it acts on each event before the shim goes on.
    let schedule = |policy: &str| sh(&format!("chrt {policy} {}", rustix::thread::gettid().as_raw_pid()));
    schedule("--reset-on-fork --fifo --pid 1");
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = inotify::Reader::new(&events, &mut buffer);
    let is_reached =
        (0..=step).all(|_| match reader.next().unwrap().file_name().map(|name| name.to_bytes()) {
            Some(b"draft") => watch(&format!("{folder}/draft")).is_ok(),
            Some(b"asleep.json.new" | b"end") => false,
            _ => true,
        });
    if is_reached {
        kill_process(Pid::from_raw(shim.cast_signed()).unwrap(), Signal::KILL).unwrap();
    }
    schedule("--other --pid 0");
    client.wait().unwrap();
    is_reached
}

#[test]
fn kill_9_at_any_step_leaves_every_checkpoint_loadable() {
    test(|| {
        let mut container = with_two_checkpoints();
        let first = std::env::var("SEED").map_or(0, |seed| seed.parse::<usize>().unwrap()) % STRIDE;
        let mut outcomes = Vec::new();
        for step in (first..).step_by(STRIDE) {
            // The next then lies on a layer that this guest has written.
            container.checkpoint("again");
            sh("smolder forget again");
            told(&container, "n=cut; echo cut > /f");
            if !kill_at(step, &container, "cut") {
                break;
            }
            eventually("containerd gives the task up", || container.status() == "ABSENT");
            container = clone_of("one", "");
            assert_all_load(&container);
            outcomes.push(try_sh("smolder forget cut").status == 0);
            assert_eq!(names(), ["one", "two"]);
        }
        assert!(
            outcomes.len() >= 4 && !outcomes[0] && outcomes.is_sorted() && outcomes.contains(&true),
            "{outcomes:?}"
        );
    });
}

#[test]
fn a_full_disk_at_any_step_leaves_the_sandbox_running_and_every_checkpoint_loadable() {
    test(|| {
        let container = with_two_checkpoints();
        told(&container, "n=full; echo full > /f; dd if=/dev/urandom of=/bulk bs=1M count=2");
        let sum = told(&container, "md5sum /bulk");
        let (filler, mut failures) = (fill_disk(0), 0);
        while let refused @ Outcome { status: 1.., .. } =
            try_sh(&format!("smolder checkpoint {} full", container.id))
        {
            refused.fails_with("No space left");
            assert_eq!(names(), ["one", "two"]);
            failures += 1;
            sh(&format!("truncate -s -{}K {ROOT}/filler; sync", (16 << failures).min(1024)));
        }
        assert!(failures > 3);
        assert_eq!(told(&container, "md5sum /bulk"), sum);
        drop(filler);
        told(&container, "n=after; echo after > /f");
        container.checkpoint("after");
        assert_all_load(&container);
        assert_eq!(told(&container, "md5sum /bulk"), sum);
    });
}

#[test]
fn a_damaged_checkpoint_is_refused_and_can_be_forgotten() {
    test(|| {
        let container = with_two_checkpoints();
        assert_all_load(&container);
        // The guest's kernel is at 16 MiB.
        sh(&format!(
            "cd {ROOT}/checkpoints/default/one; printf damage | dd of=memory bs=1 seek=17M conv=notrunc"
        ));
        container.roll_back("one").fails_with("cannot use the checkpoint one: memory is damaged");
        sh(&format!("truncate -s 9 {ROOT}/checkpoints/default/one/checkpoint.json"));
        assert!(try_sh("smolder log").stderr.contains("one: checkpoint.json is damaged"));
        sh("smolder forget one");
        assert_all_load(&container);
    });
}
