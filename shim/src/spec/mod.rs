//! The OCI spec, checked and brought down to what the agent's system calls take.
//!
//! Doing this on the host refuses what a VM cannot honour before any VM runs, and keeps parsing
//! and compiling out of a guest whose every first touch of a page is a fault. Each field of the
//! spec is either carried over or refused.

mod devices;
mod grants;
mod isolation;
mod mounts;
pub mod pod;
mod process;
mod resources;
pub mod scratch;
mod seccomp;
mod share;
pub mod storage;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::path::Path;

use oci_spec::runtime::{Linux, LinuxDeviceCgroup, LinuxNamespaceType, Spec};
use smolder_config::{Config, Schedule, Settings, Size, Storage, VmSize};
use smolder_proto::{Container, Root, Setting};
use smolder_vm_snapshot::SecurityContext;

pub use self::grants::{capabilities, user};
use self::isolation::check_isolation;
pub use self::process::process;
pub use self::resources::{Bandwidth, Resources, resources};
pub use self::seccomp::compile as compile_seccomp;
pub use self::share::Share;
use crate::error::{Context, Error, Result};
use crate::host::Cgroup;
use crate::stdio::Stdio;

/// For a sandbox.
pub struct SandboxPlan {
    pub vm_size: VmSize,
    pub schedule: Schedule,
    pub is_pod: bool,
    pub network_namespace: Option<File>,
    /// nerdctl's or Kubernetes'.
    pub name: String,
    pub settings: Settings,
    pub container: ContainerSpec,
}

/// For one of its containers.
pub struct ContainerSpec {
    pub root: Root,
    pub container: Container,
    pub shares: Vec<Share>,
    /// The share of each staged directory.
    pub staged: Vec<usize>,
    pub scratch: scratch::Scratch,
    pub security: SecurityContext,
    /// Those for the guest are in `container`.
    pub resources: Resources,
    /// The container goes when its task ends, so nobody will want its files.
    pub ephemeral: bool,
    pub oom_score_adj: i32,
}

/// Refuses the first thing that is present.
fn refuse<const N: usize>(things: [(bool, &str); N]) -> Result<()> {
    things
        .iter()
        .find(|(present, _)| *present)
        .map_or(Ok(()), |(_, what)| Err(Error::Unsupported((*what).into())))
}

/// Whether an optional list, map or string has anything in it.
fn filled<T: Default + PartialEq>(field: &Option<T>) -> bool {
    field.as_ref().is_some_and(|field| *field != T::default())
}

pub fn read(bundle: &Path) -> Result<Spec> {
    let json = std::fs::read(bundle.join("config.json")).context("read the spec")?;
    serde_json::from_slice(&json).map_err(|error| Error::Invalid(format!("bad spec: {error}")))
}

/// `None` for the host's, and else the path of the one that is to be joined, if any.
fn namespace(spec: &Spec, kind: LinuxNamespaceType) -> Option<Option<&Path>> {
    let found =
        spec.linux().as_ref()?.namespaces().iter().flatten().find(|namespace| namespace.typ() == kind)?;
    Some(found.path().as_deref().filter(|path| !path.as_os_str().is_empty()))
}

fn linux(spec: &Spec) -> Result<(&Linux, Resources)> {
    let linux = spec.linux().as_ref().ok_or_else(|| Error::invalid("the spec is not for Linux"))?;
    Ok((linux, resources(&linux.resources().clone().unwrap_or_default(), Bandwidth::default())?))
}

/// Where the VMM is to live: `smolder/UNIQUE`, unless the spec names a place.
pub fn cgroup(spec: &Spec, unique: &str) -> Result<Cgroup> {
    let named = spec.linux().as_ref().and_then(|linux| linux.cgroups_path().clone());
    let named = named.filter(|path| !path.as_os_str().is_empty());
    Cgroup::claim(&named.unwrap_or_else(|| Path::new("smolder").join(unique)))
}

/// `ceiling` is the memory that the host allows in that cgroup.
pub fn plan(
    spec: &Spec,
    config: &Config,
    ceiling: Option<u64>,
    root: Root,
    stdio: &Stdio,
) -> Result<SandboxPlan> {
    let ((linux, resources), is_pod) = (linux(spec)?, pod::is_sandbox(spec));
    let annotations = spec.annotations().iter().flatten().map(|(key, value)| (&**key, &**value));
    let settings = Settings::from_annotations(config, annotations.clone()).map_err(Error::invalid)?;
    check_isolation(spec, linux, if is_pod { &[LinuxNamespaceType::Network] } else { &[] })?;
    let vm_size = if is_pod {
        config.pod_vm_size(&settings, pod::resources(spec, ceiling))
    } else {
        config.vm_size(&settings, resources.bandwidth.cpus(), resources.memory)
    };
    let vm_size = vm_size.map_err(Error::invalid)?;
    let storage = &settings.storage;
    let instead = "in a pod; give it a PersistentVolume, a hostPath or an emptyDir";
    refuse([
        (
            is_pod && *storage != Storage::default(),
            &format!("volumes, drives and staged directories of its own {instead}"),
        ),
        (is_pod && vm_size.upper.is_on_disk, &format!("an upper on disk {instead}")),
    ])?;
    let (swap_bytes, upper_disk) =
        (config.swap(&settings, &vm_size).map_err(Error::invalid)?, vm_size.upper.is_on_disk.into());
    let mut own =
        blueprint(spec, resources, &vm_size, Root { swap_bytes, upper_disk, ..root }, storage, stdio)?;
    let fixtures = [
        (swap_bytes > 0, format!("{} of swap", Size(swap_bytes))),
        (upper_disk > 0, "its upper on disk".into()),
    ];
    for (_, fixture) in fixtures.into_iter().filter(|(is_there, _)| *is_there) {
        own.security.add_invariant(fixture);
    }
    // Without one, a container under runc has the host's, which a guest need not learn.
    own.container.hostname =
        spec.hostname().clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "smolder".into());
    own.ephemeral =
        is_pod || annotations.clone().any(|annotation| annotation == ("nerdctl/auto-remove", "true"));
    let name = annotations.clone().find(|(key, _)| *key == "nerdctl/name").map(|(_, name)| name.into());
    Ok(SandboxPlan {
        vm_size,
        schedule: config.schedule(&settings).map_err(Error::invalid)?,
        is_pod,
        network_namespace: pod::network(spec)?,
        name: name.or_else(|| pod::name(spec)).unwrap_or_default(),
        settings,
        container: own,
    })
}

/// `number_of` finds one of the pod's containers by its task's PID.
pub fn pod_container(
    spec: &Spec,
    vm_size: &VmSize,
    number_of: impl Fn(u32) -> Option<u32>,
    root: Root,
    stdio: &Stdio,
) -> Result<ContainerSpec> {
    use LinuxNamespaceType::{Ipc, Network, Pid, Uts};
    let (linux, resources) = linux(spec)?;
    check_isolation(spec, linux, &[Network, Pid, Ipc, Uts])?;
    for kind in [Network, Ipc, Uts] {
        if pod::joined(spec, kind)?.and_then(&number_of) != Some(0) {
            return Err(Error::Unsupported(format!("a container whose {kind} namespace is not its pod's")));
        }
    }
    let mut member =
        blueprint(spec, resources.for_pod_container(), vm_size, root, &Storage::default(), stdio)?;
    let target = |pid| {
        number_of(pid).ok_or(Error::WrongState("the container whose PIDs it is to share is not running"))
    };
    member.container.pids_of = pod::joined(spec, Pid)?.map(target).transpose()?;
    Ok(member)
}

fn is_privileged(linux: &Linux) -> bool {
    devices::allow_all(device_rules(linux))
}

fn device_rules(linux: &Linux) -> &[LinuxDeviceCgroup] {
    linux.resources().as_ref().and_then(|limits| limits.devices().as_deref()).unwrap_or_default()
}

fn blueprint(
    spec: &Spec,
    mut resources: Resources,
    vm_size: &VmSize,
    root: Root,
    storage: &Storage,
    stdio: &Stdio,
) -> Result<ContainerSpec> {
    let linux = spec.linux().as_ref().expect("its resources have been read");
    let first = spec.process().as_ref().ok_or_else(|| Error::invalid("the spec has no process"))?;
    let root = Root { upper_bytes: vm_size.upper.size.0, upper_inodes: vm_size.upper.inodes, ..root };
    let volume = |source: &Path| pod::volume(source, spec, vm_size.container_memory());
    let mut shares = Vec::new();
    let mut container = Container {
        init: Some(process(first, stdio)?),
        readonly_root: spec.root().as_ref().is_some_and(|root| root.readonly() == Some(true)),
        root_propagation: mounts::root_propagation(linux.rootfs_propagation().as_deref())?,
        privileged: is_privileged(linux),
        mounts: spec
            .mounts()
            .iter()
            .flatten()
            .map(|mount| mounts::mount(mount, &mut shares, volume))
            .collect::<Result<_>>()?,
        masked_paths: linux.masked_paths().clone().unwrap_or_default(),
        readonly_paths: linux.readonly_paths().clone().unwrap_or_default(),
        domainname: spec.domainname().clone().unwrap_or_default(),
        sysctls: linux
            .sysctl()
            .iter()
            .flatten()
            .map(|(name, value)| sysctl(name, value))
            .collect::<Result<_>>()?,
        limits: Some(std::mem::take(&mut resources.guest)),
        device_filter: devices::filter(device_rules(linux))?,
        seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?,
        ..Container::default()
    };
    let oom_score_adj = first.oom_score_adj().unwrap_or(0);
    let staged = storage::arrange(&mut container.mounts, &mut shares, storage, root.upper_disk + 1)?;
    let grants = grants::grants(&container, linux, &shares);
    let scratch = scratch::fit(&mut container.mounts, vm_size);
    Ok(ContainerSpec {
        root,
        container,
        shares,
        staged,
        scratch,
        security: grants,
        resources,
        ephemeral: true,
        oom_score_adj,
    })
}

fn sysctl(name: &str, value: &str) -> Result<Setting> {
    // In `net/ipv4/conf/eth0.1/x` the dot is part of a name; in `net.ipv4.conf.eth0/1.x` the slash is.
    let parts: Vec<String> = match name.chars().find(|character| matches!(character, '.' | '/')) {
        Some('/') => name.split('/').map(Into::into).collect(),
        _ => name.split('.').map(|part| part.replace('/', ".")).collect(),
    };
    if parts.iter().any(|part| matches!(&**part, "" | "." | "..")) {
        return Err(Error::Invalid(format!("{name:?} is not the name of a sysctl")));
    }
    Ok(Setting { name: parts.join("/"), value: value.into() })
}
