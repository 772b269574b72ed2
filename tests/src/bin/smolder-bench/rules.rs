//! A sandbox with 100 network rules, against one with none.

use std::io::{self, Read};
use std::net::TcpListener;

use smolder_tests::host::with_cni;
use smolder_tests::{Runtime, eventually};

use crate::throughput::{SERVER, run_in_guest};
use crate::{Row, collect_times, seconds, time_steps};

const ROUNDS: usize = 21;
const MIB: u64 = 16;
const HOST: &str = "10.9.0.1";
const ADDRESSES: [&str; 2] = ["10.9.0.2", "10.9.0.3"];

pub fn measure() -> Vec<Row> {
    let _network = with_cni();
    let rules: String = (0..49).map(|n| format!("192.0.2.{n}:443 name{n}.test ")).collect();
    let rules = format!("{rules} example.test {HOST}");
    let flags = ["--cni".into(), format!("--cni --annotation 'smolder.network.allow={rules}'")];
    let containers = flags.each_ref().map(|flags| Runtime::Smolder.start(flags, SERVER));
    for address in ADDRESSES {
        eventually("the guest listens", || run_in_guest(address, "true", 0).is_ok());
    }
    let [receive, send] = time_steps(ROUNDS, |side, step| {
        let (command, input, output) = match step {
            0 => ("dd of=/dev/null bs=1M && echo".into(), MIB << 20, 1),
            _ => (format!("dd if=/dev/zero bs=1M count={MIB}"), 0, MIB << 20),
        };
        assert_eq!(
            run_in_guest(ADDRESSES[side], &format!("exec 2>/dev/null; {command}"), input).unwrap(),
            output
        );
    });
    let listener = TcpListener::bind((HOST, 0)).unwrap();
    let upload = format!(
        "dd if=/dev/zero bs=1M count={MIB} 2>/dev/null | nc {HOST} {}",
        listener.local_addr().unwrap().port()
    );
    let [outbound] = time_steps(ROUNDS, |side, _| {
        std::thread::scope(|scope| {
            scope.spawn(|| run_in_guest(ADDRESSES[side], &upload, 0).unwrap());
            let connection = io::BufReader::with_capacity(1 << 20, listener.accept().unwrap().0);
            assert_eq!(io::copy(&mut connection.take(MIB << 20), &mut io::sink()).unwrap(), MIB << 20);
        });
    });
    let [wake] = collect_times(ROUNDS, |side, _| {
        containers[side].smolder("standby").ok();
        containers[side].await_snapshot();
        seconds(|| drop(containers[side].smolder("wake").ok()))
    });
    drop(containers);
    let [start] = time_steps(ROUNDS, |side, _| drop(Runtime::Smolder.run(&flags[side], "true").ok()));
    // A throughput of at least 0.9 is a time of at most 1.11.
    vec![
        Row::Ratio("receive 16 MiB", receive, Some(1.11)),
        Row::Ratio("send 16 MiB", send, Some(1.11)),
        Row::Ratio("send 16 MiB on a connection that a rule allows", outbound, Some(1.11)),
        Row::Ratio("ctr run --cni --rm ... true", start, Some(1.05)),
        Row::Ratio("smolder wake", wake, Some(1.05)),
    ]
}
