//! `smolder doctor`. It fails if anything stops Smolder from running on this host, and leaves the host as it was.

mod containerd;
mod finding;
mod host;
mod installation;
mod isolation;
mod kubernetes;
mod trial;

use std::process::ExitCode;

use serde::Serialize;
use smolder_config::Config;

use self::finding::{Finding, Status, fail, ok};
use crate::containerd_config::ContainerdConfig;
use crate::installation::Installation;
use crate::output::{Output, try_println};

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

pub fn run(containerd: &ContainerdConfig, starts_sandbox: bool, output: Output) -> ExitCode {
    let checks = run_checks(containerd, starts_sandbox);
    let healthy = checks.iter().all(|check| check.finding.status != Status::Fail);
    if output.is_json() {
        try_println(serde_json::json!({"healthy": healthy, "checks": checks}));
    } else {
        checks.iter().for_each(print_check);
    }
    if healthy { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Describes each thing that the machine or its kernel lacks, together with the fix.
pub fn host_failures(config: &Config) -> Vec<String> {
    let failures = check_host(config).into_iter().filter(|(_, finding)| finding.status == Status::Fail);
    failures
        .map(|(_, Finding { detail, fix, .. })| format!("{detail}: {}", fix.unwrap_or_default()))
        .collect()
}

fn check_host(config: &Config) -> Vec<(&'static str, Finding)> {
    vec![
        ("host kernel", host::kernel()),
        ("cgroups", host::cgroups()),
        ("erofs", host::erofs()),
        ("overlayfs", host::filesystem("overlay")),
        ("fuse", host::filesystem("fuse")),
        ("networking", host::networking()),
        ("kvm", host::kvm()),
        ("clock", host::clock()),
        ("storage", host::storage(config)),
    ]
}

fn run_checks(containerd: &ContainerdConfig, starts_sandbox: bool) -> Vec<Check> {
    let (configuration, config) = match Config::load() {
        Ok(config) => (ok("valid"), config),
        Err(error) => (fail(error, "correct it; the checks below assume the defaults"), Config::default()),
    };
    let installed = Installation::current(config);
    let config = &installed.config;
    let effective = containerd.effective();
    let mut findings = vec![("configuration", configuration), ("user", host::user())];
    findings.extend(check_host(config));
    findings.extend([
        ("firecracker", installation::firecracker(&config.paths)),
        ("guest kernel", installation::file(&config.paths.kernel, b"\x7fELF", "an uncompressed ELF kernel")),
        ("initramfs", installation::file(&config.paths.initramfs, b"070701", "a cpio archive")),
        ("guest modules", installation::modules(&config.paths.modules)),
        ("mkfs.ext4", installation::mkfs()),
        ("shim", installation::shim(&installed)),
        ("snapshotter", installation::snapshotter(config)),
        ("shutdown", installation::shutdown_unit()),
        ("containerd", containerd::check(containerd, &effective, config)),
        ("isolation", isolation::host("/".as_ref())),
        ("permissions", isolation::paths(config)),
    ]);
    if let Some(effective) = effective.ok().filter(|_| kubernetes::is_node()) {
        findings.push(("pod network", kubernetes::network(&effective)));
        findings.push(("pod storage", kubernetes::storage(&effective, config)));
    }
    if starts_sandbox {
        findings.push(("sandbox", trial::run(&containerd.layout, &installed)));
    }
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
