//! What a container is started with that cannot be changed afterwards, in words. A checkpoint keeps
//! them, and is compared by them with a container that is to go on from it: so the words must not change.

use oci_spec::runtime::Linux;
use rustix::mount::MountFlags;
use rustix::thread::CapabilitySet;
use sha2::{Digest, Sha256};
use smolder_proto::{Container, Mount, Process};
use smolder_vm_snapshot::SecurityContext;

use super::device_rules;
use crate::spec::Share;

const RESTRICTIONS: [(&str, MountFlags); 5] = [
    ("ro", MountFlags::RDONLY),
    ("nosuid", MountFlags::NOSUID),
    ("nodev", MountFlags::NODEV),
    ("noexec", MountFlags::NOEXEC),
    ("nosymfollow", MountFlags::NOSYMFOLLOW),
];

/// All that it can have or gain.
pub fn capabilities(process: &Process) -> impl Iterator<Item = String> + use<> {
    let sets = process.capabilities.unwrap_or_default();
    let all = sets.bounding | sets.effective | sets.permitted | sets.inheritable | sets.ambient;
    CapabilitySet::from_bits_truncate(all).iter_names().map(|(name, _)| format!("CAP_{name}"))
}

pub fn user(uid: u32) -> String {
    format!("the user {uid}")
}

fn fingerprint(rules: &impl serde::Serialize) -> String {
    hex::encode(&Sha256::digest(serde_json::to_vec(rules).expect("it came from JSON"))[..12])
}

pub fn grants(container: &Container, linux: &Linux, shares: &[Share]) -> SecurityContext {
    let first = container.init.clone().unwrap_or_default();
    let mut grants = SecurityContext::default();
    let SecurityContext { privileges: powers, restrictions: terms } = &mut grants;
    powers.extend(capabilities(&first));
    powers.insert(user(first.uid));
    powers.extend(first.groups.iter().chain([&first.gid]).map(|group| format!("the group {group}")));
    powers.extend(container.privileged.then(|| "all devices".into()));
    terms.extend(first.no_new_privileges.then(|| "no-new-privileges".into()));
    terms.extend(
        first.rlimits.iter().map(|l| format!("the limit {}:{} on resource {}", l.soft, l.hard, l.resource)),
    );
    terms.extend(container.readonly_root.then(|| "a read-only root".into()));
    terms.extend(container.masked_paths.iter().map(|path| format!("{path} masked")));
    terms.extend(container.readonly_paths.iter().map(|path| format!("{path} protected")));
    terms.extend(
        linux.seccomp().iter().map(|profile| format!("the seccomp profile {}", fingerprint(profile))),
    );
    terms.extend(
        (!container.privileged).then(|| format!("the device rules {}", fingerprint(&device_rules(linux)))),
    );

    let sysctls =
        container.sysctls.iter().map(|sysctl| format!("the sysctl {}={}", sysctl.name, sysctl.value));
    let mounts =
        container.mounts.iter().map(|Mount { r#type, destination, source, data, .. }| match &**data {
            _ if source == "/dev/null" => format!("{destination} masked"),
            "" => format!("a {type} mount on {destination}"),
            _ => format!("a {type} mount on {destination} with {data}"),
        });
    sysctls.chain(mounts).for_each(|fixture| grants.add_invariant(fixture));
    for Mount { destination, flags, .. } in &container.mounts {
        let mut flags = MountFlags::from_bits_retain(*flags);
        // The host's kernel sees to that.
        if shares.iter().any(|share| share.readonly && share.destination == std::path::Path::new(destination))
        {
            flags.remove(MountFlags::RDONLY);
        }
        let restrictions = RESTRICTIONS.iter().filter(|(_, flag)| flags.contains(*flag));
        grants.restrictions.extend(restrictions.map(|(option, _)| format!("{option} on {destination}")));
    }
    grants
}
