//! What the node keeps of a running pod's files, so that a crash of the pod leaves a [files-only state](crate::state_record).
//!
//! | Entry | Holds |
//! |---|---|
//! | `list.json` | The [`FileList`] |
//! | `journal-KEY/` | The journal of one container's upper. The key is a digest of the container's name |
//! | `upper.ext4` | With `smolder.upper=disk`, a link to the disk that has all the uppers |
//! | `diskN` | A link to the image disk of a container in the pod's last state, in case its digest is needed |
//! | The archives | Links to those archives of the pod's last state that the pod has yet to extract |
//!
//! The emptyDirs and the `VOLUME`s are on the node's disk already, so the list only names them. After a crash they are
//! [moved](crate::moved_dirs), and then archived.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smolder_confine::{Access, Fd};
use smolder_store::layout::snapshot::{JOURNAL, UPPER_DISK};
use smolder_store::time::now_millis;
use smolder_store::{disk, ignore_not_found, sync_dirs, write_atomically};

use crate::archive::disk_sha256;
use crate::files::{SnapshotDir, archive_name};
use crate::memory::PAGE;
use crate::moved_dirs::MovedDirs;
use crate::pod_state::{CrashedContainer, PodState};
use crate::record::Image;
use crate::state_record::FilesRecord;
use crate::store::entries;

const LIST: &str = "list.json";

#[derive(Default, Serialize, Deserialize)]
enum Format {
    #[default]
    #[serde(rename = "smolder-pod-files-1")]
    V1,
}

/// Says where each of a pod's containers and directories has its files.
#[derive(Serialize, Deserialize)]
pub struct FileList {
    format: Format,
    sandbox: String,
    containers: Vec<ListedContainer>,
    empty_dirs: Vec<(String, FileSource)>,
}

/// One container in a [`FileList`]. The fields that it shares with [`CrashedContainer`] are documented there.
#[derive(Serialize, Deserialize)]
#[expect(missing_docs)]
pub struct ListedContainer {
    pub name: String,
    pub image: Image,
    pub disk_sha256: Option<String>,
    /// The image disk, if its digest is needed and is not known yet.
    pub disk: Option<PathBuf>,
    /// If this is `None`, the journal is in [`PodFiles::journal_dir`].
    pub journal: Option<u32>,
    pub image_volumes: Vec<(PathBuf, FileSource)>,
}

/// Where the files of one of a pod's directories are.
#[derive(Serialize, Deserialize)]
pub enum FileSource {
    /// They are in the archive with this number.
    Archive(u32),
    /// They are in this directory of the node.
    Directory(PathBuf),
}

impl FileList {
    /// Makes the list of the pod whose sandbox has the ID `sandbox`.
    pub fn new(
        sandbox: String,
        containers: Vec<ListedContainer>,
        empty_dirs: Vec<(String, FileSource)>,
    ) -> Self {
        Self { format: Format::V1, sandbox, containers, empty_dirs }
    }

    fn sources(&self) -> impl Iterator<Item = &FileSource> {
        let volumes = self.containers.iter().flat_map(|container| &container.image_volumes);
        volumes.map(|(_, source)| source).chain(self.empty_dirs.iter().map(|(_, source)| source))
    }

    fn archives(&self) -> BTreeSet<u32> {
        let of_directories = self.sources().filter_map(|source| match source {
            FileSource::Archive(number) => Some(*number),
            FileSource::Directory(_) => None,
        });
        of_directories.chain(self.containers.iter().filter_map(|container| container.journal)).collect()
    }

    fn directories(&self) -> Vec<&Path> {
        self.sources().filter_map(FileSource::directory).collect()
    }
}

impl FileSource {
    fn directory(&self) -> Option<&Path> {
        match self {
            Self::Archive(_) => None,
            Self::Directory(dir) => Some(dir),
        }
    }
}

/// The directory that the module's documentation describes.
#[derive(Clone)]
pub struct PodFiles {
    pub(crate) dir: PathBuf,
    pub(crate) moved: MovedDirs,
}

impl PodFiles {
    /// Empties the directory for a new pod, except for the journals of the containers `kept`.
    pub fn reset(&self, kept: &[String]) -> io::Result<()> {
        fs::create_dir_all(&self.dir)?;
        let kept_dirs: Vec<_> = kept.iter().map(|name| self.journal_dir(name)).collect();
        for path in entries(&self.dir)?.iter().filter(|path| !kept_dirs.contains(path)) {
            if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
        }
        kept_dirs.iter().try_for_each(fs::create_dir_all)
    }

    /// Links the archives of the state that the pod continues, so that they outlast the state.
    pub fn link_archives(&self, state: &SnapshotDir, count: u32) -> io::Result<()> {
        (0..count)
            .map(archive_name)
            .try_for_each(|name| fs::hard_link(state.path(&name), self.dir.join(name)))
    }

    /// Links the image disk of the state's container with this number.
    pub fn link_disk(&self, state: &SnapshotDir, container: u32) -> io::Result<()> {
        fs::hard_link(state.image_disk(container), self.linked_disk(container))
    }

    /// Returns the path of the link that [`Self::link_disk`] makes.
    pub fn linked_disk(&self, container: u32) -> PathBuf {
        self.dir.join(format!("disk{container}"))
    }

    /// Returns the directory's path.
    pub fn path(&self) -> &Path {
        &self.dir
    }

    /// Durably copies the archive of a files-only state that is the disk of its uppers, and returns the disk's size.
    pub fn copy_upper_disk(&self, state: &SnapshotDir, archive: u32) -> io::Result<u64> {
        let copy = disk::copy(&state.path(&archive_name(archive)), &self.dir.join(UPPER_DISK))?;
        copy.sync_all()?;
        Ok(copy.metadata()?.len())
    }

    pub(crate) fn remove_upper_disk(&self) -> io::Result<()> {
        ignore_not_found(fs::remove_file(self.dir.join(UPPER_DISK)))
    }

    /// Returns the directory of a container's journal.
    pub fn journal_dir(&self, container: &str) -> PathBuf {
        self.dir.join(format!("journal-{:.32}", hex::encode(Sha256::digest(container))))
    }

    /// Durably gives a container a copy of the journal in `source`, or else no journal.
    pub fn replace_journal(&self, container: &str, source: Option<&File>) -> io::Result<()> {
        self.remove_journal(container)?;
        let dir = self.journal_dir(container);
        fs::create_dir(&dir)?;
        if let Some(source) = source {
            copy_archive(source, &dir.join(JOURNAL))?;
        }
        sync_dirs(&dir, 2)
    }

    /// Removes a container's journal, if it has one.
    pub fn remove_journal(&self, container: &str) -> io::Result<()> {
        ignore_not_found(fs::remove_dir_all(self.journal_dir(container)))
    }

    /// Replaces the list durably, and removes the archives and the moved directories that it does not name.
    pub fn write_list(&self, list: &FileList) -> io::Result<()> {
        let directories = list.directories();
        directories.iter().try_for_each(|dir| self.moved.register(dir))?;
        write_atomically(&self.dir.join(LIST), &serde_json::to_vec(list)?)?;
        sync_dirs(&self.dir, 4)?;
        let listed = list.archives();
        let unlisted = (0..PodState::MAX_ARCHIVES).filter(|number| !listed.contains(number));
        // The new list is already in effect, so nothing may fail from here on. The next call tries these removals again.
        unlisted.map(archive_name).for_each(|name| drop(fs::remove_file(self.dir.join(name))));
        let _ = self.moved.retain(&directories);
        Ok(())
    }

    /// Moves all the directories in the list to where kubelet and containerd do not delete them. The pod must be ending.
    pub fn move_directories(&self) -> io::Result<()> {
        if self.has_list() { self.moved.move_all(&self.read_list()?.directories()) } else { Ok(()) }
    }

    /// Does what [`Self::move_directories`] does, for only the `VOLUME`s of a container that is ending.
    pub fn move_image_volumes(&self, volumes: &[(PathBuf, FileSource)]) -> io::Result<()> {
        self.moved.move_all(&volumes.iter().filter_map(|(_, source)| source.directory()).collect::<Vec<_>>())
    }

    /// Durably writes the archive of one of the pod's directories to the new file `target`. The directory may have been moved.
    pub fn archive_directory(&self, dir: &Path, target: &Path) -> io::Result<()> {
        let output = File::create_new(target)?;
        let arguments = (Fd::open(&self.moved.locate(dir)?)?, Fd::of(&output)?);
        smolder_confine::run(Access::ReadDirectories, arguments, |(dir, output)| {
            smolder_upper::archive::write(&dir.path(), BufWriter::new(File::from(output)))
        })?;
        finish_archive(&output)
    }

    fn read_list(&self) -> io::Result<FileList> {
        Ok(serde_json::from_slice(&fs::read(self.dir.join(LIST))?)?)
    }

    pub(crate) fn has_list(&self) -> bool {
        self.dir.join(LIST).exists()
    }

    /// Fills the empty directory `state` with a files-only state. Returns false if the pod has no files to keep.
    pub(crate) fn write_state(&self, state: &SnapshotDir) -> io::Result<bool> {
        let list = self.read_list()?;
        let mut writer = StateWriter { files: self, state, record: FilesRecord::default() };
        writer.record.sandbox = list.sandbox;
        // The state's age is counted from now, however long ago the pod last wrote to its files.
        writer.record.unix_millis = now_millis();
        list.containers.into_iter().try_for_each(|container| writer.add_container(container))?;
        writer.add_upper_disk()?;
        for (name, source) in list.empty_dirs {
            let archive = writer.add_directory(source, &name)?;
            writer.record.pod.empty_dirs.extend(archive.map(|number| (name, number)));
        }
        let pod = &writer.record.pod;
        writer.record.write(&state.0)?;
        Ok(!pod.crashed_containers.is_empty() || !pod.empty_dirs.is_empty())
    }
}

/// Builds a files-only state.
struct StateWriter<'a> {
    files: &'a PodFiles,
    state: &'a SnapshotDir,
    record: FilesRecord,
}

impl StateWriter<'_> {
    fn add_container(&mut self, container: ListedContainer) -> io::Result<()> {
        let ListedContainer { name, image, disk_sha256: known_sha256, disk, journal, .. } = container;
        let journal = match journal {
            Some(number) => self.files.dir.join(archive_name(number)),
            None => self.files.journal_dir(&name).join(JOURNAL),
        };
        let journal = journal.try_exists()?.then(|| self.add_link(&journal)).transpose()?;
        let mut image_volumes = Vec::new();
        for (path, source) in container.image_volumes {
            let archive = self.add_directory(source, &format!("{name}:{}", path.display()))?;
            image_volumes.extend(archive.map(|number| (path, number)));
        }
        let disk = disk.and_then(|disk| File::open(disk).ok());
        let disk_sha256 = disk.as_ref().map(disk_sha256).transpose()?.or(known_sha256);
        self.record.pod.crashed_containers.push(CrashedContainer {
            name,
            image,
            disk_sha256,
            journal,
            image_volumes,
        });
        Ok(())
    }

    fn add_upper_disk(&mut self) -> io::Result<()> {
        let disk = self.files.dir.join(UPPER_DISK);
        if !self.record.pod.crashed_containers.is_empty() && disk.try_exists()? {
            self.record.pod.upper_disk = Some(self.add_link(&disk)?);
        }
        Ok(())
    }

    /// Adds a journal or a disk without copying it.
    fn add_link(&mut self, path: &Path) -> io::Result<u32> {
        // The crash may have cut a journal's commit short in the middle of a page.
        finish_archive(&File::options().write(true).open(path)?)?;
        self.add_archive(|target| fs::hard_link(path, target))
    }

    /// Returns the number of the directory's archive, or `None` if the directory has been deleted.
    fn add_directory(&mut self, source: FileSource, name: &str) -> io::Result<Option<u32>> {
        match source {
            FileSource::Archive(number) => {
                let path = self.files.dir.join(archive_name(number));
                self.add_archive(|target| fs::hard_link(path, target)).map(Some)
            }
            FileSource::Directory(dir) => {
                let files = self.files;
                let exists = files.moved.locate(&dir)?.try_exists()?;
                if !exists || files.moved.may_be_partial(&dir) {
                    self.record.lost_directories.push(name.into());
                }
                exists.then(|| self.add_archive(|target| files.archive_directory(&dir, target))).transpose()
            }
        }
    }

    fn add_archive(&mut self, create: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<u32> {
        let number = self.record.pod.archives;
        create(&self.state.path(&archive_name(number)))?;
        self.record.pod.archives += 1;
        Ok(number)
    }
}

/// Durably copies an archive to the new file `target`.
pub fn copy_archive(mut source: &File, target: &Path) -> io::Result<()> {
    let mut output = File::create_new(target)?;
    source.rewind()?;
    io::copy(&mut source, &mut output)?;
    finish_archive(&output)
}

/// Pads an archive to whole pages, in which an export holds its files, and syncs it.
fn finish_archive(archive: &File) -> io::Result<()> {
    archive.set_len(archive.metadata()?.len().next_multiple_of(PAGE))?;
    archive.sync_all()
}
