//! A task that starts from a checkpoint. Like one that continues a sleeper, it is restored by its Start.

use std::fs::File;
use std::io;
use std::path::Path;

use smolder_config::Settings;
use smolder_vm_snapshot::{Checkpoint, archive};

use super::ARCHIVE;
use super::source::Source;
use crate::error::{Context, Error, Result, blocking, printable};
use crate::host::TEMPORARY_SNAPSHOT;
use crate::sandbox::OWN;
use crate::sandbox::create::Order;
use crate::sandbox::owner::{Machine, Sandbox};

impl Sandbox {
    /// What a new task starts from. `smolder.from` counts only until the container has a past of its
    /// own. A pod boots, and is rolled back when its container starts.
    pub async fn origin(&self, order: &Order, settings: &Settings) -> Result<Option<Source>> {
        let upper = &self.containers[OWN].upper;
        if !order.request.checkpoint.is_empty() {
            self.refuse_volumes()?;
            return self.unpack(order.request.checkpoint.as_ref(), &order.rootfs.disk).await.map(Some);
        }
        let is_new = !self.is_pod
            && !self.host.cleanup.has_suspended_vm()
            && !upper.has_been_saved()
            && !self.has_own_volumes();
        let Some(name) = settings.from.as_ref().filter(|_| is_new) else { return Ok(None) };
        self.open_checkpoint(name).await.map(Some)
    }

    /// containerd does not say whether it restores the same container or a copy, and so whose a volume would be.
    pub(super) fn refuse_volumes(&self) -> Result<()> {
        let what = "containerd's checkpoints of a sandbox with a volume; use `smolder checkpoint`";
        if self.storage.volumes.is_empty() { Ok(()) } else { Err(Error::Unsupported(what.into())) }
    }

    async fn unpack(&self, folder: &Path, disk: &Path) -> Result<Source> {
        let (file, disk, config) = (folder.join(ARCHIVE), disk.to_owned(), self.config.clone());
        let draft = self.host.cleanup.dir.join(TEMPORARY_SNAPSHOT);
        let unpacked = blocking(move || {
            let reader = archive::Reader::open(File::open(&file).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => io::Error::other("Smolder did not make it"),
                _ => error,
            })?)?;
            // As for a sleeper: a newer kernel is usual, and Firecracker refuses what that cannot load.
            let mismatches = reader.header.mismatches(&config, Some(&disk), true)?;
            if !mismatches.is_empty() {
                return Err(io::Error::other(mismatches.join("; ")));
            }
            let draft = Checkpoint::create_temporary(draft)?;
            reader.unpack(&draft, &config, &disk, |_, _| {})?;
            Source::load(String::new(), draft)
        });
        unpacked
            .await
            .map_err(|error| io::Error::other(printable(&error.to_string())))
            .context("restore the checkpoint")
    }

    /// In place of a boot. Returns the first process's PID in the guest.
    pub async fn fork(&mut self, source: Source, settings: &Settings) -> Result<u32> {
        if self.is_pod {
            return Err(Error::Unsupported(
                "restoring a pod from containerd's checkpoint; give it smolder.from".into(),
            ));
        }
        self.check_fit(&source, &self.containers[OWN])?;
        let vm_size = source.record.vm_size(&source.manifest);
        settings.allow(&self.config, &vm_size).map_err(|error| source.misfit(error))?;
        self.connect().await?;
        self.check_cards(&source.manifest).map_err(|error| source.misfit(error))?;
        self.check_disks(&source)?;
        self.snapshot.become_like(&source.checkpoint).await?;
        self.inherit_survey(&source).await?;
        self.inherit_gates(&source.record.metadata.storage.gates).await?;
        self.fork_disks(&source).await?;
        let Source { name, record, checkpoint, .. } = source;
        drop(checkpoint);
        let is_containerds = name.is_empty();
        self.descend_from(record.metadata, name);
        self.share(true).await?;
        let upper = &self.containers[OWN].upper;
        // `restore --rw` has put the checkpoint's files there. To write them again would part them from their open descriptors.
        if is_containerds && !upper.has_been_saved() {
            upper.discard_written().await?;
        }
        self.set_vm_size(vm_size);
        self.machine = Machine::asleep();
        Ok(record.guest.init_guest_pid)
    }
}
