//! What is on the lab's host: to look for VMMs, and for things left behind.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::{Pid, Signal, kill_process};

use crate::shell::{eventually, quote, sh, try_sh, within};

pub const ROOT: &str = "/var/lib/smolder";

pub fn list(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// The `/proc` folders of the processes whose names begin with `prefix`, zombies included.
pub fn processes(prefix: &str) -> Vec<PathBuf> {
    let named = |process: &PathBuf| {
        fs::read_to_string(process.join("comm")).is_ok_and(|name| name.starts_with(prefix))
    };
    list("/proc").into_iter().filter(named).collect()
}

pub fn signal(process: &Path, signal: Signal) {
    let pid = process.file_name().and_then(|name| Pid::from_raw(name.to_str()?.parse().ok()?));
    kill_process(pid.unwrap(), signal).unwrap();
}

/// The number after `name` in a file like `/proc/PID/status`.
pub fn figure(file: &Path, name: &str) -> u64 {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        .unwrap_or(0)
}

/// Whether this folder has a disk, of layers that are all still there.
fn is_of_an_image(folder: &Path) -> bool {
    let has_blobs =
        |names: String| names.lines().all(|name| Path::new(ROOT).join("blobs").join(name).exists());
    folder.join("disk.erofs").exists() && fs::read_to_string(folder.join("blobs")).is_ok_and(has_blobs)
}

/// Templates and the disks of images that remain are caches, and do not count. A tap lies in its sandbox's
/// network namespace, and that is gone when the host's end of its veth is.
fn inventory() -> BTreeSet<String> {
    let mut things = Vec::new();
    things.extend(
        ["firecracker", "jailer", "smolder-task", "smolder-files", "containerd-shim", "nerdctl"]
            .into_iter()
            .flat_map(processes),
    );
    things.extend(
        ["snapshots", "blobs", "tmp", "checkpoints/default", "volumes/default", "drives/default"]
            .iter()
            .flat_map(|folder| list(Path::new(ROOT).join(folder))),
    );
    things.extend(list(Path::new(ROOT).join("images")).into_iter().filter(|folder| !is_of_an_image(folder)));
    let folders = [
        "/run/smolder/sandboxes/default",
        "/run/containerd/s",
        "/run/containerd/io.containerd.runtime.v2.task/default",
    ];
    things.extend(folders.into_iter().flat_map(list));
    things.extend(list("/sys/fs/cgroup/default").into_iter().filter(|path| path.is_dir()));
    things.extend(list("/sys/block").into_iter().filter(|device| device.join("loop").exists()));
    let named = |folder, prefix: &'static str| {
        list(folder)
            .into_iter()
            .filter(move |path| path.file_name().unwrap().to_string_lossy().starts_with(prefix))
    };
    things.extend(named("/sys/fs/cgroup/system.slice", "nerdctl-").chain(named("/sys/class/net", "veth")));
    things.extend(list("/sys/fs/fuse/connections"));
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let mounts = mounts.lines().filter(|mount| !mount.contains("/run/credentials")).map(String::from);
    things.iter().map(|path| path.display().to_string()).chain(mounts).collect()
}

/// Has containerd collect now.
pub fn collect_garbage() {
    sh("ctr leases create --id collect; ctr leases rm --sync collect");
}

/// Runs a test, and fails it if it leaves a process, mount, cgroup, socket or file behind.
pub fn tidy(test: impl FnOnce()) {
    assert!(Path::new("/opt/lab").exists(), "end-to-end tests run in the lab: use hack/test e2e");
    let before = inventory();
    test();
    // containerd collects snapshots a moment after their containers go, unless it was collecting just then.
    if !within(Duration::from_secs(5), || inventory().is_subset(&before)) {
        collect_garbage();
        within(Duration::from_secs(60), || inventory().is_subset(&before));
    }
    let after = inventory();
    assert!(after.is_subset(&before), "left behind: {:#?}", after.difference(&before).collect::<Vec<_>>());
}

/// containerd reconnects to a restarted snapshotter after a pause of its own.
pub fn await_snapshotter() {
    eventually("containerd reaches the snapshotter", || {
        try_sh("ctr snapshots --snapshotter smolder ls").status == 0
    });
}

/// Runs a script when dropped, so that a failed test does not spoil the lab for the next.
pub struct Undo(pub String);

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

/// Gives `ctr --cni` a network, on which the first container is 10.9.0.2 and fd00:9::2.
pub fn with_cni() -> Undo {
    sh("mkdir -p /etc/cni/net.d /opt/cni; ln -s /usr/lib/cni /opt/cni/bin");
    fs::write("/etc/cni/net.d/0-test.conflist", NETWORK).unwrap();
    Undo("rm -r /etc/cni/net.d/0-test.conflist /opt/cni /run/test-addresses; ip link del test0".into())
}

/// Forgets all checkpoints when it is dropped.
pub fn with_checkpoints() -> Undo {
    Undo("smolder prune --all".into())
}

/// Adds these top-level keys to the configuration, until it is dropped.
pub fn with_settings(keys: &str) -> Undo {
    let file = "/etc/smolder/config.toml";
    sh(&format!("cp {file} /tmp/config.toml; (echo {}; cat /tmp/config.toml) > {file}", quote(keys)));
    Undo(format!("mv /tmp/config.toml {file}"))
}

/// So that a test need not wait long for a guest that has stopped answering.
pub fn with_impatience() -> Undo {
    let undo = with_settings("");
    sh("sed -i 's/^guest = .*/guest = \"15s\"/' /etc/smolder/config.toml");
    undo
}

/// Takes all the space where Smolder keeps its state, for the file `filler`. It starts no process.
pub fn take_all_space() {
    let (filler, mut length) = (fs::File::create(format!("{ROOT}/filler")).unwrap(), 0);
    let disk = rustix::fs::statvfs(ROOT).unwrap();
    let mut more = (disk.f_bavail * disk.f_frsize - (1 << 20)) / 4096 * 4096;
    while more >= 4096 {
        match fallocate(&filler, FallocateFlags::empty(), length, more) {
            Ok(()) => length += more,
            Err(_) => more = more / 8192 * 4096,
        }
        more = more.min(1 << 20);
    }
}

/// Leaves `margin` bytes free there.
pub fn fill_disk(margin: u64) -> Undo {
    sh("sync");
    take_all_space();
    let undo = Undo(format!("rm {ROOT}/filler"));
    sh(&format!("truncate -s -{margin} {ROOT}/filler; sync"));
    undo
}
