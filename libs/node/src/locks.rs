//! Locks between the programs that operate on one node.
//!
//! Each lock is one byte of a single empty file, at an offset that is a hash of what the lock protects. Any
//! number of things can therefore be locked with no file to create or remove for each. The locks belong to an
//! open file description, so they also exclude other threads, and end when their holder does. A collision of
//! hashes would only make two unrelated operations exclude each other.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::{AtFlags, StatxFlags, statx};
use sha2::{Digest, Sha256};
use smolder_config::Config;

/// Returns the path of the file that holds the node's locks.
pub fn lock_file_path(config: &Config) -> PathBuf {
    config.state.join("node.lock")
}

/// Locks that are held until this value is dropped.
pub(crate) struct Guard {
    _file: File,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Mode {
    Shared,
    Exclusive,
}

/// Locks that are to be taken together, by their offsets.
#[derive(Default)]
pub(crate) struct LockSet(BTreeMap<i64, Mode>);

impl LockSet {
    /// Adds the lock that says that a fork of this sandbox is under way. Forks do not exclude each other.
    pub fn add_fork(&mut self, namespace: &str, sandbox: &str) {
        self.add(fork_offset(namespace, sandbox), Mode::Shared);
    }

    /// Adds an exclusive lock on a file of Smolder's own, which has only one path.
    pub fn add_file(&mut self, path: &Path) {
        self.add(offset(&[b"file", path.as_os_str().as_bytes()]), Mode::Exclusive);
    }

    /// Adds a lock on a directory tree, which excludes a lock on any tree that contains it or lies in it.
    ///
    /// The directory is locked exclusively, and each of its ancestors is locked shared. They are named by their
    /// paths within the filesystem, so trees that overlap through a bind mount exclude each other too.
    pub fn add_tree(&mut self, directory: impl AsFd) -> io::Result<()> {
        let (device, path) = locate(directory.as_fd())?;
        for (level, ancestor) in path.ancestors().enumerate() {
            let mode = if level == 0 { Mode::Exclusive } else { Mode::Shared };
            self.add(offset(&[b"tree", &device, ancestor.as_os_str().as_bytes()]), mode);
        }
        Ok(())
    }

    fn add(&mut self, offset: i64, mode: Mode) {
        let wanted = self.0.entry(offset).or_insert(mode);
        *wanted = mode.max(*wanted);
    }

    /// Takes all the locks. While it waits for one it holds no other, so it cannot deadlock, and a stopped
    /// process that holds one lock does not delay users of the other locks.
    pub fn acquire(&self, lock_file: &Path) -> io::Result<Guard> {
        loop {
            let file = open(lock_file)?;
            let Some(contended) = self.try_acquire(&file)? else { return Ok(Guard { _file: file }) };
            drop(file);
            match fcntl(open(lock_file)?, FcntlArg::F_OFD_SETLKW(&contended)) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Takes the locks in order, and returns the first that somebody else holds.
    fn try_acquire(&self, file: &File) -> io::Result<Option<libc::flock>> {
        for (&offset, &mode) in &self.0 {
            let lock = byte_lock(offset, mode);
            match fcntl(file, FcntlArg::F_OFD_SETLK(&lock)) {
                Ok(_) => {}
                Err(Errno::EAGAIN | Errno::EACCES) => return Ok(Some(lock)),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(None)
    }
}

/// Whether somebody holds the lock of [`LockSet::add_fork`] for this sandbox. Never waits.
pub(crate) fn is_being_forked(lock_file: &Path, namespace: &str, sandbox: &str) -> io::Result<bool> {
    let file = match File::open(lock_file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        opened => opened?,
    };
    let mut lock = byte_lock(fork_offset(namespace, sandbox), Mode::Exclusive);
    fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock))?;
    Ok(i32::from(lock.l_type) != libc::F_UNLCK)
}

fn open(lock_file: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(lock_file.with_file_name(""))?;
    File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(lock_file)
}

fn fork_offset(namespace: &str, sandbox: &str) -> i64 {
    offset(&[b"fork", namespace.as_bytes(), sandbox.as_bytes()])
}

/// Hashes a name to an offset of 62 bits, which leaves room for the byte that is locked there.
fn offset(name: &[&[u8]]) -> i64 {
    let digest = Sha256::digest(name.join(&0));
    let first = digest.first_chunk().expect("a digest has 32 bytes");
    (u64::from_le_bytes(*first) >> 2).cast_signed()
}

#[expect(clippy::cast_possible_truncation, reason = "the constants are 0 and 1")]
fn byte_lock(offset: i64, mode: Mode) -> libc::flock {
    let kind = match mode {
        Mode::Shared => libc::F_RDLCK,
        Mode::Exclusive => libc::F_WRLCK,
    };
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: offset, l_len: 1, l_pid: 0 }
}

/// Returns the device of a directory's filesystem, and the directory's path from that filesystem's root.
fn locate(directory: BorrowedFd) -> io::Result<(Vec<u8>, PathBuf)> {
    let metadata = statx(directory, "", AtFlags::EMPTY_PATH, StatxFlags::MNT_ID)?;
    let mount_id = metadata.stx_mnt_id.to_string();
    let path = fs::read_link(format!("/proc/self/fd/{}", directory.as_raw_fd()))?;
    for line in fs::read("/proc/self/mountinfo")?.split(|&byte| byte == b'\n') {
        let fields: Vec<_> = line.split(|&byte| byte == b' ').collect();
        if let [id, _parent, device, root, mount_point, ..] = fields[..]
            && id == mount_id.as_bytes()
            && let Ok(relative) = path.strip_prefix(unescape_mountinfo(mount_point))
        {
            return Ok((device.into(), unescape_mountinfo(root).join(relative).components().collect()));
        }
    }
    // In a chroot, the mount that holds the root is not listed. All paths on that mount share one prefix, so they
    // can be compared without being converted.
    Ok((format!("{}:{}", metadata.stx_dev_major, metadata.stx_dev_minor).into(), path))
}

/// Decodes a path in `mountinfo`, where a backslash begins the three octal digits of a byte.
fn unescape_mountinfo(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        path.extend(str::from_utf8(digits).ok().and_then(|digits| u8::from_str_radix(digits, 8).ok()));
        path.extend(rest);
    }
    OsString::from_vec(path).into()
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    struct Fixture(tempfile::TempDir);

    impl Fixture {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn lock_file(&self) -> PathBuf {
            self.0.path().join("state/node.lock")
        }

        fn trees(&self, names: &[&str]) -> LockSet {
            let mut locks = LockSet::default();
            for name in names {
                let path = self.0.path().join(name);
                fs::create_dir_all(&path).unwrap();
                locks.add_tree(File::open(path).unwrap()).unwrap();
            }
            locks
        }

        fn is_free(&self, name: &str) -> bool {
            self.trees(&[name]).try_acquire(&open(&self.lock_file()).unwrap()).unwrap().is_none()
        }
    }

    #[test]
    fn only_overlapping_trees_exclude_each_other() {
        let fixture = Fixture::new();
        let _guard = fixture.trees(&["a/b", "a/b/inner"]).acquire(&fixture.lock_file()).unwrap();
        for (name, is_free) in [("a/b", false), ("a", false), ("a/b/c", false), ("a/bc", true), ("d", true)] {
            assert_eq!(fixture.is_free(name), is_free, "{name}");
        }
    }

    #[test]
    fn a_bind_mount_does_not_hide_an_overlap() {
        let fixture = Fixture::new();
        let _guard = fixture.trees(&["a"]).acquire(&fixture.lock_file()).unwrap();
        let run = |script| Command::new("sh").args(["-c", script]).current_dir(&fixture.0).status().unwrap();
        assert!(run("mkdir 'a/b c' 'the alias' && mount --bind 'a/b c' 'the alias'").success());
        let is_free = fixture.is_free("the alias");
        assert!(run("umount -l 'the alias'").success());
        assert!(!is_free);
    }

    #[test]
    fn a_waiter_gets_its_locks_when_the_holder_ends() {
        let fixture = Fixture::new();
        let holder = fixture.trees(&["a"]).acquire(&fixture.lock_file()).unwrap();
        let waiter = fixture.trees(&["a", "b"]);
        let lock_file = fixture.lock_file();
        let (sender, acquired) = mpsc::channel();
        std::thread::spawn(move || sender.send(waiter.acquire(&lock_file).unwrap()).is_ok());

        assert!(acquired.recv_timeout(Duration::from_millis(200)).is_err());
        drop(fixture.trees(&["b"]).acquire(&fixture.lock_file()).unwrap());
        drop(holder);
        let _guard = acquired.recv().unwrap();
        assert!(!fixture.is_free("a") && !fixture.is_free("b"));
    }

    #[test]
    fn a_fork_is_seen_by_its_sandbox_and_excludes_no_other_fork() {
        let fixture = Fixture::new();
        let lock_file = fixture.lock_file();
        assert!(!is_being_forked(&lock_file, "default", "a").unwrap());
        let mut locks = LockSet::default();
        locks.add_fork("default", "a");
        let _guards = [locks.acquire(&lock_file).unwrap(), locks.acquire(&lock_file).unwrap()];
        assert!(is_being_forked(&lock_file, "default", "a").unwrap());
        assert!(!is_being_forked(&lock_file, "default", "b").unwrap());
        assert!(!is_being_forked(&lock_file, "other", "a").unwrap());
    }
}
