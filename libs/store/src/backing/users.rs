//! Finds out whether anything uses the files under `root`.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use smolder_config::Config;

use crate::mount_table::MountTable;

/// Returns whether a sandbox has a task, something is mounted under `root`, or another process has a file open there.
pub fn is_root_in_use(config: &Config) -> io::Result<bool> {
    let root = config.root.canonicalize()?;
    let has_task = entries(&config.control_sockets()).any(|namespace| entries(&namespace).next().is_some());
    let own = Path::new("/proc").join(std::process::id().to_string());
    let is_other_process = |dir: &PathBuf| {
        *dir != own && dir.file_name().is_some_and(|name| name.to_string_lossy().parse::<u32>().is_ok())
    };
    let mut open_files = entries("/proc".as_ref())
        .filter(is_other_process)
        .flat_map(|process| entries(&process.join("fd")).chain([process.join("cwd")]))
        .filter_map(|link| fs::read_link(link).ok());
    Ok(has_task
        || MountTable::read()?.has_mount_beneath(&root)
        || open_files.any(|path| path.starts_with(&root)))
}

/// Lists a directory. One that has gone, as that of a process can at any moment, counts as empty.
fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
