//! What all of the container's processes share: its cgroup, seccomp filter and bind mounts.

use anyhow::{Context, Result};
use smolder_proto::{SHARES_FOLDER, Seccomp};

use crate::cgroup::Cgroup;
use crate::shares::Shares;
use crate::sys;

pub struct Container {
    pub cgroup: Cgroup,
    pub seccomp: Option<Seccomp>,
    pub shares: Option<Shares>,
    /// The ID of its first process.
    pub first: u32,
    /// How that ended.
    pub status: Option<u32>,
}

impl Container {
    pub fn create(spec: &smolder_proto::Container, first: u32) -> Result<Self> {
        let cgroup = Cgroup::create()?;
        spec.limits.iter().try_for_each(|limits| cgroup.limit(limits))?;
        sys::attach_device_filter(cgroup.folder(), &spec.device_filter)
            .context("cannot load the device filter")?;
        let is_shared =
            |mount: &smolder_proto::Mount| mount.r#type == "bind" && mount.source.starts_with(SHARES_FOLDER);
        let shares = spec.mounts.iter().any(is_shared).then(Shares::mount).transpose()?;
        Ok(Self { cgroup, seccomp: spec.seccomp.clone(), shares, first, status: None })
    }
}
