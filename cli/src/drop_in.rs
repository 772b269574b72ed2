//! The text of Smolder's drop-in for containerd's configuration, and checks of whether it is in effect.
//!
//! containerd merges a drop-in's tables but replaces its lists. Smolder has to add to two lists, so the drop-in
//! repeats what the operator has in them. Every `Table` here is a configuration as `containerd config dump` gives it.

use std::path::Path;

use smolder_config::Config;
use smolder_config::names::{RUNTIME, SNAPSHOTTER};
use smolder_firecracker::Version;
use toml::{Table, Value, toml};

const DIFF_PLUGIN: &str = "io.containerd.service.v1.diff-service";
const TRANSFER_PLUGIN: &str = "io.containerd.transfer.v1.local";
const CRI_IMAGES_PLUGIN: &str = "io.containerd.cri.v1.images";
const DIFFER: &str = "smolder-diff";

/// The first containerd that can report a second snapshotter's path. In earlier ones, an entry in
/// `runtime_platforms` overwrites the path of the default snapshotter.
pub const MIN_VERSION_FOR_KUBERNETES: Version = Version(2, 0, 2);

/// Returns the drop-in for a containerd whose configuration without it is `operator`. `schema` is the `version` in
/// containerd's main file.
pub fn render(operator: &Table, schema: Option<i64>, containerd: Version, config: &Config) -> String {
    let socket = config.socket().display().to_string();
    let root = config.root.display().to_string();
    let mut drop_in = toml! {
        [proxy_plugins.smolder]
        type = "snapshot"
        address = (socket.clone())
        exports = { root = root }

        // An unpack entry that names no differ takes any differ for its platform, so this one is for no real platform.
        [proxy_plugins.smolder-diff]
        type = "diff"
        address = socket
        platform = "linux/smolder"
    };

    let mut plugins = Table::new();
    plugins.insert(DIFF_PLUGIN.into(), toml! { default = (differs(operator)) }.into());
    plugins.insert(
        TRANSFER_PLUGIN.into(),
        toml! { unpack_config = (unpack_config(operator, containerd)) }.into(),
    );
    let cri = if schema >= Some(3) { "io.containerd.cri.v1.runtime" } else { "io.containerd.grpc.v1.cri" };
    plugins.insert(cri.into(), runtime_handler().into());
    if containerd >= MIN_VERSION_FOR_KUBERNETES {
        plugins.insert(CRI_IMAGES_PLUGIN.into(), runtime_platform().into());
    }
    drop_in.insert("plugins".into(), plugins.into());
    // containerd refuses a drop-in of a later version than the file that imports it.
    drop_in.extend(schema.map(|version| ("version".to_owned(), version.into())));
    format!(
        "# Written by `smolder install`. The two lists repeat yours, which they replace: after you change\n\
         # the diff service's `default` or any `unpack_config`, run `smolder install` again.\n{drop_in}"
    )
}

/// Returns the operator's differs, with Smolder's in front.
fn differs(operator: &Table) -> Vec<Value> {
    let mut differs = plugin_list(operator, DIFF_PLUGIN, "default");
    differs.retain(|name| name.as_str() != Some(DIFFER));
    differs.insert(0, DIFFER.into());
    differs
}

/// Returns the transfer service's unpack entries, with one for Smolder at the end.
fn unpack_config(operator: &Table, containerd: Version) -> Vec<Value> {
    let mut entries = plugin_list(operator, TRANSFER_PLUGIN, "unpack_config");
    // Any entry replaces containerd's built-in ones, which the dump does not show.
    if entries.is_empty() {
        entries.push(toml! { platform = "linux/amd64" snapshotter = "overlayfs" differ = "walking" }.into());
        if containerd >= Version(2, 3, 0) {
            let erofs = toml! { platform = "linux(+erofs)/amd64" snapshotter = "erofs" differ = "erofs" optional = true };
            entries.push(erofs.into());
        }
    }
    entries.retain(|entry| string(entry, "snapshotter") != Some(SNAPSHOTTER));
    entries.push(toml! { platform = "linux/amd64" snapshotter = SNAPSHOTTER differ = DIFFER }.into());
    entries
}

/// Returns the `smolder` handler that a RuntimeClass names. A privileged container gets the guest's devices.
fn runtime_handler() -> Table {
    toml! {
        [containerd.runtimes.smolder]
        runtime_type = RUNTIME
        snapshotter = SNAPSHOTTER
        pod_annotations = ["smolder.*"]
        privileged_without_host_devices = true
        privileged_without_host_devices_all_devices_allowed = true
    }
}

/// Returns the entry that makes CRI tell kubelet where Smolder's snapshots are stored.
///
/// CRI reads a snapshotter's `root` export only for the default snapshotter and for those in `runtime_platforms`.
/// Without the path, kubelet's statistics fail for the whole node, which stops its eviction manager. The entry
/// applies to the `smolder` handler alone, and version 2 of the schema accepts it too.
fn runtime_platform() -> Table {
    toml! {
        [runtime_platforms.smolder]
        platform = "linux/amd64"
        snapshotter = SNAPSHOTTER
    }
}

/// Whether a configuration sends Smolder's snapshots and layers to the snapshotter's socket.
pub fn is_in_effect(effective: &Table, config: &Config) -> bool {
    let address = |name| string(effective.get("proxy_plugins")?.get(name)?, "address").map(Path::new);
    let differs = plugin_list(effective, DIFF_PLUGIN, "default");
    let unpack_config = plugin_list(effective, TRANSFER_PLUGIN, "unpack_config");
    [SNAPSHOTTER, DIFFER].into_iter().all(|name| address(name) == Some(&config.socket()))
        && differs.first().and_then(Value::as_str) == Some(DIFFER)
        && unpack_config.iter().any(|entry| string(entry, "differ") == Some(DIFFER))
}

/// Whether a configuration has what [`runtime_platform`] adds, or has no CRI and so serves no kubelet.
pub fn reports_image_filesystem(effective: &Table) -> bool {
    let Some(images) = plugin(effective, CRI_IMAGES_PLUGIN) else { return true };
    let root = || effective.get("proxy_plugins")?.get(SNAPSHOTTER)?.get("exports")?.get("root");
    let platforms = images.get("runtime_platforms").and_then(Value::as_table);
    let mut entries = platforms.into_iter().flat_map(Table::values);
    root().is_some() && entries.any(|entry| string(entry, "snapshotter") == Some(SNAPSHOTTER))
}

fn plugin<'a>(configuration: &'a Table, name: &str) -> Option<&'a Value> {
    configuration.get("plugins")?.get(name)
}

fn plugin_list(configuration: &Table, name: &str, key: &str) -> Vec<Value> {
    plugin(configuration, name).and_then(|plugin| plugin.get(key)?.as_array().cloned()).unwrap_or_default()
}

fn string<'a>(table: &'a Value, key: &str) -> Option<&'a str> {
    table.get(key)?.as_str()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(operator: &Table, schema: i64, containerd: Version) -> Table {
        render(operator, Some(schema), containerd, &Config::default()).parse().unwrap()
    }

    #[test]
    fn cri_learns_the_snapshotters_path_for_the_smolder_handler_alone() {
        for schema in [2, 3] {
            let drop_in = rendered(&Table::new(), schema, Version(2, 3, 0));
            assert!(is_in_effect(&drop_in, &Config::default()) && reports_image_filesystem(&drop_in));
            assert_eq!(drop_in["plugins"][CRI_IMAGES_PLUGIN], runtime_platform().into());
        }
    }

    #[test]
    fn a_containerd_that_would_lose_its_default_path_gets_no_entry() {
        assert!(plugin(&rendered(&Table::new(), 3, Version(2, 0, 1)), CRI_IMAGES_PLUGIN).is_none());
    }

    #[test]
    fn a_configuration_without_the_entry_is_noticed() {
        let mut effective = rendered(&Table::new(), 3, Version(2, 3, 0));
        effective["plugins"][CRI_IMAGES_PLUGIN] = toml! { snapshotter = "overlayfs" }.into();
        assert!(!reports_image_filesystem(&effective));
    }

    #[test]
    fn the_operators_differs_follow_smolders() {
        let operator = toml! {
            [plugins."io.containerd.service.v1.diff-service"]
            default = ["walking", "smolder-diff"]
        };
        assert_eq!(differs(&operator), [DIFFER, "walking"].map(Value::from));
    }
}
