//! Describes, as strings, the privileges and restrictions that a container starts with and that cannot change later.
//!
//! A checkpoint stores these strings, and they are compared with those of any container that is restored from the
//! checkpoint. They are therefore a stored format, and must not be reworded.

use std::path::Path;

use oci_spec::runtime::Linux;
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;
use sha2::{Digest, Sha256};
use smolder_proto::{Container, Mount, Process, Rlimit, Scheduler};
use smolder_vm_snapshot::SecurityContext;

use super::oci::device_rules;
use super::share::Share;

/// The mount options that restrict a container.
const RESTRICTIVE_OPTIONS: [(&str, MountFlags); 5] = [
    ("ro", MountFlags::RDONLY),
    ("nosuid", MountFlags::NOSUID),
    ("nodev", MountFlags::NODEV),
    ("noexec", MountFlags::NOEXEC),
    ("nosymfollow", MountFlags::NOSYMFOLLOW),
];
const FINGERPRINT_BYTES: usize = 12;

/// Returns the name of every capability that `process` has or can gain.
pub fn capabilities(process: &Process) -> impl Iterator<Item = String> + use<> {
    let sets = process.capabilities.unwrap_or_default();
    let all = sets.bounding | sets.effective | sets.permitted | sets.inheritable | sets.ambient;
    CapabilitySet::from_bits_truncate(all).iter_names().map(|(name, _)| format!("CAP_{name}"))
}

/// Returns the privilege of running as the user `uid`.
pub fn user(uid: u32) -> String {
    format!("the user {uid}")
}

pub(super) fn security_context(container: &Container, linux: &Linux, shares: &[Share]) -> SecurityContext {
    let mut context = SecurityContext::default();
    add_init_process(&mut context, &container.init.clone().unwrap_or_default());
    add_confinement(&mut context, container, linux);
    for sysctl in &container.sysctls {
        context.add_invariant(format!("the sysctl {}={}", sysctl.name, sysctl.value));
    }
    if let Some(offsets) = container.time_offsets.as_ref().filter(|offsets| !offsets.is_empty()) {
        context.add_invariant(format!("the time offsets {offsets:?}"));
    }
    if container.has_32_bit_personality {
        context.add_invariant("the personality LINUX32".into());
    }
    for mount in &container.mounts {
        context.add_invariant(describe_mount(mount));
        context.restrictions.extend(mount_restrictions(mount, shares));
    }
    context
}

fn add_init_process(context: &mut SecurityContext, init: &Process) {
    context.privileges.extend(capabilities(init));
    context.privileges.insert(user(init.uid));
    for group in init.groups.iter().chain([&init.gid]) {
        context.privileges.insert(format!("the group {group}"));
    }
    if let Some(Scheduler { policy, flags, nice, priority, runtime, deadline, period }) = init.scheduler {
        context.add_invariant(format!(
            "the scheduler {policy}:{flags}:{nice}:{priority}:{runtime}:{deadline}:{period}"
        ));
    }
    if let Some(priority) = init.io_priority {
        context.add_invariant(format!("the I/O priority {priority}"));
    }
    if init.no_new_privileges {
        context.restrictions.insert("no-new-privileges".into());
    }
    for Rlimit { resource, soft, hard } in &init.rlimits {
        context.restrictions.insert(format!("the limit {soft}:{hard} on resource {resource}"));
    }
}

fn add_confinement(context: &mut SecurityContext, container: &Container, linux: &Linux) {
    let SecurityContext { privileges, restrictions } = context;
    if container.privileged {
        privileges.insert("all devices".into());
    } else {
        restrictions.insert(format!("the device rules {}", fingerprint(&device_rules(linux))));
    }
    if container.readonly_root {
        restrictions.insert("a read-only root".into());
    }
    restrictions.extend(container.masked_paths.iter().map(|path| format!("{path} masked")));
    restrictions.extend(container.readonly_paths.iter().map(|path| format!("{path} protected")));
    if let Some(profile) = linux.seccomp() {
        restrictions.insert(format!("the seccomp profile {}", fingerprint(profile)));
    }
}

fn fingerprint(rules: &impl serde::Serialize) -> String {
    let json = serde_json::to_vec(rules).expect("the rules were parsed from JSON");
    hex::encode(&Sha256::digest(json)[..FINGERPRINT_BYTES])
}

fn describe_mount(Mount { r#type, destination, source, data, .. }: &Mount) -> String {
    if source == "/dev/null" {
        format!("{destination} masked")
    } else if r#type == "bind" && source.starts_with("/dev/") {
        format!("the device {source} on {destination}")
    } else if data.is_empty() {
        format!("a {type} mount on {destination}")
    } else {
        format!("a {type} mount on {destination} with {data}")
    }
}

fn mount_restrictions(mount: &Mount, shares: &[Share]) -> impl Iterator<Item = String> {
    let destination = &mount.destination;
    let mut flags = MountFlags::from_bits_retain(mount.flags);
    // The host's kernel keeps a read-only share read-only, whatever the restored guest has mounted.
    if shares.iter().any(|share| share.readonly && share.destination == Path::new(destination)) {
        flags.remove(MountFlags::RDONLY);
    }
    let options = RESTRICTIVE_OPTIONS.into_iter().filter(move |&(_, flag)| flags.contains(flag));
    options.map(move |(option, _)| format!("{option} on {destination}"))
}
