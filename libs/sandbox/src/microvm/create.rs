//! Acquires the host's resources for a new sandbox, and decides where its guest comes from.
//!
//! Everything in the spec that can be refused is refused before anything is acquired, and a failure after that
//! leaves nothing behind.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use smolder_config::names::DOCKER_NAMESPACE;
use smolder_config::{Config, MIB, Portion, Settings, Size};
use smolder_store::layout::snapshot::SUSPEND_RECORD;
use smolder_store::reserve::Reserve;

use super::freshness::Freshness;
use super::history::History;
use super::memory::PendingCeiling;
use super::metadata::{self, SuspendRecord};
use super::port_forward::PortForwards;
use super::resources::{HostResources, SandboxSpec};
use super::restore::install::prepare_mounts;
use super::restore::plan::{check_container, check_disks, check_nics};
use super::shares::{self, start_file_server};
use super::source::CheckpointSource;
use super::{checkpoint, gates, network_rules, resume};
use crate::agent::AgentClient;
use crate::backend::RestorePlan;
use crate::bucket::Bucket;
use crate::containers::{Bundle, Container, Containers};
use crate::env::Env;
use crate::error::{Context, Error, Result};
use crate::host::{Cgroup, CleanupRecord, Host, TEMPORARY_SNAPSHOT};
use crate::id::ContainerId;
use crate::network::{Egress, FirewallWatch, Network, resolvers};
use crate::request::CreateRequest;
use crate::shares::RootfsProxy;
use crate::spec::{self, SandboxPlan};
use crate::status::Phase;
use crate::storage::{Storage, verify_image};
use crate::task::blocking;
use crate::vm::{Rates, Snapshot, Successor};

const MAX_HOSTNAME_CHARACTERS: usize = 64;

pub async fn create(
    env: &Env,
    request: Box<CreateRequest>,
) -> Result<(HostResources, Containers, RestorePlan<HostResources>)> {
    let containerd_checkpoint = request.checkpoint.clone();
    let namespace = env.task.namespace.clone();
    // Smolder cannot see the removal of a `--rootfs` container, so it uses the creation time to detect a reused ID. Docker never
    // reuses an ID.
    let has_plain_root = request.rootfs.is_empty() && namespace != DOCKER_NAMESPACE;
    let created_at = if has_plain_root { env.frontend.creation_time(&request.id).await? } else { None };
    let (config, bundle, cgroup, plan) =
        blocking(move || read_and_check(namespace, request, created_at)).await?;
    let settings = plan.settings.clone();
    let (mut resources, mut containers) = acquire(env, config, bundle, cgroup, plan).await?;
    match prepare_guest(&mut resources, &mut containers, containerd_checkpoint.as_deref(), &settings).await {
        Ok(plan) => Ok((resources, containers, plan)),
        Err(error) => {
            release(resources, None).await;
            containers.remove(&ContainerId::Sandbox).await;
            Err(error)
        }
    }
}

/// Reads the configuration and the bundle, and translates the spec. This looks at the sources of bind mounts, and so
/// may block for any length of time.
fn read_and_check(
    namespace: String,
    request: Box<CreateRequest>,
    created_at: Option<SystemTime>,
) -> Result<(Config, Bundle, Cgroup, SandboxPlan)> {
    let config = Config::load().map_err(Error::invalid)?;
    smolder_store::backing::mount(&config).context("mount the backing file")?;
    let bundle = Bundle::read(namespace, request, created_at, &config)?;
    let cgroup = spec::cgroup(&bundle.spec, &bundle.unique_name())?;
    let mut plan = spec::plan(
        &bundle.spec,
        bundle.docker.as_ref(),
        &config,
        cgroup.memory_ceiling(),
        bundle.rootfs.root,
        &bundle.request.stdio,
    )?;
    network_rules::check_annotations(&config, &plan.settings)?;
    // Continuing a suspended guest is a wake, and not new work.
    if !bundle.task_dir().join(SUSPEND_RECORD).exists() {
        Reserve::new(&config).check_room_for_new_work().map_err(Error::Store)?;
    }
    // A name server of the container's choice could point a domain that the operator allows at any address.
    let trusts_container = !network_rules::operator_allows_domains(&config, &plan.settings);
    plan.resolvers = resolvers::trusted(&config.network.resolvers, &bundle, trusts_container)
        .context("record the container's name servers")?;
    Ok((config, bundle, cgroup, plan))
}

async fn acquire(
    env: &Env,
    config: Config,
    bundle: Bundle,
    cgroup: Cgroup,
    mut plan: SandboxPlan,
) -> Result<(HostResources, Containers)> {
    let bucket = Bucket::open(&config, &bundle.task.namespace)?;
    let freshness = Freshness::new(&bundle);
    plan.container.container.proxies_only_root = freshness.covers_mount();
    let storage = Storage::open(&config, &bundle, &plan).await?;
    let mut vm_size = plan.vm_size;
    // The memory and the upper keep the sizes that they have been given, if the configuration still allows those sizes.
    let grown = vm_size.memory_range.zip(storage.config.get().memory_mib);
    let grown_mib = grown.and_then(|(range, mib)| range.round_up(Size(u64::from(mib) * MIB)));
    vm_size.memory_mib = grown_mib.unwrap_or(vm_size.memory_mib);
    let resized = storage
        .config
        .get()
        .upper_bytes
        .map(|bytes| config.resize_upper(&vm_size, Portion::Bytes(Size(bytes))));
    vm_size.upper = resized.and_then(Result::ok).unwrap_or(vm_size.upper);
    let policy = network_rules::policy(&config, &plan.settings, storage.config.get());
    let egress = Egress::new(policy, std::mem::take(&mut plan.resolvers));
    let spec = Rc::new(sandbox_spec(config, bucket, &bundle, &cgroup, &plan));
    let bundle_dir = bundle.request.bundle.clone();
    let task_dir = bundle.task_dir();

    let (agent, agent_events) = AgentClient::new(spec.config.timeouts.guest.0, env.activity.clone());
    let container = Container::open(
        env.clone(),
        ContainerId::Sandbox,
        bundle,
        plan.container,
        agent.clone(),
        &spec.config,
        &vm_size,
    );
    let container = container.await?;
    let status = env.status.subscribe();
    let can_answer =
        move || matches!(status.borrow().phase, Phase::Created | Phase::Running | Phase::Standby);
    let rootfs_proxy = RootfsProxy::mount(&agent, can_answer).context("mount FUSE (run `smolder doctor`)")?;

    let cleanup = CleanupRecord::record(bundle_dir.as_ref(), task_dir.clone(), cgroup, spec.is_pod)?;
    let network_namespace = plan.network_namespace.as_ref().map(File::as_fd);
    let oom_score_adj = container.limits.oom_score_adj();
    let host = Host::acquire(
        cleanup.clone(),
        network_namespace,
        rootfs_proxy.root(),
        spec.config.first_uid,
        oom_score_adj,
    );
    let host = match host.await {
        Ok(host) => host,
        Err(error) => return blocking(move || cleanup.release()).await.and(Err(error)),
    };
    // A pod with `smolder.resume` must be able to save its state while the bucket is down, so its memory stays on the node.
    let offload_bucket = spec.bucket.clone().filter(|_| spec.settings.resume.is_none());
    let resources = HostResources {
        env: env.clone(),
        vm_size,
        pending_ceiling: PendingCeiling::default(),
        host: Rc::new(host),
        network: Network::default(),
        egress,
        agent,
        agent_events,
        snapshot: Snapshot::new(task_dir, Reserve::new(&spec.config), offload_bucket),
        successor: Successor::default(),
        history: History::new(env.status.clone()),
        storage,
        bind_mounts: container.shares.iter().map(|(_, share)| share.destination.clone()).collect(),
        file_server: None,
        rootfs_proxy,
        freshness,
        connections: Default::default(),
        port_forwards: None,
        firewall: None,
        resume: None,
        pod_warning: None,
        spec,
    };
    Ok((resources, Containers::new(container, plan.is_pod)))
}

fn sandbox_spec(
    config: Config,
    bucket: Option<Bucket>,
    bundle: &Bundle,
    cgroup: &Cgroup,
    plan: &SandboxPlan,
) -> SandboxSpec {
    let hostname = bundle.spec.hostname().clone().filter(|name| !name.is_empty());
    let rates = Rates { disks: plan.container.resources.disk_rates, network: plan.network_rate };
    SandboxSpec {
        config,
        bucket,
        rates,
        namespace: bundle.task.namespace.clone(),
        is_pod: plan.is_pod,
        has_containerd_snapshot: !bundle.request.rootfs.is_empty(),
        expected_nics: plan.expected_nics,
        schedule: plan.schedule,
        name: plan.name.clone(),
        clone_hostname: hostname
            .unwrap_or_else(|| bundle.task.id.chars().take(MAX_HOSTNAME_CHARACTERS).collect()),
        kubernetes_namespace: spec::pod::kubernetes_namespace(&bundle.spec).map(Into::into),
        pod_checkpoint: plan.settings.from.clone().filter(|_| plan.is_pod),
        settings: plan.settings.clone(),
        scratch_bytes: plan.container.scratch.bytes,
        pod_uid: spec::pod::uid(&bundle.spec).map(Into::into),
        log_dir: spec::pod::log_dir(&bundle.spec),
        first_memory_ceiling: cgroup.memory_ceiling(),
    }
}

/// Chooses between a checkpoint, a pod state, the container's own suspended guest and a template, and prepares the host for it.
async fn prepare_guest(
    resources: &mut HostResources,
    containers: &mut Containers,
    containerd_checkpoint: Option<&Path>,
    settings: &Settings,
) -> Result<RestorePlan<HostResources>> {
    let container = containers.sandbox();
    resources.host.cleanup.cgroup.limit(container.limits.host_files())?;
    if !container.boot.is_ephemeral {
        container.upper.reserve_failure_note()?;
    }
    verify_image(&resources.spec.config, &container.boot.image_disk, &container.image.disk).await?;

    if let Some(source) = open_origin(resources, container, containerd_checkpoint, settings).await? {
        check_container(containers, container, &source)?;
        prepare_clone(resources, containers, source, settings).await?;
        Ok(RestorePlan::Clone)
    } else if let Some(state) = resume::open_state(resources, containers).await? {
        let prepared = prepare_clone(resources, containers, state, settings).await;
        prepared.map_err(|error| resume::explain(resources, error))?;
        Ok(RestorePlan::Clone)
    } else if resources.host.cleanup.has_suspended_vm() {
        prepare_recovery(resources, containers).await?;
        Ok(RestorePlan::Recover)
    } else {
        if resources.spec.pod_checkpoint.is_some() {
            resources.storage.disks.create_empty_volumes().await?;
        }
        resources.storage.disks.attach_volumes().await?;
        prepare_mounts(resources, containers).await?;
        prepare_network(resources, containers).await?;
        Ok(RestorePlan::Boot)
    }
}

/// Opens the checkpoint that the task starts from, if there is one.
///
/// `smolder.from` is ignored once the container has saved files, has a suspended guest of its own, or has run with
/// its own volumes. A pod's checkpoint is opened later, when the pod's container starts.
async fn open_origin(
    resources: &mut HostResources,
    container: &Container,
    containerd_checkpoint: Option<&Path>,
    settings: &Settings,
) -> Result<Option<CheckpointSource>> {
    if let Some(dir) = containerd_checkpoint {
        if resources.spec.is_pod {
            return Err(Error::Unsupported(
                "restoring a pod from containerd's checkpoint; give it smolder.from".into(),
            ));
        }
        checkpoint::refuse_volumes_for_containerd(resources)?;
        let temporary = resources.host.cleanup.dir.join(TEMPORARY_SNAPSHOT);
        return CheckpointSource::unpack(&resources.spec, dir, &container.boot.image_disk, temporary)
            .await
            .map(Some);
    }
    let Some(name) = &settings.from else { return Ok(None) };
    let has_run = resources.host.cleanup.has_suspended_vm()
        || container.upper.has_been_saved()
        || container.upper.is_kept_on_disk()
        || resources.storage.disks.has_used_own_volumes();
    if has_run {
        return Ok(None);
    }
    let warning = resources.env.cancellation.run(CheckpointSource::revalidate(&resources.spec, name)).await?;
    if resources.spec.is_pod {
        resources.pod_warning = warning;
        return Ok(None);
    }
    warning.iter().for_each(|warning| container.processes.init().warn(warning));
    CheckpointSource::open_origin(&resources.spec, name, &resources.host.cleanup.dir).await.map(Some)
}

/// Runs the spec's hooks, which put the network interfaces in the namespace, and makes a tap for each interface.
async fn prepare_network(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    containers.sandbox().hooks.run_create_hooks(resources.host.placeholder.pid).await?;
    if resources.spec.is_pod {
        resources.firewall = Some(FirewallWatch::start(&resources.host).await?);
    }
    resources.network = Network::prepare(
        &resources.host,
        resources.spec.expected_nics,
        containers.sandbox().boot.container.relays_dns,
        resources.egress.clone(),
    )
    .await?;
    Ok(())
}

async fn prepare_clone(
    resources: &mut HostResources,
    containers: &mut Containers,
    source: CheckpointSource,
    settings: &Settings,
) -> Result<()> {
    let vm_size = source.record.vm_size(&source.manifest);
    settings.check_vm_size(&resources.spec.config, &vm_size).map_err(|error| source.incompatible(error))?;
    prepare_network(resources, containers).await?;
    check_nics(resources, &source.manifest).map_err(|error| source.incompatible(error))?;
    check_disks(resources, &source)?;

    resources.snapshot.link_from(&source.checkpoint, source.pager.clone()).await?;
    source.copy_spill_file(resources.spill_file()).await?;
    let storage = &mut resources.storage;
    storage
        .staged
        .inherit_baseline(&mut storage.config, containers.sandbox(), &source.checkpoint.files)
        .await?;
    gates::inherit(resources, &source.record.metadata.storage.gates).await?;
    network_rules::inherit(resources, &source.record.metadata.network).await?;
    resources.storage.disks.clone_from(&source.checkpoint.files).await?;
    resources.storage.disks.attach_volumes().await?;
    let CheckpointSource { name, record, checkpoint, .. } = source;
    drop(checkpoint);

    let is_from_containerd = name.is_empty();
    metadata::load(resources, record.metadata, name);
    start_file_server(resources, containers, shares::Guest::Restored).await?;
    let container = containers.sandbox();
    // `ctr restore --rw` has put the checkpoint's files in the containerd snapshot, and the guest has them already.
    // Writing them again would replace the files that the guest's processes have open.
    if is_from_containerd && !container.upper.has_been_saved() {
        container.upper.discard_host_writes().await?;
    }
    container.processes.init().set_guest_pid(record.guest.init_guest_pid);
    resources.set_vm_size(containers, vm_size);
    Ok(())
}

async fn prepare_recovery(resources: &mut HostResources, containers: &mut Containers) -> Result<()> {
    let dir = resources.host.cleanup.dir.clone();
    let cannot_recover = |error: Error| {
        Error::Transition(format!(
            "cannot continue the container where it slept: {error}; its snapshot is kept, and if you move {} away \
             the container starts afresh",
            dir.display()
        ))
    };
    resources.snapshot.verify().await.map_err(cannot_recover)?;
    let snapshot = resources.snapshot.dir();
    let stored =
        snapshot.manifest().and_then(|manifest| Ok((manifest, snapshot.suspend_record::<SuspendRecord>()?)));
    let (manifest, record) = stored.context("read the snapshot").map_err(cannot_recover)?;
    if !resources.storage.disks.match_snapshot(&manifest, record.upper_is_on_disk) {
        return Err(cannot_recover(Error::invalid("it had other volumes, or another kind of upper")));
    }
    resources.set_vm_size(containers, record.vm_size(&manifest));
    resources.agent.set_last_process_id(record.last_process_id);
    let container = containers.sandbox_mut();
    container.privileges.add(record.metadata.security.privileges.iter().cloned());
    container.processes.init().set_guest_pid(record.init_guest_pid);
    container.deadlines.ttl_unix_millis = record.deadline_unix_millis;
    metadata::load(resources, record.metadata, record.checkpoint);

    resources.storage.disks.attach_volumes().await.map_err(cannot_recover)?;
    start_file_server(resources, containers, shares::Guest::Restored).await.map_err(cannot_recover)?;
    prepare_network(resources, containers).await?;
    check_nics(resources, &manifest).map_err(cannot_recover)
}

/// Opens the sandbox's sockets, and lets clients see it.
pub async fn finish(resources: &mut HostResources, containers: &mut Containers) -> Result<()> {
    let HostResources { env, spec, host, .. } = resources;
    if spec.is_pod {
        resources.port_forwards = Some(PortForwards::listen(host).await?);
        if spec.schedule.standby_after.is_some() {
            resources.network.watch_probes(host, &env.activity).await?;
        }
    }
    let upper_sync = containers.sync_interval();
    let container = containers.sandbox_mut();
    container.save_requests = Some(container.upper.listen_for_snapshotter()?);
    // Nothing reads the files of a pod's containers on the host, except to measure them.
    if !spec.is_pod {
        resources.freshness.start(&container.upper, resources.rootfs_proxy.root()).await?;
    }
    env.frontend.open_control_api(&spec.config)?;
    resources.storage.publish(&env.status);
    env.status.update(|status| {
        status.name.clone_from(&spec.name);
        status.egress = Some(resources.egress.clone());
        status.is_pod = spec.is_pod;
        status.is_resumable = spec.settings.resume.is_some();
        status.vm_size = Some(resources.vm_size);
        status.swap_bytes = container.boot.root.swap_bytes;
        status.standby_after = spec.schedule.standby_after;
        status.upper_sync = upper_sync;
        status.deadline_unix_millis = container.deadlines.ttl_unix_millis;
        status.dir.clone_from(&host.cleanup.dir);
        status.cgroup = Some(host.cleanup.cgroup.clone());
        status.snapshot = Some(resources.snapshot.progress());
    });
    container.publish(host.placeholder.pid);
    Ok(())
}

/// Ends the sandbox's processes, and removes its cgroup and its directory. A suspended guest's snapshot stays, unless it
/// has been invalidated.
pub async fn release(resources: HostResources, guest: Option<crate::vm::Vm>) {
    let HostResources {
        host,
        network,
        snapshot,
        mut successor,
        storage,
        file_server,
        rootfs_proxy,
        connections,
        port_forwards,
        freshness,
        firewall,
        resume,
        spec,
        ..
    } = resources;
    freshness.end().await;
    drop((network, storage, rootfs_proxy, connections, port_forwards, firewall));
    let end_guest = async {
        if let Some(vm) = guest {
            vm.end().await;
        }
    };
    let end_file_server = async {
        if let Some(server) = file_server {
            server.end().await;
        }
    };
    tokio::join!(
        end_guest,
        successor.end(&host),
        end_file_server,
        host.placeholder.end(),
        snapshot.wait_until_idle()
    );
    if let Some(resume) = resume {
        resume.name.release(Duration::ZERO).await;
    }
    let offloaded = snapshot.offloader().id().ok().flatten();
    host.settle_shim_move().await;
    let cleanup = host.cleanup.clone();
    if let Err(error) = blocking(move || cleanup.release()).await {
        tracing::warn!("{error}; the shim's delete command will try again");
    }
    if let Some((bucket, id)) = spec.bucket.as_ref().zip(offloaded) {
        bucket.discard(id);
    }
}
