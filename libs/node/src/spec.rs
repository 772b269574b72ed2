//! Reads and writes the OCI spec in a container's record.
//!
//! The spec stays untyped JSON, so that a clone keeps every field, including those that this release does not know.

use serde_json::Value;
use smolder_containerd::Container;

use crate::error::{Error, Result};

/// The annotation that names the checkpoint from which a container starts.
pub(crate) const FROM: &str = "smolder.from";

pub(crate) fn read(container: &Container) -> Result<Value> {
    let spec = container.spec.as_ref().ok_or_else(|| Error::precondition("it has no spec"))?;
    Ok(serde_json::from_slice(&spec.value)?)
}

pub(crate) fn write(container: &mut Container, spec: &Value) {
    if let Some(stored) = &mut container.spec {
        stored.value = spec.to_string().into();
    }
}

/// Returns an annotation's key as the shim reads it, which ignores case and surrounding space.
pub(crate) fn normalize_key(key: &str) -> String {
    key.trim().to_lowercase()
}

/// Returns the annotations, with normalized keys.
pub(crate) fn annotations(spec: &Value) -> impl Iterator<Item = (String, &str)> {
    let annotations = spec["annotations"].as_object().into_iter().flatten();
    annotations.filter_map(|(key, value)| Some((normalize_key(key), value.as_str()?)))
}

pub(crate) fn mounts(spec: &Value) -> impl Iterator<Item = &Value> {
    spec["mounts"].as_array().into_iter().flatten()
}

/// Whether the spec is that of a pod's sandbox container or of a pod container.
pub(crate) fn is_in_pod(spec: &Value) -> bool {
    !spec["annotations"]["io.kubernetes.cri.sandbox-id"].is_null()
}

/// Returns the Kubernetes namespace of the container's pod.
pub(crate) fn kubernetes_namespace(spec: &Value) -> Option<&str> {
    spec["annotations"]["io.kubernetes.cri.sandbox-namespace"].as_str()
}
