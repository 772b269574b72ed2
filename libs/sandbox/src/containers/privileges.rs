//! The privileges that a container's processes have been given. A checkpoint records this, and another container
//! may start from the checkpoint only if its own spec allows as much.

use std::collections::BTreeSet;

use smolder_vm_snapshot::SecurityContext;

use crate::agent::AgentClient;
use crate::spec;

pub struct Privileges {
    from_spec: SecurityContext,
    /// The privileges that processes have been given beyond the spec, as by an exec with more capabilities.
    added: BTreeSet<String>,
    /// The users of execs that may have left a process behind, apart from the init process's own user.
    exec_users: BTreeSet<u32>,
}

impl Privileges {
    pub(super) fn new(from_spec: SecurityContext) -> Self {
        Self { from_spec, added: BTreeSet::new(), exec_users: BTreeSet::new() }
    }

    /// Returns what the container's spec allows.
    pub fn of_spec(&self) -> &SecurityContext {
        &self.from_spec
    }

    /// Returns the privileges that processes have beyond the spec.
    pub fn beyond_spec(&self) -> impl Iterator<Item = String> {
        self.added.iter().cloned().chain(self.exec_users.iter().copied().map(spec::user))
    }

    pub fn exec_users(&self) -> Vec<u32> {
        self.exec_users.iter().copied().collect()
    }

    pub fn add(&mut self, privileges: impl IntoIterator<Item = String>) {
        self.added.extend(privileges);
    }

    pub fn add_exec_user(&mut self, uid: u32) {
        self.exec_users.insert(uid);
    }

    /// Adds the privileges that a checkpoint's processes have. Even the container's own checkpoint can add some,
    /// because a reset since then has cleared this record. The users in `exec_users` count only for as long as
    /// they have a process.
    pub fn inherit(&mut self, mut privileges: BTreeSet<String>, exec_users: &[u32]) {
        for &uid in exec_users {
            privileges.remove(&spec::user(uid));
            self.exec_users.insert(uid);
        }
        self.added.extend(privileges);
    }

    /// Forgets all that goes beyond the spec, because every process is gone.
    pub fn reset(&mut self) {
        self.added.clear();
        self.exec_users.clear();
    }

    /// Forgets the exec users that have no process left, so that a finished exec which ran as another user does
    /// not stop other containers from starting from a later checkpoint. If the guest does not answer, all users
    /// stay.
    pub async fn forget_departed_users(&mut self, agent: &AgentClient) {
        if !self.exec_users.is_empty()
            && let Ok(present) = agent.users_with_processes(self.exec_users()).await
        {
            self.exec_users.retain(|uid| present.contains(uid));
        }
    }
}
