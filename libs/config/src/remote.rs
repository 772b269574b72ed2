//! The `[remote]` section of the configuration file.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use crate::Span;

/// The bucket that checkpoints are pushed to and pulled from.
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
}

fn default_timeout() -> Span {
    Span(Duration::from_secs(60))
}
