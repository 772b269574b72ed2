//! From a Create call to a container, for a sandbox's own and for a pod's member alike.

use std::path::PathBuf;

use containerd_shim::api::CreateTaskRequest;
use oci_spec::runtime::Spec;
use smolder_config::{Config, VmSize};
use smolder_vm_snapshot::Image;

use super::FIRST;
use super::container::Container;
use super::processes::{Process, Processes};
use super::upper::Upper;
use crate::agent::AgentClient;
use crate::error::Result;
use crate::host::Hooks;
use crate::rootfs::{self, Rootfs};
use crate::spec::{self, ContainerSpec};
use crate::stdio::Stdio;
use crate::stdio::logger::TaskId;

/// A Create call, and what it refers to.
pub struct Order {
    pub request: CreateTaskRequest,
    pub name: TaskId,
    pub spec: Spec,
    pub stdio: Stdio,
    pub rootfs: Rootfs,
}

impl Order {
    pub fn read(namespace: &str, request: CreateTaskRequest, config: &Config) -> Result<Self> {
        let [stdin, stdout, stderr] = [&request.stdin, &request.stdout, &request.stderr].map(String::clone);
        Ok(Self {
            name: TaskId { namespace: namespace.into(), id: request.id.clone() },
            spec: spec::read(request.bundle.as_ref())?,
            stdio: Stdio { stdin, stdout, stderr, terminal: request.terminal },
            rootfs: rootfs::locate(&request.rootfs, &config.root)?,
            request,
        })
    }

    pub fn unique(&self) -> String {
        format!("{}+{}", self.name.namespace, self.name.id)
    }

    pub fn folder(&self) -> PathBuf {
        self.rootfs.sandboxes.join(self.unique())
    }

    /// Opens the first process's outputs. The container is not in the guest yet, and nobody sees it.
    pub async fn begin(
        &self,
        blueprint: &mut ContainerSpec,
        mut processes: Processes,
        link: AgentClient,
        config: &Config,
        vm_size: &VmSize,
    ) -> Result<(Container, Process)> {
        let wanted = blueprint.container.init.take().unwrap_or_default();
        let warning = blueprint.scratch.warning.take().map(|excess| {
            format!("{excess}, so filling them kills processes; give it more smolder.memory, or smolder.upper=disk")
        });
        let first = processes.prepare(wanted, self.stdio.clone(), &link, warning).await?;
        blueprint.container.init = Some(first.spec.clone());
        blueprint.container.readonly_root |= self.rootfs.writable.is_none();
        let upper = Upper {
            link: link.clone(),
            writable: self.rootfs.writable.clone(),
            sandbox_folder: self.folder(),
            size: vm_size.upper,
            staged: std::mem::take(&mut blueprint.staged),
            most_entries: config.limits.image_entries,
            timeout: config.timeouts.snapshot.0,
        };
        let container = Container {
            link,
            processes,
            upper,
            ephemeral: blueprint.ephemeral,
            snapshotter: None,
            hooks: Hooks::of(&self.spec, &self.name.id, self.request.bundle.as_ref()),
            image: Image { disk: self.rootfs.disk_name(), ..Image::default() },
            shares: std::mem::take(&mut blueprint.shares).into_iter().enumerate().collect(),
            grants: std::mem::take(&mut blueprint.security),
            further_powers: Default::default(),
            further_users: Default::default(),
            limits: blueprint.container.limits.clone().unwrap_or_default().files,
            bandwidth: blueprint.resources.bandwidth,
            memory_limit: blueprint.resources.memory,
            cpu_sets: Vec::new(),
            oom_score_adj: blueprint.oom_score_adj,
            overdue: None,
            asked_to_stop: None,
        };
        Ok((container, first))
    }

    /// Lets clients see the container.
    pub fn conclude(self, container: &mut Container, first: Process, pid: u32, guest_pid: u32) {
        container.processes.insert(FIRST, first).set_pids(pid, guest_pid);
        container.processes.show(|shown| shown.bundle.clone_from(&self.request.bundle));
        container.processes.events.created(self.request, pid);
    }
}
