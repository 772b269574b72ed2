//! `smolder doctor`. It changes nothing, and fails if anything stops Smolder from running on this host.

mod finding;
mod host;
mod installation;

use std::process::ExitCode;

use serde::Serialize;
use smolder_config::Config;

use self::finding::{Finding, Status, fail, ok};
use crate::containerd_config::ContainerdConfig;
use crate::output::{Output, try_println};

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

pub fn run(containerd: &ContainerdConfig, output: Output) -> ExitCode {
    let checks = run_checks(containerd);
    let healthy = checks.iter().all(|check| check.finding.status != Status::Fail);
    if output.is_json() {
        try_println(serde_json::json!({"healthy": healthy, "checks": checks}));
    } else {
        checks.iter().for_each(print_check);
    }
    if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_checks(containerd: &ContainerdConfig) -> Vec<Check> {
    let (configuration, config) = match Config::load() {
        Ok(config) => (ok("valid"), config),
        Err(error) => (fail(error, "correct it; the checks below assume the defaults"), Config::default()),
    };
    let findings = [
        ("configuration", configuration),
        ("user", host::user()),
        ("host kernel", host::kernel()),
        ("cgroups", host::cgroups()),
        ("erofs", host::filesystem("erofs")),
        ("overlayfs", host::filesystem("overlay")),
        ("fuse", host::filesystem("fuse")),
        ("networking", host::networking()),
        ("kvm", host::kvm()),
        ("clock", host::clock()),
        ("storage", host::storage(&config.root)),
        ("firecracker", installation::firecracker(&config.paths)),
        ("guest kernel", installation::file(&config.paths.kernel, b"\x7fELF", "an uncompressed ELF kernel")),
        ("initramfs", installation::file(&config.paths.initramfs, b"070701", "a cpio archive")),
        ("guest modules", installation::modules(&config.paths.modules)),
        ("mkfs.ext4", installation::mkfs()),
        ("shim", installation::shim()),
        ("snapshotter", installation::snapshotter(&config)),
        ("shutdown", installation::shutdown_unit()),
        ("containerd", installation::containerd(containerd, &config)),
    ];
    findings.into_iter().map(|(name, finding)| Check { name, finding }).collect()
}

fn print_check(Check { name, finding }: &Check) {
    let status = match finding.status {
        Status::Ok => "ok",
        Status::Warn => "WARN",
        Status::Fail => "FAIL",
    };
    try_println(format!("{status:<5} {name:<14} {}", finding.detail));
    if let Some(fix) = &finding.fix {
        try_println(format!("{:<20} fix: {fix}", ""));
    }
}
