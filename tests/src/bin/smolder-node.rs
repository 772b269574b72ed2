//! `smolder-node` runs in the lab, and makes it a Kubernetes node until stdin ends.

use std::io::Read;

use clap::Parser;
use serde_json::json;
use smolder_tests::cri::Registry;
use smolder_tests::host::{Undo, list};
use smolder_tests::layers::entry;
use smolder_tests::sh;
use tar::EntryType::{Regular, Symlink};

#[derive(Parser)]
struct Arguments {
    /// The directory with kubelet's `kubeconfig`, `kubelet.yaml` and certificate
    dir: String,
    /// The node's name
    name: String,
    /// Uninstall Smolder, and offer its installer's image
    #[arg(long)]
    without_smolder: bool,
}

/// Adds the installer's image to the registry, with the lab's Firecracker and kernel. The layout is that of
/// `deploy/installer/Containerfile`.
fn add_installer(registry: &Registry) {
    let mut files = vec![
        entry(Regular, "opt/smolder/node.sh", 0o644, include_bytes!("../../../deploy/installer/node.sh")),
        entry(Symlink, "opt/smolder/kernel", 0o777, "/"),
        entry(Symlink, "opt/smolder/firecracker", 0o777, "/opt/lab/firecracker"),
    ];
    for path in list("/opt/lab/package").into_iter().filter(|path| path.is_file()) {
        let name = path.file_name().unwrap().to_string_lossy();
        files.push(entry(Regular, format!("opt/smolder/{name}"), 0o755, std::fs::read(&path).unwrap()));
    }
    registry.add("smolder-installer", &[env!("CARGO_PKG_VERSION")], &files, json!({}));
    // The tag `next` serves as an upgrade: each program has one more byte, and behaves as before.
    files.iter_mut().filter(|file| file.mode == 0o755).for_each(|program| program.data.push(0));
    registry.add("smolder-installer", &["next"], &files, json!({}));
}

fn main() {
    let Arguments { dir, name, without_smolder } = Arguments::parse();
    // Remove the installer of an earlier build. It has the same name, so kubelet would not pull the new one.
    sh(
        "ctr -n k8s.io images ls -q | { grep -E 'smolder-installer|discarded' || true; } | xargs -r ctr -n k8s.io images rm",
    );
    if without_smolder {
        sh("smolder uninstall");
    }
    // The installer replaces the configuration, and other suites count on the lab's.
    sh("cp /etc/smolder/config.toml /tmp/lab-config.toml");
    let _config = Undo("mv /tmp/lab-config.toml /etc/smolder/config.toml".into());
    let (registry, _registry) = Registry::start(true);
    registry.add("library/busybox", &["1.37"], &[], json!({}));
    registry.add("library/other", &["latest"], &[entry(Regular, "which", 0o644, "other")], json!({}));
    for tag in ["1", "2"] {
        registry.add("library/discarded", &[tag], &[entry(Regular, "tag", 0o644, tag)], json!({}));
    }
    registry.add(
        "library/stateful",
        &["1"],
        &[entry(Regular, "seeded/seed", 0o644, "seed")],
        json!({"Volumes": {"/seeded": {}}}),
    );
    if without_smolder {
        add_installer(&registry);
    }
    // Kubelet asks logind to delay a shutdown.
    let _logind = Undo("systemctl mask --now systemd-logind; rm -r /run/systemd/logind.conf.d".into());
    sh("mkdir -p /run/systemd/logind.conf.d; printf '[Login]\nInhibitDelayMaxSec=60\n' > /run/systemd/logind.conf.d/lab.conf
        systemctl unmask systemd-logind; systemctl start systemd-logind");
    let _kubelet = Undo(format!(
        "systemctl stop kubelet; crictl rmp -af; grep -o '/var/lib/kubelet/[^ ]*' /proc/mounts | xargs -r umount || true
        rm -rf /var/lib/kubelet /var/log/pods {dir}"
    ));
    sh(&format!(
        "systemd-run --collect -qu kubelet -p Restart=always -p RestartSec=2 -E GOGC=400 /opt/lab/kubernetes/kubelet --hostname-override {name} \
            --node-ip 10.0.2.15 --kubeconfig {dir}/kubeconfig --config {dir}/kubelet.yaml"
    ));
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}
