//! One Firecracker process, in a jail that is made for the process and never used for another.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use smolder_firecracker::models::{RateLimiter, SnapshotCreateParams, SnapshotLoadParams, SnapshotType};
use smolder_firecracker::{Api, ApiError, Console, Jail};
use smolder_vm_snapshot::files::{DIFF, FIRECRACKER, JAILER, STATE, SnapshotDir};
use tokio::net::UnixListener;
use tokio::net::unix::pipe;

use super::rates::Device;
use super::shared_memory::{HeldCall, SharedMemory};
use super::throttle::Throttle;
use crate::agent::{Connection, with_guest_timeout};
use crate::error::{Context, Error, Result};
use crate::host::{Cgroup, Child, Host, Program, create_dir_under, remove_tree};
use crate::task::blocking;
use crate::text::printable;

/// The names in the jail under which Firecracker writes its next snapshot.
const NEXT_STATE: &str = "next-vmstate";
const NEXT_MEMORY: &str = "next-memory";
/// The name in the jail of the memory file that the guest shares with others.
pub(super) const SHARED_MEMORY: &str = "shared-memory";

/// How long Firecracker may take to open its API socket. This need not be configurable, since Firecracker opens
/// its API before it does anything that could be slow.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(120);

/// How a Firecracker process is to be started.
#[derive(Clone, Copy)]
pub(super) struct Launch<'a> {
    pub host: &'a Host,
    pub cgroup: &'a Cgroup,
    /// The snapshot whose copies of the jailer and Firecracker are run.
    pub programs: &'a SnapshotDir,
    /// The files to link into the jail, each with its name there. A snapshot records these names, so they are the
    /// same in every jail.
    pub files: &'a [(PathBuf, String)],
    pub purpose: Purpose<'a>,
    /// The devices that have a rate limit.
    pub limiters: &'a [(Device, RateLimiter)],
    /// Whether the balloon needs a connection to the API of its own.
    pub has_balloon: bool,
    pub api_timeout: Duration,
}

/// Where a Firecracker process will get its guest from.
#[derive(Clone, Copy)]
pub(super) enum Purpose<'a> {
    Boot,
    Load,
    /// The process will map the memory file of the guest's origin, and receive the changed pages.
    LoadShared(&'a SharedMemory),
    /// The process is started before the shim knows whether the guest can share memory, so it must be able to load in either way.
    LoadEither,
}

/// A Firecracker process whose API is connected. Dropping it kills the process.
pub(super) struct Vmm {
    api: Api,
    throttle: Throttle,
    balloon_api: Option<Api>,
    process: JailedProcess,
}

/// A Firecracker process in its jail. Dropping it kills the process.
pub(super) struct JailedProcess {
    child: Child,
    console: Console,
    jail: Jail,
}

impl Vmm {
    /// Starts Firecracker under its jailer, with no VM yet, unless it has been `started` already.
    pub async fn launch(launch: Launch<'_>, started: Option<JailedProcess>) -> Result<Self> {
        let Launch { host, cgroup, programs, purpose, .. } = launch;
        let mut process = match started {
            Some(process) => process,
            None => JailedProcess::start(host, host.jail(), cgroup, programs, purpose).await?,
        };
        let connect = async {
            for (file, name) in launch.files {
                process
                    .jail
                    .link(file, name)
                    .context(format_args!("link {} into the jail", file.display()))?;
            }
            let api = process.connect(launch.api_timeout).await?;
            let throttle = match launch.limiters {
                [] => Throttle::default(),
                limiters => Throttle::start(
                    process.connect(Duration::MAX).await?,
                    limiters.into(),
                    launch.api_timeout,
                ),
            };
            let balloon_api =
                if launch.has_balloon { Some(process.connect(Duration::MAX).await?) } else { None };
            Ok((api, throttle, balloon_api))
        };
        let connected = tokio::time::timeout(LAUNCH_TIMEOUT, connect).await;
        let timed_out = |_| Err(Error::Vmm(format!("it did not start within {LAUNCH_TIMEOUT:?}")));
        match connected.unwrap_or_else(timed_out) {
            Ok((api, throttle, balloon_api)) => Ok(Self { api, throttle, balloon_api, process }),
            Err(error) => {
                process.end().await;
                Err(error)
            }
        }
    }

    pub fn api(&mut self) -> &mut Api {
        &mut self.api
    }

    /// Loads a snapshot in the way that `purpose` names.
    pub async fn load_snapshot(
        &mut self,
        params: SnapshotLoadParams<'_>,
        purpose: Purpose<'_>,
    ) -> Result<()> {
        let JailedProcess { child, jail, .. } = &mut self.process;
        let shared = if let Purpose::LoadShared(shared) = purpose { Some(shared) } else { None };
        if let Some(shared) = shared {
            assert!(child.listener.is_some(), "a VMM that shares memory is started with a filter");
            jail.link(shared.origin_path(), SHARED_MEMORY).context("link the shared memory into the jail")?;
        }
        let fill_memory = async {
            let Some(listener) = child.listener.take() else { return Ok(()) };
            let call = HeldCall::receive(listener).await.context("load the snapshot")?;
            if let Some(shared) = shared {
                shared.copy_changed_pages(child.pid).await.context("copy the changed pages")?;
            }
            call.release();
            Ok(())
        };
        let load = async { Ok(self.api.load_snapshot(params).await?) };
        tokio::try_join!(fill_memory, load).map(drop)
    }

    pub fn throttle(&self) -> &Throttle {
        &self.throttle
    }

    pub fn take_balloon_api(&mut self) -> Option<Api> {
        self.balloon_api.take()
    }

    pub fn pid(&self) -> u32 {
        self.process.child.pid
    }

    pub fn console(&self) -> Console {
        self.process.console.clone()
    }

    /// Opens the vsock port that the agent connects to. The listener must be dropped before the containers thaw.
    pub fn listen_for_agent(&self) -> Result<UnixListener> {
        self.process.jail.listen_vsock(smolder_proto::PORT).context("listen for the agent")
    }

    pub async fn accept_agent(&mut self, listener: &UnixListener, timeout: Duration) -> Result<Connection> {
        let connection =
            with_guest_timeout(self.pid(), timeout, "the guest's start", Connection::accept(listener));
        tokio::select! {
            connection = connection => connection,
            report = self.exited() => Err(Error::Vmm(report)),
        }
    }

    /// Links the files that the next snapshot is written to into the jail.
    pub fn link_outputs(&self, snapshot: &SnapshotDir) -> Result<()> {
        for (file, name) in [(STATE, NEXT_STATE), (DIFF, NEXT_MEMORY)] {
            self.process.jail.link(&snapshot.path(file), name).context("link the snapshot into the jail")?;
        }
        Ok(())
    }

    /// Undoes [`Self::link_outputs`] for a VM that runs on. The links would keep the space of a failed snapshot
    /// allocated, and would let Firecracker write to a finished one.
    pub fn unlink_outputs(&self) {
        for name in [NEXT_STATE, NEXT_MEMORY] {
            let _ = self.process.jail.unlink(name);
        }
    }

    /// Writes a snapshot of the paused VM to the linked outputs.
    pub async fn create_snapshot(&mut self, kind: SnapshotType, timeout: Duration) -> Result<(), ApiError> {
        let params = SnapshotCreateParams {
            snapshot_type: kind,
            snapshot_path: NEXT_STATE,
            mem_file_path: NEXT_MEMORY,
        };
        self.api.create_snapshot(params, timeout).await
    }

    /// Puts `file` in the place of the jail's file `name`.
    pub fn replace_file(&self, file: &Path, name: &str) -> io::Result<()> {
        self.process.jail.unlink(name)?;
        self.process.jail.link(file, name)
    }

    /// Waits for Firecracker to exit by itself, and returns a report that can follow the word "Firecracker".
    pub async fn exited(&mut self) -> String {
        exit_report(&self.process.child, &mut self.process.console).await
    }

    pub fn kill(&self) {
        self.process.child.kill();
    }

    /// Returns a function that kills the process.
    pub fn killer(&self) -> Result<impl FnOnce() + use<>> {
        self.process.child.killer().context("watch Firecracker")
    }

    /// Ends the process after `error`. An error that does not give its own cause gets the console's last lines.
    pub async fn end_after(mut self, error: Error) -> Error {
        self.kill();
        let tail = printable(&self.process.console.tail().await);
        self.end().await;
        match error {
            Error::Timeout(..) | Error::Guest(_) if !tail.is_empty() => {
                Error::Guest(format!("{error}; the console said: {tail}"))
            }
            error => error,
        }
    }

    /// Kills the process, and returns it without waiting for it. The caller must remove the jail.
    pub fn into_killed(self) -> Child {
        self.kill();
        self.process.child
    }

    /// Kills the process, waits for it, and removes its jail.
    pub async fn end(self) {
        self.process.end().await;
    }
}

/// Returns the anonymous memory of the VMM with this PID, which has every page that the guest has written since it was restored.
pub(super) fn anonymous_bytes(pid: u32) -> Result<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).context("measure Firecracker")?;
    let kib = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok());
    Ok(kib.unwrap_or(0_u64) << 10)
}

async fn exit_report(child: &Child, console: &mut Console) -> String {
    let status = child.exited().await;
    let tail = printable(&console.tail().await);
    format!("ended unexpectedly ({status}){}{tail}", if tail.is_empty() { "" } else { ": " })
}

impl JailedProcess {
    /// Makes `jail` anew, and runs the jailer and Firecracker of the snapshot `programs` in it.
    pub async fn start(
        host: &Host,
        jail: Jail,
        cgroup: &Cgroup,
        programs: &SnapshotDir,
        purpose: Purpose<'_>,
    ) -> Result<Self> {
        let dir = &host.cleanup.dir;
        remove_tree(jail.base())?;
        create_dir_under(dir, jail.root().strip_prefix(dir).expect("the jail is in that directory"))?;
        Self::spawn(host, jail, cgroup, programs, purpose).await.context("start the jailer")
    }

    async fn spawn(
        host: &Host,
        jail: Jail,
        cgroup: &Cgroup,
        programs: &SnapshotDir,
        purpose: Purpose<'_>,
    ) -> io::Result<Self> {
        let (output, console) = pipe::pipe()?;
        let output = output.into_blocking_fd()?;
        let no_input = File::open("/dev/null")?;
        let argv = jail.argv(&programs.path(JAILER), &programs.path(FIRECRACKER));
        let argv: Vec<&OsStr> = argv.iter().map(AsRef::as_ref).collect();
        let program = Program {
            argv: &argv,
            streams: [no_input.as_fd(), output.as_fd(), output.as_fd()],
            cgroup,
            has_huge_pages: matches!(purpose, Purpose::Boot),
            filter: matches!(purpose, Purpose::LoadShared(_) | Purpose::LoadEither)
                .then_some(HeldCall::FILTER),
        };
        let child = host.spawn(program).await?;
        Ok(Self { child, console: Console::follow(console), jail })
    }

    async fn connect(&mut self, api_timeout: Duration) -> Result<Api> {
        tokio::select! {
            socket = self.jail.connect_api() => {
                Ok(Api::new(socket.context("connect to Firecracker")?, api_timeout).await?)
            }
            report = exit_report(&self.child, &mut self.console) => {
                Err(Error::Vmm(format!("{report}; run `smolder doctor` to check this host")))
            }
        }
    }

    /// Returns whether Firecracker is running, and has opened its API.
    pub fn is_ready(&self) -> bool {
        self.child.is_alive() && self.jail.has_api_socket()
    }

    /// Returns whether the process can receive the changed pages of a guest that shares memory.
    pub fn can_share_memory(&self) -> bool {
        self.child.listener.is_some()
    }

    /// Moves the jail to the place of `jail`, which must not exist. Firecracker must be ready, because the jailer uses the old path
    /// until then.
    pub fn move_to(&mut self, jail: Jail) -> io::Result<()> {
        std::fs::rename(self.jail.base(), jail.base())?;
        self.jail = jail;
        Ok(())
    }

    pub async fn end(self) {
        self.child.end().await;
        // A jail that cannot be removed here is removed with the sandbox's directory.
        if let Err(error) = blocking(move || remove_tree(self.jail.base())).await {
            tracing::warn!("{error}");
        }
    }
}
