//! How the host's files were when they were staged, or last applied.
//!
//! The file format is the line `smolder-survey-2`, and then for each path:
//!
//! - the path in the container, and a zero byte;
//! - the four numbers of its stamp as eight little-endian bytes each, which are all zero if the file does not exist;
//! - a byte that is 0 or 1, and that many fingerprints of 32 bytes, for the state that the stamp belongs to;
//! - a byte with a count, and that many fingerprints, for the states that an apply was about to give the path.
//!
//! `smolder-survey-1` has only the path and the stamp.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use smolder_proto::Entry;
use smolder_store::AtomicFile;

use crate::base::Base;
use crate::filter::{Filter, Matcher};
use crate::fingerprint::Fingerprint;
use crate::git::is_git_index;

const FORMAT: &[u8] = b"smolder-survey-2\n";
const FORMAT_WITHOUT_FINGERPRINTS: &[u8] = b"smolder-survey-1\n";
/// A larger file gets no fingerprint when its directory is staged, unless it is git's index.
const MAX_FINGERPRINTED_FILE_BYTES: u64 = 4 << 20;
/// The most data that is read for fingerprints when a directory is staged, since the container's start waits for it.
const MAX_FINGERPRINTED_BYTES: u64 = 256 << 20;
const PAGE_BYTES: u64 = 4096;

/// The metadata by which a change to a file is noticed.
///
/// For a directory that is the mode, the owner and the group, because its times move with its entries. For
/// anything else it is the mode, the size, the mtime and the ctime.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Stamp([u64; 4]);

impl Stamp {
    /// The stamp of a path that does not exist.
    pub const ABSENT: Self = Self([0; 4]);

    fn of(metadata: &Metadata) -> Self {
        if metadata.is_dir() {
            return Self([metadata.mode().into(), metadata.uid().into(), metadata.gid().into(), 0]);
        }
        let mtime = nanos(metadata.mtime(), metadata.mtime_nsec());
        let ctime = nanos(metadata.ctime(), metadata.ctime_nsec());
        Self([metadata.mode().into(), metadata.len(), mtime, ctime])
    }

    pub fn on_host(base: &Base, path: &Path) -> io::Result<Self> {
        Ok(base.find(path)?.map_or(Self::ABSENT, |found| Self::of(&found.status)))
    }

    /// Returns whether a file that is no directory was last modified at the same time as `entry`.
    pub fn has_mtime_of(self, entry: &Entry) -> bool {
        self.0[2] == nanos(entry.mtime_seconds, entry.mtime_nanos.into())
    }

    /// Returns the stamp without the ctime, which also moves when another hard link to the file is replaced.
    pub fn without_ctime(self) -> Self {
        let [mode, size, mtime, _] = self.0;
        Self([mode, size, mtime, 0])
    }
}

fn nanos(seconds: i64, nanos: i64) -> u64 {
    seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos).cast_unsigned()
}

#[derive(Default)]
struct Record {
    stamp: Stamp,
    fingerprint: Option<Fingerprint>,
    /// The states that an apply is taking the path through. They are saved before it begins, so that the next apply
    /// does not take the work of an interrupted one for the host's.
    pending: Vec<Fingerprint>,
}

/// The states of the files in a container's staged directories, by their paths in the container.
#[derive(Default)]
pub struct Baseline {
    records: BTreeMap<PathBuf, Record>,
}

impl Baseline {
    /// Adds the host's directory `source`, which the container has on `mount_path`.
    ///
    /// Files that vanish meanwhile are skipped. Fails if the baseline would have more than `max_files`.
    pub fn add(&mut self, mount_path: &Path, source: &Path, max_files: usize) -> io::Result<()> {
        let base = Base::staged(source)?;
        let filter = Filter { gitignore: true, ..Filter::default() };
        let mut ignored = Matcher::new(&filter, &base, mount_path);
        let mut budget = MAX_FINGERPRINTED_BYTES;
        for entry in walkdir::WalkDir::new(source).into_iter().flatten() {
            if self.records.len() == max_files {
                let message = format!("it has more than {max_files} files (limits.image_entries)");
                return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
            }
            let Ok(metadata) = entry.metadata() else { continue };
            let path = entry.path().strip_prefix(source).expect("the walk stays under its root");
            let cost = metadata.len().next_multiple_of(PAGE_BYTES).max(PAGE_BYTES);
            let mut record = Record { stamp: Stamp::of(&metadata), ..Record::default() };
            // A file without a fingerprint is judged by its stamp alone, so a file that cannot be read is no failure.
            if !metadata.is_file() || is_git_index(path) {
                record.fingerprint = stable_fingerprint(&base, path, record.stamp).unwrap_or(None);
            } else if cost <= budget.min(MAX_FINGERPRINTED_FILE_BYTES)
                && !path.ancestors().any(|ancestor| ancestor.ends_with(".git/objects"))
                && !ignored.leaves_out(path, false).unwrap_or(true)
            {
                budget -= cost;
                record.fingerprint = stable_fingerprint(&base, path, record.stamp).unwrap_or(None);
            }
            self.records.insert(mount_path.join(path), record);
        }
        Ok(())
    }

    pub(crate) fn stamp(&self, path: &Path) -> Stamp {
        self.records.get(path).map_or(Stamp::ABSENT, |record| record.stamp)
    }

    pub(crate) fn fingerprint(&self, path: &Path) -> Option<Fingerprint> {
        self.records.get(path)?.fingerprint
    }

    /// Records a file's state, and forgets what was pending for it.
    pub(crate) fn set(&mut self, path: PathBuf, stamp: Stamp, fingerprint: Option<Fingerprint>) {
        if stamp == Stamp::ABSENT {
            self.records.remove(&path);
        } else {
            self.records.insert(path, Record { stamp, fingerprint, pending: Vec::new() });
        }
    }

    /// Records the states that an apply is about to take a path through.
    pub(crate) fn set_pending(&mut self, path: PathBuf, states: Vec<Fingerprint>) {
        self.records.entry(path).or_default().pending = states;
    }

    /// Records what an interrupted apply has written in the staged directory `base`, which the container has on
    /// `mount_path`. The host's files are only read.
    pub fn recover(&mut self, base: &Base, mount_path: &Path) -> io::Result<()> {
        for (container_path, record) in
            self.records.iter_mut().filter(|(_, record)| !record.pending.is_empty())
        {
            let Ok(path) = container_path.strip_prefix(mount_path) else { continue };
            let stamp = Stamp::on_host(base, path)?;
            if stamp != record.stamp
                && let Some(found) = stable_fingerprint(base, path, stamp)?
                && record.pending.contains(&found)
            {
                record.stamp = stamp;
                record.fingerprint = Some(found);
            }
        }
        Ok(())
    }

    /// Forgets what was pending under `mount_path`, and returns the directories in which an interrupted apply may have
    /// left its temporary file, relative to `mount_path`.
    pub(crate) fn take_interrupted_dirs(&mut self, mount_path: &Path) -> BTreeSet<PathBuf> {
        let mut directories = BTreeSet::new();
        for (path, record) in self.records.iter_mut().filter(|(_, record)| !record.pending.is_empty()) {
            if let Ok(path) = path.strip_prefix(mount_path) {
                record.pending.clear();
                directories.extend(path.parent().map(Path::to_owned));
            }
        }
        directories
    }

    /// Reads a file that [`Self::save`] wrote.
    pub fn load(path: &Path) -> io::Result<Self> {
        Self::parse(&fs::read(path)?).ok_or_else(|| {
            let message = format!("{} is not a valid smolder-survey-1 or -2 file", path.display());
            io::Error::new(ErrorKind::InvalidData, message)
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut baseline = Self::default();
        let has_fingerprints = bytes.starts_with(FORMAT);
        let mut rest =
            bytes.strip_prefix(if has_fingerprints { FORMAT } else { FORMAT_WITHOUT_FINGERPRINTS })?;
        while !rest.is_empty() {
            let path_end = rest.iter().position(|&byte| byte == 0)?;
            let path = OsStr::from_bytes(&rest.split_off(..=path_end)?[..path_end]);
            let numbers = rest.split_off(..32)?.as_chunks().0;
            let stamp = Stamp(std::array::from_fn(|index| u64::from_le_bytes(numbers[index])));
            let mut record = Record { stamp, ..Record::default() };
            if has_fingerprints {
                record.fingerprint = take_fingerprints(&mut rest)?.pop();
                record.pending = take_fingerprints(&mut rest)?;
            }
            baseline.records.insert(path.into(), record);
        }
        Some(baseline)
    }

    /// Replaces the file at `path` durably. The old file is not changed, since checkpoints have hard links to it.
    pub fn save(&self, path: &Path) -> io::Result<()> {
        // A shim and an apply may save at once, so each process has its own temporary file.
        let temporary = path.with_added_extension(format!("{}.new", std::process::id()));
        let replacement = AtomicFile::create_at(temporary, path)?;
        replacement.file().set_permissions(Permissions::from_mode(0o600))?;
        let mut writer = BufWriter::new(replacement.file());
        writer.write_all(FORMAT)?;
        for (path, record) in &self.records {
            writer.write_all(path.as_os_str().as_bytes())?;
            writer.write_all(b"\0")?;
            writer.write_all(record.stamp.0.map(u64::to_le_bytes).as_flattened())?;
            for fingerprints in [record.fingerprint.as_slice(), &record.pending] {
                writer.write_all(&[u8::try_from(fingerprints.len()).expect("a path has few states")])?;
                fingerprints.iter().try_for_each(|fingerprint| writer.write_all(&fingerprint.0))?;
            }
        }
        writer.into_inner()?;
        replacement.commit()
    }
}

/// Returns the fingerprint of the host's file, or `None` if the file no longer has this stamp once it has been read.
pub(crate) fn stable_fingerprint(base: &Base, path: &Path, stamp: Stamp) -> io::Result<Option<Fingerprint>> {
    let fingerprint = Fingerprint::on_host(base, path)?;
    Ok((Stamp::on_host(base, path)? == stamp).then_some(fingerprint))
}

fn take_fingerprints(rest: &mut &[u8]) -> Option<Vec<Fingerprint>> {
    let count = usize::from(*rest.split_off_first()?);
    Some(rest.split_off(..count * 32)?.as_chunks().0.iter().copied().map(Fingerprint).collect())
}
