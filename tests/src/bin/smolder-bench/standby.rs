//! Pause and wake, against Firecracker driven directly on a copy of the same sleeping guest.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::fs::{Advice, fadvise};
use serde_json::{Value, json};
use smolder_proto::{Frames, Request, ToGuest, ToHost, Wake, request, to_guest, to_host};
use smolder_tests::host::{ROOT, Undo};
use smolder_tests::{Runtime, eventually, sh};

use crate::{Row, medians};

const ROUNDS: usize = 15;
/// Between the timed steps, so that each begins on an idle machine.
const REST: Duration = Duration::from_secs(3);

struct Vmm {
    process: Child,
    api: UnixStream,
    _agent: UnixStream,
}

fn call(api: &mut UnixStream, what: &str, body: &Value) {
    let body = body.to_string();
    api.write_all(format!("{what} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .unwrap();
    let mut reply = [0; 1024];
    let length = api.read(&mut reply).unwrap();
    assert!(reply.starts_with(b"HTTP/1.1 204"), "{}", reply[..length].escape_ascii());
}

impl Vmm {
    /// Returns when the agent has answered the request that a shim would send first.
    fn restore(tracking_field: &str) -> Self {
        let listener = UnixListener::bind(format!("vsock_{}", smolder_proto::PORT)).unwrap();
        let mut command = Command::new("./firecracker");
        let process = command.args(["--api-sock", "api"]).stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let mut api = loop {
            match UnixStream::connect("api") {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    std::thread::sleep(Duration::from_millis(2));
                }
                connected => break connected.unwrap(),
            }
        };
        let memory = json!({"backend_type": "File", "backend_path": "memory"});
        let load = json!({"snapshot_path": "vmstate", "mem_backend": memory, tracking_field: true, "resume_vm": true});
        call(&mut api, "PUT /snapshot/load", &load);

        let (mut agent, mut frames, mut bytes) =
            (listener.accept().unwrap().0, Frames::default(), Vec::new());
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().try_into().unwrap();
        let wake = request::Kind::Wake(Wake { unix_nanos, entropy: vec![0; 32], missed: Vec::new() });
        let wake = ToGuest {
            kind: Some(to_guest::Kind::Request(Request { id: 1, container: 0, kind: Some(wake) })),
        };
        smolder_proto::encode(&wake, &mut bytes).unwrap();
        agent.write_all(&bytes).unwrap();
        loop {
            match frames.take::<ToHost>().unwrap() {
                Some(ToHost { kind: Some(to_host::Kind::Reply(_)) }) => break,
                Some(_hello) => {}
                None => {
                    let length = agent.read(&mut bytes).unwrap();
                    assert_ne!(length, 0, "the agent hung up");
                    frames.space().extend(&bytes[..length]);
                }
            }
        }
        Self { process: process.unwrap(), api, _agent: agent }
    }

    fn snapshot(&mut self) {
        call(&mut self.api, "PATCH /vm", &json!({"state": "Paused"}));
        let create = json!({"snapshot_type": "Diff", "snapshot_path": "next", "mem_file_path": "changes"});
        call(&mut self.api, "PUT /snapshot/create", &create);
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
        sh("rm -f api vsock* next changes");
    }
}

pub fn measure() -> Vec<Row> {
    let (container, folder) = (Runtime::Smolder.idle(""), format!("{ROOT}/bench"));
    container.pause();
    eventually("its snapshot is finished", || container.field("snapshot_bytes").is_u64());
    let _cleanup = Undo(format!("rm -r {folder}; ip link del lower0"));
    sh(&format!(
        "mkdir {folder}; cd {}; cp firecracker vmstate memory disk manifest.json {folder}; sync; ip tuntap add lower0 mode tap",
        container.folder()
    ));
    std::env::set_current_dir(&folder).unwrap();
    let manifest: Value = serde_json::from_slice(&fs::read("manifest.json").unwrap()).unwrap();
    let field = if manifest["firecracker"][1] == 12 { "enable_diff_snapshots" } else { "track_dirty_pages" };

    // A sleeping sandbox has nothing in the page cache. The bare guest is timed that way, and then again with all of it there.
    let mut bare = None;
    let [_, cold, _, pause, _, warm, _] = medians(ROUNDS, |side, step| match (side, step) {
        (0, 0) => {
            fadvise(File::open("memory").unwrap(), 0, None, Advice::DontNeed).unwrap();
            std::thread::sleep(REST);
        }
        (0, 1 | 5) => bare = Some(Vmm::restore(field)),
        (0, 3) => bare.as_mut().unwrap().snapshot(),
        (0, 4 | 6) => bare = None,
        (1, 1) => container.resume(),
        (1, 3) => container.pause(),
        (_, 2) | (1, 4) => std::thread::sleep(REST),
        _ => {}
    });
    std::env::set_current_dir("/").unwrap();
    vec![
        Row::Ratio("wake, both from disk", cold, Some(1.5)),
        Row::Ratio("wake, the bare guest from the page cache", [warm[0], cold[1]], None),
        Row::Ratio("pause", pause, Some(2.0)),
    ]
}
