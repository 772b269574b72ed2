//! A guest's writable drives: its upper if that is on disk, and then its volumes.
//!
//! A disk fits only the memory of the same instant. So a checkpoint copies it while the VM is paused, and a guest that is
//! restored keeps its filesystems frozen until its snapshot has been given up.

use std::fs;
use std::io;
use std::path::PathBuf;

use smolder_config::Attachment;
use smolder_proto::{Flush, request};
use smolder_store::{Volumes, disk};
use smolder_vm_snapshot::{Manifest, SnapshotDir};

use crate::error::{Context, Error, Result, blocking};
use crate::host::ignore_not_found;
use crate::sandbox::checkpoints::Source;
use crate::sandbox::owner::{Machine, Sandbox};

/// One of the sandbox's volumes.
struct Held {
    attachment: Attachment,
    /// A clone's own copies, or else the namespace's.
    home: Volumes,
    /// The link by which the sandbox holds it.
    link: PathBuf,
    /// What Firecracker has: another link, or for a read-only volume a copy, since no drive of a template is read-only.
    store: PathBuf,
}

/// Where a checkpoint's copy waits to take a disk's place.
fn next(store: &std::path::Path) -> PathBuf {
    store.with_extension("next")
}

/// Most sandboxes have none, and then need no thread for this.
async fn on_disks(count: u32, work: impl FnOnce() -> io::Result<()> + Send + 'static) -> io::Result<()> {
    if count == 0 { Ok(()) } else { blocking(work).await }
}

impl Held {
    fn take(&self) -> io::Result<()> {
        self.home.open(&self.attachment.name)?.hold(&self.link)?;
        match self.attachment.readonly {
            _ if self.store.exists() => Ok(()),
            true => disk::copy(&self.link, &self.store).map(drop),
            false => fs::hard_link(&self.link, &self.store),
        }
    }

    fn swap(&self) -> io::Result<()> {
        if self.attachment.readonly {
            return fs::rename(next(&self.store), &self.store);
        }
        self.home.open(&self.attachment.name)?.replace(&next(&self.store), &self.link)?;
        fs::remove_file(&self.store).and_then(|()| fs::hard_link(&self.link, &self.store))
    }
}

impl Sandbox {
    pub fn stores(&self) -> u32 {
        u32::from(self.vm_size.upper.is_on_disk)
            + u32::try_from(self.storage.volumes.len()).expect("they are few")
    }

    fn own_volumes(&self) -> Volumes {
        Volumes::owned_by_container(&self.storage.folder)
    }

    /// A clone that has them has a past, even if it has never been saved.
    pub fn has_own_volumes(&self) -> bool {
        self.storage.volumes.iter().any(|volume| self.own_volumes().has(&volume.name))
    }

    fn held(&self) -> Vec<Held> {
        let held = |(store, attachment): (u32, &Attachment)| Held {
            home: Some(self.own_volumes())
                .filter(|own| own.has(&attachment.name))
                .unwrap_or_else(|| Volumes::new(&self.config, &self.name.namespace)),
            link: self.snapshot.files.path(&format!("volume{store}")),
            store: self.snapshot.files.writable_disk(store),
            attachment: attachment.clone(),
        };
        (self.vm_size.upper.is_on_disk.into()..).zip(&self.storage.volumes).map(held).collect()
    }

    pub async fn hold_volumes(&self) -> Result<()> {
        let held = self.held();
        if held.is_empty() {
            Ok(())
        } else {
            blocking(move || held.iter().try_for_each(Held::take)).await.map_err(Error::Store)
        }
    }

    pub async fn make_upper_disk(&self) -> Result<()> {
        let (path, upper) = (self.snapshot.files.writable_disk(0), self.vm_size.upper);
        if !upper.is_on_disk {
            return Ok(());
        }
        let made = blocking(move || {
            ignore_not_found(fs::remove_file(&path)).and_then(|()| disk::make_upper(&path, &upper))
        });
        made.await.context("make the upper's disk")
    }

    /// The copies are not yet durable.
    pub fn copy_disks(&self, to: SnapshotDir) -> impl Future<Output = Result<()>> + use<> {
        let (from, stores) = (self.snapshot.files.clone(), self.stores());
        let copy = move || {
            (0..stores).try_for_each(|store| {
                disk::copy(&from.writable_disk(store), &to.writable_disk(store)).map(drop)
            })
        };
        async move { on_disks(stores, copy).await.context("copy its disks") }
    }

    /// Whether a snapshot's guest had the same drives.
    pub fn has_disks_like(&self, manifest: &Manifest, upper_is_on_disk: bool) -> bool {
        (manifest.writable_disks, upper_is_on_disk) == (self.stores(), self.vm_size.upper.is_on_disk)
    }

    /// Only a forged checkpoint could fit in all else and not in this.
    pub fn check_disks(&self, source: &Source) -> Result<()> {
        let fits = self.has_disks_like(&source.manifest, source.record.guest.upper_is_on_disk);
        if fits { Ok(()) } else { Err(source.misfit("it has other disks")) }
    }

    /// A clone's volumes are its own, and go with its container.
    pub async fn fork_disks(&self, source: &Source) -> Result<()> {
        let (from, to, own) =
            (source.checkpoint.files.clone(), self.snapshot.files.clone(), self.own_volumes());
        let (is_on_disk, volumes) = (self.vm_size.upper.is_on_disk, self.storage.volumes.clone());
        let forked = blocking(move || {
            if is_on_disk {
                // A sleeper that a checkpoint of containerd's replaces has left one.
                ignore_not_found(fs::remove_file(to.writable_disk(0)))
                    .and_then(|()| disk::copy(&from.writable_disk(0), &to.writable_disk(0)))?;
            }
            (is_on_disk.into()..)
                .zip(&volumes)
                .try_for_each(|(store, volume)| own.create_copy_of(&volume.name, &from.writable_disk(store)))
        });
        forked.await.context("copy the checkpoint's disks")?;
        self.hold_volumes().await
    }

    /// Copies a checkpoint's disks while the guest still runs, so that a full disk only refuses the rollback.
    pub async fn stage_disks(&self, source: &Source) -> Result<()> {
        let (from, to, stores) =
            (source.checkpoint.files.clone(), self.snapshot.files.clone(), self.stores());
        let staged = move || {
            let clear = || {
                (0..stores)
                    .try_for_each(|store| ignore_not_found(fs::remove_file(next(&to.writable_disk(store)))))
            };
            let copy =
                |store| disk::copy(&from.writable_disk(store), &next(&to.writable_disk(store)))?.sync_all();
            clear().and_then(|()| (0..stores).try_for_each(copy)).inspect_err(|_| drop(clear()))
        };
        on_disks(stores, staged).await.context("copy the checkpoint's disks, so nothing is rolled back")
    }

    /// Once no VMM has them.
    pub async fn swap_disks(&self) -> Result<()> {
        let (held, upper) =
            (self.held(), self.vm_size.upper.is_on_disk.then(|| self.snapshot.files.writable_disk(0)));
        let swap = move || {
            upper.map_or(Ok(()), |store| fs::rename(next(&store), store))?;
            held.iter().try_for_each(Held::swap)
        };
        on_disks(self.stores(), swap).await.context("put the checkpoint's disks in place")
    }

    /// Before an awake guest is ended, which a failure does not prevent. A sleeping one has done it.
    pub async fn flush_volumes(&self) {
        if !self.storage.volumes.is_empty() && matches!(self.machine, Machine::Awake(_)) {
            let still = self.stand_still().await;
            let link = self.link.with_timeout(self.config.timeouts.snapshot.0);
            if let Err(error) = link.call(request::Kind::Flush(Flush {})).await.and(still) {
                tracing::error!("what was not synced to the volumes may be lost: {error}");
            }
        }
    }
}
