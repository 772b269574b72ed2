//! Reads what Docker knows of a container, but leaves out of the container's spec.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Spec;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use crate::error::{Context, Result};

const CONFIG_FILE: &str = "config.v2.json";
/// The networks on which Docker serves no DNS.
const BUILT_IN_NETWORKS: [&str; 2] = ["bridge", "none"];

/// A container that Docker has made.
pub struct DockerContainer {
    pub name: String,
    /// The directory in which Docker keeps the container's configuration.
    pub dir: PathBuf,
    /// Whether the container was run with `--rm`.
    pub is_removed_at_exit: bool,
    /// How many interfaces the container will have. Docker 28 and later add them only between Create and Start.
    pub network_count: usize,
    /// Whether the container's name server is the one that Docker runs in its network namespace on the host.
    pub has_embedded_dns: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Config {
    name: String,
    network_settings: NetworkSettings,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, IgnoredAny>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HostConfig {
    auto_remove: bool,
}

impl DockerContainer {
    /// Returns `None` if Docker has not made the container with this ID and spec.
    pub fn find(id: &str, spec: &Spec) -> Result<Option<Self>> {
        // Docker binds `/etc/hostname` and two other files from its own directory for the container. If the user has
        // replaced all three, that directory is still near the root filesystem's.
        let sources = spec.mounts().iter().flatten().filter_map(|mount| mount.source().as_deref()?.parent());
        let root = spec.root().iter().flat_map(|root| root.path().ancestors().skip(3).take(1));
        let mut dirs = sources.map(Path::to_owned).chain(root.map(|data| data.join("containers").join(id)));
        let Some(dir) = dirs
            .find(|dir| dir.ends_with(Path::new("containers").join(id)) && dir.join(CONFIG_FILE).exists())
        else {
            return Ok(None);
        };
        let config: Config = read(&dir.join(CONFIG_FILE))?;
        let host_config: HostConfig = read(&dir.join("hostconfig.json"))?;
        let networks = config.network_settings.networks.unwrap_or_default();
        Ok(Some(Self {
            name: config.name.trim_start_matches('/').into(),
            is_removed_at_exit: host_config.auto_remove,
            network_count: networks.len(),
            has_embedded_dns: networks.keys().any(|name| !BUILT_IN_NETWORKS.contains(&name.as_str())),
            dir,
        }))
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parsed = fs::read(path).and_then(|json| Ok(serde_json::from_slice(&json)?));
    parsed.context(format_args!("read Docker's {path:?}"))
}
