//! A client goes on with a new server, after the host has done things to the files.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_APPEND, O_RDONLY, O_RDWR, O_TRUNC};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::Bench;
use crate::numbers::Numbers;
use crate::server::Server;
use crate::state;
use crate::wire::{
    AttributesOut, Body, Change, DirectoryEntry, EntryOut, Lock, ROOT, Range, Release, Transfer, op,
};

/// A node and a handle.
pub type Opened = (u64, u64);

impl Bench {
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join("share").join(name)
    }

    /// Another server of the same files.
    fn other(&self) -> Self {
        Self { server: Server::new(File::open(self.path("")).unwrap().into()).unwrap(), ..Self::new() }
    }

    pub fn save(&mut self) -> Vec<u8> {
        let path = self.folder.path().join("state");
        state::save(&mut self.server, "/data", File::create(&path).unwrap()).unwrap();
        fs::read(path).unwrap()
    }

    pub fn restore(&mut self, label: &str, saved: &[u8]) -> io::Result<()> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(saved).unwrap();
        self.server = Server::new(File::open(self.path("")).unwrap().into()).unwrap();
        state::restore(&mut self.server, label, file)
    }

    pub fn reboot<T>(&mut self, meanwhile: impl FnOnce(&Self) -> T) -> T {
        let saved = self.save();
        self.server = Server::default();
        let outcome = meanwhile(self);
        self.restore("/data", &saved).unwrap();
        outcome
    }

    fn child(&mut self, parent: u64, name: &[u8]) -> Result<u64> {
        Ok(Body(&self.ask(op::LOOKUP, parent, &[name, b"\0"])?).take::<EntryOut>()?.node)
    }

    pub fn open(&mut self, path: impl AsRef<[u8]>, flags: i32) -> Opened {
        let names = path.as_ref().split(|&byte| byte == b'/');
        let node = names.fold(ROOT, |parent, name| self.child(parent, name).unwrap());
        (node, Body(&self.ask(op::OPEN, node, &[[flags, 0].as_bytes()]).unwrap()).take().unwrap())
    }

    pub fn read(&mut self, (node, handle): Opened, offset: u64) -> Result<String> {
        let transfer = Transfer { handle, offset, size: 100, ..Transfer::default() };
        Ok(String::from_utf8(self.ask(op::READ, node, &[transfer.as_bytes()])?).unwrap())
    }

    pub fn write(&mut self, (node, handle): Opened, offset: u64, flags: i32, text: &str) -> Result<()> {
        let transfer = Transfer { handle, offset, flags: flags.cast_unsigned(), ..Transfer::default() };
        self.ask(op::WRITE, node, &[transfer.as_bytes(), text.as_bytes()]).map(drop)
    }

    fn inode(&mut self, node: u64) -> Result<u64> {
        Ok(Body(&self.ask(op::GETATTR, node, &[&[0; 16]])?).take::<AttributesOut>()?.attributes.inode)
    }

    fn list(&mut self, (node, handle): Opened, offset: u64) -> Vec<(DirectoryEntry, String)> {
        let transfer = Transfer { handle, offset, size: 512, ..Transfer::default() };
        let reply = self.ask(op::READDIR, node, &[transfer.as_bytes()]).unwrap();
        let (mut body, mut listed) = (Body(&reply), Vec::new());
        while let Ok(entry) = body.take::<DirectoryEntry>() {
            listed.push((entry, String::from_utf8(body.0[..entry.length as usize].into()).unwrap()));
            body.0 = &body.0[entry.length.next_multiple_of(8) as usize..];
        }
        listed
    }

    pub fn lock(&mut self, (node, handle): Opened, kind: i32, start: u64, end: u64) -> Result<()> {
        let lock = Lock { handle, owner: 9, range: Range { start, end, kind, pid: 0 }, ..Lock::default() };
        self.ask(op::SETLK, node, &[lock.as_bytes()]).map(drop)
    }

    fn flock(&mut self, (node, handle): Opened, kind: i32) -> Result<()> {
        let lock = Lock { handle, range: Range { kind, ..Range::default() }, is_flock: 1, ..Lock::default() };
        self.ask(op::SETLK, node, &[lock.as_bytes()]).map(drop)
    }

    /// The kind of lock that others have on that byte.
    pub fn locked(&mut self, (node, handle): Opened, byte: u64) -> i32 {
        let range = Range { start: byte, end: byte, kind: F_WRLCK, pid: 0 };
        let reply = self.ask(op::GETLK, node, &[Lock { handle, range, ..Lock::default() }.as_bytes()]);
        Body(&reply.unwrap()).take::<Range>().unwrap().kind
    }

    pub fn close(&mut self, (node, handle): Opened) {
        for opcode in [op::FLUSH, op::RELEASE] {
            self.ask(opcode, node, &[Release { handle, owner: 9, unused: 0 }.as_bytes()]).unwrap();
        }
    }

    fn forget(&mut self, node: u64) {
        let _no_reply = self.ask(op::FORGET, node, &[1_u64.as_bytes()]);
    }
}

#[test]
fn open_files_keep_their_contents_their_access_and_appending() {
    let mut bench = Bench::new();
    let (both, reader) = (bench.open("file", O_RDWR | O_TRUNC), bench.open("file", O_RDONLY));
    bench.write(both, 0, 0, "one").unwrap();
    bench.reboot(|bench| fs::write(bench.path("file"), "one two").unwrap());
    bench.write(both, 3, O_APPEND, " three").unwrap();
    bench.write(both, 4, 0, "2").unwrap();
    assert_eq!(bench.read(reader, 3).unwrap(), " 2wo three");
    assert_eq!(bench.write(reader, 0, 0, "x"), Err(Errno::BADF));
    assert_eq!(bench.open("sub", O_RDONLY), (both.0 + 1, reader.1 + 1));

    bench.forget(both.0);
    assert!(bench.inode(both.0).is_ok(), "it was looked up twice");
    bench.forget(both.0);
    assert_eq!(bench.inode(both.0), Err(Errno::STALE));
}

#[test]
fn a_renamed_directory_and_odd_names_are_found_again() {
    let mut bench = Bench::new();
    let names: [&[u8]; 2] = [b"sub/\xff\n\xfe", b"sub/x (deleted)"];
    let files = names.map(|name| {
        fs::write(bench.path("").join(OsStr::from_bytes(name)), "odd").unwrap();
        bench.open(name, O_RDONLY)
    });
    let sub = bench.node("sub");
    fs::rename(bench.path("sub"), bench.path("moved")).unwrap();
    fs::create_dir(bench.path("sub")).unwrap();
    bench.reboot(|_| ());
    assert_eq!(files.map(|file| bench.read(file, 0).unwrap()), ["odd"; 2]);
    assert_eq!((bench.node("moved"), bench.child(sub, b"\xff\n\xfe")), (sub, Ok(files[0].0)));
}

#[test]
fn deleted_files_are_stale_for_good_and_others_work() {
    let mut bench = Bench::new();
    let [early, late] = ["early", "late"].map(|name| {
        fs::write(bench.path(name), "old").unwrap();
        bench.open(name, O_RDWR)
    });
    let kept = bench.open("file", O_RDONLY);
    fs::remove_file(bench.path("early")).unwrap();
    ["early", "early (deleted)"].iter().for_each(|name| fs::write(bench.path(name), "new").unwrap());
    bench.reboot(|bench| fs::remove_file(bench.path("late")).unwrap());
    bench.reboot(|bench| fs::write(bench.path("late"), "new").unwrap());
    for gone in [early, late] {
        assert_eq!((bench.read(gone, 0), bench.inode(gone.0)), (Err(Errno::STALE), Err(Errno::STALE)));
        bench.close(gone);
        bench.forget(gone.0);
    }
    assert_eq!(bench.read(kept, 0).unwrap(), "text");
    assert!(bench.node("late") > kept.0);
}

#[test]
fn a_file_that_has_lost_one_of_two_names_is_found_by_the_other() {
    for removed in ["file", "link"] {
        let mut bench = Bench::new();
        let file = bench.open("file", O_RDONLY);
        bench.ask(op::LINK, ROOT, &[file.0.as_bytes(), b"link\0"]).unwrap();
        fs::remove_file(bench.path(removed)).unwrap();
        bench.reboot(|_| ());
        assert_eq!(bench.read(file, 0).unwrap(), "text");
    }
}

#[test]
fn a_recreated_file_keeps_its_node_and_a_number_of_its_own() {
    let mut bench = Bench::new();
    fs::write(bench.path("sub/hosts"), "old").unwrap();
    let (hosts, sub) = (bench.open("sub/hosts", O_RDONLY), bench.open("sub", O_RDONLY));
    let number = bench.inode(hosts.0).unwrap();
    for aside in ["first", "second"] {
        bench.reboot(|bench| {
            fs::rename(bench.path("sub/hosts"), bench.path(aside)).unwrap();
            fs::write(bench.path("sub/hosts"), "new").unwrap();
        });
        assert_eq!((bench.read(hosts, 0), bench.inode(hosts.0)), (Ok("new".into()), Ok(number)));
        assert!(bench.list(sub, 0).iter().any(|(entry, name)| name == "hosts" && entry.inode == number));
        let aside = bench.node(aside);
        assert_ne!(bench.inode(aside).unwrap(), number);
    }
}

#[test]
fn inode_numbers_outlast_a_change_of_device_numbers() {
    let (mut before, mut after) = (Numbers::default(), Numbers::default());
    before.place((8, 0));
    after.keep((9, 9), 5, before.place((8, 1)), before.shown((8, 1), 5));
    assert_eq!(after.shown((9, 9), 77), before.shown((8, 1), 77));
}

#[test]
fn a_listing_goes_on_where_it_was() {
    let mut bench = Bench::new();
    (0..100).for_each(|n| fs::write(bench.path(&format!("sub/{n}")), "").unwrap());
    let (sub, mut offset, mut names) = (bench.open("sub", O_RDONLY), 0, Vec::new());
    while let batch @ [.., (last, _)] = &bench.list(sub, offset)[..] {
        offset = last.next;
        names.extend(batch.iter().filter_map(|(_, name)| name.parse::<u32>().ok()));
        bench.reboot(|_| ());
    }
    names.sort_unstable();
    assert_eq!(names, Vec::from_iter(0..100));
}

#[test]
fn a_path_that_became_a_link_or_a_fifo_is_stale() {
    let mut bench = Bench::new();
    ["sub/secret", "pipe"].iter().for_each(|name| fs::write(bench.path(name), "").unwrap());
    let files = ["sub", "sub/secret", "file", "pipe"].map(|name| bench.open(name, O_RDONLY));
    let link = bench.node("out");
    bench.reboot(|bench| {
        for (name, target) in [("sub", "../outside"), ("file", "pipe.old")] {
            fs::rename(bench.path(name), bench.path(&format!("{name}.old"))).unwrap();
            symlink(target, bench.path(name)).unwrap();
        }
        fs::rename(bench.path("pipe"), bench.path("pipe.old")).unwrap();
        mknodat(CWD, bench.path("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    });
    for file in files {
        assert_eq!((bench.read(file, 0), bench.inode(file.0)), (Err(Errno::STALE), Err(Errno::STALE)));
    }
    assert_eq!(bench.ask(op::READLINK, link, &[]).unwrap(), b"../outside");
}

#[test]
fn locks_are_taken_again_exactly_as_they_were() {
    let (mut bench, mut random) = (Bench::new(), fastrand::Rng::with_seed(4));
    let mut other = bench.other();
    let (ours, theirs) = (bench.open("file", O_RDWR), other.open("file", O_RDWR));
    bench.flock(ours, F_RDLCK).unwrap();
    for _ in 0..200 {
        let (kind, start) = (random.choice([F_RDLCK, F_WRLCK, F_UNLCK]).unwrap(), random.u64(..24));
        let end = if random.u8(..10) == 0 { u64::MAX >> 1 } else { start + random.u64(..6) };
        bench.lock(ours, kind, start, end).unwrap();
        let mut bytes = || Vec::from_iter((0..32).map(|byte| other.locked(theirs, byte)));
        let before = bytes();
        bench.reboot(|_| ());
        assert_eq!(bytes(), before);
    }
    assert_eq!((other.flock(theirs, F_WRLCK), other.flock(theirs, F_RDLCK)), (Err(Errno::AGAIN), Ok(())));
    bench.close(ours);
    assert_eq!((other.flock(theirs, F_WRLCK), other.lock(theirs, F_WRLCK, 0, 99)), (Ok(()), Ok(())));
}

#[test]
fn a_handle_whose_lock_was_taken_meanwhile_fails() {
    let mut bench = Bench::new();
    let mut other = bench.other();
    let [first, second, whole, plain] = [(); 4].map(|()| bench.open("file", O_RDWR));
    let theirs = other.open("file", O_RDWR);
    bench.lock(first, F_WRLCK, 0, 0).unwrap();
    bench.lock(second, F_WRLCK, 5, 5).unwrap();
    bench.flock(whole, F_WRLCK).unwrap();
    bench.reboot(|_| other.lock(theirs, F_RDLCK, 5, 5).and(other.flock(theirs, F_RDLCK)).unwrap());
    assert_eq!(other.locked(theirs, 0), F_UNLCK);
    other.close(theirs);
    bench.reboot(|_| ());
    for lost @ (node, handle) in [first, second, whole] {
        let truncate = Change { valid: 1 << 3 | 1 << 6, handle, ..Change::default() };
        assert_eq!(bench.write(lost, 0, 0, "x"), Err(Errno::IO));
        assert_eq!(bench.ask(op::SETATTR, node, &[truncate.as_bytes()]), Err(Errno::IO));
        assert_eq!(bench.ask(op::GETATTR, node, &[[1, handle].as_bytes()]), Err(Errno::IO));
        bench.close(lost);
    }
    assert_eq!(bench.read(plain, 0).unwrap(), "text");
}

#[test]
fn a_damaged_or_foreign_state_is_refused() {
    let mut bench = Bench::new();
    bench.open("file", O_RDWR);
    let saved = bench.save();
    assert!(saved.starts_with(b"smolder-shares-1\n"));
    for at in 0..saved.len() {
        let mut changed = saved.clone();
        changed[at] ^= 1;
        for bad in [&changed, &saved[..at]] {
            assert!(bench.restore("/data", bad).unwrap_err().to_string().contains("damaged"));
        }
    }
    assert_eq!(
        bench.restore("/else", &saved).unwrap_err().to_string(),
        "the saved state is for other mounts: it has /data, and now there are /else"
    );
}
