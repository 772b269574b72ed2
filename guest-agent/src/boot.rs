//! Everything that is the same for every sandbox, done once before the template's snapshot.

use std::env::set_current_dir;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result};
use rustix::mount::{MountFlags, mount, mount_move};
use rustix::process::{DumpableBehavior, chroot, set_dumpable_behavior};

use crate::network::Network;
use crate::{cgroup, memory, sys};

pub fn prepare() -> Result<Network> {
    load_modules().context("cannot load the kernel's modules")?;
    leave_initramfs().context("cannot leave the initramfs")?;
    for (kind, target) in
        [("devtmpfs", "/dev"), ("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", cgroup::ROOT)]
    {
        fs::create_dir_all(target)?;
        mount(kind, target, kind, MountFlags::NOSUID, None)
            .with_context(|| format!("cannot mount {target}"))?;
    }
    memory::tune().context("cannot tune the kernel's memory")?;
    cgroup::prepare().context("cannot set the cgroups up")?;
    sys::set_rlimit(libc::RLIMIT_NOFILE, 1 << 16, 1 << 20)?;
    // Children inherit this until they run their program, so no container can look into one.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    Network::isolate().context("cannot make the network namespace")
}

/// `smolder install` names them so that they sort after what they depend on.
fn load_modules() -> Result<()> {
    let mut modules: Vec<PathBuf> =
        fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<Result<_>>()?;
    modules.sort();
    for module in modules {
        rustix::system::finit_module(File::open(&module)?, c"", 0)
            .with_context(|| module.display().to_string())?;
        fs::remove_file(module)?;
    }
    Ok(())
}

/// The initial root is the one mount that `pivot_root` cannot move away from.
fn leave_initramfs() -> Result<()> {
    fs::create_dir("/next")?;
    mount("root", "/next", "tmpfs", MountFlags::empty(), c"mode=755,size=1m")?;
    set_current_dir("/next")?;
    mount_move(".", "/")?;
    Ok(chroot(".")?)
}
