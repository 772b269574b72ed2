//! `smolder install`. It gathers everything before it changes anything, and is safe to repeat.

mod firecracker;
mod initramfs;
mod kernel;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result};
use smolder_config::{Config, Paths};

pub use self::firecracker::{OLDEST_SUPPORTED, PINNED};
use self::kernel::Kernel;
use crate::containerd::Containerd;
use crate::system::{self, AGENT, BIN, Changes, PROGRAMS, SNAPSHOTTER, UNIT};

#[derive(clap::Args)]
pub struct Sources {
    /// A folder with `firecracker` and `jailer`, or the pinned release's archive [default: download that]
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
    /// A tree with the guest's kernel in boot/ and its modules in lib/modules/ [default: download Debian's]
    #[arg(long, value_name = "FOLDER")]
    kernel_root: Option<PathBuf>,
}

pub fn run(
    sources: &Sources,
    containerd: &Containerd,
    manage_services: bool,
    changes: &mut Changes,
) -> Result<()> {
    system::require_root()?;
    let config = Config::load()?;
    Containerd::version()?;
    let beside = |name: &str| Ok::<_, anyhow::Error>(env::current_exe()?.with_file_name(name));
    let read = |name: &str| {
        let path = beside(name)?;
        fs::read(&path).with_context(|| {
            format!("cannot read {}: all of {PROGRAMS:?} must lie in one folder", path.display())
        })
    };
    let programs = PROGRAMS.iter().map(|name| read(name)).collect::<Result<Vec<_>>>()?;
    let [firecracker, jailer] = firecracker::obtain(sources.firecracker.as_deref())?;
    let kernel = Kernel::obtain(sources.kernel_root.as_deref())?;
    let initramfs = initramfs::build(&beside(AGENT)?, &kernel.modules)?;

    let paths = Paths::default();
    changes.write(&paths.firecracker, &firecracker, 0o755)?;
    changes.write(&paths.jailer, &jailer, 0o755)?;
    changes.write(&paths.kernel, &kernel.elf, 0o644)?;
    changes.write(&paths.initramfs, &initramfs, 0o644)?;
    let mut new_snapshotter = false;
    for (name, bytes) in PROGRAMS.iter().zip(programs) {
        new_snapshotter |= changes.write(&Path::new(BIN).join(name), &bytes, 0o755)? && *name == SNAPSHOTTER;
    }
    let unit = include_bytes!("../../../deploy/smolder-snapshotter.service");
    let new_unit = changes.write(UNIT.as_ref(), unit, 0o644)?;
    let new_drop_in = containerd.configure(&config, changes)?;

    if manage_services {
        let is = |state| {
            system::output(std::process::Command::new("systemctl").args([state, SNAPSHOTTER])).is_ok()
        };
        if new_unit || !is("is-enabled") {
            changes.systemctl(&["enable", SNAPSHOTTER])?;
        }
        if new_snapshotter || new_unit || new_drop_in || !is("is-active") {
            changes.systemctl(&["restart", SNAPSHOTTER])?;
        }
        // Running containers do not notice.
        if new_drop_in {
            changes.systemctl(&["restart", "containerd"])?;
        }
    }
    Ok(())
}
