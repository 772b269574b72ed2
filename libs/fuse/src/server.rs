//! Carries out FUSE requests. Each request gets at most one reply.

use std::collections::HashSet;
use std::ffi::CStr;
use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FallocateFlags, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::cache::{Cache, OwnChanges, Tables};
use crate::error::ProtocolError;
use crate::gates::Enforcer;
use crate::handles::{self, Handles, is_read_write, open_flags};
use crate::inode_numbers::InodeNumbers;
use crate::listing::Listing;
use crate::locks::Locks;
use crate::mappings::{Mappings, Others};
use crate::nodes::{Nodes, clear_setid, fd_path};
use crate::notice::Notice;
use crate::state::{CopyDir, Postponed};
use crate::wire::{
    self, Body, EntryOut, FOPEN_CACHE_DIR, FOPEN_DIRECT_IO, FOPEN_KEEP_CACHE, FlushIn, LockIn, MknodIn,
    NO_HANDLE, OpenIn, OpenOut, ROOT, ReadWriteIn, Request, SetattrIn, encode, fattr, feature, flag, op,
};
use crate::{create, sockets, trusted_xattr, xattr};

/// The features that this server asks of a client, beyond those of [`wire::negotiate`].
const FEATURES: u32 = feature::POSIX_LOCKS
    | feature::FLOCK_LOCKS
    | feature::POSIX_ACL
    | feature::DONT_MASK
    | feature::HANDLE_KILLPRIV_V2;

/// The further features for a client that caches.
const CACHE_FEATURES: u32 = feature::DO_READDIRPLUS | feature::READDIRPLUS_AUTO;

/// All that a server knows of its client. The methods that answer a request return the reply's body.
#[derive(Default)]
pub struct Server {
    pub nodes: Nodes,
    pub inode_numbers: InodeNumbers,
    pub handles: Handles,
    pub locks: Locks,
    pub mappings: Mappings,
    pub gates: Enforcer,
    pub cache: Cache,
    pub postponed: Postponed,
    /// The handles with IDs up to this one are from a saved state.
    pub last_restored_handle: u64,
    /// Without this, a restore cannot bring back the deleted files of read-only mounts.
    pub copy_dir: Option<CopyDir>,
    /// Whether `trusted.*` attributes keep their names. Otherwise [they are stored under other names](trusted_xattr).
    pub has_real_trusted_xattrs: bool,
}

impl Server {
    /// Makes a server for the directory `root`.
    pub fn new(root: OwnedFd) -> Result<Self> {
        let mut server = Self::default();
        server.nodes.add(&mut server.inode_numbers, root)?;
        Ok(server)
    }

    /// Carries out one request, and appends its reply to `output` unless it has none, or none yet. The notices of all
    /// earlier changes come before the reply.
    pub fn handle(&mut self, message: &[u8], output: &mut Vec<u8>) -> io::Result<()> {
        let mut body = Body(message);
        let request: Request = body.take().or(Err(ProtocolError::NoHeader))?;
        self.report_changes(OwnChanges::default(), output);
        match request.opcode {
            op::FORGET | op::BATCH_FORGET => self.forget(&request, body),
            op::INTERRUPT => self.interrupt(body, output),
            op::SETLK | op::SETLKW => self.set_lock(&request, body, output),
            op::ENABLE_CACHE => {
                let (cache, tables) = self.cache_and_tables();
                cache.enable(&tables, body.take() == Ok(1_u8));
            }
            _ => {
                let was_locked = self.locks.is_locked(request.node);
                let (cache, tables) = self.cache_and_tables();
                let result = cache.answer_replay(tables, &request, body).unwrap_or_else(|| {
                    self.gates.check(&self.nodes, &request, body).and_then(|()| self.answer(&request, body))
                });
                self.reply(&request, result.as_deref().map_err(|error| *error), output);
                if self.cache.fd().is_some()
                    && request.replayed_event == 0
                    && let Some(own) = OwnChanges::of(&request, body, result.is_ok(), was_locked)
                {
                    self.report_changes(own, output);
                }
            }
        }
        self.cache.flush(output);
        Ok(())
    }

    /// Appends the notices that are due to `output`. `own` has the changes that the client has just made itself.
    pub fn report_changes(&mut self, own: OwnChanges, output: &mut Vec<u8>) {
        let (cache, tables) = self.cache_and_tables();
        cache.check_open_files(tables.handles);
        cache.take_changes(tables, own);
        cache.flush(output);
    }

    /// Has the client check all that it has cached, once the notices are sent.
    pub fn reset_cache(&mut self) {
        let (cache, tables) = self.cache_and_tables();
        cache.reset(&tables);
    }

    /// Has a client that caches check the nodes that have been restored since it connected.
    pub fn recheck_restored(&mut self) {
        let (cache, tables) = self.cache_and_tables();
        if cache.is_enabled() {
            cache.enable(&tables, true);
        }
    }

    /// Tries again for the locks that requests wait for, and replies to each request whose wait is over.
    pub fn retry_locks(&mut self, output: &mut Vec<u8>) {
        let mut finished = Vec::new();
        let finish = |unique, node, result| finished.push((unique, node, result));
        self.locks.retry_waiters(&self.nodes, &mut self.handles, finish);
        for (unique, node, result) in finished {
            self.reply_to_lock(unique, node, result, output);
        }
    }

    /// Makes the client's nodes and handles on the mount of `fd` stale, and releases its locks there.
    pub fn withdraw(&mut self, fd: OwnedFd) -> Result<()> {
        self.reset_cache();
        let removed = self.nodes.remove_mount(fd)?;
        removed.iter().for_each(|&node| self.cache.remove(node));
        self.revoke(&removed, Errno::STALE);
        Ok(())
    }

    /// Has every later use of the client's handles of `nodes` fail with `error`, and releases its locks there.
    pub fn revoke(&mut self, nodes: &HashSet<u64>, error: Errno) {
        for (handle, node) in self.handles.revoke(nodes, error) {
            self.locks.release_all(node);
            self.mappings.remove(node, handle);
        }
    }

    /// Has every later use of a handle fail with `EIO`, because a restore could not take its lock again.
    /// The handle's holder counts on that lock, and must not go on as if it had it.
    pub fn mark_lock_lost(&mut self, handle: u64) {
        if let Some(node) = self.handles.fail(handle, Errno::IO) {
            self.mappings.remove(node, handle);
        }
    }

    /// Appends a reply to `output`. A client that acts on notices gets a socket's attributes inside one.
    fn reply(&self, request: &Request, result: Result<&[u8]>, output: &mut Vec<u8>) {
        let Request { opcode, unique, node, replayed_event, .. } = *request;
        let is_socket = || self.nodes.get(node).is_ok_and(|node| node.kind.is_socket());
        if opcode != op::GETATTR || replayed_event != 0 || !self.cache.is_enabled() || !is_socket() {
            return wire::reply(output, unique, result);
        }
        let mut reply = Vec::new();
        wire::reply(&mut reply, unique, result);
        let has_server = sockets::has_server(&self.nodes, &self.gates, node);
        Notice::Socket { node, has_server, reply }.encode(output);
    }

    fn cache_and_tables(&mut self) -> (&mut Cache, Tables<'_>) {
        let Self { cache, nodes, inode_numbers, handles, gates, .. } = self;
        (cache, Tables { nodes, inode_numbers, handles, gates })
    }

    fn forget(&mut self, request: &Request, mut body: Body) {
        // This is the number of lookups in a FORGET, and the number of entries in a batch.
        let Ok(count) = body.take::<u64>() else { return };
        if request.opcode == op::FORGET {
            return self.forget_lookups(request.node, count);
        }
        while let Ok([node, lookups]) = body.take::<[u64; 2]>() {
            self.forget_lookups(node, lookups);
        }
    }

    fn forget_lookups(&mut self, node: u64, lookups: u64) {
        self.postponed.forget(node, lookups);
        self.nodes.forget(node, lookups);
        if self.nodes.get(node).is_err() {
            self.cache.remove(node);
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
        self.reply_to_lock(request.unique, request.node, result, output);
    }

    /// A process that gets a lock must see all that the lock's last holder has done, so the notices of that come first.
    fn reply_to_lock(&mut self, unique: u64, node: u64, result: Result<()>, output: &mut Vec<u8>) {
        self.cache.invalidate_attributes(node);
        self.report_changes(OwnChanges::default(), output);
        reply_without_body(output, unique, result);
    }

    fn answer(&mut self, request: &Request, mut body: Body) -> Result<Vec<u8>> {
        let node = request.node;
        match request.opcode {
            op::INIT if self.cache.is_enabled() => wire::negotiate(body, FEATURES | CACHE_FEATURES),
            op::INIT => wire::negotiate(body, FEATURES),
            op::LOOKUP => match self.look_up(node, body.name()?) {
                Err(Errno::NOENT) => self.cache.absent_entry(node).map(encode).ok_or(Errno::NOENT),
                found => found,
            },
            op::GETATTR => self.get_attributes(node, body),
            op::SETATTR => self.set_attributes(node, &body.take()?),
            op::READLINK => Ok(fs::readlinkat(&self.nodes.get(node)?.fd, c"", [])?.into_bytes()),
            op::STATFS => self.nodes.get(node)?.statfs().map(encode),
            op::SYMLINK => self.look_up(node, create::symlink(&self.nodes.get(node)?.fd, request, body)?),
            op::MKNOD => self.make_node(request, body),
            op::MKDIR => self.look_up(node, create::directory(&self.nodes.get(node)?.fd, request, body)?),
            op::LINK => self.look_up(node, create::hard_link(&self.nodes, request, body)?),
            op::CREATE | op::TMPFILE => self.create(request, body),
            op::UNLINK => self.unlink(node, body, AtFlags::empty()),
            op::RMDIR => self.unlink(node, body, AtFlags::REMOVEDIR),
            op::RENAME | op::RENAME2 => self.rename(request, body),
            op::GETXATTR | op::LISTXATTR | op::SETXATTR | op::REMOVEXATTR if self.has_real_trusted_xattrs => {
                xattr::answer(self.nodes.get(node)?, request.opcode, body)
            }
            op::GETXATTR | op::SETXATTR | op::REMOVEXATTR => {
                trusted_xattr::access(self.nodes.get(node)?, request, body)
            }
            op::LISTXATTR => trusted_xattr::list(self.nodes.get(node)?, request, body),
            op::OPEN => self.open(node, body.take()?),
            op::OPENDIR => self.open_dir(node, body.take()?),
            op::READ
            | op::WRITE
            | op::READDIR
            | op::READDIRPLUS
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
            op::READ => self.mappings.read(&self.handles, node, &body.take()?),
            op::WRITE => {
                let write = body.take()?;
                Ok(encode(self.mappings.write(&self.handles, node, &write, body.0)? as u64))
            }
            op::READDIR | op::READDIRPLUS => {
                self.read_dir(node, &body.take()?, request.opcode == op::READDIRPLUS)
            }
            op::FLUSH => {
                self.locks.flush(node, body.take::<FlushIn>()?.lock_owner);
                Ok(Vec::new())
            }
            op::RELEASE | op::RELEASEDIR => {
                self.locks.release(node, handle);
                self.mappings.remove(node, handle);
                self.handles.close(handle);
                Ok(Vec::new())
            }
            op::FSYNCDIR if handle == NO_HANDLE => fs::fsync(self.open_as_dir(node)?).map(|()| Vec::new()),
            op::FSYNC | op::FSYNCDIR => self.fsync(handle, after_handle),
            op::FALLOCATE => self.fallocate(node, handle, after_handle),
            op::LSEEK => handles::seek(self.handles.file(handle)?, after_handle).map(encode),
            op::GETLK => {
                self.locks.find_conflict(&self.nodes, &self.handles, node, &body.take()?).map(encode)
            }
            _ => Err(Errno::NOSYS),
        }
    }

    fn look_up(&mut self, parent: u64, name: &CStr) -> Result<Vec<u8>> {
        let entry = self.nodes.look_up(&mut self.inode_numbers, parent, name)?;
        Ok(encode(self.with_caching(parent, name, entry)))
    }

    fn with_caching(&mut self, parent: u64, name: &CStr, mut entry: EntryOut) -> EntryOut {
        let (cache, tables) = self.cache_and_tables();
        cache.allow_entry(tables, parent, name, &mut entry);
        entry
    }

    fn attributes(&mut self, node: u64) -> Result<Vec<u8>> {
        let mut attributes = self.nodes.get(node)?.attributes(&mut self.inode_numbers)?;
        let (cache, mut tables) = self.cache_and_tables();
        cache.allow_attributes(&mut tables, node, &mut attributes);
        Ok(encode(attributes))
    }

    fn get_attributes(&mut self, node: u64, mut body: Body) -> Result<Vec<u8>> {
        // When the client reads from its page cache, this is the only request that it sends.
        if let Ok([flag::GETATTR_FH, _padding]) = body.take::<[u32; 2]>() {
            self.handles.check_usable(body.take()?)?;
        }
        self.attributes(node)
    }

    fn set_attributes(&mut self, node: u64, change: &SetattrIn) -> Result<Vec<u8>> {
        if change.valid & fattr::FH != 0 {
            self.handles.check_usable(change.handle)?;
        }
        if change.valid & fattr::SIZE != 0 {
            self.mappings.note_change(node, change.size);
        }
        self.nodes.get(node)?.set_attributes(change)?;
        self.attributes(node)
    }

    fn open(&mut self, node: u64, open: OpenIn) -> Result<Vec<u8>> {
        let flags = open_flags(open.flags);
        let file = self.nodes.get(node)?.open(flags)?;
        if flags.contains(OFlags::TRUNC) {
            self.mappings.note_change(node, 0);
        }
        if open.clears_setid() {
            clear_setid(&file)?;
        }
        let keeps_pages = self.cache.is_watched(node) && {
            let attr = self.nodes.get(node)?.attributes(&mut self.inode_numbers)?.attr;
            self.cache.open_file(node, &attr, !flags.intersects(OFlags::RWMODE | OFlags::TRUNC))
        };
        let mut opened = self.add_handle(file, node, flags)?;
        opened.open_flags |= if keeps_pages { FOPEN_KEEP_CACHE } else { 0 };
        Ok(encode(opened))
    }

    /// A directory whose listing may be cached gets no handle, so that the client can open it again without asking.
    fn open_dir(&mut self, node: u64, open: OpenIn) -> Result<Vec<u8>> {
        let Some(is_current) = self.cache.allow_listing(node) else { return self.open(node, open) };
        let open_flags = FOPEN_CACHE_DIR | if is_current { FOPEN_KEEP_CACHE } else { 0 };
        Ok(encode(OpenOut { handle: NO_HANDLE, open_flags, unused: 0 }))
    }

    fn open_as_dir(&self, node: u64) -> Result<OwnedFd> {
        self.nodes.get(node)?.open(OFlags::DIRECTORY)
    }

    fn read_dir(&mut self, node: u64, request: &ReadWriteIn, is_plus: bool) -> Result<Vec<u8>> {
        let mut listing = match request.handle {
            NO_HANDLE => Listing::read(&self.open_as_dir(node)?, request, is_plus)?,
            handle => Listing::read(self.handles.file(handle)?, request, is_plus)?,
        };
        let device = self.nodes.get(node)?.identity.device;
        listing.renumber(|inode| self.inode_numbers.client_number(device, inode));
        Ok(listing.encode(|name| {
            // What the client cannot cache, it would only have to look up again.
            self.cache.is_watched(node).then_some(())?;
            let entry = self.nodes.look_up_on_same_mount(&mut self.inode_numbers, node, name).ok()?;
            Some(self.with_caching(node, name, entry))
        }))
    }

    /// Gives a newly opened file a handle, through which the client can map it only if no other party can.
    fn add_handle(&mut self, file: OwnedFd, node: u64, flags: OFlags) -> Result<OpenOut> {
        if !is_read_write(flags) {
            return Ok(OpenOut { handle: self.handles.add(file, node, flags), ..OpenOut::default() });
        }
        let others =
            if self.locks.is_locked_by_others(node, &file) { Others::HaveLock } else { Others::Unknown };
        let handle = self.handles.add(file, node, flags);
        let may_map = self
            .mappings
            .add(&self.nodes, node, handle, others)
            .inspect_err(|_| self.handles.close(handle))?;
        Ok(OpenOut { handle, open_flags: if may_map { 0 } else { FOPEN_DIRECT_IO }, unused: 0 })
    }

    /// Carries out a `MKNOD`. For the [alias](sockets) of a socket, that only finds the socket.
    fn make_node(&mut self, request: &Request, body: Body) -> Result<Vec<u8>> {
        let mut arguments = body;
        arguments.take::<MknodIn>()?;
        let socket = sockets::find_by_alias(&self.nodes, arguments.name()?).filter(|_| request.node == ROOT);
        let Some(node) = socket else {
            let name = create::special_file_or_whiteout(&self.nodes.get(request.node)?.fd, request, body)?;
            return self.look_up(request.node, name);
        };
        let attr = self.nodes.get(node)?.attributes(&mut self.inode_numbers)?.attr;
        self.nodes.count_lookup(node);
        Ok(encode(EntryOut { node, attr, ..EntryOut::default() }))
    }

    fn create(&mut self, request: &Request, body: Body) -> Result<Vec<u8>> {
        let (file, name, flags) = create::regular_file(&self.nodes, request, body)?;
        let path_fd = fs::open(fd_path(&file), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let entry = self.nodes.add(&mut self.inode_numbers, path_fd)?;
        let opened =
            self.add_handle(file, entry.node, flags).inspect_err(|_| self.nodes.forget(entry.node, 1))?;
        let entry = name.map_or(entry, |name| self.with_caching(request.node, name, entry));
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

    fn fallocate(&mut self, node: u64, handle: u64, mut arguments: Body) -> Result<Vec<u8>> {
        let [offset, length]: [u64; 2] = arguments.take()?;
        let mode = FallocateFlags::from_bits_retain(arguments.take()?);
        // Allocating space changes no contents, but every other mode does.
        if !FallocateFlags::KEEP_SIZE.contains(mode) {
            self.mappings.note_change(node, offset);
        }
        fs::fallocate(self.handles.file(handle)?, mode, offset, length)?;
        Ok(Vec::new())
    }
}

fn reply_without_body(output: &mut Vec<u8>, unique: u64, result: Result<()>) {
    wire::reply(output, unique, result.map(|()| &[][..]));
}
