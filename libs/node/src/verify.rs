//! Checks every layer's blob and every image's disk against the digest that it was made with.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use smolder_config::Config;
use smolder_store::integrity::{self, Depth, Finding};
use smolder_store::layout::converted;
use smolder_store::layout::store::{BLOBS, IMAGE_DISK, IMAGES};

use crate::error::{Context, Error, Result};

/// The outcome for one file.
#[derive(Debug)]
pub struct FileCheck {
    /// The file's path.
    pub path: PathBuf,
    /// What the check found.
    pub state: FileState,
}

/// How a file compares with its recorded digest.
#[derive(Debug)]
pub enum FileState {
    /// The file matches its digest.
    Valid,
    /// The file does not match its digest.
    Changed,
    /// The file has no digest.
    Unrecorded,
    /// The file had no digest, and was given one.
    Recorded,
    /// The file could not be checked.
    Unreadable(Error),
}

impl FileState {
    /// Returns the word by which users know the state.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Valid => "sound",
            Self::Changed => "changed",
            Self::Unrecorded => "unrecorded",
            Self::Recorded => "recorded",
            Self::Unreadable(_) => "unreadable",
        }
    }
}

/// Checks all files, in order of their paths. With `record`, a file that has no digest gets one.
pub fn verify(config: &Config, record: bool) -> Result<Vec<FileCheck>> {
    let mut paths = Vec::new();
    let converted = Some(config.root.join(converted::ALL)).filter(|dir| dir.exists());
    for store in [config.root.clone()].into_iter().chain(converted) {
        paths.extend(image_files(&store).context(format_args!("cannot read {}", store.display()))?);
    }
    paths.sort();
    let mut checks = Vec::new();
    for path in paths {
        let state = match check(&path, record) {
            Ok(state) => state,
            // The file has been removed meanwhile, or is still being made.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            Err(error) => FileState::Unreadable(Error::from(error).context(path.display())),
        };
        checks.push(FileCheck { path, state });
    }
    Ok(checks)
}

fn image_files(root: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for blob in fs::read_dir(root.join(BLOBS))? {
        paths.push(blob?.path());
    }
    for image in fs::read_dir(root.join(IMAGES))? {
        paths.push(image?.path().join(IMAGE_DISK));
    }
    Ok(paths)
}

fn check(path: &Path, record: bool) -> io::Result<FileState> {
    let file = File::open(path)?;
    match integrity::check(&file, Depth::Whole)? {
        Finding::Valid => Ok(FileState::Valid),
        Finding::Changed => Ok(FileState::Changed),
        Finding::Unrecorded if record => record_digest(&file, path),
        Finding::Unrecorded => Ok(FileState::Unrecorded),
    }
}

fn record_digest(file: &File, path: &Path) -> io::Result<FileState> {
    integrity::record(file)?;
    integrity::enable_verity(path)?;
    file.sync_all()?;
    // A filesystem with no extended attributes keeps no digest.
    let is_recorded = integrity::check(file, Depth::Quick)? == Finding::Valid;
    Ok(if is_recorded { FileState::Recorded } else { FileState::Unrecorded })
}
