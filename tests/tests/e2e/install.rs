//! `smolder install`, `uninstall` and `doctor`.

use serde_json::Value;
use smolder_tests::host::{Undo, await_snapshotter};
use smolder_tests::image::{Image, Layer};
use smolder_tests::layers::{archive, entry};
use smolder_tests::*;

const SMOLDER: &str = "/opt/lab/package/smolder";
const INSTALL: &str = "/opt/lab/package/smolder install --kernel-root / --firecracker /opt/lab/firecracker";

/// A containerd configuration with an operator's own settings and comments.
const OPERATOR_CONFIG: &str = r#"# Ours.
version = 2

[plugins."io.containerd.transfer.v1.local"]
  max_concurrent_downloads = 7 # Why not.

[[plugins."io.containerd.transfer.v1.local".unpack_config]]
  platform = "linux/amd64"
  snapshotter = "native"

[[plugins."io.containerd.transfer.v1.local".unpack_config]]
  platform = "linux/amd64"
  snapshotter = "overlayfs"
"#;

/// Runs a `doctor --json` command, and returns the name and the text of each check that has `status`.
fn findings(command: &str, status: &str) -> Vec<(String, String)> {
    let report: Value = serde_json::from_str(&try_sh(command).stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter().filter(|check| check["status"] == status);
    let text = |check: &Value, key: &str| check[key].as_str().unwrap().to_owned();
    checks
        .map(|check| (text(check, "name"), format!("{}; {}", text(check, "detail"), text(check, "fix"))))
        .collect()
}

#[test]
fn install_keeps_the_operators_settings_and_uninstall_undoes_it() {
    tidy(|| {
        let container = Runtime::Smolder.idle("");
        try_sh("smolder uninstall").fails_with("still use the smolder snapshotter");
        drop(container);
        eventually("uninstall goes ahead", || try_sh(&format!("{SMOLDER} uninstall")).status == 0);
        let restore = Undo(format!("{SMOLDER} uninstall; rm -f /etc/containerd/config.toml; {INSTALL}"));
        assert_eq!(
            sh(
                "find /usr/local /etc/containerd /etc/systemd /run -path /run/systemd -prune -o -name '*smolder*' -print -o -name config.toml -print"
            ),
            ""
        );
        let missing: Vec<_> =
            findings(&format!("{SMOLDER} doctor --json"), "fail").into_iter().map(|(name, _)| name).collect();
        assert_eq!(
            missing,
            [
                "firecracker",
                "guest kernel",
                "initramfs",
                "guest modules",
                "shim",
                "snapshotter",
                "containerd"
            ]
        );

        std::fs::write("/etc/containerd/config.toml", OPERATOR_CONFIG).unwrap();
        sh(INSTALL);
        assert_eq!(sh(INSTALL), "nothing to do");
        assert!(sh("containerd config dump").contains("max_concurrent_downloads = 7"));
        let layer = archive(&[entry(tar::EntryType::Regular, "file", 0o644, "text")]);
        let image = Image::new(None, &[Layer::gzip(&layer)]);
        for snapshotter in ["overlayfs", "native", "smolder"] {
            image.import(snapshotter).ok();
        }
        drop(image);

        sh("smolder uninstall");
        assert_eq!(std::fs::read_to_string("/etc/containerd/config.toml").unwrap(), OPERATOR_CONFIG);
        drop(restore);
        await_snapshotter();
        assert_eq!(
            Runtime::Smolder.run("", "echo the images are still here").ok(),
            "the images are still here"
        );
    });
}

#[test]
fn doctor_names_an_unusable_kvm_and_an_old_firecracker() {
    let warnings = findings("smolder doctor --json", "warn");
    let out_of_support =
        warnings.iter().any(|(name, text)| name == "firecracker" && text.contains("out of support"));
    let minor: u32 =
        sh("/opt/lab/firecracker/firecracker --version | sed -n 1p | cut -d. -f2").parse().unwrap();
    assert_eq!(out_of_support, minor < 16, "{warnings:?}");
    sh("smolder doctor");

    for (breakage, message) in [
        ("mount --bind /dev/null /dev/kvm", "/dev/kvm is unusable"),
        (
            "sed -E 's/ (svm|vmx)//' /proc/cpuinfo > /tmp/cpuinfo; mount --bind /tmp/cpuinfo /proc/cpuinfo; rm /tmp/cpuinfo",
            "no vmx or svm",
        ),
    ] {
        let command =
            format!("unshare -m sh -c {}", shell::quote(&format!("{breakage}; smolder doctor --json")));
        let failures = findings(&command, "fail");
        assert!(
            matches!(&failures[..], [(name, text)] if name == "kvm" && text.contains(message)),
            "{failures:?}"
        );
    }
}
