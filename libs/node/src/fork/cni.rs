//! Puts a task on the network that `ctr run --cni` would use: the first in CNI's directory, as `eth0`.

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::error::{Context, Error, Result};

const CONFIG_DIR: &str = "/etc/cni/net.d";
const PLUGIN_DIR: &str = "/opt/cni/bin";

/// A task's attachment to a CNI network.
pub(super) struct Attachment {
    container_id: String,
    pid: u32,
    /// The configuration for each plugin, in order.
    plugins: Vec<Value>,
}

impl Attachment {
    /// Runs each plugin's `ADD` in the network namespace of `pid`. If one fails, all are undone.
    pub fn add(container_id: String, pid: u32) -> Result<Self> {
        let plugins =
            read_plugins().context(format_args!("cannot read the first network in {CONFIG_DIR}"))?;
        let attachment = Self { container_id, pid, plugins };
        let mut previous_result = None;
        for mut plugin in attachment.plugins.clone() {
            if let Some(result) = previous_result {
                plugin["prevResult"] = result;
            }
            previous_result =
                Some(attachment.run_plugin("ADD", &plugin).inspect_err(|_| attachment.delete())?);
        }
        Ok(attachment)
    }

    /// Runs each plugin's `DEL`, in reverse order, whether or not the others succeed.
    pub fn delete(&self) {
        for plugin in self.plugins.iter().rev() {
            let _ = self.run_plugin("DEL", plugin);
        }
    }

    fn run_plugin(&self, command: &str, plugin: &Value) -> Result<Value> {
        let program = plugin["type"].as_str().filter(|program| !program.contains('/'));
        let program = program.ok_or_else(|| Error::precondition("a CNI plugin has no type"))?;
        let mut input = tempfile::tempfile()?;
        write!(input, "{plugin}")?;
        input.rewind()?;
        let output = Command::new(Path::new(PLUGIN_DIR).join(program))
            .env("CNI_COMMAND", command)
            .env("CNI_CONTAINERID", &self.container_id)
            .env("CNI_IFNAME", "eth0")
            .env("CNI_PATH", PLUGIN_DIR)
            .env("CNI_NETNS", format!("/proc/{}/ns/net", self.pid))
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
