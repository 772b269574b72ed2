//! Timers and clocks in a sandbox that sleeps, and holding a sandbox awake.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use smolder_tests::host::{Undo, with_cni};
use smolder_tests::shell::{TIMEOUT, quote};
use smolder_tests::*;

const STANDBY_AFTER_2S: &str = "--annotation smolder.standby.after=2s";
/// Reads a line from each client, runs it as Python, and answers when that has returned or timed out.
const SERVER: &str = "import select, signal, socket, struct, time
server = socket.create_server(('', 7))
print('ready', flush=True)
while True:
    with server.accept()[0] as client:
        try:
            exec(client.recv(999))
        except BlockingIOError:
            pass
        client.send(b'answered')";

fn start_server(flags: &str) -> Container {
    let script = format!("exec python3 -S -c {}", quote(SERVER));
    let container = Runtime::Smolder.start_in(PYTHON, &format!("--cni {STANDBY_AFTER_2S} {flags}"), &script);
    container.await_log("ready");
    container
}

fn send(code: &str) -> TcpStream {
    let mut stream = TcpStream::connect("10.9.0.2:7").unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream.write_all(code.as_bytes()).unwrap();
    stream
}

#[track_caller]
fn assert_answered(mut stream: TcpStream) {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "answered");
}

fn await_reason(container: &Container, reason: &str) {
    eventually(&format!("{reason} keeps the sandbox awake"), || container.field("awake_reason") == reason);
}

#[test]
fn a_timer_wakes_the_sandbox_for_a_client_that_waits() {
    tidy(|| {
        let _network = with_cni();
        let container = start_server("");
        assert_answered(send("time.sleep(25)"));
        assert_eq!(container.field("last_wake")["cause"], "timer");
    });
}

#[test]
fn the_timeout_of_a_select_runs_on_during_a_standby() {
    tidy(|| {
        let script = "import select, time; print('ready', flush=True); start = time.monotonic(); \
            select.select([], [], [], 40); print('late' if time.monotonic() - start > 60 else 'due', flush=True); time.sleep(999)";
        let container =
            Runtime::Smolder.start_in(PYTHON, "", &format!("exec python3 -S -c {}", quote(script)));
        container.await_log("ready");
        container.smolder("standby").ok();
        std::thread::sleep(Duration::from_secs(40));
        container.smolder("wake").ok();
        eventually("the timeout has passed", || container.log().lines().count() == 2);
        assert_eq!(container.log(), "ready\ndue\n");
    });
}

#[test]
fn a_timeout_that_a_sleep_would_prolong_keeps_the_sandbox_awake() {
    tidy(|| {
        let _network = with_cni();
        let container = start_server("");
        let socket_timeout = "client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('ll', 20, 0)); client.recv(1)";
        for code in ["select.epoll().poll(20)", socket_timeout, "for _ in range(40): time.sleep(.5)"] {
            let stream = send(code);
            await_reason(&container, "timer");
            assert_answered(stream);
            container.await_state("standby");
            assert_ne!(container.field("last_wake")["cause"], "timer", "{code}");
        }
    });
}

#[test]
fn a_sandbox_sleeps_on_if_no_client_waits_for_a_timer() {
    tidy(|| {
        let _network = with_cni();
        let container = start_server("");
        let stays_asleep = || {
            container.await_state("standby");
            let wakes = container.field("wakes");
            std::thread::sleep(Duration::from_secs(6));
            assert_eq!((container.field("state"), container.field("wakes")), ("standby".into(), wakes));
        };
        // A file that is open for writing makes a helper of the guest agent poll, and that timer must not count.
        let mut silent = send("log = open('/log', 'w'); __import__('os').sync(); client.recv(1)");
        stays_asleep();
        silent.write_all(b".").unwrap();
        assert_answered(silent);

        assert_answered(send("signal.signal(signal.SIGALRM, lambda *_: 0); signal.setitimer(0, 1, 1)"));
        stays_asleep();
    });
}

#[test]
fn timers_can_always_wake_the_sandbox_or_never() {
    tidy(|| {
        let flags = format!("{STANDBY_AFTER_2S} --annotation smolder.standby.timers=always");
        let job = Runtime::Smolder.start(&flags, "sleep 25; echo done; exec sleep infinity");
        job.await_log("done");
        assert_eq!(job.field("last_wake")["cause"], "timer");
        job.await_state("standby");

        let _network = with_cni();
        let server = start_server("--annotation smolder.standby.timers=never");
        let _waiting = send("while True: time.sleep(1)");
        server.await_state("standby");
    });
}

#[test]
fn an_attached_client_is_not_left_waiting_for_a_timer() {
    tidy(|| assert_eq!(Runtime::Smolder.run(STANDBY_AFTER_2S, "sleep 20; echo done").ok(), "done"));
}

#[test]
fn an_open_file_holds_the_sandbox_awake() {
    tidy(|| {
        let script = "sleep infinity 9> /dev/shm/smolder.awake & echo $! > /pid; exec sleep infinity";
        let container = Runtime::Smolder.start(STANDBY_AFTER_2S, script);
        await_reason(&container, "hold");
        assert!(sh("smolder top -i 1").contains(" hold "));
        assert_eq!(container.field("sleeps"), 0);
        container.exec("kill $(cat /pid)").ok();
        container.await_state("standby");
        assert!(container.field("awake_reason").is_null());
    });
}

#[test]
fn the_monotonic_clock_runs_on_during_a_sleep() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        let uptime = || container.exec("cut -d. -f1 /proc/uptime").ok().parse::<u64>().unwrap();
        let before = uptime();
        container.smolder("standby").ok();
        std::thread::sleep(Duration::from_secs(20));
        assert!(uptime() >= before + 20);
    });
}

#[test]
fn an_awake_guests_clock_follows_the_hosts() {
    tidy(|| {
        let container = Runtime::Smolder.idle("--cap-add CAP_SYS_TIME");
        let agrees = || {
            let host = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
            let before = host();
            let guest: u64 = container.exec("date +%s").ok().parse().unwrap();
            (before - 1..=host() + 1).contains(&guest)
        };
        sh("date -s '1 hour'");
        let restore = Undo("date -s '1 hour ago'".into());
        eventually("the guest's clock has gone forward", agrees);
        drop(restore);
        eventually("the guest's clock has gone back", agrees);
        container.exec("date -s @1000000000").ok();
        eventually("the guest's clock has been corrected", agrees);
    });
}
