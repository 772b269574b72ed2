//! A server on a temporary directory, with methods that send it a client's requests.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use rustix::io::{Errno, Result};
use tempfile::TempDir;
use zerocopy::IntoBytes;

use crate::gates::{Access, Rule};
use crate::server::Server;
use crate::state;
use crate::wire::{
    AttrOut, Body, Dirent, EntryOut, FileLock, FlushIn, LockIn, ROOT, ReadWriteIn, Reply, Request, flag, op,
};

/// The owner of the record locks that a fixture takes.
const LOCK_OWNER: u64 = 9;

/// A served directory `share`, whose symbolic links lead out of it to `outside/secret`.
pub struct Fixture {
    temp_dir: TempDir,
    /// The directory that is served.
    share: PathBuf,
    server: Server,
}

/// A file that the client has open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OpenFile {
    pub node: u64,
    pub handle: u64,
}

/// Joins the parts of a saved state, and appends its checksum.
pub fn with_checksum(parts: &[&[u8]]) -> Vec<u8> {
    let mut state = parts.concat();
    let fnv = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    state.extend(state.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_ne_bytes());
    state
}

/// Returns the records of a state that has no deleted files, without their checksum.
pub fn records_of(state: &[u8]) -> &[u8] {
    &state[b"smolder-shares-2\n".len() + 16..state.len() - 8]
}

fn server_of(dir: &Path) -> Server {
    Server::new(File::open(dir).unwrap().into()).unwrap()
}

impl Fixture {
    pub fn new() -> Self {
        let temp_dir = tempfile::tempdir().unwrap();
        let path = |name: &str| temp_dir.path().join(name);
        fs::create_dir_all(path("share/sub")).unwrap();
        fs::create_dir(path("outside")).unwrap();
        fs::write(path("outside/secret"), "classified").unwrap();
        fs::write(path("share/file"), "text").unwrap();
        symlink("../outside", path("share/out")).unwrap();
        symlink(path("outside/secret"), path("share/leak")).unwrap();
        symlink(path("outside/new"), path("share/dangling")).unwrap();
        std::env::set_current_dir("/proc/self/fd").unwrap();
        Self { server: server_of(&path("share")), share: path("share"), temp_dir }
    }

    /// Makes a fixture whose server serves `dir` in place of its own share.
    pub fn serving(dir: &Path) -> Self {
        Self { server: server_of(dir), share: dir.into(), ..Self::new() }
    }

    /// Makes another server of the same share, as another sandbox would have.
    pub fn second_server(&self) -> Self {
        Self::serving(&self.path(""))
    }

    /// Returns the directory that holds `share` and `outside`.
    pub fn temp_dir(&self) -> &Path {
        self.temp_dir.path()
    }

    /// Returns the host's path of a file in the share.
    pub fn path(&self, name: &str) -> PathBuf {
        self.temp_dir().join("share").join(name)
    }

    /// Describes the files outside the share. Any change to one of them changes its ctime, and so this value.
    pub fn describe_outside(&self) -> Vec<(i64, i64, usize)> {
        let describe = |name| {
            let path = self.temp_dir().join(name);
            let metadata = path.metadata().unwrap();
            (metadata.ctime(), metadata.ctime_nsec(), fs::read_dir(path).map_or(0, Iterator::count))
        };
        ["", "outside", "outside/secret"].map(describe).into()
    }

    /// Makes this the server's only path rule.
    pub fn set_rule(&mut self, path: &str, access: Access) {
        self.server.gates.set_rules(&Rule::encode(&[Rule { path: path.into(), access }]));
    }

    pub fn save(&mut self) -> Vec<u8> {
        self.save_within(u64::MAX).unwrap()
    }

    pub fn save_within(&mut self, max_data_bytes: u64) -> io::Result<Vec<u8>> {
        let path = self.temp_dir().join("state");
        state::save(&mut self.server, "/data", File::create(&path)?, max_data_bytes)?;
        fs::read(path)
    }

    /// Replaces the server by a new one that restores `saved`.
    pub fn restore(&mut self, label: &str, saved: &[u8]) -> io::Result<()> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(saved).unwrap();
        self.server = server_of(&self.share);
        state::restore(&mut self.server, label, file, state::WhenFull::Fail)
    }

    /// Saves the state, ends the server, runs `meanwhile`, and restores the state into a new server.
    pub fn restart(&mut self, meanwhile: impl FnOnce(&Self)) {
        let saved = self.save();
        self.server = Server::default();
        meanwhile(self);
        self.restore("/data", &saved).unwrap();
    }

    /// Sends a request whose body is `parts`, and returns its reply's body. No reply at all is `EINVAL`.
    pub fn call(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>> {
        let request = Request { opcode, node, unique: 7, ..Request::default() };
        let mut output = Vec::new();
        self.server.handle(&[request.as_bytes(), &parts.concat()].concat(), &mut output).unwrap();
        let mut body = Body(&output);
        match body.take::<Reply>()? {
            Reply { error: 0, .. } => Ok(body.0.into()),
            Reply { error, .. } => Err(Errno::from_raw_os_error(-error)),
        }
    }

    pub fn look_up(&mut self, parent: u64, name: &[u8]) -> Result<u64> {
        let reply = self.call(op::LOOKUP, parent, &[name, b"\0"])?;
        Ok(Body(&reply).take::<EntryOut>()?.node)
    }

    /// Looks up an entry of the root.
    pub fn node(&mut self, name: &str) -> u64 {
        self.look_up(ROOT, name.as_bytes()).unwrap()
    }

    pub fn forget(&mut self, node: u64) {
        let _no_reply = self.call(op::FORGET, node, &[1_u64.as_bytes()]);
    }

    /// Returns the inode number that the client sees for a node.
    pub fn inode(&mut self, node: u64) -> Result<u64> {
        let reply = self.call(op::GETATTR, node, &[&[0; 16]])?;
        Ok(Body(&reply).take::<AttrOut>()?.attr.inode)
    }

    /// Looks up each component of `path`, and opens the last.
    pub fn open(&mut self, path: impl AsRef<[u8]>, flags: i32) -> OpenFile {
        let names = path.as_ref().split(|&byte| byte == b'/');
        let node = names.fold(ROOT, |parent, name| self.look_up(parent, name).unwrap());
        let reply = self.call(op::OPEN, node, &[[flags, 0].as_bytes()]).unwrap();
        OpenFile { node, handle: Body(&reply).take().unwrap() }
    }

    pub fn close(&mut self, file: OpenFile) {
        let body = FlushIn { handle: file.handle, lock_owner: LOCK_OWNER, unused: 0 };
        for opcode in [op::FLUSH, op::RELEASE] {
            self.call(opcode, file.node, &[body.as_bytes()]).unwrap();
        }
    }

    /// Reads up to 100 bytes.
    pub fn read(&mut self, file: OpenFile, offset: u64) -> Result<String> {
        let read = ReadWriteIn { handle: file.handle, offset, size: 100, ..ReadWriteIn::default() };
        Ok(String::from_utf8(self.call(op::READ, file.node, &[read.as_bytes()])?).unwrap())
    }

    pub fn write(&mut self, file: OpenFile, offset: u64, flags: i32, text: &str) -> Result<()> {
        let write = ReadWriteIn {
            handle: file.handle,
            offset,
            flags: flags.cast_unsigned(),
            ..ReadWriteIn::default()
        };
        self.call(op::WRITE, file.node, &[write.as_bytes(), text.as_bytes()]).map(drop)
    }

    /// Reads as many entries of a directory as fit in 512 bytes, each with its name.
    pub fn read_dir(&mut self, dir: OpenFile, offset: u64) -> Vec<(Dirent, String)> {
        let read = ReadWriteIn { handle: dir.handle, offset, size: 512, ..ReadWriteIn::default() };
        let reply = self.call(op::READDIR, dir.node, &[read.as_bytes()]).unwrap();
        let mut body = Body(&reply);
        let mut entries = Vec::new();
        while let Ok(entry) = body.take::<Dirent>() {
            let length = entry.name_length as usize;
            entries.push((entry, String::from_utf8(body.0[..length].into()).unwrap()));
            body.0 = &body.0[length.next_multiple_of(8)..];
        }
        entries
    }

    /// Takes or releases a record lock.
    pub fn lock(&mut self, file: OpenFile, kind: i32, start: u64, end: u64) -> Result<()> {
        let range = FileLock { start, end, kind, pid: 0 };
        let lock = LockIn { handle: file.handle, owner: LOCK_OWNER, range, ..LockIn::default() };
        self.call(op::SETLK, file.node, &[lock.as_bytes()]).map(drop)
    }

    pub fn flock(&mut self, file: OpenFile, kind: i32) -> Result<()> {
        let range = FileLock { kind, ..FileLock::default() };
        let lock = LockIn { handle: file.handle, range, flags: flag::LK_FLOCK, ..LockIn::default() };
        self.call(op::SETLK, file.node, &[lock.as_bytes()]).map(drop)
    }

    /// Returns the kind of record lock on one byte, as an owner with no locks of its own finds it.
    pub fn lock_kind_at(&mut self, file: OpenFile, byte: u64) -> i32 {
        let range = FileLock { start: byte, end: byte, kind: libc::F_WRLCK, pid: 0 };
        let lock = LockIn { handle: file.handle, range, ..LockIn::default() };
        let reply = self.call(op::GETLK, file.node, &[lock.as_bytes()]).unwrap();
        Body(&reply).take::<FileLock>().unwrap().kind
    }
}
