//! `smolder install`. It gathers everything before it changes anything, and is safe to repeat.

mod firecracker;
mod initramfs;
mod kernel;
mod modules_disk;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use smolder_config::Paths;
use smolder_config::names::SHUTDOWN_UNIT;

pub use self::firecracker::{MIN_SUPPORTED_VERSION, PINNED_VERSION};
use self::kernel::Kernel;
use crate::containerd_config::{ContainerdConfig, containerd_version};
use crate::system::{
    self, BIN_DIR, GUEST_AGENT, HostChanges, PROGRAMS, SNAPSHOTTER, SNAPSHOTTER_UNIT, unit_is, unit_path,
};

const SNAPSHOTTER_UNIT_FILE: &[u8] = include_bytes!("../../../deploy/smolder-snapshotter.service");
const SHUTDOWN_UNIT_FILE: &[u8] = include_bytes!("../../../deploy/smolder-sandboxes.service");

#[derive(clap::Args)]
pub struct Sources {
    /// Take Firecracker from a directory with `firecracker` and `jailer`, or from the pinned release's archive
    /// [default: download that archive]
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// Take the guest's kernel from a directory with the kernel in boot/ and its modules in lib/modules/
    /// [default: download Debian's kernel]
    #[arg(long, value_name = "DIRECTORY")]
    kernel_root: Option<PathBuf>,
}

/// Which of the files that the services depend on have been replaced.
struct Replaced {
    snapshotter: bool,
    snapshotter_unit: bool,
    shutdown_unit: bool,
    containerd_config: bool,
}

pub fn run(
    sources: &Sources,
    containerd: &ContainerdConfig,
    manage_services: bool,
    changes: &mut HostChanges,
) -> Result<()> {
    smolder_node::require_root()?;
    let config = system::load_config()?;
    containerd_version()?;
    let programs = PROGRAMS.into_iter().map(read_program).collect::<Result<Vec<_>>>()?;
    let [firecracker, jailer] = firecracker::obtain(sources.firecracker.as_deref())?;
    let kernel = Kernel::obtain(sources.kernel_root.as_deref())?;
    let initramfs = initramfs::build(&packaged_path(GUEST_AGENT)?, &kernel.boot_modules)?;

    let paths = Paths::default();
    changes.write(&paths.firecracker, &firecracker, 0o755)?;
    changes.write(&paths.jailer, &jailer, 0o755)?;
    changes.write(&paths.kernel, &kernel.elf, 0o644)?;
    changes.write(&paths.initramfs, &initramfs, 0o644)?;
    changes.write(&paths.modules, &kernel.modules_disk, 0o644)?;
    let mut is_new_snapshotter = false;
    for (name, bytes) in PROGRAMS.into_iter().zip(programs) {
        let is_new = changes.write(&Path::new(BIN_DIR).join(name), &bytes, 0o755)?;
        is_new_snapshotter |= is_new && name == SNAPSHOTTER;
    }
    let replaced = Replaced {
        snapshotter: is_new_snapshotter,
        snapshotter_unit: changes.write(&unit_path(SNAPSHOTTER_UNIT), SNAPSHOTTER_UNIT_FILE, 0o644)?,
        shutdown_unit: changes.write(&unit_path(SHUTDOWN_UNIT), SHUTDOWN_UNIT_FILE, 0o644)?,
        containerd_config: containerd.configure(&config, changes)?,
    };
    if manage_services {
        restart_services(&replaced, changes)?;
    }
    Ok(())
}

/// Returns the path of one of Smolder's programs in the directory of the running one.
fn packaged_path(program: &str) -> Result<PathBuf> {
    Ok(env::current_exe()?.with_file_name(program))
}

fn read_program(program: &str) -> Result<Vec<u8>> {
    let path = packaged_path(program)?;
    fs::read(&path).with_context(|| {
        format!("cannot read {}: all of {PROGRAMS:?} must be in one directory", path.display())
    })
}

fn restart_services(replaced: &Replaced, changes: &mut HostChanges) -> Result<()> {
    // This unit must never be restarted, because stopping it pauses every sandbox.
    if replaced.shutdown_unit || !unit_is(SHUTDOWN_UNIT, "is-enabled") || !unit_is(SHUTDOWN_UNIT, "is-active")
    {
        changes.systemctl(&["enable", "--now", SHUTDOWN_UNIT])?;
    }
    let snapshotter_is = |query| unit_is(SNAPSHOTTER, query);
    if replaced.snapshotter_unit || !snapshotter_is("is-enabled") {
        changes.systemctl(&["enable", SNAPSHOTTER])?;
    }
    if replaced.snapshotter
        || replaced.snapshotter_unit
        || replaced.containerd_config
        || !snapshotter_is("is-active")
    {
        changes.systemctl(&["restart", SNAPSHOTTER])?;
    }
    // A restart of containerd does not disturb running containers.
    if replaced.containerd_config {
        changes.systemctl(&["restart", "containerd"])?;
    }
    Ok(())
}
