//! Checkpoints, rollbacks and clones.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::Duration;

use containerd_shim_protos::api::KillRequest;
use smolder_proto::control::sandbox_client::SandboxClient;
use smolder_proto::control::{CheckpointRequest, RollbackRequest};
use smolder_proto::{Signal, request};
use smolder_tests::container::call_context;
use smolder_tests::host::with_checkpoints;
use smolder_tests::shell::quote;
use smolder_tests::{Container, PYTHON, Runtime};
use tonic::transport::Channel;

use crate::footprint::{mib, total_pss};
use crate::timing::Times;
use crate::vmm::SnapshotCopy;
use crate::{Row, collect_times, seconds};

const ROUNDS: usize = 21;
/// The wait after each step, so that the next step begins on an idle machine.
const SETTLE_TIME: Duration = Duration::from_secs(2);
pub const SMALL_GUEST: &str = "--annotation smolder.memory=512MiB";
const LARGE_GUEST: &str = "--annotation smolder.memory=2GiB";
const DEPTH: u32 = 200;
const CLONES: u32 = 20;
const USR1: u32 = 10;
const WRITER: &str = "trap 'dd if=/dev/urandom of=/file bs=64k count=16 2>/dev/null' USR1; echo ready; sleep infinity & while :; do wait; done";
const IMPORTS: &str = "import asyncio, decimal, email.mime.multipart, http.server, multiprocessing, sqlite3, unittest, \
    xml.dom.minidom, pip._internal.commands.install";

/// A sandbox that writes 1 MiB at each SIGUSR1, with a connection to its control API.
pub struct Writer {
    container: Container,
    runtime: tokio::runtime::Runtime,
    control: SandboxClient<Channel>,
}

impl Writer {
    /// Starts the sandbox with these flags of `ctr run`.
    pub fn start(flags: &str) -> Self {
        let container = Runtime::Smolder.start(flags, WRITER);
        container.await_log("ready");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let socket = format!("unix:///run/smolder/sandboxes/default/{}.sock", container.id);
        Self { control: runtime.block_on(SandboxClient::connect(socket)).unwrap(), container, runtime }
    }

    pub fn write(&self) {
        let request = KillRequest { id: self.container.id.clone(), signal: USR1, ..Default::default() };
        self.container.shim().kill(call_context(), &request).unwrap();
    }

    /// Makes a checkpoint, and returns its name and the seconds for which the container was stopped.
    pub fn checkpoint(&mut self) -> (String, f64) {
        let made = self
            .runtime
            .block_on(self.control.checkpoint(CheckpointRequest::default()))
            .unwrap()
            .into_inner();
        (made.name, Duration::from_micros(made.stop_micros).as_secs_f64())
    }

    /// Rolls back to the checkpoint `name`, and returns the seconds that it took.
    pub fn roll_back(&mut self, name: &str) -> f64 {
        seconds(|| {
            drop(self.runtime.block_on(self.control.rollback(RollbackRequest { name: name.into() })).unwrap())
        })
    }
}

/// Waits for [`SETTLE_TIME`], and returns `time` unchanged.
pub fn after_settling(time: f64) -> f64 {
    std::thread::sleep(SETTLE_TIME);
    time
}

pub fn against_bare() -> Vec<Row> {
    let _checkpoints = with_checkpoints();
    let mut writer = Writer::start(SMALL_GUEST);
    let copy = SnapshotCopy::of(&writer.container);
    writer.container.resume();
    let base = writer.checkpoint().0;
    let mut bare = None;
    // A restored guest's first snapshot includes every page that the wake dirtied, so the second snapshot is
    // timed.
    let [rollback, _, _, _, stop, _] = collect_times(ROUNDS, |side, step| {
        after_settling(match (side, step, &mut bare) {
            (0, 0, _) => seconds(|| bare = Some(copy.restore())),
            (0, 1 | 3, Some(vmm)) => seconds(|| {
                vmm.call_agent(request::Kind::Signal(Signal {
                    process: 1,
                    signal: USR1.cast_signed(),
                    all: false,
                }))
            }),
            (0, 2 | 4, Some(vmm)) => {
                let stop = seconds(|| {
                    vmm.snapshot();
                    vmm.resume();
                });
                vmm.reconnect();
                stop
            }
            (0, ..) => seconds(|| bare = None),
            (_, 0, _) => writer.roll_back(&base),
            (_, 1 | 3, _) => seconds(|| writer.write()),
            (_, 2 | 4, _) => writer.checkpoint().1,
            _ => 0.0,
        })
    });
    vec![Row::Ratio("stop for a checkpoint", stop, Some(1.25)), Row::Ratio("rollback", rollback, Some(1.0))]
}

/// Times a checkpoint and a rollback in each of two sandboxes, each at its own depth of checkpoints.
fn compare(mut sides: [&mut Writer; 2]) -> [[Times; 2]; 2] {
    let bases = sides.each_mut().map(|writer| writer.checkpoint().0);
    let [rollback, _, checkpoint] = collect_times(ROUNDS, |side, step| {
        after_settling(match step {
            0 => sides[side].roll_back(&bases[side]),
            1 => seconds(|| sides[side].write()),
            _ => seconds(|| drop(sides[side].checkpoint())),
        })
    });
    [checkpoint, rollback]
}

pub fn against_itself() -> Vec<Row> {
    let _checkpoints = with_checkpoints();
    let mut rows = Vec::new();
    let mut deep = Writer::start(SMALL_GUEST);
    for _ in 1..DEPTH {
        deep.write();
        deep.checkpoint();
    }
    let [checkpoint, rollback] = compare([&mut Writer::start(SMALL_GUEST), &mut deep]);
    rows.push(Row::Ratio("checkpoint at depth 200", checkpoint, Some(1.2)));
    rows.push(Row::Ratio("rollback at depth 200", rollback, Some(1.2)));
    let [checkpoint, rollback] = compare([&mut Writer::start(SMALL_GUEST), &mut Writer::start(LARGE_GUEST)]);
    rows.push(Row::Ratio("checkpoint with 2 GiB, not 512 MiB", checkpoint, Some(1.5)));
    rows.push(Row::Ratio("rollback with 2 GiB, not 512 MiB", rollback, Some(1.5)));
    rows
}

pub fn clones() -> Vec<Row> {
    let _checkpoints = with_checkpoints();
    let program = quote(&format!("{IMPORTS}; import sys; print('ready', file=sys.stderr); print(input())"));
    let command = |flags: &str, container: &Container| {
        let mut command = Command::new("sh");
        let run = format!(
            "exec {} {flags} {PYTHON} {} python3 -u -c {program}",
            Runtime::Smolder.ctr_run(),
            container.id
        );
        command.args(["-c", &run]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command.spawn().unwrap()
    };
    let source = Container::named();
    let mut client = command("", &source);
    client.stderr.as_mut().unwrap().read_exact(&mut [0; 6]).unwrap();
    smolder_tests::sh(&format!("smolder bake {} warm", source.id));
    drop(source);
    client.wait().unwrap();

    let from = "--annotation smolder.from=warm";
    let [reply] = collect_times(7, |side, _| {
        let container = Container::named();
        let mut client = None;
        let mut reply = [0; 3];
        let time = seconds(|| {
            let client = client.insert(command(["", from][side], &container));
            std::io::Write::write_all(client.stdin.as_mut().unwrap(), b"hi\n").unwrap();
            client.stdout.as_mut().unwrap().read_exact(&mut reply).unwrap();
        });
        assert!(&reply == b"hi\n" && client.unwrap().wait().unwrap().success());
        drop(container);
        after_settling(time)
    });
    let _clones: Vec<_> = (0..CLONES).map(|_| Runtime::Smolder.start_in(PYTHON, from, "exit 1")).collect();
    vec![
        Row::Ratio("first reply from a baked process", reply, Some(1.0 / 3.0)),
        Row::Amount("each of 20 idle clones, PSS in MiB", mib(total_pss()) / f64::from(CLONES), Some(15.0)),
    ]
}
