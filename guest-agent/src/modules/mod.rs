//! Loads the kernel's modules on demand, from a disk that holds all of them.
//!
//! When the kernel needs a module, it runs the agent's program under the name [`MODPROBE`]. That process is
//! independent of the agent, so the agent can need a module without deadlocking.

mod index;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, FileType, Mode, chmod, makedev, mknodat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};
use smolder_proto::MODULES_DIR;

use self::index::Index;
use crate::{boot, disks, kernel_limits, kmsg};

/// The path by which the kernel runs the agent's program to load a module.
pub const MODPROBE: &str = "/modprobe";

const MODULE_INIT_COMPRESSED_FILE: i32 = 4;
const LOOP_MAJOR: u32 = 7;
/// How many devices the `loop` module creates when it is loaded.
const LOOP_DEVICES: u32 = 8;
/// The devices that udev lets every user open.
const PUBLIC_DEVICES: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

/// Mounts the modules' disk, and has the kernel load modules from there.
pub fn enable(disk: u32) -> Result<()> {
    mount(disks::device_path(disk), MODULES_DIR, "erofs", MountFlags::RDONLY, None)
        .context("cannot mount the kernel's modules")?;
    // An operator who has configured another kernel, and not its modules, gets a guest that loads none.
    if !release_dir().exists() {
        return Ok(());
    }
    symlink(boot::AGENT_PROGRAM, MODPROBE)?;
    fs::write("/proc/sys/kernel/modprobe", MODPROBE)?;
    create_static_nodes().context("cannot create the modules' device nodes")
}

/// Loads the modules that have this name or alias. Returns false if none could be loaded.
pub fn load(name: &str) -> Result<bool> {
    let dir = release_dir();
    let index = Index::read(&dir)?;
    let files = index.files_for(name);
    // A driver for another kind of CPU fails to load, which is harmless, so a failure does not stop the later files.
    let mut has_loaded = false;
    for file in files {
        match load_file(&dir.join(file)) {
            Ok(()) => has_loaded = true,
            Err(error) => kmsg::note(&format!("cannot load {file}: {error}")),
        }
    }
    kernel_limits::raise_for_modules()?;
    Ok(has_loaded)
}

/// Loads the module in a file, unless the kernel already has it.
pub fn load_file(path: &Path) -> Result<()> {
    let file = File::open(path)?;
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0)?;
    let flags = if magic == *b"\x7fELF" { 0 } else { MODULE_INIT_COMPRESSED_FILE };
    match rustix::system::finit_module(file, c"", flags) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

fn release_dir() -> PathBuf {
    Path::new(MODULES_DIR).join(&*rustix::system::uname().release().to_string_lossy())
}

/// Creates the nodes of the devices whose modules are not loaded yet. Opening such a node loads its module.
fn create_static_nodes() -> Result<()> {
    let list = fs::read_to_string(release_dir().join("modules.devname"))?;
    for (name, kind, device) in list.lines().filter_map(parse_static_node) {
        create_node(name, kind, device)?;
    }
    for minor in 0..LOOP_DEVICES {
        create_node(&format!("loop{minor}"), FileType::BlockDevice, makedev(LOOP_MAJOR, minor))?;
    }
    for path in PUBLIC_DEVICES.into_iter().filter(|path| Path::new(path).exists()) {
        chmod(path, Mode::from_raw_mode(0o666))?;
    }
    Ok(())
}

/// Parses a line such as `tun net/tun c10:200`.
fn parse_static_node(line: &str) -> Option<(&str, FileType, u64)> {
    let (name, number) = line.split_once(' ')?.1.split_once(' ')?;
    let kind = if number.starts_with('b') { FileType::BlockDevice } else { FileType::CharacterDevice };
    let (major, minor) = number.get(1..)?.split_once(':')?;
    Some((name, kind, makedev(major.parse().ok()?, minor.parse().ok()?)))
}

fn create_node(name: &str, kind: FileType, device: u64) -> Result<()> {
    let path = Path::new("/dev").join(name);
    fs::create_dir_all(path.with_file_name(""))?;
    match mknodat(CWD, path, kind, Mode::RUSR | Mode::WUSR, device) {
        Ok(()) | Err(Errno::EXIST) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
