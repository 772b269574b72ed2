//! Clones a container that nerdctl created.
//!
//! nerdctl keeps files, a name and hooks of its own for each container. So nerdctl creates the clone, which then
//! gets the rest of its source's spec.

use std::process::Command;

use serde_json::Value;
use smolder_config::Config;
use smolder_containerd::Container;

use super::source::{Source, linux_spec};
use crate::error::{Context, Error, Result};
use crate::spec;

const NETWORKS_LABEL: &str = "nerdctl/networks";
/// The prefixes of the labels that nerdctl and containerd set. All other labels are the user's.
const RESERVED_LABEL_PREFIXES: [&str; 3] = ["nerdctl/", "containerd.io/", "io.containerd."];

/// Whether nerdctl created the container.
pub(super) fn has_created(container: &Container) -> bool {
    container.labels.contains_key(NETWORKS_LABEL)
}

/// Creates and starts a clone, and returns its ID.
pub(super) async fn start_clone(source: &Source, config: &Config, name: &str) -> Result<String> {
    let nerdctl = |verb, arguments: &[String]| run_nerdctl(config, source, verb, arguments);
    let id = nerdctl("create", &create_arguments(&source.container, name)?)?;
    let started = copy_spec(source, &id).await.and_then(|()| nerdctl("start", std::slice::from_ref(&id)));
    if let Err(error) = started {
        let _ = nerdctl("rm", &["--force".into(), "--volumes".into(), id]);
        return Err(error);
    }
    Ok(id)
}

/// Returns the arguments with which `nerdctl create` gives a clone its source's runtime, networks and labels.
fn create_arguments(source: &Container, name: &str) -> Result<Vec<String>> {
    let networks: Vec<String> = serde_json::from_str(&source.labels[NETWORKS_LABEL])?;
    let mut arguments = vec!["--pull=never".into(), format!("--name={name}")];
    arguments.extend(source.runtime.iter().map(|runtime| format!("--runtime={}", runtime.name)));
    arguments.extend(networks.iter().map(|network| format!("--network={network}")));
    for (key, value) in &source.labels {
        if !RESERVED_LABEL_PREFIXES.iter().any(|prefix| key.starts_with(prefix)) {
            arguments.push(format!("--label={key}={value}"));
        }
    }
    // `true` is given because the image may have no command of its own. The source's spec replaces it later.
    arguments.extend(["--".into(), source.image.clone(), "true".into()]);
    Ok(arguments)
}

/// Gives the clone its source's spec, except for the hooks, hostname and annotations that nerdctl gave the clone.
async fn copy_spec(source: &Source, id: &str) -> Result<()> {
    let clone = source.containerd.container(id).await?;
    let mut clone = clone.ok_or_else(|| Error::Program("nerdctl has made no container".into()))?;
    let generated = linux_spec(&clone)?;
    let mut spec: Value = serde_json::from_str(&source.spec.to_string().replace(&source.container.id, id))?;
    for field in ["hooks", "hostname"] {
        spec[field] = generated[field].clone();
    }
    let annotations = spec["annotations"].as_object_mut().expect("the spec has smolder.from");
    annotations.retain(|key, _| !key.starts_with("nerdctl/"));
    annotations.extend(generated["annotations"].as_object().cloned().unwrap_or_default());
    annotations.insert(spec::FROM.into(), source.spec["annotations"][spec::FROM].clone());
    spec::write(&mut clone, &spec);
    Ok(source.containerd.update_spec(clone).await?)
}

/// Runs nerdctl, and returns the last line that it printed.
fn run_nerdctl(config: &Config, source: &Source, verb: &str, arguments: &[String]) -> Result<String> {
    let output = Command::new("nerdctl")
        .arg("--address")
        .arg(&config.containerd_address)
        .args(["--namespace", &source.namespace, "--snapshotter", &source.container.snapshotter, verb])
        .args(arguments)
        .output()
        .context("cannot run nerdctl, which made its source")?;
    if !output.status.success() {
        return Err(Error::Program(format!("nerdctl {verb}: {}", last_line(&output.stderr))));
    }
    Ok(last_line(&output.stdout))
}

fn last_line(output: &[u8]) -> String {
    String::from_utf8_lossy(output).trim().lines().last().unwrap_or_default().to_owned()
}
