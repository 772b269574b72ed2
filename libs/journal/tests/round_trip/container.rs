//! Makes random and awkward changes to a tree, as a privileged container could.

use std::fs::{self, File, Permissions};
use std::io;
use std::mem::replace;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::Path;

use fastrand::Rng;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, Timespec, Timestamps, XattrFlags, linkat, makedev, mkdirat,
    mknodat, openat, renameat, setxattr, symlinkat, unlinkat, utimensat,
};
use smolder_upper::remove_tree;

use crate::listing::{Probes, names, open, path_of};

pub const MAX_FILE_BYTES: u64 = i64::MAX as u64;

const STEPS: usize = 150;
const MAX_PLACES: usize = 12;
/// The directory in the root that takes up the rest of the upper.
const FILLER: &str = "filler";

/// The source of changes. Many of the changes fail, which does no harm.
pub struct Container {
    random: Rng,
    probes: Probes,
    /// These two changes each take thousands of inodes, so each is made only once.
    has_nested_deeply: bool,
    has_outgrown_a_message: bool,
}

/// Makes `depth` nested directories called `name` in `dir`, and returns the deepest.
pub fn nest(dir: &File, name: &[u8], depth: usize) -> io::Result<File> {
    let mut dir = dir.try_clone()?;
    for _ in 0..depth {
        mkdirat(&dir, name, Mode::from_raw_mode(0o755))?;
        dir = open(&dir, name)?;
    }
    Ok(dir)
}

pub fn create_file(dir: &File, name: &[u8]) -> io::Result<File> {
    let flags = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    Ok(openat(dir, name, flags, Mode::from_raw_mode(0o644))?.into())
}

impl Container {
    pub fn new(seed: u64) -> Self {
        Self {
            random: Rng::with_seed(seed),
            probes: Probes::new(),
            has_nested_deeply: false,
            has_outgrown_a_message: false,
        }
    }

    /// Returns where the large files have their data.
    pub fn probes(&self) -> &Probes {
        &self.probes
    }

    /// Makes changes in the root, and in directories that it makes or finds beneath the root.
    pub fn change(&mut self, root: &Path) {
        fs::create_dir(root.join(FILLER)).unwrap();
        let mut places = vec![File::open(root).unwrap()];
        self.change_image(root);
        let mut successes = 0;
        for _ in 0..STEPS {
            let [dir, other_dir] = [(); 2].map(|()| &places[self.random.usize(..places.len())]);
            let outcome = self.step(dir, other_dir);
            successes += usize::from(outcome.is_ok());
            places.extend(outcome.ok().flatten().filter(|_| places.len() < MAX_PLACES));
        }
        assert!(successes > STEPS / 2, "only {successes} changes were made");
    }

    /// Uses up every block and every inode of the upper.
    pub fn fill(&mut self, root: &Path) {
        let filler = File::open(root.join(FILLER)).unwrap();
        if let Ok(file) = create_file(&filler, b"blocks") {
            let blocks = (0..).map(|block| file.write_all_at(&[1; 4096], block * 4096));
            blocks.take_while(Result::is_ok).for_each(drop);
        }
        (0..).map(|number| create_file(&filler, format!("{number}").as_bytes())).find(Result::is_err);
    }

    /// Undoes [`Self::fill`].
    pub fn make_room(&self, root: &Path) {
        remove_tree(&root.join(FILLER)).unwrap();
    }

    /// Deletes, replaces and renames what the image has, in the ways that overlayfs records differently.
    fn change_image(&mut self, root: &Path) {
        for name in ["wide", "deep"] {
            let path = root.join(name);
            let _ = match self.random.u8(..5) {
                3 => fs::rename(&path, path.with_extension("moved")),
                0 => remove_tree(&path),
                1 => remove_tree(&path).and_then(|()| fs::create_dir(&path)),
                2 => remove_tree(&path).and_then(|()| fs::write(&path, "file")),
                _ => Ok(()),
            };
        }
        for number in 0..20 {
            let path = root.join(format!("file-{number}"));
            let _ = match self.random.u8(..4) {
                0 => fs::remove_file(&path).and_then(|()| fs::write(&path, "replaced")),
                1 => fs::rename(&path, path.with_extension("moved")),
                2 => chown(&path, Some(number), None),
                _ => Ok(()),
            };
        }
    }

    /// Makes one change in `dir`, and returns a directory for later changes if it comes upon one.
    fn step(&mut self, dir: &File, other_dir: &File) -> io::Result<Option<File>> {
        let new = self.name();
        let Some(old) = self.random.choice(names(dir)).filter(|name| name != FILLER.as_bytes()) else {
            return create_file(dir, &new).map(|_| None);
        };
        match self.random.u8(..20) {
            0 | 1 => {
                let depth =
                    if replace(&mut self.has_nested_deeply, true) { self.random.usize(1..50) } else { 2100 };
                return nest(dir, &new, depth).map(Some);
            }
            2 => return Ok(Some(open(dir, &old)?).filter(|file| file.metadata().unwrap().is_dir())),
            3 | 4 => create_file(dir, &new)?.write_all_at(&self.data(300_000), 0)?,
            5..=7 => self.write_sparse(&create_file(dir, &new)?)?,
            8..=10 => linkat(dir, &old, other_dir, &new, AtFlags::empty())?,
            11 => symlinkat(vec![b't'; self.random.choice([1, 127, 128, 4095]).unwrap()], dir, &new)?,
            12 => self.make_special(dir, &new)?,
            13 => renameat(dir, &old, other_dir, &new)?,
            14 => unlinkat(dir, &old, AtFlags::empty())?,
            15 | 16 => self.set_status(&open(dir, &old)?)?,
            _ => self.set_xattrs(&open(dir, &old)?)?,
        }
        Ok(None)
    }

    fn name(&mut self) -> Vec<u8> {
        let length = self.random.choice([1, 3, 20, 255]).unwrap();
        let mut name: Vec<_> =
            (0..length).map(|_| self.random.u8(1..)).filter(|&byte| byte != b'/').collect();
        if self.random.u8(..10) == 0 {
            name.splice(..name.len().min(4), *b".wh.");
        }
        name
    }

    /// Returns bytes that are not zero, so that every block which gets one of them must be allocated again.
    fn data(&mut self, max_length: usize) -> Vec<u8> {
        let pattern: Vec<_> = (0..251).map(|_| self.random.u8(1..)).collect();
        let mut data = pattern.repeat(max_length / pattern.len() + 1);
        data.truncate(self.random.usize(1..=max_length));
        data
    }

    /// Gives `file` a size of up to the largest, and scattered data.
    fn write_sparse(&mut self, file: &File) -> io::Result<()> {
        let max_size =
            self.random.choice([1 << 26, 1 << 34, 1 << 39, 1 << 42, 1 << 55, MAX_FILE_BYTES]).unwrap();
        let size = if self.random.bool() { max_size } else { self.random.u64(max_size / 2..max_size) };
        let mut offsets = Vec::new();
        for _ in 0..self.random.choice([0, 1, 3, 30]).unwrap() {
            let near_last = offsets.last().map_or(0, |last| last + self.random.u64(..200_000));
            let anywhere = self.random.u64(..size);
            let near_end = size - self.random.u64(1..9000);
            let across_chunks = (anywhere >> 24 << 24).saturating_sub(100);
            offsets.push(
                self.random.choice([near_last, anywhere, near_end, across_chunks]).unwrap().min(size - 1),
            );
        }
        self.probes.entry(size).or_default().extend(&offsets);
        file.set_len(size)?;
        for offset in offsets {
            file.write_all_at(&self.data((size - offset).min(10_000).try_into().unwrap()), offset)?;
        }
        Ok(())
    }

    fn make_special(&mut self, dir: &File, name: &[u8]) -> io::Result<()> {
        use FileType::{BlockDevice, CharacterDevice, Fifo, Socket};
        let file_type = self.random.choice([BlockDevice, CharacterDevice, Fifo, Socket]).unwrap();
        let major = self.random.choice([0, 255, 256, 4095]).unwrap();
        let minor = self.random.choice([0, 255, 256, (1 << 20) - 1]).unwrap();
        Ok(mknodat(dir, name, file_type, Mode::RUSR, makedev(major, minor))?)
    }

    fn set_status(&mut self, inode: &File) -> io::Result<()> {
        let path = path_of(inode);
        let [uid, gid] = [(); 2].map(|()| self.random.choice([0, 65_535, 65_536, u32::MAX - 1]));
        chown(&path, uid, gid)?;
        let seconds =
            self.random.choice([i64::MIN, i64::MIN + 1, -1, 0, 1 << 32, i64::MAX - 1, i64::MAX]).unwrap();
        let time = Timespec { tv_sec: seconds, tv_nsec: self.random.choice([0, 1, 999_999_999]).unwrap() };
        utimensat(CWD, &path, &Timestamps { last_access: time, last_modification: time }, AtFlags::empty())?;
        fs::set_permissions(&path, Permissions::from_mode(self.random.u32(..=0o7777)))
    }

    fn set_xattrs(&mut self, inode: &File) -> io::Result<()> {
        let set = |name: &str, value: &[u8]| setxattr(path_of(inode), name, value, XattrFlags::empty());
        match self.random.u8(..8) {
            0 => set("user.largest", &[7; 1 << 16])?,
            // These come to more than one message of the link can hold.
            1 if !replace(&mut self.has_outgrown_a_message, true) => {
                (0..70).try_for_each(|number| set(&format!("user.large-{number}"), &[number; 62_000]))?
            }
            2 => (0..3000).try_for_each(|number| set(&format!("trusted.{number}"), b""))?,
            3 => set("security.capability", b"")?,
            4 => set("security.capability", &[[1, 0, 0, 2], [32, 0, 0, 0], [0; 4], [0; 4], [0; 4]].concat())?,
            5 => set(self.random.choice(["trusted.smolder.link", "trusted.overlay.opaque"]).unwrap(), b"y")?,
            6 => set("system.posix_acl_default", &acl(2))?,
            _ => set("system.posix_acl_access", &acl(self.random.choice([1, 8187]).unwrap()))?,
        }
        Ok(())
    }
}

/// Returns an ACL that names this many users. With 8187, it is the largest that Linux allows.
fn acl(users: u32) -> Vec<u8> {
    let entry = |tag: u8, id: u32| [[tag, 0, 5, 0], id.to_le_bytes()].concat();
    let named = (0..users).map(|uid| entry(0x02, uid));
    let rest = [0x04, 0x10, 0x20].map(|tag| entry(tag, u32::MAX));
    [vec![2, 0, 0, 0], entry(0x01, u32::MAX)].into_iter().chain(named).chain(rest).flatten().collect()
}
