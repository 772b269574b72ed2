//! The containers that a pod's guest keeps frozen, and whose tasks have stopped or have yet to start.

use std::io;

use smolder_proto::request::Kind;
use smolder_proto::{Empty, Request, StreamBinding};
use smolder_vm_snapshot::{HeldContainer, PodState, SnapshotDir};

use super::command;
use super::directories::{ArchiveWriter, ImageVolumes};
use crate::agent::AgentClient;
use crate::containers::Container;
use crate::error::Result;
use crate::spec::{self, Share};

/// The limit on share numbers in a saved state. It is far above what a real pod reaches.
const MAX_SHARE_NUMBER: usize = 1 << 32;

#[derive(Clone, Default)]
pub struct HeldContainers {
    all: Vec<Held>,
    /// A number above that of every share which the guest had in its last pod.
    next_share: usize,
}

/// One held container.
#[derive(Clone)]
pub struct Held {
    /// `record.image_volumes` is ignored, and the field below replaces it.
    pub record: HeldContainer,
    pub image_volumes: ImageVolumes,
    /// Whether the container has run in this pod. Otherwise it is from the pod's state, and the file server lacks its shares.
    pub is_own: bool,
}

impl HeldContainers {
    /// Takes the containers of a pod state, whose record may have come from the bucket. This blocks.
    pub fn load(state: &PodState, files: &SnapshotDir) -> io::Result<Self> {
        let mut shares = state.containers.iter().flat_map(|container| &container.shares);
        if state.next_share > MAX_SHARE_NUMBER || shares.any(|(_, number)| *number >= state.next_share) {
            return Err(io::Error::other("its record is damaged"));
        }
        let load = |record: &HeldContainer| {
            let image_volumes = ImageVolumes::load(&record.image_volumes, files)?;
            Ok(Held { record: record.clone(), image_volumes, is_own: false })
        };
        Ok(Self {
            all: state.containers.iter().map(load).collect::<io::Result<_>>()?,
            next_share: state.next_share,
        })
    }

    pub fn iter(&self) -> impl Iterator<Item = &Held> {
        self.all.iter()
    }

    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    /// Returns whether any container of the pod's state has yet to go on.
    pub fn has_waiting(&self) -> bool {
        self.all.iter().any(|held| !held.is_own)
    }

    /// If `share` is an emptyDir that a waiting container has mounted, returns the number that the guest has for it.
    pub fn number_of_empty_dir(&self, share: &Share) -> Option<usize> {
        let name = spec::pod::empty_dir_name(share)?;
        let waiting = self.all.iter().filter(|held| !held.is_own);
        let (_, number) =
            waiting.flat_map(|held| &held.record.empty_dir_shares).find(|(other, _)| other == name)?;
        Some(*number).filter(|number| *number < self.next_share)
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Held> {
        self.all.iter_mut().find(|held| held.record.name == name)
    }

    pub fn remove(&mut self, number: u32) {
        self.all.retain(|held| held.record.number != number);
    }

    /// Adds a container whose task is stopping, and returns true. An adopted container that has never started is here already, and
    /// the result is then false.
    pub fn hold(&mut self, container: &Container) -> bool {
        let number = container.agent.container();
        if self.all.iter().any(|held| held.record.number == number) {
            return false;
        }
        let init = container.processes.init();
        let mut security = container.privileges.of_spec().clone();
        security.privileges.extend(container.privileges.beyond_spec());
        let record = HeldContainer {
            name: container.name.clone(),
            number,
            init_process_id: init.guest_id(),
            init_guest_pid: init.guest_pid(),
            image: container.image.clone(),
            absent_disk_sha256: None,
            security,
            command: container.continued_command.clone().or_else(|| Some(command::digests_of(init.spec()))),
            shares: container.share_numbers(),
            empty_dir_shares: container
                .shares
                .iter()
                .filter_map(|(number, share)| Some((spec::pod::empty_dir_name(share)?.into(), *number)))
                .collect(),
            image_volumes: Vec::new(),
        };
        self.all.push(Held { record, image_volumes: ImageVolumes::of(container), is_own: true });
        true
    }

    /// Returns the numbers of the shares that a new file server will get later, and the lowest number for a new share.
    pub fn postponed_shares(&self) -> (Vec<usize>, usize) {
        let shares = self.all.iter().flat_map(|held| &held.record.shares);
        (shares.map(|(_, number)| *number).collect(), self.next_share)
    }

    /// Returns a binding for each container, so that Reattach does not remove it. Also adds a Hold for each to `deferred`.
    pub fn rebind(&mut self, agent: &AgentClient, deferred: &mut Vec<Request>) -> Result<Vec<StreamBinding>> {
        let mut bindings = Vec::new();
        for Held { record, .. } in &mut self.all {
            let renumbered = agent.new_process_id()?;
            let process = std::mem::replace(&mut record.init_process_id, renumbered);
            bindings.push(StreamBinding { process, renumbered, streams: Vec::new() });
            deferred.push(agent.for_container(record.number).address(Kind::Hold(Empty {})));
        }
        Ok(bindings)
    }

    /// Archives the images' volumes, and returns the records for a new pod state.
    pub async fn save(&self, archives: &mut ArchiveWriter) -> Result<Vec<HeldContainer>> {
        let mut records = Vec::new();
        for held in &self.all {
            let image_volumes = held.image_volumes.save(archives).await?;
            records.push(HeldContainer { image_volumes, ..held.record.clone() });
        }
        Ok(records)
    }
}
