//! Who a process is and what it may do: user, groups, capabilities and resource limits.

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::process::{Gid, Uid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, configure_capability_in_ambient_set, remove_capability_from_bounding_set,
    set_capabilities, set_keep_capabilities, set_thread_gid, set_thread_groups, set_thread_uid,
};
use smolder_proto::Process;

use crate::sys;

pub fn set_rlimits(spec: &Process) -> Result<()> {
    spec.rlimits.iter().try_for_each(|limit| {
        sys::set_rlimit(limit.resource, limit.soft, limit.hard)
            .with_context(|| format!("cannot set {limit:?}"))
    })
}

fn each(mask: u64) -> impl Iterator<Item = CapabilitySet> {
    (0..64).map(|bit| 1 << bit).filter(move |bit| mask & bit != 0).map(CapabilitySet::from_bits_retain)
}

pub fn assume(spec: &Process) -> Result<()> {
    let wanted = spec.capabilities.unwrap_or_default();
    for capability in each(!wanted.bounding) {
        match remove_capability_from_bounding_set(capability) {
            // Past the last one that this kernel has.
            Err(Errno::INVAL) => break,
            dropped => dropped.context("cannot drop a capability")?,
        }
    }
    set_keep_capabilities(true)?;
    let groups: Vec<_> = spec.groups.iter().map(|&gid| Gid::from_raw(gid)).collect();
    set_thread_groups(&groups).context("cannot set the groups")?;
    set_thread_gid(Gid::from_raw(spec.gid)).context("cannot set the group")?;
    set_thread_uid(Uid::from_raw(spec.uid)).context("cannot set the user")?;
    set_keep_capabilities(false)?;

    let [effective, permitted, inheritable] =
        [wanted.effective, wanted.permitted, wanted.inheritable].map(CapabilitySet::from_bits_retain);
    set_capabilities(None, CapabilitySets { effective, permitted, inheritable })
        .context("cannot set capabilities")?;
    // The kernel takes no others, and runc passes over them.
    each(wanted.ambient & wanted.permitted & wanted.inheritable)
        .try_for_each(|capability| configure_capability_in_ambient_set(capability, true))
        .context("cannot raise an ambient capability")
}
