//! Gives a pod's containers their places in the guest and on the host. Each has one of the guest's pod slots, which
//! is a disk for its image, from its Create until it stops.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;

use smolder_proto::Setting;

use super::resources::HostResources;
use super::restore::install::boot_mounts;
use super::{gates, limits, resume, shares};
use crate::containers::{Bundle, Container, Containers, UsageReport};
use crate::error::{Context, Error, Result};
use crate::host::{create_sandbox_dir, remove_tree};
use crate::id::ContainerId;
use crate::request::CreateRequest;
use crate::spec::{self, Share, guest_path};
use crate::status::client_pid;
use crate::storage::verify_image;
use crate::task::blocking;
use crate::vm::Vm;

/// Reads and checks a pod container's bundle, and opens its outputs.
pub fn open(
    resources: &HostResources,
    containers: &Containers,
    request: Box<CreateRequest>,
) -> impl Future<Output = Result<Container>> + use<> {
    let env = resources.env.clone();
    let sandbox = Rc::clone(&resources.spec);
    let agent = resources.agent.clone();
    let vm_size = resources.vm_size;
    let swap_bytes = containers.sandbox().boot.root.swap_bytes;
    // A spec names the containers whose namespaces it joins by the PIDs of their tasks.
    let numbers_by_pid: BTreeMap<_, _> = containers
        .living()
        .map(|(_, other)| (other.processes.init().pid(), other.agent.container()))
        .collect();
    async move {
        if request.checkpoint.is_some() {
            return Err(Error::Unsupported(
                "restoring one container of a pod; give the pod smolder.from".into(),
            ));
        }
        let config = sandbox.config.clone();
        let storage = sandbox.settings.storage.clone();
        let pod = env.task.clone();
        let is_pod = sandbox.is_pod;
        let pod_log_dir = sandbox.log_dir.clone();
        let read_and_check = move || {
            let bundle = Bundle::read(pod.namespace, request, None, &config)?;
            if !is_pod || spec::pod::sandbox_id(&bundle.spec) != Some(&pod.id) {
                return Err(Error::Unsupported("a second container in a sandbox that is not its pod".into()));
            }
            let number_of = |pid| numbers_by_pid.get(&pid).copied();
            let spec = spec::pod_container(
                &bundle.spec,
                &vm_size,
                &storage,
                number_of,
                bundle.rootfs.root,
                &bundle.request.stdio,
            )?;
            let log_dir =
                pod_log_dir.zip(spec::pod::container_name(&bundle.spec)).map(|(pod, name)| pod.join(name));
            let usage = UsageReport::new(&bundle.rootfs, log_dir).filter(|_| !vm_size.upper.is_on_disk);
            Ok((bundle, spec, usage))
        };
        let (bundle, mut spec, usage) = blocking(read_and_check).await?;
        spec.root.swap_bytes = swap_bytes;
        // `sync` is intercepted even with `smolder.upper.sync=never`. A later pod may turn the saves on, and cannot add the filter then.
        spec.container.intercepts_sync = sandbox.settings.resume.is_some() && !vm_size.upper.is_on_disk;
        verify_image(&sandbox.config, &bundle.rootfs.image_disk, &bundle.rootfs.image_name()).await?;
        let id = ContainerId::Pod(bundle.task.id.clone());
        let mut container = Container::open(env, id, bundle, spec, agent, &sandbox.config, &vm_size).await?;
        container.usage = usage;
        Ok(container)
    }
}

/// Creates an opened container in the guest, or has it adopt a container of the pod's state, and lets clients see it.
pub async fn add(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: &mut Vm,
    id: &ContainerId,
    mut container: Container,
) -> Result<()> {
    limits::fit_new_container(resources, containers, vm, &container).await?;
    resources.pod_warning.iter().for_each(|warning| container.processes.init().warn(warning));
    resume::prepare_create(resources, containers, vm, &mut container).await?;
    if !container.is_held {
        container.agent = resources.agent.for_container(find_free_slot(resources, containers).await?);
    }
    containers.insert(id.clone(), container);
    resources.network.reset_probes();

    let container = &mut containers[id];
    container.hooks.run_create_hooks(resources.host.placeholder.pid).await?;
    create_sandbox_dir(container.upper.task_dir())?;
    container.save_requests = Some(container.upper.listen_for_snapshotter()?);
    apply_host_limits(
        resources,
        containers.living_pod_containers().map(|(_, other)| other).collect(),
        Some(vm),
    )?;
    if !containers[id].is_held {
        create_in_guest(resources, containers, vm, id).await?;
    }
    let container = &mut containers[id];
    container.upper.expect_host_writes(false);
    let pid = client_pid(container.processes.init().guest_pid());
    container.publish(pid);
    Ok(())
}

async fn create_in_guest(
    resources: &mut HostResources,
    containers: &mut Containers,
    vm: &mut Vm,
    id: &ContainerId,
) -> Result<()> {
    add_shares(resources, containers, id).await?;
    stage_dirs(resources, containers, id).await?;
    let container = &mut containers[id];
    container.boot.root.disk_bytes =
        vm.insert_image(&resources.snapshot, container.agent.container(), &container.boot.image_disk).await?;
    container.mount_root().await?;
    resume::restore_upper(resources, container).await?;
    container.create_in_guest(boot_mounts(resources, container)?).await?;
    if !resources.storage.config.get().gates.is_empty() {
        gates::apply(resources, containers).await?;
    }
    Ok(())
}

/// Gives the file server the container's shares, and has its mounts name them by the numbers that they get there.
async fn add_shares(
    resources: &mut HostResources,
    containers: &mut Containers,
    id: &ContainerId,
) -> Result<()> {
    let server = shares::file_server(resources, containers).await?;
    let container = &mut containers[id];
    let mut new_paths = BTreeMap::new();
    for (number, share) in &mut container.shares {
        let old_path = guest_path(*number);
        *number = server.add_share(share, container.agent.container()).await?;
        new_paths.insert(old_path, guest_path(*number));
    }
    for mount in container.boot.container.mounts.iter_mut().filter(|mount| mount.r#type == "bind") {
        if let Some(path) = new_paths.remove(&mount.source) {
            mount.source = path;
        }
    }
    Ok(())
}

/// Has the guest mount the pod's staged directories, if this is the first container that has them.
async fn stage_dirs(resources: &mut HostResources, containers: &Containers, id: &ContainerId) -> Result<()> {
    let container = &containers[id];
    let shares = resources.storage.staged.shares_of(container);
    let staged = resources.storage.staged.pod_shares();
    if shares.is_empty() {
        return Ok(());
    }
    if !staged.is_empty() {
        return check_same_sources(shares, staged.to_vec()).await;
    }
    let server = shares::file_server(resources, containers).await?;
    for (_, share) in &shares {
        server.add_share(share, 0).await?;
    }
    let storage = &mut resources.storage;
    storage.staged.record_baseline(&mut storage.config, container).await?;
    storage.staged.mount(container).await?;
    storage.staged.keep_for_pod(container);
    Ok(())
}

/// Fails unless both lists have the same directories. Kubelet gives each container its own path to a subPath, so the
/// inodes are compared.
async fn check_same_sources(shares: Vec<(usize, Share)>, staged: Vec<(usize, Share)>) -> Result<()> {
    let find_other = move || {
        let identity = |share: &Share| std::fs::metadata(&share.source).map(|dir| (dir.dev(), dir.ino()));
        for ((_, share), (_, staged)) in shares.into_iter().zip(staged) {
            if identity(&share)? != identity(&staged)? {
                return Ok(Some(share.destination));
            }
        }
        std::io::Result::Ok(None)
    };
    match blocking(find_other).await.context("find the pod's staged volumes")? {
        Some(path) => Err(Error::Invalid(format!(
            "smolder.staged: the pod's containers have different volumes on {path:?}"
        ))),
        None => Ok(()),
    }
}

async fn find_free_slot(resources: &HostResources, containers: &Containers) -> Result<u32> {
    let slots = resources.devices().pod_slots;
    let slot = resources.agent.find_free_slot().await?;
    // The guest's answer is checked, because two containers in one slot would share their bind mounts on the host.
    let is_taken = containers.living_pod_containers().any(|(_, other)| other.agent.container() == slot);
    if !(1..=slots).contains(&slot) || is_taken {
        return Err(Error::Invalid(format!(
            "a pod can run {slots} containers at once, one for each disk of its VM, and all are in use"
        )));
    }
    Ok(slot)
}

/// Releases what a pod container holds on the host.
pub async fn release(
    resources: &mut HostResources,
    containers: &mut Containers,
    id: &ContainerId,
    vm: Option<&Vm>,
) {
    let container = &mut containers[id];
    container.save_requests = None;
    if let Some(mut usage) = container.usage.take() {
        usage.update(0);
    }
    container.upper.note_failure("those of a pod's container end with it");
    let mut released = remove_tree(container.upper.task_dir());
    let keeps_shares =
        container.is_held && resources.resume.as_mut().is_some_and(|resume| resume.held.hold(container));
    if keeps_shares {
        resume::move_image_volumes(resources, container).await;
    } else if let Some(server) = &mut resources.file_server {
        released = released.and(server.remove_shares_of(container.agent.container()).await);
    }
    if let Err(error) = released {
        tracing::warn!("{error}");
    }
    let others = containers.living_pod_containers().filter(|(other, _)| *other != id).map(|(_, other)| other);
    // This fails only if the VM is ending too.
    let _ = apply_host_limits(resources, others.collect(), vm);
}

/// Applies the limits that the host enforces on a pod's whole VM.
///
/// The VM may run on any CPU on which one of `containers` may run. It gets the lowest `oom_score_adj` that any of
/// them has. The sandbox container's own score is not used, since that would shield every pod.
pub fn apply_host_limits(
    resources: &HostResources,
    containers: Vec<&Container>,
    vm: Option<&Vm>,
) -> Result<()> {
    if let Some(score) = containers.iter().map(|container| container.limits.oom_score_adj()).min() {
        resources.host.set_oom_score_adj(score);
        vm.map_or(Ok(()), |vm| vm.set_oom_score_adj(score))?;
    }
    let settings =
        ["cpuset.cpus", "cpuset.mems"].into_iter().filter_map(|name| union_of_sets(&containers, name));
    resources.host.cleanup.cgroup.limit(&settings.collect::<Vec<_>>())
}

/// Returns the union of the containers' CPU sets in the file `name`, or `None` if no container has one. The union is
/// empty, which means unlimited, if any container has none.
fn union_of_sets(containers: &[&Container], name: &str) -> Option<Setting> {
    let set_of = |container: &&Container| {
        Some(container.limits.host_files().iter().rfind(|setting| setting.name == name)?.value.clone())
    };
    let sets: Vec<_> = containers.iter().map(set_of).collect();
    let is_wanted = sets.iter().any(Option::is_some);
    let value = sets.into_iter().collect::<Option<Vec<_>>>().unwrap_or_default().join(",");
    is_wanted.then(|| Setting { name: name.into(), value })
}
