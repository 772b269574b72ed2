//! The mounts of a guest and of its host, and a save and a restore as the shim and the guest agent make them.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::fs::{XattrFlags, setxattr, statvfs};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use smolder_erofs::may_fail_lookups;
use smolder_journal::{Journal, SavedUppers, Usage};
use smolder_proto::{Frames, Piece, Reply, Response, ToHost, encode, reply, to_host};
use smolder_store::layout::snapshot::{LOWER, UPPER_DISK};
use smolder_tracker::Restored;
use smolder_upper::{Applier, Pieces, batch, fit_inode_limit};
use tempfile::TempDir;

use crate::container::{create_file, nest};

const GUEST_OPTIONS: &str = "xino=on,metacopy=on,redirect_dir=on";
const HOST_OPTIONS: &str = "metacopy=off,redirect_dir=off";
pub const NO_LIMIT: Usage = Usage { data_bytes: u64::MAX, metadata_bytes: u64::MAX };

/// A directory for saves, and a tmpfs that holds an image and every other mount.
pub struct Host {
    saves: TempDir,
    mounts: TempDir,
    last_number: Cell<u32>,
}

/// An overlay of the image and an upper.
pub struct Guest {
    /// The mount point of the upper's filesystem.
    pub dir: PathBuf,
    root: PathBuf,
    bytes: u64,
    inodes: u64,
}

/// Runs `work` with too little stack, and too few descriptors, to spend either on each level of a tree.
pub fn with_few_resources(work: impl FnOnce() + Send) {
    setrlimit(Resource::Nofile, Rlimit { current: Some(512), ..getrlimit(Resource::Nofile) }).unwrap();
    std::thread::scope(|scope| {
        std::thread::Builder::new().stack_size(256 << 10).spawn_scoped(scope, work).unwrap();
    });
}

impl Host {
    pub fn new() -> Self {
        let [saves, mounts] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let host = Self { saves, mounts, last_number: Cell::new(0) };
        mount("tmpfs", "mode=700", Path::new("host"), host.mounts.path());
        let image = host.image();
        fs::create_dir_all(image.join("wide")).unwrap();
        for number in 0..300 {
            fs::write(image.join(format!("wide/{number}")), "image").unwrap();
        }
        for number in 0..20 {
            let path = image.join(format!("file-{number}"));
            fs::write(&path, "image").unwrap();
            setxattr(&path, "user.image", b"value", XattrFlags::empty()).unwrap();
        }
        fs::create_dir_all(image.join("nested/a/b")).unwrap();
        for name in ["nested/one", "nested/a/two", "nested/a/b/three"] {
            fs::write(image.join(name), name).unwrap();
        }
        create_file(&nest(&File::open(&image).unwrap(), b"deep", 3000).unwrap(), b"bottom").unwrap();
        host
    }

    pub fn image(&self) -> PathBuf {
        self.mounts.path().join("image")
    }

    /// Mounts the image under an empty upper with these limits.
    pub fn start_guest(&self, bytes: u64, inodes: u64) -> Guest {
        let guest = self.mount_tmpfs(bytes, inodes);
        self.mount_root(&guest);
        guest
    }

    /// Mounts the image under an empty upper on a new disk, and also returns the containerd snapshot with that disk.
    pub fn start_guest_on_disk(&self, bytes: u64) -> (Guest, PathBuf) {
        let snapshot = self.new_snapshot();
        let disk = snapshot.join(UPPER_DISK);
        File::create(&disk).unwrap().set_len(bytes).unwrap();
        assert!(Command::new("mkfs.ext4").args(["-qb", "4096"]).arg(&disk).status().unwrap().success());
        let guest = Guest { dir: self.new_dir(), root: self.new_dir(), bytes, inodes: 0 };
        mount("ext4", "loop", &disk, &guest.dir);
        self.mount_root(&guest);
        (guest, snapshot)
    }

    fn mount_tmpfs(&self, bytes: u64, inodes: u64) -> Guest {
        let guest = Guest { dir: self.new_dir(), root: self.new_dir(), bytes, inodes };
        mount("tmpfs", &format!("size={bytes},nr_inodes={inodes}"), Path::new("upper"), &guest.dir);
        guest
    }

    fn mount_root(&self, guest: &Guest) {
        mount_overlay(&self.image().display().to_string(), &guest.dir, &guest.root, GUEST_OPTIONS);
    }

    /// Makes the directory of a containerd snapshot of the image.
    pub fn new_snapshot(&self) -> PathBuf {
        let dir = self.saves.path().join(self.new_name());
        fs::create_dir(&dir).unwrap();
        symlink(self.image(), dir.join(LOWER)).unwrap();
        dir
    }

    /// Saves the guest's whole upper in a new containerd snapshot, and returns that.
    pub fn save(&self, guest: &Guest) -> PathBuf {
        let snapshot = self.new_snapshot();
        let mut save = Journal::lock(&snapshot).unwrap().begin_whole(NO_LIMIT).unwrap();
        messages(guest.pieces()).flatten().for_each(|piece| save.append(0, piece).unwrap());
        save.commit(1, 0).unwrap();
        snapshot
    }

    /// Starts a guest with the limits of `earlier`, and gives it the files of a containerd snapshot.
    pub fn restart(&self, earlier: &Guest, snapshot: &Path) -> Guest {
        self.restart_from(earlier, &SavedUppers::open(snapshot).unwrap()).0
    }

    /// Does what [`Self::restart`] does, and also returns what a tracker needs to know of the files.
    pub fn restart_from(&self, earlier: &Guest, saved: &SavedUppers) -> (Guest, Restored) {
        let guest = self.mount_tmpfs(earlier.bytes, earlier.inodes);
        fit_inode_limit(&guest.dir, 2 * guest.inodes, "").unwrap();
        fs::create_dir(guest.upper()).unwrap();
        let mut applier = Applier::for_upper(&guest.upper());
        let mut restored = Restored::default();
        for piece in messages(saved.upper(0).unwrap().unwrap().pieces().unwrap()).flatten() {
            restored.note_piece(&piece);
            applier.apply(piece).unwrap();
        }
        restored.note_files(applier.take_restored());
        applier.finish().unwrap();
        self.mount_root(&guest);
        fit_inode_limit(&guest.dir, guest.inodes, "").unwrap();
        (guest, restored)
    }

    /// Mounts a view of a containerd snapshot's files over the image, as the snapshotter's clients do, and returns the
    /// root.
    pub fn mount_view(&self, snapshot: &Path) -> PathBuf {
        let view = self.saves.path().join(self.new_name());
        let data =
            SavedUppers::open(snapshot).unwrap().write_view(&File::create_new(&view).unwrap()).unwrap();
        let data = fs::read_link(format!("/proc/self/fd/{}", data[0].as_raw_fd())).unwrap();
        let attached = Command::new("losetup").args(["-fr", "--show"]).arg(data).output();
        let device = String::from_utf8(attached.unwrap().stdout).unwrap().trim().to_owned();
        let dir = self.new_dir();
        mount("erofs", &format!("ro,loop,device={device}"), &view, &dir);
        // The device is in use, so it is detached only when it has been unmounted.
        assert!(Command::new("losetup").args(["-d", &device]).status().unwrap().success());
        self.mount_over_image(&view, &dir)
    }

    /// Does what [`Self::mount_view`] does with a copy of the files.
    pub fn mount_copy(&self, snapshot: &Path) -> PathBuf {
        let copy = self.saves.path().join(self.new_name());
        SavedUppers::open(snapshot).unwrap().write_copy(&File::create_new(&copy).unwrap()).unwrap();
        self.mount_over_image(&copy, &self.mount_erofs(&copy))
    }

    /// Mounts an overlay with `saved` above the image. `file` is the EROFS file that is mounted at `saved`.
    fn mount_over_image(&self, file: &Path, saved: &Path) -> PathBuf {
        let xino = if may_fail_lookups(&File::open(file).unwrap()).unwrap() { "off" } else { "on" };
        let root = self.new_dir();
        mount_overlay(
            &format!("{}:{}", saved.display(), self.image().display()),
            &self.new_dir(),
            &root,
            &format!("xino={xino},{HOST_OPTIONS}"),
        );
        root
    }

    pub fn mount_erofs(&self, file: &Path) -> PathBuf {
        let dir = self.new_dir();
        mount("erofs", "ro,loop", file, &dir);
        dir
    }

    fn new_name(&self) -> String {
        self.last_number.update(|number| number + 1);
        self.last_number.get().to_string()
    }

    fn new_dir(&self) -> PathBuf {
        let dir = self.mounts.path().join(self.new_name());
        fs::create_dir(&dir).unwrap();
        dir
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = Command::new("umount").arg("-l").arg(self.mounts.path()).output();
    }
}

impl Guest {
    pub fn root(&self) -> PathBuf {
        self.root.clone()
    }

    pub fn upper(&self) -> PathBuf {
        self.dir.join("0")
    }

    pub fn pieces(&self) -> Pieces {
        Pieces::open(&[self.upper()]).unwrap()
    }

    pub fn free_blocks_and_inodes(&self) -> (u64, u64) {
        let stats = statvfs(&self.dir).unwrap();
        (stats.f_bfree, stats.f_ffree)
    }

    pub fn inode_limit(&self) -> u64 {
        statvfs(&self.dir).unwrap().f_files
    }
}

/// Passes `pieces` through the encoding and the limits of the link, and returns the pieces of each message.
fn messages(mut pieces: impl Iterator<Item = std::io::Result<Piece>>) -> impl Iterator<Item = Vec<Piece>> {
    std::iter::from_fn(move || {
        let response = Response { pieces: batch(&mut pieces).unwrap(), ..Response::default() };
        let reply = Reply { id: 1, result: Some(reply::Result::Response(Box::new(response))) };
        let mut frames = Frames::default();
        encode(&ToHost { kind: Some(to_host::Kind::Reply(reply)) }, frames.receive_buffer()).unwrap();
        let Some(to_host::Kind::Reply(Reply { result: Some(reply::Result::Response(response)), .. })) =
            frames.take_from_guest().unwrap().unwrap().kind
        else {
            panic!("the message has changed");
        };
        Some(response.pieces).filter(|pieces| !pieces.is_empty())
    })
}

/// Mounts an overlay of `lower` on `root`. `dir` gets the upper and the work directory.
fn mount_overlay(lower: &str, dir: &Path, root: &Path, options: &str) {
    let [upper, work] = ["0", "0.work"].map(|name| dir.join(name));
    [&upper, &work].into_iter().for_each(|path| fs::create_dir_all(path).unwrap());
    let layers = format!("lowerdir={lower},upperdir={},workdir={}", upper.display(), work.display());
    mount("overlay", &format!("{layers},index=off,{options}"), Path::new("overlay"), root);
}

fn mount(fs_type: &str, options: &str, source: &Path, target: &Path) {
    let output = Command::new("mount").args(["-t", fs_type, "-o", options]).args([source, target]).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
