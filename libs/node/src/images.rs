//! Finds what a new container needs of an image: its unpacked layers and its configuration.

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use smolder_config::names::SNAPSHOTTER;
use smolder_containerd::Client;

use crate::error::{Error, Result};

/// The snapshotters in which an image's layers are looked for, in order.
const SNAPSHOTTERS: [&str; 2] = [SNAPSHOTTER, "overlayfs"];
/// How many indexes may lie above a manifest.
const MAX_INDEX_DEPTH: usize = 4;
const MAX_REFERENCE_BYTES: usize = 512;

/// An unpacked image.
#[derive(Clone, Debug)]
pub struct Image {
    /// The image's name in containerd.
    pub reference: String,
    /// The snapshotter that has the layers.
    pub snapshotter: String,
    /// The name of containerd's snapshot of the layers.
    pub chain: String,
    /// What the image gives to its processes.
    pub config: ImageConfig,
}

/// The fields of an image's configuration that apply to every process.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    /// The environment, as `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    /// The user, and optionally a colon and the group.
    pub user: Option<String>,
    /// The working directory.
    pub working_dir: Option<String>,
}

/// Completes a reference as Docker does, so that `python` becomes `docker.io/library/python:latest`. Returns `None` if
/// the text is not a reference.
pub fn normalize(text: &str) -> Option<String> {
    let is_valid_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|character| character.is_ascii_alphanumeric() || "._-:@".contains(character))
    };
    let (name, _) = text.split_once('@').unwrap_or((text, ""));
    if text.len() > MAX_REFERENCE_BYTES
        || !text.split('/').all(is_valid_part)
        || text[name.len()..].contains('/')
    {
        return None;
    }
    let (registry, path) = match text.split_once('/') {
        Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
        _ => ("docker.io", text),
    };
    let library = if registry == "docker.io" && !path.contains('/') { "library/" } else { "" };
    let tag = if path.contains([':', '@']) { "" } else { ":latest" };
    Some(format!("{registry}/{library}{path}{tag}"))
}

/// Returns the image with this exact name, or `None` if the namespace lacks it or has not unpacked it.
pub async fn find(containerd: &Client, reference: &str) -> Result<Option<Image>> {
    let Some(target) = containerd.image_target(reference).await? else { return Ok(None) };
    let Some(blob) = read_config(containerd, &target).await? else { return Ok(None) };
    let layers = blob["rootfs"]["diff_ids"].as_array().into_iter().flatten().filter_map(Value::as_str);
    let chain = layers.map(String::from).reduce(|below, layer| chain_id(&below, &layer));
    let chain =
        chain.ok_or_else(|| Error::InvalidArgument(format!("the image {reference} has no layers")))?;
    for snapshotter in SNAPSHOTTERS {
        if containerd.with_snapshotter(snapshotter).snapshot_parent(&chain).await?.is_some() {
            let config = process_config(&blob)?;
            return Ok(Some(Image {
                reference: reference.into(),
                snapshotter: snapshotter.into(),
                chain,
                config,
            }));
        }
    }
    Ok(None)
}

/// Returns the image of a checkpoint. The checkpoint's lease has kept the layers, even if the image's name is gone.
pub async fn of_checkpoint(containerd: &Client, image: &smolder_vm_snapshot::Image) -> Result<Image> {
    let blob = match &image.target {
        Some(target) => read_config(containerd, target).await?,
        None => None,
    };
    Ok(Image {
        reference: image.reference.clone(),
        snapshotter: image.snapshotter().into(),
        chain: image.chain.clone(),
        config: process_config(&blob.unwrap_or_default())?,
    })
}

fn chain_id(below: &str, layer: &str) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(format!("{below} {layer}"))))
}

fn process_config(blob: &Value) -> Result<ImageConfig> {
    Ok(Option::deserialize(&blob["config"])?.unwrap_or_default())
}

/// Follows an index or a manifest to the image's configuration for this host's platform.
async fn read_config(containerd: &Client, target: &str) -> Result<Option<Value>> {
    let read = async |digest: Option<&str>| -> Result<Option<Value>> {
        let Some(digest) = digest else { return Ok(None) };
        Ok(containerd
            .images()
            .read_blob(digest)
            .await?
            .map(|bytes| serde_json::from_slice(&bytes))
            .transpose()?)
    };
    let mut blob = read(Some(target)).await?.unwrap_or_default();
    for _ in 0..MAX_INDEX_DEPTH {
        let Some(manifests) = blob["manifests"].as_array() else { break };
        let chosen = manifests.iter().find(|manifest| fits_host(&manifest["platform"]));
        blob = read(chosen.and_then(|manifest| manifest["digest"].as_str())).await?.unwrap_or_default();
    }
    read(blob["config"]["digest"].as_str()).await
}

fn fits_host(platform: &Value) -> bool {
    let is_baseline = matches!(platform["variant"].as_str(), None | Some("" | "v1"));
    platform.is_null() || (platform["os"] == "linux" && platform["architecture"] == "amd64" && is_baseline)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reference_is_completed_as_docker_does() {
        for (text, expected) in [
            ("python", "docker.io/library/python:latest"),
            ("python:3.13", "docker.io/library/python:3.13"),
            ("team/tool", "docker.io/team/tool:latest"),
            ("localhost/busybox:lab", "localhost/busybox:lab"),
            ("example.org:5000/tool", "example.org:5000/tool:latest"),
            ("tool@sha256:ab", "docker.io/library/tool@sha256:ab"),
        ] {
            assert_eq!(normalize(text).as_deref(), Some(expected));
        }
        for text in ["", "/etc", "a/../b", "a b", "a//b", "a?b", "example.org:1@example.com/tool"] {
            assert_eq!(normalize(text), None, "{text}");
        }
    }
}
