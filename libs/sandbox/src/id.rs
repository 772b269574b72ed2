//! The names of a sandbox's task, containers and processes.

/// containerd's name for a container and its task.
#[derive(Clone, Debug)]
pub struct TaskId {
    /// The containerd namespace.
    pub namespace: String,
    /// The container's ID, which is unique within the namespace.
    pub id: String,
}

/// Names one of a sandbox's containers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ContainerId {
    /// The container whose task created the sandbox, and with whose exit the sandbox stops. It is the only
    /// container of a plain sandbox. In a pod it is the pause container, which holds the pod's namespaces.
    Sandbox,
    /// Any other container of a pod, by its containerd ID.
    Pod(String),
}

/// Names one of a container's processes.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProcessId {
    /// The container's first process, with whose exit the container stops.
    Init,
    /// A process that was added later, by its exec ID.
    Exec(String),
}
