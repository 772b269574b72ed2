//! A sparse file with ext4 in it. The host formats it while it is new, and after that only ever copies its bytes.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use smolder_config::Upper;

/// A guest believes each of its drives to have this size.
pub const MAX_BYTES: u64 = 1 << 40;

pub fn create(path: &Path, bytes: u64) -> io::Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o600).open(path)?;
    file.set_len(bytes).map(|()| file)
}

pub fn mkfs() -> Command {
    let mut command = Command::new("mkfs.ext4");
    // containerd's own PATH may lack sbin.
    command.env("PATH", "/usr/local/sbin:/usr/sbin:/sbin:/usr/bin:/bin");
    command
}

fn format(path: &Path, options: &[&str]) -> io::Result<()> {
    let mut command = mkfs();
    command.args([
        "-qF",
        "-T",
        "default",
        "-b",
        "4096",
        "-m",
        "0",
        "-E",
        "nodiscard,lazy_itable_init=1,lazy_journal_init=1",
    ]);
    let ended = command.args(options).arg("--").arg(path).output();
    let ended = ended
        .map_err(|error| io::Error::other(format!("cannot run mkfs.ext4; install e2fsprogs: {error}")))?;
    if !ended.status.success() {
        return Err(io::Error::other(format!(
            "mkfs.ext4: {}",
            String::from_utf8_lossy(&ended.stderr).trim()
        )));
    }
    Ok(())
}

pub fn make_volume(path: &Path, bytes: u64) -> io::Result<()> {
    let file = create(path, bytes)?;
    format(path, &[]).and_then(|()| file.sync_all())
}

/// It does not outlast a crash of its guest, so it has no journal.
pub fn make_upper(path: &Path, upper: &Upper) -> io::Result<()> {
    create(path, upper.size.0)?;
    format(path, &["-O", "^has_journal", "-N", &upper.inodes.to_string()])
}

/// It is not durable until the result is synced.
pub fn copy(source: &Path, target: &Path) -> io::Result<File> {
    let (source, target) = (File::open(source)?, create(target, 0)?);
    smolder_sparse::copy(&source, &target).map(|()| target)
}
