//! The files of one snapshot, in the directory of a template, a sandbox or a checkpoint.
//!
//! A snapshot's memory is a stack of up to three parts, of which the higher ones win:
//!
//! | Part | Files | Written |
//! |---|---|---|
//! | The diff file | `changes` | By Firecracker, at each suspend and each checkpoint |
//! | The layers | `changes.0`, `changes.1`, ... | Never. Each is the diff file of a checkpoint |
//! | The base | `template-memory`, `template-sums` | Never. These are links to another snapshot's memory |
//!
//! A sandbox begins with only a base. A merge folds the stack into the snapshot's own `memory` and `sums`,
//! which take the place of the base, and into which later diff files are merged directly. Firecracker can
//! load a snapshot only when its memory is a single file.
//!
//! A snapshot also holds the very Firecracker program that wrote it, so an upgrade cannot strand it.

mod checksum;
pub(crate) mod checksum_list;
pub(crate) mod dir;
pub(crate) mod layers;
pub(crate) mod merge;
pub(crate) mod names;
pub(crate) mod stamps;
pub(crate) mod state;
mod suspend;

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use smolder_config::Paths;
use smolder_store::layout::snapshot::SUSPEND_RECORD;
use smolder_store::reserve::Reserve;

use self::dir::Dir;
pub use self::names::{
    CACHED, DIFF, DISK, FIRECRACKER, JAILER, MEMORY, MODULES, SHARES, SPILL, STATE, archive_name,
    image_disk_name, writable_disk_name,
};
use crate::manifest::Manifest;
use crate::memory::{Memory, PageMap};

/// The directory of one snapshot. All of the snapshot's state is in its files.
#[derive(Clone)]
pub struct SnapshotDir(pub PathBuf);

impl SnapshotDir {
    pub(crate) fn dir(&self) -> Dir<'_> {
        Dir::new(&self.0)
    }

    // Paths and single files.

    /// Returns the path of the file `name` in the snapshot.
    pub fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    /// Returns the path of the memory file that Firecracker is to map.
    pub fn memory_path(&self) -> PathBuf {
        self.path(if self.dir().has(MEMORY) { MEMORY } else { names::BASE_MEMORY })
    }

    /// Returns the path of an image disk. Any file will do for a disk that the guest has never used, so the
    /// sandbox container's image disk stands in for one that the snapshot lacks.
    pub fn image_disk(&self, index: u32) -> PathBuf {
        let path = self.path(&image_disk_name(index));
        if path.exists() { path } else { self.path(DISK) }
    }

    /// Links `disk` into the snapshot as an image disk, and returns the link's path. The link outlasts the
    /// disk's container, because the guest may still have one of the image's files open.
    pub fn set_image_disk(&self, index: u32, disk: &Path) -> io::Result<PathBuf> {
        let name = image_disk_name(index);
        self.dir().link(disk, &name)?;
        Ok(self.path(&name))
    }

    /// Returns the path of a writable disk.
    pub fn writable_disk(&self, index: u32) -> PathBuf {
        self.path(&writable_disk_name(index))
    }

    /// Copies Firecracker and its jailer in, durably. They may be on another filesystem, so no link will do.
    pub fn copy_programs(&self, paths: &Paths) -> io::Result<()> {
        for (source, name) in [(&paths.firecracker, FIRECRACKER), (&paths.jailer, JAILER)] {
            let copy = self.path(name);
            fs::copy(source, &copy)?;
            fs::set_permissions(&copy, Permissions::from_mode(0o755))?;
            File::open(&copy)?.sync_all()?;
        }
        Ok(())
    }

    /// Reads the manifest. This fails for a snapshot whose guest agent is older than this release supports.
    pub fn manifest(&self) -> io::Result<Manifest> {
        self.dir().manifest()
    }

    /// Opens the memory of a snapshot that is merged.
    pub fn memory(&self) -> io::Result<Memory> {
        merge::open_memory(self.dir())
    }

    /// Returns whether the snapshot can tell which pages the guest has freed. If not, it keeps those pages.
    pub fn knows_free_pages(&self) -> io::Result<bool> {
        Ok(state::page_map(self.dir())?.is_known())
    }

    /// Makes the directory's entries durable.
    pub fn sync_dir(&self) -> io::Result<()> {
        self.dir().sync()
    }

    // Checks for damage.

    /// Fails if the VM's state, the file server's state or the page map is damaged.
    pub fn check_state(&self) -> io::Result<()> {
        state::check(self.dir())
    }

    /// Fails if the page map is damaged. A guest would run without the map, but its next diff file could
    /// not be merged.
    pub fn check_page_map(&self) -> io::Result<()> {
        state::page_map(self.dir()).map(drop)
    }

    /// Returns whether the base, or else the snapshot's own memory, is as it was when it was last merged
    /// or verified. This reads none of the memory.
    pub fn is_verified(&self) -> bool {
        stamps::is_memory_verified(self.dir())
    }

    /// Returns whether [`Self::is_verified`] can ever be true on the snapshot's filesystem.
    pub fn can_stay_verified(&self) -> bool {
        stamps::are_supported(self.dir())
    }

    /// Drops the checksum of the file server's state, which is about to be saved again although no new
    /// snapshot of the VM is written.
    pub fn forget_shares_checksum(&self) -> io::Result<()> {
        checksum_list::remove_states(self.dir(), &[SHARES])
    }

    /// Merges the snapshot, checks all of it, and commits the merge.
    pub fn verify(&self) -> io::Result<Memory> {
        self.check_state()?;
        merge::finish(self.dir(), merge::merge_and_verify(self.dir()))
    }

    // The base and the layers.

    /// Returns whether the snapshot has its own memory file, and so needs no base.
    pub fn is_merged(&self) -> bool {
        layers::is_merged(self.dir())
    }

    /// Returns whether the snapshot's memory is only its base, and so can be loaded without a merge.
    pub fn is_unchanged(&self) -> bool {
        layers::is_unchanged(self.dir())
    }

    /// Replaces this snapshot by links to the merged snapshot `source`, which may be removed afterwards.
    /// No VMM may be using this snapshot.
    pub fn link_from(&self, source: &Self) -> io::Result<()> {
        layers::link_from(self.dir(), source.dir())
    }

    /// Does what [`Self::link_from`] does, but leaves this snapshot with no memory. It cannot be merged, or loaded from a file,
    /// before [`Self::rebase`].
    pub fn link_all_but_memory_from(&self, source: &Self) -> io::Result<()> {
        layers::link_without_memory(self.dir(), source.dir())
    }

    /// Links the snapshot's own memory file and its checksums into `dir`, which can then be given to [`Self::rebase`].
    pub fn link_memory_into(&self, dir: &Self) -> io::Result<()> {
        names::OWN_AND_BASE.into_iter().try_for_each(|(own, _)| dir.dir().link(&self.path(own), own))
    }

    /// Removes the snapshot's own memory file and its checksums.
    pub fn remove_memory(&self) -> io::Result<()> {
        layers::remove_own_memory(self.dir())
    }

    /// Turns the snapshot's own memory into a base, which is never written again, so that
    /// [`Self::link_layers_from`] can share it.
    pub fn share_as_base(&self) -> io::Result<()> {
        layers::share_as_base(self.dir())
    }

    /// Turns the diff file into a layer. A VMM may be using the snapshot, and a failure leaves the diff file
    /// as it was.
    pub fn push_layer(&self) -> io::Result<()> {
        layers::push(self.dir())
    }

    /// Makes this empty directory the same snapshot as `source`, by hard links. The memory of `source` must
    /// be only a base and layers, as it is after [`Self::share_as_base`] or [`Self::push_layer`].
    pub fn link_layers_from(&self, source: &Self) -> io::Result<()> {
        layers::link_layers_from(self.dir(), source.dir())
    }

    /// Replaces the base and the layers by the memory of `merged`, a snapshot that was linked from this one
    /// and then merged. After a failure, this snapshot is usable only under a diff file of all its memory.
    pub fn rebase(&self, merged: &Self) -> io::Result<()> {
        layers::rebase(self.dir(), merged.dir())
    }

    /// Returns whether to merge the layers yet. Without reflinks a merge copies all the memory that is in
    /// use, so it waits until the layers take as much space as the base does, or are many.
    pub fn is_worth_merging(&self) -> io::Result<bool> {
        layers::is_worth_merging(self.dir())
    }

    // Merging.

    /// Makes a merged snapshot out of a diff file that holds all of the guest's memory, such as the first
    /// diff file of a guest that has just booted.
    pub fn init_base(&self, manifest: &Manifest, map: PageMap) -> io::Result<()> {
        merge::init_base(self.dir(), manifest, map)
    }

    /// Merges the snapshot, after which it can be loaded. All of its memory is verified if something else
    /// has written to that memory. Until [`Self::commit_merge`], the merge can be repeated.
    pub fn merge(&self) -> io::Result<Memory> {
        merge::merge(self.dir())
    }

    /// Makes the result of [`Self::merge`] durable, and then removes the base, the layers and the diff file.
    pub fn commit_merge(&self, memory: &Memory) -> io::Result<()> {
        merge::commit(self.dir(), memory)
    }

    /// Removes the diff file, if there is one.
    pub fn discard_diff(&self) -> io::Result<()> {
        self.dir().remove(DIFF)
    }

    // Suspending.

    /// Creates the files that Firecracker, which runs as `uid`, is to write. With `keeps_diff`, the existing
    /// diff file stays, and Firecracker adds to it.
    pub fn create_outputs(&self, uid: u32, keeps_diff: bool) -> io::Result<()> {
        suspend::create_outputs(self.dir(), uid, keeps_diff)
    }

    /// Returns whether the holes of a diff file tell which pages are unchanged. If not, each snapshot must
    /// hold all of the guest's memory, and must follow a call to [`Self::reset_base`].
    pub fn has_exact_holes(&self) -> io::Result<bool> {
        smolder_sparse::has_exact_holes(&self.0)
    }

    /// Replaces the snapshot's memory by zeros, so that the holes of the next diff file are zeros too.
    /// A VMM may be using the snapshot, which must have been invalidated.
    pub fn reset_base(&self) -> io::Result<()> {
        merge::reset_base(self.dir())
    }

    /// Sets aside the disk space for a merge, or fails. A guest whose snapshot cannot be merged cannot wake.
    pub fn reserve_for_merge(&self, reserve: &Reserve) -> io::Result<()> {
        suspend::reserve_for_merge(self.dir(), reserve)
    }

    /// Runs `merge`, which must be repeatable. On a full disk it gets the space that was set aside for it.
    pub fn with_room_to_merge<T>(
        &self,
        reserve: &Reserve,
        merge: impl FnMut() -> io::Result<T>,
    ) -> io::Result<T> {
        suspend::with_room_to_merge(self.dir(), reserve, merge)
    }

    /// Gives back the space of [`Self::reserve_for_merge`], for a suspend that has failed after all.
    pub fn cancel_reservation(&self) {
        let _ = self.dir().remove(names::MERGE_RESERVATION);
    }

    /// Writes the JSON `record` durably, under a temporary name.
    pub fn stage_suspend_record(&self, record: &[u8]) -> io::Result<()> {
        suspend::stage_record(self.dir(), record)
    }

    /// Renames the staged record into place, durably, which makes the snapshot one that may be resumed.
    /// Firecracker must have synced what it wrote.
    pub fn commit_suspend_record(&self) -> io::Result<()> {
        suspend::commit_record(self.dir())
    }

    /// Reads the suspend record.
    pub fn suspend_record<T: DeserializeOwned>(&self) -> io::Result<T> {
        self.dir().read_json(SUSPEND_RECORD)
    }

    /// Removes the suspend record, so that a guest which has run on is never taken back to this snapshot.
    /// The removal is durable only after [`Self::sync_dir`].
    pub fn invalidate(&self) -> io::Result<()> {
        suspend::remove_record(self.dir())
    }
}
