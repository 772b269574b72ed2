//! The set-up that is the same for every sandbox. It runs once, before the template's snapshot is taken.

use std::env::set_current_dir;
use std::ffi::CStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use rustix::mount::{MountFlags, mount, mount_bind, mount_move};
use rustix::process::{DumpableBehavior, chroot, set_dumpable_behavior};
use smolder_proto::MODULES_DIR;

use crate::network::Network;
use crate::{cgroup, memory, modules, overlay};

/// The agent's own program, once the guest has left the initramfs.
pub const AGENT_PROGRAM: &str = "/initramfs/init";

/// The type, mount point and options of each of the kernel's own filesystems. `nsdelegate` keeps a container from
/// changing the limits of its own cgroup, as on a host with systemd.
const KERNEL_FILESYSTEMS: [(&str, &str, &CStr); 4] = [
    ("devtmpfs", "/dev", c""),
    ("proc", "/proc", c""),
    ("sysfs", "/sys", c""),
    ("cgroup2", cgroup::ROOT, c"nsdelegate"),
];

const OPEN_FILES_SOFT_LIMIT: u64 = 1 << 16;
const OPEN_FILES_HARD_LIMIT: u64 = 1 << 20;

/// Prepares the freshly booted guest, and returns the network namespace that the containers will share.
pub fn prepare() -> Result<Network> {
    load_modules().context("cannot load the kernel's modules")?;
    leave_initramfs().context("cannot leave the initramfs")?;
    for (fs_type, target, options) in KERNEL_FILESYSTEMS {
        fs::create_dir_all(target)?;
        mount(fs_type, target, fs_type, MountFlags::NOSUID, options)
            .with_context(|| format!("cannot mount {target}"))?;
    }
    memory::tune().context("cannot tune the kernel's memory")?;
    overlay::allow_long_redirects().context("cannot set overlayfs up")?;
    cgroup::prepare().context("cannot set the cgroups up")?;
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES_SOFT_LIMIT, OPEN_FILES_HARD_LIMIT)?;
    // A child stays undumpable until it runs its program, so no container can inspect it through /proc.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Network::unshare().context("cannot make the network namespace")
}

/// Loads the initramfs's kernel modules, and removes their files. `smolder install` names the files so that
/// each module sorts after its dependencies.
fn load_modules() -> Result<()> {
    let mut files = Vec::new();
    for entry in fs::read_dir(MODULES_DIR)? {
        files.push(entry?.path());
    }
    files.sort();
    for file in files {
        modules::load_file(&file).with_context(|| file.display().to_string())?;
        fs::remove_file(file)?;
    }
    Ok(())
}

/// Makes a small tmpfs the root. Containers need `pivot_root`, which cannot move away from the initramfs.
///
/// The agent's program and its libraries stay within reach, because the kernel runs the program to load modules.
fn leave_initramfs() -> Result<()> {
    fs::create_dir("/next")?;
    mount("root", "/next", "tmpfs", MountFlags::empty(), c"mode=755,size=1m")?;
    set_current_dir("/next")?;
    fs::create_dir("initramfs")?;
    mount_bind("/", "initramfs")?;
    for libraries in ["lib", "lib64", "usr"] {
        symlink(Path::new("initramfs").join(libraries), libraries)?;
    }
    mount_move(".", "/")?;
    chroot(".")?;
    Ok(fs::create_dir(MODULES_DIR)?)
}
