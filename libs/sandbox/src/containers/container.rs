//! One container of a sandbox.

use std::path::PathBuf;
use std::time::SystemTime;

use smolder_config::{Config, VmSize};
use smolder_proto::Root;
use smolder_store::time::unix_millis;
use smolder_vm_snapshot::{CommandDigests, Image};
use tokio::net::UnixListener;
use tokio::time::Instant;

use super::bundle::Bundle;
use super::limits::Limits;
use super::privileges::Privileges;
use super::process::Process;
use super::table::ProcessTable;
use super::upper::Upper;
use super::usage::UsageReport;
use crate::agent::{AgentClient, GuestStats};
use crate::env::Env;
use crate::error::Result;
use crate::host::Hooks;
use crate::id::ContainerId;
use crate::request::CreateRequest;
use crate::spec::{self, ContainerSpec, Share};
use crate::status::ProcessState;
use crate::vm::spill_bytes;

/// The parts of a container. Each part keeps its own invariants.
pub struct Container {
    /// The client for this container's number in the guest. Once the container has stopped, another container may
    /// have that number.
    pub agent: AgentClient,
    pub boot: BootSpec,
    pub processes: ProcessTable,
    pub upper: Upper,
    pub limits: Limits,
    pub privileges: Privileges,
    pub hooks: Hooks,
    pub image: Image,
    /// The container's bind mounts, each with the number of its share.
    pub shares: Vec<(usize, Share)>,
    /// The socket on which the snapshotter asks for the upper to be saved. It is open until the container stops.
    pub save_requests: Option<UnixListener>,
    pub deadlines: Deadlines,
    /// A pod container's name in the pod's manifest.
    pub name: String,
    /// Whether the guest keeps the container frozen, and must keep it when this task ends.
    pub is_held: bool,
    /// Whether this is an init container that has finished in an earlier pod, and so exits at once without running.
    pub is_skipped: bool,
    /// If the container goes on from a pod state, this describes the command that its init process was started with. The container's spec
    /// may have another command.
    pub continued_command: Option<CommandDigests>,
    /// Only a pod container with an upper of its own has this. An upper on disk is shared by the whole pod.
    pub usage: Option<UsageReport>,
    /// The request that is creating the container. It is taken when clients are told of the container.
    create_request: Option<Box<CreateRequest>>,
}

/// What a guest needs in order to create the container.
pub struct BootSpec {
    pub root: Root,
    /// The container's spec, without its init process and its limits, which can change.
    pub container: smolder_proto::Container,
    pub image_disk: PathBuf,
    /// The container will be removed when its task ends, so its upper is not saved then.
    pub is_ephemeral: bool,
}

/// The times at which a container is due to end.
#[derive(Default)]
pub struct Deadlines {
    /// When `smolder.ttl` ends the task. This is a wall-clock time, so that it holds across a reboot of the host.
    pub ttl_unix_millis: Option<u64>,
    /// When a pod container that was sent SIGKILL is reported as stopped, even if the guest has not answered.
    pub kill: Option<Instant>,
    /// When the init process was last sent a signal that asks it to exit.
    pub asked_to_stop_at: Option<Instant>,
}

impl Container {
    /// Opens the init process's outputs. The guest does not have the container yet, and clients cannot see it.
    pub async fn open(
        env: Env,
        id: ContainerId,
        bundle: Bundle,
        mut spec: ContainerSpec,
        agent: AgentClient,
        config: &Config,
        vm_size: &VmSize,
    ) -> Result<Self> {
        let warning = spec.scratch.warning.take().map(|excess| {
            format!("{excess}, so filling them kills processes; give it more smolder.memory, or smolder.upper=disk")
        });
        let limits = Limits::new(&spec);
        let upper = Upper::new(
            &bundle.rootfs,
            bundle.task_dir(),
            vm_size,
            spec.staged_dirs,
            spec.sync_interval,
            config,
        );
        let crash = upper.time_of_files_after_crash().map(|time| report_crash(&env, time));
        let init_spec = spec.container.init.take().unwrap_or_default();
        let stdio = bundle.request.stdio.clone();
        let init = Process::open(init_spec, stdio, bundle.task.clone(), agent.clone()).await?;
        crash.iter().chain(&warning).for_each(|warning| init.warn(warning));
        spec.container.limits = None;
        spec.container.readonly_root |= bundle.rootfs.host_upper.is_none();
        Ok(Self {
            agent,
            usage: None,
            processes: ProcessTable::new(env, id, init),
            upper,
            limits,
            privileges: Privileges::new(spec.security),
            hooks: Hooks::of(&bundle.spec, &bundle.task.id, bundle.request.bundle.as_ref()),
            image: Image {
                disk: bundle.rootfs.image_name(),
                reference: spec::pod::image_name(&bundle.spec).unwrap_or_default().into(),
                ..Image::default()
            },
            shares: spec.shares.into_iter().enumerate().collect(),
            boot: BootSpec {
                root: spec.root,
                container: spec.container,
                image_disk: bundle.rootfs.image_disk,
                is_ephemeral: spec.ephemeral,
            },
            save_requests: None,
            deadlines: Deadlines::default(),
            name: spec::pod::container_name(&bundle.spec).unwrap_or_default().into(),
            is_held: false,
            is_skipped: false,
            continued_command: None,
            create_request: Some(bundle.request),
        })
    }

    pub(super) fn record_stats(&mut self, stats: GuestStats) {
        if let Some(usage) = &mut self.usage {
            usage.update(stats.upper_bytes.min(self.upper.size().size.0));
        }
        self.processes.record_stats(stats);
    }

    /// Has the guest mount the container's root.
    pub async fn mount_root(&self) -> Result<()> {
        let upper = self.upper.size();
        let root = Root {
            upper_bytes: upper.size.0,
            upper_inodes: upper.inodes,
            upper_memory_bytes: upper.memory.map_or(0, |memory| memory.0),
            spill_bytes: spill_bytes(self.upper.vm_size(), self.agent.container() > 0).unwrap_or(0),
            ..self.boot.root
        };
        self.agent.mount_root(root).await
    }

    /// Has the guest restore the container's files, and create its init process with `mounts`. The root and the staged
    /// directories must be mounted.
    pub async fn create_in_guest(&self, mounts: Vec<smolder_proto::Mount>) -> Result<()> {
        self.upper.restore(&self.agent).await?;
        let init = self.processes.init();
        let container = smolder_proto::Container {
            init: Some(init.spec().clone()),
            limits: Some(self.limits.for_new_guest()),
            mounts,
            room_bytes: self.upper.room_bytes(),
            sync_millis: self.upper.sync_millis(),
            ..self.boot.container.clone()
        };
        init.set_guest_pid(self.agent.create(container).await?);
        Ok(())
    }

    /// Lets clients see the container, with `pid` as the PID of its task.
    pub fn publish(&mut self, pid: u32) {
        if let Some(request) = self.create_request.take() {
            self.processes.publish(request, pid);
        }
    }

    /// Returns the destination of each bind mount, with the number of its share.
    pub fn share_numbers(&self) -> Vec<(PathBuf, usize)> {
        self.shares.iter().map(|(number, share)| (share.destination.clone(), *number)).collect()
    }

    pub fn is_published(&self) -> bool {
        self.create_request.is_none()
    }

    pub fn has_stopped(&self) -> bool {
        matches!(self.processes.init().state(), ProcessState::Stopped(_))
    }
}

/// Logs and publishes that the container's files are those of `time`, and returns the warning for its stderr.
fn report_crash(env: &Env, time: SystemTime) -> String {
    env.status.update(|status| status.files_as_of_unix_millis = Some(unix_millis(time)));
    let as_of = humantime::format_rfc3339_seconds(time);
    let warning = format!("the container's last task ended without a save, so its files are as of {as_of}");
    tracing::warn!("{warning}");
    warning
}
