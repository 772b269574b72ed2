//! The digests of layer blobs and image disks.
//!
//! A file's digest is recorded in an extended attribute of that file, so the record appears with the file
//! and follows each hard link. The record also has the [`Stamp`] that the file had when it last matched the
//! digest, and a quick check reads the file only if its stamp has changed. Where the filesystem has
//! fs-verity, the kernel also refuses to change the file, and to read data that has been changed.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;
use smolder_sparse::Digest;

use crate::error::StoreError;
use crate::seal::Seal;

/// The attribute that holds the record: `FORMAT DIGEST+LENGTH STAMP`.
const ATTRIBUTE: &str = "user.smolder.seal";
/// The first word of a record whose digest is that of [`Digest::of_file`].
const FORMAT: &str = "smolder-seal-1";
/// The first word of a record that ends with the parts of its [`Seal`], each as the word `START-END`.
const FORMAT_WITH_PARTS: &str = "smolder-seal-2";
const MAX_RECORD_BYTES: usize = 4096;
/// Takes the place of the stamp in the record of a file that failed a check. It equals no real stamp.
const FAILED_STAMP: &str = "changed";

/// The result of checking a file against its recorded digest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    /// The file matches its digest.
    Valid,
    /// The file does not match its digest.
    Changed,
    /// The file has no digest: its filesystem has no extended attributes, or it was copied without them.
    Unrecorded,
}

/// How much of a file a check reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// The file is read only if something has written to it since its last check.
    Quick,
    /// The whole file is always read.
    Whole,
}

/// A file's length and modification time. While these stay the same, nothing has written to the file.
#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    bytes: u64,
    seconds: i64,
    nanos: i64,
}

impl Stamp {
    /// Returns the stamp of the file that has this metadata.
    pub fn of(metadata: &Metadata) -> Self {
        Self { bytes: metadata.len(), seconds: metadata.mtime(), nanos: metadata.mtime_nsec() }
    }

    /// Returns the stored form: the length, `separator`, and the time.
    pub fn encode(&self, separator: char) -> String {
        format!("{}{separator}{}.{}", self.bytes, self.seconds, self.nanos)
    }
}

fn encode_digest(file: &File, digest: [u8; 32]) -> io::Result<String> {
    Ok(format!("{}+{}", hex::encode(digest), file.metadata()?.len()))
}

fn encode_stamp(file: &File) -> io::Result<String> {
    Ok(Stamp::of(&file.metadata()?).encode('+'))
}

fn write_record(file: &File, digest: &str, stamp: &str, parts: &[Range<u64>]) -> rustix::io::Result<()> {
    let format = if parts.is_empty() { FORMAT } else { FORMAT_WITH_PARTS };
    let mut words = vec![format!("{format} {digest} {stamp}")];
    words.extend(parts.iter().map(|part| format!("{}-{}", part.start, part.end)));
    fsetxattr(file, ATTRIBUTE, words.join(" ").as_bytes(), XattrFlags::empty())
}

/// Returns a record's digest, stamp and parts.
fn parse_record(record: &str) -> Option<(&str, &str, Vec<Range<u64>>)> {
    let mut words = record.split(' ');
    words.next().filter(|format| [FORMAT, FORMAT_WITH_PARTS].contains(format))?;
    let parse_part = |word: &str| {
        let (start, end) = word.split_once('-')?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    Some((words.next()?, words.next()?, words.map(parse_part).collect::<Option<_>>()?))
}

/// Records the digest of a file that will not be written again. On a filesystem without extended
/// attributes, the file stays unrecorded.
pub fn record(file: &File) -> io::Result<()> {
    record_known(file, Digest::default().of_file(file)?)
}

/// Does what [`record`] does, for a writer that has computed the digest already.
pub fn record_known(file: &File, seal: impl Into<Seal>) -> io::Result<()> {
    let Seal { digest, parts } = seal.into();
    match write_record(file, &encode_digest(file, digest)?, &encode_stamp(file)?, &parts) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        written => Ok(written?),
    }
}

/// Turns fs-verity on for a file, and returns whether its filesystem could. Nobody may have the file open
/// for writing.
#[expect(unsafe_code, reason = "neither nix nor rustix has a safe form of FS_IOC_ENABLE_VERITY")]
pub fn enable_verity(path: &Path) -> io::Result<bool> {
    use nix::errno::Errno;
    nix::ioctl_write_ptr!(enable_verity, b'f', 133, [u32; 32]);

    let file = File::open(path)?;
    // This is `struct fsverity_enable_arg`: version 1, SHA-256, blocks of 4 KiB, and no salt or signature.
    let mut argument = [0; 32];
    argument[..3].copy_from_slice(&[1, 1, 4096]);
    // SAFETY: the kernel reads these 128 bytes. Their salt and signature are empty, so it follows no pointer.
    match unsafe { enable_verity(file.as_raw_fd(), &raw const argument) } {
        Ok(_) | Err(Errno::EEXIST) => Ok(true),
        Err(Errno::ENOTTY | Errno::EOPNOTSUPP) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// Checks a file against its recorded digest. The record is updated with the result, so a later quick
/// check finds what a whole check has found.
pub fn check(file: &File, depth: Depth) -> io::Result<Finding> {
    let mut buffer = [0; MAX_RECORD_BYTES];
    let length = match fgetxattr(file, ATTRIBUTE, &mut buffer) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => return Ok(Finding::Unrecorded),
        length => length?,
    };
    let record = String::from_utf8_lossy(&buffer[..length]);
    let (recorded_digest, recorded_stamp, parts) =
        parse_record(&record).ok_or(StoreError::DigestUnreadable)?;
    let stamp = encode_stamp(file)?;
    if depth == Depth::Quick && recorded_stamp == stamp {
        return Ok(Finding::Valid);
    }

    let is_valid = matches_digest(file, recorded_digest, &parts)?;
    let new_stamp = if is_valid { &stamp } else { FAILED_STAMP };
    if new_stamp != recorded_stamp {
        write_record(file, recorded_digest, new_stamp, &parts)?;
    }
    Ok(if is_valid { Finding::Valid } else { Finding::Changed })
}

/// Reads the whole file, and returns whether it has the digest `expected`.
fn matches_digest(file: &File, expected: &str, parts: &[Range<u64>]) -> io::Result<bool> {
    match Seal::read(file, parts.into()) {
        // The file has become too short for its parts.
        Err(error) if error.kind() == io::ErrorKind::InvalidData => Ok(false),
        // fs-verity reports changed data as EIO.
        Err(error) if Errno::from_io_error(&error) == Some(Errno::IO) => Ok(false),
        seal => Ok(encode_digest(file, seal?.digest)? == expected),
    }
}

/// Runs a quick check, and fails with advice for the operator unless the file matches its digest.
pub fn require(file: &File) -> io::Result<()> {
    match check(file, Depth::Quick)? {
        Finding::Valid => Ok(()),
        Finding::Changed => Err(StoreError::DigestMismatch.into()),
        Finding::Unrecorded => Err(StoreError::DigestMissing.into()),
    }
}

/// Records the digest of a blob or a disk, protects the file with fs-verity, and renames it to `path` durably.
///
/// An [`AtomicFile`](crate::AtomicFile) cannot do this. A blob's name is known only after the blob is written, and
/// fs-verity can be enabled only after the file is closed, which must happen before the rename.
pub fn publish(file: tempfile::NamedTempFile, seal: impl Into<Seal>, path: &Path) -> io::Result<()> {
    record_known(file.as_file(), seal)?;
    file.as_file().sync_all()?;
    let temporary = file.into_temp_path();
    if enable_verity(&temporary)? {
        File::open(&temporary)?.sync_all()?;
    }
    temporary.persist(path).map_err(|failure| failure.error)?;
    File::open(path.with_file_name("."))?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::{Duration, UNIX_EPOCH};

    use super::*;

    #[test]
    fn a_quick_check_finds_a_write_and_a_whole_check_finds_one_that_hid_its_time() {
        let file = tempfile::tempfile().unwrap();
        let finding = |depth| check(&file, depth).unwrap();
        let reset_time = || file.set_modified(UNIX_EPOCH).unwrap();
        file.write_all_at(b"layer", 9000).unwrap();
        assert_eq!(finding(Depth::Whole), Finding::Unrecorded);

        reset_time();
        record(&file).unwrap();
        file.write_all_at(b"x", 0).unwrap();
        assert_eq!(finding(Depth::Quick), Finding::Changed);

        file.write_all_at(b"\0", 0).unwrap();
        reset_time();
        assert_eq!(finding(Depth::Quick), Finding::Valid);

        file.write_all_at(b"x", 0).unwrap();
        reset_time();
        assert_eq!(
            [Depth::Quick, Depth::Whole, Depth::Quick].map(finding),
            [Finding::Valid, Finding::Changed, Finding::Changed]
        );
    }

    #[test]
    fn the_record_keeps_its_released_form() {
        let file = tempfile::tempfile().unwrap();
        file.set_len(9).unwrap();
        file.set_modified(UNIX_EPOCH + Duration::new(7, 5)).unwrap();
        record_known(&file, [0xab; 32]).unwrap();

        let mut buffer = [0; 256];
        let length = fgetxattr(&file, "user.smolder.seal", &mut buffer).unwrap();
        assert_eq!(&buffer[..length], format!("smolder-seal-1 {}+9 9+7.5", "ab".repeat(32)).as_bytes());
    }
}
