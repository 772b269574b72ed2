//! Requests to a file server, from a client that had its files open before the gates were set. Needs root.
//!
//! The server has none of its usual confinement, so its own checks are all that keeps it in the share. The share
//! and what lies outside it are both in a small tmpfs, which is the root of one thread and goes with it.
//!
//! A request is a byte each for its opcode, its node and its user, then its body, and then [`END`]. Chance
//! seldom hits on a number that is in use, so a node byte from 128 sends the request with each of the first handles
//! or nodes at the start of its body, and one from 192 sends it to each of those nodes.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};

use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, OpenTreeFlags};
use rustix::thread::{CapabilitiesSecureBits, UnshareFlags};
use smolder_fuse::Session;
use smolder_fuse::gates::{Access, Rule};
use smolder_fuse::orders::{self, ControlSocket, Kind};
use smolder_fuse::wire::{self, Change, Create, Lock, Range, Reply, Request, Transfer, op};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::patch;

const END: u8 = 0xf5;
/// No input can hold it.
const SECRET: &[u8] = &[b's', b'e', b'c', END, b'r', b'e', b't'];
/// In place of an opcode: a new server takes up the saved state. A body is an offset and bytes to forge that with.
const RESTORE: u32 = 255;
/// Nodes 2 and on, each with its parent. The first eight are open, as handles 1 and on.
const NODES: [(u64, &str); 11] = [
    (1, "file"),
    (1, "sub"),
    (3, "ro"),
    (4, "file"),
    (1, "deny"),
    (6, "file"),
    (1, "other"),
    (1, "empty"),
    (1, "out"),
    (1, "leak"),
    (6, "link"),
];

pub fn seeds() -> Vec<Vec<u8>> {
    let ask = |opcode: u32, node: u8, parts: &[&[u8]]| {
        [&[opcode.try_into().unwrap(), node, node / 3], &parts.concat()[..], &[END]].concat()
    };
    let transfer = |handle| Transfer { handle, size: 200, ..Transfer::default() };
    let lock = |owner, kind, start, is_flock| Lock {
        handle: 1,
        owner,
        range: Range { start, end: 9, kind, pid: 0 },
        is_flock,
        unused: 0,
    };
    let change = Change { valid: 0x87f, handle: 1, size: 9, mode: 0o6755, ..Change::default() };
    let create = Create { flags: 2, mode: 0o644, ..Create::default() };
    let [one, two] = [1_u64, 2].map(u64::to_ne_bytes);
    [
        vec![
            ask(op::INIT, 0, &[&[7; 16]]),
            ask(op::WRITE, 2, &[transfer(1).as_bytes(), b"new"]),
            ask(op::READ, 5, &[transfer(4).as_bytes()]),
            ask(op::READDIR, 3, &[transfer(2).as_bytes()]),
            ask(op::FALLOCATE, 2, &[[1_u64, 0, 99, 0].as_bytes()]),
            ask(op::LSEEK, 2, &[[1_u64, 0, 3].as_bytes()]),
            ask(op::FSYNC, 2, &[&one, &one]),
            ask(op::OPEN, 5, &[&[0; 8]]),
        ],
        vec![
            ask(op::CREATE, 3, &[create.as_bytes(), b"new\0"]),
            ask(op::MKDIR, 1, &[[0o755, 0].as_bytes(), b"dir\0"]),
            ask(op::MKNOD, 1, &[[0o010_644, 0, 0, 0].as_bytes(), b"pipe\0"]),
            ask(op::SYMLINK, 1, &[b"up\0../outside\0"]),
            ask(op::LINK, 1, &[&two, b"twin\0"]),
            ask(op::RENAME, 1, &[&one, b"twin\0other\0"]),
            ask(op::RENAME2, 1, &[&one, &two, b"out\0dir\0"]),
            ask(op::UNLINK, 1, &[b"file\0"]),
            ask(op::RMDIR, 1, &[b"empty\0"]),
            ask(RESTORE, 0, &[]),
        ],
        vec![
            ask(op::SETATTR, 2, &[change.as_bytes()]),
            ask(op::GETATTR, 2, &[&one, &one]),
            ask(op::SETXATTR, 2, &[&one, b"user.a\0b"]),
            ask(op::GETXATTR, 2, &[&two, b"user.a\0"]),
            ask(op::LISTXATTR, 2, &[&[0; 8]]),
            ask(op::REMOVEXATTR, 2, &[b"user.a\0"]),
            ask(op::READLINK, 11, &[]),
            ask(op::STATFS, 1, &[]),
            ask(op::FORGET, 8, &[&one]),
            ask(op::BATCH_FORGET, 0, &[&one, &two, &one]),
        ],
        vec![
            ask(op::SETLK, 2, &[lock(1, libc::F_WRLCK, 0, 0).as_bytes()]),
            ask(op::SETLK, 2, &[lock(1, libc::F_RDLCK, 5, 0).as_bytes()]),
            ask(op::SETLK, 2, &[lock(1, libc::F_RDLCK, 0, 1).as_bytes()]),
            ask(RESTORE, 0, &[&[99, 0]]),
            ask(op::GETLK, 2, &[lock(2, libc::F_WRLCK, 0, 0).as_bytes()]),
            ask(op::SETLKW, 2, &[lock(2, libc::F_WRLCK, 0, 0).as_bytes()]),
            ask(op::INTERRUPT, 0, &[&one]),
            ask(op::FLUSH, 2, &[&one, &one, &one]),
            ask(op::RELEASE, 2, &[&one]),
        ],
        vec![
            ask(op::WRITE, 128 + 2, &[transfer(1).as_bytes(), b"new"]),
            ask(op::READ, 128 + 2, &[transfer(1).as_bytes()]),
            ask(op::READDIR, 128 + 3, &[transfer(2).as_bytes()]),
            ask(op::OPEN, 192, &[[0, 1].as_bytes()]),
            ask(op::SETATTR, 192, &[change.as_bytes()]),
            ask(op::UNLINK, 192, &[b"file\0"]),
        ],
    ]
    .map(|requests| requests.concat())
    .into()
}

pub fn run(input: &[u8]) -> bool {
    thread::scope(|scope| scope.spawn(|| enter().map(|()| check(input)).unwrap()).join().unwrap())
}

#[expect(unsafe_code, reason = "rustix has no safe way to unshare")]
fn enter() -> std::io::Result<()> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::FS | UnshareFlags::NEWNS) }?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let descriptors = mount::open_tree(CWD, "/proc/self/fd", flags)?;
    mount::mount("fuzz", "/proc", "tmpfs", MountFlags::NODEV | MountFlags::NOSUID, c"size=1m")?;
    rustix::process::chroot("/proc").and_then(|()| rustix::process::fchdir(descriptors))?;
    rustix::thread::set_capabilities_secure_bits(CapabilitiesSecureBits::NO_SETUID_FIXUP)?;

    ["/outside", "/share/sub/ro", "/share/deny", "/share/empty"].iter().try_for_each(fs::create_dir_all)?;
    for path in ["/share/file", "/share/other", "/share/sub/ro/file"] {
        fs::write(path, "text")
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o6755)))?;
    }
    let secret = Path::new(<std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(SECRET));
    for folder in ["/outside", "/share/deny"].map(Path::new) {
        [Path::new("file"), secret].iter().try_for_each(|name| fs::write(folder.join(name), SECRET))?;
    }
    symlink("../outside", "/share/out").and(symlink("/outside/file", "/share/leak"))?;
    symlink(secret, "/share/deny/link")
}

/// `path` and all that is beneath it.
fn walk(path: &Path) -> Vec<(PathBuf, fs::Metadata)> {
    let status = path.symlink_metadata().unwrap();
    let entries = status.is_dir().then(|| fs::read_dir(path).unwrap()).into_iter().flatten();
    // A path may grow too long to use.
    let below = entries.map(|entry| entry.unwrap().path()).filter(|path| path.as_os_str().len() < 4096);
    below.flat_map(|path| walk(&path)).chain([(path.into(), status)]).collect()
}

/// All that the client must not change.
fn guarded() -> impl PartialEq + std::fmt::Debug {
    let describe = |(path, status): (PathBuf, fs::Metadata)| {
        let times = [status.ctime(), status.ctime_nsec(), status.mtime(), status.mtime_nsec()];
        let content = status.is_file().then(|| fs::read(&path).unwrap());
        (path, [status.mode(), status.uid(), status.gid()], status.nlink(), times, content)
    };
    let trees = ["/outside", "/share/sub/ro", "/share/deny"].map(|path| walk(path.as_ref()));
    (fs::read_dir("/").unwrap().count(), trees.into_iter().flatten().map(describe).collect::<Vec<_>>())
}

fn check(input: &[u8]) -> bool {
    let (before, mut client) = (guarded(), Client::of(Session::new(share(), String::new()).unwrap()));
    for (node, (parent, name)) in (2..).zip(NODES) {
        client.ask(op::LOOKUP, parent, 0, &[name.as_bytes(), b"\0"].concat()).unwrap();
        if node < 10 {
            client
                .ask(
                    op::OPEN,
                    node,
                    0,
                    &[if matches!(name, "file" | "other") { 2 } else { 0 }, 0, 0, 0, 0, 0, 0, 0],
                )
                .unwrap();
        }
    }
    client.gate();
    let mut is_accepted = true;
    for request in input.split(|&byte| byte == END).take(64) {
        let &[opcode, node, user, ref body @ ..] = request else { continue };
        if u32::from(opcode) == RESTORE {
            let Some(next) = client.restore(body) else { return false };
            client = next;
            continue;
        }
        let send = |&id: &u8| {
            let (mut body, named) = (body.to_vec(), if node >= 192 { id } else { node % 32 });
            if (128..192).contains(&node) {
                patch(&mut body, 0, &[id]);
            }
            client.try_out((opcode % 64).into(), named.into(), user.cast_signed().into(), &body)
        };
        is_accepted &= (1..=if node < 128 { 1 } else { 12 }).filter(send).count() > 0;
    }
    client.end();
    assert_eq!(guarded(), before);
    let is_device = |kind: fs::FileType| kind.is_char_device() || kind.is_block_device();
    assert!(!walk("/share".as_ref()).iter().any(|(_, status)| is_device(status.file_type())));
    is_accepted
}

fn share() -> OwnedFd {
    File::open("/share").unwrap().into()
}

fn memory_file(bytes: &[u8]) -> File {
    let file = File::from(rustix::fs::memfd_create("fuzz", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).map(|()| file).unwrap()
}

struct Client {
    socket: BufReader<UnixStream>,
    control: BufReader<UnixStream>,
    server: JoinHandle<()>,
    last: u64,
    /// The opcodes of the requests that have had no reply yet.
    open: HashMap<u64, u32>,
}

impl Client {
    fn of(session: Session) -> Self {
        let [(socket, served), (control, orders)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let [served, orders] = [served, orders].map(|socket| File::from(OwnedFd::from(socket)));
        let server =
            thread::spawn(move || session.serve(&served, &served, Some(ControlSocket::new(orders))).unwrap());
        let [socket, control] = [socket, control].map(BufReader::new);
        Self { socket, control, server, last: 0, open: HashMap::new() }
    }

    /// `None` for an error. A request that has no reply, or none yet, gives no bytes.
    fn ask(&mut self, opcode: u32, node: u64, user: i32, body: &[u8]) -> Option<Vec<u8>> {
        self.last += 1;
        let (length, id) = ((size_of::<Request>() + body.len()).try_into().unwrap(), user.cast_unsigned());
        let request =
            Request { length, opcode, unique: self.last, node, uid: id, gid: id, ..Request::default() };
        if !matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT) {
            self.open.insert(self.last, opcode);
        }
        // The refusal of this one tells that the server is done with the other.
        let marker = Request { length: 40, ..Request::default() };
        self.socket.get_ref().write_all(&[request.as_bytes(), body, marker.as_bytes()].concat()).unwrap();
        let mut answer = Some(Vec::new());
        loop {
            let mut reply = Reply::new_zeroed();
            self.socket.read_exact(reply.as_mut_bytes()).unwrap();
            assert!(reply.length as usize <= wire::MAX_MESSAGE_BYTES && (-511..=0).contains(&reply.error));
            let mut bytes = vec![0; reply.length as usize - size_of::<Reply>()];
            self.socket.read_exact(&mut bytes).unwrap();
            assert!(!bytes.windows(SECRET.len()).any(|bytes| bytes == SECRET), "a secret was read");
            if reply.unique == 0 {
                assert!(self.open.values().all(|&opcode| opcode == op::SETLKW), "a request has no reply");
                return answer;
            }
            assert!(self.open.remove(&reply.unique).is_some(), "a reply has no request");
            if reply.unique == self.last {
                answer = (reply.error == 0).then_some(bytes);
            }
        }
    }

    /// Returns whether it was accepted. What it wrote must read back.
    fn try_out(&mut self, opcode: u32, node: u64, user: i32, body: &[u8]) -> bool {
        let Some(reply) = self.ask(opcode, node, user, body) else { return false };
        if opcode == op::WRITE {
            let (transfer, data) = Transfer::read_from_prefix(body).unwrap();
            let size = u32::read_from_prefix(&reply).unwrap().0;
            let read = self.ask(op::READ, node, 0, Transfer { size, ..transfer }.as_bytes());
            let appends = transfer.flags.cast_signed() & libc::O_APPEND != 0;
            assert!(appends || read.is_none_or(|read| read == data[..size as usize]), "a write is lost");
        }
        true
    }

    fn order(&mut self, kind: Kind, file: &File) {
        orders::send(self.control.get_ref(), kind, 1, Some(file)).unwrap();
        let mut line = String::new();
        self.control.read_line(&mut line).unwrap();
        assert_eq!(line, "1 \n");
    }

    fn gate(&mut self) {
        let rules = [("sub/ro", Access::ReadOnly), ("deny", Access::Deny)];
        let rules = rules.map(|(path, access)| Rule { path: path.into(), access });
        self.order(Kind::Gate, &memory_file(&Rule::encode(&rules)));
    }

    /// An import brings such a state. `None` if it was forged, and is refused.
    fn restore(mut self, forgery: &[u8]) -> Option<Self> {
        let (mut file, mut state) = (memory_file(b""), Vec::new());
        self.order(Kind::Save, &file);
        self.end();
        file.rewind().and_then(|()| file.read_to_end(&mut state)).unwrap();
        if let Ok((at, bytes)) = u16::read_from_prefix(forgery) {
            let (summed, sum) = state.split_last_chunk_mut().unwrap();
            patch(summed, at.into(), bytes);
            let fnv = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            *sum = summed.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_ne_bytes();
        }
        let restored = Session::restore(share(), String::new(), memory_file(&state));
        assert!(restored.is_ok() || forgery.len() > 2, "a server's own state is refused");
        let mut next = Self::of(restored.ok()?);
        next.gate();
        Some(next)
    }

    fn end(self) {
        self.socket.get_ref().shutdown(std::net::Shutdown::Write).unwrap();
        self.server.join().unwrap();
    }
}
