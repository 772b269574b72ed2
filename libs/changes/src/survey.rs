//! `smolder-survey-1`: how the host's files were when they were staged, or last applied. It is that line, and then for each
//! file its path in the container, a zero byte and four numbers of eight little-endian bytes.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const FORMAT: &[u8] = b"smolder-survey-1\n";

/// The last is the time of the inode's change, which also moves when another of its names does.
pub(crate) type Stamp = [u64; 4];

#[derive(Default)]
pub struct Baseline(pub(crate) BTreeMap<PathBuf, Stamp>);

/// A directory's times move with what is in it, so they do not count.
pub(crate) fn stamp(status: &Metadata) -> Stamp {
    let nanos =
        |seconds: i64, nanos: i64| seconds.wrapping_mul(1_000_000_000).wrapping_add(nanos).cast_unsigned();
    if status.is_dir() {
        return [status.mode().into(), status.uid().into(), status.gid().into(), 0];
    }
    [
        status.mode().into(),
        status.len(),
        nanos(status.mtime(), status.mtime_nsec()),
        nanos(status.ctime(), status.ctime_nsec()),
    ]
}

impl Baseline {
    /// Adds the host's directory `source`, which the container has on `path`. What vanishes meanwhile is passed over.
    pub fn add(&mut self, path: &Path, source: &Path, most: usize) -> io::Result<()> {
        for entry in walkdir::WalkDir::new(source).into_iter().flatten() {
            if self.0.len() == most {
                return Err(io::Error::other(format!(
                    "it has more than {most} files (limits.image_entries)"
                )));
            }
            let name = path.join(entry.path().strip_prefix(source).expect("it was found there"));
            self.0.extend(entry.metadata().ok().map(|status| (name, stamp(&status))));
        }
        Ok(())
    }

    pub fn load(file: &Path) -> io::Result<Self> {
        let (bytes, mut survey) = (fs::read(file)?, Self::default());
        let damaged = || io::Error::other(format!("{} is damaged, or of a later release", file.display()));
        let mut rest = bytes.strip_prefix(FORMAT).ok_or_else(damaged)?;
        while !rest.is_empty() {
            let (path, tail) = rest.split_at(rest.iter().position(|&byte| byte == 0).ok_or_else(damaged)?);
            let numbers;
            (numbers, rest) = tail[1..].split_first_chunk::<32>().ok_or_else(damaged)?;
            let stamp = std::array::from_fn(|n| u64::from_le_bytes(numbers.as_chunks().0[n]));
            survey.0.insert(OsStr::from_bytes(path).into(), stamp);
        }
        Ok(survey)
    }

    /// By rename, since checkpoints have links to the last one.
    pub fn save(&self, file: &Path) -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(file.with_file_name(""))?;
        let mut writer = BufWriter::new(draft.as_file());
        writer.write_all(FORMAT)?;
        for (path, stamp) in &self.0 {
            writer.write_all(
                &[path.as_os_str().as_bytes(), b"\0", stamp.map(u64::to_le_bytes).as_flattened()].concat(),
            )?;
        }
        writer.into_inner()?.sync_all()?;
        draft.persist(file)?;
        File::open(file.with_file_name(""))?.sync_all()
    }
}
