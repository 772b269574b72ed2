//! What operators and users can set: `/etc/smolder/config.toml` and the `smolder.*` annotations.

mod file;
pub mod names;
mod pod;
mod settings;
mod storage;
mod units;

pub use file::{Config, ConfigError, Limits, Paths, Timeouts};
pub use pod::PodResources;
pub use settings::{Schedule, SettingError, Settings, Upper, VmSize};
pub use storage::{Attachment, MAX_DRIVES, MAX_VOLUMES, Storage, StorageName, container_path};
pub use units::{GIB, MIB, Portion, Size, Span};
