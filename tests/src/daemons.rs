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

/// How the daemons differ from their defaults.
#[derive(Default)]
pub struct Options<'a> {
    /// The variables that are added to containerd's environment.
    pub containerd_env: &'a [(&'a str, &'a str)],
    /// The lines that are added to the snapshotter's configuration.
    pub settings: &'a str,
    /// Whether `prepare-root` runs before the snapshotter, as it does under systemd.
    pub prepares_root: bool,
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
    /// Starts both daemons and waits until they listen.
    pub fn start(programs: &Programs, options: &Options) -> Self {
        let dir = TempDir::new().unwrap();
        let root = dir.path();
        let config = [SMOLDER_CONFIG, options.settings].concat();
        let prelude = if options.prepares_root { r#""$@" prepare-root"# } else { "" };
        let snapshotter = Daemon::start(&programs.snapshotter, &config, &[], prelude, root);
        let snapshotter = snapshotter.await_socket(&root.join("run-smolder/snapshotter.sock"));
        let containerd =
            Daemon::start(&programs.containerd, CONTAINERD_CONFIG, options.containerd_env, "", root);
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

    /// Returns the snapshotter's `root` directory, as its own mount namespace has it.
    pub fn store(&self) -> PathBuf {
        format!("/proc/{}/root{}/smolder", self.snapshotter_pid(), self.dir.path().display()).into()
    }

    /// Syncs the filesystems of both daemons.
    pub fn sync(&self) {
        for dir in [&self.store(), self.dir.path()] {
            rustix::fs::syncfs(File::open(dir).unwrap()).unwrap();
        }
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
    /// Starts `program` with its configuration and its log in `dir`. The shell runs `prelude` first, with the daemon's command as its
    /// arguments.
    ///
    /// The daemon has a parent-death signal and a mount namespace of its own, so neither the process nor its
    /// mounts outlive the calling thread, however that thread ends.
    fn start(program: &Path, config: &str, env: &[(&str, &str)], prelude: &str, dir: &Path) -> Self {
        let stem = dir.join(program.file_name().unwrap());
        let config_path = stem.with_extension("toml");
        let log = stem.with_extension("log");
        fs::write(&config_path, config.replace('@', dir.to_str().unwrap())).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "unshare", "--mount"]);
        command.args(["sh", "-ec", &format!("{prelude}\nexec \"$@\""), "sh"]).arg(program);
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
