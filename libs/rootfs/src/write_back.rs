//! Brings a container's root filesystem on the host up to date with its saved upper.
//!
//! The journal stays the copy that counts, so a write-back that fails or is cut short loses nothing. These files in the
//! container's directory describe the last write-back:
//!
//! ```text
//! written           the commit that was written back, and the stamps after that
//! written-COMMIT    a hard link to the journal that has this commit, or one whose write-back did not finish
//! writing           exists from before a write-back changes anything until it is durable
//! ```

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_confine::{Access, Fd};
use smolder_journal::{Journal, SavedUpper, SavedUppers};
use smolder_store::layout::snapshot::LOWER;
use smolder_store::write_atomically;
use smolder_upper::{Applier, DirSource, Pieces};

use crate::delta::Delta;
use crate::error::Result;
use crate::host_root::path_of;
use crate::host_writes::HostWrites;
use crate::images::entries;
use crate::stamps::Stamps;
use crate::xattrs;

const WRITTEN: &str = "written";
const WRITING: &str = "writing";
const FORMAT: &[u8] = b"smolder-written-1\n";

/// What the host's root filesystem is known to hold.
pub struct Written {
    dir: PathBuf,
    /// The commit that was written back, or `None` if the root filesystem has none of the guest's changes.
    commit: Option<u64>,
    stamps: Stamps,
}

impl Written {
    /// Reads the state in a container's directory. If there is none, everything on the host counts as the host's writes.
    pub fn load(dir: &Path) -> io::Result<Self> {
        let bytes = match fs::read(dir.join(WRITTEN)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Ok(Self { dir: dir.into(), commit: None, stamps: Stamps::default() });
            }
            bytes => bytes?,
        };
        let parse = || {
            let (commit, stamps) = bytes.strip_prefix(FORMAT)?.split_first_chunk()?;
            let commit = Some(u64::from_le_bytes(*commit)).filter(|&commit| commit != 0);
            Some(Self { dir: dir.into(), commit, stamps: Stamps::decode(stamps)? })
        };
        parse().ok_or_else(|| io::Error::other(format!("{:?} is damaged", dir.join(WRITTEN))))
    }

    fn store(&self) -> io::Result<()> {
        let mut bytes = [FORMAT, &self.commit.unwrap_or(0).to_le_bytes()].concat();
        self.stamps.encode(&mut bytes);
        write_atomically(&self.dir.join(WRITTEN), &bytes)
    }

    fn journal_link(&self, commit: u64) -> PathBuf {
        self.dir.join(format!("{WRITTEN}-{commit}"))
    }

    /// Returns whether a write-back has failed or was cut short, in which case its files cannot be told from the host's writes.
    fn is_incomplete(&self) -> bool {
        self.dir.join(WRITING).exists()
    }

    /// Returns whether the host's root filesystem has all that has been saved.
    pub fn is_current(&self) -> Result<bool> {
        Ok(!self.is_incomplete() && SavedUppers::open(&self.dir)?.commit() == self.commit)
    }

    /// Returns what other programs have written to `written_dir`, if they have written anything.
    pub fn host_writes(self, written_dir: &File) -> io::Result<Option<HostWrites>> {
        if self.is_incomplete() || Stamps::take(&path_of(written_dir))? == self.stamps {
            return Ok(None);
        }
        Ok(Some(HostWrites::since(Fd::of(written_dir)?, &self.stamps)))
    }

    /// Notes that nothing in `written_dir` is new to the guest.
    pub fn accept(mut self, written_dir: &File) -> io::Result<()> {
        let stamps = Stamps::take(&path_of(written_dir))?;
        if std::mem::replace(&mut self.stamps, stamps) == self.stamps { Ok(()) } else { self.store() }
    }

    /// Writes the saved upper through `root`. The writes appear in `written_dir`.
    pub fn write_back(mut self, root: &File, written_dir: &File) -> Result<()> {
        let saved = self.link_last_commit()?;
        let before = Stamps::take(&path_of(written_dir))?;
        File::create(self.dir.join(WRITING))?;
        File::open(&self.dir)?.sync_all()?;

        // An interrupted write-back leaves a mix of two commits. Applying the changes from each of them repairs every path.
        let linked = self.linked_commits()?;
        let unfinished = linked
            .iter()
            .map(|&commit| Some(commit))
            .filter(|commit| ![self.commit, saved.commit()].contains(commit));
        let changes = Changes {
            old: unfinished
                .chain([self.commit])
                .map(|commit| self.upper_at(commit))
                .collect::<Result<_>>()?,
            new: saved.resolved_root()?,
            image: Fd::open(&self.dir.join(LOWER))?,
            root: Fd::of(root)?,
        };
        smolder_confine::run(Access::WriteDirectories, changes, Changes::apply)?;
        rustix::fs::syncfs(written_dir).map_err(io::Error::from)?;

        let mut stamps = Stamps::take(&path_of(written_dir))?;
        stamps.keep_changes(&self.stamps, &before);
        self.commit = saved.commit();
        self.stamps = stamps;
        self.store()?;
        fs::remove_file(self.dir.join(WRITING))?;
        for commit in linked.into_iter().filter(|&commit| Some(commit) != self.commit) {
            fs::remove_file(self.journal_link(commit))?;
        }
        Ok(File::open(&self.dir)?.sync_all()?)
    }

    /// Opens the saved upper, and keeps its commit for the next write-back to compare with.
    fn link_last_commit(&self) -> Result<SavedUppers> {
        let _lock = Journal::lock(&self.dir)?;
        let saved = SavedUppers::open(&self.dir)?;
        if let Some(link) =
            saved.commit().map(|commit| self.journal_link(commit)).filter(|link| !link.exists())
        {
            saved.link(&link)?;
        }
        Ok(saved)
    }

    fn linked_commits(&self) -> io::Result<Vec<u64>> {
        let commit_of = |name: String| name.strip_prefix(WRITTEN)?.strip_prefix('-')?.parse().ok();
        Ok(entries(&self.dir)?.filter_map(|(name, _)| commit_of(name)).collect())
    }

    /// Opens the root's upper as of a linked commit. With no commit, there is no upper.
    fn upper_at(&self, commit: Option<u64>) -> Result<Option<SavedUpper>> {
        let Some(commit) = commit else { return Ok(None) };
        Ok(SavedUppers::open_earlier(&self.dir, &self.journal_link(commit), commit)?.resolved_root()?)
    }
}

/// The part of a write-back that a parser process does.
#[derive(Serialize, Deserialize)]
struct Changes {
    /// Each upper that `root` may show, wholly or in part. `None` stands for the bare image.
    old: Vec<Option<SavedUpper>>,
    new: Option<SavedUpper>,
    image: Fd,
    root: Fd,
}

impl Changes {
    fn apply(self) -> io::Result<()> {
        let source = |upper: &Option<SavedUpper>| upper.as_ref().map_or(Ok(None), SavedUpper::source);
        for old in &self.old {
            let delta =
                Delta::new(source(old)?, source(&self.new)?, Box::new(DirSource::open(&self.image.path())?));
            let mut applier = Applier::new(&self.root.path()).preserving(xattrs::belongs_to_host);
            for piece in Pieces::new(vec![Box::new(delta)]) {
                applier.apply(piece?)?;
            }
            applier.finish()?;
        }
        Ok(())
    }
}
