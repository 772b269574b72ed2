//! The checkpoints of one containerd namespace: `checkpoints/NAMESPACE/NAME`. Each appears and
//! goes by one rename, so a crash leaves it whole or absent.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, RenameFlags, renameat_with};
use smolder_config::{Config, Size};
use smolder_sparse::UsageCounter;

use crate::checkpoint::RECORD;
use crate::files::DISK;
use crate::{Checkpoint, Record, SnapshotDir, ignore_not_found, random_id};

/// Begins the name of a folder that is on its way in or out.
const PASSING: &str = ".passing-";

/// A pod's checkpoint belongs to its Kubernetes namespace, and is written `NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub kubernetes: Option<String>,
    word: String,
}

#[derive(Clone)]
pub struct CheckpointStore {
    folder: PathBuf,
    ceiling: Option<Size>,
}

impl Name {
    pub fn parse(text: &str) -> io::Result<Self> {
        let (kubernetes, word) =
            text.split_once('/').map_or((None, text), |(first, last)| (Some(first), last));
        let is_word = |word: &str| {
            word.len() <= 100
                && word.starts_with(|first: char| first.is_ascii_alphanumeric())
                && word
                    .chars()
                    .all(|character| character.is_ascii_alphanumeric() || "_.-".contains(character))
        };
        if !is_word(word) || !kubernetes.is_none_or(is_word) {
            let rule =
                "up to 100 letters, digits, dots, dashes and underscores, beginning with a letter or digit";
            let message = format!("{text:.120?} cannot name a checkpoint: use {rule}");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        Ok(Self { kubernetes: kubernetes.map(Into::into), word: word.into() })
    }

    /// For a sandbox in this Kubernetes namespace or in none, which can name no other's.
    pub fn within(kubernetes: Option<&str>, text: &str) -> io::Result<Self> {
        let name = Self::parse(text)?;
        match (kubernetes, name.kubernetes.as_deref()) {
            (Some(own), None) => Self::parse(&format!("{own}/{text}")),
            (own, named) if own == named => Ok(name),
            _ => Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("the checkpoint {name} is not of this sandbox's Kubernetes namespace"),
            )),
        }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kubernetes.iter().try_for_each(|namespace| write!(f, "{namespace}/"))?;
        f.write_str(&self.word)
    }
}

/// What is missing has nothing in it.
fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        read => read?.map(|entry| Ok(entry?.path())).collect(),
    }
}

/// All but the image's disks, which are the snapshotter's.
fn contents(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut files = entries(folder)?;
    files.retain(|file| !file.file_name().unwrap_or_default().to_string_lossy().starts_with(DISK));
    Ok(files)
}

fn disk_usage(files: &[PathBuf], tally: &mut UsageCounter) -> io::Result<u64> {
    // One that does not open has been removed meanwhile.
    files.iter().filter_map(|file| File::open(file).ok()).map(|file| tally.add(&file)).sum()
}

fn taken(name: &Name) -> io::Error {
    let message = format!("there is already a checkpoint {name}; choose another name, or forget that one");
    io::Error::new(ErrorKind::AlreadyExists, message)
}

impl CheckpointStore {
    /// `namespace` must be one component of a path.
    pub fn new(config: &Config, namespace: &str) -> Self {
        Self { folder: config.checkpoints().join(namespace), ceiling: config.limits.checkpoints }
    }

    fn path(&self, name: &Name) -> PathBuf {
        self.folder.join(name.to_string().replace('/', "+"))
    }

    fn passing(&self) -> PathBuf {
        self.folder.join(format!("{PASSING}{}", random_id()))
    }

    /// Oldest first, after those whose records cannot be read.
    pub fn list(&self) -> io::Result<Vec<(Name, io::Result<Record>)>> {
        let read = |folder: PathBuf| {
            let name = Name::parse(&folder.file_name()?.to_str()?.replace('+', "/")).ok()?;
            let record = SnapshotDir(folder.clone()).parse::<Record>(RECORD);
            (record.is_ok() || folder.exists()).then_some((name, record))
        };
        let mut all: Vec<_> = entries(&self.folder)?.into_iter().filter_map(read).collect();
        all.sort_by_cached_key(|(name, record)| {
            (record.as_ref().ok().map(|r| r.origin.unix_millis), name.clone())
        });
        Ok(all)
    }

    /// The disk space that it adds to what `tally` has counted.
    pub fn disk_usage(&self, name: &Name, tally: &mut UsageCounter) -> io::Result<u64> {
        disk_usage(&contents(&self.path(name))?, tally)
    }

    /// Opens a checkpoint for reading. Any number of readers may have it open at once.
    pub fn open(&self, name: &Name) -> io::Result<Checkpoint> {
        Checkpoint::open(self.path(name)).map_err(|error| self.explain_not_found(name, error))
    }

    fn explain_not_found(&self, name: &Name, error: io::Error) -> io::Error {
        match error.kind() {
            ErrorKind::NotFound => {
                let namespace = self.folder.file_name().unwrap_or_default();
                let message =
                    format!("there is no checkpoint {name} in namespace {namespace:?}; see `smolder log`");
                io::Error::new(ErrorKind::NotFound, message)
            }
            _ => error,
        }
    }

    /// Refuses a name that is taken, before any work is done for it.
    pub fn check_free(&self, name: &Name) -> io::Result<()> {
        if self.path(name).exists() { Err(taken(name)) } else { Ok(()) }
    }

    /// For a program that has no folder of its own. [`Self::sweep`] removes what its crash leaves.
    pub fn create_temporary(&self) -> io::Result<Checkpoint> {
        let _lock = self.lock()?;
        Checkpoint::create_temporary(self.passing())
    }

    /// Held by whoever changes what containerd keeps for these checkpoints.
    pub fn lock(&self) -> io::Result<File> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        let lock = File::open(&self.folder)?;
        lock.lock().map(|()| lock)
    }

    /// Refuses to go past the ceiling with `draft` and with this many `more` bytes.
    pub fn check_quota(&self, draft: &Checkpoint, more: u64) -> io::Result<()> {
        let Some(ceiling) = self.ceiling else { return Ok(()) };
        let mut files = contents(&draft.files.0)?;
        for namespace in entries(self.folder.parent().expect("it is in the store"))? {
            for checkpoint in entries(&namespace)? {
                files.extend(contents(&checkpoint)?);
            }
        }
        // This counts shared blocks again for each file, and is much quicker to find.
        let most: u64 =
            files.iter().filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum();
        if most.saturating_add(more) <= ceiling.0 {
            return Ok(());
        }
        match disk_usage(&files, &mut UsageCounter::default())?.saturating_add(more) {
            bytes if bytes <= ceiling.0 => Ok(()),
            bytes => Err(io::Error::new(
                ErrorKind::QuotaExceeded,
                format!(
                    "checkpoints would take {}, and limits.checkpoints is {ceiling}; forget or prune some",
                    Size(bytes.next_multiple_of(1 << 20))
                ),
            )),
        }
    }

    /// Gives a draft its name, durably. Its files must have been synced.
    pub fn commit(&self, draft: &mut Checkpoint, name: &Name) -> io::Result<()> {
        self.check_quota(draft, 0)?;
        let is_first = !self.folder.exists();
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        draft.files.sync_dir()?;
        match renameat_with(CWD, &draft.files.0, CWD, self.path(name), RenameFlags::NOREPLACE) {
            Err(rustix::io::Errno::EXIST) => return Err(taken(name)),
            renamed => renamed?,
        }
        draft.files = SnapshotDir(self.path(name));
        let synced = self.folder.ancestors().take(if is_first { 3 } else { 1 });
        synced.into_iter().try_for_each(|folder| File::open(folder)?.sync_all())?;
        draft.is_draft = false;
        Ok(())
    }

    /// What descends from it has its own links to all that it needs.
    pub fn remove(&self, name: &Name) -> io::Result<()> {
        let (dir, passing) = (self.path(name), self.passing());
        let _lock = smolder_store::lock_dir(&dir).map_err(|error| self.explain_not_found(name, error))?;
        fs::rename(&dir, &passing)?;
        File::open(&self.folder)?.sync_all()?;
        fs::remove_dir_all(passing)
    }

    /// Removes what a crash has left on its way in or out.
    pub fn remove_abandoned(&self) -> io::Result<()> {
        let _lock = self.lock()?;
        for folder in entries(&self.folder)? {
            if folder.file_name().unwrap_or_default().to_string_lossy().starts_with(PASSING)
                && let Ok(lock) = File::open(&folder)
                && lock.try_lock().is_ok()
            {
                ignore_not_found(fs::remove_dir_all(folder))?;
            }
        }
        Ok(())
    }
}
