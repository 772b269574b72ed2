//! Reads an OCI spec, and looks up the fields that several checks share.

use std::path::Path;

use oci_spec::runtime::{Linux, LinuxDeviceCgroup, LinuxNamespaceType, Spec};

use super::devices;
use crate::error::{Context, Error, Result};

/// Reads the spec in `bundle`.
pub fn read(bundle: &Path) -> Result<Spec> {
    let json = std::fs::read(bundle.join("config.json")).context("read the spec")?;
    serde_json::from_slice(&json).map_err(|error| Error::Invalid(format!("bad spec: {error}")))
}

/// Takes pairs of whether a feature is used and the feature's name, and refuses the first feature that is used.
pub(super) fn refuse_unsupported<const N: usize>(features: [(bool, &str); N]) -> Result<()> {
    match features.into_iter().find(|&(is_used, _)| is_used) {
        Some((_, name)) => Err(Error::Unsupported(name.into())),
        None => Ok(()),
    }
}

/// Returns whether an optional field is present with a value that is not empty or zero.
pub(super) fn is_set<T: Default + PartialEq>(field: &Option<T>) -> bool {
    field.as_ref().is_some_and(|value| *value != T::default())
}

/// Returns whether an SELinux label asks for more than clients do by default on a host with SELinux.
///
/// The default labels protect the host's kernel and files from the container. The VM gives that protection.
pub(super) fn is_custom_selinux_label(label: Option<&str>) -> bool {
    const DEFAULT_TYPES: [&str; 7] = [
        "container_t",
        "container_init_t",
        "container_kvm_t",
        "container_file_t",
        "spc_t",
        "svirt_lxc_net_t",
        "svirt_sandbox_file_t",
    ];
    let is_default = |label: &str| label.split(':').nth(2).is_some_and(|kind| DEFAULT_TYPES.contains(&kind));
    label.is_some_and(|label| !label.is_empty() && !is_default(label))
}

/// Which namespace of one type a spec asks for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Namespace<'a> {
    /// The spec does not list the type, so the container would stay in the host's namespace.
    Host,
    /// The container gets a new namespace.
    New,
    /// The container joins the namespace at this path.
    Join(&'a Path),
}

pub(super) fn namespace(spec: &Spec, kind: LinuxNamespaceType) -> Namespace<'_> {
    let mut listed = spec.linux().iter().flat_map(Linux::namespaces).flatten();
    let Some(namespace) = listed.find(|namespace| namespace.typ() == kind) else { return Namespace::Host };
    match namespace.path() {
        Some(path) if !path.as_os_str().is_empty() => Namespace::Join(path),
        _ => Namespace::New,
    }
}

pub(super) fn linux(spec: &Spec) -> Result<&Linux> {
    spec.linux().as_ref().ok_or_else(|| Error::invalid("the spec is not for Linux"))
}

pub(super) fn annotation<'a>(spec: &'a Spec, key: &str) -> Option<&'a str> {
    spec.annotations().as_ref()?.get(key).map(String::as_str)
}

pub(super) fn device_rules(linux: &Linux) -> &[LinuxDeviceCgroup] {
    linux.resources().as_ref().and_then(|resources| resources.devices().as_deref()).unwrap_or_default()
}

/// Returns whether the container is privileged. A spec has no field for that, but allows all devices if it is.
pub(super) fn is_privileged(linux: &Linux) -> bool {
    devices::allows_all_devices(device_rules(linux))
}
