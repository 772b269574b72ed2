//! A containerd and a snapshotter of the benchmark's own, with one image in the content store.

use std::fs;
use std::path::Path;
use std::process::{Child, Command};

use smolder_tests::shell::quote;
use smolder_tests::{eventually, sh};
use tempfile::TempDir;

use super::images::Image;
use crate::seconds;

/// What containerd's own differs inflate with. They take `igzip` or `unpigz` if one is installed.
#[derive(Clone, Copy, PartialEq)]
pub enum Inflater {
    BuiltIn,
    Igzip,
}

/// The options of mkfs.erofs are those that containerd's manual gives for speed.
const CONTAINERD: &str = r#"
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
"#;

const SMOLDER: &str = r#"
root = "@/smolder"
state = "@/run-smolder"
containerd_address = "@/containerd.sock"
"#;

struct Daemon(Child);

impl Daemon {
    /// Neither it nor its mounts outlive the benchmark, however that ends.
    fn command(program: &Path, folder: &Path, config: &str) -> Command {
        let file = folder.join(program.file_name().unwrap()).with_extension("toml");
        fs::write(&file, config.replace('@', folder.to_str().unwrap())).unwrap();
        let mut command = Command::new("setpriv");
        command.args(["--pdeathsig", "KILL", "unshare", "--mount"]).arg(program).arg("--config").arg(file);
        command
    }

    fn start(command: &mut Command, socket: &Path) -> Self {
        let log = socket.ancestors().find(|folder| folder.exists()).unwrap().join("log");
        let mut daemon = Self(command.stderr(fs::File::create(&log).unwrap()).spawn().unwrap());
        eventually("a daemon listened", || {
            assert!(daemon.0.try_wait().unwrap().is_none(), "{}", fs::read_to_string(&log).unwrap());
            socket.exists()
        });
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

pub struct Daemons {
    _containerd: Daemon,
    snapshotter: Daemon,
    folder: TempDir,
    manifest: String,
    snapshot: String,
}

impl Daemons {
    pub fn start(image: &Image, inflater: Inflater) -> Self {
        let folder = TempDir::new().unwrap();
        let at = folder.path();
        let program = std::env::current_exe().unwrap().with_file_name("smolder-snapshotter");
        let snapshotter = Daemon::start(
            &mut Daemon::command(&program, at, SMOLDER),
            &at.join("run-smolder/snapshotter.sock"),
        );
        let mut containerd = Daemon::command(Path::new("containerd"), at, CONTAINERD);
        containerd.env("CONTAINERD_DISABLE_PIGZ", "true");
        containerd.env("CONTAINERD_DISABLE_IGZIP", (inflater != Inflater::Igzip).to_string());
        let _containerd = Daemon::start(&mut containerd, &at.join("containerd.sock"));

        let (manifest, snapshot) = (String::new(), image.diff_id.clone());
        let mut daemons = Self { _containerd, snapshotter, folder, manifest, snapshot };
        daemons.ctr(&format!("images import --local --no-unpack {}", word(image.archive.path())));
        daemons.manifest = daemons.ctr("images ls | awk 'NR == 2 {print $3}'");
        daemons.sync();
        daemons
    }

    fn ctr(&self, arguments: &str) -> String {
        sh(&format!("ctr --address {}/containerd.sock {arguments}", word(self.folder.path())))
    }

    fn sync(&self) {
        rustix::fs::syncfs(fs::File::open(self.folder.path()).unwrap()).unwrap();
    }

    /// Seconds to unpack the image.
    pub fn unpack(&self, snapshotter: &str) -> f64 {
        seconds(|| drop(self.ctr(&format!("snapshots unpack --snapshotter {snapshotter} {}", self.manifest))))
    }

    /// Seconds for the first container's snapshot, for which Smolder makes and mounts the image's disk.
    pub fn prepare(&self, snapshotter: &str) -> f64 {
        let command = format!("snapshots --snapshotter {snapshotter} prepare first {}", self.snapshot);
        seconds(|| drop(self.ctr(&command)))
    }

    /// Seconds until what has been written is on the disk.
    pub fn settle(&self) -> f64 {
        seconds(|| self.sync())
    }

    /// Leaves nothing of a round for the next to use, or to wait for.
    pub fn clear(&self, snapshotter: &str) {
        let snapshots = format!("snapshots --snapshotter {snapshotter}");
        let first = if self.ctr(&format!("{snapshots} ls")).contains("\nfirst ") { "first" } else { "" };
        self.ctr(&format!("{snapshots} rm {first} {}", self.snapshot));
        // That is how a client waits for containerd's collector.
        self.ctr("leases create --id collect");
        self.ctr("leases rm --sync collect");
        assert_eq!(fs::read_dir(self.folder.path().join("smolder/blobs")).unwrap().count(), 0);
        self.sync();
    }

    /// Of the image as Smolder has unpacked it.
    pub fn inodes(&self) -> f64 {
        self.ctr("snapshots --snapshotter smolder usage -b | awk 'NR == 2 {print $3}'").parse().unwrap()
    }

    /// The most memory that the snapshotter has had, in MiB.
    pub fn peak(&self) -> f64 {
        let kib = sh(&format!("awk '/^VmHWM/ {{print $2}}' /proc/{}/status", self.snapshotter.0.id()));
        kib.parse::<f64>().unwrap() / 1024.0
    }
}

fn word(path: &Path) -> String {
    quote(path.to_str().unwrap())
}
