//! What a guest caches, and that it gives that up when another party changes it.

use std::fs::{self, File, FileTimes, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant, SystemTime};

use fastrand::Rng;

use crate::guest::Guest;
use crate::python::SPAWNING;

/// A test fails if a guest still shows old files after this long, which is the bound that the manual states.
const TIMEOUT: Duration = Duration::from_secs(2);

/// A share on a filesystem of its own, since what is cached depends on the filesystem.
pub struct Share(tempfile::TempDir);

impl Share {
    pub fn new(kind: &str) -> Self {
        let share = Self(tempfile::tempdir().unwrap());
        let mount = match kind {
            "ext4" => {
                "truncate -s 200M disk; mkfs.ext4 -qN 40000 disk; mount -o loop disk share; rmdir share/lost+found"
            }
            _ => "mount -t $0 share share",
        };
        let _no_server_ends = SPAWNING.lock();
        let script = format!("mkdir share; {mount}");
        assert!(
            Command::new("sh").args(["-ec", &script, kind]).current_dir(&share.0).status().unwrap().success()
        );
        share
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("share")
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        rustix::mount::unmount(self.path(), rustix::mount::UnmountFlags::DETACH).unwrap();
    }
}

/// Describes the tree under `dir` by listing it, and by asking for names that may not exist.
fn describe(dir: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name()).collect();
    names.sort();
    let mut lines = vec![format!("{names:?}")];
    for name in ["a", "b", "c"] {
        let path = dir.join(name);
        let Ok(status) = path.symlink_metadata() else { continue };
        let times = (status.mtime(), status.mtime_nsec(), status.ctime(), status.ctime_nsec());
        lines.push(format!("{name} {:o} {} {} {times:?}", status.mode(), status.nlink(), status.len()));
        if status.is_dir() {
            lines.extend(describe(&path));
        } else if status.is_file() {
            lines.push(format!("{:?}", fs::read_to_string(&path)));
        } else {
            lines.push(format!("{:?}", fs::read_link(&path)));
        }
    }
    lines
}

#[track_caller]
pub fn assert_catches_up<T: PartialEq + std::fmt::Debug>(mut observe: impl FnMut() -> T, expected: T) {
    let deadline = Instant::now() + TIMEOUT;
    while observe() != expected {
        // Only an observation that begins after the deadline counts, so a slow machine does not fail the test by itself.
        if Instant::now() > deadline {
            return assert_eq!(observe(), expected);
        }
    }
}

/// Makes a file look as if it had been left alone for an hour, so that a guest keeps its pages.
fn settle(path: &Path) -> std::io::Result<()> {
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1_000_000);
    File::open(path)?.set_times(FileTimes::new().set_modified(time))
}

pub fn change_at_random(random: &mut Rng, root: &Path) -> std::io::Result<()> {
    let mut path = || {
        (0..random.u8(1..=3)).fold(root.to_owned(), |path, _| path.join(random.char('a'..='c').to_string()))
    };
    let (path, other) = (path(), path());
    let text = random.u16(100..999).to_string();
    match random.u8(..12) {
        0 | 1 => fs::create_dir(path),
        2 | 3 => fs::write(&path, text).and_then(|()| settle(&path)),
        4 => File::options().write(true).open(path).and_then(|file| file.write_all_at(text.as_bytes(), 2)),
        5 | 6 => fs::rename(path, other),
        7 => fs::hard_link(path, other),
        8 => symlink(format!("nowhere/{text}"), path),
        9 => fs::set_permissions(path, Permissions::from_mode(0o700 | random.u32(..0o100))),
        10 => fs::remove_dir(path),
        _ => fs::remove_file(path),
    }
}

#[test]
fn after_random_changes_by_three_parties_all_see_the_same_files() {
    let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * 100);
    // A ramfs stands for the filesystems that cannot be watched.
    for (seed, kind) in (first_seed..).zip(["ext4", "ext4", "tmpfs", "ramfs"]) {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let share = Share::new(kind);
        let guests = [(); 2].map(|()| Guest::new(&share.path()));
        let roots = [share.path(), guests[0].path(), guests[1].path()];
        for round in 0..if kind == "ramfs" { 20 } else { 150 } {
            let root = random.choice(&roots).unwrap();
            let count = random.u8(1..6);
            if round % 50 == 49 {
                let change = || (0..30).for_each(|_| drop(change_at_random(&mut random, &roots[0])));
                guests[0].restore(guests[0].save(), change);
            } else {
                (0..count).for_each(|_| drop(change_at_random(&mut random, root)));
            }
            roots[1..].iter().for_each(|root| assert_catches_up(|| describe(root), describe(&roots[0])));
        }
    }
}

#[test]
fn a_guest_that_reads_all_the_while_ends_with_the_last_change() {
    let share = Share::new("ext4");
    let guest = Guest::new(&share.path());
    let mut random = Rng::with_seed(1);
    for _ in 0..100 {
        std::thread::scope(|scope| {
            let writer =
                scope.spawn(|| (0..40).for_each(|_| drop(change_at_random(&mut random, &share.path()))));
            while !writer.is_finished() {
                describe(&guest.path());
            }
        });
        assert_catches_up(|| describe(&guest.path()), describe(&share.path()));
    }
}

#[test]
fn a_tree_that_has_been_seen_needs_no_request_until_it_changes() {
    let share = Share::new("ext4");
    for number in 0..200 {
        let dir = share.path().join((number / 20).to_string());
        fs::create_dir_all(&dir).unwrap();
        fs::write(dir.join(number.to_string()), vec![1; 300_000]).unwrap();
    }
    settle(&share.path().join("0/0")).unwrap();
    let guest = Guest::new(&share.path());
    let root = File::open(guest.path()).unwrap();
    let root = PathBuf::from(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&root)));
    let requests_of = |work: &dyn Fn()| {
        let before = guest.requests();
        work();
        guest.requests() - before
    };
    let scan = || {
        for dir in fs::read_dir(&root).unwrap().map(|entry| entry.unwrap().path()) {
            assert!(!dir.join("missing").exists());
            fs::read_dir(dir).unwrap().for_each(|entry| assert!(entry.unwrap().path().is_file()));
        }
    };
    // Another test may have the kernel drop its caches at any time, so each count is waited for.
    assert_catches_up(|| requests_of(&scan), 0);
    // The requests are to open, flush and release the file.
    assert_catches_up(|| requests_of(&|| drop(fs::read(root.join("0/0")).unwrap())) <= 3, true);
    fs::write(share.path().join("3/missing"), "").unwrap();
    assert_catches_up(|| root.join("3/missing").exists(), true);
}

#[test]
fn a_guest_catches_up_when_the_kernel_has_dropped_events() {
    let share = Share::new("ext4");
    fs::create_dir_all(share.path().join("a/b")).unwrap();
    fs::write(share.path().join("b"), "old").unwrap();
    let guest = Guest::new(&share.path());
    describe(&guest.path());
    let _in_use = ["a/b", "b"].map(|name| File::open(guest.path().join(name)).unwrap());
    guest.while_not_reading(|| {
        for _ in 0..30_000 {
            fs::create_dir(share.path().join("flood"))
                .and_then(|()| fs::remove_dir(share.path().join("flood")))
                .unwrap();
        }
        fs::rename(share.path().join("a/b"), share.path().join("a/c")).unwrap();
        fs::rename(share.path().join("b"), share.path().join("c")).unwrap();
    });
    assert_catches_up(|| describe(&guest.path()), describe(&share.path()));
}

#[test]
fn whoever_gets_a_lock_sees_all_that_the_last_holder_did() {
    let share = Share::new("ext4");
    let path = share.path().join("lock");
    let on_host = File::create(&path).unwrap();
    let guest = Guest::new(&share.path());
    let in_guest = File::open(guest.path().join("lock")).unwrap();
    for round in 0..500 {
        on_host.lock().unwrap();
        on_host.set_len(round).unwrap();
        fs::write(path.with_file_name(round.to_string()), "").unwrap();
        on_host.unlock().unwrap();

        in_guest.lock().unwrap();
        assert_eq!(in_guest.metadata().unwrap().len(), round);
        assert_eq!(
            [round, round + 1].map(|name| guest.path().join(name.to_string()).exists()),
            [true, false]
        );
        in_guest.unlock().unwrap();
    }
}

#[test]
fn a_store_to_a_mapping_on_the_host_reaches_an_open_file_and_a_newly_opened_one() {
    let share = Share::new("ext4");
    let path = share.path().join("file");
    fs::write(&path, "a").unwrap();
    settle(&path).unwrap();
    let mut host = crate::python::Python::start(&share.path());
    host.run("map_file()");
    let guest = Guest::new(&share.path());
    let open = File::open(guest.path().join("file")).unwrap();
    let read_open = || {
        let mut byte = [0];
        open.read_exact_at(&mut byte, 0).map(|()| byte).unwrap()
    };
    assert_eq!(read_open(), *b"a");
    host.run("m[0:1] = b'b'");
    assert_catches_up(read_open, *b"b");
    // The second store to a page changes no time.
    for text in ["c", "d"] {
        host.run(&format!("m[0:1] = b'{text}'"));
        assert_eq!(fs::read_to_string(guest.path().join("file")).unwrap(), text);
    }
}
