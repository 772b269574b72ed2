//! A container: its root, its cgroup, and what its later processes take from its first.

use std::fs::File;

use anyhow::{Context, Result};
use smolder_bpf::{Hook, Program};
use smolder_proto::{Response, Seccomp};

use crate::cgroup::Cgroup;
use crate::clerk::Clerk;
use crate::disks::Disks;
use crate::root::{self, Root};
use crate::{scratch, swap};

pub struct Container {
    pub root: Root,
    pub cgroup: Cgroup,
    pub seccomp: Option<Seccomp>,
    /// The ID of its first process, from Create.
    pub first: Option<u32>,
    /// How that ended.
    pub status: Option<u32>,
    /// Of its mounts, whatever its processes do later.
    pub namespace: Option<File>,
    pub clerk: Option<Clerk>,
}

impl Container {
    pub fn mount(number: u32, root: &smolder_proto::Root, disks: &mut Disks) -> Result<Self> {
        if number == 0 && root.swap_bytes > 0 {
            swap::enable(root.swap_bytes)?;
        }
        let (cgroup, root) = (Cgroup::create(number)?, Root::mount(number, root, disks)?);
        Ok(Self { root, cgroup, seccomp: None, first: None, status: None, namespace: None, clerk: None })
    }

    pub fn configure(&mut self, spec: &smolder_proto::Container, first: u32) -> Result<()> {
        spec.limits.iter().try_for_each(|limits| self.cgroup.limit(limits))?;
        Program::load(Hook::DEVICES, 0, &spec.device_filter, c"Apache-2.0")
            .and_then(|filter| filter.attach_to(self.cgroup.folder()))
            .context("cannot load the device filter")?;
        spec.mounts.iter().filter(|mount| mount.r#type == scratch::TYPE).try_for_each(scratch::provide)?;
        (self.seccomp, self.first) = (spec.seccomp.clone(), Some(first));
        Ok(())
    }

    pub fn inspect(&self, files: &[String]) -> Result<Response> {
        let ((upper_bytes, upper_inodes), pids) = (self.root.usage()?, self.cgroup.pids());
        Ok(Response {
            pids,
            files: self.cgroup.read(files),
            upper_bytes,
            upper_inodes,
            ..Response::default()
        })
    }
}

/// Whether all that a removed container had under this number is gone.
pub fn is_vacant(number: u32) -> bool {
    Cgroup::clear_away(number) && root::drive_is_free(number)
}

/// Those of `users` that one of these processes runs as, or could go back to.
pub fn living_users(pids: &[u32], mut users: Vec<u32>) -> Vec<u32> {
    let has = |pid, user: &str| {
        let status = std::fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        status
            .lines()
            .filter_map(|line| line.strip_prefix("Uid:"))
            .any(|ids| ids.split('\t').any(|id| id == user))
    };
    users.retain(|user| pids.iter().any(|pid| has(pid, &user.to_string())));
    users
}
