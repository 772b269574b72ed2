//! Puts a task on the network that `ctr run --cni` would: the first in the CNI folder, as `eth0`.

use std::fs;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const NETWORKS: &str = "/etc/cni/net.d";
const PLUGINS: &str = "/opt/cni/bin";

pub struct Attachment {
    id: String,
    pid: u32,
    /// The configuration for each plugin, in order.
    plugins: Vec<Value>,
}

fn plugins() -> Result<Vec<Value>> {
    let files = fs::read_dir(NETWORKS)?.flatten().map(|entry| entry.path());
    let first = files
        .filter(|file| {
            file.extension().is_some_and(|end| end == "conf" || end == "conflist" || end == "json")
        })
        .min();
    let network: Value = serde_json::from_slice(&fs::read(first.context("there is none")?)?)?;
    let mut plugins = network["plugins"].as_array().cloned().unwrap_or_else(|| vec![network.clone()]);
    for plugin in &mut plugins {
        let plugin = plugin.as_object_mut().context("a plugin is no object")?;
        plugin.extend(["name", "cniVersion"].map(|key| (key.to_owned(), network[key].clone())));
    }
    Ok(plugins)
}

impl Attachment {
    pub fn add(id: String, pid: u32) -> Result<Self> {
        let plugins = plugins().with_context(|| format!("cannot read the first network in {NETWORKS}"))?;
        let (attachment, mut result) = (Self { id, pid, plugins }, None);
        for mut plugin in attachment.plugins.clone() {
            result.into_iter().for_each(|result| plugin["prevResult"] = result);
            result = Some(attachment.call("ADD", &plugin).inspect_err(|_| attachment.delete())?);
        }
        Ok(attachment)
    }

    pub fn delete(&self) {
        self.plugins.iter().rev().for_each(|plugin| drop(self.call("DEL", plugin)));
    }

    fn call(&self, command: &str, plugin: &Value) -> Result<Value> {
        let kind =
            plugin["type"].as_str().filter(|kind| !kind.contains('/')).context("a CNI plugin has no type")?;
        let mut input = tempfile::tempfile()?;
        write!(input, "{plugin}").and_then(|()| input.rewind())?;
        let mut program = Command::new(Path::new(PLUGINS).join(kind));
        program.envs([
            ("CNI_COMMAND", command),
            ("CNI_CONTAINERID", &self.id),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", PLUGINS),
        ]);
        let output = program.env("CNI_NETNS", format!("/proc/{}/ns/net", self.pid)).stdin(input).output();
        let output = output.with_context(|| format!("cannot run the CNI plugin {kind}"))?;
        let result: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
        ensure!(output.status.success(), "the CNI plugin {kind} failed: {}", result["msg"]);
        Ok(result)
    }
}
