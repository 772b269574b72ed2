//! `smolder serve` through E2B's Python SDK, against the command-line tools. `hack/bench` starts the server.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use smolder_tests::host::read_counter;
use smolder_tests::{BUSYBOX, Runtime, sh};

use crate::footprint::mib;
use crate::{Row, collect_times, seconds, time_steps};

const ROUNDS: usize = 21;
const IDLE_SANDBOXES: u32 = 100;
const URL: &str = "http://127.0.0.1:7480";

/// A Python process that has imported the SDK, as an agent's process has.
struct Client(Child);

impl Client {
    fn start() -> Self {
        let mut python = Command::new("python3");
        python.args(["-c", include_str!("api.py")]).stdin(Stdio::piped()).stdout(Stdio::piped());
        python.env("E2B_API_KEY", sh("cat /opt/lab/api-key")).env("PYTHONPATH", "/opt/lab/sdk");
        // The SDK needs a root certificate even for plain HTTP, and the lab has none.
        python.env("SSL_CERT_FILE", "/opt/lab/sdk/certifi/cacert.pem");
        Self(python.env("E2B_API_URL", URL).env("E2B_SANDBOX_URL", URL).spawn().unwrap())
    }

    fn run(&mut self, statement: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{statement}").unwrap();
        let reply = BufReader::new(self.0.stdout.as_mut().unwrap()).lines().next();
        assert!(reply.is_some(), "{statement} has failed");
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        // This closes stdin first, which ends the process.
        self.0.wait().unwrap();
    }
}

pub fn measure() -> Vec<Row> {
    let mut client = Client::start();
    vec![first_command(&mut client), later_command(&mut client), upload(&mut client), idle(&mut client)]
}

fn first_command(client: &mut Client) -> Row {
    let run = "nerdctl run -d --name api --snapshotter smolder --runtime io.containerd.smolder.v2";
    let [times] = collect_times(ROUNDS, |side, _| {
        if side == 0 {
            let time =
                seconds(|| drop(sh(&format!("{run} {BUSYBOX} sleep infinity; nerdctl exec api true"))));
            sh("nerdctl rm -f api");
            time
        } else {
            let time = seconds(|| client.run("box = used(Sandbox.create())"));
            client.run("box.kill()");
            time
        }
    });
    Row::Ratio("create and a first command", times, Some(0.5))
}

fn later_command(client: &mut Client) -> Row {
    let container = Runtime::Smolder.idle("");
    client.run("box = Sandbox.create()");
    let [times] = time_steps(ROUNDS, |side, _| match side {
        0 => drop(container.exec("true").ok()),
        _ => client.run("box.commands.run('true')"),
    });
    client.run("box.kill()");
    Row::Ratio("a command in a running sandbox", times, Some(0.5))
}

fn upload(client: &mut Client) -> Row {
    client.run("box = Sandbox.create(timeout=3600, memory_mb=3072)");
    let mut peak_after = |mib: u64| {
        sh(&format!("truncate -s {mib}M /run/upload"));
        client.run("box.files.write('/upload', open('/run/upload', 'rb'), request_timeout=0)");
        client.run(&format!("assert box.files.get_info('/upload').size == {mib} << 20"));
        server_bytes("VmHWM:")
    };
    let (small, large) = (peak_after(16), peak_after(1024));
    client.run("box.kill()");
    sh("rm /run/upload");
    Row::Amount(
        "the server's peak memory for 1 GiB beyond that for 16 MiB, MiB",
        mib(large - small),
        Some(2.0),
    )
}

fn idle(client: &mut Client) -> Row {
    // A new server has no freed memory of the earlier rows to reuse.
    sh(&format!("systemctl restart smolder-serve; curl -s --retry 30 --retry-connrefused {URL}"));
    let mut settled_after = |count: u32| {
        client.run(&format!("boxes = [used(Sandbox.create(timeout=3600)) for _ in range({count})]"));
        // Wait until the server's idle threads have ended.
        std::thread::sleep(Duration::from_secs(15));
        let bytes = server_bytes("RssAnon:");
        client.run("for box in boxes: box.kill()");
        bytes
    };
    let before = settled_after(0);
    let growth_kib = settled_after(IDLE_SANDBOXES).saturating_sub(before) as f64 / 1024.0;
    Row::Amount(
        "the server's memory for each idle sandbox, KiB",
        growth_kib / f64::from(IDLE_SANDBOXES),
        Some(200.0),
    )
}

fn server_bytes(counter: &str) -> u64 {
    let pid = sh("systemctl show --value -p MainPID smolder-serve");
    read_counter(&PathBuf::from(format!("/proc/{pid}/status")), counter) << 10
}
