//! One request in, at most one reply out.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, SeekFrom, Uid};
use rustix::io::{Errno, Result};
use rustix::thread::{set_thread_res_gid, set_thread_res_uid};
use zerocopy::{Immutable, IntoBytes};

use crate::files::{Files, open_flags};
use crate::gates::Gates;
use crate::locks::Locks;
use crate::nodes::{Nodes, clear_setid, path_of};
use crate::numbers::Numbers;
use crate::wire::{self, Body, Change, Create, Lock, MakeNode, Open, Release, Request, Usage, feature, op};

const FEATURES: u32 = feature::POSIX_LOCKS
    | feature::FLOCK_LOCKS
    | feature::POSIX_ACL
    | feature::DONT_MASK
    | feature::SERVER_CLEARS_SETID;

/// In a change of attributes, such as `ftruncate`.
const BY_HANDLE: u32 = 1 << 6;

#[derive(Default)]
pub struct Server {
    pub nodes: Nodes,
    pub numbers: Numbers,
    pub files: Files,
    pub locks: Locks,
    pub gates: Gates,
}

fn bytes(value: impl IntoBytes + Immutable) -> Vec<u8> {
    value.as_bytes().into()
}

fn nothing((): ()) -> Vec<u8> {
    Vec::new()
}

fn count(count: usize) -> Vec<u8> {
    bytes(count as u64)
}

/// What `make` creates belongs to the request's user, and gets its group and mode as usual.
fn as_author<T>(request: &Request, umask: u32, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let assume = |uid, gid| {
        set_thread_res_gid(None, Gid::from_raw_unchecked(gid), None)?;
        set_thread_res_uid(None, Uid::from_raw_unchecked(uid), None)
    };
    rustix::process::umask(Mode::from_raw_mode(umask));
    if (request.uid, request.gid) == (0, 0) {
        return make();
    }
    let made = assume(request.uid, request.gid).and_then(|()| make());
    assume(0, 0).and(made)
}

impl Server {
    pub fn new(root: OwnedFd) -> Result<Self> {
        let mut server = Self::default();
        server.nodes.add(&mut server.numbers, root)?;
        Ok(server)
    }

    pub fn handle(&mut self, message: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let mut body = Body(message);
        let request: Request = body.take().map_err(|_| io::Error::other("a FUSE request has no header"))?;
        let result = match request.opcode {
            op::FORGET | op::BATCH_FORGET | op::INTERRUPT => {
                self.note(&request, body, output);
                return Ok(());
            }
            op::SETLK | op::SETLKW => match self.lock(&request, body) {
                Ok(false) => return Ok(()),
                taken => taken.map(|_| Vec::new()),
            },
            _ => self
                .gates
                .admit(&self.nodes, &request, Body(body.0))
                .and_then(|()| self.answer(&request, body)),
        };
        wire::reply(output, request.unique, result.as_deref().map_err(|error| *error));
        Ok(())
    }

    /// Makes all that the client has on the same mount as `inode` stale, and gives up its locks there.
    pub fn withdraw(&mut self, inode: OwnedFd) -> Result<()> {
        let gone = self.nodes.remove_beside(inode)?;
        for (handle, node) in self.files.revoke(|node| gone.contains(&node)) {
            self.locks.release(node, handle);
        }
        Ok(())
    }

    /// The requests that have no reply.
    fn note(&mut self, request: &Request, mut body: Body, output: &mut Vec<u8>) {
        let Ok(number) = body.take::<u64>() else { return };
        match request.opcode {
            op::FORGET => self.nodes.forget(request.node, number),
            op::BATCH_FORGET => {
                while let Ok([node, lookups]) = body.take::<[u64; 2]>() {
                    self.nodes.forget(node, lookups);
                }
            }
            // All others are answered by now. A freeze interrupts too, and the client then asks again.
            _ => {
                for (unique, ..) in self.locks.waiters.extract_if(.., |(unique, ..)| *unique == number) {
                    wire::reply(output, unique, Err(Errno::INTR));
                }
            }
        }
    }

    /// False if the request now waits.
    fn lock(&mut self, request: &Request, mut body: Body) -> Result<bool> {
        let lock: Lock = body.take()?;
        self.files.check_node(lock.handle, request.node)?;
        match self.locks.set(&self.nodes, &mut self.files, request.node, &lock) {
            Err(Errno::AGAIN) if request.opcode == op::SETLKW => {
                self.locks.wait(request.unique, request.node, lock).map(|()| false)
            }
            set => set.map(|()| true),
        }
    }

    pub fn retry_locks(&mut self, output: &mut Vec<u8>) {
        for (unique, node, lock) in std::mem::take(&mut self.locks.waiters) {
            match self.locks.set(&self.nodes, &mut self.files, node, &lock) {
                Err(Errno::AGAIN) => self.locks.waiters.push((unique, node, lock)),
                set => wire::reply(output, unique, set.map(|()| &[][..])),
            }
        }
    }

    fn answer(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let id = request.node;
        match request.opcode {
            op::INIT => wire::negotiate(body, FEATURES),
            op::LOOKUP => self.nodes.look_up(&mut self.numbers, id, body.name()?).map(bytes),
            op::GETATTR => {
                // A read from the client's cache asks no more than this.
                if let Ok([1, _]) = body.take::<[u32; 2]>() {
                    self.files.check(body.take()?)?;
                }
                self.nodes.attributes(&mut self.numbers, id).map(bytes)
            }
            op::SETATTR => {
                let change: Change = body.take()?;
                if change.valid & BY_HANDLE != 0 {
                    self.files.check(change.handle)?;
                }
                self.nodes.get(id)?.change(&change)?;
                self.nodes.attributes(&mut self.numbers, id).map(bytes)
            }
            op::READLINK => Ok(fs::readlinkat(&self.nodes.get(id)?.fd, c"", [])?.into_bytes()),
            op::STATFS => usage(&self.nodes.get(id)?.fd),
            op::SYMLINK | op::MKNOD | op::MKDIR | op::LINK => {
                let name = self.make(request, body)?;
                self.nodes.look_up(&mut self.numbers, id, name).map(bytes)
            }
            op::CREATE => self.create(request, body),
            op::UNLINK | op::RMDIR => {
                let flags = if request.opcode == op::RMDIR { AtFlags::REMOVEDIR } else { AtFlags::empty() };
                fs::unlinkat(&self.nodes.get(id)?.fd, body.name()?, flags).map(nothing)
            }
            op::RENAME | op::RENAME2 => {
                let (from, to) = (&self.nodes.get(id)?.fd, &self.nodes.get(body.take()?)?.fd);
                let [flags, _] = if request.opcode == op::RENAME2 { body.take()? } else { [0_u32; 2] };
                // A whiteout is a device node.
                let flags = fs::RenameFlags::from_bits(flags);
                let flags = flags.filter(|flags| !flags.contains(fs::RenameFlags::WHITEOUT));
                fs::renameat_with(from, body.name()?, to, body.name()?, flags.ok_or(Errno::INVAL)?)
                    .map(nothing)
            }
            op::SETXATTR | op::GETXATTR | op::LISTXATTR | op::REMOVEXATTR => {
                xattr(request.opcode, &path_of(&self.nodes.get(id)?.fd), body)
            }
            op::OPEN | op::OPENDIR => {
                let (open, node): (Open, _) = (body.take()?, self.nodes.get(id)?);
                let file = node.open(open_flags(open.flags))?;
                if open.clears_setid() {
                    clear_setid(&file)?;
                }
                Ok(bytes(self.files.add(file, id, open_flags(open.flags))))
            }
            op::READ
            | op::WRITE
            | op::READDIR
            | op::FLUSH
            | op::RELEASE
            | op::RELEASEDIR
            | op::FSYNC
            | op::FSYNCDIR
            | op::FALLOCATE
            | op::LSEEK
            | op::GETLK => self.on_open_file(request, body),
            _ => Err(Errno::NOSYS),
        }
    }

    /// Each of these begins with its handle.
    fn on_open_file(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        self.files.check_node(Body(body.0).take()?, request.node)?;
        match request.opcode {
            op::READ => self.files.read(&body.take()?),
            op::WRITE => self.files.write(&body.take()?, body.0).map(count),
            op::READDIR => {
                let device = self.nodes.get(request.node)?.identity.device;
                self.files.list(&body.take()?, |inode| self.numbers.shown(device, inode))
            }
            op::FLUSH => {
                let closed: Release = body.take()?;
                self.locks.flush(request.node, closed.owner);
                Ok(Vec::new())
            }
            op::RELEASE | op::RELEASEDIR => {
                let closed = body.take()?;
                self.locks.release(request.node, closed);
                self.files.close(closed);
                Ok(Vec::new())
            }
            op::FSYNC | op::FSYNCDIR => {
                let (file, flags): (_, u32) = (self.files.get(body.take()?)?, body.take()?);
                if flags & 1 == 0 { fs::fsync(file) } else { fs::fdatasync(file) }.map(nothing)
            }
            op::FALLOCATE => {
                let ([handle, offset, length], mode): ([u64; 3], _) = (body.take()?, body.take()?);
                let mode = fs::FallocateFlags::from_bits_retain(mode);
                fs::fallocate(self.files.get(handle)?, mode, offset, length).map(nothing)
            }
            op::LSEEK => {
                let [handle, offset]: [u64; 2] = body.take()?;
                let from = match body.take()? {
                    libc::SEEK_DATA => SeekFrom::Data(offset),
                    libc::SEEK_HOLE => SeekFrom::Hole(offset),
                    _ => return Err(Errno::INVAL),
                };
                fs::seek(self.files.get(handle)?, from).map(bytes)
            }
            _ => self.locks.test(&self.files, request.node, &body.take()?).map(bytes),
        }
    }

    /// Returns the new entry's name.
    fn make<'a>(&self, request: &Request, mut body: Body<'a>) -> Result<&'a CStr> {
        let parent = &self.nodes.get(request.node)?.fd;
        match request.opcode {
            op::SYMLINK => {
                let (name, target) = (body.name()?, body.text()?);
                as_author(request, 0, || fs::symlinkat(target, parent, name)).map(|()| name)
            }
            op::MKDIR => {
                let ([mode, umask], name): ([u32; 2], _) = (body.take()?, body.name()?);
                as_author(request, umask, || fs::mkdirat(parent, name, Mode::from_raw_mode(mode)))
                    .map(|()| name)
            }
            op::MKNOD => {
                let (MakeNode { mode, umask, .. }, name) = (body.take()?, body.name()?);
                let (kind, mode) = (FileType::from_raw_mode(mode), Mode::from_raw_mode(mode));
                if !matches!(kind, FileType::RegularFile | FileType::Fifo | FileType::Socket) {
                    return Err(Errno::PERM);
                }
                as_author(request, umask, || fs::mknodat(parent, name, kind, mode, 0)).map(|()| name)
            }
            _ => {
                let (old, name) = (self.nodes.get(body.take()?)?, body.name()?);
                if old.kind.is_char_device() || old.kind.is_block_device() {
                    return Err(Errno::PERM);
                }
                fs::linkat(CWD, path_of(&old.fd), parent, name, AtFlags::SYMLINK_FOLLOW).map(|()| name)
            }
        }
    }

    fn create(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let (Create { flags, mode, umask, .. }, name) = (body.take()?, body.name()?);
        let parent = &self.nodes.get(request.node)?.fd;
        let new = open_flags(flags) | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = match as_author(request, umask, || {
            fs::openat(parent, name, new, Mode::from_raw_mode(mode))
        }) {
            // Someone else has just made it. This has the client look again, and check its permissions.
            Err(Errno::EXIST) if !OFlags::from_bits_retain(flags).contains(OFlags::EXCL) => Err(Errno::STALE),
            opened => opened,
        }?;
        let inode = fs::open(path_of(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let entry = self.nodes.add(&mut self.numbers, inode)?;
        Ok([entry.as_bytes(), self.files.add(file, entry.node, open_flags(flags)).as_bytes()].concat())
    }
}

fn usage(inode: &OwnedFd) -> Result<Vec<u8>> {
    let usage = fs::fstatvfs(inode)?;
    let small = |value: u64| u32::try_from(value).or(Err(Errno::OVERFLOW));
    Ok(bytes(Usage {
        counts: [usage.f_blocks, usage.f_bfree, usage.f_bavail, usage.f_files, usage.f_ffree],
        block_size: small(usage.f_bsize)?,
        longest_name: small(usage.f_namemax)?,
        fragment_size: small(usage.f_frsize)?,
        ..Usage::default()
    }))
}

fn xattr(opcode: u32, path: &str, mut body: Body) -> Result<Vec<u8>> {
    if opcode == op::REMOVEXATTR {
        return fs::removexattr(path, body.text()?).map(nothing);
    }
    let [room, flags]: [u32; 2] = body.take()?;
    if opcode == op::SETXATTR {
        return fs::setxattr(path, body.text()?, body.0, fs::XattrFlags::from_bits_retain(flags))
            .map(nothing);
    }
    let mut value = Vec::with_capacity((room as usize).min(1 << 16));
    let length = match (opcode, room) {
        (op::GETXATTR, 0) => fs::getxattr(path, body.text()?, &mut [0_u8; 0]),
        (op::GETXATTR, _) => fs::getxattr(path, body.text()?, spare_capacity(&mut value)),
        (_, 0) => fs::listxattr(path, &mut [0_u8; 0]),
        _ => fs::listxattr(path, spare_capacity(&mut value)),
    }?;
    Ok(if room == 0 { count(length) } else { value })
}
