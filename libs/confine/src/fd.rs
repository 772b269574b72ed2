//! Open files as a part of a parser's arguments.
#![expect(unsafe_code, reason = "mount_setattr has no safe form")]

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use rustix::fs::{AtFlags, StatxFlags, statx};
use rustix::mount::{OpenTreeFlags, open_tree};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

thread_local! {
    /// The files of the message that is being encoded or decoded. The message itself holds their indexes.
    static ATTACHED: RefCell<Vec<File>> = const { RefCell::new(Vec::new()) };
}

/// An open file or directory that can be given to a parser process. The parser cannot climb out of a directory.
pub struct Fd(File);

impl Fd {
    /// Duplicates `file`.
    pub fn of(file: &File) -> io::Result<Self> {
        file.try_clone().map(Self)
    }

    /// Opens a file or a directory for reading.
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// Returns a path that names the open file or directory.
    pub fn path(&self) -> PathBuf {
        path_of(&self.0)
    }
}

impl From<File> for Fd {
    fn from(file: File) -> Self {
        Self(file)
    }
}

impl From<Fd> for File {
    fn from(fd: Fd) -> Self {
        fd.0
    }
}

impl Deref for Fd {
    type Target = File;

    fn deref(&self) -> &File {
        &self.0
    }
}

impl Serialize for Fd {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let copy = || if self.metadata()?.is_dir() { detach(self) } else { self.try_clone() };
        let copy = copy().map_err(ser::Error::custom)?;
        ATTACHED.with_borrow_mut(|files| {
            files.push(copy);
            (files.len() - 1).serialize(serializer)
        })
    }
}

impl<'de> Deserialize<'de> for Fd {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let index = usize::deserialize(deserializer)?;
        let file = ATTACHED.with_borrow(|files| files.get(index).map(Self::of));
        file.ok_or_else(|| de::Error::custom("a file is missing"))?.map_err(de::Error::custom)
    }
}

/// Returns `value` as JSON, and the files that it has.
pub(crate) fn encode(value: &impl Serialize) -> io::Result<(Vec<u8>, Vec<File>)> {
    let json = serde_json::to_vec(value);
    let files = ATTACHED.take();
    Ok((json?, files))
}

/// Undoes [`encode`].
pub(crate) fn decode<T: de::DeserializeOwned>(json: &[u8], files: Vec<File>) -> io::Result<T> {
    ATTACHED.set(files);
    let value = serde_json::from_slice(json);
    ATTACHED.take();
    Ok(value?)
}

/// Opens `dir` as the root of a detached mount. No path leads from there to the directory's parent or to a mount inside the
/// directory, and no device can be opened.
pub fn detach(dir: &File) -> io::Result<File> {
    match detach_with(dir, libc::MOUNT_ATTR_NODEV) {
        // The kernel does not copy a mount that is detached already.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput && is_own_parent(dir)? => dir.try_clone(),
        detached => detached,
    }
}

/// Puts a regular file on a read-only mount, so that not even `/proc/self/fd` can open it for writing. A directory stays as it is.
pub(crate) fn protect(file: File) -> io::Result<File> {
    if file.metadata()?.is_file() { detach_with(&file, libc::MOUNT_ATTR_RDONLY) } else { Ok(file) }
}

/// Opens `file` for reading, on a detached mount that has these attributes.
fn detach_with(file: &File, attributes: u64) -> io::Result<File> {
    let flags =
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    let tree = open_tree(file, c"", flags)?;
    set_attributes(&tree, attributes)?;
    File::open(path_of(&tree))
}

fn is_own_parent(dir: &File) -> io::Result<bool> {
    let identify = |path| {
        statx(dir, path, AtFlags::empty(), StatxFlags::INO | StatxFlags::MNT_ID)
            .map(|status| (status.stx_mnt_id, status.stx_ino))
    };
    Ok(identify(".")? == identify("..")?)
}

fn set_attributes(tree: &OwnedFd, attr_set: u64) -> io::Result<()> {
    let attributes = libc::mount_attr { attr_set, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let size = size_of_val(&attributes);
    // SAFETY: the call reads the empty path, and one `mount_attr` of the stated size.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            libc::AT_EMPTY_PATH,
            &attributes,
            size,
        )
    })?;
    Ok(())
}

fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}
