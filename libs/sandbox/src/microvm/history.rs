//! Where a sandbox's guest stands in the tree of checkpoints.

use smolder_vm_snapshot::{Lineage, random_id};

use crate::status::StatusPublisher;

pub struct History {
    /// A random ID, which tells this task's checkpoints from those of every other task.
    task: String,
    lineage: Lineage,
    /// A random ID for the branch that the guest is on. Each restore from a checkpoint begins a new branch.
    branch: String,
    /// The name of the checkpoint that the guest last made or came from.
    checkpoint: String,
    status: StatusPublisher,
}

impl History {
    pub fn new(status: StatusPublisher) -> Self {
        Self {
            task: random_id(),
            lineage: Lineage::default(),
            branch: random_id(),
            checkpoint: String::new(),
            status,
        }
    }

    pub fn task(&self) -> &str {
        &self.task
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    pub fn checkpoint(&self) -> &str {
        &self.checkpoint
    }

    /// Returns the lineage of the next checkpoint on the guest's own branch.
    pub fn next_on_branch(&self) -> Lineage {
        self.lineage.next(&self.branch)
    }

    /// Returns the lineage of a checkpoint that the guest does not go on from, such as a baked one.
    pub fn next_off_branch(&self) -> Lineage {
        self.lineage.next(&random_id())
    }

    /// Records that the guest has made the checkpoint `name` and goes on from it.
    pub fn advance(&mut self, lineage: Lineage, name: String) {
        self.lineage = lineage;
        self.status.update(|status| status.checkpoint.clone_from(&name));
        self.checkpoint = name;
    }

    /// Records that the guest has been restored from the checkpoint `name`, or from a snapshot that descends
    /// from it.
    pub fn branch_from(&mut self, lineage: Lineage, name: String) {
        self.branch = random_id();
        self.advance(lineage, name);
    }
}
