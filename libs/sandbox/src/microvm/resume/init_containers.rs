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

    /// Notes that a container is being created, and returns whether it has finished in an earlier pod. Fails if it had another image in that
    /// pod.
    pub fn note_create(&mut self, container: &Container) -> Result<bool> {
        let name = &container.name;
        // The name stays in `to_skip` until the container's exit, because the creation may fail and be repeated.
        if !self.to_skip.contains(name) {
            self.finished.retain(|init| init.name != *name);
            return Ok(false);
        }
        if let Some(init) =
            self.finished.iter().find(|init| init.name == *name && has_same_image(init, container))
        {
            warn_of_changed_command(init, container);
            return Ok(true);
        }
        Err(Error::Invalid(format!(
            "its init container {name:?} ran another image; name it in smolder.resume.except to run it again"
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

fn has_same_image(init: &InitContainer, container: &Container) -> bool {
    // The disk of a converted root filesystem has another name on each node, so only the image's reference can be compared.
    let is_converted = container.upper.written_back_to().is_some();
    init.image.disk == container.image.disk
        || (is_converted && init.image.reference == container.image.reference)
}

/// Warns if a container will be skipped although its command has changed. That is no error, because kubelet may have put the pod's own
/// address or name into the command.
fn warn_of_changed_command(init: &InitContainer, container: &Container) {
    let process = container.processes.init();
    if init.args != process.spec().args {
        process.warn(
            "this init container is skipped, although it had another command in the last pod; name it in smolder.resume.except to run it",
        );
    }
}
