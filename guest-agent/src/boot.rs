//! The set-up that is the same for every sandbox. It runs once, before the template's snapshot is taken.

use std::env::set_current_dir;
use std::fs::{self, File};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{DumpableBehavior, chroot, set_dumpable_behavior};

use crate::network::Network;
use crate::{cgroup, memory, overlay};

/// The type and mount point of each of the kernel's own filesystems.
const KERNEL_FILESYSTEMS: [(&str, &str); 4] =
    [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", cgroup::ROOT)];

const OPEN_FILES_SOFT_LIMIT: u64 = 1 << 16;
const OPEN_FILES_HARD_LIMIT: u64 = 1 << 20;

/// Prepares the freshly booted guest, and returns the network namespace that the containers will share.
pub fn prepare() -> Result<Network> {
    load_modules().context("cannot load the kernel's modules")?;
    leave_initramfs().context("cannot leave the initramfs")?;
    for (fs_type, target) in KERNEL_FILESYSTEMS {
        fs::create_dir_all(target)?;
        mount(fs_type, target, fs_type, MountFlags::NOSUID, None)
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
    let mut modules = Vec::new();
    for entry in fs::read_dir("/modules")? {
        modules.push(entry?.path());
    }
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| module.display().to_string())?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// Makes a small tmpfs the root. Containers need `pivot_root`, which cannot move away from the initramfs.
fn leave_initramfs() -> Result<()> {
    fs::create_dir("/next")?;
    mount("root", "/next", "tmpfs", MountFlags::empty(), c"mode=755,size=1m")?;
    set_current_dir("/next")?;
    mount_move(".", "/")?;
    Ok(chroot(".")?)
}
