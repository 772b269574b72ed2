//! Refuses the namespaces, devices and hooks of a spec that would lead out of the VM.

use oci_spec::runtime::{Linux, LinuxNamespaceType, Spec};

use super::{filled, is_privileged, namespace, pod, refuse};
use crate::error::{Error, Result};

pub fn check_isolation(spec: &Spec, linux: &Linux, joinable: &[LinuxNamespaceType]) -> Result<()> {
    use LinuxNamespaceType::{Cgroup, Ipc, Mount, Network, Pid, Time, User, Uts};
    let is_in_a_pod = !joinable.is_empty();
    if is_in_a_pod {
        pod::refuse_the_hosts(spec)?;
    }
    for (kind, instead) in [
        (Network, "use a bridge network, and publish ports with -p"),
        (Pid, "use exec to run a process beside the container's"),
        (Ipc, "communicate over a network or a shared directory"),
        (Uts, "set --hostname"),
        (Mount, "share directories with -v"),
    ] {
        let whose = match namespace(spec, kind) {
            None => "the host's",
            Some(Some(_)) if !joinable.contains(&kind) => "joining another",
            Some(_) => continue,
        };
        return Err(Error::Unsupported(format!(
            "{whose} {kind} namespace, which is outside the VM; {instead}"
        )));
    }
    let (has, hooks) = (|kind| namespace(spec, kind).is_some(), spec.hooks().clone().unwrap_or_default());
    refuse([
        (has(User) || filled(linux.uid_mappings()) || filled(linux.gid_mappings()), "user namespaces"),
        (has(Time) || filled(linux.time_offsets()), "time namespaces"),
        (namespace(spec, Cgroup).flatten().is_some(), "joining a cgroup namespace"),
        (
            filled(hooks.create_container()) || filled(hooks.start_container()),
            "createContainer and startContainer hooks, which would run inside the VM",
        ),
        // A client lists all of the host's for a privileged container, which gets all of the guest's instead.
        (
            (filled(linux.devices()) && (is_in_a_pod || !is_privileged(linux)))
                || filled(linux.net_devices()),
            "host devices, which are outside the VM; a privileged container has the VM's own",
        ),
        (filled(linux.mount_label()), "SELinux labels"),
        (linux.intel_rdt().is_some(), "linux.intelRdt"),
        (linux.memory_policy().is_some(), "linux.memoryPolicy"),
        (linux.personality().is_some(), "linux.personality"),
    ])
}
