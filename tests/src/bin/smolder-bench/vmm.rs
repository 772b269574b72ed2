//! Bare Firecracker, with no jailer and no shim, on a copy of a suspended sandbox's snapshot.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify;
use serde_json::{Value, json};
use smolder_proto::{Frames, Request, ToGuest, ToHost, Wake, request, to_guest, to_host};
use smolder_tests::host::{ROOT, Undo};
use smolder_tests::{Container, sh};

/// A copy of a sandbox's snapshot. Its directory is the process's working directory until this is dropped.
pub struct SnapshotCopy {
    /// The name of the field that turns on dirty page tracking, which Firecracker renamed after 1.12.
    tracking_field: &'static str,
    /// An inotify instance that reports each new file, so that Firecracker's socket is awaited as the shim
    /// awaits it.
    created: OwnedFd,
    _cleanup: Undo,
}

/// A running Firecracker, with connections to its API and to the guest agent.
pub struct Vmm {
    process: Child,
    api: UnixStream,
    listener: UnixListener,
    agent: UnixStream,
    frames: Frames,
}

/// Sends one request to Firecracker's API, and asserts that it succeeded.
fn call_api(api: &mut UnixStream, method_and_path: &str, body: &Value) {
    let body = body.to_string();
    api.write_all(
        format!("{method_and_path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes(),
    )
    .unwrap();
    let mut reply = [0; 1024];
    let length = api.read(&mut reply).unwrap();
    assert!(reply.starts_with(b"HTTP/1.1 204"), "{}", reply[..length].escape_ascii());
}

impl SnapshotCopy {
    /// Pauses `container`, and copies its snapshot. The container stays paused.
    pub fn of(container: &Container) -> Self {
        let dir = format!("{ROOT}/bench");
        container.pause();
        container.await_snapshot();
        let _cleanup = Undo(format!("rm -r {dir}; ip link del lower0"));
        sh(&format!(
            "mkdir {dir}; cd {}; cp firecracker vmstate memory disk spill modules manifest.json {dir}; sync; ip tuntap add lower0 mode tap",
            container.sandbox_dir()
        ));
        std::env::set_current_dir(&dir).unwrap();
        let manifest: Value = sh("head -1 manifest.json").parse().unwrap();
        let is_old = manifest["firecracker"][1] == 12;
        let tracking_field = if is_old { "enable_diff_snapshots" } else { "track_dirty_pages" };
        let created = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&created, ".", inotify::WatchFlags::CREATE).unwrap();
        Self { tracking_field, created, _cleanup }
    }

    /// Restores the snapshot, and waits until the guest agent has answered the request that a shim sends
    /// first.
    pub fn restore(&self) -> Vmm {
        let listener = UnixListener::bind(format!("vsock_{}", smolder_proto::PORT)).unwrap();
        let mut command = Command::new("./firecracker");
        let process = command.args(["--api-sock", "api"]).stdin(Stdio::null()).stdout(Stdio::null()).spawn();
        let mut api = loop {
            match UnixStream::connect("api") {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    rustix::io::read(&self.created, &mut [0; 4096]).unwrap();
                }
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    std::thread::sleep(Duration::from_millis(1));
                }
                connected => break connected.unwrap(),
            }
        };
        let memory = json!({"backend_type": "File", "backend_path": "memory"});
        let load = json!({"snapshot_path": "vmstate", "mem_backend": memory, self.tracking_field: true, "resume_vm": true});
        call_api(&mut api, "PUT /snapshot/load", &load);

        let agent = listener.accept().unwrap().0;
        let mut vmm = Vmm { process: process.unwrap(), api, listener, agent, frames: Frames::default() };
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().try_into().unwrap();
        vmm.call_agent(request::Kind::Wake(Wake { unix_nanos, entropy: vec![0; 32], ..Wake::default() }));
        vmm
    }
}

impl Drop for SnapshotCopy {
    fn drop(&mut self) {
        std::env::set_current_dir("/").unwrap();
    }
}

impl Vmm {
    /// Sends one request to the guest agent, and waits for its reply.
    pub fn call_agent(&mut self, kind: request::Kind) {
        let request = Request { id: 1, container: 0, kind: Some(kind) };
        let mut bytes = Vec::new();
        smolder_proto::encode(&ToGuest { kind: Some(to_guest::Kind::Request(request)) }, &mut bytes).unwrap();
        self.agent.write_all(&bytes).unwrap();
        loop {
            match self.frames.take::<ToHost>().unwrap() {
                Some(ToHost { kind: Some(to_host::Kind::Reply(_)) }) => break,
                Some(_hello) => {}
                None => {
                    let length = self.agent.read(&mut bytes).unwrap();
                    assert_ne!(length, 0, "the agent hung up");
                    self.frames.receive_buffer().extend(&bytes[..length]);
                }
            }
        }
    }

    /// Pauses the guest, and writes a diff snapshot.
    pub fn snapshot(&mut self) {
        call_api(&mut self.api, "PATCH /vm", &json!({"state": "Paused"}));
        let create = json!({"snapshot_type": "Diff", "snapshot_path": "next", "mem_file_path": "changes"});
        call_api(&mut self.api, "PUT /snapshot/create", &create);
    }

    pub fn resume(&mut self) {
        call_api(&mut self.api, "PATCH /vm", &json!({"state": "Resumed"}));
    }

    /// Accepts the guest agent's new connection, which must follow [`Self::snapshot`] and [`Self::resume`].
    pub fn reconnect(&mut self) {
        self.agent = self.listener.accept().unwrap().0;
        self.frames = Frames::default();
        sh("rm next changes");
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
        sh("rm -f api vsock* next changes");
    }
}
