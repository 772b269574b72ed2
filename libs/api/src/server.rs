//! What all requests share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use smolder_config::Config;
use smolder_containerd::Client;
use smolder_node::{DEFAULT_NAMESPACE, Node};
use tokio::sync::Semaphore;

use crate::error::Result;
use crate::index::{Index, lock};
use crate::keys::Keys;

/// How many lifecycle requests of one namespace run at once. Each takes a thread, and further ones wait.
const MAX_OPERATIONS: usize = 16;
/// How many of one namespace's sandboxes are paused or removed at once when their time has run out.
const MAX_EXPIRIES: usize = 8;
/// How many connections to its sandboxes one namespace may have open.
pub const MAX_CONNECTIONS: usize = 1024;

pub struct Server {
    config: Config,
    pub keys: Keys,
    pub containerd: Client,
    pub index: Index,
    /// Lets one request at a time search all sandboxes for the one that a signed URL is for.
    pub signature_search: Semaphore,
    quotas: Mutex<HashMap<String, Arc<Quota>>>,
}

/// One namespace's share of the server, which keeps a busy namespace from holding up the others.
pub struct Quota {
    /// Each namespace has a node of its own, because a node limits its connections to shims.
    pub node: Node,
    pub operations: Arc<Semaphore>,
    /// These are apart from the operations, so that a client cannot put its timeouts off by keeping those busy.
    pub expiries: Arc<Semaphore>,
    pub connections: Arc<Semaphore>,
    /// Each checkpoint that is being made holds a clone of this.
    pub pending_checkpoints: Arc<()>,
}

impl Server {
    pub fn new(config: Config) -> Result<Self> {
        Ok(Self {
            keys: Keys::new(&config),
            containerd: Client::new(&config, DEFAULT_NAMESPACE)?,
            config,
            index: Index::default(),
            signature_search: Semaphore::new(1),
            quotas: Mutex::default(),
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn quota(&self, namespace: &str) -> Arc<Quota> {
        let new = || Quota {
            node: Node::new(self.config.clone()),
            expiries: Semaphore::new(MAX_EXPIRIES).into(),
            operations: Semaphore::new(MAX_OPERATIONS).into(),
            connections: Semaphore::new(MAX_CONNECTIONS).into(),
            pending_checkpoints: Arc::default(),
        };
        lock(&self.quotas).entry(namespace.into()).or_insert_with(|| new().into()).clone()
    }
}
