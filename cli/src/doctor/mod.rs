//! `smolder doctor`: changes nothing, and fails if anything stops Smolder from running here.

mod host;
mod installation;

use std::fmt::Display;
use std::process::ExitCode;

use serde::Serialize;
use smolder_config::Config;

use crate::containerd::Containerd;
use crate::output::tell;

#[derive(Serialize)]
struct Check {
    name: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Serialize)]
struct Finding {
    status: Status,
    detail: String,
    fix: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    Warn,
    Fail,
}

fn ok(detail: impl Display) -> Finding {
    Finding { status: Status::Ok, detail: detail.to_string(), fix: None }
}

fn warn(detail: impl Display, fix: impl Display) -> Finding {
    Finding { status: Status::Warn, ..fail(detail, fix) }
}

fn fail(detail: impl Display, fix: impl Display) -> Finding {
    Finding { status: Status::Fail, detail: format!("{detail:#}"), fix: Some(fix.to_string()) }
}

pub fn run(containerd: &Containerd, json: bool) -> ExitCode {
    let (configuration, config) = match Config::load() {
        Ok(config) => (ok("valid"), config),
        Err(error) => (fail(error, "correct it; the checks below assume the defaults"), Config::default()),
    };
    let checks = [
        ("configuration", configuration),
        ("user", host::user()),
        ("host kernel", host::kernel()),
        ("cgroups", host::cgroups()),
        ("erofs", host::filesystem("erofs")),
        ("overlayfs", host::filesystem("overlay")),
        ("fuse", host::filesystem("fuse")),
        ("networking", host::networking()),
        ("kvm", host::kvm()),
        ("storage", host::storage(&config.root)),
        ("firecracker", installation::firecracker(&config.paths)),
        ("guest kernel", installation::file(&config.paths.kernel, b"\x7fELF", "an uncompressed ELF kernel")),
        ("initramfs", installation::file(&config.paths.initramfs, b"070701", "a cpio archive")),
        ("mkfs.ext4", installation::mkfs()),
        ("shim", installation::shim()),
        ("snapshotter", installation::snapshotter(&config)),
        ("containerd", installation::containerd(containerd, &config)),
    ]
    .map(|(name, finding)| Check { name, finding });

    let healthy = checks.iter().all(|check| check.finding.status != Status::Fail);
    if json {
        tell(serde_json::json!({"healthy": healthy, "checks": checks}));
    } else {
        for Check { name, finding } in &checks {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warn => "WARN",
                Status::Fail => "FAIL",
            };
            tell(format!("{status:<5} {name:<14} {}", finding.detail));
            finding.fix.iter().for_each(|fix| tell(format!("{:<20} fix: {fix}", "")));
        }
    }
    ExitCode::from(u8::from(!healthy))
}
