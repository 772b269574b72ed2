//! Checks that containerd runs, and that its configuration suits Smolder.

use std::os::unix::net::UnixStream;

use smolder_config::Config;
use smolder_firecracker::Version;
use toml::Table;

use super::finding::{Finding, fail, ok, warn};
use super::installation::INSTALL;
use crate::containerd_config::ContainerdConfig;
use crate::containerd_layout::{Layout, Manager};
use crate::drop_in::{self, MIN_VERSION_FOR_KUBERNETES};
use crate::system;

pub fn check(containerd: &ContainerdConfig, effective: &anyhow::Result<Table>, config: &Config) -> Finding {
    let layout = &containerd.layout;
    let (version, effective) = match (containerd.version(), effective) {
        (Ok(version), Ok(effective)) => (version, effective),
        (Err(error), _) => return fail(error, "install containerd 2.0 or later"),
        (_, Err(error)) => return fail(error, "correct containerd's configuration"),
    };
    if let Err(error) = UnixStream::connect(&config.containerd_address) {
        let detail = format!("nothing answers on {}: {error}", config.containerd_address.display());
        return fail(detail, format!("sudo systemctl start {}, or set containerd_address", layout.unit));
    }
    if layout.manager == Manager::Docker {
        return ok(format!("{version}, which Docker runs"));
    }
    let problem = configuration_failure(effective, version, config)
        .or_else(|| plugin_problem(layout, config))
        .or_else(|| drawback(effective, version, config));
    problem.unwrap_or_else(|| ok(format!("{version}, with Smolder's snapshotter and differ")))
}

/// Checks containerd's configuration on disk.
fn configuration_failure(effective: &Table, version: Version, config: &Config) -> Option<Finding> {
    let detail = if !drop_in::is_in_effect(effective, config) {
        "its configuration does not name Smolder's snapshotter and differ"
    } else if version >= MIN_VERSION_FOR_KUBERNETES && !drop_in::reports_image_filesystem(effective) {
        "CRI's runtime_platforms lacks Smolder, so a Smolder pod breaks kubelet's statistics and eviction"
    } else if drop_in::starves_snapshotter(effective) {
        "discard_unpacked_layers was turned on after Smolder was installed, so pods with new images cannot start"
    } else if drop_in::uses_diff_proxy(effective, config)
        && UnixStream::connect(config.diff_proxy_socket()).is_err()
    {
        "smolder-diff.socket is not listening, so pulls and commits fail for every snapshotter"
    } else {
        return None;
    };
    Some(fail(detail, INSTALL))
}

/// Checks that the running containerd has loaded Smolder's snapshotter.
fn plugin_problem(layout: &Layout, config: &Config) -> Option<Finding> {
    let mut ctr = layout.command("ctr");
    match system::run(ctr.arg("--address").arg(&config.containerd_address).args([
        "plugins",
        "ls",
        "-q",
        "id==smolder",
    ])) {
        Err(error) => Some(warn(error, "install ctr, so that this can check the running containerd")),
        Ok(plugins) if plugins.trim().is_empty() => Some(fail(
            "it has not loaded its configuration",
            format!("sudo systemctl restart {}", layout.unit),
        )),
        Ok(_) => None,
    }
}

fn drawback(effective: &Table, version: Version, config: &Config) -> Option<Finding> {
    if version < MIN_VERSION_FOR_KUBERNETES {
        return Some(warn(
            format!("with {version}, a Smolder pod breaks kubelet's statistics and eviction"),
            format!(
                "for Kubernetes, install containerd {MIN_VERSION_FOR_KUBERNETES} or later, and then {INSTALL}"
            ),
        ));
    }
    (!drop_in::uses_diff_proxy(effective, config)).then(|| {
        warn(
            "while smolder-snapshotter is stopped, some pulls and commits fail for other snapshotters too",
            format!("{INSTALL}, without --files-only"),
        )
    })
}
