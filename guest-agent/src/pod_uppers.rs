//! The uppers of a pod's containers, if they are on disk. Each is a directory on the disk that the sandbox container has mounted.
//!
//! The disk outlasts a crash of a pod with `smolder.resume`. Such a pod gives each upper a *name*, which is a symbolic link, and the next
//! guest finds the upper by that name.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::Result;
use rustix::rand::{GetRandomFlags, getrandom};

use crate::fs_worker::{FsWorker, Reaper};
use crate::overlay::uppers_path;

const UPPER_PREFIX: &str = "pod-";
const NAMES: &str = "names";

/// One container's upper.
pub struct PodUpper {
    dir: String,
    /// Whether the upper is from an earlier guest, and its container has yet to start. If the container is removed instead, the upper
    /// waits for the next attempt.
    is_inherited: bool,
}

impl PodUpper {
    /// Opens the upper that has this name, or else creates an empty one.
    pub fn open(name: u64) -> Result<Self> {
        let link = link_path(name);
        if link.try_exists()? {
            return Ok(Self { dir: link.read_link()?.to_string_lossy().into(), is_inherited: true });
        }
        // The directory's name is random, because a link to a deleted upper must never lead to another container's upper.
        let mut random = [0; 8];
        getrandom(&mut random, GetRandomFlags::INSECURE)?;
        let dir = format!("{}/{UPPER_PREFIX}{:016x}", uppers_path(0), u64::from_ne_bytes(random));
        fs::create_dir(&dir)?;
        Ok(Self { dir, is_inherited: false })
    }

    pub fn path(&self) -> &str {
        &self.dir
    }

    /// Gives the upper a name, which another upper may have had. [`keep_only`] makes that durable.
    pub fn set_name(&self, name: u64) -> Result<()> {
        let link = link_path(name);
        // A container that goes on from a pod state has its name already, and its disk may have no room for a new link.
        if link.read_link().is_ok_and(|dir| dir == Path::new(&self.dir)) {
            return Ok(());
        }
        let temporary = link.with_extension("new");
        fs::create_dir_all(names_dir())?;
        let _ = fs::remove_file(&temporary);
        symlink(&self.dir, &temporary)?;
        Ok(fs::rename(temporary, link)?)
    }

    pub fn note_start(&mut self) {
        self.is_inherited = false;
    }

    /// Deletes the upper of a container that is being removed, unless the upper is inherited.
    pub fn remove(&self, reaper: &mut Reaper) -> Result<()> {
        if self.is_inherited { Ok(()) } else { remove_in_background(vec![self.dir.clone().into()], reaper) }
    }
}

/// Removes every name that is not in `names`, and deletes each upper that then has no name and is not in `mounted`.
pub fn keep_only(names: &[u64], mounted: &[&str], reaper: &mut Reaper) -> Result<()> {
    fs::create_dir_all(names_dir())?;
    let kept_links: BTreeSet<_> = names.iter().copied().map(link_path).collect();
    let mut kept_dirs: BTreeSet<_> = mounted.iter().map(PathBuf::from).collect();
    for link in entries(&names_dir())? {
        if kept_links.contains(&link) {
            kept_dirs.insert(link.read_link()?);
        } else {
            fs::remove_file(link)?;
        }
    }
    File::open(names_dir())?.sync_all()?;

    let is_upper = |dir: &Path| {
        dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(UPPER_PREFIX.as_bytes()))
    };
    let mut unused = entries(uppers_path(0).as_ref())?;
    unused.retain(|dir| is_upper(dir) && !kept_dirs.contains(dir));
    if unused.is_empty() { Ok(()) } else { remove_in_background(unused, reaper) }
}

/// Removing a large tree from a disk takes too long for the agent itself, so a worker does it.
fn remove_in_background(dirs: Vec<PathBuf>, reaper: &mut Reaper) -> Result<()> {
    let remove = |_| {
        for dir in dirs {
            // After the rename, no name leads to a half-deleted upper. The rename fails if another worker has already renamed the directory.
            let removed = dir.with_extension("removed");
            let _ = fs::rename(dir, &removed).and_then(|()| smolder_upper::remove_tree(&removed));
        }
        Ok(())
    };
    reaper.retire(Some(FsWorker::spawn(&[], remove)?));
    Ok(())
}

fn names_dir() -> PathBuf {
    Path::new(&uppers_path(0)).join(NAMES)
}

fn link_path(name: u64) -> PathBuf {
    names_dir().join(format!("{name:016x}"))
}

fn entries(dir: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect()
}
