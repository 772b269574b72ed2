//! Plans a new sandbox, or a new container in a pod, from its spec and the operator's configuration.

use std::fs::File;
use std::path::Path;

use oci_spec::runtime::{Linux, LinuxNamespaceType, Spec};
use smolder_config::{Config, Schedule, Settings, Size, Storage, VmSize};
use smolder_proto::Root;

use super::container::ContainerSpec;
use super::isolation::check_isolation;
use super::oci::{self, annotation};
use super::pod;
use super::resources::{Bandwidth, Resources, resources};
use crate::docker::DockerContainer;
use crate::error::{Error, Result};
use crate::host::Cgroup;
use crate::stdio::Stdio;

/// The hostname of a container whose spec has none. runc would leave it the host's, which a guest need not learn.
const DEFAULT_HOSTNAME: &str = "smolder";
/// The number of a pod's sandbox (pause) container.
const SANDBOX_CONTAINER: u32 = 0;

/// Everything that a spec says about a new sandbox.
pub struct SandboxPlan {
    /// The guest's vCPUs and memory, and the size of its upper.
    pub vm_size: VmSize,
    /// When the sandbox goes into standby, and when it expires.
    pub schedule: Schedule,
    /// The limit on each network interface, in bytes per second.
    pub network_rate: Option<u64>,
    /// Whether the sandbox is a Kubernetes pod, to which more containers will be added.
    pub is_pod: bool,
    /// The network namespace that CNI has set up for a pod. Any other sandbox gets a new namespace.
    pub network_namespace: Option<File>,
    /// How many network interfaces the client is known to add by the time of Start.
    pub expected_nics: usize,
    /// The name servers whose answers are trusted. [`plan`] leaves this empty, because they are not in the spec.
    pub resolvers: Vec<std::net::IpAddr>,
    /// The name that nerdctl, Docker or Kubernetes gave the sandbox, or else an empty string.
    pub name: String,
    /// The sandbox's `smolder.*` annotations.
    pub settings: Settings,
    /// The sandbox's only container, or a pod's sandbox (pause) container.
    pub container: ContainerSpec,
}

/// Claims the cgroup for the sandbox's processes on the host: the spec's `cgroupsPath`, or else `smolder/UNIQUE`.
pub fn cgroup(spec: &Spec, unique: &str) -> Result<Cgroup> {
    match spec.linux().as_ref().and_then(|linux| linux.cgroups_path().as_deref()) {
        Some(path) if !path.as_os_str().is_empty() => Cgroup::claim(path),
        _ => Cgroup::claim(&Path::new("smolder").join(unique)),
    }
}

/// Plans a sandbox. `memory_ceiling` is the memory that the host allows in the sandbox's cgroup.
pub fn plan(
    spec: &Spec,
    docker: Option<&DockerContainer>,
    config: &Config,
    memory_ceiling: Option<u64>,
    root: Root,
    stdio: &Stdio,
) -> Result<SandboxPlan> {
    let linux = oci::linux(spec)?;
    let resources = initial_resources(linux)?;
    let is_pod = pod::is_sandbox(spec);
    let annotations = spec.annotations().iter().flatten().map(|(key, value)| (key.as_str(), value.as_str()));
    let mut settings = Settings::from_annotations(config, annotations).map_err(Error::invalid)?;
    settings.storage.qualify_names(pod::kubernetes_namespace(spec)).map_err(Error::Invalid)?;
    check_resume(&settings, is_pod)?;
    check_isolation(spec, linux, if is_pod { &[LinuxNamespaceType::Network] } else { &[] })?;
    if is_pod {
        refuse_disk_limits_in_pod(&resources)?;
    } else if resources.disk_rates.has_limit() {
        settings.keep_upper_on_disk_for_limits().map_err(Error::invalid)?;
    }

    let vm_size = if is_pod {
        config.pod_vm_size(&settings, pod::resources(spec, memory_ceiling))
    } else {
        config.vm_size(&settings, resources.bandwidth.cpus(), resources.memory)
    };
    let vm_size = vm_size.map_err(Error::invalid)?;
    let swap_bytes = config.swap(&settings, &vm_size).map_err(Error::invalid)?;
    let root = Root { swap_bytes, upper_disk: vm_size.upper.is_on_disk.into(), ..root };

    // In a pod, the storage is for the containers that come later.
    let storage = if is_pod { &Storage::default() } else { &settings.storage };
    let mut container = ContainerSpec::new(spec, resources, &vm_size, root, storage, stdio)?;
    // Checkpoints store these two strings, so they must not change.
    if swap_bytes > 0 {
        container.security.add_invariant(format!("{} of swap", Size(swap_bytes)));
    }
    if vm_size.upper.is_on_disk {
        container.security.add_invariant("its upper on disk".into());
    }
    let hostname = spec.hostname().as_deref().filter(|name| !name.is_empty());
    container.container.hostname = hostname.unwrap_or(DEFAULT_HOSTNAME).into();
    container.ephemeral = is_pod
        || annotation(spec, "nerdctl/auto-remove") == Some("true")
        || docker.is_some_and(|docker| docker.is_removed_at_exit);
    container.container.relays_dns = docker.is_some_and(|docker| docker.has_embedded_dns);

    let schedule = config.schedule(&settings).map_err(Error::invalid)?;
    if !is_pod && !vm_size.upper.is_on_disk {
        // An ephemeral container intercepts `sync` too, because a clone of it may have to keep its files.
        container.container.intercepts_sync = schedule.upper_sync.is_some();
        container.sync_interval = schedule.upper_sync.filter(|_| !container.ephemeral);
        if schedule.upper_sync.is_none() {
            container.security.privileges.insert("smolder.upper.sync=never".into());
        }
    }
    Ok(SandboxPlan {
        vm_size,
        schedule,
        network_rate: config.network_rate(&settings).map_err(Error::invalid)?,
        is_pod,
        network_namespace: pod::open_network_namespace(spec)?,
        name: name(spec, docker).unwrap_or_default(),
        expected_nics: docker.map_or(0, |docker| docker.network_count),
        resolvers: Vec::new(),
        settings,
        container,
    })
}

/// Refuses `smolder.resume` where a pod state could not hold all that the sandbox has.
fn check_resume(settings: &Settings, is_pod: bool) -> Result<()> {
    if settings.resume.is_none() {
        return Ok(());
    }
    let Storage { volumes, drives, staged } = &settings.storage;
    oci::refuse_unsupported([
        (!is_pod, "smolder.resume outside a Kubernetes pod"),
        (settings.from.is_some(), "smolder.resume together with smolder.from"),
        (
            !volumes.is_empty() || !drives.is_empty(),
            "smolder.resume with a volume or a drive of Smolder's, which stay on their node",
        ),
        (!staged.is_empty(), "smolder.resume together with smolder.staged"),
    ])
}

fn refuse_disk_limits_in_pod(resources: &Resources) -> Result<()> {
    let feature = "block I/O limits in a pod, as its containers share the VM's disks";
    oci::refuse_unsupported([(resources.disk_rates.has_limit(), feature)])
}

/// Returns the name that Docker, nerdctl or Kubernetes gave a sandbox.
pub fn name(spec: &Spec, docker: Option<&DockerContainer>) -> Option<String> {
    let name = docker.map(|docker| docker.name.as_str()).or_else(|| annotation(spec, "nerdctl/name"));
    name.map(String::from).or_else(|| pod::name(spec))
}

/// Plans a pod container. `number_of` returns the number of the pod's container whose task has a given PID.
pub fn pod_container(
    spec: &Spec,
    vm_size: &VmSize,
    storage: &Storage,
    number_of: impl Fn(u32) -> Option<u32>,
    root: Root,
    stdio: &Stdio,
) -> Result<ContainerSpec> {
    use LinuxNamespaceType::{Ipc, Network, Pid, Uts};
    let linux = oci::linux(spec)?;
    let resources = initial_resources(linux)?.for_pod_container();
    refuse_disk_limits_in_pod(&resources)?;
    check_isolation(spec, linux, &[Network, Pid, Ipc, Uts])?;
    for kind in [Network, Ipc, Uts] {
        if pod::namespace_owner(spec, kind)?.and_then(&number_of) != Some(SANDBOX_CONTAINER) {
            return Err(Error::Unsupported(format!("a container whose {kind} namespace is not its pod's")));
        }
    }
    let root = Root { upper_disk: vm_size.upper.is_on_disk.into(), ..root };
    let mut container = ContainerSpec::new(spec, resources, vm_size, root, storage, stdio)?;
    if let Some(pid) = pod::namespace_owner(spec, Pid)? {
        let owner = number_of(pid)
            .ok_or(Error::WrongState("the container whose PIDs it is to share is not running"))?;
        container.container.pids_of = Some(owner);
    }
    Ok(container)
}

fn initial_resources(linux: &Linux) -> Result<Resources> {
    resources(&linux.resources().clone().unwrap_or_default(), Bandwidth::default())
}
