//! The `[remote]` and `[resume]` sections of the configuration file.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::units::{Delay, GIB, Size, Span};

/// The bucket that holds checkpoints, pod states and the memory of long sleepers.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoteConfig {
    /// The bucket, and optionally a prefix in it: `s3://BUCKET/PREFIX`.
    pub url: String,
    /// The URL of the server, if that is not Amazon's.
    pub endpoint: Option<String>,
    /// A file with the key that encrypts everything in the bucket.
    pub key_file: Option<PathBuf>,
    /// For how long a request is tried.
    #[serde(default = "default_timeout")]
    pub timeout: Span,
    /// The most disk space for the checkpoints that were fetched only because a clone needed them.
    #[serde(default = "default_cache_size")]
    pub cache_size: Size,
    /// For how long the chunks of a forgotten checkpoint are kept for the hosts that are still fetching it.
    #[serde(default = "default_keep_forgotten")]
    pub keep_forgotten: Span,
    /// Whether a clone or a pod may start from a guest that ran under another series of host kernel.
    #[serde(default)]
    pub any_kernel: bool,
    #[serde(default)]
    offload_after: Delay,
}

impl RemoteConfig {
    /// Returns the default settings for the bucket at `url`.
    pub fn new(url: String) -> Self {
        Self {
            url,
            endpoint: None,
            key_file: None,
            timeout: default_timeout(),
            cache_size: default_cache_size(),
            keep_forgotten: default_keep_forgotten(),
            any_kernel: false,
            offload_after: Delay::Never,
        }
    }

    /// Returns how long a sandbox sleeps before its memory moves to the bucket, if it ever does.
    pub fn offload_after(&self) -> Option<Duration> {
        self.offload_after.duration()
    }
}

fn default_timeout() -> Span {
    Span(Duration::from_secs(60))
}

fn default_keep_forgotten() -> Span {
    Span(Duration::from_hours(1))
}

fn default_cache_size() -> Size {
    Size(20 * GIB)
}

/// The settings for pods that have `smolder.resume`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ResumeConfig {
    expire_after: Delay,
}

impl ResumeConfig {
    /// Returns how long a state is kept that no pod continues, unless it is kept for ever.
    pub fn expire_after(&self) -> Option<Duration> {
        self.expire_after.duration()
    }

    /// Returns whether a state that was saved at this time has expired.
    pub fn has_expired(&self, saved_unix_millis: u64) -> bool {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let age = now.saturating_sub(Duration::from_millis(saved_unix_millis));
        self.expire_after().is_some_and(|limit| age > limit)
    }
}
