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

use std::path::{Path, PathBuf};

use oci_spec::runtime::{Linux, LinuxNamespaceType, Spec};
use smolder_config::{Config, Schedule, Settings, Shape};
use smolder_proto::{Container, Root, Setting};

pub use self::process::process;
pub use self::resources::{Bandwidth, Resources, resources};
pub use self::seccomp::compile as compile_seccomp;
use crate::containerd::stdio::Stdio;
use crate::error::{Doing, Error, Result};
use crate::files::Share;

pub struct Plan {
    pub shape: Shape,
    pub schedule: Schedule,
    pub bandwidth: Bandwidth,
    pub root: Root,
    pub container: Container,
    pub shares: Vec<Share>,
    /// The container goes when its task ends, so nobody will want its files.
    pub ephemeral: bool,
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

pub fn read(bundle: &Path) -> Result<Spec> {
    let json = std::fs::read(bundle.join("config.json")).doing("read the spec")?;
    serde_json::from_slice(&json).map_err(|error| Error::Invalid(format!("bad spec: {error}")))
}

pub fn plan(spec: &Spec, config: &Config, root: Root, stdio: &Stdio) -> Result<Plan> {
    let linux = spec.linux().as_ref().ok_or_else(|| Error::invalid("the spec is not for Linux"))?;
    let first = spec.process().as_ref().ok_or_else(|| Error::invalid("the spec has no process"))?;
    let mut annotations = spec.annotations().iter().flatten().map(|(key, value)| (&**key, &**value));
    let settings = Settings::from_annotations(config, annotations.clone()).map_err(Error::invalid)?;
    let limits = linux.resources().clone().unwrap_or_default();
    let device_rules = limits.devices().as_deref().unwrap_or_default();
    let privileged = devices::allow_all(device_rules);
    check_isolation(spec, linux, privileged)?;

    let Resources { guest, host, bandwidth, memory } = resources(&limits, Bandwidth::default())?;
    let shape = config.shape(&settings, bandwidth.cpus(), memory).map_err(Error::invalid)?;
    let root = Root { upper_bytes: shape.upper.size.0, upper_inodes: shape.upper.inodes, ..root };
    let mut shares = Vec::new();
    let container = Container {
        first: Some(process(first, stdio)?),
        readonly_root: spec.root().as_ref().is_some_and(|root| root.readonly() == Some(true)),
        root_propagation: mounts::root_propagation(linux.rootfs_propagation().as_deref())?,
        privileged,
        mounts: spec
            .mounts()
            .iter()
            .flatten()
            .map(|mount| mounts::mount(mount, &mut shares))
            .collect::<Result<_>>()?,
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
        device_filter: devices::filter(device_rules)?,
        seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?,
    };
    let cgroup = linux.cgroups_path().clone().filter(|path| !path.as_os_str().is_empty());
    Ok(Plan {
        shape,
        schedule: config.schedule(&settings).map_err(Error::invalid)?,
        bandwidth,
        root,
        container,
        shares,
        ephemeral: annotations.any(|annotation| annotation == ("nerdctl/auto-remove", "true")),
        cgroup,
        host_limits: host,
        oom_score_adj: first.oom_score_adj().unwrap_or(0),
    })
}

fn check_isolation(spec: &Spec, linux: &Linux, privileged: bool) -> Result<()> {
    use LinuxNamespaceType::{Ipc, Mount, Network, Pid, Time, User, Uts};
    let namespaces = linux.namespaces().as_deref().unwrap_or_default();
    let find = |kind| namespaces.iter().find(|namespace| namespace.typ() == kind);
    for (kind, instead) in [
        (Network, "use a bridge network, and publish ports with -p"),
        (Pid, "use exec to run a process beside the container's"),
        (Ipc, "communicate over a network or a shared directory"),
        (Uts, "set --hostname"),
        (Mount, "share directories with -v"),
    ] {
        let whose = match find(kind) {
            None => "the host's",
            Some(namespace) if filled(namespace.path()) => "joining another",
            Some(_) => continue,
        };
        return Err(Error::Unsupported(format!(
            "{whose} {kind} namespace, which is outside the VM; {instead}"
        )));
    }
    let (has, hooks) = (|kind| find(kind).is_some(), spec.hooks().clone().unwrap_or_default());
    refuse([
        (has(User) || filled(linux.uid_mappings()) || filled(linux.gid_mappings()), "user namespaces"),
        (has(Time) || filled(linux.time_offsets()), "time namespaces"),
        (
            find(LinuxNamespaceType::Cgroup).is_some_and(|own| filled(own.path())),
            "joining a cgroup namespace",
        ),
        (
            filled(hooks.create_container()) || filled(hooks.start_container()),
            "createContainer and startContainer hooks, which would run inside the VM",
        ),
        // A client lists all of the host's for a privileged container, which gets all of the guest's instead.
        (
            (filled(linux.devices()) && !privileged) || filled(linux.net_devices()),
            "host devices, which are outside the VM; --privileged gives the container the VM's own",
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
