//! Proves that the upgrade replaced the programs, and tells which version a process runs.

use smolder_tests::sh;

use crate::notes;

const SHIM: &str = "containerd-shim-smolder-v2";
const SNAPSHOTTER: &str = "smolder-snapshotter";
const PROGRAMS: [&str; 4] = ["smolder", "smolder-agent", SHIM, SNAPSHOTTER];

/// The archive from which a new guest gets its agent.
const INITRAMFS: &str = "/usr/local/lib/smolder/initramfs";

/// The build that a program comes from.
#[derive(Debug, PartialEq)]
pub enum Version {
    Release,
    WorkingTree,
}

/// Returns the version of the shim that runs as process `pid`.
#[track_caller]
pub fn shim_version(pid: u32) -> Version {
    process_version(SHIM, pid)
}

/// Tells versions apart by the executable's inode, since hashing a program takes seconds in the lab.
#[track_caller]
fn process_version(program: &str, pid: u32) -> Version {
    let running = inode(&format!("/proc/{pid}/exe"));
    if running == inode(&release_link(program)) {
        return Version::Release;
    }
    assert_eq!(running, inode(&installed(program)), "process {pid} runs an unknown {program}");
    Version::WorkingTree
}

fn installed(program: &str) -> String {
    format!("/usr/local/bin/{program}")
}

/// Returns the path of a hard link that keeps the release's `program` after the upgrade has replaced it.
fn release_link(program: &str) -> String {
    format!("{}/release/{program}", notes::DIR)
}

fn inode(path: &str) -> String {
    sh(&format!("stat -L -c %d:%i {path}"))
}

fn snapshotter_version() -> Version {
    let pid = sh(&format!("systemctl show --value -p MainPID {SNAPSHOTTER}"));
    process_version(SNAPSHOTTER, pid.parse().unwrap())
}

#[test]
fn before() {
    sh(&format!("mkdir -p {}/release; ln {INITRAMFS} {}", notes::DIR, release_link("initramfs")));
    for program in PROGRAMS {
        sh(&format!("ln {} {}", installed(program), release_link(program)));
    }
    assert_eq!(snapshotter_version(), Version::Release);
}

#[test]
fn after() {
    for program in PROGRAMS {
        sh(&format!("cmp {} /opt/lab/package/{program}", installed(program)));
        assert_differs(&installed(program), &release_link(program));
    }
    assert_differs(INITRAMFS, &release_link("initramfs"));
    assert_eq!(snapshotter_version(), Version::WorkingTree);
}

/// Expects `cmp` to exit with 1, so that a missing file does not pass for a changed one.
#[track_caller]
fn assert_differs(new: &str, old: &str) {
    assert_eq!(sh(&format!("cmp -s {new} {old} || echo $?")), "1", "{new} must differ from the release's");
}
