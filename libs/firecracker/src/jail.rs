//! The directory in which the jailer confines one Firecracker process.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{OpenOptionsExt, chown};
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::libc::{O_NOFOLLOW, O_PATH};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use smolder_store::ignore_not_found;
use smolder_store::layout::proc_fd_path;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};

const API_SOCKET: &str = "api";
const VM_ID: &str = "vm";

/// The paths of one jail.
///
/// The jail's root belongs to Firecracker, which is not trusted once a guest has run. Files are therefore
/// prepared outside the root, and are only ever linked, renamed and unlinked inside it.
pub struct Jail {
    base: PathBuf,
    root: PathBuf,
    uid: u32,
}

impl Jail {
    /// The prefix of the vsock device's Unix sockets. A snapshot records it, so it is the same in every jail.
    pub const VSOCK: &str = "vsock";

    /// Describes a jail under `base`, for a program named `firecracker` that runs as `uid`. The caller creates
    /// [`Self::root`], and removes `base` when the process has ended.
    pub fn new(base: PathBuf, uid: u32) -> Self {
        let root = base.join("firecracker").join(VM_ID).join("root");
        Self { base, root, uid }
    }

    /// Returns the directory that holds the whole jail.
    pub fn base(&self) -> &Path {
        &self.base
    }

    /// Returns the directory that Firecracker sees as `/`.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the command that runs `firecracker` in this jail, with its default seccomp filters.
    pub fn argv(&self, jailer: &Path, firecracker: &Path) -> Vec<OsString> {
        let uid = self.uid.to_string();
        let mut argv = vec![jailer.into(), "--exec-file".into(), firecracker.into()];
        argv.extend(["--chroot-base-dir".into(), self.base.clone().into()]);
        argv.extend(["--id", VM_ID, "--uid", &uid, "--gid", &uid, "--"].map(OsString::from));
        argv.extend(["--api-sock", API_SOCKET, "--level", "Warning"].map(OsString::from));
        argv
    }

    /// Makes `file` available to Firecracker as `name`. Both must be on one filesystem.
    pub fn link(&self, file: &Path, name: &str) -> io::Result<()> {
        fs::hard_link(file, self.root.join(name))
    }

    /// Removes `name` from the jail, if it is there.
    pub fn unlink(&self, name: &str) -> io::Result<()> {
        ignore_not_found(fs::remove_file(self.root.join(name)))
    }

    /// Listens for the guest's vsock connections to `port` on the host.
    pub fn listen_vsock(&self, port: u32) -> io::Result<UnixListener> {
        let name = format!("{}_{port}", Self::VSOCK);
        let base = File::open(&self.base)?;
        let outside = proc_fd_path(&base, &name);
        let listener = UnixListener::bind(&outside)?;
        chown(&outside, Some(self.uid), Some(self.uid))?;
        fs::rename(&outside, self.root.join(&name))?;
        Ok(listener)
    }

    /// Connects to a vsock port on which the guest listens.
    pub async fn connect_vsock(&self, port: u32) -> io::Result<UnixStream> {
        const MAX_ANSWER_BYTES: usize = 32;
        // Firecracker could have replaced its socket with a symbolic link to any other socket of the host's.
        let file =
            File::options().read(true).custom_flags(O_PATH | O_NOFOLLOW).open(self.root.join(Self::VSOCK))?;
        let mut socket = UnixStream::connect(format!("/proc/self/fd/{}", file.as_raw_fd())).await?;
        socket.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        // Firecracker answers with one line if the guest has accepted, and closes the socket otherwise.
        for _ in 0..MAX_ANSWER_BYTES {
            if socket.read_u8().await? == b'\n' {
                return Ok(socket);
            }
        }
        Err(ErrorKind::InvalidData.into())
    }

    /// Returns whether Firecracker has made its API socket.
    pub fn has_api_socket(&self) -> bool {
        self.root.join(API_SOCKET).symlink_metadata().is_ok()
    }

    /// Waits until a Firecracker process that has just been started opens its API socket, and connects to it.
    pub async fn connect_api(&self) -> io::Result<UnixStream> {
        let root = File::open(&self.root)?;
        if let Ok(socket) = UnixStream::connect(proc_fd_path(&root, API_SOCKET)).await {
            return Ok(socket);
        }
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?;
        inotify.add_watch(&self.root, AddWatchFlags::IN_CREATE)?;
        // tokio's pipe type can wait for any descriptor that does not block.
        let mut creations = pipe::Receiver::from_owned_fd_unchecked(OwnedFd::from(inotify))?;
        loop {
            match UnixStream::connect(proc_fd_path(&root, API_SOCKET)).await {
                Err(error) if error.kind() == ErrorKind::NotFound => {
                    let _event_bytes = creations.read(&mut [0; 4096]).await?;
                }
                // Firecracker has called bind and not yet listen, and the kernel has no event for the latter.
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                connected => {
                    // Closing an inotify instance waits for an RCU grace period, so another thread does it.
                    let inotify = creations.into_nonblocking_fd();
                    tokio::task::spawn_blocking(|| drop(inotify));
                    return connected;
                }
            }
        }
    }
}
