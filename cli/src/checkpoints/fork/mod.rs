//! `smolder fork`. A clone is an ordinary container with its source's spec and `smolder.from`, made so
//! that the client which made the source can go on to manage it.

mod cni;
mod ctr;
mod nerdctl;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use smolder_containerd::{Client, Container};

use super::{Store, make};
use crate::output::{self, report, warn};
use crate::sandboxes::{Finder, Key, Place, Sandbox};

struct Source {
    containerd: Client,
    namespace: String,
    container: Container,
    /// With `smolder.from`.
    spec: Value,
}

fn spec_of(container: &Container) -> Result<Value> {
    let spec: Value = serde_json::from_slice(&container.spec.as_ref().context("it has no spec")?.value)?;
    ensure!(spec["linux"].is_object(), "its spec is not for Linux");
    Ok(spec)
}

fn with_spec(mut container: Container, spec: &Value) -> Container {
    container.spec.iter_mut().for_each(|any| any.value = spec.to_string().into());
    container
}

/// One clone that fails stops no other, and leaves nothing behind.
pub async fn run(at: &Place<'_>, finder: &Finder<'_>, typed: &str, names: &[String]) -> Result<ExitCode> {
    let Sandbox { key: Key { namespace, id }, figures, .. } = finder.describe(typed).await?;
    let containerd = Store::of(at, namespace.as_str())?.containerd;
    let container = containerd.container(id.as_str()).await?.context("containerd has no such container")?;
    let mut spec = spec_of(&container)?;
    ensure!(
        spec["annotations"]["io.kubernetes.cri.sandbox-id"].is_null(),
        "only Kubernetes makes pods: run `smolder checkpoint`, and give new pods the annotation smolder.from"
    );
    check_sources(&spec)?;
    let checkpoint = make(finder, id.as_str(), String::new(), false).await?.name;
    if let Some(annotations) = spec["annotations"].as_object_mut() {
        let is_replaced = |key: &str| {
            matches!(key, "smolder.from" | "smolder.memory" | "smolder.upper.size")
                || key.starts_with("smolder.drive.")
        };
        annotations.retain(|key, _| !is_replaced(&key.trim().to_lowercase()));
    }
    // These can have changed since its spec was written, or have come from a checkpoint.
    spec["annotations"]["smolder.memory"] = json!(figures.guest_memory_bytes.unwrap_or_default().to_string());
    spec["annotations"]["smolder.upper.size"] =
        json!(figures.upper_limit_bytes.unwrap_or_default().to_string());
    for drive in figures.drives.iter().flatten() {
        let place = format!("{}:{}", drive.path, if drive.readonly { "ro" } else { "rw" });
        spec["annotations"][format!("smolder.drive.{}", drive.name)] = json!(place);
    }
    spec["annotations"]["smolder.from"] = json!(checkpoint);
    let source = Source { containerd, namespace: namespace.as_str().into(), container, spec };
    let is_nerdctls = source.container.labels.contains_key(nerdctl::NETWORKS);

    let (mut status, mut clones) = (ExitCode::SUCCESS, Vec::new());
    for name in names {
        let made = if is_nerdctls {
            nerdctl::clone(&source, at.config, name).await
        } else {
            ctr::clone(&source, name).await
        };
        match made.with_context(|| format!("fork {name}")) {
            Ok(id) => clones.push((name, id)),
            Err(error) => {
                output::remark(error);
                status = ExitCode::FAILURE;
            }
        }
    }
    let mut shared = shared_binds(&source.spec, is_nerdctls.then_some(id.as_str()));
    shared.retain(|path| figures.staged.iter().flatten().all(|staged| Path::new(staged) != Path::new(path)));
    if !shared.is_empty() && !clones.is_empty() {
        warn(format_args!(
            "the clones and their source all write to the same bind mounts: {}",
            shared.join(", ")
        ));
    }
    let objects: Vec<_> = clones.iter().map(|(name, id)| json!({"name": name, "id": id})).collect();
    report(at.json, json!({"checkpoint": checkpoint, "clones": objects}), clones.iter().map(|(_, id)| id))?;
    Ok(status)
}

/// A clone's sources are looked up afresh, and its source's guest may have put a link in the way.
fn check_sources(spec: &Value) -> Result<()> {
    let mounts = spec["mounts"].as_array().into_iter().flatten();
    let sources = mounts.filter_map(|mount| Some(Path::new(mount["source"].as_str()?)));
    let sources: Vec<_> = sources.filter(|source| source.is_absolute()).collect();
    for inner in &sources {
        for above in inner.ancestors().skip(1).filter_map(|above| above.canonicalize().ok()) {
            let is_shared =
                sources.iter().any(|outer| outer.canonicalize().is_ok_and(|outer| outer == above));
            ensure!(
                !is_shared || inner.canonicalize().is_ok_and(|inner| inner.starts_with(&above)),
                "its bind mount of {inner:?} is gone, or now leads out of {above:?}"
            );
        }
    }
    Ok(())
}

/// Those whose sources have `own` in their paths are made anew for each container.
fn shared_binds<'a>(spec: &'a Value, own: Option<&str>) -> Vec<&'a str> {
    let is_shared = |mount: &&Value| {
        let has = |option: &str| {
            mount["options"].as_array().is_some_and(|options| options.contains(&json!(option)))
        };
        let is_own = own.zip(mount["source"].as_str()).is_some_and(|(id, source)| source.contains(id));
        (mount["type"] == "bind" || has("bind") || has("rbind")) && !has("ro") && !has("rro") && !is_own
    };
    spec["mounts"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(is_shared)
        .filter_map(|mount| mount["destination"].as_str())
        .collect()
}
