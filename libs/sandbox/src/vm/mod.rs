//! A sandbox's Firecracker VM, and the snapshot that it starts from and is suspended to.
//!
//! Only a template is ever booted. Every other VM is loaded from a [`Snapshot`].

mod balloon;
pub mod clock;
mod cpu_template;
mod devices;
mod dirty_pages;
pub(crate) mod kernel_limits;
mod load;
mod machine;
mod paging;
mod rates;
mod shared_memory;
mod snapshot;
mod spill;
mod successor;
pub(crate) mod template;
mod throttle;
mod turn;
mod vmm;
mod working_set;

pub(crate) use self::devices::{DeviceMap, MAX_POD_SLOTS};
pub(crate) use self::machine::{RestoreOptions, SnapshotContext, Vm, VmDisks};
pub(crate) use self::rates::{Limited, Rates};
pub(crate) use self::snapshot::{Progress, Snapshot};
pub(crate) use self::spill::{SpillFile, spill_bytes};
pub(crate) use self::successor::Successor;
pub use self::turn::Turn;
