//! The API's keys. Each is one file that has the key's hash, its containerd namespace and its limits.
//!
//! The server reads that file at every request, so a new key works at once, and a removed key stops working at once.

use std::fs::{self, DirBuilder};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smolder_config::Config;
use smolder_config::names::DOCKER_NAMESPACE;
use smolder_node::{Error, Result};
use smolder_store::{lock_dir, sync_dirs, write_atomically};

use crate::tokens;

/// E2B's SDKs have required this prefix, and lower-case hexadecimal digits after it.
const PREFIX: &str = "e2b_";
/// How many digits of a key's hash are its ID.
const ID_DIGITS: usize = 16;
/// containerd's limit on the length of a namespace's name.
const MAX_NAME_BYTES: usize = 76;

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Format {
    #[serde(rename = "smolder-key-1")]
    V1,
}

/// What is stored of a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Key {
    format: Format,
    /// The SHA-256 of the key. A key is random, so a slow hash would add nothing.
    hash: String,
    /// What the operator has chosen.
    #[serde(flatten)]
    pub grant: Grant,
}

/// What a key allows. Serialized, it is the `--json` object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Grant {
    /// The name by which the operator knows the key.
    pub name: String,
    /// The containerd namespace of the key's sandboxes, images and checkpoints.
    pub namespace: String,
    /// The most sandboxes of the API in the namespace, paused ones included.
    pub max_sandboxes: usize,
    /// The most checkpoints in the namespace.
    pub max_checkpoints: usize,
    /// The most vCPUs of one sandbox.
    pub max_cpus: u8,
    /// The most memory of one sandbox.
    pub max_memory_bytes: u64,
    /// The largest upper of one sandbox.
    pub max_disk_bytes: u64,
}

impl Key {
    pub(crate) fn id(&self) -> &str {
        self.hash.get(..ID_DIGITS).unwrap_or_default()
    }

    pub(crate) fn hash(&self) -> &str {
        &self.hash
    }
}

/// The keys of one host.
pub struct Keys {
    dir: PathBuf,
}

impl Keys {
    /// Creates the view, without touching any file.
    pub fn new(config: &Config) -> Self {
        Self { dir: config.keys() }
    }

    /// Makes a key, and returns its text, which cannot be recovered later.
    pub fn create(&self, grant: Grant) -> Result<String> {
        check_name(&grant.name)?;
        check_name(&grant.namespace)?;
        if [DOCKER_NAMESPACE, "k8s.io"].contains(&&*grant.namespace) {
            return Err(Error::InvalidArgument("a key cannot have Docker's or Kubernetes' namespace".into()));
        }
        DirBuilder::new().recursive(true).mode(0o700).create(&self.dir)?;
        sync_dirs(&self.dir, 2)?;
        let _lock = lock_dir(&self.dir)?;
        if self.list()?.iter().any(|key| key.grant.name == grant.name) {
            return Err(Error::AlreadyExists(format!("there is already a key {:?}", grant.name)));
        }
        let text = format!("{PREFIX}{}", tokens::random_hex::<20>());
        let key = Key { format: Format::V1, hash: hash(&text), grant };
        write_atomically(&self.path(key.id()), &serde_json::to_vec(&key)?)?;
        Ok(text)
    }

    /// Lists the keys, in order of their names.
    pub fn list(&self) -> Result<Vec<Key>> {
        let entries = match fs::read_dir(&self.dir) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries?,
        };
        let mut keys = Vec::new();
        for entry in entries {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                keys.extend(read(&path)?);
            }
        }
        keys.sort_by(|a, b| a.grant.name.cmp(&b.grant.name));
        Ok(keys)
    }

    /// Removes a key. The tokens that were handed out for it stop working too.
    pub fn remove(&self, name: &str) -> Result<()> {
        let key = self.list()?.into_iter().find(|key| key.grant.name == name);
        let key =
            key.ok_or_else(|| Error::NotFound(format!("there is no key {name:?}; see `smolder key ls`")))?;
        fs::remove_file(self.path(key.id()))?;
        Ok(sync_dirs(&self.dir, 1)?)
    }

    /// Finds the key whose text a client has sent.
    pub(crate) fn find(&self, text: &str) -> io::Result<Option<Key>> {
        let hash = hash(text.trim());
        Ok(self.find_by_id(&hash[..ID_DIGITS])?.filter(|key| tokens::are_equal(&key.hash, &hash)))
    }

    /// Finds the key whose ID begins a token. The caller must still check the token.
    pub(crate) fn find_by_token(&self, token: &str) -> io::Result<Option<Key>> {
        self.find_by_id(token.get(..ID_DIGITS).unwrap_or_default())
    }

    fn find_by_id(&self, id: &str) -> io::Result<Option<Key>> {
        if id.bytes().all(|byte| byte.is_ascii_hexdigit()) { read(&self.path(id)) } else { Ok(None) }
    }

    fn path(&self, id: &str) -> PathBuf {
        self.dir.join(format!("{id}.json"))
    }
}

fn hash(text: &str) -> String {
    hex::encode(Sha256::digest(text))
}

fn read(path: &Path) -> io::Result<Option<Key>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        bytes => serde_json::from_slice(&bytes?)
            .map_err(|error| io::Error::other(format!("cannot read {}: {error}", path.display()))),
    }
}

/// Accepts what containerd accepts as the name of a namespace.
fn check_name(name: &str) -> Result<()> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if name.len() > MAX_NAME_BYTES || !name.split(['.', '_', '-']).all(is_word) {
        let rule = "use up to 76 letters and digits, with single dots, dashes or underscores between them";
        return Err(Error::InvalidArgument(format!("{name:?} is not a valid name: {rule}")));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_stored_only_as_a_hash_and_works_until_it_is_removed() {
        let dir = tempfile::tempdir().unwrap();
        let keys = Keys { dir: dir.path().join("keys") };
        let grant = |name: &str, namespace: &str| Grant {
            name: name.into(),
            namespace: namespace.into(),
            max_sandboxes: 1,
            max_checkpoints: 1,
            max_cpus: 1,
            max_memory_bytes: 1,
            max_disk_bytes: 1,
        };
        let text = keys.create(grant("a", "team")).unwrap();
        let key = keys.find(&format!("{text}\r\n")).unwrap().unwrap();
        assert_eq!(key.grant.namespace, "team");
        assert!(!fs::read_to_string(keys.path(key.id())).unwrap().contains(&text[PREFIX.len()..]));
        assert!(keys.find(key.hash()).unwrap().is_none());
        for (name, namespace) in [("a", "other"), ("b", "k8s.io"), ("b", "../a"), ("", "team")] {
            assert!(keys.create(grant(name, namespace)).is_err(), "{name} {namespace}");
        }
        keys.remove("a").unwrap();
        assert!(keys.find(&text).unwrap().is_none());
    }
}
