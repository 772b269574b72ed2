//! From a Create call to a sandbox whose first process is ready to start. All that can be
//! refused is refused before anything is acquired, and a failure after that leaves nothing behind.

use std::fs::File;
use std::os::fd::AsFd;

use containerd_shim::api::CreateTaskRequest;
use smolder_config::{Config, MIB, Settings, VmSize};
use smolder_proto::control::Description;
use tokio::sync::watch;
use tokio::time::Instant;

use super::boot::Beginning;
use super::checkpoints::Descent;
use super::idle::Idleness;
pub use super::order::Order;
use super::owner::{Attachments, Machine, Sandbox};
use super::processes::Processes;
use super::storage::Storage;
use super::{Handle, OWN, Phase, Published};
use crate::agent::AgentClient;
use crate::containerd::events::Events;
use crate::control::Control;
use crate::error::{Context, Error, Result, blocking};
use crate::host::{CleanupRecord, Host};
use crate::network::Network;
use crate::shares::RootfsProxy;
use crate::spec::{self, ContainerSpec};
use crate::stdio::logger::TaskId;
use crate::vm::Snapshot;

pub async fn create(
    name: &TaskId,
    request: CreateTaskRequest,
    handle: Handle,
    published: watch::Sender<Published>,
    events: Events,
) -> Result<Sandbox> {
    let config = Config::load().map_err(Error::invalid)?;
    let order = Order::read(&name.namespace, request, &config)?;
    let cgroup = spec::cgroup(&order.spec, &order.unique())?;
    let mut plan =
        spec::plan(&order.spec, &config, cgroup.memory_ceiling(), order.rootfs.root, &order.stdio)?;

    let storage = Storage::open(&config, &order, &mut plan).await?;
    let (link, inbox) = AgentClient::new(config.timeouts.guest.0);
    let processes = Processes::new(OWN, name.clone(), published.clone(), events.clone());
    let (own, first) =
        order.begin(&mut plan.container, processes, link.clone(), &config, &plan.vm_size).await?;
    let own_binds = own.shares.iter().map(|(_, share)| share.destination.clone()).collect();
    let phases = published.subscribe();
    let is_served = move || matches!(phases.borrow().phase, Phase::Created | Phase::Running | Phase::Standby);
    let view = RootfsProxy::mount(&link, is_served).context("mount FUSE (run `smolder doctor`)")?;

    let footprint =
        CleanupRecord::record(order.request.bundle.as_ref(), order.folder(), cgroup, plan.is_pod)?;
    let (network, score) = (plan.network_namespace.as_ref().map(File::as_fd), plan.container.oom_score_adj);
    let host = match Host::acquire(footprint.clone(), network, view.root(), config.first_uid, score).await {
        Ok(host) => host,
        Err(error) => return blocking(move || footprint.release()).await.and(Err(error)),
    };
    let mut sandbox = Sandbox {
        config,
        name: name.clone(),
        is_pod: plan.is_pod,
        vm_size: plan.vm_size,
        schedule: plan.schedule,
        containers: [(OWN.into(), own)].into(),
        snapshot: Snapshot::new(host.cleanup.dir.clone()),
        descent: Descent::new(&order, &plan.settings, own_binds),
        beginning: Beginning {
            root: plan.container.root,
            container: std::mem::take(&mut plan.container.container),
            disk: order.rootfs.disk.clone(),
        },
        storage,
        idleness: plan
            .schedule
            .standby_after
            .map(|after| Idleness::new(after, plan.schedule.idle_cpu, Instant::now())),
        stirs: link.activity().subscribe(),
        deaf_until: None,
        is_dismissed: false,
        kill: handle.kill.clone(),
        control: None,
        host,
        network: Network::default(),
        attachments: Attachments { view: Some(view), ..Default::default() },
        machine: Machine::Gone,
        link,
        inbox,
        published,
        events,
    };
    sandbox.published.send_modify(|published| *published = Published::default());
    let guest_pid = match sandbox.prepare(plan.container, &order, &plan.settings, handle).await {
        Ok(pid) => pid,
        Err(error) => {
            sandbox.release().await;
            sandbox.containers[OWN].hooks.run_poststop().await;
            return Err(error);
        }
    };
    sandbox.introduce(plan.name);
    let pid = sandbox.host.placeholder.pid;
    order.conclude(sandbox.container(OWN), first, pid, guest_pid);
    Ok(sandbox)
}

impl Sandbox {
    /// Returns the first process's PID in the guest.
    async fn prepare(
        &mut self,
        own: ContainerSpec,
        order: &Order,
        settings: &Settings,
        handle: Handle,
    ) -> Result<u32> {
        self.host.cleanup.cgroup.limit(&own.resources.host)?;
        if !own.ephemeral {
            self.containers[OWN].upper.reserve_failure_note()?;
        }
        self.verify_image(&order.rootfs.disk, &order.rootfs.disk_name()).await?;
        let guest_pid = match self.origin(order, settings).await? {
            Some(source) => self.fork(source, settings).await?,
            None if self.host.cleanup.has_suspended_vm() => self.take_over().await?,
            None => self.boot().await?,
        };
        let own = self.container(OWN);
        own.snapshotter = Some(own.upper.listen()?);
        let cgroup = self.host.cleanup.cgroup.clone();
        self.control = Some(Control::serve(&self.config, &self.name, handle, cgroup)?);
        Ok(guest_pid)
    }

    /// The hooks are what puts interfaces in the namespace.
    pub async fn connect(&mut self) -> Result<()> {
        self.containers[OWN].hooks.run_create_hooks(self.host.placeholder.pid).await?;
        self.network = Network::prepare(&self.host).await?;
        Ok(())
    }

    /// A guest that has run before keeps its size.
    pub fn set_vm_size(&mut self, vm_size: VmSize) {
        self.vm_size = vm_size;
        self.containers.values_mut().for_each(|container| container.upper.size = vm_size.upper);
        self.describe(|description| {
            (description.cpus, description.guest_memory_bytes) =
                (vm_size.cpus.into(), u64::from(vm_size.memory_mib) * MIB);
            (description.upper_limit_bytes, description.upper_limit_inodes) =
                (vm_size.upper.size.0, vm_size.upper.inodes);
            description.upper_is_on_disk = vm_size.upper.is_on_disk;
        });
    }

    fn introduce(&mut self, known_as: String) {
        self.set_vm_size(self.vm_size);
        self.describe_storage();
        let standby_after = self.schedule.standby_after.and_then(|after| after.as_millis().try_into().ok());
        self.published.send_modify(|published| {
            published.phase =
                if let Machine::Awake(_) = self.machine { Phase::Created } else { Phase::Stored };
            published.snapshot = Some(self.snapshot.progress());
            published.description = Description {
                namespace: self.name.namespace.clone(),
                id: self.name.id.clone(),
                name: known_as,
                standby_after_millis: standby_after,
                ..published.description.clone()
            };
        });
    }
}
