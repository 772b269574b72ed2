//! The directories on the node that end with a pod, and that a pod state therefore holds as archives: the emptyDirs that are not in
//! memory, and the `VOLUME`s of images.

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_confine::{Access, Fd};
use smolder_upper::archive;
use smolder_vm_snapshot::files::archive_name;
use smolder_vm_snapshot::memory::PAGE;
use smolder_vm_snapshot::{PodState, SnapshotDir};

use crate::containers::Container;
use crate::error::{Context, Error, Result};
use crate::spec;
use crate::task::blocking;

/// Where the files of one directory are.
#[derive(Clone)]
pub enum Contents {
    /// They are in this archive of the state that the pod came from. The open file stays readable after that state is removed.
    Archive(Arc<File>),
    Directory(PathBuf),
}

impl Contents {
    /// Opens an archive of `state`. This blocks.
    pub fn open(state: &SnapshotDir, number: u32) -> io::Result<Self> {
        Ok(Self::Archive(Arc::new(File::open(state.path(&archive_name(number)))?)))
    }

    /// Writes an archive's files into `dir`.
    pub async fn extract(&self, dir: &Path) -> Result<()> {
        let Self::Archive(file) = self.clone() else { return Ok(()) };
        let target = dir.to_owned();
        let extract = move || {
            (&*file).rewind()?;
            smolder_confine::run(
                Access::WriteDirectories,
                (Fd::of(&file)?, Fd::open(&target)?),
                |(file, dir)| archive::extract(BufReader::new(File::from(file)), &dir.path()),
            )
        };
        blocking(extract).await.context(format_args!("fill {}", dir.display()))
    }

    fn write_archive(self, path: &Path) -> io::Result<()> {
        let mut output = File::create_new(path)?;
        match self {
            Self::Archive(file) => {
                (&*file).rewind()?;
                io::copy(&mut &*file, &mut output)?;
            }
            Self::Directory(dir) => {
                smolder_confine::run(
                    Access::ReadDirectories,
                    (Fd::open(&dir)?, Fd::of(&output)?),
                    |(dir, output)| archive::write(&dir.path(), BufWriter::new(File::from(output))),
                )?;
            }
        }
        // An export holds files in whole pages.
        output.set_len(output.metadata()?.len().next_multiple_of(PAGE))?;
        output.sync_all()
    }
}

/// Adds archives to a new pod state.
pub struct ArchiveWriter {
    state: SnapshotDir,
    count: u32,
}

impl ArchiveWriter {
    pub fn new(state: SnapshotDir) -> Self {
        Self { state, count: 0 }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// Writes an archive durably, and returns its number.
    pub async fn add(&mut self, contents: Contents) -> Result<u32> {
        let number = self.count;
        let path = self.state.path(&archive_name(number));
        blocking(move || contents.write_archive(&path)).await.context("save one of the pod's directories")?;
        self.count += 1;
        Ok(number)
    }
}

/// A pod's emptyDirs.
#[derive(Clone, Default)]
pub struct EmptyDirs {
    /// The directory in which kubelet keeps them. Only the mounts of a container tell where that is.
    parent: Option<PathBuf>,
    /// The archives that have yet to be extracted, by the names of their emptyDirs.
    archives: Vec<(String, Contents)>,
}

impl EmptyDirs {
    /// Opens the archives of a pod state. This blocks.
    pub fn load(state: &PodState, files: &SnapshotDir) -> io::Result<Self> {
        let open = |(name, number): &(String, u32)| Ok((name.clone(), Contents::open(files, *number)?));
        Ok(Self { parent: None, archives: state.empty_dirs.iter().map(open).collect::<io::Result<_>>()? })
    }

    /// Finds the emptyDirs of the pod with this UID by a new container's mounts, and gives them the files of the state.
    pub async fn restore(&mut self, container: &Container, pod_uid: Option<&str>) -> Result<()> {
        if self.parent.is_none() {
            self.parent = container
                .shares
                .iter()
                .find_map(|(_, share)| spec::pod::empty_dirs_beside(&share.source, pod_uid?));
        }
        if self.archives.is_empty() {
            return Ok(());
        }
        let present = self.list().await?;
        for (name, contents) in &self.archives {
            let (_, dir) = present.iter().find(|(other, _)| other == name).ok_or_else(|| {
                Error::Invalid(format!("it has the emptyDir {name:.100?} on disk, which this pod does not"))
            })?;
            contents.extract(dir).await?;
        }
        self.archives.clear();
        Ok(())
    }

    /// Archives the emptyDirs, and returns the name of each with the number of its archive.
    pub async fn save(&self, archives: &mut ArchiveWriter) -> Result<Vec<(String, u32)>> {
        let mut saved = Vec::new();
        for (name, dir) in self.list().await? {
            saved.push((name, archives.add(Contents::Directory(dir)).await?));
        }
        Ok(saved)
    }

    /// Returns the name and the path of each emptyDir on disk.
    pub async fn list(&self) -> Result<Vec<(String, PathBuf)>> {
        let Some(parent) = self.parent.clone() else { return Ok(Vec::new()) };
        blocking(move || list_unmounted(&parent)).await.context("list the pod's emptyDirs")
    }
}

/// Lists the entries of `parent` that are not mount points. An emptyDir in memory is a mount point, and its files are in the guest.
fn list_unmounted(parent: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let device = match parent.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        metadata => metadata?.dev(),
    };
    let mut dirs = Vec::new();
    for entry in fs::read_dir(parent)? {
        let entry = entry?;
        if entry.metadata()?.dev() == device {
            dirs.push((entry.file_name().to_string_lossy().into(), entry.path()));
        }
    }
    Ok(dirs)
}
