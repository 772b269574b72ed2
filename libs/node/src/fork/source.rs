//! The container that a fork clones, and the spec that its clones get.

use std::path::Path;

use serde_json::{Value, json};
use smolder_containerd::{Client, Container};

use crate::error::{Error, Result};
use crate::sandbox::Stats;
use crate::spec;

/// What a clone is made from.
pub(super) struct Source {
    pub containerd: Client,
    pub namespace: String,
    pub container: Container,
    /// The source's spec, with the annotations of [`annotate`].
    pub spec: Value,
}

/// Returns a container's spec, which must be for Linux.
pub(super) fn linux_spec(container: &Container) -> Result<Value> {
    let spec = spec::read(container)?;
    if !spec["linux"].is_object() {
        return Err(Error::precondition("its spec is not for Linux"));
    }
    Ok(spec)
}

/// Makes a spec's `annotations` start it from `checkpoint`, with the sizes and drives that the source has at present. Those can
/// have changed since the spec was written, or have come from an earlier checkpoint.
pub(super) fn annotate(annotations: &mut Value, checkpoint: &str, stats: &Stats) {
    if let Some(annotations) = annotations.as_object_mut() {
        let is_replaced = |key: &str| {
            matches!(key, spec::FROM | "smolder.memory" | "smolder.memory.max" | "smolder.upper.size")
                || key.starts_with("smolder.drive.")
                // The clone inherits the source's present network rules from the checkpoint.
                || key.starts_with("smolder.network.")
        };
        annotations.retain(|key, _| !is_replaced(&spec::normalize_key(key)));
    }
    let first_memory = stats.guest_memory_min_bytes.or(stats.guest_memory_bytes);
    annotations["smolder.memory"] = json!(first_memory.unwrap_or_default().to_string());
    if let Some(max) = stats.guest_memory_max_bytes {
        annotations["smolder.memory.max"] = json!(max.to_string());
    }
    annotations["smolder.upper.size"] = json!(stats.upper_limit_bytes.unwrap_or_default().to_string());
    for drive in stats.drives.iter().flatten() {
        let mount = format!("{}:{}", drive.path, if drive.readonly { "ro" } else { "rw" });
        annotations[format!("smolder.drive.{}", drive.name)] = json!(mount);
    }
    annotations[spec::FROM] = json!(checkpoint);
}

/// Refuses a bind mount whose host path lies inside another bind mount's host directory, but resolves to a place
/// outside that directory.
///
/// A clone's host paths are resolved afresh, and the guest that is being forked may have put a symbolic link in
/// them.
pub(super) fn check_mount_sources(spec: &Value) -> Result<()> {
    let sources = spec::mounts(spec).filter_map(|mount| Some(Path::new(mount["source"].as_str()?)));
    let sources: Vec<_> = sources.filter(|source| source.is_absolute()).collect();
    let shares: Vec<_> = sources.iter().filter_map(|source| source.canonicalize().ok()).collect();
    for source in sources {
        for ancestor in source.ancestors().skip(1).filter_map(|ancestor| ancestor.canonicalize().ok()) {
            if shares.contains(&ancestor)
                && !source.canonicalize().is_ok_and(|real| real.starts_with(&ancestor))
            {
                return Err(Error::FailedPrecondition(format!(
                    "its bind mount of {source:?} is gone, or now leads out of {ancestor:?}"
                )));
            }
        }
    }
    Ok(())
}

/// Returns the destinations of the writable bind mounts that clones share with their source.
///
/// Staged directories are left out. So are host paths with `private_id` in them, which nerdctl and Docker make anew for
/// each container.
pub(super) fn shared_bind_mounts(spec: &Value, private_id: Option<&str>, stats: &Stats) -> Vec<String> {
    let is_shared = |mount: &&Value| {
        let has = |option: &str| mount["options"].as_array().is_some_and(|all| all.contains(&json!(option)));
        let is_bind = mount["type"] == "bind" || has("bind") || has("rbind");
        let is_private =
            private_id.zip(mount["source"].as_str()).is_some_and(|(id, source)| source.contains(id));
        is_bind && !has("ro") && !has("rro") && !is_private
    };
    let is_staged =
        |path: &str| stats.staged.iter().flatten().any(|staged| Path::new(staged) == Path::new(path));
    spec::mounts(spec)
        .filter(is_shared)
        .filter_map(|mount| mount["destination"].as_str())
        .filter(|destination| !is_staged(destination))
        .map(Into::into)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clone_gets_each_replaced_annotation_once() {
        let mut spec =
            json!({"annotations": {" Smolder.From": "old", "SMOLDER.DRIVE.gone": "/g", "other": "x"}});
        let stats = Stats { guest_memory_bytes: Some(2), upper_limit_bytes: Some(1), ..Stats::default() };
        annotate(&mut spec["annotations"], "new", &stats);
        let expected =
            json!({"smolder.from": "new", "smolder.memory": "2", "smolder.upper.size": "1", "other": "x"});
        assert_eq!(spec["annotations"], expected);
    }

    #[test]
    fn a_source_may_not_lead_out_of_the_share_that_holds_it() {
        let root = tempfile::tempdir().unwrap();
        let share = root.path().join("share");
        std::fs::create_dir_all(share.join("plain")).unwrap();
        std::os::unix::fs::symlink(root.path(), share.join("link")).unwrap();
        let check =
            |name| check_mount_sources(&json!({"mounts": [{"source": share}, {"source": share.join(name)}]}));
        assert!(check("plain").is_ok());
        assert!(check("link").is_err() && check("absent").is_err());
    }
}
