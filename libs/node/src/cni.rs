//! Runs CNI plugins, which give a task its interface `eth0`.

use std::fs;
use std::io::{Seek, Write};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::error::{Context, Error, Result};

const CONFIG_DIR: &str = "/etc/cni/net.d";
/// The directory that containerd's clients take plugins from.
pub(crate) const PLUGIN_DIR: &str = "/opt/cni/bin";

/// A CNI network.
pub(crate) struct Network {
    plugin_dir: PathBuf,
    /// The configuration for each plugin, in order.
    plugins: Vec<Value>,
}

impl Network {
    pub fn new(plugin_dir: &Path, plugins: Vec<Value>) -> Self {
        Self { plugin_dir: plugin_dir.into(), plugins }
    }

    /// Returns the network that `ctr run --cni` would use, which is the first in CNI's directory.
    pub fn of_ctr() -> Result<Self> {
        let plugins =
            read_plugins().context(format_args!("cannot read the first network in {CONFIG_DIR}"))?;
        Ok(Self::new(PLUGIN_DIR.as_ref(), plugins))
    }

    /// Runs each plugin's `ADD` in the network namespace of `pid`. If one fails, all are undone.
    pub fn add(&self, container_id: &str, pid: u32) -> Result<()> {
        let mut previous_result = None;
        for mut plugin in self.plugins.clone() {
            if let Some(result) = previous_result {
                plugin["prevResult"] = result;
            }
            let added = self.run_plugin("ADD", &plugin, container_id, Some(pid));
            previous_result = Some(added.inspect_err(|_| self.delete(container_id, Some(pid)))?);
        }
        Ok(())
    }

    /// Runs each plugin's `DEL`, in reverse order, whether or not the others succeed. `pid` is `None` if the network
    /// namespace is gone.
    pub fn delete(&self, container_id: &str, pid: Option<u32>) {
        for plugin in self.plugins.iter().rev() {
            let _ = self.run_plugin("DEL", plugin, container_id, pid);
        }
    }

    fn run_plugin(
        &self,
        command: &str,
        plugin: &Value,
        container_id: &str,
        pid: Option<u32>,
    ) -> Result<Value> {
        let program = plugin["type"].as_str().filter(|program| !program.contains('/'));
        let program = program.ok_or_else(|| Error::precondition("a CNI plugin has no type"))?;
        let mut input = tempfile::tempfile()?;
        write!(input, "{plugin}")?;
        input.rewind()?;
        let output = Command::new(self.plugin_dir.join(program))
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", container_id)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_PATH", &self.plugin_dir)
            .env("CNI_NETNS", pid.map(|pid| format!("/proc/{pid}/ns/net")).unwrap_or_default())
            .stdin(input)
            .output()
            .context(format_args!("cannot run the CNI plugin {program}"))?;
        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        if !output.status.success() {
            return Err(Error::Program(format!("the CNI plugin {program} failed: {}", result["msg"])));
        }
        Ok(result)
    }
}

/// Returns the configurations of the first network's plugins, each with the network's name and version.
fn read_plugins() -> Result<Vec<Value>> {
    let first = fs::read_dir(CONFIG_DIR)?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| {
            path.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json")
        })
        .min()
        .ok_or_else(|| Error::precondition("there is none"))?;
    let network: Value = serde_json::from_slice(&fs::read(first)?)?;
    let mut plugins = network["plugins"].as_array().cloned().unwrap_or_else(|| vec![network.clone()]);
    for plugin in &mut plugins {
        let plugin =
            plugin.as_object_mut().ok_or_else(|| Error::precondition("a plugin is not an object"))?;
        for key in ["name", "cniVersion"] {
            plugin.insert(key.into(), network[key].clone());
        }
    }
    Ok(plugins)
}
