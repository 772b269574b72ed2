//! From a Create call to a sandbox whose first process is ready to start. All that can be
//! refused is refused before anything is acquired, and a failure after that leaves nothing behind.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;

use containerd_shim::api::CreateTaskRequest;
use oci_spec::runtime::Spec;
use smolder_config::{Config, MIB, Settings, Shape};
use smolder_proto::control::Description;
use smolder_snapshot::Image;
use smolder_snapshot::files::SHARES;
use tokio::sync::watch;
use tokio::time::Instant;

use super::boot::Beginning;
use super::checkpoints::Descent;
use super::container::Container;
use super::idle::Idleness;
use super::owner::{Attachments, Machine, Sandbox};
use super::processes::{Process, Processes};
use super::storage::Storage;
use super::upper::Upper;
use super::{FIRST, Handle, OWN, Phase, Published};
use crate::containerd::events::Events;
use crate::containerd::logger::Name;
use crate::containerd::rootfs::{self, Rootfs};
use crate::containerd::stdio::Stdio;
use crate::control::Control;
use crate::error::{Doing, Error, Result, blocking};
use crate::files::{Roster, Share, Shares, View};
use crate::host::{Footprint, Hooks, Host};
use crate::link::Link;
use crate::network::Network;
use crate::spec::{self, Blueprint};
use crate::vm::Snapshot;

/// A Create call, and what it refers to.
pub struct Order {
    pub request: CreateTaskRequest,
    pub name: Name,
    pub spec: Spec,
    pub stdio: Stdio,
    pub rootfs: Rootfs,
}

impl Order {
    pub fn read(namespace: &str, request: CreateTaskRequest, config: &Config) -> Result<Self> {
        let [stdin, stdout, stderr] = [&request.stdin, &request.stdout, &request.stderr].map(String::clone);
        Ok(Self {
            name: Name { namespace: namespace.into(), id: request.id.clone() },
            spec: spec::read(request.bundle.as_ref())?,
            stdio: Stdio { stdin, stdout, stderr, terminal: request.terminal },
            rootfs: rootfs::locate(&request.rootfs, &config.root)?,
            request,
        })
    }

    fn unique(&self) -> String {
        format!("{}+{}", self.name.namespace, self.name.id)
    }

    fn folder(&self) -> PathBuf {
        self.rootfs.sandboxes.join(self.unique())
    }

    /// Opens the first process's outputs. The container is not in the guest yet, and nobody sees it.
    pub async fn begin(
        &self,
        blueprint: &mut Blueprint,
        mut processes: Processes,
        link: Link,
        config: &Config,
        shape: &Shape,
    ) -> Result<(Container, Process)> {
        let wanted = blueprint.container.first.take().unwrap_or_default();
        let warning = blueprint.scratch.warning.take().map(|excess| {
            format!("{excess}, so filling them kills processes; give it more smolder.memory, or smolder.upper=disk")
        });
        let first = processes.prepare(wanted, self.stdio.clone(), &link, warning).await?;
        blueprint.container.first = Some(first.spec.clone());
        blueprint.container.readonly_root |= self.rootfs.writable.is_none();
        let upper = Upper {
            link: link.clone(),
            writable: self.rootfs.writable.clone(),
            sandbox_folder: self.folder(),
            size: shape.upper,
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
            grants: std::mem::take(&mut blueprint.grants),
            further_powers: Default::default(),
            further_users: Default::default(),
            limits: blueprint.container.limits.clone().unwrap_or_default().files,
            bandwidth: blueprint.resources.bandwidth,
            memory_limit: blueprint.resources.memory,
            cpu_sets: Vec::new(),
            oom_score_adj: blueprint.oom_score_adj,
            overdue: None,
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

pub async fn create(
    name: &Name,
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
    let (link, inbox) = Link::new(config.timeouts.guest.0);
    let processes = Processes::new(OWN, name.clone(), published.clone(), events.clone());
    let (own, first) = order.begin(&mut plan.own, processes, link.clone(), &config, &plan.shape).await?;
    let own_binds = own.shares.iter().map(|(_, share)| share.destination.clone()).collect();
    let phases = published.subscribe();
    let is_served = move || matches!(phases.borrow().phase, Phase::Created | Phase::Running | Phase::Standby);
    let view = View::mount(&link, is_served).doing("mount FUSE (run `smolder doctor`)")?;

    let footprint = Footprint::record(order.request.bundle.as_ref(), order.folder(), cgroup, plan.is_pod)?;
    let (network, score) = (plan.network.as_ref().map(File::as_fd), plan.own.oom_score_adj);
    let host = match Host::acquire(footprint.clone(), network, view.root(), config.first_uid, score).await {
        Ok(host) => host,
        Err(error) => return blocking(move || footprint.release()).await.and(Err(error)),
    };
    let mut sandbox = Sandbox {
        config,
        name: name.clone(),
        is_pod: plan.is_pod,
        shape: plan.shape,
        schedule: plan.schedule,
        containers: [(OWN.into(), own)].into(),
        snapshot: Snapshot::new(host.footprint.folder.clone()),
        descent: Descent::new(&order, &plan.settings, own_binds),
        beginning: Beginning {
            root: plan.own.root,
            container: std::mem::take(&mut plan.own.container),
            disk: order.rootfs.disk.clone(),
        },
        storage,
        idleness: plan
            .schedule
            .standby_after
            .map(|after| Idleness::new(after, plan.schedule.idle_cpu, Instant::now())),
        stirs: link.stirs().subscribe(),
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
    let guest_pid = match sandbox.prepare(plan.own, &order, &plan.settings, handle).await {
        Ok(pid) => pid,
        Err(error) => {
            sandbox.release().await;
            sandbox.containers[OWN].hooks.stopped().await;
            return Err(error);
        }
    };
    sandbox.introduce(plan.name);
    let pid = sandbox.host.anchor.pid;
    order.conclude(sandbox.container(OWN), first, pid, guest_pid);
    Ok(sandbox)
}

impl Sandbox {
    /// Returns the first process's PID in the guest.
    async fn prepare(
        &mut self,
        own: Blueprint,
        order: &Order,
        settings: &Settings,
        handle: Handle,
    ) -> Result<u32> {
        self.host.footprint.cgroup.limit(&own.resources.host)?;
        if !own.ephemeral {
            self.containers[OWN].upper.reserve_failure_note()?;
        }
        self.verify_image(&order.rootfs.disk, &order.rootfs.disk_name()).await?;
        let guest_pid = match self.origin(order, settings).await? {
            Some(source) => self.fork(source, settings).await?,
            None if self.host.footprint.holds_a_sleeper() => self.take_over().await?,
            None => self.boot().await?,
        };
        let own = self.container(OWN);
        own.snapshotter = Some(own.upper.listen()?);
        let cgroup = self.host.footprint.cgroup.clone();
        self.control = Some(Control::serve(&self.config, &self.name, handle, cgroup)?);
        Ok(guest_pid)
    }

    /// Starts the file server, which goes on from the state in the sandbox's folder if the guest `has_run`.
    pub async fn share(&mut self, has_run: bool) -> Result<()> {
        let own = self.own_shares(&self.descent.binds)?;
        let state = self.snapshot.files.path(SHARES);
        // One that was first started for a drive has no state, or only that of drives that are gone.
        let has_state = has_run && (self.is_pod || !own.is_empty() || state.exists());
        let drives = self.storage.mounted_shares();
        if !self.is_pod && own.is_empty() && drives.is_empty() && !has_state {
            return Ok(());
        }
        let saved =
            has_state.then(|| File::open(state)).transpose().doing("open the state of its bind mounts")?;
        let member =
            self.living_members().next().map(|(_, member)| (member.link.container(), member.shares.clone()));
        self.start_server(&own, member.unwrap_or((0, drives)), saved).await
    }

    /// `numbered` are the shares that can come and go, and the container that has them.
    pub async fn start_server(
        &mut self,
        own: &[Share],
        (user, numbered): (u32, Vec<(usize, Share)>),
        saved: Option<File>,
    ) -> Result<()> {
        let server = self
            .attachments
            .shares
            .insert(Shares::start(own, &numbered, saved, &self.host, &self.link).await?);
        server.ready().await?;
        let roster = self
            .attachments
            .roster
            .insert(Roster::new(server.pid(), own.len()).doing("find the file server")?);
        numbered
            .iter()
            .try_for_each(|(number, share)| roster.enter(*number, share, user))
            .doing("share its volumes")?;
        if self.storage.arrangement.gates.is_empty() { Ok(()) } else { self.gate_on_the_host().await }
    }

    /// The sandbox's own shares, in the order of a guest that has them on these destinations.
    pub fn own_shares(&self, destinations: &[PathBuf]) -> Result<Vec<Share>> {
        let mut rest: Vec<_> = self.containers[OWN].shares.iter().map(|(_, share)| share).collect();
        let now: Vec<_> = rest.iter().map(|share| &share.destination).collect();
        let take = |wanted: &PathBuf| {
            Some(rest.remove(rest.iter().position(|share| share.destination == *wanted)?).clone())
        };
        let shares = destinations
            .iter()
            .map(take)
            .collect::<Option<Vec<_>>>()
            .filter(|found| found.len() == now.len());
        shares.ok_or_else(|| {
            Error::Invalid(format!(
                "it is for other mounts: it has {destinations:?}, and now there are {now:?}"
            ))
        })
    }

    /// The hooks are what puts interfaces in the namespace.
    pub async fn connect(&mut self) -> Result<()> {
        self.containers[OWN].hooks.creating(self.host.anchor.pid).await?;
        self.network = Network::prepare(&self.host).await?;
        Ok(())
    }

    /// A guest that has run before keeps its size.
    pub fn take_shape(&mut self, shape: Shape) {
        self.shape = shape;
        self.containers.values_mut().for_each(|container| container.upper.size = shape.upper);
        self.describe(|description| {
            (description.cpus, description.guest_memory_bytes) =
                (shape.cpus.into(), u64::from(shape.memory_mib) * MIB);
            (description.upper_limit_bytes, description.upper_limit_inodes) =
                (shape.upper.size.0, shape.upper.inodes);
            description.upper_is_on_disk = shape.upper.is_on_disk;
        });
    }

    fn introduce(&mut self, known_as: String) {
        self.take_shape(self.shape);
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
