//! Finds this host's sandboxes: live ones by their sockets, stored ones by their files. A folder that
//! cannot be read fails the whole, lest it pass for an empty one; a shim that fails is only unreachable.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use futures_util::future::try_join_all;
use smolder_config::Config;
use smolder_store::layout::snapshot;
use tokio::sync::Semaphore;

use super::control::Connection;
use super::key::{Component, Key};
use super::sandbox::Sandbox;

/// Each takes two descriptors, and the usual limit is 1024.
const MAX_CONNECTIONS: usize = 128;

pub struct Node {
    sockets: PathBuf,
    snapshots: PathBuf,
    connections: Semaphore,
}

impl Node {
    pub fn new(config: &Config) -> Self {
        Self {
            sockets: config.control_sockets(),
            snapshots: config.root.join(snapshot::ALL),
            connections: Semaphore::new(MAX_CONNECTIONS),
        }
    }

    /// The sandboxes of one namespace or of all, in order of namespace and ID.
    pub async fn list(&self, only: Option<&Component>) -> Result<Vec<Sandbox>> {
        let mut keys = self.with_sockets(only)?;
        let stored = self.stored(only)?;
        keys.extend(stored.iter().cloned());
        let look = async |key: Key| {
            // One in standby has the same file as a stored one. Its live shim is the difference.
            let live = self.describe(&key).await?;
            anyhow::Ok(live.or_else(|| stored.contains(&key).then(|| Sandbox::stored(key))))
        };
        Ok(try_join_all(keys.into_iter().map(look)).await?.into_iter().flatten().collect())
    }

    /// `None` if it has no live shim.
    pub async fn describe(&self, key: &Key) -> Result<Option<Sandbox>> {
        let description = match self.open(key).await {
            Ok(None) => return Ok(None),
            Ok(Some(connection)) => connection.describe().await,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(cannot_open(&self.socket(key), &error));
            }
            Err(error) => Err(cannot_open(&self.socket(key), &error)),
        };
        Ok(Some(match description {
            Ok(description) => Sandbox::described(key.clone(), description),
            Err(error) => Sandbox::unreachable(key.clone(), format!("{error:#}")),
        }))
    }

    /// `None` if it has no live shim.
    pub async fn connect(&self, key: &Key) -> Result<Option<Connection<'_>>> {
        self.open(key).await.map_err(|error| cannot_open(&self.socket(key), &error))
    }

    /// Fails where `list` would, but waits for no shim.
    pub fn check_access(&self) -> Result<()> {
        self.with_sockets(None).and(self.stored(None)).map(drop)
    }

    /// Those that sleep on disk, whether or not they have a shim.
    fn stored(&self, only: Option<&Component>) -> Result<BTreeSet<Key>> {
        let mut keys = BTreeSet::new();
        for container in entries(&self.snapshots)? {
            let folder = self.snapshots.join(container).join(snapshot::SANDBOXES);
            for name in entries(&folder)? {
                let Some(key) = name.split_once('+').and_then(|(namespace, id)| Key::new(namespace, id))
                else {
                    continue;
                };
                let asleep = folder.join(name).join(snapshot::SUSPEND_RECORD);
                if only.is_none_or(|only| *only == key.namespace) && present(&asleep, fs::metadata)?.is_some()
                {
                    keys.insert(key);
                }
            }
        }
        Ok(keys)
    }

    fn with_sockets(&self, only: Option<&Component>) -> Result<BTreeSet<Key>> {
        let namespaces = match only {
            Some(namespace) => vec![namespace.as_str().to_owned()],
            None => entries(&self.sockets)?,
        };
        let mut keys = BTreeSet::new();
        for namespace in namespaces {
            let names = entries(&self.sockets.join(&namespace))?;
            keys.extend(names.iter().filter_map(|name| Key::new(&namespace, name.strip_suffix(".sock")?)));
        }
        Ok(keys)
    }

    async fn open(&self, key: &Key) -> io::Result<Option<Connection<'_>>> {
        let place = self.connections.acquire().await.map_err(io::Error::other)?;
        Connection::open(&self.sockets.join(key.namespace.as_str()), &socket_name(key), place).await
    }

    fn socket(&self, key: &Key) -> PathBuf {
        self.sockets.join(key.namespace.as_str()).join(socket_name(key))
    }
}

fn socket_name(key: &Key) -> String {
    format!("{}.sock", key.id.as_str())
}

fn entries(folder: &Path) -> Result<Vec<String>> {
    let read = |folder| fs::read_dir(folder)?.collect::<io::Result<Vec<_>>>();
    let entries = present(folder, read)?.unwrap_or_default();
    Ok(entries.iter().filter_map(|entry| entry.file_name().into_string().ok()).collect())
}

/// Sandboxes come and go while this looks, so what is missing is no error.
fn present<'a, T>(path: &'a Path, read: impl FnOnce(&'a Path) -> io::Result<T>) -> Result<Option<T>> {
    match read(path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(None),
        read => read.map(Some).map_err(|error| cannot_open(path, &error)),
    }
}

fn cannot_open(path: &Path, error: &io::Error) -> anyhow::Error {
    let fix =
        if error.kind() == ErrorKind::PermissionDenied { "; this needs root; run it with sudo" } else { "" };
    anyhow!("cannot open {}: {error}{fix}", path.display())
}
