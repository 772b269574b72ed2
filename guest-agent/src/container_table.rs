//! The guest's containers, by their numbers.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use smolder_proto::{NameUppers, Root};

use crate::cgroup::Cgroup;
use crate::container::Container;
use crate::disks::{self, Disks, MAX_DISKS};
use crate::error::Gone;
use crate::fs_worker::{FsReply, Reaper};
use crate::pod_uppers::{self, PodUpper};
use crate::saves::Saves;

/// The guest's containers. Container 0 is the only container, or a pod's sandbox container.
#[derive(Default)]
pub struct ContainerTable {
    containers: BTreeMap<u32, Container>,
    /// The filesystem workers that have been stopped, and may outlive their containers.
    reaper: Reaper,
}

impl ContainerTable {
    pub fn is_empty(&self) -> bool {
        self.containers.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &Container)> {
        self.containers.iter().map(|(&number, container)| (number, container))
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Container)> {
        self.containers.iter_mut().map(|(&number, container)| (number, container))
    }

    /// Returns a container, or fails with [`Gone`].
    pub fn get(&self, number: u32) -> Result<&Container> {
        self.containers.get(&number).context(Gone)
    }

    /// Returns a container, or fails with [`Gone`].
    pub fn get_mut(&mut self, number: u32) -> Result<&mut Container> {
        self.containers.get_mut(&number).context(Gone)
    }

    /// Returns the PIDs of the processes of all containers.
    pub fn pids(&self) -> Vec<u32> {
        self.containers.values().flat_map(|container| container.cgroup().pids()).collect()
    }

    /// Returns the saves of all containers.
    pub fn saves_mut(&mut self) -> impl Iterator<Item = &mut Saves> {
        self.containers.values_mut().map(Container::saves_mut)
    }

    /// Returns the container whose init process has the ID `process`.
    pub fn find_by_init(&mut self, process: u32) -> Option<&mut Container> {
        self.containers.values_mut().find(|container| container.init_id() == Some(process))
    }

    /// Returns the lowest number that a new pod container may take. The number of a removed container is
    /// free once its processes have exited and nothing uses its disk.
    pub fn find_free_slot(&self) -> Option<u32> {
        (1..MAX_DISKS).find(|&number| {
            !self.containers.contains_key(&number) && Cgroup::remove(number) && disks::is_unused(number)
        })
    }

    /// Adds a container, and mounts its root.
    pub fn mount(&mut self, number: u32, spec: &Root, disks: &mut Disks) -> Result<()> {
        ensure!(!self.containers.contains_key(&number), "this guest already has that container");
        self.containers.insert(number, Container::mount(number, spec, disks)?);
        Ok(())
    }

    /// Kills and removes a container, if it exists.
    pub fn remove(&mut self, number: u32) -> Result<()> {
        match self.containers.remove(&number) {
            Some(container) => container.destroy(&mut self.reaper),
            None => Ok(()),
        }
    }

    /// Names the uppers on a pod's disk, and deletes those that are no longer needed.
    pub fn name_uppers(&mut self, NameUppers { containers, mut kept }: NameUppers) -> Result<()> {
        for (name, number) in containers {
            let upper = self.get(number)?.rootfs().pod_upper();
            upper.context("the container's upper is not on the pod's disk")?.set_name(name)?;
            kept.push(name);
        }
        let uppers = self.containers.values().filter_map(|container| container.rootfs().pod_upper());
        pod_uppers::keep_only(&kept, &uppers.map(PodUpper::path).collect::<Vec<_>>(), &mut self.reaper)
    }

    /// Reads from a container's filesystem worker, and returns the reply to send to the shim, if one is due.
    pub fn receive_fs_reply(&mut self, number: u32) -> Result<Option<FsReply>> {
        self.containers.get_mut(&number).context(Gone)?.receive_fs_reply(&mut self.reaper)
    }

    /// Starts to freeze every container. [`Self::are_frozen`] tells when they have stopped.
    pub fn freeze(&self) -> Result<()> {
        self.containers.values().try_for_each(|container| container.cgroup().freeze())
    }

    pub fn are_frozen(&self) -> Result<bool> {
        let mut are_frozen = true;
        // The loop must not stop early: an events file that is not read stays ready for `poll`.
        for container in self.containers.values() {
            are_frozen &= container.cgroup().is_frozen()?;
        }
        Ok(are_frozen)
    }

    /// Thaws every container that is not held.
    pub fn thaw(&self) -> Result<()> {
        self.containers
            .values()
            .filter(|container| !container.is_held())
            .try_for_each(|container| container.cgroup().thaw())
    }
}
