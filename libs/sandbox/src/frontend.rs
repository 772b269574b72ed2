//! What a sandbox needs from the program that runs it. The shim implements this with containerd's APIs.

use std::pin::Pin;
use std::time::SystemTime;

use smolder_config::Config;
use smolder_vm_snapshot::Image;

use crate::error::Result;
use crate::id::ProcessId;
use crate::request::CreateRequest;
use crate::status::Exit;

/// The result of a call that a [`Frontend`] makes to another program.
pub type FrontendCall<T> = Pin<Box<dyn Future<Output = Result<T>>>>;

/// The program that serves a sandbox to its clients.
pub trait Frontend {
    /// Tells clients what has happened to the container with this containerd ID. Events must reach them in order.
    fn publish(&self, container: &str, event: TaskEvent);

    /// Begins to serve the control API. This is called before clients are told of the sandbox.
    fn open_control_api(&self, config: &Config) -> Result<()>;

    /// Stops serving the control API, because the sandbox's task has been deleted.
    fn close_control_api(&self);

    /// Looks up the reference, the layers and the manifest of a container's image. A Create request says only where
    /// the image is mounted. The result's `disk` is left empty.
    fn describe_image(&self, config: &Config, container: &str) -> FrontendCall<Image>;

    /// Looks up when a container was created. Returns `None` if the configured containerd cannot tell.
    fn creation_time(&self, container: &str) -> FrontendCall<Option<SystemTime>>;

    /// Keeps an image from garbage collection, because a checkpoint needs it.
    fn lease_image(&self, config: &Config, image: &Image) -> FrontendCall<()>;
}

/// Something that has happened to a container. Each variant is one of containerd's task events.
pub enum TaskEvent {
    /// The task was created.
    Created {
        /// The request that created the task.
        request: Box<CreateRequest>,
        /// The task's PID.
        pid: u32,
    },
    /// An exec with this ID was added.
    ExecAdded(String),
    /// A process was started.
    Started {
        /// The process.
        process: ProcessId,
        /// The process's PID.
        pid: u32,
    },
    /// A process exited.
    Exited {
        /// The process.
        process: ProcessId,
        /// The process's PID.
        pid: u32,
        /// How and when the process exited.
        exit: Exit,
    },
    /// The task was deleted.
    Deleted {
        /// The task's PID.
        pid: u32,
        /// How and when the init process exited.
        exit: Exit,
    },
    /// The task was paused.
    Paused,
    /// The task was resumed.
    Resumed,
    /// The guest's kernel killed one of the container's processes for lack of memory.
    OutOfMemory,
}
