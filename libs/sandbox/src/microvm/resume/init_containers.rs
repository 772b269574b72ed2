//! Keeps the init containers that have finished from running again in the next pod, where they could overwrite the pod's work or wait
//! for a file lock of a frozen container.
//!
//! Kubelet does not tell a runtime which containers are init containers. So any container counts as one that exits with 0 before another
//! starts.

use smolder_vm_snapshot::InitContainer;

use crate::containers::Container;

#[derive(Default)]
pub struct InitContainers {
    /// The init containers of the pod's state that this pod has yet to skip.
    to_skip: Vec<InitContainer>,
    /// The containers that have exited with 0 since the last start of any container.
    exited: Vec<InitContainer>,
    finished: Vec<InitContainer>,
}

fn describe(container: &Container) -> InitContainer {
    InitContainer { name: container.name.clone(), image_disk: container.image.disk.clone() }
}

impl InitContainers {
    pub fn new(to_skip: Vec<InitContainer>) -> Self {
        Self { to_skip, ..Self::default() }
    }

    /// Notes that a container is being created, and returns whether it has finished in an earlier pod, with the same image.
    pub fn note_create(&mut self, container: &Container) -> bool {
        let has_finished = self.to_skip.contains(&describe(container));
        // The record of such a container stays until its exit, because its creation may fail and be repeated.
        if !has_finished {
            self.forget(container);
        }
        has_finished
    }

    pub fn note_start(&mut self) {
        self.finished.append(&mut self.exited);
    }

    /// Notes that a container has exited with 0.
    pub fn note_success(&mut self, container: &Container) {
        self.forget(container);
        let list = if container.is_skipped { &mut self.finished } else { &mut self.exited };
        list.push(describe(container));
    }

    /// Returns the records for a new pod state. There are none once one of the pod's main containers has completed, as a Job's does,
    /// because that container will run again and needs its init containers first.
    pub fn records(&self) -> Vec<InitContainer> {
        if self.exited.is_empty() { [&self.to_skip[..], &self.finished].concat() } else { Vec::new() }
    }

    fn forget(&mut self, container: &Container) {
        for list in [&mut self.to_skip, &mut self.exited, &mut self.finished] {
            list.retain(|other| other.name != container.name);
        }
    }
}
