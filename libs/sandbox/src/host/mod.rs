//! What a sandbox holds on the host whether or not its VM is running: a UID, a cgroup, a directory, and the
//! placeholder process whose PID containerd reports as the task's.
//!
//! [`Host`] owns these resources. [`CleanupRecord`] lists those that would outlast a killed shim, so that the
//! shim's `delete` command can release them.

mod ceilings;
mod cgroup;
mod child;
mod cleanup;
mod dirs;
mod hooks;
mod resources;
mod scope;
mod shim_cgroup;
mod sys;
mod thread;

pub use self::cgroup::Cgroup;
pub use self::child::{Child, Program};
pub use self::cleanup::CleanupRecord;
pub use self::dirs::{
    DELETED_FILES, PAGERS, TEMPORARY_SNAPSHOT, create_dir_under, create_private_dir, create_sandbox_dir,
    remove_tree,
};
pub use self::hooks::Hooks;
pub use self::resources::Host;
pub use self::sys::{
    awaitable, count_iptables_rules, create_tap, enter_mount_namespace, new_mount_namespace, open_tap,
    pass_from_3, set_mount_attributes,
};
pub use self::thread::{NetworkNamespace, on_own_thread};
