//! A private containerd and snapshotter in a temporary directory, for work that needs no VM and no lab.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use tempfile::TempDir;

use crate::shell::{Outcome, eventually, quote, try_sh};

/// containerd's configuration, in which `@` stands for the temporary directory. The options of mkfs.erofs
/// are those that containerd's manual gives for speed.
const CONTAINERD_CONFIG: &str = r#"
version = 3
root = "@/containerd"
state = "@/run"
imports = []
disabled_plugins = [
  "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime",
  "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri",
]
grpc.address = "@/containerd.sock"
ttrpc.address = "@/containerd.sock.ttrpc"
proxy_plugins.smolder = { type = "snapshot", address = "@/run-smolder/snapshotter.sock" }
proxy_plugins.smolder-diff = { type = "diff", address = "@/run-smolder/snapshotter.sock" }

[plugins]
"io.containerd.service.v1.diff-service".default = ["smolder-diff", "erofs", "walking"]
"io.containerd.differ.v1.erofs".mkfs_options = ["-T0", "--mkfs-time", "--sort=none"]
"io.containerd.shim.v1.manager".socket_dir = "@/s"
"io.containerd.transfer.v1.local".unpack_config = [
  { platform = "linux/amd64", snapshotter = "smolder", differ = "smolder-diff" },
]
"#;

/// The snapshotter's configuration, in which `@` stands for the temporary directory.
const SMOLDER_CONFIG: &str = r#"
root = "@/smolder"
state = "@/run-smolder"
containerd_address = "@/containerd.sock"
"#;

/// The programs to run. A path with no directory is looked up in `PATH`.
pub struct Programs {
    /// The path of `smolder-snapshotter`.
    pub snapshotter: PathBuf,
    /// The path of `containerd`. `ctr` must be beside it.
    pub containerd: PathBuf,
}

/// A running containerd and snapshotter. Dropping this kills both and removes their files.
pub struct Daemons {
    // The fields are dropped in this order, so the directory goes last.
    _containerd: Daemon,
    snapshotter: Daemon,
    dir: TempDir,
    ctr: PathBuf,
}

impl Daemons {
    /// Starts both daemons and waits until they listen. `containerd_env` is added to containerd's environment.
    pub fn start(programs: &Programs, containerd_env: &[(&str, &str)]) -> Self {
        let dir = TempDir::new().unwrap();
        let root = dir.path();
        let snapshotter = Daemon::start(&programs.snapshotter, SMOLDER_CONFIG, &[], root);
        let snapshotter = snapshotter.await_socket(&root.join("run-smolder/snapshotter.sock"));
        let containerd = Daemon::start(&programs.containerd, CONTAINERD_CONFIG, containerd_env, root);
        let containerd = containerd.await_socket(&root.join("containerd.sock"));
        Self { _containerd: containerd, snapshotter, dir, ctr: programs.containerd.with_file_name("ctr") }
    }

    /// Runs `ctr` against this containerd. `arguments` is shell text, so it may end in a pipeline.
    pub fn ctr(&self, arguments: &str) -> Outcome {
        let socket = self.dir.path().join("containerd.sock");
        try_sh(&format!("{} --address {} {arguments}", quote_path(&self.ctr), quote_path(&socket)))
    }

    /// Runs containerd's garbage collector, and waits until it has finished.
    pub fn collect_garbage(&self) {
        self.ctr("leases create --id collect").ok();
        self.ctr("leases rm --sync collect").ok();
    }

    /// Returns the snapshotter's `root` directory.
    pub fn store(&self) -> PathBuf {
        self.dir.path().join("smolder")
    }

    /// Returns the snapshotter's PID.
    pub fn snapshotter_pid(&self) -> u32 {
        self.snapshotter.process.id()
    }
}

/// Quotes a path as one word for the shell.
pub fn quote_path(path: &Path) -> String {
    quote(path.to_str().unwrap())
}

/// One daemon's process, which is killed when this is dropped.
struct Daemon {
    process: Child,
    log: PathBuf,
}

impl Daemon {
    /// Starts `program` with its configuration and its log in `dir`.
    ///
    /// The daemon has a parent-death signal and a mount namespace of its own, so neither the process nor its
    /// mounts outlive the calling thread, however that thread ends.
    fn start(program: &Path, config: &str, env: &[(&str, &str)], dir: &Path) -> Self {
        let stem = dir.join(program.file_name().unwrap());
        let config_path = stem.with_extension("toml");
        let log = stem.with_extension("log");
        fs::write(&config_path, config.replace('@', dir.to_str().unwrap())).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "unshare", "--mount"]).arg(program);
        command.arg("--config").arg(config_path).envs(env.iter().copied());
        let process = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        Self { process, log }
    }

    /// Waits until `socket` exists. Panics with the daemon's log if the daemon exits first.
    fn await_socket(mut self, socket: &Path) -> Self {
        eventually("the daemon listens", || {
            assert!(self.process.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&self.log).unwrap());
            socket.exists()
        });
        self
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.process.kill().and_then(|()| self.process.wait()).unwrap();
    }
}
