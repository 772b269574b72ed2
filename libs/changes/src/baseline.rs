//! How the host's files were when they were staged, or last applied.
//!
//! The file format is the line `smolder-survey-1`, and then for each file its path in the container, a zero byte,
//! and the four numbers of its stamp as eight little-endian bytes each.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Metadata, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use smolder_store::AtomicFile;

const FORMAT: &[u8] = b"smolder-survey-1\n";

/// The metadata by which a change to a file is noticed.
///
/// For a directory that is the mode, the owner and the group, because its times move with its entries. For
/// anything else it is the mode, the size, the mtime and the ctime.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Stamp([u64; 4]);

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        if metadata.is_dir() {
            return Self([metadata.mode().into(), metadata.uid().into(), metadata.gid().into(), 0]);
        }
        let nanos = |seconds: i64, nanos: i64| {
            seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos).cast_unsigned()
        };
        let mtime = nanos(metadata.mtime(), metadata.mtime_nsec());
        let ctime = nanos(metadata.ctime(), metadata.ctime_nsec());
        Self([metadata.mode().into(), metadata.len(), mtime, ctime])
    }

    /// Returns the stamp without the ctime, which also moves when another hard link to the file is replaced.
    pub fn without_ctime(self) -> Self {
        let [mode, size, mtime, _] = self.0;
        Self([mode, size, mtime, 0])
    }
}

/// The stamps of the files in a container's staged directories, by their paths in the container.
#[derive(Default)]
pub struct Baseline {
    stamps: BTreeMap<PathBuf, Stamp>,
}

impl Baseline {
    /// Adds the host's directory `source`, which the container has on `mount_path`.
    ///
    /// Files that vanish meanwhile are skipped. Fails if the baseline would have more than `max_files`.
    pub fn add(&mut self, mount_path: &Path, source: &Path, max_files: usize) -> io::Result<()> {
        for entry in walkdir::WalkDir::new(source).into_iter().flatten() {
            if self.stamps.len() == max_files {
                let message = format!("it has more than {max_files} files (limits.image_entries)");
                return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
            }
            if let Ok(metadata) = entry.metadata() {
                let relative = entry.path().strip_prefix(source).expect("the walk stays under its root");
                self.stamps.insert(mount_path.join(relative), Stamp::of(&metadata));
            }
        }
        Ok(())
    }

    pub(crate) fn get(&self, path: &Path) -> Option<Stamp> {
        self.stamps.get(path).copied()
    }

    /// Records a file's stamp, or with `None` that the file does not exist.
    pub(crate) fn set(&mut self, path: PathBuf, stamp: Option<Stamp>) {
        match stamp {
            Some(stamp) => self.stamps.insert(path, stamp),
            None => self.stamps.remove(&path),
        };
    }

    /// Reads a file that [`Self::save`] wrote.
    pub fn load(path: &Path) -> io::Result<Self> {
        Self::parse(&fs::read(path)?).ok_or_else(|| {
            let message = format!("{} is not a valid smolder-survey-1 file", path.display());
            io::Error::new(ErrorKind::InvalidData, message)
        })
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut baseline = Self::default();
        let mut rest = bytes.strip_prefix(FORMAT)?;
        while !rest.is_empty() {
            let path_end = rest.iter().position(|&byte| byte == 0)?;
            let (numbers, next) = rest[path_end + 1..].split_first_chunk::<32>()?;
            let stamp = Stamp(std::array::from_fn(|index| u64::from_le_bytes(numbers.as_chunks().0[index])));
            baseline.stamps.insert(OsStr::from_bytes(&rest[..path_end]).into(), stamp);
            rest = next;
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
        for (path, stamp) in &self.stamps {
            writer.write_all(path.as_os_str().as_bytes())?;
            writer.write_all(b"\0")?;
            writer.write_all(stamp.0.map(u64::to_le_bytes).as_flattened())?;
        }
        writer.into_inner()?;
        replacement.commit()
    }
}
