//! A staged directory over a guest's share, while both the sandbox and the host change it.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::mount::{UnmountFlags, unmount};
use smolder_fuse::staged::{Layers, release, serve};
use smolder_proto::AppliedEntry;
use tempfile::TempDir;

use crate::caching::{Share, assert_catches_up, change_at_random};
use crate::guest::{Guest, mount_fuse};

/// What a tree has at each path: the mode, and the text of a file or the target of a link.
type Files = BTreeMap<PathBuf, (u32, String)>;

struct Staged {
    mount_point: TempDir,
    guest: Guest,
    uppers: Share,
    share: Share,
}

impl Staged {
    /// Stages a share on a filesystem of this kind, which `fill` is given first.
    fn new(kind: &str, fill: impl FnOnce(&Path)) -> Self {
        let (share, uppers) = (Share::new(kind), Share::new("tmpfs"));
        fill(&share.path());
        let guest = Guest::new(&share.path());
        let signal = guest.listen_for_changes();
        let [upper, work] = ["upper", "work"].map(|name| {
            fs::create_dir(uppers.path().join(name)).unwrap();
            File::open(uppers.path().join(name)).unwrap().into()
        });
        let layers = Layers { lower: File::open(guest.path()).unwrap().into(), upper, work };
        let (device, mount_point) = mount_fuse();
        std::thread::spawn(move || serve(device, layers, signal, || ()).unwrap());
        Self { mount_point, guest, uppers, share }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.mount_point.path().join(name)
    }

    fn on_host(&self, name: &str) -> PathBuf {
        self.share.path().join(name)
    }

    fn upper(&self) -> PathBuf {
        self.uppers.path().join("upper")
    }

    /// Returns what the upper and the host's files come to together.
    fn expected(&self) -> Files {
        let mut merged = files(&self.share.path());
        for (path, file) in files(&self.upper()) {
            let is_dir = |(mode, _): &(u32, String)| mode & libc::S_IFMT == libc::S_IFDIR;
            if !(is_dir(&file) && merged.get(&path).is_some_and(is_dir)) {
                merged.retain(|other, _| !other.starts_with(&path));
            }
            if file.0 != libc::S_IFCHR {
                merged.insert(path, file);
            }
        }
        merged
    }

    /// Returns the entries of the upper, as an apply reads them.
    fn entries(&self) -> Vec<AppliedEntry> {
        let entry = |path: &PathBuf| {
            let full = self.upper().join(path);
            let status = full.symlink_metadata().unwrap();
            let size = if status.is_file() { status.len() } else { 0 };
            let content = match fs::read_link(&full) {
                Ok(target) => target.as_os_str().as_bytes().into(),
                Err(_) if size > 0 => {
                    smolder_sparse::digest(&File::open(&full).unwrap(), 0..size).unwrap().into()
                }
                Err(_) => Vec::new(),
            };
            let (mode, uid, gid) = (status.mode(), status.uid(), status.gid());
            AppliedEntry {
                tree: 1,
                path: path.as_os_str().as_bytes().into(),
                mode,
                uid,
                gid,
                size,
                content,
                other_names: u32::MAX,
            }
        };
        files(&self.upper()).keys().rev().map(entry).collect()
    }

    fn release(&self, entries: &[AppliedEntry]) {
        rustix::fs::statfs(self.guest.path()).unwrap();
        entries.iter().for_each(|entry| release(self.mount_point.path(), entry).unwrap());
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        unmount(self.mount_point.path(), UnmountFlags::FORCE | UnmountFlags::DETACH).unwrap();
    }
}

/// Reads a tree, by listing it and by asking for names that may not exist. Any error but a missing file is part of the
/// result.
fn files(root: &Path) -> Files {
    let mut files = Files::new();
    let mut dirs = vec![root.to_owned()];
    while let Some(dir) = dirs.pop() {
        let mut paths: Vec<_> =
            fs::read_dir(&dir).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
        let listed = paths.clone();
        paths.extend(
            ["a", "b", "c"].map(|name| dir.join(name)).into_iter().filter(|path| !listed.contains(path)),
        );
        for path in paths {
            let file = match path.symlink_metadata() {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound && !listed.contains(&path) => {
                    continue;
                }
                Err(error) => (0, error.to_string()),
                Ok(_) if !listed.contains(&path) => (0, "not listed".into()),
                Ok(status) if status.file_type().is_char_device() => (libc::S_IFCHR, String::new()),
                Ok(status) if status.is_dir() => {
                    dirs.push(path.clone());
                    (status.mode(), String::new())
                }
                Ok(status) if status.is_file() => {
                    (status.mode(), fs::read_to_string(&path).unwrap_or_else(|error| error.to_string()))
                }
                Ok(status) => (status.mode(), fs::read_link(&path).unwrap_or_default().display().to_string()),
            };
            files.insert(path.strip_prefix(root).unwrap().into(), file);
        }
    }
    files
}

/// Makes the tree under `root` equal to `wanted`, as an apply would.
fn write_files(root: &Path, wanted: &Files) {
    let current = files(root);
    let kind = |file: &(u32, String)| file.0 & libc::S_IFMT;
    for (path, file) in current.iter().rev() {
        let stays =
            |new: &(u32, String)| new == file || (kind(new), kind(file)) == (libc::S_IFDIR, libc::S_IFDIR);
        if !wanted.get(path).is_some_and(stays) {
            fs::remove_file(root.join(path)).or_else(|_| fs::remove_dir(root.join(path))).unwrap();
        }
    }
    for (path, file) in wanted.iter().filter(|(path, file)| current.get(*path) != Some(file)) {
        let path = root.join(path);
        match kind(file) {
            libc::S_IFLNK => symlink(&file.1, &path).unwrap(),
            libc::S_IFDIR => fs::create_dir_all(&path).unwrap(),
            _ => fs::write(&path, &file.1).unwrap(),
        }
        if kind(file) != libc::S_IFLNK {
            fs::set_permissions(path, Permissions::from_mode(file.0)).unwrap();
        }
    }
}

fn seeds(count: u64) -> impl Iterator<Item = Rng> {
    let first = std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * 100);
    (first..first + count).inspect(|seed| println!("seed {seed}")).map(Rng::with_seed)
}

/// Returns a random tree without hard links, which a copy-up would part.
fn random_files(random: &mut Rng) -> Files {
    let dir = tempfile::tempdir().unwrap();
    (0..300).for_each(|_| drop(change_at_random(random, dir.path())));
    files(dir.path())
}

#[test]
fn a_copy_up_leaves_out_overlay_attributes_that_a_user_of_the_host_has_set() {
    let staged = Staged::new("tmpfs", |root| {
        fs::create_dir(root.join("dir")).unwrap();
        for name in ["user.smolder.trusted.overlay.opaque", "user.smolder.trusted.kept"] {
            rustix::fs::setxattr(root.join("dir"), name, b"y", rustix::fs::XattrFlags::empty()).unwrap();
        }
    });
    fs::write(staged.path("dir/new"), "").unwrap();
    let has = |name| rustix::fs::getxattr(staged.upper().join("dir"), name, &mut [0; 1]).is_ok();
    assert!(has("trusted.kept") && !has("trusted.overlay.opaque"));
}

#[test]
fn random_operations_have_the_results_that_they_have_in_a_local_directory_and_leave_the_host_alone() {
    for mut random in seeds(20) {
        let initial = random_files(&mut random);
        let staged = Staged::new("tmpfs", |share| write_files(share, &initial));
        let local = tempfile::tempdir().unwrap();
        write_files(local.path(), &initial);
        for step in 0..150 {
            let operate = |mut random: Rng, root: &Path| match random.u8(..12) {
                0 => {
                    let [from, to] =
                        [(); 2].map(|()| root.join(random.choice(["a", "b", "a/b", "c/a"]).unwrap()));
                    renameat_with(CWD, from, CWD, to, RenameFlags::EXCHANGE).map_err(Into::into)
                }
                1 => fs::remove_dir_all(root.join(random.choice(["a", "b/c", "c/a"]).unwrap())),
                _ => change_at_random(&mut random, root),
            };
            let seed = random.fork();
            let [actual, expected] = [&staged.path(""), local.path()]
                .map(|root| operate(seed.clone(), root).map_err(|error| error.kind()));
            assert_eq!(actual, expected, "step {step}");
            if step % 10 == 9 {
                assert_eq!(files(&staged.path("")), files(local.path()), "step {step}");
                assert_eq!(staged.expected(), files(local.path()), "step {step}");
            }
        }
        assert_eq!(files(&staged.share.path()), initial);
    }
}

#[test]
fn random_changes_on_both_sides_with_applies_and_restores_leave_the_upper_over_the_hosts_files() {
    // A ramfs stands for the filesystems that cannot be watched.
    for (mut random, (kind, rounds)) in seeds(3).zip([("ext4", 80), ("tmpfs", 40), ("ramfs", 12)]) {
        let initial = random_files(&mut random);
        let staged = Staged::new(kind, |share| write_files(share, &initial));
        let change = |random: &mut Rng, root: PathBuf| {
            for _ in 0..8 {
                let error = change_at_random(random, &root).err().and_then(|error| error.raw_os_error());
                assert_ne!(error, Some(libc::ESTALE));
            }
        };
        for _ in 0..rounds {
            match random.u8(..10) {
                0..=3 => change(&mut random, staged.on_host("")),
                4..=6 => change(&mut random, staged.path("")),
                7 => staged.guest.restore(staged.guest.save(), || change(&mut random, staged.on_host(""))),
                _ => {
                    let (entries, expected) = (staged.entries(), staged.expected());
                    write_files(&staged.on_host(""), &expected);
                    staged.release(&entries);
                    assert_eq!(files(&staged.upper()), Files::new());
                }
            }
            assert_catches_up(|| files(&staged.path("")), staged.expected());
        }
    }
}

#[test]
fn open_files_and_directories_go_on_through_an_apply_and_through_the_hosts_changes() {
    let staged = Staged::new("ext4", |share| fs::write(share.join("replaced"), "old").unwrap());
    fs::create_dir(staged.path("dir")).unwrap();
    let dir = File::open(staged.path("dir")).unwrap();
    let in_dir = |name| format!("/proc/self/fd/{}/{name}", std::os::fd::AsRawFd::as_raw_fd(&dir));
    let mut log = File::options().append(true).create(true).open(in_dir("log")).unwrap();
    log.write_all(b"one").unwrap();
    fs::write(staged.path("edited"), "applied").unwrap();
    let mut replaced = File::open(staged.path("replaced")).unwrap();

    let entries = staged.entries();
    write_files(&staged.on_host(""), &staged.expected());
    fs::write(staged.path("edited"), "changed").unwrap();
    staged.release(&entries);
    assert_eq!(Vec::from_iter(files(&staged.upper()).into_keys()), [Path::new("edited")]);

    fs::write(staged.on_host("dir/new"), "host").unwrap();
    fs::rename(staged.on_host("edited"), staged.on_host("replaced")).unwrap();
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_else(|error| error.to_string());
    assert_catches_up(
        || [read(in_dir("new").as_ref()), read(&staged.path("replaced"))],
        ["host", "applied"].map(Into::into),
    );
    log.write_all(b" two").unwrap();
    assert_eq!([read(&staged.path("dir/log")), read(&staged.path("edited"))], ["one two", "changed"]);
    let mut text = String::new();
    replaced.read_to_string(&mut text).unwrap();
    assert_eq!((&*text, &*read(&staged.on_host("dir/log"))), ("old", "one"));
}

#[test]
fn a_large_directory_is_listed_whole_while_it_is_emptied() {
    let staged = Staged::new("ext4", |share| {
        fs::create_dir(share.join("dir")).unwrap();
        (0..1000).for_each(|number| fs::write(share.join(format!("dir/{number}")), "").unwrap());
    });
    (1000..2000).for_each(|number| fs::write(staged.path(&format!("dir/{number}")), "").unwrap());
    let removed = fs::read_dir(staged.path("dir"))
        .unwrap()
        .map(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    assert_eq!(removed.count(), 2000);
    fs::remove_dir(staged.path("dir")).unwrap();
}

#[test]
fn a_file_that_is_renamed_just_after_the_host_has_replaced_it_keeps_what_is_written_to_it() {
    let staged = Staged::new("ext4", |share| fs::write(share.join("other"), "").unwrap());
    for round in 0..20 {
        let [old, new] = ["old", "new"].map(|name| format!("{name}{round}"));
        fs::write(staged.on_host(&old), "first").unwrap();
        assert_catches_up(|| staged.path(&old).exists(), true);
        fs::write(staged.on_host("temporary"), "second").unwrap();
        fs::rename(staged.on_host("temporary"), staged.on_host(&old)).unwrap();
        rustix::fs::statfs(staged.guest.path()).unwrap();
        fs::rename(staged.path(&old), staged.path(&new)).unwrap();
        File::options().append(true).open(staged.path(&new)).unwrap().write_all(b" third").unwrap();
        assert_eq!(fs::read_to_string(staged.upper().join(&new)).unwrap(), "second third");
    }
}
