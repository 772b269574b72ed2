//! The programs and the guest's files that `install` copies to a host.
//!
//! A *bundle* is a directory with all of them. The `smolder` in a bundle installs with no network and no other tool.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use smolder_config::Paths;

use super::kernel::Kernel;
use super::{firecracker, initramfs};
use crate::installation::{GUEST_AGENT, PROGRAMS};
use crate::system::{HostChanges, read};

/// The directory in a bundle that has Firecracker and the guest's files.
const BUNDLE_HOME: &str = "lib";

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

pub struct Payload {
    /// The contents of each of [`PROGRAMS`].
    programs: Vec<Vec<u8>>,
    firecracker: Vec<u8>,
    jailer: Vec<u8>,
    kernel: Vec<u8>,
    initramfs: Vec<u8>,
    modules: Vec<u8>,
}

impl Payload {
    /// Reads the programs beside the running one. The other files come from `sources`, or else from the bundle that
    /// this program is in, or else from the network.
    pub fn gather(sources: &Sources) -> Result<Self> {
        let own_dir = env::current_exe()?.with_file_name("");
        let programs = PROGRAMS.iter().map(|name| read(&own_dir.join(name))).collect::<Result<_>>();
        let programs = programs.with_context(|| format!("all of {PROGRAMS:?} must be in one directory"))?;
        let bundle = Some(own_dir.join(BUNDLE_HOME)).filter(|home| Paths::in_dir(home).kernel.exists());
        let [firecracker, jailer] =
            firecracker::obtain(sources.firecracker.as_deref().or(bundle.as_deref()))?;
        let (kernel, initramfs, modules) = match bundle.filter(|_| sources.kernel_root.is_none()) {
            Some(home) => {
                let paths = Paths::in_dir(&home);
                (read(&paths.kernel)?, read(&paths.initramfs)?, read(&paths.modules)?)
            }
            None => {
                let kernel = Kernel::obtain(sources.kernel_root.as_deref())?;
                let initramfs = initramfs::build(&own_dir.join(GUEST_AGENT), &kernel.boot_modules)?;
                (kernel.elf, initramfs, kernel.modules_disk)
            }
        };
        Ok(Self { programs, firecracker, jailer, kernel, initramfs, modules })
    }

    /// Writes the programs to `bin` and the other files to `home`. Returns the paths of the files that have changed.
    pub fn write(&self, bin: &Path, home: &Path, changes: &mut HostChanges) -> Result<Vec<PathBuf>> {
        let paths = Paths::in_dir(home);
        let files = [
            (paths.firecracker, &self.firecracker, 0o755),
            (paths.jailer, &self.jailer, 0o755),
            (paths.kernel, &self.kernel, 0o644),
            (paths.initramfs, &self.initramfs, 0o644),
            (paths.modules, &self.modules, 0o644),
        ];
        let programs =
            PROGRAMS.iter().zip(&self.programs).map(|(name, bytes)| (bin.join(name), bytes, 0o755));
        let mut written = Vec::new();
        for (path, bytes, mode) in files.into_iter().chain(programs) {
            if changes.write(&path, bytes, mode)? {
                written.push(path);
            }
        }
        Ok(written)
    }
}

/// Makes a bundle in `directory`. This needs neither root nor a host on which Smolder could run.
pub fn write_bundle(sources: &Sources, directory: &Path, changes: &mut HostChanges) -> Result<()> {
    Payload::gather(sources)?.write(directory, &directory.join(BUNDLE_HOME), changes).map(drop)
}
