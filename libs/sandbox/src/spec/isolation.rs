//! Refuses the namespaces, devices and hooks of a spec that would have to cross the VM's boundary.

use oci_spec::runtime::LinuxNamespaceType::{self, Cgroup, Ipc, Mount, Network, Pid, Time, User, Uts};
use oci_spec::runtime::{Linux, Spec};

use super::oci::{Namespace, is_custom_selinux_label, is_set, namespace, refuse_unsupported};
use super::pod;
use crate::error::{Error, Result};

/// The namespaces that a container cannot share with the host, and what a user can do instead.
const PRIVATE_NAMESPACES: [(LinuxNamespaceType, &str); 5] = [
    (Network, "use a bridge network, and publish ports with -p"),
    (Pid, "use exec to run a process beside the container's"),
    (Ipc, "communicate over a network or a shared directory"),
    (Uts, "set --hostname"),
    (Mount, "share directories with -v"),
];

/// Checks that the container can run inside a VM. `joinable` lists the types of namespace that the spec may join
/// by path, which only the specs of a pod may do.
pub(super) fn check_isolation(spec: &Spec, linux: &Linux, joinable: &[LinuxNamespaceType]) -> Result<()> {
    let is_in_pod = !joinable.is_empty();
    if is_in_pod {
        pod::refuse_host_namespaces(spec)?;
    }
    check_private_namespaces(spec, joinable)?;

    let hooks = spec.hooks().clone().unwrap_or_default();
    refuse_unsupported([
        (
            namespace(spec, User) != Namespace::Host
                || is_set(linux.uid_mappings())
                || is_set(linux.gid_mappings()),
            "user namespaces, which map the users of the host, where the container has no process",
        ),
        (matches!(namespace(spec, Time), Namespace::Join(_)), "joining a time namespace"),
        (matches!(namespace(spec, Cgroup), Namespace::Join(_)), "joining a cgroup namespace"),
        (
            is_set(hooks.create_container()) || is_set(hooks.start_container()),
            "createContainer and startContainer hooks, which would run inside the VM",
        ),
        (is_set(linux.net_devices()), "the host's network devices, which are outside the VM"),
        (is_custom_selinux_label(linux.mount_label().as_deref()), "custom SELinux labels"),
        (linux.intel_rdt().is_some(), "linux.intelRdt"),
        (linux.memory_policy().is_some(), "linux.memoryPolicy"),
    ])
}

fn check_private_namespaces(spec: &Spec, joinable: &[LinuxNamespaceType]) -> Result<()> {
    for (kind, advice) in PRIVATE_NAMESPACES {
        let whose = match namespace(spec, kind) {
            Namespace::Host => "the host's",
            Namespace::Join(_) if !joinable.contains(&kind) => "joining another",
            Namespace::Join(_) | Namespace::New => continue,
        };
        return Err(Error::Unsupported(format!(
            "{whose} {kind} namespace, which is outside the VM; {advice}"
        )));
    }
    Ok(())
}
