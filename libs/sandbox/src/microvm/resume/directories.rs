//! The directories on the node that end with a pod, and that a pod state therefore holds as archives: the emptyDirs that are not in
//! memory, and the `VOLUME`s of images.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Seek};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_confine::{Access, Fd};
use smolder_upper::archive;
use smolder_vm_snapshot::files::archive_name;
use smolder_vm_snapshot::pod_files::{FileSource, PodFiles, copy_archive};
use smolder_vm_snapshot::{PodState, SnapshotDir};

use crate::containers::Container;
use crate::error::{Context, Error, Result};
use crate::spec;
use crate::task::blocking;
use crate::vm::MAX_POD_SLOTS;

pub const MAX_EMPTY_DIRS: usize = 28;
pub const MAX_IMAGE_VOLUMES: usize = 6;
/// Each container may have a journal beside its volumes.
const MAX_CONTAINER_ARCHIVES: usize = (MAX_IMAGE_VOLUMES + 1) * MAX_POD_SLOTS as usize;
// One more archive may be the disk of the uppers.
const _: () = assert!(MAX_EMPTY_DIRS + MAX_CONTAINER_ARCHIVES < PodState::MAX_ARCHIVES as usize);

/// Where the files of one directory are, or those of a crashed container's upper.
#[derive(Clone)]
pub enum Contents {
    /// They are in this archive of the state that the pod came from. The open file stays readable after that state is removed.
    Archive {
        number: u32,
        file: Arc<File>,
    },
    Directory(PathBuf),
}

impl Contents {
    /// Opens an archive of `state`. This blocks.
    pub fn open(state: &SnapshotDir, number: u32) -> io::Result<Self> {
        Ok(Self::Archive { number, file: Arc::new(File::open(state.path(&archive_name(number)))?) })
    }

    /// Returns the archive's number and its file, unless the files are in a directory.
    pub fn archive(&self) -> Option<(u32, Arc<File>)> {
        match self {
            Self::Archive { number, file } => Some((*number, Arc::clone(file))),
            Self::Directory(_) => None,
        }
    }

    pub fn source(&self) -> FileSource {
        match self {
            Self::Archive { number, .. } => FileSource::Archive(*number),
            Self::Directory(dir) => FileSource::Directory(dir.clone()),
        }
    }

    /// Writes an archive's files into `dir` durably, because the archive may be deleted soon.
    async fn extract(&self, dir: &Path, existing: Existing) -> Result<()> {
        let Some((_, file)) = self.archive() else { return Ok(()) };
        let target = dir.to_owned();
        let extract = move || {
            (&*file).rewind()?;
            let arguments = (Fd::of(&file)?, Fd::open(&target)?, existing == Existing::Removed);
            smolder_confine::run(Access::WriteDirectories, arguments, |(file, dir, clears)| {
                if clears {
                    smolder_upper::remove_contents(&dir.path().join("."))?;
                }
                archive::extract(BufReader::new(File::from(file)), &dir.path())
            })?;
            io::Result::Ok(rustix::fs::syncfs(File::open(&target)?)?)
        };
        blocking(extract).await.context(format_args!("fill {}", dir.display()))
    }
}

/// What becomes of the files that a directory has before an archive is extracted into it.
#[derive(Clone, Copy, PartialEq)]
enum Existing {
    /// Kubelet makes the directories of subPaths in an emptyDir, and mounts them.
    Kept,
    /// containerd copies the image's files into a `VOLUME`, and the container may have deleted some of those.
    Removed,
}

/// The path of each `VOLUME` of a container's image, and its files.
#[derive(Clone)]
pub struct ImageVolumes(Vec<(PathBuf, Contents)>);

impl ImageVolumes {
    pub fn of(container: &Container) -> Self {
        let shares = container.shares.iter().map(|(_, share)| share);
        let volumes = shares.filter(|share| spec::pod::is_image_volume(&share.source));
        Self(
            volumes
                .map(|share| (share.destination.clone(), Contents::Directory(share.source.clone())))
                .collect(),
        )
    }

    /// Opens the archives with these paths and numbers in `state`. This blocks.
    pub fn load(archives: &[(PathBuf, u32)], state: &SnapshotDir) -> io::Result<Self> {
        if archives.len() > MAX_IMAGE_VOLUMES {
            return Err(io::Error::other("its record is damaged"));
        }
        let open = |(path, number): &(PathBuf, u32)| Ok((path.clone(), Contents::open(state, *number)?));
        archives.iter().map(open).collect::<io::Result<_>>().map(Self)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// Gives the volumes of a new container these files.
    pub async fn restore(&self, container: &Container) -> Result<()> {
        let targets = Self::of(container).0;
        for (path, contents) in &self.0 {
            let Some((_, Contents::Directory(dir))) = targets.iter().find(|(other, _)| other == path) else {
                return Err(Error::Invalid(format!(
                    "it has the image's VOLUME on {path:?}, and this pod has another volume there"
                )));
            };
            contents.extract(dir, Existing::Removed).await?;
        }
        Ok(())
    }

    /// Archives the volumes, and returns the path of each with the number of its archive.
    pub async fn save(&self, archives: &mut ArchiveWriter) -> Result<Vec<(PathBuf, u32)>> {
        let mut saved = Vec::new();
        for (path, contents) in &self.0 {
            saved.push((path.clone(), archives.add(contents.clone()).await?));
        }
        Ok(saved)
    }

    pub fn sources(&self) -> Vec<(PathBuf, FileSource)> {
        self.0.iter().map(|(path, contents)| (path.clone(), contents.source())).collect()
    }
}

/// Adds archives to a new pod state.
pub struct ArchiveWriter {
    files: PodFiles,
    state: SnapshotDir,
    count: u32,
}

impl ArchiveWriter {
    pub fn new(files: PodFiles, state: SnapshotDir) -> Self {
        Self { files, state, count: 0 }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    /// Writes an archive durably, and returns its number.
    pub async fn add(&mut self, contents: Contents) -> Result<u32> {
        let number = self.count;
        let path = self.state.path(&archive_name(number));
        let files = self.files.clone();
        let write = move || match contents {
            Contents::Archive { file, .. } => copy_archive(&file, &path),
            Contents::Directory(dir) => files.archive_directory(&dir, &path),
        };
        blocking(write).await.context("save one of the pod's directories")?;
        self.count += 1;
        Ok(number)
    }
}

/// A pod's emptyDirs.
#[derive(Clone, Default)]
pub struct EmptyDirs {
    /// The directory in which kubelet keeps them. Only the mounts of a container tell where that is.
    parent: Option<PathBuf>,
    /// The name and the path of each emptyDir on disk. The list is made when a container is created, because by the time of a save the
    /// emptyDirs have been moved out of kubelet's directory.
    on_disk: Vec<(String, PathBuf)>,
    /// The archives that have yet to be extracted, by the names of their emptyDirs.
    archives: Vec<(String, Contents)>,
}

impl EmptyDirs {
    /// Opens the archives of a pod state. This blocks.
    pub fn load(state: &PodState, files: &SnapshotDir) -> io::Result<Self> {
        let open = |(name, number): &(String, u32)| Ok((name.clone(), Contents::open(files, *number)?));
        Ok(Self {
            archives: state.empty_dirs.iter().map(open).collect::<io::Result<_>>()?,
            ..Self::default()
        })
    }

    /// Finds the emptyDirs of the pod with this UID by a new container's mounts, and gives them the files of the state.
    pub async fn restore(&mut self, container: &Container, pod_uid: Option<&str>) -> Result<()> {
        if self.parent.is_none() {
            self.parent = container
                .shares
                .iter()
                .find_map(|(_, share)| spec::pod::empty_dirs_beside(&share.source, pod_uid?));
        }
        if let Some(parent) = self.parent.clone() {
            self.on_disk =
                blocking(move || list_unmounted(&parent)).await.context("list the pod's emptyDirs")?;
        }
        for (name, contents) in &self.archives {
            let (_, dir) = self.on_disk.iter().find(|(other, _)| other == name).ok_or_else(|| {
                Error::Invalid(format!("it has the emptyDir {name:.100?} on disk, which this pod does not"))
            })?;
            contents.extract(dir, Existing::Kept).await?;
        }
        self.archives.clear();
        Ok(())
    }

    /// Archives the emptyDirs, and returns the name of each with the number of its archive.
    pub async fn save(&self, archives: &mut ArchiveWriter) -> Result<Vec<(String, u32)>> {
        let mut saved = Vec::new();
        for (name, dir) in self.on_disk.clone() {
            saved.push((name, archives.add(Contents::Directory(dir)).await?));
        }
        Ok(saved)
    }

    /// Returns the name of each emptyDir on disk, and where its files are.
    pub fn sources(&self) -> Vec<(String, FileSource)> {
        if self.archives.is_empty() {
            self.on_disk
                .iter()
                .map(|(name, dir)| (name.clone(), FileSource::Directory(dir.clone())))
                .collect()
        } else {
            self.archives.iter().map(|(name, contents)| (name.clone(), contents.source())).collect()
        }
    }

    /// Returns how many emptyDirs are on disk.
    pub fn count(&self) -> usize {
        self.on_disk.len()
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
