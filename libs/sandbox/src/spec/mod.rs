//! Checks the OCI spec, and translates it into the values that the guest agent's system calls take.
//!
//! Doing this on the host refuses what a VM cannot honour before any VM runs. It also keeps parsing and compiling
//! out of the guest, where the first use of each memory page causes a slow page fault on the host. Each field of
//! the spec is either translated or refused.

mod container;
mod devices;
mod disk_rates;
mod guest_devices;
mod isolation;
mod mounts;
mod oci;
mod plan;
pub mod pod;
mod process;
mod resources;
mod scheduling;
pub mod scratch;
mod seccomp;
mod security;
mod share;
pub mod storage;
#[cfg(test)]
mod tests;

pub use self::container::ContainerSpec;
pub use self::disk_rates::{DiskRates, Rate};
pub use self::oci::read;
pub use self::plan::{SandboxPlan, cgroup, name, plan, pod_container};
pub use self::process::process;
pub use self::resources::{Bandwidth, Resources, resources};
pub use self::seccomp::compile as compile_seccomp;
pub use self::security::{capabilities, user};
pub use self::share::{Share, guest_path};
