//! A guest's writable disks: its upper, if that is on disk, and then its volumes.
//!
//! The guest's memory caches a disk's filesystem, so a disk can be restored only with the memory of the same
//! instant. A checkpoint therefore copies the disks while the VM is paused, and a restored guest keeps their
//! filesystems frozen until its snapshot has been given up.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_config::{Attachment, Config};
use smolder_proto::Grow;
use smolder_proto::request::Kind;
use smolder_store::{MIN_VOLUME_SIZE, Volumes, disk, ignore_not_found};
use smolder_vm_snapshot::{Manifest, SnapshotDir};

use super::upper_disk::KeptDisk;
use crate::agent::AgentClient;
use crate::error::{Context, Error, Result};
use crate::spec::SandboxPlan;
use crate::task::blocking;

/// This file is in a clone's containerd snapshot from before its volumes are copied until its guest first runs.
/// While it is there, the copies may be incomplete and hold nothing of the clone's own, so the next start copies
/// them again.
const UNUSED_VOLUMES: &str = "volumes-unused";

pub struct Disks {
    layout: Layout,
    /// The sizes that the guest's filesystems are known to fill.
    grown_sizes: Vec<u64>,
}

/// Where the disks are. A clone of this goes to the thread that works on them.
#[derive(Clone)]
struct Layout {
    vm_snapshot: SnapshotDir,
    upper_is_on_disk: bool,
    /// This is set if the upper is on disk, and a later task may need its files.
    kept_upper: Option<Arc<KeptDisk>>,
    volumes: Vec<Attachment>,
    /// Where the volumes are stored. A clone has its own copies, and never uses the namespace's volumes.
    store: Volumes,
    /// The path of [`UNUSED_VOLUMES`], if this is a clone that has volumes.
    unused_marker: Option<PathBuf>,
}

impl Disks {
    pub(super) fn new(
        config: &Config,
        namespace: &str,
        snapshot_dir: &Path,
        vm_snapshot: SnapshotDir,
        plan: &SandboxPlan,
        kept_upper: Option<KeptDisk>,
    ) -> Self {
        let volumes = plan.settings.storage.volumes.clone();
        let is_clone = plan.settings.from.is_some();
        let layout = Layout {
            vm_snapshot,
            upper_is_on_disk: plan.vm_size.upper.is_on_disk,
            kept_upper: kept_upper.map(Arc::new),
            store: if is_clone {
                Volumes::owned_by_container(snapshot_dir)
            } else {
                Volumes::new(config, namespace)
            },
            unused_marker: (is_clone && !volumes.is_empty()).then(|| snapshot_dir.join(UNUSED_VOLUMES)),
            volumes,
        };
        Self { layout, grown_sizes: Vec::new() }
    }

    pub fn count(&self) -> u32 {
        self.layout.count()
    }

    pub fn paths(&self) -> Vec<PathBuf> {
        (0..self.count()).map(|index| self.layout.vm_snapshot.writable_disk(index)).collect()
    }

    pub fn volumes(&self) -> &[Attachment] {
        &self.layout.volumes
    }

    /// Returns whether a snapshot's guest had the same disks.
    pub fn match_snapshot(&self, manifest: &Manifest, upper_is_on_disk: bool) -> bool {
        manifest.writable_disks == self.count() && upper_is_on_disk == self.layout.upper_is_on_disk
    }

    /// Returns whether this is a clone that has run with its own copies of its volumes. Those copies then hold its
    /// work, and must not be made again.
    pub fn has_used_own_volumes(&self) -> bool {
        let Layout { volumes, store, unused_marker, .. } = &self.layout;
        unused_marker.as_ref().is_some_and(|marker| !marker.exists())
            && volumes.iter().all(|volume| store.has(&volume.name))
    }

    /// Records durably that a clone's guest is about to run with its own volumes.
    pub async fn mark_own_volumes_used(&self) -> Result<()> {
        let Some(marker) = self.layout.unused_marker.clone().filter(|marker| marker.exists()) else {
            return Ok(());
        };
        let unmark = move || {
            fs::remove_file(&marker)?;
            File::open(marker.with_file_name("."))?.sync_all()
        };
        blocking(unmark).await.context("write to the snapshot")
    }

    /// Takes the volumes for this sandbox, which fails if another sandbox has one of them.
    pub async fn attach_volumes(&self) -> Result<()> {
        self.run(|layout| layout.volume_disks().try_for_each(|volume| volume.attach(&layout.store)))
            .await
            .map_err(Error::Store)
    }

    /// Gives a pod that starts from a checkpoint volumes of its own to boot with. The checkpoint's volumes replace them
    /// when the pod's container starts.
    pub async fn create_empty_volumes(&self) -> Result<()> {
        let create = |layout: Layout| {
            layout.volumes.iter().try_for_each(|volume| layout.store.create(&volume.name, MIN_VOLUME_SIZE))
        };
        self.run(create).await.map_err(Error::Store)
    }

    /// Returns whether any disk outlives the task, and so must be written out before the guest is ended.
    pub fn outlive_task(&self) -> bool {
        self.layout.kept_upper.is_some() || !self.volumes().is_empty()
    }

    /// Has a pod keep its upper disk in `dir`, if it has such a disk. A new guest gets the disk that is there.
    pub fn keep_upper_in(&mut self, dir: &Path) -> Result<()> {
        let kept = self.layout.upper_is_on_disk.then(|| KeptDisk::open_unshared(dir)).transpose();
        self.layout.kept_upper = kept.context("keep the upper's disk")?.map(Arc::new);
        Ok(())
    }

    /// Provides the upper's disk for a new guest, if the upper is on disk. That is the kept disk, or else an empty one.
    pub async fn prepare_upper(&self, upper: smolder_config::Upper) -> Result<()> {
        let prepare = move |layout: Layout| {
            let Some(path) = layout.upper_disk() else { return Ok(()) };
            ignore_not_found(fs::remove_file(&path))?;
            match layout.kept_upper.filter(|kept| kept.exists()) {
                Some(kept) => kept.link_as(&path, upper.size.0),
                None => disk::make_upper(&path, &upper),
            }
        };
        self.run(prepare).await.context("make the upper's disk")
    }

    /// Keeps the guest's upper disk for the container's later tasks. The disk must hold all of the container's files.
    pub async fn keep_upper(&self) -> Result<()> {
        let (Some(kept), Some(current)) = (self.layout.kept_upper.clone(), self.layout.upper_disk()) else {
            return Ok(());
        };
        blocking(move || kept.keep(&current)).await.context("keep the upper's disk")
    }

    /// Gives the kept upper disk up, so that a reset brings none of its files back.
    pub async fn discard_upper(&self) -> Result<()> {
        let Some(kept) = self.layout.kept_upper.clone() else { return Ok(()) };
        blocking(move || kept.remove()).await.context("remove the upper's disk")
    }

    /// Gives the file of an upper on disk a larger size.
    pub fn extend_upper(&self, bytes: u64) -> Result<()> {
        let file = File::options().write(true).open(self.layout.vm_snapshot.writable_disk(0));
        file.and_then(|file| file.set_len(bytes)).context("grow the upper's disk")
    }

    /// Returns the sizes that the disks' files have now.
    pub fn file_sizes(&self) -> Result<Vec<u64>> {
        let sizes = self.paths().into_iter().map(|path| Ok(path.metadata()?.len()));
        sizes.collect::<io::Result<_>>().context("look at its disks")
    }

    /// Has the guest grow each filesystem to the size in `sizes`, which are the sizes that Firecracker knows of.
    pub async fn grow_filesystems(&mut self, agent: &AgentClient, sizes: &[u64]) -> Result<()> {
        if sizes != self.grown_sizes {
            for (disk, &bytes) in (1..).zip(sizes) {
                agent.execute(Kind::Grow(Grow { disk, bytes })).await?;
            }
            self.grown_sizes = sizes.into();
        }
        Ok(())
    }

    /// Forgets what [`Self::grow_filesystems`] has done, because the guest has been replaced.
    pub fn forget_grown_sizes(&mut self) {
        self.grown_sizes.clear();
    }

    /// Copies the disks into a new checkpoint. The copies are not durable yet.
    pub fn copy_to(&self, checkpoint: SnapshotDir) -> impl Future<Output = Result<()>> + use<> {
        let layout = self.layout.clone();
        let copy = move |layout: Layout| {
            (0..layout.count()).try_for_each(|index| {
                disk::copy(&layout.vm_snapshot.writable_disk(index), &checkpoint.writable_disk(index))
                    .map(drop)
            })
        };
        async move { layout.run(copy).await.context("copy its disks") }
    }

    /// Gives a new clone its own copies of a checkpoint's disks. They are removed with the clone's container.
    pub async fn clone_from(&self, checkpoint: &SnapshotDir) -> Result<()> {
        let checkpoint = checkpoint.clone();
        self.run(move |layout| layout.clone_from_checkpoint(&checkpoint))
            .await
            .context("copy the checkpoint's disks")
    }

    /// Copies a checkpoint's disks for a rollback while the old guest still runs, so that a full disk only refuses the
    /// rollback. [`Self::install_replacements`] puts the copies in place.
    pub async fn prepare_replacements(&self, checkpoint: &SnapshotDir) -> Result<()> {
        let checkpoint = checkpoint.clone();
        let prepare = move |layout: Layout| {
            let target = |index| replacement(&layout.vm_snapshot.writable_disk(index));
            let clear =
                || (0..layout.count()).try_for_each(|index| ignore_not_found(fs::remove_file(target(index))));
            let copy = |index| disk::copy(&checkpoint.writable_disk(index), &target(index))?.sync_all();
            clear()?;
            (0..layout.count()).try_for_each(copy).inspect_err(|_| drop(clear()))
        };
        self.run(prepare).await.context("copy the checkpoint's disks, so nothing is rolled back")
    }

    /// Replaces the disks with the prepared copies. No guest may be running on the disks.
    pub async fn install_replacements(&self) -> Result<()> {
        let install = |layout: Layout| {
            if let Some(upper) = layout.upper_disk() {
                fs::rename(replacement(&upper), upper)?;
            }
            layout.volume_disks().try_for_each(|volume| volume.install_replacement(&layout.store))
        };
        self.run(install).await.context("put the checkpoint's disks in place")
    }

    async fn run(&self, work: impl FnOnce(Layout) -> io::Result<()> + Send + 'static) -> io::Result<()> {
        self.layout.clone().run(work).await
    }
}

/// Returns where a checkpoint's copy of `disk` waits to take its place.
fn replacement(disk: &Path) -> PathBuf {
    disk.with_extension("next")
}

impl Layout {
    fn count(&self) -> u32 {
        u32::from(self.upper_is_on_disk)
            + u32::try_from(self.volumes.len()).expect("a sandbox has few volumes")
    }

    fn upper_disk(&self) -> Option<PathBuf> {
        self.upper_is_on_disk.then(|| self.vm_snapshot.writable_disk(0))
    }

    fn volume_disks(&self) -> impl Iterator<Item = VolumeDisk<'_>> {
        (u32::from(self.upper_is_on_disk)..).zip(&self.volumes).map(|(index, attachment)| VolumeDisk {
            index,
            attachment,
            claim: self.vm_snapshot.path(&format!("volume{index}")),
            disk: self.vm_snapshot.writable_disk(index),
        })
    }

    /// Runs `work` on a thread that may block. Most sandboxes have no disks, and then need no thread.
    async fn run(self, work: impl FnOnce(Self) -> io::Result<()> + Send + 'static) -> io::Result<()> {
        if self.count() == 0 { Ok(()) } else { blocking(move || work(self)).await }
    }

    fn clone_from_checkpoint(&self, checkpoint: &SnapshotDir) -> io::Result<()> {
        if let Some(upper) = self.upper_disk() {
            // The upper's disk exists already if a containerd checkpoint is replacing a suspended guest.
            ignore_not_found(fs::remove_file(&upper))?;
            disk::copy(&checkpoint.writable_disk(0), &upper)?;
        }
        let Some(marker) = &self.unused_marker else { return Ok(()) };
        File::create(marker)?;
        File::open(marker.with_file_name("."))?.sync_all()?;
        for volume in self.volume_disks() {
            let name = &volume.attachment.name;
            if self.store.has(name) {
                self.store.remove(name)?;
            }
            self.store.create_copy_of(name, &checkpoint.writable_disk(volume.index))?;
        }
        Ok(())
    }
}

/// One of a sandbox's volumes, as a disk of its guest.
struct VolumeDisk<'a> {
    index: u32,
    attachment: &'a Attachment,
    /// A hard link to the volume's file. While it exists, no other sandbox can take the volume.
    claim: PathBuf,
    /// The file that Firecracker opens. It is another hard link, or a copy if the volume is attached read-only, since
    /// a template has only writable disks for volumes.
    disk: PathBuf,
}

impl VolumeDisk<'_> {
    fn attach(&self, store: &Volumes) -> io::Result<()> {
        store.open(&self.attachment.name)?.hold(&self.claim)?;
        if self.disk.exists() {
            Ok(())
        } else if self.attachment.readonly {
            disk::copy(&self.claim, &self.disk).map(drop)
        } else {
            fs::hard_link(&self.claim, &self.disk)
        }
    }

    fn install_replacement(&self, store: &Volumes) -> io::Result<()> {
        if self.attachment.readonly {
            return fs::rename(replacement(&self.disk), &self.disk);
        }
        store.open(&self.attachment.name)?.replace(&replacement(&self.disk), &self.claim)?;
        fs::remove_file(&self.disk)?;
        fs::hard_link(&self.claim, &self.disk)
    }
}
