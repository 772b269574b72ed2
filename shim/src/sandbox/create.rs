//! From a Create call to a container whose first process is ready to start. All that can be
//! refused is refused before anything is acquired, and a failure after that leaves nothing behind.

use std::fs;
use std::path::{Path, PathBuf};

use containerd_shim::api::CreateTaskRequest;
use smolder_config::Config;
use smolder_proto::request;
use tokio::sync::watch;

use super::owner::{Machine, Sandbox};
use super::processes::Processes;
use super::{FIRST, Phase, Published};
use crate::containerd::events::Events;
use crate::containerd::rootfs;
use crate::containerd::stdio::Stdio;
use crate::error::{Doing, Error, Result, blocking};
use crate::host::{Cgroup, Footprint, Host};
use crate::link::Link;
use crate::spec::{self, Plan};
use crate::vm::{self, Vm, template};

pub async fn create(
    name: &str,
    request: CreateTaskRequest,
    published: watch::Sender<Published>,
    events: Events,
) -> Result<Sandbox> {
    if !request.checkpoint.is_empty() {
        return Err(Error::Unsupported("checkpoints".into()));
    }
    let config = Config::load().map_err(Error::invalid)?;
    let bundle = Path::new(&request.bundle);
    let spec = fs::read(bundle.join("config.json")).doing("read the spec")?;
    let spec = serde_json::from_slice(&spec).map_err(|error| Error::Invalid(format!("bad spec: {error}")))?;
    let CreateTaskRequest { stdin, stdout, stderr, terminal, .. } = request.clone();
    let stdio = Stdio { stdin, stdout, stderr, terminal };
    let rootfs = rootfs::locate(&request.rootfs, &config.root)?;
    let plan = spec::plan(&spec, &config, rootfs.root, &stdio)?;
    let cgroup = Cgroup::claim(&plan.cgroup.clone().unwrap_or_else(|| PathBuf::from("smolder").join(name)))?;

    let (link, inbox) = Link::new(config.timeouts.guest.0);
    let mut processes = Processes::new(published.clone(), events.clone());
    let first = processes.prepare(plan.container.first.clone().unwrap_or_default(), stdio, &link).await?;

    let footprint = Footprint::record(bundle, rootfs.sandboxes.join(name), cgroup)?;
    let host = match Host::acquire(footprint.clone(), config.first_uid, plan.oom_score_adj).await {
        Ok(host) => host,
        Err(error) => return blocking(move || footprint.release()).await.and(Err(error)),
    };
    let (shape, capabilities) = (plan.shape, first.spec.capabilities);
    let mut sandbox = Sandbox {
        config,
        shape,
        capabilities,
        disk: rootfs.disk,
        host,
        machine: Machine::Gone,
        link,
        inbox,
        processes,
        published,
        events,
        bandwidth: plan.bandwidth,
    };
    let guest_pid = match sandbox.boot(plan, first.spec.clone()).await {
        Ok(pid) => pid,
        Err(error) => {
            sandbox.release().await;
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
    async fn boot(&mut self, mut plan: Plan, first: smolder_proto::Process) -> Result<u32> {
        self.host.footprint.cgroup.limit(&plan.host_limits)?;
        let template = template::obtain(&self.config, &self.shape, &self.host).await?;
        self.machine =
            Machine::Awake(Box::new(Vm::restore(template, &self.disk, &self.host, &self.link).await?));
        self.link.call(vm::wake(Vec::new())?).await?;
        plan.container.first = Some(first);
        let created = self.link.call(request::Kind::Create(Box::new(plan.container))).await?;
        Ok(created.pids.first().copied().unwrap_or_default())
    }
}
