//! The text of Smolder's drop-in for containerd's configuration, and checks of whether it is in effect.
//!
//! containerd merges a drop-in's tables but replaces its lists. Smolder has to add to two lists, so the drop-in
//! repeats what the operator has in them. Every `Table` here is a configuration as `containerd config dump` gives it.

use std::path::Path;

use smolder_config::Config;
use smolder_config::names::{RUNTIME, SNAPSHOTTER};
use smolder_firecracker::Version;
use toml::{Table, Value, toml};

use crate::installation::Installation;

const DIFF_PLUGIN: &str = "io.containerd.service.v1.diff-service";
const TRANSFER_PLUGIN: &str = "io.containerd.transfer.v1.local";
const CRI_IMAGES_PLUGIN: &str = "io.containerd.cri.v1.images";
const CRI_RUNTIME_PLUGIN: &str = "io.containerd.cri.v1.runtime";
const DIFFER: &str = "smolder-diff";

/// The first containerd that can report a second snapshotter's path. In earlier ones, an entry in
/// `runtime_platforms` overwrites the path of the default snapshotter.
pub const MIN_VERSION_FOR_KUBERNETES: Version = Version(2, 0, 2);

/// Returns the drop-in for a containerd whose configuration without it is `operator`. `schema` is the `version` in
/// containerd's main file.
pub fn render(
    operator: &Table,
    schema: Option<i64>,
    containerd: Version,
    installation: &Installation,
) -> String {
    let socket = installation.config.socket().display().to_string();
    let differ_socket = installation.differ_socket().display().to_string();
    let root = installation.config.root.display().to_string();
    let mut drop_in = toml! {
        [proxy_plugins.smolder]
        type = "snapshot"
        address = socket
        exports = { root = root }

        // An unpack entry that names no differ takes any differ for its platform, so this one is for no real platform.
        [proxy_plugins.smolder-diff]
        type = "diff"
        address = differ_socket
        platform = "linux/smolder"
    };

    let mut plugins = Table::new();
    plugins.insert(DIFF_PLUGIN.into(), toml! { default = (differs(operator)) }.into());
    plugins.insert(
        TRANSFER_PLUGIN.into(),
        toml! { unpack_config = (unpack_config(operator, containerd)) }.into(),
    );
    let cri = if schema >= Some(3) { CRI_RUNTIME_PLUGIN } else { "io.containerd.grpc.v1.cri" };
    plugins.insert(cri.into(), runtime_handler(operator, installation).into());
    if containerd >= MIN_VERSION_FOR_KUBERNETES {
        plugins.insert(CRI_IMAGES_PLUGIN.into(), runtime_platform(operator).into());
    }
    drop_in.insert("plugins".into(), plugins.into());
    // containerd refuses a drop-in of a later version than the file that imports it.
    drop_in.extend(schema.map(|version| ("version".to_owned(), version.into())));
    format!(
        "# Written by `smolder install`. The two lists repeat yours, which they replace: after you change\n\
         # the diff service's `default`, any `unpack_config` or `discard_unpacked_layers`, run `smolder install` again.\n{drop_in}"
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
fn runtime_handler(operator: &Table, installation: &Installation) -> Table {
    let mut handler = toml! {
        runtime_type = RUNTIME
        pod_annotations = ["smolder.*"]
        privileged_without_host_devices = true
        privileged_without_host_devices_all_devices_allowed = true
    };
    if !discards_layers(operator) {
        handler.insert("snapshotter".into(), SNAPSHOTTER.into());
    }
    if let Some(shim) = installation.unusual_shim() {
        handler.insert("runtime_path".into(), shim.display().to_string().into());
    }
    // The node's own handler may start from another spec than containerd's. On EKS, that spec has the resource limits.
    let default_name = cri_containerd(operator).and_then(|cri| string(cri, "default_runtime_name"));
    let base_spec = default_name.and_then(|name| string(handler_of(operator, name)?, "base_runtime_spec"));
    if let Some(path) = base_spec.filter(|path| !path.is_empty()) {
        handler.insert("base_runtime_spec".into(), path.into());
    }
    toml! { containerd.runtimes.smolder = handler }
}

/// Returns the entry that makes CRI tell kubelet where Smolder's snapshots are stored.
///
/// CRI reads a snapshotter's `root` export only for the default snapshotter and for those in `runtime_platforms`.
/// Without the path, kubelet's statistics fail for the whole node, which stops its eviction manager. Version 2 of the
/// schema accepts the entry too.
fn runtime_platform(operator: &Table) -> Table {
    // An entry also chooses the snapshotter for its handler's pulls. If the handler is to use the default snapshotter, the
    // entry gets an unused name. The entry then only tells kubelet the snapshotter's path, for pods that already use it.
    let name = if discards_layers(operator) { "smolder-snapshots" } else { "smolder" };
    let entry = toml! { platform = "linux/amd64" snapshotter = SNAPSHOTTER };
    toml! { runtime_platforms = (Table::from_iter([(name.into(), entry.into())])) }
}

/// Whether CRI deletes an image's layers once it has unpacked them for the default snapshotter. They cannot then be
/// unpacked again for Smolder's.
fn discards_layers(configuration: &Table) -> bool {
    let setting =
        plugin(configuration, CRI_IMAGES_PLUGIN).and_then(|images| images.get("discard_unpacked_layers"));
    setting.and_then(Value::as_bool) == Some(true)
}

/// Whether a configuration has pods use Smolder's snapshotter, although it discards the layers that they would need.
pub fn starves_snapshotter(effective: &Table) -> bool {
    let snapshotter = handler_of(effective, "smolder").and_then(|handler| string(handler, "snapshotter"));
    discards_layers(effective) && snapshotter == Some(SNAPSHOTTER)
}

/// Whether a configuration sends Smolder's snapshots and layers to the snapshotter.
pub fn is_in_effect(effective: &Table, config: &Config) -> bool {
    let differs = plugin_list(effective, DIFF_PLUGIN, "default");
    let unpack_config = plugin_list(effective, TRANSFER_PLUGIN, "unpack_config");
    proxy_address(effective, SNAPSHOTTER) == Some(&config.socket())
        && (uses_diff_proxy(effective, config) || proxy_address(effective, DIFFER) == Some(&config.socket()))
        && differs.first().and_then(Value::as_str) == Some(DIFFER)
        && unpack_config.iter().any(|entry| string(entry, "differ") == Some(DIFFER))
}

pub fn uses_diff_proxy(effective: &Table, config: &Config) -> bool {
    proxy_address(effective, DIFFER) == Some(&config.diff_proxy_socket())
}

/// Whether a configuration has what [`runtime_platform`] adds, or has no CRI and so serves no kubelet.
pub fn reports_image_filesystem(effective: &Table) -> bool {
    let Some(images) = plugin(effective, CRI_IMAGES_PLUGIN) else { return true };
    let root = || effective.get("proxy_plugins")?.get(SNAPSHOTTER)?.get("exports")?.get("root");
    let platforms = images.get("runtime_platforms").and_then(Value::as_table);
    let mut entries = platforms.into_iter().flat_map(Table::values);
    root().is_some() && entries.any(|entry| string(entry, "snapshotter") == Some(SNAPSHOTTER))
}

/// Returns the directory in which containerd looks for programs and libraries that were added to it.
pub fn opt_dir(effective: &Table) -> Option<&str> {
    string(plugin(effective, "io.containerd.internal.v1.opt")?, "path")
}

/// Returns the directory that has the configuration of the pods' network.
pub fn cni_dir(effective: &Table) -> Option<&str> {
    string(plugin(effective, CRI_RUNTIME_PLUGIN)?.get("cni")?, "conf_dir")
}

fn proxy_address<'a>(configuration: &'a Table, name: &str) -> Option<&'a Path> {
    string(configuration.get("proxy_plugins")?.get(name)?, "address").map(Path::new)
}

fn cri_containerd(configuration: &Table) -> Option<&Value> {
    plugin(configuration, CRI_RUNTIME_PLUGIN)?.get("containerd")
}

fn handler_of<'a>(configuration: &'a Table, name: &str) -> Option<&'a Value> {
    cri_containerd(configuration)?.get("runtimes")?.get(name)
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
        let installation =
            Installation { config: Config::default(), prefix: "/usr/local".into(), has_diff_proxy: true };
        render(operator, Some(schema), containerd, &installation).parse().unwrap()
    }

    #[test]
    fn cri_learns_the_snapshotters_path_for_the_smolder_handler_alone() {
        for schema in [2, 3] {
            let drop_in = rendered(&Table::new(), schema, Version(2, 3, 0));
            assert!(is_in_effect(&drop_in, &Config::default()) && reports_image_filesystem(&drop_in));
            assert_eq!(drop_in["plugins"][CRI_IMAGES_PLUGIN], runtime_platform(&Table::new()).into());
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
    fn a_node_that_discards_layers_keeps_its_snapshotter_and_its_base_spec() {
        let operator = toml! {
            [plugins."io.containerd.cri.v1.images"]
            discard_unpacked_layers = true
            [plugins."io.containerd.cri.v1.runtime".containerd]
            default_runtime_name = "runc"
            runtimes.runc.base_runtime_spec = "/base.json"
        };
        let drop_in = rendered(&operator, 3, Version(2, 3, 0));
        let handler = handler_of(&drop_in, "smolder").unwrap();
        assert_eq!(
            (string(handler, "snapshotter"), string(handler, "base_runtime_spec")),
            (None, Some("/base.json"))
        );
        assert!(drop_in["plugins"][CRI_IMAGES_PLUGIN]["runtime_platforms"].get("smolder").is_none());
        assert!(reports_image_filesystem(&drop_in));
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
