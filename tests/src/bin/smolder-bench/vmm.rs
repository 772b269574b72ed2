//! Firecracker driven directly, with no jailer, on a copy of a sleeping sandbox's snapshot.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use rustix::fs::inotify;
use serde_json::{Value, json};
use smolder_proto::{Frames, Request, ToGuest, ToHost, Wake, request, to_guest, to_host};
use smolder_tests::host::{ROOT, Undo};
use smolder_tests::{Container, eventually, sh};

/// It is the working directory for as long as it lasts.
pub struct Copy {
    tracking_field: &'static str,
    /// Tells of each new file there, so that Firecracker's socket is awaited as the shim awaits it.
    created: OwnedFd,
    _cleanup: Undo,
}

pub struct Vmm {
    process: Child,
    api: UnixStream,
    listener: UnixListener,
    agent: UnixStream,
    frames: Frames,
}

fn call(api: &mut UnixStream, what: &str, body: &Value) {
    let body = body.to_string();
    api.write_all(format!("{what} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .unwrap();
    let mut reply = [0; 1024];
    let length = api.read(&mut reply).unwrap();
    assert!(reply.starts_with(b"HTTP/1.1 204"), "{}", reply[..length].escape_ascii());
}

impl Copy {
    /// Leaves the container paused.
    pub fn of(container: &Container) -> Self {
        let folder = format!("{ROOT}/bench");
        container.pause();
        eventually("its snapshot is finished", || container.field("snapshot_bytes").is_u64());
        let _cleanup = Undo(format!("rm -r {folder}; ip link del lower0"));
        sh(&format!(
            "mkdir {folder}; cd {}; cp firecracker vmstate memory disk manifest.json {folder}; sync; ip tuntap add lower0 mode tap",
            container.folder()
        ));
        std::env::set_current_dir(&folder).unwrap();
        let manifest: Value = sh("head -1 manifest.json").parse().unwrap();
        let is_old = manifest["firecracker"][1] == 12;
        let tracking_field = if is_old { "enable_diff_snapshots" } else { "track_dirty_pages" };
        let created = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&created, ".", inotify::WatchFlags::CREATE).unwrap();
        Self { tracking_field, created, _cleanup }
    }

    /// Returns when the agent has answered the request that a shim would send first.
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
        call(&mut api, "PUT /snapshot/load", &load);

        let agent = listener.accept().unwrap().0;
        let mut vmm = Vmm { process: process.unwrap(), api, listener, agent, frames: Frames::default() };
        let unix_nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos().try_into().unwrap();
        vmm.ask(request::Kind::Wake(Wake { unix_nanos, entropy: vec![0; 32], ..Wake::default() }));
        vmm
    }
}

impl Drop for Copy {
    fn drop(&mut self) {
        std::env::set_current_dir("/").unwrap();
    }
}

impl Vmm {
    pub fn ask(&mut self, kind: request::Kind) {
        let (request, mut bytes) = (Request { id: 1, container: 0, kind: Some(kind) }, Vec::new());
        smolder_proto::encode(&ToGuest { kind: Some(to_guest::Kind::Request(request)) }, &mut bytes).unwrap();
        self.agent.write_all(&bytes).unwrap();
        loop {
            match self.frames.take::<ToHost>().unwrap() {
                Some(ToHost { kind: Some(to_host::Kind::Reply(_)) }) => break,
                Some(_hello) => {}
                None => {
                    let length = self.agent.read(&mut bytes).unwrap();
                    assert_ne!(length, 0, "the agent hung up");
                    self.frames.space().extend(&bytes[..length]);
                }
            }
        }
    }

    /// Pauses the guest, and writes its changes.
    pub fn snapshot(&mut self) {
        call(&mut self.api, "PATCH /vm", &json!({"state": "Paused"}));
        let create = json!({"snapshot_type": "Diff", "snapshot_path": "next", "mem_file_path": "changes"});
        call(&mut self.api, "PUT /snapshot/create", &create);
    }

    pub fn resume(&mut self) {
        call(&mut self.api, "PATCH /vm", &json!({"state": "Resumed"}));
    }

    /// After those two, before it is asked anything more.
    pub fn reconnect(&mut self) {
        (self.agent, self.frames) = (self.listener.accept().unwrap().0, Frames::default());
        sh("rm next changes");
    }
}

impl Drop for Vmm {
    fn drop(&mut self) {
        self.process.kill().and(self.process.wait()).unwrap();
        sh("rm -f api vsock* next changes");
    }
}
