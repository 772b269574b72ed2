//! What puts a sandbox in standby, what keeps it out, and what wakes it.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::process::{Command, Stdio};
use std::time::Duration;

use smolder_tests::host::{processes, with_cni};
use smolder_tests::shell::TIMEOUT;
use smolder_tests::*;

const STANDBY_AFTER_1S: &str = "--annotation smolder.standby.after=1s";
/// A TCP echo server on port 7.
const ECHO: &str = "exec nc -ll -p 7 -e cat";
/// A UDP echo server on port 7, for IPv4 and IPv6.
const UDP_ECHO: &str = "import socket
server = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
server.bind(('::', 7))
print('ready', flush=True)
while True:
    server.sendto(*server.recvfrom(9999))";

fn connect() -> TcpStream {
    let stream = TcpStream::connect("10.9.0.2:7").unwrap();
    stream.set_read_timeout(Some(TIMEOUT)).unwrap();
    stream
}

#[track_caller]
fn assert_echoes(stream: &mut TcpStream, byte: u8) {
    let mut reply = [0];
    stream.write_all(&[byte]).and_then(|()| stream.read_exact(&mut reply)).unwrap();
    assert_eq!(reply, [byte]);
}

fn echo_server(flags: &str) -> Container {
    let container = Runtime::Smolder.start(&format!("--cni {flags}"), ECHO);
    container.exec("until netstat -ltn | grep -q :7; do sleep .1; done").ok();
    container
}

#[test]
fn a_container_that_was_asked_to_stop_stays_awake_to_do_so() {
    tidy(|| {
        let container = Runtime::Smolder
            .start(STANDBY_AFTER_1S, "trap 'sleep 6; exit 7' TERM; echo ready; sleep infinity & wait");
        container.await_log("ready");
        container.await_state("standby");
        container.task("kill -s TERM").ok();
        eventually("the task has ended", || container.status() == "STOPPED");
        assert_eq!(container.wait(), 7);
    });
}

/// UDP retransmits nothing, so each datagram that comes back was held for the guest.
#[test]
fn datagrams_wait_for_one_restore_and_background_traffic_causes_none() {
    tidy(|| {
        let _network = with_cni();
        let script = format!("exec python3 -c {}", shell::quote(UDP_ECHO));
        let container = Runtime::Smolder.start_in(PYTHON, "--cni", &script);
        container.await_log("ready");
        container.smolder("standby").ok();
        assert_eq!((processes("firecracker").len(), &*container.status()), (0, "RUNNING"));
        container.task("ps").ok();
        container.task("metrics").ok();
        let broadcaster = UdpSocket::bind("10.9.0.1:0").unwrap();
        broadcaster.set_broadcast(true).and_then(|()| broadcaster.send_to(b"all", "10.9.0.255:7")).unwrap();
        sh("cd /tmp; tar xOf /opt/lab/images/busybox.tar busybox.layer.gz | tar xzO ./bin/busybox > ping; chmod +x ping
            ip neigh flush dev test0; ./ping -c1 -W200 10.9.0.2; ./ping -c1 -W200 fd00:9::2; rm ping");
        assert_eq!((container.field("state"), container.field("wakes")), ("standby".into(), 0.into()));

        // Every fiftieth datagram is larger than the MTU, and so travels in fragments.
        let echo = |address: &str, count: u8, meanwhile: &dyn Fn()| {
            let client = UdpSocket::bind("[::]:0").unwrap();
            let mut reply = [0; 9999];
            client.connect(address).and_then(|()| client.set_read_timeout(Some(TIMEOUT))).unwrap();
            let datagram = |n: u8| vec![n; if n.is_multiple_of(50) { 3000 } else { 10 }];
            (0..count).for_each(|n| assert!(client.send(&datagram(n)).is_ok()));
            meanwhile();
            let receive = |_| client.recv(&mut reply).map(|length| reply[..length].to_vec()).unwrap();
            let mut echoed: Vec<_> = (0..count).map(receive).collect();
            echoed.sort();
            assert!(echoed.into_iter().eq((0..count).map(datagram)));
        };
        echo("10.9.0.2:7", 100, &|| drop(sh(&format!("smolder wake {}", [&*container.id; 100].join(" ")))));
        assert_eq!(container.field("wakes"), 1);
        container.smolder("standby").ok();
        echo("[fd00:9::2]:7", 1, &|| {});
        assert_eq!(container.field("last_wake")["cause"], "packet");

        container.smolder("standby").ok();
        container.task("pause").ok();
        echo("10.9.0.2:7", 1, &|| {
            container.smolder("wake").fails_with("only resume wakes it");
            container.smolder("wake --hint").fails_with("only resume wakes it");
            assert_eq!((&*container.status(), container.field("wakes")), ("PAUSED", 2.into()));
            container.task("resume").ok();
        });
    });
}

#[test]
fn a_request_that_arrives_during_a_suspend_is_answered() {
    tidy(|| {
        let _network = with_cni();
        let container = echo_server("");
        let mut open = connect();
        for round in 0..8 {
            std::thread::scope(|scope| {
                scope.spawn(|| container.smolder("standby").ok());
                std::thread::sleep(Duration::from_millis(130) * round.into());
                assert_echoes(&mut if round % 2 == 0 { connect() } else { open.try_clone().unwrap() }, round);
            });
            assert_echoes(&mut open, round);
        }
        assert!(container.field("sleeps").as_u64() >= Some(8));
    });
}

#[test]
fn no_datagram_is_lost_during_a_suspend_and_a_wake() {
    tidy(|| {
        let _network = with_cni();
        let script = format!("exec python3 -c {}", shell::quote(UDP_ECHO));
        let container = Runtime::Smolder.start_in(PYTHON, "--cni", &script);
        container.await_log("ready");
        let client = UdpSocket::bind("10.9.0.1:0").unwrap();
        client.connect("10.9.0.2:7").and_then(|()| client.set_read_timeout(Some(TIMEOUT))).unwrap();
        for _ in 0..2 {
            let sent = std::thread::scope(|scope| {
                let standby = scope.spawn(|| container.smolder("standby").ok());
                let send = |&n: &u8| {
                    std::thread::sleep(Duration::from_millis(70));
                    client.send(&[n]).is_ok()
                };
                (0..200).take_while(|_| !standby.is_finished()).filter(send).count()
            });
            assert!(sent > 0 && (0..sent).all(|_| client.recv(&mut [0]).unwrap() == 1));
        }
        assert_eq!(container.field("sleeps"), 2);
    });
}

#[test]
fn a_kill_at_any_moment_of_a_suspend_or_a_wake_ends_the_task_and_keeps_its_files() {
    tidy(|| {
        let container =
            Runtime::Smolder.start("", "echo >> /runs; echo run $(wc -l < /runs); exec sleep infinity");
        for round in 1..=4 {
            container.await_log(&format!("run {round}"));
            std::thread::scope(|scope| {
                if round > 2 {
                    container.smolder("standby").ok();
                }
                scope.spawn(|| container.smolder(if round > 2 { "wake" } else { "standby" }));
                std::thread::sleep(Duration::from_millis(400) * (round % 2));
                container.task("kill -s KILL").ok();
                assert_eq!(container.wait(), 137);
            });
            container.assert_removed_with(137);
            container.task(&format!("start -d --log-uri file://{}", container.log_path().display())).ok();
        }
        container.await_log("run 5");
    });
}

#[test]
fn a_wait_for_a_bind_mount_prevents_standby() {
    tidy(|| {
        let share = tempfile::tempdir().unwrap();
        let lock = std::fs::File::create(share.path().join("lock")).unwrap();
        lock.lock().unwrap();
        let bind = format!("--mount type=bind,src={},dst=/w,options=rbind", share.path().display());
        let script = "echo ready; flock /w/lock echo got it; exec sleep infinity";
        let container = Runtime::Smolder.start_in(PYTHON, &format!("{STANDBY_AFTER_1S} {bind}"), script);
        container.await_log("ready");
        std::thread::sleep(Duration::from_secs(5));
        drop(lock);
        container.await_log("got it");
        container.await_state("standby");
        assert_eq!(container.field("wakes"), 0);
    });
}

#[test]
fn traffic_and_an_attached_exec_prevent_standby_and_a_detached_exec_does_not() {
    tidy(|| {
        let _network = with_cni();
        let container =
            echo_server("--annotation smolder.standby.after=3s --annotation smolder.standby.cpu=100%");
        let mut stream = connect();
        assert_echoes(&mut stream, 0);
        let (done, finished) = std::sync::mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                while finished.recv_timeout(Duration::from_millis(200)).is_err() {
                    assert_echoes(&mut stream, 1);
                }
            });
            let before = container.field("sleeps");
            std::thread::sleep(Duration::from_secs(6));
            let after = container.field("sleeps");
            done.send(()).unwrap();
            assert_eq!(after, before);
        });
        assert_eq!(container.exec("sleep 6; echo slept").ok(), "slept");
        sh(&container.exec_command("-d", "exec sleep 1000"));
        container.await_state("standby");
    });
}

#[test]
fn a_busy_computation_stays_awake_however_small_its_quota() {
    tidy(|| {
        let script = "trap 'exec sleep infinity' USR1; echo ready; while :; do :; done";
        let container = Runtime::Smolder
            .start(&format!("{STANDBY_AFTER_1S} --annotation smolder.standby.cpu=50% --cpus 0.2"), script);
        container.await_log("ready");
        std::thread::sleep(Duration::from_secs(5));
        assert_eq!(container.field("sleeps"), 0);
        container.task("kill -s USR1").ok();
        container.await_state("standby");
    });
}

#[test]
fn input_an_exec_a_signal_and_a_hint_each_wake_a_sandbox() {
    tidy(|| {
        let container = Container::named();
        let script = "trap 'exit 9' TERM; echo ready; while read -r line; do echo $line; done";
        let mut run = Command::new("bash");
        let command = format!(
            "{} {BUSYBOX} {} sh -c {}",
            Runtime::Smolder.ctr_run(),
            container.id,
            shell::quote(script)
        );
        let mut run =
            run.args(["-c", &command]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut stdin = run.stdin.take().unwrap();
        let mut lines = BufReader::new(run.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), "ready");
        let cause = || container.field("last_wake")["cause"].take();

        container.smolder("standby").ok();
        stdin.write_all(b"typed\n").unwrap();
        assert_eq!((&*lines.next().unwrap().unwrap(), cause()), ("typed", "input".into()));
        container.smolder("standby").ok();
        assert_eq!((&*container.exec("echo here").ok(), cause()), ("here", "exec".into()));
        container.smolder("standby").ok();
        container.smolder("wake --hint").ok();
        container.await_state("running");
        container.smolder("standby").ok();
        container.task("kill").ok();
        assert_eq!(run.wait().unwrap().code(), Some(9));
    });
}

#[test]
fn a_reader_that_catches_up_wakes_the_writer_that_it_held_up() {
    tidy(|| {
        let container = Container::named();
        let command = format!(
            "{} {STANDBY_AFTER_1S} {BUSYBOX} {} head -c 3000000 /dev/zero",
            Runtime::Smolder.ctr_run(),
            container.id
        );
        let run =
            Command::new("bash").args(["-c", &command]).stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        eventually("the task runs", || container.status() == "RUNNING");
        container.await_state("standby");
        assert_eq!(run.unwrap().wait_with_output().unwrap().stdout.len(), 3_000_000);
    });
}

#[test]
fn ttl_ends_a_running_or_suspended_task_and_keeps_its_files() {
    tidy(|| {
        let script = "echo >> /runs; wc -l < /runs; exec sleep infinity";
        let awake = Runtime::Smolder.start("--annotation smolder.ttl=3s", script);
        let asleep = Runtime::Smolder.start("--annotation smolder.ttl=15s", script);
        asleep.await_log("1");
        asleep.smolder("standby").ok();
        let deadline = Duration::from_millis(asleep.field("deadline_unix_millis").as_u64().unwrap());
        assert_eq!([awake.wait(), asleep.wait()], [137, 137]);
        assert!(std::time::UNIX_EPOCH.elapsed().unwrap() >= deadline);
        assert_eq!(asleep.field("wakes"), 0);
        asleep.assert_removed_with(137);
        asleep.task(&format!("start -d --log-uri file://{}", asleep.log_path().display())).ok();
        asleep.await_log("2");
    });
}

/// The lifecycle's property tests run without a VM. This test checks the same rules on a real shim and guest.
#[test]
fn random_orders_of_sleep_wake_exec_and_pause_keep_the_guests_memory() {
    tidy(|| {
        let mut random =
            fastrand::Rng::with_seed(std::env::var("SEED").map_or(3, |seed| seed.parse().unwrap()));
        let script = "n=0; trap 'n=$((n + 1)); echo $n' USR1; echo 0; while :; do sleep 1000 & wait $!; done";
        let container = Runtime::Smolder.start("", script);
        container.await_log("0");
        let mut state = "running";
        let mut signals = 0;
        for step in 0..24 {
            let verb =
                random.choice(["standby", "standby", "wake", "exec", "signal", "pause", "resume"]).unwrap();
            let (outcome, next) = match verb {
                "standby" => (container.smolder(verb), verb),
                "wake" => (container.smolder(verb), "running"),
                "pause" => (container.task(verb), "paused"),
                "resume" => (container.task(verb), "running"),
                "signal" if state != "paused" => {
                    signals += 1;
                    let sent = container.task("kill -s USR1");
                    container.await_log(&format!("\n{signals}\n"));
                    (sent, "running")
                }
                _ => (container.exec("true"), "running"),
            };
            let is_allowed = (state == "paused") == (verb == "resume");
            assert_eq!(outcome.status == 0, is_allowed, "step {step}, {verb} while {state}: {outcome:?}");
            state = if is_allowed { next } else { state };
            assert_eq!(container.field("state"), state, "step {step}, after {verb}");
            assert_eq!(processes("firecracker").len(), usize::from(state == "running"));
        }
    });
}
