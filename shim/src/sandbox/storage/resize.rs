//! Gives a running sandbox's upper another size, and has its guest use the disks that have grown.

use std::fs;
use std::io;

use smolder_proto::{Grow, Root, request};

use crate::activity::WakeReason;
use crate::error::{Context, Error, Result};
use crate::sandbox::Phase;
use crate::sandbox::owner::{Machine, Sandbox};
use crate::spec::scratch;

impl Sandbox {
    /// Has each filesystem fill as much of its file as Firecracker knows of.
    pub async fn fill_disks(&mut self) -> Result<()> {
        let Machine::Awake(vm) = &self.machine else { return Ok(()) };
        if vm.store_bytes != self.storage.filled {
            let link = self.link.with_timeout(self.config.timeouts.snapshot.0);
            for (drive, &bytes) in (1..).zip(&vm.store_bytes) {
                link.call(request::Kind::Grow(Grow { disk: drive, bytes })).await?;
            }
            self.storage.filled.clone_from(&vm.store_bytes);
        }
        Ok(())
    }

    pub async fn keep_upper_size(&mut self) -> Result<()> {
        let bytes = self.vm_size.upper.size.0;
        self.rearrange(|arrangement| arrangement.upper_bytes = Some(bytes)).await
    }

    pub(super) async fn resize_upper(&mut self, size: &str) -> Result<()> {
        if !size.is_empty() {
            self.set_upper_size(size).await?;
        }
        let sizes =
            (0..self.stores()).map(|store| Ok(self.snapshot.files.writable_disk(store).metadata()?.len()));
        let sizes = sizes.collect::<io::Result<Vec<_>>>().context("look at its disks")?;
        // Firecracker takes a drive's size when it starts, and may be given another only while that is not mounted.
        if matches!(&self.machine, Machine::Awake(vm) if vm.store_bytes != sizes) {
            self.fall_asleep("grow its disks").await?;
            self.enter(Phase::Standby);
            self.wake(WakeReason::Request).await?;
        }
        self.fill_disks().await
    }

    async fn set_upper_size(&mut self, size: &str) -> Result<()> {
        let (mut vm_size, before) = (self.vm_size, self.vm_size.upper.size);
        vm_size.upper =
            self.config.resize(&vm_size, size.parse().map_err(Error::Invalid)?).map_err(Error::invalid)?;
        let (upper_bytes, upper_inodes) = (vm_size.upper.size.0, vm_size.upper.inodes);
        if vm_size.upper.is_on_disk {
            if vm_size.upper.size < before {
                return Err(Error::Invalid(format!(
                    "its upper has {before} on disk, where it never shrinks"
                )));
            }
            let file = fs::File::options().write(true).open(self.snapshot.files.writable_disk(0));
            file.and_then(|file| file.set_len(upper_bytes)).context("grow the upper's disk")?;
        } else if let Some(excess) =
            scratch::excess(self.storage.scratch_bytes, &vm_size).filter(|_| vm_size.upper.size > before)
        {
            return Err(Error::Invalid(excess));
        } else {
            let resize = Root { upper_bytes, upper_inodes, ..Root::default() };
            self.subject()?.1.link.call(request::Kind::ResizeUpper(resize)).await?;
        }
        self.set_vm_size(vm_size);
        self.keep_upper_size().await
    }
}
