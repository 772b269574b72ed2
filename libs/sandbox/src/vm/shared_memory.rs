//! Lets a guest that has slept share its unchanged pages with the template or the checkpoint that it started from, its *origin*.
//!
//! Firecracker maps a guest's memory from a single file, and two files share no page cache even if they share their blocks. So a guest
//! that has changed only a few pages wakes from its origin's file, and the shim copies those pages into Firecracker's private mapping.
//!
//! The copy must come before Firecracker restores the devices, which read the guest's memory. Firecracker creates its KVM VM between
//! the mapping and that restore, so a seccomp filter holds its `KVM_CREATE_VM` call until the copy is done.
//!
//! The sandbox's own memory file is always complete. If anything here fails, or the origin is gone, the guest wakes from that file.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{Advice, fadvise};
use smolder_bpf::seccomp::{Answer, Filter, JUMP_IF_EQUAL, LOAD, Listener, NUMBER_OFFSET, RETURN};
use smolder_config::MIB;
use smolder_store::integrity::Stamp;
use smolder_vm_snapshot::SnapshotDir;
use smolder_vm_snapshot::files::{DIFF, MEMORY};
use smolder_vm_snapshot::memory::{ChangedPages, Memory, ProcessMemory};
use tokio::task::JoinSet;

use crate::host::awaitable;
use crate::task::blocking;

/// With more changed memory than this, copying costs more than sharing saves, so the guest wakes from its own file.
const MAX_CHANGED_BYTES: u64 = 16 * MIB;

/// The memory file that a guest started from, and the pages that the guest has changed since.
#[derive(Clone)]
pub struct OriginMemory {
    path: PathBuf,
    /// The inode number and the stamp of that file, which show whether it has been replaced or written to.
    identity: (u64, Stamp),
    changed: Arc<ChangedPages>,
}

/// The files with which one wake shares its origin's memory.
pub struct SharedMemory {
    origin_path: PathBuf,
    origin_file: Arc<File>,
    own_file: Arc<File>,
    changed: Arc<ChangedPages>,
}

/// Firecracker's call of `KVM_CREATE_VM`, which waits. Dropping this makes the call fail.
pub struct HeldCall {
    listener: Listener,
    id: u64,
}

fn identity(file: &Metadata) -> (u64, Stamp) {
    (file.ino(), Stamp::of(file))
}

impl OriginMemory {
    /// Describes `source`, to which `snapshot` has just been linked.
    pub fn new(source: &SnapshotDir, snapshot: &SnapshotDir) -> Option<Self> {
        let identity = identity(&snapshot.memory_path().metadata().ok()?);
        Some(Self { path: source.path(MEMORY), identity, changed: Arc::default() })
    }

    /// Adds the pages of the snapshot's diff file, if it has one. Every diff file must pass through here before it is merged or becomes a layer.
    pub fn with_diff(mut self, snapshot: &SnapshotDir) -> Option<Self> {
        match File::open(snapshot.path(DIFF)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            diff => Arc::make_mut(&mut self.changed).add(&diff.ok()?).ok()?,
        }
        Some(self)
    }

    /// Leaves out the pages that the guest has freed. Returns `None` if too many remain.
    pub fn after_merge(mut self, memory: &Memory) -> Option<Self> {
        Arc::make_mut(&mut self.changed).remove_freed(memory).ok()?;
        (self.changed.bytes() <= MAX_CHANGED_BYTES).then_some(self)
    }

    /// Opens the files for a wake of `snapshot`. Returns `None` if no pages or too many have changed, or if the origin's file has been
    /// replaced or written to.
    pub fn open(&self, snapshot: &SnapshotDir) -> Option<SharedMemory> {
        if !(1..=MAX_CHANGED_BYTES).contains(&self.changed.bytes()) {
            return None;
        }
        let origin_file = File::open(&self.path).ok()?;
        let own_file = File::open(snapshot.memory_path()).ok()?;
        (identity(&origin_file.metadata().ok()?) == self.identity).then(|| SharedMemory {
            origin_path: self.path.clone(),
            changed: Arc::clone(&self.changed),
            origin_file: origin_file.into(),
            own_file: own_file.into(),
        })
    }
}

impl SharedMemory {
    /// Returns the path of the file that Firecracker is to map.
    pub fn origin_path(&self) -> &Path {
        &self.origin_path
    }

    pub fn origin_file(&self) -> &Arc<File> {
        &self.origin_file
    }

    /// Begins to read the changed pages into the page cache.
    pub fn read_ahead(&self) {
        let changed = Arc::clone(&self.changed);
        let own_file = Arc::clone(&self.own_file);
        tokio::task::spawn_blocking(move || changed.read_ahead(&own_file));
    }

    /// Copies the changed pages into a VMM that has mapped the origin's file, and that a [`HeldCall`] keeps from going on.
    pub async fn copy_changed_pages(&self, vmm_pid: u32) -> io::Result<()> {
        let changed = Arc::clone(&self.changed);
        let [own_file, origin_file] = [&self.own_file, &self.origin_file].map(Arc::clone);
        let vmm = ProcessMemory::open(vmm_pid)?;
        blocking(move || changed.copy_into_process(&own_file, &vmm, &origin_file)).await
    }

    /// Starts a task that drops the sandbox's own file from the page cache, because Firecracker has a copy of the pages that were read.
    /// The delay keeps that work out of the wake.
    pub fn evict_own_file_after(self, delay: Duration) -> JoinSet<()> {
        let mut task = JoinSet::new();
        task.spawn(async move {
            tokio::time::sleep(delay).await;
            let _ = blocking(move || fadvise(&self.own_file, 0, None, Advice::DontNeed)).await;
        });
        task
    }
}

impl HeldCall {
    /// The filter with which Firecracker must be started.
    pub const FILTER: &Filter = {
        const SECOND_ARGUMENT_OFFSET: u32 = 24;
        const KVM_CREATE_VM: u32 = 0xae01;
        &[
            (LOAD, 0, 0, NUMBER_OFFSET),
            (JUMP_IF_EQUAL, 0, 2, syscalls::x86_64::Sysno::ioctl as u32),
            (LOAD, 0, 0, SECOND_ARGUMENT_OFFSET),
            (JUMP_IF_EQUAL, 1, 0, KVM_CREATE_VM),
            (RETURN, 0, 0, libc::SECCOMP_RET_ALLOW),
            (RETURN, 0, 0, libc::SECCOMP_RET_USER_NOTIF),
        ]
    };

    /// Waits for the call, by which time Firecracker has mapped the guest's memory.
    pub async fn receive(listener: Listener) -> io::Result<Self> {
        let listener = awaitable(listener.0)?;
        let has_exited = listener.readable().await?.ready().is_read_closed();
        let listener = Listener(listener.into_inner());
        let id = if has_exited { None } else { listener.receive() };
        Ok(Self { id: id.ok_or_else(|| io::Error::other("Firecracker has exited"))?, listener })
    }

    /// Lets the kernel carry the call out.
    pub fn release(self) {
        self.listener.answer(self.id, Answer::Continue);
    }
}
