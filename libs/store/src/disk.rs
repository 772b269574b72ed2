//! Writable disks: sparse files that hold an ext4 filesystem.
//!
//! The host formats a disk while it is new. After a guest has written to it, the host never mounts
//! it, and only copies its bytes or reads one flag of its superblock.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use smolder_config::Upper;

use crate::error::StoreError;

/// The size of the largest disk. A guest believes each of its writable disks to have this size.
pub const MAX_BYTES: u64 = 1 << 40;

/// Creates an empty sparse file of this length, which only its owner can read. `path` must not exist.
pub fn create(path: &Path, bytes: u64) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(bytes)?;
    Ok(file)
}

/// Returns a command that runs a program such as `mkfs.ext4`, with no arguments yet.
pub fn mkfs_command(program: &str) -> Command {
    let mut command = Command::new(program);
    // A shim inherits containerd's PATH, which may lack the sbin directories.
    command.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin");
    command
}

/// Runs `program`, which comes with `package`, to make a filesystem at `path`.
pub(crate) fn run_mkfs(
    program: &'static str,
    package: &'static str,
    options: &[&str],
    path: &Path,
) -> io::Result<()> {
    let output = mkfs_command(program).args(options).arg("--").arg(path).output();
    let output = output.map_err(|cause| StoreError::MkfsMissing { program, package, cause })?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        return Err(StoreError::MkfsFailed(program, stderr.trim().into()).into());
    }
    Ok(())
}

/// Makes an ext4 filesystem in the file at `path`, with further `options` for `mkfs.ext4`.
pub(crate) fn format(path: &Path, options: &[&str]) -> io::Result<()> {
    let layout = ["-qF", "-T", "default", "-b", "4096", "-m", "0"];
    let laziness = ["-E", "nodiscard,lazy_itable_init=1,lazy_journal_init=1"];
    run_mkfs("mkfs.ext4", "e2fsprogs", &[&layout[..], &laziness, options].concat(), path)
}

/// Creates and formats the disk of a volume, durably.
pub fn make_volume(path: &Path, bytes: u64) -> io::Result<()> {
    let file = create(path, bytes)?;
    format(path, &[])?;
    file.sync_all()
}

/// Creates and formats the disk of an upper.
pub fn make_upper(path: &Path, upper: &Upper) -> io::Result<()> {
    create(path, upper.size.0)?;
    format(path, &["-N", &upper.inodes.to_string()])
}

/// Returns whether the superblock of the ext4 filesystem on a disk says that it has a journal.
pub fn has_journal(disk: &File) -> io::Result<bool> {
    /// Where the lowest byte of the superblock's `s_feature_compat` is on the disk.
    const COMPATIBLE_FEATURES_OFFSET: u64 = 1024 + 0x5c;
    const HAS_JOURNAL: u8 = 4;
    let mut features = [0];
    disk.read_exact_at(&mut features, COMPATIBLE_FEATURES_OFFSET)?;
    Ok(features[0] & HAS_JOURNAL != 0)
}

/// Copies a disk to the new file `target`. The copy is durable only when the returned file is synced.
pub fn copy(source: &Path, target: &Path) -> io::Result<File> {
    let source = File::open(source)?;
    let target = create(target, 0)?;
    smolder_sparse::copy(&source, &target)?;
    Ok(target)
}
