//! Sets a process's user, groups, capabilities and resource limits.

use std::io;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, remove_capability_from_bounding_set,
    set_capabilities, set_keep_capabilities, set_thread_gid, set_thread_groups, set_thread_uid,
};
use smolder_proto::{Capabilities, Process, Rlimit};

/// Every resource that Linux limits. nix cannot convert a number to a `Resource`.
const RESOURCES: [Resource; 16] = [
    Resource::RLIMIT_AS,
    Resource::RLIMIT_CORE,
    Resource::RLIMIT_CPU,
    Resource::RLIMIT_DATA,
    Resource::RLIMIT_FSIZE,
    Resource::RLIMIT_LOCKS,
    Resource::RLIMIT_MEMLOCK,
    Resource::RLIMIT_MSGQUEUE,
    Resource::RLIMIT_NICE,
    Resource::RLIMIT_NOFILE,
    Resource::RLIMIT_NPROC,
    Resource::RLIMIT_RSS,
    Resource::RLIMIT_RTPRIO,
    Resource::RLIMIT_RTTIME,
    Resource::RLIMIT_SIGPENDING,
    Resource::RLIMIT_STACK,
];

pub fn set_rlimits(spec: &Process) -> Result<()> {
    for limit in &spec.rlimits {
        set_rlimit(limit).with_context(|| format!("cannot set {limit:?}"))?;
    }
    Ok(())
}

fn set_rlimit(limit: &Rlimit) -> io::Result<()> {
    let resource = resource_by_number(limit.resource).ok_or(Errno::INVAL)?;
    Ok(setrlimit(resource, limit.soft, limit.hard)?)
}

pub fn resource_by_number(number: u32) -> Option<Resource> {
    RESOURCES.into_iter().find(|&resource| resource as u32 == number)
}

/// Switches from root to the user, groups and capabilities of `spec`.
pub fn switch_user(spec: &Process) -> Result<()> {
    let capabilities = spec.capabilities.unwrap_or_default();
    limit_bounding_set(capabilities.bounding)?;

    // Leaving UID 0 would otherwise clear the permitted set.
    set_keep_capabilities(true)?;
    let groups: Vec<_> = spec.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    set_thread_groups(&groups).context("cannot set the groups")?;
    set_thread_gid(Gid::from_raw(spec.gid)).context("cannot set the group")?;
    set_thread_uid(Uid::from_raw(spec.uid)).context("cannot set the user")?;
    set_keep_capabilities(false)?;

    apply_capabilities(&capabilities)
}

fn limit_bounding_set(kept: u64) -> Result<()> {
    for capability in capabilities_in(!kept) {
        match remove_capability_from_bounding_set(capability) {
            // The number is past the last capability that this kernel has.
            Err(Errno::INVAL) => break,
            result => result.context("cannot drop a capability")?,
        }
    }
    Ok(())
}

fn apply_capabilities(spec: &Capabilities) -> Result<()> {
    let sets = CapabilitySets {
        effective: CapabilitySet::from_bits_retain(spec.effective),
        permitted: CapabilitySet::from_bits_retain(spec.permitted),
        inheritable: CapabilitySet::from_bits_retain(spec.inheritable),
    };
    set_capabilities(None, sets).context("cannot set capabilities")?;
    // The kernel accepts only an ambient capability that is permitted and inheritable. runc skips the others.
    for capability in capabilities_in(spec.ambient & spec.permitted & spec.inheritable) {
        configure_capability_in_ambient_set(capability, true)
            .context("cannot raise an ambient capability")?;
    }
    Ok(())
}

/// Returns each capability whose bit is set in `mask`, lowest first.
fn capabilities_in(mask: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..64).map(|bit| 1 << bit).filter(move |bit| mask & bit != 0).map(CapabilitySet::from_bits_retain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_resource_number_is_known() {
        assert!((0..16).all(|number| resource_by_number(number).is_some()));
        assert_eq!(resource_by_number(libc::RLIMIT_NOFILE), Some(Resource::RLIMIT_NOFILE));
        assert_eq!(resource_by_number(16), None);
    }
}
