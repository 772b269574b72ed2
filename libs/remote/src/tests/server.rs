//! Opens repositories on a real S3 server.

use std::collections::BTreeMap;
use std::time::Duration;

use smolder_config::{RemoteConfig, Span};
pub use smolder_test_s3::Fault;
use smolder_test_s3::SECRET;

use crate::Repository;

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
        let key_file = key.map(|key| {
            let path = self.0.temporary_path("key");
            std::fs::write(&path, format!("\u{feff}{}\r\n", hex::encode_upper([key; 32]))).unwrap();
            path
        });
        let endpoint = Some(format!("http://{}", self.0.address()));
        let mut config = RemoteConfig::new("s3://bucket/a/b".into());
        config.endpoint = endpoint;
        config.key_file = key_file;
        config.timeout = Span(timeout);
        let env =
            [("AWS_ACCESS_KEY_ID", SECRET), ("AWS_SECRET_ACCESS_KEY", SECRET), ("HOME", "/nonexistent")];
        Repository::open(
            &config,
            &BTreeMap::from(env.map(|(name, value)| (name.into(), value.into()))),
            tenant,
        )
        .unwrap()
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
