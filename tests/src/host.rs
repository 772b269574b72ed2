//! Inspects and changes the lab's host: its processes, its configuration, and what a test leaves behind.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Pid, Signal, kill_process};

use crate::shell::{eventually, quote, sh, try_sh, within};

/// The directory where Smolder keeps its state in the lab.
pub const ROOT: &str = "/var/lib/smolder";

/// Lists a directory. A directory that is missing counts as empty.
pub fn list(dir: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// Returns the `/proc` directory of each process whose name begins with `prefix`, zombies included.
pub fn processes(prefix: &str) -> Vec<PathBuf> {
    let named = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name.starts_with(prefix))
    };
    list("/proc").into_iter().filter(named).collect()
}

/// Sends `signal` to the process whose `/proc` directory is `process`.
pub fn signal(process: &Path, signal: Signal) {
    let pid = process.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
    kill_process(pid.unwrap(), signal).unwrap();
}

/// Returns the number after `name` in a file like `/proc/PID/status`, or 0 if there is none.
pub fn read_counter(file: &Path, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

/// Returns whether `dir` holds an image disk whose layers all still exist.
fn is_image_cache(dir: &Path) -> bool {
    let has_blobs =
        |names: String| names.lines().all(|name| Path::new(ROOT).join("blobs").join(name).exists());
    dir.join("disk.erofs").exists() && fs::read_to_string(dir.join("blobs")).is_ok_and(has_blobs)
}

/// Lists every resource that a container could leave behind on the host.
///
/// Templates and the disks of remaining images are caches, so they are not listed. Nor are taps: a tap is in
/// its sandbox's network namespace, and that namespace is gone when the host's end of its veth is gone.
fn inventory() -> BTreeSet<String> {
    let mut resources = Vec::new();
    resources.extend(
        [
            "firecracker",
            "jailer",
            "smolder-task",
            "smolder-files",
            "smolder-parser",
            "containerd-shim",
            "nerdctl",
        ]
        .into_iter()
        .flat_map(processes),
    );
    resources.extend(
        [
            "snapshots",
            "converted/containers",
            "blobs",
            "tmp",
            "checkpoints/default",
            "volumes/default",
            "drives/default",
        ]
        .iter()
        .flat_map(|dir| list(Path::new(ROOT).join(dir))),
    );
    resources.extend(list(Path::new(ROOT).join("images")).into_iter().filter(|dir| !is_image_cache(dir)));
    let dirs = [
        "/run/smolder/sandboxes/default",
        "/run/smolder/sandboxes/moby",
        "/run/containerd/s",
        "/run/containerd/io.containerd.runtime.v2.task/default",
    ];
    resources.extend(dirs.into_iter().flat_map(list));
    let cgroups = ["/sys/fs/cgroup/default", "/sys/fs/cgroup/smolder/shims"];
    resources.extend(cgroups.into_iter().flat_map(list).filter(|path| path.is_dir()));
    resources.extend(list("/sys/block").into_iter().filter(|device| device.join("loop").exists()));
    let named = |dir, prefix: &'static str| {
        list(dir)
            .into_iter()
            .filter(move |path| path.file_name().unwrap().to_string_lossy().starts_with(prefix))
    };
    resources.extend(named("/sys/fs/cgroup/system.slice", "nerdctl-").chain(named("/sys/class/net", "veth")));
    resources.extend(list("/sys/fs/fuse/connections"));
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mounts = mounts.lines().filter(|mount| !mount.contains("/run/credentials")).map(String::from);
    resources.iter().map(|path| path.display().to_string()).chain(mounts).collect()
}

/// Runs containerd's garbage collector, and waits until it has finished.
pub fn collect_garbage() {
    sh("ctr leases create --id collect; ctr leases rm --sync collect");
}

/// Runs a test, and fails it if it leaves a process, mount, cgroup, socket or file behind.
pub fn tidy(test: impl FnOnce()) {
    assert!(Path::new("/opt/lab").exists(), "end-to-end tests run in the lab: use hack/test e2e");
    let before = inventory();
    test();
    // containerd collects a snapshot a moment after its container is removed, but misses the snapshot if a
    // collection was already running.
    if !within(Duration::from_secs(5), || inventory().is_subset(&before)) {
        collect_garbage();
        within(Duration::from_secs(60), || inventory().is_subset(&before));
    }
    let after = inventory();
    assert!(after.is_subset(&before), "left behind: {:#?}", after.difference(&before).collect::<Vec<_>>());
}

/// Waits until containerd reaches a restarted snapshotter, which it does only after a back-off of its own.
pub fn await_snapshotter() {
    eventually("containerd reaches the snapshotter", || {
        try_sh("ctr snapshots --snapshotter smolder ls").status == 0
    });
}

/// Runs a script when dropped, so that a failed test does not spoil the lab for the next.
pub struct Undo(
    /// The script.
    pub String,
);

impl Drop for Undo {
    fn drop(&mut self) {
        let outcome = try_sh(&self.0);
        assert!(outcome.status == 0 || std::thread::panicking(), "{}: {outcome:#?}", self.0);
    }
}

const NETWORK: &str = r#"{"cniVersion": "1.0.0", "name": "test", "plugins": [{
    "type": "bridge", "bridge": "test0", "isGateway": true, "mtu": 1400,
    "ipam": {"type": "host-local", "dataDir": "/run/test-addresses",
        "ranges": [[{"subnet": "10.9.0.0/24"}], [{"subnet": "fd00:9::/64"}]],
        "routes": [{"dst": "10.99.0.0/16"}, {"dst": "::/0"}]}}]}"#;

/// Gives `ctr --cni` a network until the result is dropped. The first container gets 10.9.0.2 and fd00:9::2.
pub fn with_cni() -> Undo {
    sh("mkdir -p /etc/cni/net.d /opt/cni; ln -s /usr/lib/cni /opt/cni/bin");
    fs::write("/etc/cni/net.d/0-test.conflist", NETWORK).unwrap();
    Undo("rm -r /etc/cni/net.d/0-test.conflist /opt/cni /run/test-addresses; ip link del test0".into())
}

/// Returns a guard that removes all checkpoints when it is dropped.
pub fn with_checkpoints() -> Undo {
    Undo("smolder prune --all".into())
}

/// Adds top-level `keys` to Smolder's configuration until the result is dropped.
pub fn with_settings(keys: &str) -> Undo {
    let file = "/etc/smolder/config.toml";
    sh(&format!("cp {file} /tmp/config.toml; (echo {}; cat /tmp/config.toml) > {file}", quote(keys)));
    Undo(format!("mv /tmp/config.toml {file}"))
}

/// Shortens `timeouts.guest` until the result is dropped, so that a test need not wait long for a guest that
/// has stopped answering.
pub fn with_short_guest_timeout() -> Undo {
    let undo = with_settings("");
    sh("sed -i 's/^guest = .*/guest = \"15s\"/' /etc/smolder/config.toml");
    undo
}

/// A script that undoes [`take_all_space`].
pub const FREE_ALL_SPACE: &str = "rm -f /var/filler /var/lib/smolder/filler";

/// Gives all free space under [`ROOT`] to the file `filler`. If `ROOT` has a backing file, this also takes the space into which that
/// file could grow.
///
/// This function starts no process, so the disk is full before the next step of an operation that is under
/// way.
pub fn take_all_space() {
    /// This is less than a backing file leaves to other programs.
    const LEFT_ON_HOST_BYTES: u64 = 128 << 20;
    if Path::new("/run/smolder/root.xfs").exists() {
        // Holding the balloon file's lock keeps the backing file from being resized meanwhile.
        let balloon = fs::File::open(format!("{ROOT}/balloon")).unwrap();
        balloon.lock().unwrap();
        let host = rustix::fs::statvfs("/var").unwrap();
        let bytes = host.f_bavail * host.f_frsize - LEFT_ON_HOST_BYTES;
        fallocate(fs::File::create("/var/filler").unwrap(), FallocateFlags::empty(), 0, bytes).unwrap();
        return fill_root();
    }
    fill_root();
}

fn fill_root() {
    let filler = fs::File::create(format!("{ROOT}/filler")).unwrap();
    let mut length = 0;
    let disk = rustix::fs::statvfs(ROOT).unwrap();
    let mut chunk = (disk.f_bavail * disk.f_frsize - (1 << 20)) / 4096 * 4096;
    // After the first large chunk, take the rest in chunks of at most 1 MiB, halved at each failure.
    while chunk >= 4096 {
        match fallocate(&filler, FallocateFlags::empty(), length, chunk) {
            Ok(()) => length += chunk,
            Err(_) => chunk = chunk / 8192 * 4096,
        }
        chunk = chunk.min(1 << 20);
    }
}

/// Fills the filesystem of [`ROOT`] but for `margin` bytes, until the result is dropped.
pub fn fill_disk(margin: u64) -> Undo {
    sh("sync");
    take_all_space();
    let undo = Undo(FREE_ALL_SPACE.into());
    sh(&format!("truncate -s -{margin} {ROOT}/filler; sync"));
    undo
}
