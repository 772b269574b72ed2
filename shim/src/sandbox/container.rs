//! One of a sandbox's containers: its own, or a pod's member.

use std::collections::BTreeSet;
use std::path::PathBuf;

use smolder_proto::{Response, Setting};
use smolder_vm_snapshot::{Image, SecurityContext};
use tokio::net::UnixListener;
use tokio::time::Instant;

use super::processes::Processes;
use super::upper::Upper;
use super::{FIRST, Life};
use crate::agent::AgentClient;
use crate::host::Hooks;
use crate::spec::Bandwidth;
use crate::spec::Share;

pub struct Container {
    /// Once the container has ended, its number may be another's.
    pub link: AgentClient,
    pub processes: Processes,
    pub upper: Upper,
    /// Its upper is not saved when it ends.
    pub ephemeral: bool,
    /// Where its upper is asked for, until it ends.
    pub snapshotter: Option<UnixListener>,
    pub hooks: Hooks,
    pub image: Image,
    /// With their numbers in the guest, if it is a member.
    pub shares: Vec<(usize, Share)>,
    /// By its spec, and what its processes have been given besides.
    pub grants: SecurityContext,
    pub further_powers: BTreeSet<String>,
    /// Of execs that may have left a process behind.
    pub further_users: BTreeSet<u32>,
    /// The files of its cgroup in the guest, as they were last written.
    pub limits: Vec<Setting>,
    pub bandwidth: Bandwidth,
    pub memory_limit: Option<u64>,
    /// A member's CPU sets, which hold for the whole VM together with the others'.
    pub cpu_sets: Vec<Setting>,
    pub oom_score_adj: i32,
    /// When a member that was sent SIGKILL is given up.
    pub overdue: Option<Instant>,
    /// When its first process was last sent a signal that asks it to end.
    pub asked_to_stop: Option<Instant>,
}

impl Container {
    pub fn has_ended(&self) -> bool {
        matches!(self.processes.life(FIRST), Some(Life::Stopped(_)))
    }

    pub fn folder(&self) -> PathBuf {
        self.upper.sandbox_folder.clone()
    }

    pub fn publish(&self, answer: Response) {
        self.processes.show(|shown| {
            (shown.upper_bytes, shown.upper_inodes) = (answer.upper_bytes, answer.upper_inodes);
            shown.pids = answer.pids;
            shown.pids.truncate(1 << 16);
            if !answer.files.is_empty() {
                shown.cgroup_files = answer.files;
            }
        });
    }
}
