//! One Firecracker process, in a jail that is made for it and goes with it.
//!
//! A snapshot names its files by path, so they have the same names in every jail. The jail's root
//! belongs to Firecracker, which is not trusted once a guest has run: the shim prepares files
//! outside it and only ever links, renames and unlinks inside.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::chown;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::inotify;
use smolder_store::layout::proc_fd_path;
use smolder_vm_snapshot::files::{DIFF, FIRECRACKER, JAILER, STATE, SnapshotDir};
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};

use super::api::Api;
use super::console::Console;
use crate::agent::Connection;
use crate::error::{Context, Error, Result, blocking, with_timeout};
use crate::host::{
    Cgroup, Child, Host, JAIL, Program, awaitable, create_dir_under, ignore_not_found, remove_tree,
};

pub const KERNEL: &str = "vmlinux";
pub const INITRAMFS: &str = "initramfs";
pub const VSOCK: &str = "vsock";
pub const NEXT_STATE: &str = "next-vmstate";
pub const NEXT_MEMORY: &str = "next-memory";
const API: &str = "api";

/// Firecracker opens its API before it does anything that could be slow.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Vmm {
    pub api: Api,
    process: Process,
    uid: u32,
}

struct Process {
    child: Child,
    console: Console,
    jail: PathBuf,
    root: PathBuf,
}

impl Vmm {
    /// Runs the jailer and Firecracker in the folder `programs`, with `files` linked in by these names.
    pub async fn launch(
        host: &Host,
        cgroup: &Cgroup,
        programs: &Path,
        files: &[(PathBuf, String)],
    ) -> Result<Self> {
        let (folder, inside) = (&host.cleanup.dir, Path::new(JAIL).join(FIRECRACKER).join("vm/root"));
        let (jail, root) = (folder.join(JAIL), folder.join(&inside));
        remove_tree(&jail)?;
        create_dir_under(folder, inside)?;
        for (file, name) in files {
            fs::hard_link(file, root.join(name))
                .context(format_args!("link {} into the jail", file.display()))?;
        }
        let is_boot = files.iter().any(|(_, name)| name == KERNEL);
        let (child, console) =
            spawn(host, cgroup, programs, &jail, is_boot).await.context("start the jailer")?;
        let mut process = Process { child, console, jail, root: root.clone() };
        let connected = with_timeout(LAUNCH_TIMEOUT, "Firecracker's start", async {
            tokio::select! {
                socket = connect(&root) => Api::over(socket.context("connect to Firecracker")?).await,
                last_words = process.died() => Err(Error::Vmm(last_words)),
            }
        });
        match connected.await {
            Ok(api) => Ok(Self { api, process, uid: host.uid }),
            Err(error) => {
                process.end().await;
                Err(error)
            }
        }
    }

    /// Opens the port that the agent calls. It closes with the listener, before containers thaw.
    pub fn listen(&self) -> Result<UnixListener> {
        let name = format!("{VSOCK}_{}", smolder_proto::PORT);
        let listen = || -> io::Result<_> {
            let outside = File::open(&self.process.jail)?;
            let path = proc_fd_path(&outside, &name);
            let listener = UnixListener::bind(&path)?;
            chown(&path, Some(self.uid), Some(self.uid))?;
            fs::rename(&path, self.process.root.join(&name))?;
            Ok(listener)
        };
        listen().context("listen for the agent")
    }

    pub async fn accept(&mut self, listener: &UnixListener, timeout: Duration) -> Result<Connection> {
        tokio::select! {
            connection = with_timeout(timeout, "the guest's start", Connection::accept(listener)) => connection,
            last_words = self.process.died() => Err(Error::Vmm(last_words)),
        }
    }

    /// Lets Firecracker write the next snapshot.
    pub fn share(&self, files: &SnapshotDir) -> Result<()> {
        [(STATE, NEXT_STATE), (DIFF, NEXT_MEMORY)].into_iter().try_for_each(|(file, name)| {
            fs::hard_link(files.path(file), self.process.root.join(name))
                .context("link the snapshot into the jail")
        })
    }

    pub fn replace(&self, file: &Path, name: &str) -> io::Result<()> {
        let inside = self.process.root.join(name);
        ignore_not_found(fs::remove_file(&inside)).and_then(|()| fs::hard_link(file, inside))
    }

    /// For a Firecracker that runs on. Its links would keep a failed snapshot's space, and let it write to a finished one.
    pub fn unshare(&self) {
        for name in [NEXT_STATE, NEXT_MEMORY] {
            let _ = fs::remove_file(self.process.root.join(name));
        }
    }

    pub async fn died(&mut self) -> String {
        self.process.died().await
    }

    pub fn pid(&self) -> u32 {
        self.process.child.pid
    }

    pub fn serial(&self) -> tokio::sync::watch::Receiver<Vec<u8>> {
        self.process.console.0.clone()
    }

    pub fn kill(&mut self) {
        self.process.child.kill();
    }

    /// Ends it, and adds the console's last lines to an error that does not explain itself.
    pub async fn fail(mut self, error: Error) -> Error {
        self.kill();
        let last_words = self.process.console.last_words().await;
        self.end().await;
        match error {
            Error::Timeout(..) | Error::Guest(_) if !last_words.is_empty() => {
                Error::Guest(format!("{error}; the console said: {last_words}"))
            }
            error => error,
        }
    }

    pub async fn end(self) {
        self.process.end().await;
    }
}

impl Process {
    async fn died(&mut self) -> String {
        let status = self.child.exited().await;
        format!(
            "ended unexpectedly ({status}); run `smolder doctor` if it never starts: {}",
            self.console.last_words().await
        )
    }

    async fn end(self) {
        self.child.end().await;
        // If this fails, the sandbox's whole folder still goes at its end.
        if let Err(error) = blocking(move || remove_tree(&self.jail)).await {
            tracing::warn!("{error}");
        }
    }
}

/// Firecracker applies its own seccomp filters unless it is told not to.
async fn spawn(
    host: &Host,
    cgroup: &Cgroup,
    programs: &Path,
    jail: &Path,
    is_boot: bool,
) -> io::Result<(Child, Console)> {
    let (output, console) = pipe::pipe()?;
    let (nothing, output, id) = (File::open("/dev/null")?, output.into_blocking_fd()?, host.uid.to_string());
    let (jailer, firecracker) = (programs.join(JAILER), programs.join(FIRECRACKER));
    let mut words = vec![jailer.as_os_str(), "--exec-file".as_ref(), firecracker.as_ref()];
    words.extend(["--chroot-base-dir".as_ref(), jail.as_os_str()]);
    words.extend(["--id", "vm", "--uid", &id, "--gid", &id, "--"].map(OsStr::new));
    words.extend(["--api-sock", API, "--level", "Warning"].map(OsStr::new));
    let streams = [nothing.as_fd(), output.as_fd(), output.as_fd()];
    let child = Child::run(Program { argv: &words, streams, cgroup, has_huge_pages: is_boot }, host).await?;
    Ok((child, Console::follow(console)))
}

async fn connect(root: &Path) -> io::Result<UnixStream> {
    let created = inotify::init(inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK)?;
    inotify::add_watch(&created, root, inotify::WatchFlags::CREATE)?;
    let (created, folder) = (awaitable(created)?, File::open(root)?);
    loop {
        match UnixStream::connect(proc_fd_path(&folder, API)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                created
                    .async_io(Interest::READABLE, |events| Ok(rustix::io::read(events, &mut [0; 4096])?))
                    .await?;
            }
            // It is between bind and listen, and no event marks the second.
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {
                tokio::time::sleep(Duration::from_millis(1)).await
            }
            connected => {
                // Closing an inotify instance waits for a grace period of the kernel's.
                let created = created.into_inner();
                tokio::task::spawn_blocking(|| drop(created));
                return connected;
            }
        }
    }
}
