//! From a Create call to a container whose first process is ready to start. All that can be
//! refused is refused before anything is acquired, and a failure after that leaves nothing behind.

use std::path::Path;

use containerd_shim::api::CreateTaskRequest;
use smolder_config::Config;
use smolder_proto::request;
use tokio::sync::watch;

use super::owner::{Attachments, Machine, Sandbox};
use super::processes::Processes;
use super::{FIRST, Phase, Published, upper};
use crate::containerd::events::Events;
use crate::containerd::logger::Name;
use crate::containerd::rootfs;
use crate::containerd::stdio::Stdio;
use crate::error::{Doing, Error, Result, blocking};
use crate::files::{Shares, View};
use crate::host::{Cgroup, Footprint, Hooks, Host};
use crate::link::Link;
use crate::network::Network;
use crate::spec::{self, Plan};
use crate::vm::{self, Vm, template};

pub async fn create(
    name: &Name,
    request: CreateTaskRequest,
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
    let is_served = move || matches!(phases.borrow().phase, Phase::Created | Phase::Running);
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
        disk: rootfs.disk,
        writable: rootfs.writable,
        ephemeral: plan.ephemeral,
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
    let guest_pid = match sandbox.boot(plan).await {
        Ok(pid) => pid,
        Err(error) => {
            sandbox.release().await;
            sandbox.hooks.stopped().await;
            return Err(error);
        }
    };
    let pid = sandbox.host.anchor.pid;
    sandbox.processes.insert(FIRST, first).set_pids(pid, guest_pid);
    sandbox.published.send_modify(|published| {
        (published.phase, published.bundle) = (Phase::Created, request.bundle.clone());
    });
    sandbox.events.created(request, pid);
    Ok(sandbox)
}

impl Sandbox {
    /// Returns the first process's PID in the guest.
    async fn boot(&mut self, plan: Plan) -> Result<u32> {
        self.host.footprint.cgroup.limit(&plan.host_limits)?;
        if !plan.shares.is_empty() {
            let shares = Shares::start(&plan.shares, &self.host, &self.link).await?;
            self.attachments.shares.insert(shares).ready().await?;
        }
        self.hooks.creating(self.host.anchor.pid).await?;
        self.network = Network::prepare(&self.host).await?;

        let template = template::obtain(&self.config, &self.shape, self.network.cards(), &self.host).await?;
        self.machine =
            Machine::Awake(Box::new(Vm::restore(template, &self.disk, &self.host, &self.link).await?));
        self.link.call(vm::wake(Vec::new())?).await?;
        self.link.call(request::Kind::MountRoot(plan.root)).await?;
        self.seed().await?;
        self.network.join(&self.host, &self.link).await?;
        let created = self.link.call(request::Kind::Create(Box::new(plan.container))).await?;
        self.attachments.snapshotter = Some(upper::listen(&self.host.footprint.folder)?);
        Ok(created.pids.first().copied().unwrap_or_default())
    }
}
