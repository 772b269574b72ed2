//! Finds out whether anything uses the files under `root`.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use smolder_config::Config;

use crate::mount_table::MountTable;

/// Returns whether a sandbox has a task, something is mounted under `root`, or another process has a file open there.
pub fn is_root_in_use(config: &Config) -> io::Result<bool> {
    let root = config.root.canonicalize()?;
    let has_task = entries(&config.control_sockets()).any(|namespace| entries(&namespace).next().is_some());
    let mut open_files = other_processes()
        .flat_map(|process| entries(&process.join("fd")).chain([process.join("cwd")]))
        .filter_map(|link| fs::read_link(link).ok());
    Ok(has_task
        || MountTable::read()?.has_mount_beneath(&root)
        || open_files.any(|path| path.starts_with(&root)))
}

/// Returns whether something under `root` is bind-mounted elsewhere, in any process's mount namespace.
pub fn has_bind_mounts(root: &Path) -> io::Result<bool> {
    let own = MountTable::read()?;
    let Some(origin) = own.origin_of(&root.canonicalize()?) else { return Ok(false) };
    let mut namespaces = HashSet::new();
    let others = other_processes()
        .filter(|process| {
            fs::read_link(process.join("ns/mnt")).is_ok_and(|namespace| namespaces.insert(namespace))
        })
        .filter_map(|process| MountTable::read_of(&process).ok());
    Ok(others.chain([own]).any(|table| table.has_mount_of_part(&origin)))
}

/// Returns the `/proc` directory of every process but this one.
fn other_processes() -> impl Iterator<Item = PathBuf> {
    let pid_of = |dir: &Path| dir.file_name()?.to_str()?.parse::<u32>().ok();
    entries("/proc".as_ref()).filter(move |dir| pid_of(dir).is_some_and(|pid| pid != std::process::id()))
}

/// Lists a directory. One that has gone, as that of a process can at any moment, counts as empty.
fn entries(dir: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}
