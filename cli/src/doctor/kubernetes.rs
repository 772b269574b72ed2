//! Checks what matters only on a node of a cluster.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use smolder_config::Config;
use smolder_store::backing::BackingFile;
use toml::{Table, Value};

use super::finding::{Finding, ok, warn};
use crate::drop_in;

const KUBELET_ROOT: &str = "/var/lib/kubelet";

pub fn is_node() -> bool {
    Path::new(KUBELET_ROOT).exists()
}

/// Looks for CNI plugins that do some of their work where a guest's traffic does not pass.
pub fn network(effective: &Table) -> Finding {
    let files = drop_in::cni_dir(effective).into_iter().flat_map(fs::read_dir).flatten().flatten();
    let configuration: String = files.filter_map(|file| fs::read_to_string(file.path()).ok()).collect();
    let has_plugin = |name: &&str| configuration.contains(&format!("\"{name}\""));
    if let Some(mesh) = ["istio-cni", "linkerd-cni"].into_iter().find(has_plugin) {
        return warn(
            format!("a guest would bypass the rules of {mesh}, so Smolder refuses the pods of that mesh"),
            "have the mesh use an init container, or keep Smolder's pods out of it",
        );
    }
    if has_plugin(&"cilium-cni") {
        return warn(
            "where Cilium replaces kube-proxy, its defaults leave Smolder's pods without Services",
            "set socketLB.hostNamespaceOnly=true, and leave bpf.datapathMode at veth",
        );
    }
    ok("no plugin that is known to conflict")
}

/// Kubelet watches only its own filesystem and that of containerd's images.
pub fn storage(effective: &Table, config: &Config) -> Finding {
    let device = |path: &Path| path.metadata().ok().map(|metadata| metadata.dev());
    let mut watched = effective.get("root").and_then(Value::as_str).into_iter().chain([KUBELET_ROOT]);
    let root = config.root.display();
    let backing_file = BackingFile::open(&config.root, &config.state).ok().flatten();
    let root_device = backing_file.map_or_else(|| device(&config.root), |file| file.host_device().ok());
    if watched.any(|path| device(path.as_ref()) == root_device) {
        return ok(format!("kubelet watches the filesystem of {root}"));
    }
    warn(
        format!("kubelet removes no images and evicts no pods when {root} fills up"),
        "watch its free space yourself, or put it on the filesystem of containerd's root",
    )
}
