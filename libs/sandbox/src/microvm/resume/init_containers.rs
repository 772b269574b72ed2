//! Keeps the init containers that have finished from running again in the next pod, where they could overwrite the pod's work or wait
//! for a file lock of a frozen container.
//!
//! Kubelet does not tell a runtime which containers are init containers. So any container counts as one that exits with 0 before another
//! starts.

use std::collections::BTreeSet;

use smolder_vm_snapshot::InitContainer;

use crate::containers::Container;
use crate::error::{Error, Result};

#[derive(Default)]
pub struct InitContainers {
    /// The containers that have exited with 0, in this pod or in an earlier one.
    finished: Vec<InitContainer>,
    /// The names of those from an earlier pod that this pod has yet to skip.
    to_skip: BTreeSet<String>,
    /// The names of the containers that have started in this pod.
    started: BTreeSet<String>,
}

impl InitContainers {
    /// Takes the init containers of a pod state.
    pub fn new(finished: Vec<InitContainer>) -> Self {
        Self { to_skip: finished.iter().map(|init| init.name.clone()).collect(), finished, ..Self::default() }
    }

    /// Notes that a container is being created, and returns whether it has finished in an earlier pod. Fails if it has changed since,
    /// because neither skipping it nor running it is safe then.
    pub fn note_create(&mut self, container: &Container) -> Result<bool> {
        let name = &container.name;
        // The name stays in `to_skip` until the container's exit, because the creation may fail and be repeated.
        if !self.to_skip.contains(name) {
            self.finished.retain(|init| init.name != *name);
            return Ok(false);
        }
        if self.finished.iter().any(|init| init.name == *name && is_unchanged(init, container)) {
            return Ok(true);
        }
        Err(Error::Invalid(format!(
            "its init container {name:?} ran another image or command; name it in smolder.resume.except to run it again"
        )))
    }

    pub fn note_start(&mut self, container: &Container) {
        if !self.started.insert(container.name.clone()) {
            return;
        }
        for init in self.finished.iter_mut().filter(|init| !self.to_skip.contains(&init.name)) {
            if !init.followers.contains(&container.name) {
                init.followers.push(container.name.clone());
            }
        }
    }

    /// Notes that a container has exited with 0.
    pub fn note_success(&mut self, container: &Container) {
        if !self.to_skip.remove(&container.name) {
            self.finished.push(InitContainer {
                name: container.name.clone(),
                image: container.image.clone(),
                args: container.processes.init().spec().args.clone(),
                followers: Vec::new(),
            });
        }
    }

    /// Returns the records for a new pod state.
    pub fn records(&self) -> Vec<InitContainer> {
        self.finished.clone()
    }
}

fn is_unchanged(init: &InitContainer, container: &Container) -> bool {
    // The disk of a converted root filesystem has another name on each node, so only the image's reference can be compared.
    let is_converted = container.upper.written_back_to().is_some();
    let has_same_image = init.image.disk == container.image.disk
        || (is_converted && init.image.reference == container.image.reference);
    has_same_image && init.args == container.processes.init().spec().args
}
