//! The digests of layers' blobs and images' disks.
//!
//! A file's record is an extended attribute of its own, so it appears with the file and follows each hard link.
//! Beside the digest it has the size and modification time at which that last held, and the file is read again only
//! if those differ. Where the filesystem has fs-verity, the kernel also refuses to change the file, or to read it changed.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{XattrFlags, fgetxattr, fsetxattr};
use rustix::io::Errno;
use smolder_sparse::Digest;

const ATTRIBUTE: &str = "user.smolder.seal";
/// The digest is [`Digest::of_file`]'s.
const FORMAT: &str = "smolder-seal-1";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finding {
    Sound,
    Changed,
    /// An earlier release made it, or it was copied without its extended attributes.
    Unrecorded,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Depth {
    /// It is read only if something has written to it.
    Quick,
    Whole,
}

fn text(file: &File, digest: [u8; 32]) -> io::Result<String> {
    Ok(format!("{}+{}", hex::encode(digest), file.metadata()?.len()))
}

fn stamp(file: &File) -> io::Result<String> {
    file.metadata().map(|status| format!("{}+{}.{}", status.len(), status.mtime(), status.mtime_nsec()))
}

fn write(file: &File, digest: &str, stamp: &str) -> rustix::io::Result<()> {
    fsetxattr(file, ATTRIBUTE, format!("{FORMAT} {digest} {stamp}").as_bytes(), XattrFlags::empty())
}

/// For a file that will not be written again. A filesystem without extended attributes leaves it unrecorded.
pub fn record(file: &File) -> io::Result<()> {
    record_known(file, Digest::default().of_file(file)?)
}

/// The same, for a writer that has the digest already.
pub fn record_known(file: &File, digest: [u8; 32]) -> io::Result<()> {
    match write(file, &text(file, digest)?, &stamp(file)?) {
        Err(Errno::OPNOTSUPP) => Ok(()),
        written => Ok(written?),
    }
}

/// Turns fs-verity on, and returns whether the filesystem could. Nobody may have the file open for writing.
#[expect(unsafe_code, reason = "rustix has no safe form of this request")]
pub fn protect(path: &Path) -> io::Result<bool> {
    const ENABLE: libc::Ioctl = 0x4080_6685;
    // `fsverity_enable_arg`: version 1, SHA-256, blocks of 4 KiB, and no salt or signature.
    let (file, mut request) = (File::open(path)?, [0_u32; 32]);
    request[..3].copy_from_slice(&[1, 1, 4096]);
    // SAFETY: it reads these 128 bytes, whose lengths of zero keep it from following any address.
    if unsafe { libc::ioctl(file.as_raw_fd(), ENABLE, request.as_ptr()) } == 0 {
        return Ok(true);
    }
    match io::Error::last_os_error() {
        error if error.kind() == ErrorKind::AlreadyExists => Ok(true),
        error if matches!(error.raw_os_error(), Some(libc::ENOTTY | libc::EOPNOTSUPP)) => Ok(false),
        error => Err(error),
    }
}

/// What a whole check finds, a later quick one finds too.
pub fn check(file: &File, depth: Depth) -> io::Result<Finding> {
    let mut bytes = [0; 256];
    let length = match fgetxattr(file, ATTRIBUTE, &mut bytes) {
        Err(Errno::NODATA | Errno::OPNOTSUPP) => return Ok(Finding::Unrecorded),
        length => length?,
    };
    let (record, now) = (String::from_utf8_lossy(&bytes[..length]), stamp(file)?);
    let [FORMAT, recorded, then] = record.split(' ').collect::<Vec<_>>()[..] else {
        return Err(io::Error::other("its record is damaged, or of a later release"));
    };
    if depth == Depth::Quick && then == now {
        return Ok(Finding::Sound);
    }
    let is_sound = match Digest::default().of_file(file) {
        // That is how fs-verity says so.
        Err(error) if error.raw_os_error() == Some(libc::EIO) => false,
        digest => text(file, digest?)? == recorded,
    };
    let next = if is_sound { &now } else { "changed" };
    if next != then {
        write(file, recorded, next)?;
    }
    Ok(if is_sound { Finding::Sound } else { Finding::Changed })
}

/// A quick check, whose error says what to do.
pub fn require(file: &File) -> io::Result<()> {
    Err(io::Error::other(match check(file, Depth::Quick)? {
        Finding::Sound => return Ok(()),
        Finding::Changed => "it has changed since it was made; see `smolder verify`",
        Finding::Unrecorded => "it has no recorded digest; `smolder verify --record` takes it as it is",
    }))
}

#[test]
fn a_change_is_found_at_once_unless_it_hides_its_time_and_then_by_a_whole_check() {
    use std::os::unix::fs::FileExt;
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(b"layer", 9000).unwrap();
    let found = |depth| check(&file, depth).unwrap();
    assert_eq!(found(Depth::Whole), Finding::Unrecorded);
    let long_ago = || file.set_modified(std::time::UNIX_EPOCH).unwrap();
    long_ago();
    record(&file).unwrap();
    file.write_all_at(b"x", 0).unwrap();
    assert_eq!(found(Depth::Quick), Finding::Changed);
    file.write_all_at(b"\0", 0).unwrap();
    long_ago();
    assert_eq!(found(Depth::Quick), Finding::Sound);
    file.write_all_at(b"x", 0).unwrap();
    long_ago();
    assert_eq!(
        [Depth::Quick, Depth::Whole, Depth::Quick].map(found),
        [Finding::Sound, Finding::Changed, Finding::Changed]
    );
}
