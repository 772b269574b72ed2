//! From a Create call to a container whose first process is ready to start. All that can be
//! refused is refused before anything is acquired, and a failure after that leaves nothing behind.

use std::fs::File;
use std::path::Path;

use containerd_shim::api::CreateTaskRequest;
use smolder_config::{Config, MIB};
use smolder_proto::control::Description;
use smolder_proto::request;
use tokio::sync::watch;
use tokio::time::Instant;

use super::idle::Idleness;
use super::owner::{Attachments, Machine, Sandbox};
use super::processes::Processes;
use super::{FIRST, Handle, Phase, Published, upper};
use crate::containerd::events::Events;
use crate::containerd::logger::Name;
use crate::containerd::rootfs;
use crate::containerd::stdio::Stdio;
use crate::control::Control;
use crate::error::{Doing, Error, Result, blocking};
use crate::files::{Share, Shares, View};
use crate::host::{Cgroup, Footprint, Hooks, Host};
use crate::link::Link;
use crate::network::Network;
use crate::spec::{self, Plan};
use crate::vm::{self, Laps, Snapshot, Vm, template};

pub async fn create(
    name: &Name,
    request: CreateTaskRequest,
    handle: Handle,
    published: watch::Sender<Published>,
    events: Events,
) -> Result<Sandbox> {
    if !request.checkpoint.is_empty() {
        return Err(Error::Unsupported("checkpoints".into()));
    }
    let config = Config::load().map_err(Error::invalid)?;
    let (bundle, unique) = (Path::new(&request.bundle), format!("{}+{}", name.namespace, name.id));
    let spec = spec::read(bundle)?;
    let [stdin, stdout, stderr] = [&request.stdin, &request.stdout, &request.stderr].map(String::clone);
    let stdio = Stdio { stdin, stdout, stderr, terminal: request.terminal };
    let rootfs = rootfs::locate(&request.rootfs, &config.root)?;
    let mut plan = spec::plan(&spec, &config, rootfs.root, &stdio)?;
    plan.container.readonly_root |= rootfs.writable.is_none();
    let cgroup = Cgroup::claim(&plan.cgroup.take().unwrap_or_else(|| Path::new("smolder").join(&unique)))?;

    let (link, inbox) = Link::new(config.timeouts.guest.0);
    let mut processes = Processes::new(name.clone(), published.clone(), events.clone());
    let first = processes.prepare(plan.container.first.take().unwrap_or_default(), stdio, &link).await?;
    plan.container.first = Some(first.spec.clone());
    let phases = published.subscribe();
    let is_served = move || matches!(phases.borrow().phase, Phase::Created | Phase::Running | Phase::Standby);
    let view = View::mount(&link, is_served).doing("mount FUSE (run `smolder doctor`)")?;

    let footprint = Footprint::record(bundle, rootfs.sandboxes.join(unique), cgroup)?;
    let host = match Host::acquire(footprint.clone(), view.root(), config.first_uid, plan.oom_score_adj).await
    {
        Ok(host) => host,
        Err(error) => return blocking(move || footprint.release()).await.and(Err(error)),
    };
    let mut sandbox = Sandbox {
        config,
        shape: plan.shape,
        schedule: plan.schedule,
        writable: rootfs.writable,
        ephemeral: plan.ephemeral,
        snapshot: Snapshot::new(host.footprint.folder.clone()),
        idleness: plan
            .schedule
            .standby_after
            .map(|after| Idleness::new(after, plan.schedule.idle_cpu, Instant::now())),
        stirs: link.stirs().subscribe(),
        deaf_until: None,
        control: None,
        host,
        hooks: Hooks::of(&spec, &name.id, bundle),
        network: Network::default(),
        attachments: Attachments { _view: Some(view), ..Default::default() },
        machine: Machine::Gone,
        link,
        inbox,
        processes,
        published,
        events,
        bandwidth: plan.bandwidth,
    };
    sandbox.published.send_modify(|published| *published = Published::default());
    let guest_pid = match sandbox.prepare(name, plan, &rootfs.disk, handle).await {
        Ok(pid) => pid,
        Err(error) => {
            sandbox.release().await;
            sandbox.hooks.stopped().await;
            return Err(error);
        }
    };
    let pid = sandbox.host.anchor.pid;
    sandbox.processes.insert(FIRST, first).set_pids(pid, guest_pid);
    let known_as = spec.annotations().as_ref().and_then(|annotations| annotations.get("nerdctl/name"));
    sandbox.introduce(name, known_as.cloned().unwrap_or_default(), request.bundle.clone());
    sandbox.events.created(request, pid);
    Ok(sandbox)
}

impl Sandbox {
    /// Returns the first process's PID in the guest.
    async fn prepare(&mut self, name: &Name, plan: Plan, disk: &Path, handle: Handle) -> Result<u32> {
        self.host.footprint.cgroup.limit(&plan.host_limits)?;
        self.reserve_failure_note()?;
        let guest_pid = if self.host.footprint.holds_a_sleeper() {
            self.take_over(&plan.shares).await?
        } else {
            self.boot(plan, disk).await?
        };
        self.attachments.snapshotter = Some(upper::listen(&self.host.footprint.folder)?);
        self.control = Some(Control::serve(&self.config, name, handle, self.host.footprint.cgroup.clone())?);
        Ok(guest_pid)
    }

    pub async fn share(&mut self, shares: &[Share], saved: Option<File>) -> Result<()> {
        if !shares.is_empty() {
            let server = Shares::start(shares, saved, &self.host, &self.link).await?;
            self.attachments.shares.insert(server).ready().await?;
        }
        Ok(())
    }

    /// The hooks are what puts interfaces in the namespace.
    pub async fn connect(&mut self) -> Result<()> {
        self.hooks.creating(self.host.anchor.pid).await?;
        self.network = Network::prepare(&self.host).await?;
        Ok(())
    }

    async fn boot(&mut self, plan: Plan, disk: &Path) -> Result<u32> {
        self.share(&plan.shares, None).await?;
        self.connect().await?;
        template::obtain(&self.config, &self.shape, self.network.cards(), disk, &self.host).await?;
        let vm = Vm::restore(&self.snapshot, &self.host, &self.link, &mut Laps::start()).await?;
        self.run_on(vm);
        self.link.call(vm::wake(Vec::new())?).await?;
        self.link.call(request::Kind::MountRoot(plan.root)).await?;
        self.seed().await?;
        self.network.join(&self.link).await?;
        let created = self.link.call(request::Kind::Create(Box::new(plan.container))).await?;
        Ok(created.pids.first().copied().unwrap_or_default())
    }

    fn introduce(&self, name: &Name, known_as: String, bundle: String) {
        let standby_after = self.schedule.standby_after.and_then(|after| after.as_millis().try_into().ok());
        self.published.send_modify(|published| {
            published.phase =
                if let Machine::Awake(_) = self.machine { Phase::Created } else { Phase::Stored };
            (published.bundle, published.snapshot) = (bundle, Some(self.snapshot.progress()));
            published.description = Description {
                namespace: name.namespace.clone(),
                id: name.id.clone(),
                name: known_as,
                cpus: self.shape.cpus.into(),
                guest_memory_bytes: u64::from(self.shape.memory_mib) * MIB,
                upper_limit_bytes: self.shape.upper.size.0,
                upper_limit_inodes: self.shape.upper.inodes,
                standby_after_millis: standby_after,
                deadline_unix_millis: published.description.deadline_unix_millis,
                ..Description::default()
            };
        });
    }
}
