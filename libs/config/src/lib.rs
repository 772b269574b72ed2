//! What operators and users can set: `/etc/smolder/config.toml` and the `smolder.*` annotations.
//!
//! [`Config`] is the operator's file, and [`Settings`] are one sandbox's annotations. Together they give
//! the size of the sandbox's guest ([`VmSize`]), its [`Schedule`] and its [`Storage`].
#![deny(missing_docs)]

mod config;
mod cpu_template;
mod error;
pub mod installation;
mod memory_range;
pub mod name_servers;
pub mod names;
mod network;
mod network_rule;
mod options;
mod remote;
mod sections;
mod serve;
mod sizing;
mod storage;
#[cfg(test)]
mod tests;
mod units;
mod vm_size;

pub use self::config::{Compression, Config, Settings};
pub use self::cpu_template::CpuTemplate;
pub use self::error::{ConfigError, SettingError};
pub use self::memory_range::{MEMORY_BLOCK_MIB, MemoryRange};
pub use self::network::{NetworkConfig, NetworkRules, RuleList};
pub use self::network_rule::{Destination, NetworkRule};
pub use self::options::{Schedule, Timers};
pub use self::remote::{RemoteConfig, ResumeConfig};
pub use self::sections::{Limits, Paths, Timeouts};
pub use self::serve::ServeConfig;
pub use self::sizing::PodResources;
pub use self::storage::{Attachment, MAX_DRIVES, MAX_VOLUMES, Storage, StorageName, container_path};
pub use self::units::{GIB, MIB, Portion, Size, Span};
pub use self::vm_size::{Upper, VmSize};
