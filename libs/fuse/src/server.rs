//! Carries out FUSE requests. Each request gets at most one reply.

use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags, RenameFlags, SeekFrom};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::error::ProtocolError;
use crate::gates::Enforcer;
use crate::handles::{Handles, open_flags};
use crate::inode_numbers::InodeNumbers;
use crate::locks::Locks;
use crate::nodes::{Nodes, clear_setid, fd_path};
use crate::wire::{
    self, Body, FlushIn, LockIn, OpenIn, Request, SetattrIn, encode, fattr, feature, flag, op,
};
use crate::{create, xattr};

/// The features that this server asks of a client, beyond those of [`wire::negotiate`].
const FEATURES: u32 = feature::POSIX_LOCKS
    | feature::FLOCK_LOCKS
    | feature::POSIX_ACL
    | feature::DONT_MASK
    | feature::HANDLE_KILLPRIV_V2;

/// All that a server knows of its client. The methods that answer a request return the reply's body.
#[derive(Default)]
pub struct Server {
    pub nodes: Nodes,
    pub inode_numbers: InodeNumbers,
    pub handles: Handles,
    pub locks: Locks,
    pub gates: Enforcer,
}

impl Server {
    /// Makes a server for the directory `root`.
    pub fn new(root: OwnedFd) -> Result<Self> {
        let mut server = Self::default();
        server.nodes.add(&mut server.inode_numbers, root)?;
        Ok(server)
    }

    /// Carries out one request, and appends its reply to `output` unless it has none, or none yet.
    pub fn handle(&mut self, message: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let mut body = Body(message);
        let request: Request = body.take().or(Err(ProtocolError::NoHeader))?;
        match request.opcode {
            op::FORGET | op::BATCH_FORGET => self.forget(&request, body),
            op::INTERRUPT => self.interrupt(body, output),
            op::SETLK | op::SETLKW => self.set_lock(&request, body, output),
            _ => {
                let allowed = self.gates.check(&self.nodes, &request, body);
                let result = allowed.and_then(|()| self.answer(&request, body));
                wire::reply(output, request.unique, result.as_deref().map_err(|error| *error));
            }
        }
        Ok(())
    }

    /// Tries again for the locks that requests wait for, and replies to each request whose wait is over.
    pub fn retry_locks(&mut self, output: &mut Vec<u8>) {
        let finish = |unique, result| reply_without_body(output, unique, result);
        self.locks.retry_waiters(&self.nodes, &mut self.handles, finish);
    }

    /// Makes the client's nodes and handles on the mount of `fd` stale, and releases its locks there.
    pub fn withdraw(&mut self, fd: OwnedFd) -> Result<()> {
        let removed = self.nodes.remove_mount(fd)?;
        for (handle, node) in self.handles.revoke(|node| removed.contains(&node)) {
            self.locks.release(node, handle);
        }
        Ok(())
    }

    fn forget(&mut self, request: &Request, mut body: Body) {
        // This is the number of lookups in a FORGET, and the number of entries in a batch.
        let Ok(count) = body.take::<u64>() else { return };
        if request.opcode == op::FORGET {
            return self.nodes.forget(request.node, count);
        }
        while let Ok([node, lookups]) = body.take::<[u64; 2]>() {
            self.nodes.forget(node, lookups);
        }
    }

    /// Ends a wait for a lock. Every other kind of request has been answered before its interrupt is read.
    /// Freezing the client's process interrupts a wait too, and the process asks again when it is thawed.
    fn interrupt(&mut self, mut body: Body, output: &mut Vec<u8>) {
        let Ok(unique) = body.take() else { return };
        for _ in 0..self.locks.remove_waiters(unique) {
            wire::reply(output, unique, Err(Errno::INTR));
        }
    }

    /// Carries out a `SETLK` or a `SETLKW`. The latter gets no reply for as long as it waits.
    fn set_lock(&mut self, request: &Request, mut body: Body, output: &mut Vec<u8>) {
        let lock: LockIn = match body.take() {
            Ok(lock) => lock,
            Err(error) => return reply_without_body(output, request.unique, Err(error)),
        };
        let mut result = self
            .handles
            .check_node(lock.handle, request.node)
            .and_then(|()| self.locks.set(&self.nodes, &mut self.handles, request.node, &lock));
        if result == Err(Errno::AGAIN) && request.opcode == op::SETLKW {
            result = self.locks.add_waiter(request.unique, request.node, lock);
            if result.is_ok() {
                return;
            }
        }
        reply_without_body(output, request.unique, result);
    }

    fn answer(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let node = request.node;
        match request.opcode {
            op::INIT => wire::negotiate(body, FEATURES),
            op::LOOKUP => self.look_up(node, body.name()?),
            op::GETATTR => self.get_attributes(node, body),
            op::SETATTR => self.set_attributes(node, &body.take()?),
            op::READLINK => Ok(fs::readlinkat(&self.nodes.get(node)?.fd, c"", [])?.into_bytes()),
            op::STATFS => self.nodes.get(node)?.statfs().map(encode),
            op::SYMLINK => self.look_up(node, create::symlink(&self.nodes, request, body)?),
            op::MKNOD => self.look_up(node, create::special_file(&self.nodes, request, body)?),
            op::MKDIR => self.look_up(node, create::directory(&self.nodes, request, body)?),
            op::LINK => self.look_up(node, create::hard_link(&self.nodes, request, body)?),
            op::CREATE => self.create(request, body),
            op::UNLINK => self.unlink(node, body, AtFlags::empty()),
            op::RMDIR => self.unlink(node, body, AtFlags::REMOVEDIR),
            op::RENAME | op::RENAME2 => self.rename(request, body),
            op::GETXATTR => xattr::get(self.nodes.get(node)?, body),
            op::LISTXATTR => xattr::list(self.nodes.get(node)?, body),
            op::SETXATTR => xattr::set(self.nodes.get(node)?, body),
            op::REMOVEXATTR => xattr::remove(self.nodes.get(node)?, body),
            op::OPEN | op::OPENDIR => self.open(node, body.take()?),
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
            | op::GETLK => self.answer_for_handle(request, body),
            _ => Err(Errno::NOSYS),
        }
    }

    /// Answers a request whose body begins with a handle.
    fn answer_for_handle(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let node = request.node;
        let mut after_handle = body;
        let handle = after_handle.take()?;
        self.handles.check_node(handle, node)?;
        match request.opcode {
            op::READ => self.handles.read(&body.take()?),
            op::WRITE => {
                let write = body.take()?;
                Ok(encode(self.handles.write(&write, body.0)? as u64))
            }
            op::READDIR => {
                let device = self.nodes.get(node)?.identity.device;
                self.handles.read_dir(&body.take()?, |inode| self.inode_numbers.client_number(device, inode))
            }
            op::FLUSH => {
                self.locks.flush(node, body.take::<FlushIn>()?.lock_owner);
                Ok(Vec::new())
            }
            op::RELEASE | op::RELEASEDIR => {
                self.locks.release(node, handle);
                self.handles.close(handle);
                Ok(Vec::new())
            }
            op::FSYNC | op::FSYNCDIR => self.fsync(handle, after_handle),
            op::FALLOCATE => self.fallocate(handle, after_handle),
            op::LSEEK => self.lseek(handle, after_handle),
            op::GETLK => self.locks.find_conflict(&self.handles, node, &body.take()?).map(encode),
            _ => Err(Errno::NOSYS),
        }
    }

    fn look_up(&mut self, parent: u64, name: &CStr) -> Result<Vec<u8>> {
        self.nodes.look_up(&mut self.inode_numbers, parent, name).map(encode)
    }

    fn get_attributes(&mut self, node: u64, mut body: Body) -> Result<Vec<u8>> {
        // When the client reads from its page cache, this is the only request that it sends.
        if let Ok([flag::GETATTR_FH, _padding]) = body.take::<[u32; 2]>() {
            self.handles.check_usable(body.take()?)?;
        }
        self.nodes.get(node)?.attributes(&mut self.inode_numbers).map(encode)
    }

    fn set_attributes(&mut self, node: u64, change: &SetattrIn) -> Result<Vec<u8>> {
        if change.valid & fattr::FH != 0 {
            self.handles.check_usable(change.handle)?;
        }
        let node = self.nodes.get(node)?;
        node.set_attributes(change)?;
        node.attributes(&mut self.inode_numbers).map(encode)
    }

    fn open(&mut self, node: u64, open: OpenIn) -> Result<Vec<u8>> {
        let flags = open_flags(open.flags);
        let file = self.nodes.get(node)?.open(flags)?;
        if open.clears_setid() {
            clear_setid(&file)?;
        }
        Ok(encode(self.handles.add(file, node, flags)))
    }

    fn create(&mut self, request: &Request, body: Body) -> Result<Vec<u8>> {
        let (file, flags) = create::regular_file(&self.nodes, request, body)?;
        let path_fd = fs::open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let entry = self.nodes.add(&mut self.inode_numbers, path_fd)?;
        let opened = self.handles.add(file, entry.node, flags);
        Ok([entry.as_bytes(), opened.as_bytes()].concat())
    }

    fn unlink(&self, parent: u64, mut body: Body, flags: AtFlags) -> Result<Vec<u8>> {
        fs::unlinkat(&self.nodes.get(parent)?.fd, body.name()?, flags)?;
        Ok(Vec::new())
    }

    fn rename(&self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let old_parent = &self.nodes.get(request.node)?.fd;
        let new_parent = &self.nodes.get(body.take()?)?.fd;
        let [flags, _padding] = if request.opcode == op::RENAME2 { body.take()? } else { [0_u32; 2] };
        let flags = RenameFlags::from_bits(flags).ok_or(Errno::INVAL)?;
        // A whiteout is a device node, and the client may make none.
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL);
        }
        let old_name = body.name()?;
        let new_name = body.name()?;
        fs::renameat_with(old_parent, old_name, new_parent, new_name, flags)?;
        Ok(Vec::new())
    }

    fn fsync(&self, handle: u64, mut arguments: Body) -> Result<Vec<u8>> {
        let file = self.handles.file(handle)?;
        let flags: u32 = arguments.take()?;
        if flags & flag::FSYNC_FDATASYNC == 0 {
            fs::fsync(file)?;
        } else {
            fs::fdatasync(file)?;
        }
        Ok(Vec::new())
    }

    fn fallocate(&self, handle: u64, mut arguments: Body) -> Result<Vec<u8>> {
        let [offset, length]: [u64; 2] = arguments.take()?;
        let mode = FallocateFlags::from_bits_retain(arguments.take()?);
        fs::fallocate(self.handles.file(handle)?, mode, offset, length)?;
        Ok(Vec::new())
    }

    /// Finds data or a hole. The client carries out every other kind of seek by itself.
    fn lseek(&self, handle: u64, mut arguments: Body) -> Result<Vec<u8>> {
        let offset = arguments.take()?;
        let position = match arguments.take()? {
            libc::SEEK_DATA => SeekFrom::Data(offset),
            libc::SEEK_HOLE => SeekFrom::Hole(offset),
            _ => return Err(Errno::INVAL),
        };
        fs::seek(self.handles.file(handle)?, position).map(encode)
    }
}

fn reply_without_body(output: &mut Vec<u8>, unique: u64, result: Result<()>) {
    wire::reply(output, unique, result.map(|()| &[][..]));
}
