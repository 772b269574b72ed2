//! What every part of a sandbox shares, from before its task is created until after it is deleted.

use std::rc::Rc;

use crate::activity::Activity;
use crate::frontend::{Frontend, TaskEvent};
use crate::id::{ContainerId, TaskId};
use crate::status::StatusPublisher;
use crate::task::Cancellation;

/// The sandbox's shared context. All clones of this value refer to the same parts.
#[derive(Clone)]
pub(crate) struct Env {
    /// The name of the sandbox container.
    pub task: TaskId,
    pub status: StatusPublisher,
    pub frontend: Rc<dyn Frontend>,
    pub activity: Activity,
    pub cancellation: Cancellation,
}

impl Env {
    pub fn new(task: TaskId, status: StatusPublisher, frontend: Rc<dyn Frontend>) -> Self {
        Self { task, status, frontend, activity: Activity::default(), cancellation: Cancellation::default() }
    }

    /// Returns containerd's ID for one of the sandbox's containers.
    pub fn containerd_id<'a>(&'a self, container: &'a ContainerId) -> &'a str {
        match container {
            ContainerId::Sandbox => &self.task.id,
            ContainerId::Pod(id) => id,
        }
    }

    pub fn publish(&self, container: &ContainerId, event: TaskEvent) {
        self.frontend.publish(self.containerd_id(container), event);
    }
}
