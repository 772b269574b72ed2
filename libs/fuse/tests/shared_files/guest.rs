//! A stand-in for a guest: a FUSE mount of this machine's kernel, with a server of its own.
//!
//! Each mount has its own page cache, which is all that sets one guest apart from another here.

use std::ffi::CString;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::thread::gettid;
use smolder_fuse::Session;
use smolder_fuse::client::{ChangeSignal, Client, Outcome, run_worker};
use smolder_fuse::control::{self, ControlSocket, Kind};
use smolder_fuse::wire::{MAX_DATA_BYTES, MAX_MESSAGE_BYTES};
use tempfile::TempDir;

use crate::python::{Python, SPAWNING};

pub struct Guest {
    share: PathBuf,
    mount_point: TempDir,
    relay: Arc<Relay>,
    /// The server to which the kernel's requests go.
    server: Arc<Mutex<Server>>,
}

/// What the guest agent has between the kernel and the server.
struct Relay {
    device: File,
    client: Mutex<Client>,
    signal: Arc<ChangeSignal>,
    worker: UnixStream,
    /// The number of requests that have been sent to a server.
    requests: AtomicUsize,
}

struct Server {
    socket: UnixStream,
    control: UnixStream,
    thread: Option<JoinHandle<()>>,
}

impl Guest {
    /// Mounts the directory `share`. As in a sandbox, the share is an entry of the directory that is served.
    pub fn new(share: &Path) -> Self {
        std::env::set_current_dir("/proc/self/fd").unwrap();
        let (device, mount_point) = mount_fuse();
        let signal = Arc::new(ChangeSignal::new().unwrap());
        let client = Mutex::new(Client::new(signal.clone()));
        let (worker, input) = UnixStream::pair().unwrap();
        let relay = Arc::new(Relay { device, client, signal, worker, requests: AtomicUsize::new(0) });
        let (for_worker, path) = (relay.clone(), mount_point.path().to_owned());
        thread::spawn(move || {
            for_worker.client.lock().unwrap().add_replayer(gettid().as_raw_pid().cast_unsigned());
            run_worker(&input, &for_worker.device, &path, &for_worker.signal).unwrap();
        });
        let session = Session::new(open_parent(share), String::new()).unwrap();
        let server = Arc::new(Mutex::new(Server::start(session, &relay)));
        let guest = Self { share: share.into(), mount_point, relay, server };
        guest.relay_requests();
        guest
    }

    /// Returns where the guest has the share.
    pub fn path(&self) -> PathBuf {
        self.mount_point.path().join(self.share.file_name().unwrap())
    }

    /// Starts a process whose working directory is the share.
    pub fn python(&self) -> Python {
        Python::start(&self.path())
    }

    /// Returns the signal that is raised from now on when the share changes.
    pub fn listen_for_changes(&self) -> Arc<ChangeSignal> {
        self.relay.client.lock().unwrap().add_listener();
        self.relay.signal.clone()
    }

    /// Returns how many requests the guest has sent to its servers.
    pub fn requests(&self) -> usize {
        self.relay.requests.load(Ordering::Relaxed)
    }

    /// Runs `meanwhile` while the guest takes no message from its server, as during a sleep.
    pub fn while_not_reading(&self, meanwhile: impl FnOnce()) {
        let _client = self.relay.client.lock().unwrap();
        meanwhile();
    }

    /// Saves the server's state, as a sleep or a checkpoint does.
    pub fn save(&self) -> File {
        let server = self.server.lock().unwrap();
        let state = tempfile::tempfile().unwrap();
        control::send(&server.control, Kind::Save { max_data_bytes: u64::MAX }, Some(&state)).unwrap();
        let answer = BufReader::new(&server.control).lines().next().unwrap().unwrap();
        assert_eq!(answer, "");
        state
    }

    /// Ends the server, runs `meanwhile`, and has a new server continue from `state`.
    pub fn restore<T>(&self, state: File, meanwhile: impl FnOnce() -> T) -> T {
        let mut server = self.server.lock().unwrap();
        server.end();
        let result = meanwhile();
        let session = Session::restore(
            open_parent(&self.share),
            String::new(),
            state,
            &[],
            smolder_fuse::WhenFull::Fail,
            None,
        )
        .unwrap();
        *server = Server::start(session, &self.relay);
        server.socket.write_all(&self.relay.client.lock().unwrap().restart().unwrap()).unwrap();
        result
    }

    fn relay_requests(&self) {
        let relay = self.relay.clone();
        let server = self.server.clone();
        thread::spawn(move || {
            let mut request = vec![0; MAX_MESSAGE_BYTES];
            while let Ok(length) = (&relay.device).read(&mut request) {
                let bytes =
                    relay.client.lock().unwrap().handle_request(&relay.device, &request[..length]).unwrap();
                relay.requests.fetch_add(usize::from(!bytes.is_empty()), Ordering::Relaxed);
                server.lock().unwrap().socket.write_all(&bytes).unwrap();
            }
        });
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // A forced unmount aborts the connection, which ends the relay and with it the server.
        unmount(self.mount_point.path(), UnmountFlags::FORCE | UnmountFlags::DETACH).unwrap();
        self.relay.worker.shutdown(Shutdown::Both).unwrap();
    }
}

impl Server {
    fn start(session: Session, relay: &Arc<Relay>) -> Self {
        let (socket, server_socket) = UnixStream::pair().unwrap();
        let (control, server_control) = UnixStream::pair().unwrap();
        let [server_socket, server_control] =
            [server_socket, server_control].map(|socket| File::from(OwnedFd::from(socket)));
        let thread = thread::spawn(move || {
            session.serve(&server_socket, &server_socket, Some(ControlSocket::new(server_control))).unwrap();
        });
        let replies = socket.try_clone().unwrap();
        let relay = relay.clone();
        thread::spawn(move || relay_replies(replies, &relay));
        Self { socket, control, thread: Some(thread) }
    }

    /// Returns when the server's locks have been released.
    fn end(&mut self) {
        let _no_spawn = SPAWNING.lock();
        self.socket.shutdown(Shutdown::Write).unwrap();
        self.thread.take().unwrap().join().unwrap();
    }
}

/// Mounts a FUSE filesystem with the options that the guest agent uses, and returns its device and its mount point.
pub fn mount_fuse() -> (File, TempDir) {
    let device = File::options().read(true).write(true).open("/dev/fuse").unwrap();
    let options = format!(
        "fd={},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions,max_read={MAX_DATA_BYTES}",
        device.as_raw_fd()
    );
    let mount_point = tempfile::tempdir().unwrap();
    mount("host", mount_point.path(), "fuse", MountFlags::empty(), &*CString::new(options).unwrap()).unwrap();
    (device, mount_point)
}

fn open_parent(share: &Path) -> OwnedFd {
    File::open(share.parent().unwrap()).unwrap().into()
}

/// Passes the server's messages to the client, one at a time.
fn relay_replies(mut replies: UnixStream, relay: &Relay) {
    let mut length = [0; 4];
    while replies.read_exact(&mut length).is_ok() {
        let mut reply = length.to_vec();
        reply.resize(u32::from_ne_bytes(length) as usize, 0);
        replies.read_exact(&mut reply[length.len()..]).unwrap();
        if relay.client.lock().unwrap().handle_message(&relay.device, &reply).unwrap() == Outcome::ForWorker {
            // This fails once the guest has been dropped.
            let _ = (&relay.worker).write_all(&reply);
        }
    }
}
