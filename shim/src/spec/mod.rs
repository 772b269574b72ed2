//! The OCI spec, checked and brought down to what the agent's system calls take.
//!
//! Doing this on the host refuses what a VM cannot honour before any VM runs, and keeps parsing
//! and compiling out of a guest whose every first touch of a page is a fault. Each field of the
//! spec is either carried over or refused.

mod devices;
mod mounts;
mod process;
mod resources;
mod seccomp;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use oci_spec::runtime::{Linux, LinuxNamespaceType, Spec};
use smolder_config::{Config, Settings, Shape};
use smolder_proto::{Container, Root, Setting};

pub use self::process::process;
pub use self::resources::{Bandwidth, Resources, resources};
use crate::containerd::stdio::Stdio;
use crate::error::{Error, Result};

pub struct Plan {
    pub shape: Shape,
    pub bandwidth: Bandwidth,
    pub container: Container,
    /// The container's cgroup on the host, where the VMM lives, and its settings there.
    pub cgroup: Option<PathBuf>,
    pub host_limits: Vec<Setting>,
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

pub fn plan(spec: &Spec, config: &Config, root: Root, stdio: &Stdio) -> Result<Plan> {
    let linux = spec.linux().as_ref().ok_or_else(|| Error::invalid("the spec is not for Linux"))?;
    let first = spec.process().as_ref().ok_or_else(|| Error::invalid("the spec has no process"))?;
    let annotations = spec.annotations().iter().flatten().map(|(key, value)| (&**key, &**value));
    let settings = Settings::from_annotations(config, annotations).map_err(Error::invalid)?;
    check_isolation(spec, linux)?;

    let limits = linux.resources().clone().unwrap_or_default();
    let Resources { guest, host, bandwidth, memory } = resources(&limits, Bandwidth::default())?;
    let shape = config.shape(&settings, bandwidth.cpus(), memory).map_err(Error::invalid)?;
    let root = Root {
        upper_bytes: shape.upper.size.0,
        upper_inodes: shape.upper.inodes,
        readonly: root.readonly || spec.root().as_ref().is_some_and(|root| root.readonly() == Some(true)),
        propagation: mounts::root_propagation(linux.rootfs_propagation().as_deref())?,
        ..root
    };
    let container = Container {
        first: Some(process(first, stdio)?),
        root: Some(root),
        mounts: spec.mounts().iter().flatten().map(mounts::mount).collect::<Result<_>>()?,
        masked_paths: linux.masked_paths().clone().unwrap_or_default(),
        readonly_paths: linux.readonly_paths().clone().unwrap_or_default(),
        // Without one, a container under runc has the host's, which a guest need not learn.
        hostname: spec.hostname().clone().filter(|name| !name.is_empty()).unwrap_or_else(|| "smolder".into()),
        domainname: spec.domainname().clone().unwrap_or_default(),
        sysctls: linux
            .sysctl()
            .iter()
            .flatten()
            .map(|(name, value)| sysctl(name, value))
            .collect::<Result<_>>()?,
        limits: Some(guest),
        device_filter: devices::filter(limits.devices().as_deref().unwrap_or_default())?,
        seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?,
    };
    let cgroup = linux.cgroups_path().clone().filter(|path| !path.as_os_str().is_empty());
    Ok(Plan {
        shape,
        bandwidth,
        container,
        cgroup,
        host_limits: host,
        oom_score_adj: first.oom_score_adj().unwrap_or(0),
    })
}

fn check_isolation(spec: &Spec, linux: &Linux) -> Result<()> {
    use LinuxNamespaceType::{Ipc, Mount, Network, Pid, Time, User, Uts};
    let namespaces = linux.namespaces().as_deref().unwrap_or_default();
    let has = |kind| namespaces.iter().any(|namespace| namespace.typ() == kind);
    if let Some(kind) = [Network, Pid, Ipc, Uts, Mount].into_iter().find(|&kind| !has(kind)) {
        return Err(Error::Unsupported(format!("the host's {kind} namespace, which is outside the VM")));
    }
    if let Some(joined) = namespaces.iter().find(|namespace| filled(namespace.path())) {
        return Err(Error::Unsupported(format!("joining an existing {} namespace", joined.typ())));
    }
    let hooks = serde_json::to_value(spec.hooks()).map_err(Error::invalid)?;
    let has_hooks = hooks.as_object().into_iter().flatten().any(|(_, list)| list.get(0).is_some());
    refuse([
        (has(User) || filled(linux.uid_mappings()) || filled(linux.gid_mappings()), "user namespaces"),
        (has(Time) || filled(linux.time_offsets()), "time namespaces"),
        (has_hooks, "OCI hooks"),
        (
            filled(linux.devices()) || filled(linux.net_devices()),
            "host devices, which are outside the VM (for --privileged, add --privileged-without-host-devices)",
        ),
        (filled(linux.mount_label()), "SELinux labels"),
        (linux.intel_rdt().is_some(), "linux.intelRdt"),
        (linux.memory_policy().is_some(), "linux.memoryPolicy"),
        (linux.personality().is_some(), "linux.personality"),
    ])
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
