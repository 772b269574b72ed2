//! Finds this host's sandboxes: live ones by their sockets, and stored ones by their files.
//!
//! A directory that cannot be read fails a whole listing, so that it is not mistaken for an empty directory. A
//! shim that fails to answer only makes its own sandbox unreachable.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use futures_util::future::{ready, try_join_all};
use futures_util::{StreamExt, stream};
use smolder_config::Config;
use smolder_store::layout::{converted, snapshot};
use tokio::sync::Semaphore;

use crate::control::Connection;
use crate::error::{Error, Result, require_root};
use crate::key::{Component, Key};
use crate::sandbox::{Sandbox, State};

/// Each connection takes two descriptors, and a process usually has 1024.
const MAX_CONNECTIONS: usize = 128;
/// Suspends share the disk and each has a timeout, so with too many at once they would all fail.
const MAX_CONCURRENT_SUSPENDS: usize = 8;
const MAX_REFRESHED_GUESTS: usize = 8;

/// Which statistics of a running guest are wanted.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// The guest is asked for them.
    Current,
    /// The shim gives those that the guest last reported, if any.
    LastKnown,
}

/// The sandboxes of this host, in all containerd namespaces.
pub struct Node {
    config: Config,
    connections: Semaphore,
}

impl Node {
    /// Creates the node that `config` describes, without touching any file.
    pub fn new(config: Config) -> Self {
        Self { config, connections: Semaphore::new(MAX_CONNECTIONS) }
    }

    /// Returns the node's configuration.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Lists the sandboxes of one namespace or of all, in order of namespace and ID, without waking any.
    pub async fn list(&self, namespace: Option<&Component>, freshness: Freshness) -> Result<Vec<Sandbox>> {
        let mut keys = self.keys_with_sockets(namespace)?;
        let suspended = self.suspended(namespace)?;
        keys.extend(suspended.keys().cloned());
        let describe = async |key: Key| -> Result<Option<Sandbox>> {
            // A sandbox in standby has the same files as a stored one, and differs by having a live shim.
            let live = self.describe(&key, freshness).await?;
            Ok(live.or_else(|| suspended.contains_key(&key).then(|| Sandbox::stored(key))))
        };
        Ok(try_join_all(keys.into_iter().map(describe)).await?.into_iter().flatten().collect())
    }

    /// Gives the running sandboxes of a listing their current statistics, unless so many run that asking them all would load the host.
    pub async fn refresh_if_few(&self, sandboxes: &mut [Sandbox]) -> Result<()> {
        let running = Vec::from_iter(
            sandboxes.iter_mut().filter(|sandbox| matches!(sandbox.state, State::Created | State::Running)),
        );
        if running.len() > MAX_REFRESHED_GUESTS {
            return Ok(());
        }
        let refresh = async |sandbox: &mut Sandbox| {
            if let Some(current) = self.describe(&sandbox.key, Freshness::Current).await? {
                *sandbox = current;
            }
            Ok(())
        };
        try_join_all(running.into_iter().map(refresh)).await.map(drop)
    }

    /// Describes a sandbox, or returns `None` if it has no live shim.
    pub async fn describe(&self, key: &Key, freshness: Freshness) -> Result<Option<Sandbox>> {
        let description = match self.open(key).await {
            Ok(None) => return Ok(None),
            Ok(Some(mut connection)) => connection.describe(freshness).await,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(cannot_open(&self.socket_path(key), error));
            }
            Err(error) => Err(cannot_open(&self.socket_path(key), error)),
        };
        Ok(Some(match description {
            Ok(description) => Sandbox::from_description(key.clone(), description),
            Err(error) => Sandbox::unreachable(key.clone(), error.to_string()),
        }))
    }

    /// Connects to a sandbox's shim, or returns `None` if it has no live shim.
    pub async fn connect(&self, key: &Key) -> Result<Option<Connection<'_>>> {
        self.open(key).await.map_err(|error| cannot_open(&self.socket_path(key), error))
    }

    /// Puts the sandboxes of all namespaces to sleep, before the host shuts down. A sandbox that cannot sleep is
    /// stopped and saved. One failure holds up no other sandbox, and all failures are returned.
    pub async fn prepare_for_shutdown(&self) -> Result<Vec<Error>> {
        let prepare = async |key: Key| {
            let outcome = async {
                let Some(mut shim) = self.connect(&key).await? else { return Ok(()) };
                shim.prepare_for_host_shutdown().await
            };
            let name = format!("{}/{}", key.namespace.as_str(), key.id.as_str());
            outcome.await.err().map(|error| error.context(name))
        };
        let outcomes = stream::iter(self.keys_with_sockets(None)?).map(prepare);
        Ok(outcomes.buffer_unordered(MAX_CONCURRENT_SUSPENDS).filter_map(ready).collect().await)
    }

    /// Fails if [`Self::list`] could not read the node's directories. Waits for no shim.
    pub fn check_access(&self) -> Result<()> {
        self.keys_with_sockets(None)?;
        self.suspended(None)?;
        Ok(())
    }

    /// Returns the sandboxes that are suspended on disk, whether or not they have a shim. Each comes with the
    /// directory of its container's containerd snapshot.
    pub(crate) fn suspended(&self, namespace: Option<&Component>) -> Result<BTreeMap<Key, PathBuf>> {
        let mut containers = Vec::new();
        for parent in [snapshot::ALL, converted::CONTAINERS].map(|name| self.config.root.join(name)) {
            containers.extend(entry_names(&parent)?.into_iter().map(|name| parent.join(name)));
        }
        let mut keys = BTreeMap::new();
        for container in containers {
            let sandboxes = container.join(snapshot::SANDBOXES);
            for name in entry_names(&sandboxes)? {
                let Some(key) = name.split_once('+').and_then(|(namespace, id)| Key::new(namespace, id))
                else {
                    continue;
                };
                if namespace.is_some_and(|namespace| *namespace != key.namespace) {
                    continue;
                }
                let record = sandboxes.join(name).join(snapshot::SUSPEND_RECORD);
                if read_if_present(&record, fs::metadata)?.is_some() {
                    keys.insert(key, container.clone());
                }
            }
        }
        Ok(keys)
    }

    fn keys_with_sockets(&self, namespace: Option<&Component>) -> Result<BTreeSet<Key>> {
        let sockets = self.config.control_sockets();
        let namespaces = match namespace {
            Some(namespace) => vec![namespace.as_str().to_owned()],
            None => entry_names(&sockets)?,
        };
        let mut keys = BTreeSet::new();
        for namespace in namespaces {
            let names = entry_names(&sockets.join(&namespace))?;
            keys.extend(names.iter().filter_map(|name| Key::new(&namespace, name.strip_suffix(".sock")?)));
        }
        Ok(keys)
    }

    async fn open(&self, key: &Key) -> io::Result<Option<Connection<'_>>> {
        let permit = self.connections.acquire().await.expect("the semaphore is never closed");
        Connection::open(&self.socket_dir(key), &socket_name(key), permit).await
    }

    fn socket_dir(&self, key: &Key) -> PathBuf {
        self.config.control_sockets().join(key.namespace.as_str())
    }

    fn socket_path(&self, key: &Key) -> PathBuf {
        self.socket_dir(key).join(socket_name(key))
    }
}

fn socket_name(key: &Key) -> String {
    format!("{}.sock", key.id.as_str())
}

fn entry_names(directory: &Path) -> Result<Vec<String>> {
    let read = |directory| fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>();
    let entries = read_if_present(directory, read)?.unwrap_or_default();
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Calls `read`, and returns `None` if the path is missing, because sandboxes come and go during a listing.
fn read_if_present<'a, T>(path: &'a Path, read: impl FnOnce(&'a Path) -> io::Result<T>) -> Result<Option<T>> {
    match read(path) {
        Ok(value) => Ok(Some(value)),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        Err(error) => Err(cannot_open(path, error)),
    }
}

fn cannot_open(path: &Path, error: io::Error) -> Error {
    let cause = match require_root() {
        Err(needs_root) if error.kind() == ErrorKind::PermissionDenied => needs_root.context(error),
        _ => error.into(),
    };
    cause.context(format_args!("cannot open {}", path.display()))
}
