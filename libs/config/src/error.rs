//! The reasons for which a configuration file or a setting is refused.

use std::io;
use std::path::PathBuf;

/// The configuration file cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    /// The file at this path cannot be read.
    #[error("cannot read {0}: {1}")]
    Read(PathBuf, io::Error),
    /// The file at this path has a mistake, which the text describes.
    #[error("{0}: {1}")]
    Invalid(PathBuf, String),
}

/// An annotation, or a value that follows from the annotations, is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    /// This key begins with `smolder.`, but is no known annotation.
    #[error(
        "unknown annotation {0:?}; the known ones are smolder.cpus, smolder.memory, smolder.memory.max, smolder.upper, \
         smolder.upper.size, smolder.upper.inodes, smolder.upper.memory, smolder.upper.sync, \
         smolder.standby.after, smolder.standby.cpu, \
         smolder.standby.timers, smolder.network.allow, smolder.network.deny, smolder.network.rate, \
         smolder.ttl, smolder.from, smolder.swap, smolder.staged, smolder.volume.NAME, smolder.drive.NAME \
         and smolder.profile"
    )]
    Unknown(String),
    /// The annotation with this key has a mistake, which the text describes.
    #[error("{0}: {1}")]
    Malformed(String, String),
    /// A value is too small or too large.
    #[error("{name} is {value}, and must be from {min} to {max}")]
    OutOfRange {
        /// The annotation's key, or a phrase that says what the value is.
        name: &'static str,
        /// The value that is refused.
        value: String,
        /// The smallest value that is allowed.
        min: String,
        /// The largest value that is allowed.
        max: String,
    },
}

/// Returns `value` if it is from `min` to `max`. `name` says, for the error, what the value is.
pub(crate) fn check_range<T: PartialOrd + ToString>(
    name: &'static str,
    value: T,
    min: T,
    max: T,
) -> Result<T, SettingError> {
    if min <= value && value <= max {
        return Ok(value);
    }
    Err(SettingError::OutOfRange {
        name,
        value: value.to_string(),
        min: min.to_string(),
        max: max.to_string(),
    })
}
