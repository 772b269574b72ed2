//! A container's root filesystem as the host has it.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::mount::MsFlags;
use serde::{Deserialize, Serialize};
use smolder_store::mount::unmount;

use crate::barrier::Barrier;
use smolder_store::mount_table::{MountTable, top_mount_type};

use crate::error::{Error, Result};

/// The options of a mount that are not for its filesystem, or that must not outlast the mount as `volatile` would.
const IGNORED_OPTIONS: [&str; 9] =
    ["rw", "ro", "nosuid", "nodev", "noexec", "noatime", "relatime", "volatile", "fsync=volatile"];

/// One mount of a container's root filesystem, as containerd describes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// The filesystem type, or `bind`.
    pub kind: String,
    /// What is mounted.
    pub source: String,
    /// Where it is mounted within the root filesystem. This is empty for the root itself.
    pub target: String,
    /// The mount options.
    pub options: Vec<String>,
}

/// Where a container's files are on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostRoot {
    access: Access,
    /// The lower directories of an overlay, lowest first. Any other root filesystem has none.
    lowers: Vec<PathBuf>,
    /// The upper directory of an overlay.
    upper: Option<PathBuf>,
    is_writable: bool,
    /// Whether a snapshotter made the tree by copying the image's files, as `native` does.
    is_copy: bool,
}

/// How the whole tree is reached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
enum Access {
    /// The tree is at this path.
    Directory(PathBuf),
    /// The tree must be mounted first.
    Mount(Mount),
    /// Docker keeps the tree mounted on `path` while the container runs. At other times, it must be mounted first.
    Docker { path: PathBuf, mount: Mount },
}

impl HostRoot {
    /// Describes the mounts that containerd passes for a task.
    pub fn of_mounts(mounts: &[Mount]) -> Result<Self> {
        let [mount] = mounts else { return Err(Error::Unsupported("a root filesystem of several mounts")) };
        let has = |wanted: &str| mount.options.iter().any(|option| option == wanted);
        if mount.kind == "bind" || has("bind") || has("rbind") {
            return Ok(Self { is_copy: true, ..Self::of_directory(mount.source.as_ref(), !has("ro"))? });
        }
        let access = Access::Mount(mount.clone());
        if mount.kind == "overlay" {
            return Ok(Self::of_overlay(access, &mount.options, "/".as_ref()));
        }
        let is_writable = !has("ro") && mount.kind != "erofs";
        Ok(Self { access, lowers: Vec::new(), upper: None, is_writable, is_copy: false })
    }

    /// Describes a plain directory, any of whose files may change from one task to the next.
    pub fn of_directory(path: &Path, is_writable: bool) -> Result<Self> {
        let path = path.canonicalize()?;
        if MountTable::read()?.has_mount_beneath(&path) {
            return Err(Error::Unsupported(
                "a root filesystem with other mounts inside it; give those as bind mounts",
            ));
        }
        let access = Access::Directory(path);
        Ok(Self { access, lowers: Vec::new(), upper: None, is_writable, is_copy: false })
    }

    /// Describes the directory on which Docker has mounted a container's files.
    pub fn of_docker(path: &Path) -> Result<Self> {
        let path = path.canonicalize()?;
        match MountTable::read()?.find(&path).filter(|mounted| mounted.fs_type == "overlay") {
            // If the options are long, Docker makes the paths relative to the directory that has all layers.
            Some(mounted) => {
                let layers = path.ancestors().nth(2).unwrap_or(&path).to_owned();
                let absolute = |option: &String| match option.split_once('=') {
                    Some((name @ ("upperdir" | "workdir"), dir)) => {
                        format!("{name}={}", layers.join(dir).display())
                    }
                    _ => option.clone(),
                };
                let options = mounted.options.iter().map(absolute).collect();
                let mount =
                    Mount { kind: mounted.fs_type, source: mounted.source, options, ..Mount::default() };
                Ok(Self::of_overlay(Access::Docker { path, mount }, &mounted.options, &layers))
            }
            None => Self::of_directory(&path, true),
        }
    }

    fn of_overlay(access: Access, options: &[String], base: &Path) -> Self {
        let values = |name| options.iter().filter_map(move |option| option.strip_prefix(name));
        let lowers = values("lowerdir=").flat_map(|list| list.split(':')).chain(values("lowerdir+="));
        let mut lowers: Vec<_> = lowers.map(|lower| base.join(lower)).collect();
        lowers.reverse();
        let upper = values("upperdir=").next().map(|upper| base.join(upper));
        Self { access, lowers, is_writable: upper.is_some(), upper, is_copy: false }
    }

    /// Returns whether the container's changes can be written back.
    pub fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub(crate) fn is_copy(&self) -> bool {
        self.is_copy
    }

    pub(crate) fn lowers(&self) -> &[PathBuf] {
        &self.lowers
    }

    /// Returns the directory that has the container's own files, and that is removed with the container. A filesystem
    /// on a block device has none.
    pub fn own_dir(&self) -> Option<&Path> {
        if self.lowers.is_empty() { self.path() } else { self.upper.as_deref() }
    }

    /// Returns the barrier that can keep other programs from reading the tree. Only a writable overlay has one.
    pub(crate) fn barrier(&self) -> Option<Barrier> {
        let (Access::Mount(mount) | Access::Docker { mount, .. }) = &self.access else { return None };
        let work = mount.options.iter().find_map(|option| option.strip_prefix("workdir="))?;
        Some(Barrier::new(self.upper.as_ref()?, work.as_ref()))
    }

    /// Returns the path at which the host has the whole tree, if there is one.
    pub fn path(&self) -> Option<&Path> {
        match &self.access {
            Access::Directory(path) | Access::Docker { path, .. } => Some(path),
            Access::Mount(_) => None,
        }
    }

    /// Opens the root directory of the whole tree, if the tree is at its path now. The result has none of the mounts inside the
    /// tree, so nothing that a guest names can lead to another of the host's filesystems.
    pub(crate) fn open_in_place(&self) -> io::Result<Option<File>> {
        let path = match &self.access {
            Access::Directory(path) => path,
            Access::Docker { path, .. } if top_mount_type(path)?.as_deref() == Some("overlay") => path,
            Access::Docker { .. } | Access::Mount(_) => return Ok(None),
        };
        smolder_confine::detach(&File::open(path)?).map(Some)
    }

    /// Opens the root directory of the whole tree. A mount that this makes lasts only as long as the result.
    pub(crate) fn open(&self) -> io::Result<File> {
        match (self.open_in_place()?, &self.access) {
            (Some(tree), _) => Ok(tree),
            (None, Access::Mount(mount) | Access::Docker { mount, .. }) => {
                // The directory is removed with `remove_dir`, which cannot delete anything if the unmount has failed.
                let mount_point = tempfile::tempdir_in("/run")?.keep();
                let root = self.mount(mount, &mount_point).and_then(|()| File::open(&mount_point));
                unmount(&mount_point).and(fs::remove_dir(&mount_point)).and(root)
            }
            (None, Access::Directory(_)) => unreachable!("a directory is always in place"),
        }
    }

    /// Opens the directory in which the host's writes appear: an overlay's upper, or else the whole tree.
    pub(crate) fn open_written_dir(&self) -> io::Result<File> {
        self.upper.as_ref().map_or_else(|| self.open(), File::open)
    }

    fn mount(&self, mount: &Mount, mount_point: &Path) -> io::Result<()> {
        // The options must fit in one page, so the lower directories are named by their descriptors.
        let lowers = self.lowers.iter().rev().map(File::open).collect::<io::Result<Vec<_>>>()?;
        let lower_paths: Vec<_> = lowers.iter().map(|lower| path_of(lower).display().to_string()).collect();
        let is_kept = |option: &&String| {
            !IGNORED_OPTIONS.contains(&option.as_str())
                && !option.starts_with("lowerdir")
                && !option.starts_with("X-")
        };
        let mut options: Vec<_> = mount.options.iter().filter(is_kept).cloned().collect();
        options.extend((!lowers.is_empty()).then(|| format!("lowerdir={}", lower_paths.join(":"))));
        let mut flags = MsFlags::MS_NODEV | MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC;
        flags.set(MsFlags::MS_RDONLY, !self.is_writable);
        let (source, kind) = (mount.source.as_str(), mount.kind.as_str());
        nix::mount::mount(Some(source), mount_point, Some(kind), flags, Some(options.join(",").as_str()))
            .map_err(|errno| {
                io::Error::new(io::Error::from(errno).kind(), format!("cannot mount {kind:?}: {errno}"))
            })
    }
}

/// Returns a path that names an open directory, even if a mount has covered it since.
pub(crate) fn path_of(dir: &File) -> PathBuf {
    format!("/proc/self/fd/{}", dir.as_raw_fd()).into()
}
