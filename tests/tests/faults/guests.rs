//! A hostile guest costs the host a bounded amount, does not harm its neighbour, and can be removed.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use smolder_proto::{Data, OutOfMemory, Piece, Reply, Response, ToHost, reply, to_host};
use smolder_tests::host::{ROOT, Undo, list, processes, read_counter, signal, with_short_guest_timeout};
use smolder_tests::repl::{eval, start_repl};
use smolder_tests::*;

use crate::report;

const MAX_SHIM_KIB: u64 = 48 << 10;

/// Asserts that the shim's memory stayed within its bound, and that the task can be removed.
fn assert_removable(container: &Container, what: &str) {
    let peak = read_counter(&PathBuf::from(format!("/proc/{}/status", container.pids().shim_pid)), "VmHWM:");
    assert!((1..MAX_SHIM_KIB).contains(&peak), "with {what}, the shim took {peak} KiB");
    container.task("rm -f").ok();
    assert_eq!(container.status(), "ABSENT");
    report(&format!("with {what}, the shim's peak was {} MiB", peak >> 10));
}

#[test]
fn a_guest_that_panics_hangs_or_floods_its_console_can_be_removed() {
    tidy(|| {
        let _timeout = with_short_guest_timeout();
        let start = |script: &str| {
            let container = Runtime::Smolder.start(
                "--privileged",
                &format!("trap 'echo set; {script}' USR1; echo ready; sleep 999 & wait"),
            );
            container.await_log("ready");
            container.task("kill -s USR1");
            container
        };
        let panicked = start("echo c > /proc/sysrq-trigger");
        assert_eq!(panicked.wait(), 137);
        assert!(panicked.field("failure").as_str().unwrap().contains("Kernel panic"));
        assert_removable(&panicked, "a panic");

        // With `kernel.panic = 0`, the kernel spins for ever after a panic and does not restart.
        let hung = start("echo 0 > /proc/sys/kernel/panic; echo c > /proc/sysrq-trigger");
        eventually("the guest has stopped answering", || {
            hung.exec("true").stderr.contains("the guest's answer")
        });
        assert_removable(&hung, "a hang");

        let loud = start(
            "echo on > /proc/sys/kernel/printk_devkmsg; while :; do echo \"<0>flood\"; done > /dev/kmsg",
        );
        eventually("the console is full", || loud.smolder("console").ok().matches("flood").count() > 500);
        assert!(loud.smolder("console").ok().len() < 256 << 10);
        assert_removable(&loud, "a flooded console");
    });
}

/// Returns Firecracker's end of the agent connection. The shim takes what is written there as the guest's.
fn take_over_agent_connection() -> UnixStream {
    let [vmm] = &processes("firecracker")[..] else { panic!("not one Firecracker") };
    let number = |path: &PathBuf| path.file_name().unwrap().to_str().unwrap().parse().unwrap();
    let process = pidfd_open(Pid::from_raw(number(vmm)).unwrap(), PidfdFlags::empty()).unwrap();
    let descriptors = list(vmm.join("fd")).into_iter();
    let connection = descriptors
        .filter_map(|fd| {
            pidfd_getfd(&process, number(&fd), PidfdGetfdFlags::empty()).ok().map(UnixStream::from)
        })
        .find(|socket| socket.peer_addr().is_ok_and(|peer| format!("{peer:?}").contains("vsock_")));
    // Stop the VMM, so that the real guest agent neither writes in between nor answers.
    signal(vmm, Signal::STOP);
    connection.inspect(|connection| connection.set_nonblocking(false).unwrap()).unwrap()
}

/// Encodes one message from the guest.
fn frame(kind: to_host::Kind) -> Vec<u8> {
    let mut bytes = Vec::new();
    smolder_proto::encode(&ToHost { kind: Some(kind) }, &mut bytes).unwrap();
    bytes
}

/// Encodes a reply to a request that the shim never sent.
fn reply_frame(response: Response) -> Vec<u8> {
    frame(to_host::Kind::Reply(Reply {
        id: u64::MAX,
        result: Some(reply::Result::Response(Box::new(response))),
    }))
}

#[test]
fn a_guest_that_sends_oversized_or_malformed_replies_is_ended() {
    let mut random = fastrand::Rng::with_seed(crate::setting("SEED").unwrap_or(0));
    let noise = [&1000_u32.to_le_bytes()[..], &[(); 1000].map(|()| random.u8(..))].concat();
    let output =
        |offset| frame(to_host::Kind::Data(Data { process: 1, stream: 1, offset, bytes: vec![0; 32 << 10] }));
    for (what, bytes, cause) in [
        ("an oversized reply", u32::MAX.to_le_bytes().into(), "over the limit"),
        ("a malformed reply", noise, "broke the protocol"),
        (
            "two million empty parts",
            reply_frame(Response { pieces: vec![Piece::default(); 2_000_000], ..Response::default() }),
            "parts",
        ),
        ("output that nobody asked for", (0..512).flat_map(|n| output(n << 15)).collect(), "the guest"),
    ] {
        tidy(|| {
            let container = Container::named();
            sh(&format!("{} -d {BUSYBOX} {} sleep 999", Runtime::Smolder.ctr_run(), container.id));
            let _ = take_over_agent_connection().write_all(&bytes);
            assert_eq!(container.wait(), 137);
            let failure = container.field("failure");
            assert!(failure.as_str().unwrap().contains(cause), "{what}: {failure}");
            assert_removable(&container, what);
        });
    }
}

#[test]
fn a_guest_that_never_stops_sending_can_be_removed() {
    tidy(|| {
        let _timeout = with_short_guest_timeout();
        let container = Runtime::Smolder.idle("");
        let oom_events = frame(to_host::Kind::OutOfMemory(OutOfMemory { container: 0 })).repeat(1000);
        let flood =
            [reply_frame(Response { log: vec![0; 3 << 20], ..Response::default() }), oom_events].concat();
        let mut connection = take_over_agent_connection();
        (0..30).for_each(|_| connection.write_all(&flood).unwrap());
        std::thread::scope(|scope| {
            scope.spawn(|| while connection.write_all(&flood).is_ok() {});
            assert_eq!(container.status(), "RUNNING");
            assert_removable(&container, "endless replies");
        });
    });
}

#[test]
fn a_fork_bomb_a_memory_hog_and_a_disk_filler_leave_the_neighbour_working() {
    tidy(|| {
        sh("smolder volume create data --size 32m");
        let _volume = Undo("smolder volume rm data".into());
        let _timeout = with_short_guest_timeout();
        let neighbour = start_repl("");
        let free = || rustix::fs::statvfs(ROOT).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        let flags = "--annotation smolder.memory=256m --annotation smolder.upper.size=16m --annotation smolder.volume.data=/v";
        let script = "for place in / /dev/shm /v; do cat /dev/zero > $place/fill; done; echo full
            tail /dev/zero; echo killed $?; bomb() { printf +; while :; do bomb & done; }; bomb 2> /dev/null & sleep infinity";
        // The first start builds a template, whose disk space must not count.
        Runtime::Smolder.run(flags, "true").ok();
        let free_before = free();
        let tasks = list("/proc").len();
        let hostile = Runtime::Smolder.start(flags, script);
        for (n, marker) in ["full", "killed 137", &"+".repeat(200)].into_iter().enumerate() {
            hostile.await_log(marker);
            neighbour.cycle();
            assert_eq!(eval(&neighbour, "n=$((n + 1)); echo $n > /f; cat /f"), (n + 1).to_string());
        }
        assert_eq!(hostile.log().matches("No space left").count(), 3, "{}", hostile.log());
        let memory = read_counter(&hostile.cgroup().join("memory.stat"), "anon ");
        assert!(
            memory < 266 << 20
                && free_before.saturating_sub(free()) < 64 << 20
                && list("/proc").len() < tasks + 20
        );
        assert_removable(&hostile, "a fork bomb");
        assert_eq!(eval(&neighbour, "cat /f"), "3");
    });
}

#[test]
fn a_guest_at_its_worst_on_every_channel_stays_within_its_ceilings() {
    tidy(|| {
        sh("smolder volume create data --size 16m; smolder drive create data --size 16m");
        let _storage = Undo("smolder volume rm data; smolder drive rm data".into());
        let _network = host::with_cni();
        let neighbour = start_repl("");
        let flags = "--privileged --cni --annotation smolder.memory=256m --annotation smolder.upper.size=16m \
            --annotation smolder.volume.data=/v --annotation smolder.drive.data=/d --annotation smolder.network.deny=10.9.0.1";
        // The first start builds a template, whose disk space must not count.
        sh(&Runtime::Smolder.command(flags, PYTHON, "true"));
        let free = || rustix::fs::statvfs(ROOT).map(|disk| disk.f_bavail * disk.f_frsize).unwrap();
        let free_before = free();
        let script = format!("exec python3 -c {}", shell::quote(include_str!("worst_guest.py")));
        let hostile = Runtime::Smolder.start_in(PYTHON, flags, &script);

        let drive = format!("{ROOT}/drives/default/data/files");
        let mut rounds = 0;
        let mut neighbour_works = || {
            neighbour.cycle();
            rounds += 1;
            assert_eq!(eval(&neighbour, "n=$((n + 1)); echo $n > /f; cat /f"), rounds.to_string());
        };
        hostile.await_log("<memory>");
        neighbour_works();
        eventually("the drive has been filled", || rustix::fs::statvfs(&drive).unwrap().f_bavail < 256);
        neighbour_works();
        eventually("packets have been denied", || hostile.smolder("network --log").ok().contains("10.9.0.1"));
        eventually("the console is flooded", || hostile.smolder("console").ok().contains("flood"));
        eventually("the upper has been saved", || hostile.journal().exists());
        neighbour_works();

        assert_eq!(hostile.status(), "RUNNING");
        let shim_cgroup = PathBuf::from(format!("/sys/fs/cgroup/smolder/shims/default+{}", hostile.id));
        for (cgroup, max_bytes) in [(hostile.cgroup(), 266 << 20), (shim_cgroup, MAX_SHIM_KIB << 10)] {
            let read = |file, name| read_counter(&cgroup.join(file), name);
            assert!((1..max_bytes).contains(&read("memory.stat", "anon ")), "{cgroup:?}");
            assert_eq!([read("memory.events", "oom "), read("pids.events", "max ")], [0; 2], "{cgroup:?}");
        }
        // The spill file can hold the upper and the guest's memory, and the journal four uppers. The volume is the rest.
        assert!(free_before.saturating_sub(free()) < (16 + 256 + 4 * 16 + 16) << 20);
        assert_removable(&hostile, "every flood at once");
        neighbour_works();
    });
}
