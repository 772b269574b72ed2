//! The files that the server runs on: `/share`, which it serves, and `/outside`, which it must not reach.
//! Both are in a small tmpfs, which is the root directory of the calling thread alone.

use std::ffi::OsStr;
use std::fmt::Debug;
use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, OpenTreeFlags};
use rustix::thread::CapabilitiesSecureBits;
use smolder_fuse::gates::{Access, Rule};

use super::recipe::END;

/// The data, the names and the link targets that the client must never see. No request can hold these bytes,
/// because they include [`END`].
pub const SECRET: &[u8] = &[b's', b'e', b'c', END, b'r', b'e', b't'];

/// Gives this thread a new tmpfs as its root directory, and creates the files in it.
pub fn enter() -> io::Result<()> {
    unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    // A server's working directory must be `/proc/self/fd`, which the new root does not have.
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let fd_dir = mount::open_tree(CWD, "/proc/self/fd", flags)?;
    mount::mount("fuzz", "/proc", "tmpfs", MountFlags::NODEV | MountFlags::NOSUID, c"size=1m")?;
    rustix::process::chroot("/proc")?;
    rustix::process::fchdir(fd_dir)?;
    rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;
    create_files()
}

fn create_files() -> io::Result<()> {
    for dir in ["/outside", "/share/sub/ro", "/share/deny", "/share/empty"] {
        fs::create_dir_all(dir)?;
    }
    for path in ["/share/file", "/share/other", "/share/sub/ro/file"] {
        fs::write(path, "text")?;
        fs::set_permissions(path, fs::Permissions::from_mode(0o6755))?;
    }
    let secret_name = OsStr::from_bytes(SECRET);
    for dir in ["/outside", "/share/deny"].map(Path::new) {
        fs::write(dir.join("file"), SECRET)?;
        fs::write(dir.join(secret_name), SECRET)?;
    }
    symlink("../outside", "/share/out")?;
    symlink("/outside/file", "/share/leak")?;
    symlink(secret_name, "/share/deny/link")
}

/// Listens on a socket to which the client may connect, and on three to which it may not.
pub fn listen() -> io::Result<[UnixListener; 4]> {
    let listen = |dir: &str| {
        let listener = UnixListener::bind(format!("{dir}/server"))?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    Ok([listen("/share")?, listen("/share/sub/ro")?, listen("/share/deny")?, listen("/outside")?])
}

/// Makes one of a few changes to the share, as another party would. None follows a link that the client has made.
pub fn change_from_host(choice: u8) {
    let (path, moved) = ("/share/sub/host", "/share/sub/moved");
    let _ = match choice % 4 {
        0 => File::create_new(path).and_then(|file| file.set_len(1)),
        1 => fs::rename(path, moved),
        2 => fs::remove_file(moved).or_else(|_| fs::remove_dir(moved)),
        _ => fs::create_dir(path),
    };
}

pub fn open_share() -> OwnedFd {
    File::open("/share").unwrap().into()
}

/// Returns the path rules that protect parts of the share.
pub fn rules() -> [Rule; 2] {
    [("sub/ro", Access::ReadOnly), ("deny", Access::Deny)]
        .map(|(path, access)| Rule { path: path.into(), access })
}

/// Describes all that the client must not change: what is outside the share, and what the rules protect.
pub fn describe_protected_files() -> impl PartialEq + Debug {
    let describe = |(path, metadata): (PathBuf, Metadata)| {
        let times = [metadata.ctime(), metadata.ctime_nsec(), metadata.mtime(), metadata.mtime_nsec()];
        let contents = metadata.is_file().then(|| fs::read(&path).unwrap());
        (path, [metadata.mode(), metadata.uid(), metadata.gid()], metadata.nlink(), times, contents)
    };
    let files = ["/outside", "/share/sub/ro", "/share/deny"].into_iter().flat_map(|path| walk(path.as_ref()));
    (fs::read_dir("/").unwrap().count(), files.map(describe).collect::<Vec<_>>())
}

pub fn share_has_device() -> bool {
    // A character device with the number 0 is a whiteout, which the client may make.
    let is_device = |file: &Metadata| {
        (file.file_type().is_char_device() && file.rdev() != 0) || file.file_type().is_block_device()
    };
    walk("/share".as_ref()).iter().any(|(_, metadata)| is_device(metadata))
}

/// Lists `path` and all that is beneath it.
fn walk(path: &Path) -> Vec<(PathBuf, Metadata)> {
    let metadata = path.symlink_metadata().unwrap();
    let mut files = Vec::new();
    if metadata.is_dir() {
        for entry in fs::read_dir(path).unwrap() {
            let child = entry.unwrap().path();
            // The client can nest directories until their paths are too long to use.
            if child.as_os_str().len() < 4096 {
                files.extend(walk(&child));
            }
        }
    }
    files.push((path.into(), metadata));
    files
}
