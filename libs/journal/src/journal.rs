//! The journal of one containerd snapshot, opened for writing.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::rand::{GetRandomFlags, getrandom};
use smolder_confine::{Access, Fd};
use smolder_proto::change::Kind;
use smolder_proto::{Change, Empty, Link, Listing};
use smolder_store::layout::snapshot::{JOURNAL, UPPER_INDEX, blob_name};
use smolder_store::{AtomicFile, ignore_not_found};

use crate::error::Error;
use crate::format::{Header, Usage, read_headers};
use crate::transaction::Transaction;
use crate::tree::Tree;
use crate::whole::WholeSave;

/// How much of a journal may be out of date, whatever its size, before it is compacted.
const SLACK_BYTES: u64 = 16 << 20;
const NO_LIMIT: Usage = Usage { data_bytes: u64::MAX, metadata_bytes: u64::MAX };

/// A journal, which may not exist yet. Nothing else can write to it until this value is dropped.
pub struct Journal {
    path: PathBuf,
    /// The containerd snapshot's directory, which is locked.
    dir: File,
}

impl Journal {
    /// Waits until no other writer has the journal of the containerd snapshot in `snapshot_dir`.
    pub fn lock(snapshot_dir: &Path) -> io::Result<Self> {
        let dir = File::open(snapshot_dir)?;
        dir.lock()?;
        let path = snapshot_dir.join(JOURNAL);
        // A crash may have left the start of a new journal.
        ignore_not_found(fs::remove_file(path.with_added_extension("new")))?;
        Ok(Self { path, dir })
    }

    /// Returns the IDs of the commits, oldest first.
    pub fn commits(&self) -> Result<Vec<u64>, Error> {
        let headers = open(&self.path, false)?.map(|(_, headers)| headers).unwrap_or_default();
        Ok(headers.iter().map(|header| header.id.get()).collect())
    }

    /// Returns an ID for a new commit.
    pub fn new_id() -> io::Result<u64> {
        let mut bytes = [0; 8];
        getrandom(&mut bytes, GetRandomFlags::empty())?;
        Ok(u64::from_le_bytes(bytes).max(1))
    }

    /// Begins a commit whose changes are relative to `parent`, which must be one of [`Self::commits`]. With no
    /// parent, the commit will replace the whole journal. The journal may cost up to `limit`.
    pub fn begin(&self, parent: Option<u64>, limit: Usage) -> Result<Transaction, Error> {
        let Some(parent) = parent else {
            return Ok(Transaction::first(AtomicFile::create(&self.path)?, limit)?);
        };
        let (file, headers) = open(&self.path, true)?.ok_or(io::Error::from(io::ErrorKind::NotFound))?;
        Ok(Transaction::after(file, headers.last().expect("a journal has a commit"), parent, limit)?)
    }

    /// Begins a save that will replace the whole journal.
    pub fn begin_whole(&self, limit: Usage) -> Result<WholeSave, Error> {
        WholeSave::new(self.begin(None, limit)?, false)
    }

    /// Begins to replace the index of the upper's disk. The index counts only once the journal has been removed.
    pub fn begin_index(&self, limit: Usage) -> Result<WholeSave, Error> {
        let replacement = AtomicFile::create(&self.path.with_file_name(UPPER_INDEX))?;
        WholeSave::new(Transaction::first(replacement, limit)?, true)
    }

    /// Removes the saved uppers of a container with this many overlays, in every form but the file `kept`. The entries
    /// of the containerd snapshot's directory are then durable.
    pub fn remove_all_but(&self, kept: Option<&str>, overlays: u32) -> io::Result<()> {
        // The oldest form is removed first, so that after a crash a reader cannot fall back to older files.
        let names = (0..overlays).map(blob_name).chain([UPPER_INDEX, JOURNAL].map(String::from));
        for name in names.filter(|name| Some(&**name) != kept) {
            ignore_not_found(fs::remove_file(self.path.with_file_name(name)))?;
        }
        self.dir.sync_all()
    }

    /// Compacts the journal if enough of it is out of date, and if a second copy of the files fits in `free_bytes`. The
    /// last commit's files take about `live_bytes`.
    pub fn compact_if_due(&self, live_bytes: u64, free_bytes: u64) -> Result<(), Error> {
        let Some((file, headers)) = open(&self.path, false)? else { return Ok(()) };
        let [first, .., last] = &headers[..] else { return Ok(()) };
        // On a disk that is filling up, the journal is compacted early, while the second copy still fits.
        let is_short_of_space = free_bytes / 3 < live_bytes;
        let allowed_old_bytes = if is_short_of_space { live_bytes / 4 } else { live_bytes };
        // A compaction copies all live data, so a larger tree has to gather more old metadata first.
        let is_due = last.usage().data_bytes.saturating_sub(live_bytes)
            > allowed_old_bytes.saturating_add(SLACK_BYTES)
            || last.usage().metadata_bytes > 2 * first.usage().metadata_bytes + live_bytes / 32 + SLACK_BYTES;
        if !is_due || free_bytes < live_bytes.saturating_add(SLACK_BYTES) {
            return Ok(());
        }
        let replacement = AtomicFile::create(&self.path)?;
        let files = (Fd::from(file), Fd::of(replacement.file())?);
        smolder_confine::run(Access::Files, files, |(journal, output)| {
            Ok(compact(&journal, output.into())?)
        })?;
        Ok(replacement.commit()?)
    }
}

/// Writes a journal with only the last tree of `journal` to the empty file `output`.
fn compact(journal: &File, output: File) -> Result<(), Error> {
    let headers = read_headers(journal)?;
    let last = headers.last().expect("a journal has a commit");
    let tree = Tree::load(journal, &headers)?;
    let mut transaction = Transaction::first_in(output, NO_LIMIT)?;
    transaction.append(Change { inode: tree.root, kind: Some(Kind::Reset(Empty {})) })?;
    for (number, inode) in tree.inodes {
        let mut append = |kind| transaction.append(Change { inode: number, kind: Some(kind) });
        append(Kind::Attributes(Box::new(inode.attributes)))?;
        if !inode.children.is_empty() {
            let links = inode.children.into_iter().map(|(name, inode)| Link { name, inode }).collect();
            append(Kind::Listing(Listing { continues: false, links }))?;
        }
        inode.runs.iter().try_for_each(|run| transaction.copy(number, run, journal))?;
    }
    // The commit keeps its ID, so the guest's next changes still have their parent.
    transaction.commit(last.id.get(), last.unix_millis.get())
}

/// Opens the journal at `path` and reads its headers, or returns `None` if there is no journal.
pub(crate) fn open(path: &Path, is_writable: bool) -> Result<Option<(File, Vec<Header>)>, Error> {
    let file = match File::options().read(true).write(is_writable).open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let headers = read_headers(&file)?;
    Ok(Some((file, headers)))
}
