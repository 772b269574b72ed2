//! What a checkpoint and a sleeper cost in a bucket. The S3 server runs on this machine, and one lab plays both hosts.

use std::time::Duration;

use smolder_test_s3::{Fault, Traffic};
use smolder_tests::fleet::{Fleet, Host};
use smolder_tests::lab::Lab;
use smolder_tests::{BUSYBOX, PYTHON};

use crate::footprint::mib;
use crate::timing::Times;
use crate::{Row, seconds};

const ROUNDS: usize = 3;
/// Memory counts as flat if it grows by no more than this factor.
const MAX_GROWTH: f64 = 1.25;
const LATENCY: Duration = Duration::from_millis(20);
/// Fills 256 MiB with pages that all differ and are half zeros, and then answers each line. The line `write` changes 1 MiB.
const PROGRAM: &str = "
import os, sys
noise = os.urandom(1 << 20)
heap = bytearray(256 << 20)
for page in range(1 << 16):
    start = page * 2053 % (len(noise) - 2048)
    heap[page << 12 : (page << 12) + 2048] = noise[start : start + 2048]
for line in sys.stdin:
    if line.strip() == \"write\":
        heap[: 1 << 20] = os.urandom(1 << 20)
    print(len(heap), flush=True)";

/// Returns the script that starts the Python sandbox `box` with these flags, and waits for its first reply.
fn start_and_ask(flags: &str) -> String {
    format!(
        "rm -f /run/{{in,out}}; mkfifo /run/{{in,out}}
        setsid ctr run --snapshotter smolder --runtime io.containerd.smolder.v2 {flags} {PYTHON} box python3 -c '{PROGRAM}' \
            <> /run/in 1<> /run/out 2> /dev/null &
        {}",
        ask("")
    )
}

fn ask(line: &str) -> String {
    format!("echo {line} > /run/in; read -r reply < /run/out; ((reply == 256 << 20))")
}

/// Runs a `smolder` command, and returns its peak memory in MiB.
fn peak_mib(host: &Host, arguments: &str) -> f64 {
    // Python comes afterwards, because a child of Python's would begin with Python's own peak.
    let measure = "import resource; print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)";
    mib(host
        .sh(&format!("smolder {arguments} > /dev/null; exec python3 -c '{measure}'"))
        .parse::<u64>()
        .unwrap()
        << 10)
}

fn size(bytes: usize) -> f64 {
    mib(bytes as u64)
}

fn count(requests: usize) -> f64 {
    u32::try_from(requests).unwrap().into()
}

pub fn measure() -> Vec<Row> {
    let fleet = Fleet::start([Lab::chosen()]);
    let [host] = &fleet.hosts;
    let mut rows = sleeper(&fleet);

    host.sh(&format!("{}; smolder checkpoint box warm", start_and_ask("")));
    host.sh(&format!("{}; smolder checkpoint box child; remove box", ask("write")));
    fleet.server.plan(None);
    host.sh("smolder push warm");
    let whole = fleet.server.plan(None);
    host.sh("smolder push child; smolder forget warm child");
    let child = fleet.server.plan(None);

    let (times, fetched) = first_replies(&fleet);
    let [first, later, pulled] = fetched.map(|traffic| size(traffic.fetched_bytes));
    rows.extend([
        Row::Amount("a push of the Python checkpoint, MiB", size(whole.sent_bytes), None),
        Row::Amount("  its requests", count(whole.requests), None),
        Row::Amount("a push of a child with 1 MiB written, MiB", size(child.sent_bytes), Some(8.0)),
        Row::Amount("  its requests", count(child.requests), None),
        Row::Amount("a pull, MiB", pulled, None),
        Row::Amount("  its requests", count(fetched[2].requests), None),
        Row::Amount("fetched before the first reply, % of a pull", 100.0 * later / pulled, Some(15.0)),
        Row::Amount("  its requests", count(fetched[1].requests), None),
        Row::Amount("the same with no working set, % of a pull", 100.0 * first / pulled, Some(15.0)),
        Row::Ratio("first reply, with 20 ms for each request", times, Some(0.3)),
    ]);
    rows
}

/// Measures the peak memory of a push and a pull, for an idle busybox and for a checkpoint with ten times as many chunks.
pub fn transfers() -> Vec<Row> {
    let fleet = Fleet::start([Lab::chosen()]);
    let [host] = &fleet.hosts;
    // Each chunk of the heap differs from the others in its first bytes.
    let fill = |chunks: usize| {
        format!(
            "import time\nheap = bytearray([1]) * ({chunks} << 16)\nfor n in range({chunks}): heap[n << 16 : (n << 16) + 4] = n.to_bytes(4)\n\
            open(\"/full\", \"w\"); time.sleep(1e6)"
        )
    };
    host.configure(r#"keep_forgotten = "0s""#);
    let transfer = |start: &str| {
        host.sh(&format!("{start}; smolder checkpoint box a; remove box"));
        let push = peak_mib(host, "push a");
        let chunks = fleet.server.count("fleet/default/chunks");
        host.sh("smolder forget a");
        let pull = peak_mib(host, "pull a");
        host.sh("smolder forget a; smolder forget --remote a");
        (chunks, push, pull)
    };
    let (few, small_push, small_pull) = transfer(&format!("run {BUSYBOX} box sleep infinity"));
    let (many, large_push, large_pull) = transfer(&format!(
        "run {PYTHON} box python3 -c '{}'; inside box 'until [ -e /full ]; do sleep 2; done'",
        fill(9 * few)
    ));
    vec![
        Row::Amount("the large checkpoint's chunks, times the small's", count(many) / count(few), None),
        Row::Amount("peak memory of the small push, MiB", small_push, None),
        Row::Amount("peak memory of the large push, MiB", large_push, Some(MAX_GROWTH * small_push)),
        Row::Amount("peak memory of the small pull, MiB", small_pull, None),
        Row::Amount("peak memory of the large pull, MiB", large_pull, Some(MAX_GROWTH * small_pull)),
    ]
}

/// Times the first reply after a pull, and without one. Also returns the traffic of the first clone ever, of a later clone and of a
/// pull.
fn first_replies(fleet: &Fleet<1>) -> ([Times; 2], [Traffic; 3]) {
    let [host] = &fleet.hosts;
    let start = start_and_ask("--annotation smolder.from=warm");
    let run = |prepare: &str| {
        fleet.server.plan(Some((Fault::Delay(LATENCY), 1)));
        let time = seconds(|| drop(host.sh(&format!("{prepare}\n{start}"))));
        let traffic = fleet.server.traffic();
        host.sh(
            "remove box; while pgrep -f '^smolder transfer'; do sleep .2; done; smolder prune --all; sync",
        );
        (time, traffic)
    };
    let (_, first) = run("");
    let rounds: Vec<_> = (0..ROUNDS).map(|_| ["smolder pull warm", ""].map(run)).collect();
    let times = [0, 1].map(|side| Times::new(rounds.iter().map(|round| round[side].0).collect()));
    let [(_, pulled), (_, later)] = rounds[ROUNDS - 1];
    (times, [first, later, pulled])
}

/// Measures what an idle busybox sandbox sends when it is offloaded, and fetches when it wakes.
fn sleeper(fleet: &Fleet<1>) -> Vec<Row> {
    let [host] = &fleet.hosts;
    host.configure(r#"offload_after = "1s""#);
    host.sh(&format!("run {BUSYBOX} box sleep infinity; inside box true"));
    fleet.server.plan(None);
    host.sh("smolder standby box; has_left() { [[ $(find /var/lib/smolder/snapshots -name offloaded.json) ]]; }; await has_left; sleep 2");
    let offload = fleet.server.plan(None);
    let left: u64 = host.sh("field box snapshot_bytes").parse().unwrap();
    host.sh("smolder wake box; is_gone() { [[ -z $(ls /var/lib/smolder/offloaded) ]]; }; await is_gone; remove box");
    let wake = fleet.server.plan(None);
    vec![
        Row::Amount("an idle sleeper in the bucket, MiB", size(offload.sent_bytes), None),
        Row::Amount("  left on the disk, MiB", mib(left), None),
        Row::Amount("  requests to move it there", count(offload.requests), None),
        Row::Amount("  of which write", count(offload.writes), None),
        Row::Amount("  requests to wake it", count(wake.requests), None),
    ]
}
