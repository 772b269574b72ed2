//! A sandbox: one Firecracker microVM with its container, or with all the containers of a pod.
//!
//! A program makes a [`Handle`], gives its [`Inbox`] to [`run`], and then sends [`Request`]s and reads the
//! [`SandboxStatus`] through the handle. This crate knows no RPC protocol. The program translates between its clients
//! and these types, and supplies a [`Frontend`] for what the sandbox has to tell them.
//!
//! `docs/glossary.md` defines the terms that users see. The comments in this crate also use these:
//!
//! | Term | Meaning |
//! |---|---|
//! | Agent | The guest agent. In this crate the word never means an AI agent |
//! | Link | The channel to the guest agent, which outlasts the vsock connections that carry it |
//! | Quiesce | To stop all traffic on the link before a snapshot |
//! | Suspend | To write the VM to a snapshot and end Firecracker, for a pause or for standby |
//! | Sandbox container | The container whose task created the sandbox. In a pod, it is the pause container |
//! | Pod container | Any other container of a pod |
//! | Tree | One overlay of a container: its root filesystem, or a staged directory |
//! | Piece | One item of the stream in which a tree's upper travels |
//! | StatsScope | The statistics that the guest reports, such as PIDs and cgroup counters |
//!
//! Each module depends only on modules that are listed below it.
//!
//! | Module | Job |
//! |---|---|
//! | `owner` | The one task that owns the sandbox: its queue, and what it starts for each request and event |
//! | `lifecycle` | The transitions between states, such as suspend, restore, checkpoint and stop |
//! | `microvm` | The backend that carries transitions out with Firecracker |
//! | `state`, `standby`, `job` | The state enum, the measuring of idleness, and the jobs that run side by side |
//! | `backend` | The trait that separates the lifecycle from the work that needs a VM |
//! | `storage` | Volumes, drives, gates and staged directories |
//! | `handle`, `admission` | How requests reach the owner, and which are allowed when |
//! | `containers` | Containers, their processes and their uppers |
//! | `request`, `status`, `frontend` | The types that clients see |
//! | `vm`, `shares` | Firecracker, snapshots and templates; the file server and the rootfs proxy |
//! | `bucket` | The processes that use the bucket for the sandbox |
//! | `network`, `spec`, `stdio` | Taps and filters; the translation of the OCI spec; FIFOs and loggers |
//! | `agent`, `host` | The link to the guest agent; cgroups, helper processes and hooks |
#![deny(missing_docs)]

mod activity;
mod admission;
mod agent;
mod backend;
mod bucket;
mod change_writer;
mod cleanup;
mod containers;
mod default_template;
mod docker;
mod env;
mod error;
mod frontend;
mod handle;
mod host;
mod host_shutdown;
mod id;
mod job;
mod lifecycle;
mod log;
mod microvm;
mod network;
mod owner;
mod request;
mod rootfs;
mod shares;
mod spec;
mod spool;
mod standby;
mod state;
mod status;
mod stdio;
mod storage;
mod task;
mod text;
mod time;
mod vm;

use std::rc::Rc;

pub use self::activity::WakeReason;
pub use self::change_writer::ChangeWriter;
pub use self::cleanup::{
    Leftovers, move_directories_of_crashed_pod, release_converted_root, release_leftovers,
    run_pending_poststop_hooks,
};
pub use self::default_template::build_default_template;
pub use self::error::{Code, Context, Error, Result};
pub use self::frontend::{Frontend, FrontendCall, TaskEvent};
pub use self::handle::{Handle, Inbox};
pub use self::host_shutdown::prepare_for_host_shutdown;
pub use self::id::{ContainerId, ProcessId, TaskId};
pub use self::network::Egress;
pub use self::request::{
    ChangesQuery, CheckpointKind, CheckpointReport, CreateRequest, DialTarget, NetworkChange, NewSizes,
    ProcessRequest, Request, Response, RollbackReport, StatsScope, StorageRequest,
};
pub use self::rootfs::Mount;
pub use self::shares::process as file_server;
pub use self::spool::{ChangeSpool, Changes, Tree};
pub use self::status::{
    ContainerStatus, Exit, KILLED, Phase, ProcessState, ProcessStatus, SandboxStatus, WakeInfo, client_pid,
};
pub use self::stdio::Stdio;

/// Owns the sandbox of `task`, and serves the requests in `inbox` until it has been shut down.
///
/// The future is not `Send`, and the tokio runtime that polls it must have one thread.
pub async fn run(task: TaskId, inbox: Inbox, frontend: Rc<dyn Frontend>) {
    let env = env::Env::new(task, inbox.status, frontend);
    owner::Sandbox::<microvm::HostResources>::new(env, inbox.calls).run().await;
}
