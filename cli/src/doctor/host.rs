//! Checks what Smolder needs of the machine and its kernel.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::Command;

use rustix::fs::{StatVfsMountFlags, ioctl_ficlone};
use smolder_config::Config;
use smolder_firecracker::Version;
use smolder_store::backing::{self, BackingFile};

use super::finding::{Finding, fail, ok, warn};
use crate::system;

/// Whether a file contains any of these words.
fn has_word(file: &str, wanted: &[&str]) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.split_whitespace().any(|word| wanted.contains(&word)))
}

fn can_load_module(name: &str) -> bool {
    system::run(Command::new("modprobe").args(["-n", name])).is_ok()
}

pub fn user() -> Finding {
    smolder_node::require_root().map_or_else(
        |_| warn("not root, so some checks cannot see enough", "run it with sudo"),
        |()| ok("root"),
    )
}

fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into()
}

pub fn kernel() -> Finding {
    let release = kernel_release();
    match Version::find_in(&release) {
        Some(version) if version < Version(5, 14, 0) => {
            fail(format!("Linux {release}"), "boot Linux 5.14 or later")
        }
        _ => ok(format!("Linux {release}")),
    }
}

pub fn cgroups() -> Finding {
    if Path::new("/sys/fs/cgroup/cgroup.controllers").exists() {
        return ok("v2");
    }
    fail("/sys/fs/cgroup is not cgroup v2", "boot with systemd.unified_cgroup_hierarchy=1")
}

pub fn filesystem(name: &str) -> Finding {
    if has_word("/proc/filesystems", &[name]) || can_load_module(name) {
        return ok("available");
    }
    fail(
        format!("the host's kernel has no {name}"),
        "install its modules (on Ubuntu, linux-modules-extra-$(uname -r))",
    )
}

/// Linux 6.12 was the first that could mount an EROFS file without a loop device.
pub fn erofs() -> Finding {
    let needs_loop = Version::find_in(&kernel_release()).is_some_and(|version| version < Version(6, 12, 0));
    if needs_loop && !Path::new("/sys/module/loop").exists() && !can_load_module("loop") {
        return fail(
            "the host's kernel has no loop, which EROFS needs before Linux 6.12",
            "install its modules",
        );
    }
    filesystem("erofs")
}

/// Checks for taps, which every guest has, and for the traffic control that joins a tap to a network.
pub fn networking() -> Finding {
    let is_missing = |name: &&str| !Path::new("/sys/module").join(name).exists() && !can_load_module(name);
    match ["tun", "sch_ingress", "cls_u32", "cls_bpf", "act_mirred"].into_iter().find(is_missing) {
        None => ok("taps and traffic control are available"),
        Some(name) => fail(format!("the host's kernel has no {name}"), "install its modules"),
    }
}

pub fn kvm() -> Finding {
    // Some machines have a /dev/kvm without these flags. That KVM emulates, and a guest takes minutes to boot.
    if !has_word("/proc/cpuinfo", &["vmx", "svm"]) {
        return fail(
            "/dev/kvm is unusable: the CPU has no hardware virtualization (no vmx or svm flag)",
            "turn on VT-x or AMD-V, or nested virtualization if this is a VM; hack/demo runs without",
        );
    }
    match create_vm() {
        Ok(()) if is_slow_to_create_vms() => warn(
            "on Linux 6.1, creating a VM can take 30 to 70 ms more than it needs to",
            "mount -o remount,favordynmods /sys/fs/cgroup",
        ),
        Ok(()) => ok("/dev/kvm can create a VM"),
        Err(error) => fail(
            format!("/dev/kvm is unusable: {error}"),
            match error.kind() {
                io::ErrorKind::PermissionDenied => "run it with sudo",
                io::ErrorKind::ResourceBusy => "stop the other hypervisor that is using the CPU",
                _ => "modprobe kvm_intel or kvm_amd",
            },
        ),
    }
}

/// In Linux 6.1, KVM starts a thread for each VM and moves it to the VM's cgroup, which is slow unless cgroups are set up
/// for frequent moves. With `nx_huge_pages=never` there is no such thread.
fn is_slow_to_create_vms() -> bool {
    Version::find_in(&kernel_release()).is_some_and(|version| matches!(version, Version(6, 1, _)))
        && !has_word("/sys/module/kvm/parameters/nx_huge_pages", &["never"])
        && !fs::read_to_string("/proc/mounts").is_ok_and(|mounts| mounts.contains("favordynmods"))
}

pub fn clock() -> Finding {
    match smolder_firecracker::check_clock_advances() {
        Ok(()) => ok("a guest's timers run on while it sleeps"),
        Err(cause) => warn(
            format!("{cause}, so a sleep delays a guest's timers by its own length"),
            "use Linux 5.16 or later, on a host whose clock source is tsc",
        ),
    }
}

/// Creates an empty VM, which ends when this program exits.
#[expect(unsafe_code, reason = "an ioctl has no safe wrapper")]
fn create_vm() -> io::Result<()> {
    nix::ioctl_write_int_bad!(kvm_create_vm, nix::request_code_none!(0xae, 0x01));
    let kvm = File::options().read(true).write(true).open("/dev/kvm")?;
    // SAFETY: KVM_CREATE_VM takes an integer and touches no memory.
    unsafe { kvm_create_vm(kvm.as_raw_fd(), 0) }?;
    Ok(())
}

/// Checks the filesystem that holds Smolder's `root`, or will hold it.
pub fn storage(config: &Config) -> Finding {
    let root = &config.root;
    let existing = root.ancestors().find(|directory| directory.exists()).unwrap_or(root);
    let shown = root.display();
    let forbidden = StatVfsMountFlags::NODEV | StatVfsMountFlags::NOEXEC;
    if system::mount_flags(root).intersects(forbidden) {
        return fail(
            format!("{shown} is mounted nodev or noexec, and jails need both devices and programs"),
            "remount it, or set `root`",
        );
    }
    if backing::is_waiting_for_mount(root) {
        return fail(
            format!("the backing file that holds the data of {shown} is not mounted"),
            "restart smolder-snapshotter, and see its log if the file stays unmounted",
        );
    }
    if backing::is_unreachable(config) {
        return fail(
            format!("the backing file of {shown} cannot grow, because its mount under `state` is gone"),
            "reboot the host",
        );
    }
    match has_reflinks(existing) {
        Ok(_) if smolder_sparse::has_exact_holes(existing).is_ok_and(|is_exact| !is_exact) => warn(
            format!(
                "{shown} may not keep holes as they were written, so each pause writes all of a guest's memory"
            ),
            "put it on XFS or Btrfs, with blocks of 4 KiB and no extent size hint",
        ),
        Ok(true) if BackingFile::open(root, &config.state).is_ok_and(|file| file.is_some()) => {
            ok(format!("{shown} has reflinks, through a backing file"))
        }
        Ok(true) => ok(format!("{shown} has reflinks")),
        Ok(false) => warn(
            format!("{shown} has no reflinks, so an image's disk and each pause copy their data"),
            how_to_get_reflinks(config),
        ),
        Err(error) => fail(format!("cannot write in {shown}: {error}"), "run it with sudo, or make room"),
    }
}

fn how_to_get_reflinks(config: &Config) -> String {
    let root = config.root.display();
    match backing::find_obstacle(config) {
        Ok(Some(obstacle)) => {
            format!("put {root} on XFS or Btrfs. It can get no backing file, because {obstacle}")
        }
        Ok(None) | Err(_) => format!(
            "reboot the host. smolder-snapshotter then moves {root} into a backing file, or logs why it cannot"
        ),
    }
}

fn has_reflinks(directory: &Path) -> io::Result<bool> {
    Ok(ioctl_ficlone(tempfile::tempfile_in(directory)?, tempfile::tempfile_in(directory)?).is_ok())
}
