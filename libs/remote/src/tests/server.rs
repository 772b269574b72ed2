//! Opens repositories on a real S3 server.

use std::collections::BTreeMap;
use std::time::Duration;

use smolder_config::{RemoteConfig, Span};
pub use smolder_test_s3::Fault;
use smolder_test_s3::SECRET;

use crate::Repository;

pub const ACCESS_KEY: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", SECRET), ("AWS_SECRET_ACCESS_KEY", SECRET)];

/// Opens a repository with only the variables in `env`, and with no profile unless they name one.
pub fn open(config: &RemoteConfig, env: &[(&str, &str)], tenant: &str) -> Repository {
    let env = env.iter().chain(&[("HOME", "/nonexistent")]).map(|&(name, value)| (name.into(), value.into()));
    Repository::open(config, &BTreeMap::from_iter(env), tenant).unwrap()
}

pub struct Server(smolder_test_s3::Server);

impl Server {
    pub fn start() -> Self {
        Self(smolder_test_s3::Server::start())
    }

    /// Opens a tenant's repository, whose key is 32 times the byte `key`.
    pub fn repository(&self, tenant: &str, key: Option<u8>) -> Repository {
        self.repository_with_timeout(tenant, key, Duration::from_secs(60))
    }

    pub fn repository_with_timeout(&self, tenant: &str, key: Option<u8>, timeout: Duration) -> Repository {
        let key_file =
            key.map(|key| self.write_file("key", &format!("\u{feff}{}\r\n", hex::encode_upper([key; 32]))));
        let mut config = self.config();
        config.key_file = key_file.map(Into::into);
        config.timeout = Span(timeout);
        open(&config, &ACCESS_KEY, tenant)
    }

    /// Returns settings with which a collection deletes a forgotten checkpoint's chunks at once.
    pub fn config(&self) -> RemoteConfig {
        let mut config = RemoteConfig::new("s3://bucket/a/b".into());
        config.endpoint = Some(format!("http://{}", self.0.address()));
        config.keep_forgotten = Span(Duration::ZERO);
        config
    }

    /// Writes a file that is removed with the server, and returns its path.
    pub fn write_file(&self, name: &str, text: &str) -> String {
        let path = self.0.temporary_path(name);
        std::fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    /// Counts requests from zero again, and sets the next fault. Returns the count so far.
    pub fn plan(&self, fault: Option<(Fault, usize)>) -> usize {
        self.0.plan(fault).requests
    }

    /// Waits until the count has reached `requests`.
    pub async fn await_requests(&self, requests: usize) {
        while self.0.traffic().requests < requests {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}
