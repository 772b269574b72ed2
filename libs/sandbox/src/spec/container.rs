//! Translates the part of a spec that describes one container.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use oci_spec::runtime::{Linux, LinuxNamespaceType, LinuxPersonalityDomain, Spec};
use smolder_config::{Storage, VmSize};
use smolder_proto::{Container, Root, Setting};
use smolder_vm_snapshot::SecurityContext;

use super::oci::{self, Namespace, device_rules, is_privileged};
use super::process::process;
use super::resources::Resources;
use super::scratch::{self, Scratch};
use super::security::security_context;
use super::share::Share;
use super::{devices, guest_devices, mounts, pod, seccomp, storage};
use crate::error::{Error, Result};
use crate::stdio::Stdio;

/// Everything that a spec says about one container.
pub struct ContainerSpec {
    /// How the guest agent builds the container's root filesystem.
    pub root: Root,
    /// How the guest agent creates the container.
    pub container: Container,
    /// The host paths behind the container's bind mounts. A mount names its share by the index in this list.
    pub shares: Vec<Share>,
    /// How many staged directories the container has.
    pub staged_dirs: usize,
    /// How much of the guest's memory the container's tmpfs mounts may take.
    pub scratch: Scratch,
    /// The privileges and restrictions that the container starts with.
    pub security: SecurityContext,
    /// The resource limits for the host. The limits for the guest have been moved into `container`.
    pub resources: Resources,
    /// Whether the container is removed when its task ends, so that its files need not be saved.
    pub ephemeral: bool,
    /// The most time by which the host's copy of the upper may lag, or `None` if that copy does not follow the guest.
    pub sync_interval: Option<Duration>,
    /// The `oom_score_adj` of the container's init process.
    pub oom_score_adj: i32,
}

impl ContainerSpec {
    /// Translates `spec` into an ephemeral container that has no hostname and shares no other container's PIDs.
    pub(super) fn new(
        spec: &Spec,
        mut resources: Resources,
        vm_size: &VmSize,
        root: Root,
        storage: &Storage,
        stdio: &Stdio,
    ) -> Result<Self> {
        let linux = oci::linux(spec)?;
        let init = spec.process().as_ref().ok_or_else(|| Error::invalid("the spec has no process"))?;
        let root = Root { upper_bytes: vm_size.upper.size.0, upper_inodes: vm_size.upper.inodes, ..root };
        let classify_source = |source: &Path| pod::classify_source(source, spec, vm_size.container_memory());
        let mut shares = Vec::new();
        let is_kept = |mount: &&_| !storage::is_replaced_by_volume(mount, &storage.volumes);
        let kept = spec.mounts().iter().flatten().filter(is_kept);
        let mounts: Vec<_> =
            kept.map(|mount| mounts::mount(mount, &mut shares, classify_source)).collect::<Result<_>>()?;
        let mut rules = device_rules(linux).to_vec();
        rules.extend(mounts.iter().filter_map(guest_devices::rule_for));
        // A client lists all of the host's devices for a privileged container, which gets the guest's devices instead.
        let skips_host_devices = is_privileged(linux) && pod::sandbox_id(spec).is_none();
        let mut container = Container {
            init: Some(process(init, stdio)?),
            readonly_root: spec.root().as_ref().is_some_and(|root| root.readonly() == Some(true)),
            root_propagation: mounts::root_propagation(linux.rootfs_propagation().as_deref())?,
            privileged: is_privileged(linux),
            mounts,
            devices: guest_devices::nodes(
                linux.devices().as_deref().unwrap_or_default(),
                skips_host_devices,
            )?,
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
            device_filter: devices::filter(&rules)?,
            seccomp: linux.seccomp().as_ref().map(seccomp::compile).transpose()?,
            time_offsets: time_offsets(spec, linux)?,
            has_32_bit_personality: has_32_bit_personality(linux)?,
            ..Container::default()
        };
        storage::add_volumes(&mut container.mounts, &storage.volumes, root.upper_disk + 1)?;
        let is_staging = pod::sandbox_id(spec).is_none()
            || storage::prepare_pod_shares(&mut shares, &storage.staged, spec)?;
        let staged = if is_staging { &storage.staged[..] } else { &[] };
        storage::stage_dirs(&mut container.mounts, &mut shares, staged)?;
        // The security context is taken before the tmpfs mounts get their default sizes, which depend on the guest.
        let security = security_context(&container, linux, &shares);
        let scratch = scratch::limit_tmpfs_mounts(&mut container.mounts, vm_size);
        let oom_score_adj = init.oom_score_adj().unwrap_or(0);
        Ok(Self {
            root,
            container,
            shares,
            staged_dirs: staged.len(),
            scratch,
            security,
            resources,
            ephemeral: true,
            sync_interval: None,
            oom_score_adj,
        })
    }
}

/// Returns the lines of `timens_offsets`, if the container has a time namespace.
fn time_offsets(spec: &Spec, linux: &Linux) -> Result<Option<String>> {
    let offsets: BTreeMap<_, _> = linux.time_offsets().iter().flatten().collect();
    if oci::namespace(spec, LinuxNamespaceType::Time) == Namespace::Host {
        return if offsets.is_empty() {
            Ok(None)
        } else {
            Err(Error::invalid("time offsets need a time namespace"))
        };
    }
    let lines = offsets.into_iter().map(|(clock, offset)| match clock.as_str() {
        "monotonic" | "boottime" => {
            Ok(format!("{clock} {} {}\n", offset.secs().unwrap_or(0), offset.nanosecs().unwrap_or(0)))
        }
        _ => Err(Error::Invalid(format!("a time namespace has no clock {clock:?}"))),
    });
    lines.collect::<Result<_>>().map(Some)
}

fn has_32_bit_personality(linux: &Linux) -> Result<bool> {
    let Some(personality) = linux.personality() else { return Ok(false) };
    if oci::is_set(personality.flags()) {
        return Err(Error::invalid("the OCI specification defines no flags for a personality"));
    }
    Ok(personality.domain() == LinuxPersonalityDomain::PerLinux32)
}

/// Translates a sysctl's name into its path under `/proc/sys`.
fn sysctl(name: &str, value: &str) -> Result<Setting> {
    // The first dot or slash is the separator. In `net/ipv4/conf/eth0.1/x` the dot is part of a name, and in
    // `net.ipv4.conf.eth0/1.x` the slash stands for that dot.
    let components: Vec<String> = match name.chars().find(|character| matches!(character, '.' | '/')) {
        Some('/') => name.split('/').map(Into::into).collect(),
        _ => name.split('.').map(|component| component.replace('/', ".")).collect(),
    };
    if components.iter().any(|component| matches!(component.as_str(), "" | "." | "..")) {
        return Err(Error::Invalid(format!("{name:?} is not the name of a sysctl")));
    }
    Ok(Setting { name: components.join("/"), value: value.into() })
}
