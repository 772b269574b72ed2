//! A clone of one of nerdctl's containers. nerdctl keeps files, names and hooks of its own for each, so
//! it creates the clone, which then gets the rest of its source's spec.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use smolder_config::Config;
use smolder_config::names::SNAPSHOTTER;

use super::{Source, spec_of, with_spec};

pub const NETWORKS: &str = "nerdctl/networks";

/// Returns its ID.
pub async fn clone(source: &Source, config: &Config, name: &str) -> Result<String> {
    let nerdctl = |arguments: &[String]| {
        let mut command = Command::new("nerdctl");
        command.arg("--address").arg(&config.containerd_address);
        command.args(["--namespace", &source.namespace, "--snapshotter", SNAPSHOTTER]);
        let output = command.args(arguments).output().context("cannot run nerdctl, which made its source")?;
        let last_line =
            |bytes| String::from_utf8_lossy(bytes).trim().lines().last().unwrap_or_default().to_owned();
        ensure!(output.status.success(), "nerdctl {}: {}", arguments[0], last_line(&output.stderr));
        Ok(last_line(&output.stdout))
    };
    let container = &source.container;
    let networks: Vec<String> = serde_json::from_str(&container.labels[NETWORKS])?;
    let is_users = |key: &str| {
        !["nerdctl/", "containerd.io/", "io.containerd."].iter().any(|start| key.starts_with(start))
    };
    let mut create = vec!["create".into(), "--pull=never".into(), format!("--name={name}")];
    create.extend(container.runtime.iter().map(|runtime| format!("--runtime={}", runtime.name)));
    create.extend(networks.iter().map(|network| format!("--network={network}")));
    create.extend(
        container
            .labels
            .iter()
            .filter(|(key, _)| is_users(key))
            .map(|(key, value)| format!("--label={key}={value}")),
    );
    // The image may have no command of its own. This one is replaced with the rest.
    let id = nerdctl(&[create, vec!["--".into(), container.image.clone(), "true".into()]].concat())?;

    let started = async {
        let clone = source.containerd.container(&id).await?.context("nerdctl has made no container")?;
        let (own, mut spec) = (
            spec_of(&clone)?,
            serde_json::from_str::<Value>(&source.spec.to_string().replace(&container.id, &id))?,
        );
        for field in ["hooks", "hostname"] {
            spec[field] = own[field].clone();
        }
        let annotations = spec["annotations"].as_object_mut().expect("it has smolder.from");
        annotations.retain(|key, _| !key.starts_with("nerdctl/"));
        annotations.extend(own["annotations"].as_object().cloned().unwrap_or_default());
        annotations.insert("smolder.from".into(), source.spec["annotations"]["smolder.from"].clone());
        source.containerd.update_spec(with_spec(clone, &spec)).await?;
        nerdctl(&["start".into(), id.clone()])
    };
    started
        .await
        .inspect_err(|_| drop(nerdctl(&["rm".into(), "--force".into(), "--volumes".into(), id.clone()])))?;
    Ok(id)
}
