//! Checks what `smolder install` puts in place.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use smolder_config::names::SHUTDOWN_UNIT;
use smolder_config::{Config, Paths};
use smolder_firecracker::Version;

use super::finding::{Finding, fail, ok, warn};
use crate::containerd_config::{ContainerdConfig, containerd_version};
use crate::drop_in::{self, MIN_VERSION_FOR_KUBERNETES};
use crate::install::{MIN_SUPPORTED_VERSION, PINNED_VERSION};
use crate::system::{self, SHIM};

const INSTALL: &str = "sudo smolder install";

pub fn firecracker(paths: &Paths) -> Finding {
    match (Version::of(&paths.firecracker), Version::of(&paths.jailer)) {
        (Err(error), _) | (_, Err(error)) => fail(error, INSTALL),
        (Ok(version), Ok(jailer)) if version != jailer => {
            fail(format!("{version}, but the jailer is {jailer}"), INSTALL)
        }
        (Ok(version), _) if version < MIN_SUPPORTED_VERSION => warn(
            format!("{version} is out of support and gets no security fixes"),
            format!("{INSTALL}, without --firecracker, installs {PINNED_VERSION}"),
        ),
        (Ok(version), _) => ok(version),
    }
}

/// Checks that a file begins with `magic`. `kind` says what such a file is.
pub fn file(path: &Path, magic: &[u8], kind: &str) -> Finding {
    file_with_magic_at(path, 0, magic, kind)
}

pub fn modules(path: &Path) -> Finding {
    const EROFS_SUPERBLOCK_OFFSET: u64 = 1024;
    file_with_magic_at(path, EROFS_SUPERBLOCK_OFFSET, b"\xe2\xe1\xf5\xe0", "an EROFS image")
}

fn file_with_magic_at(path: &Path, offset: u64, magic: &[u8], kind: &str) -> Finding {
    let mut start = vec![0; magic.len()];
    match File::open(path).and_then(|file| file.read_exact_at(&mut start, offset)) {
        Err(error) => fail(format!("cannot read {}: {error}", path.display()), INSTALL),
        Ok(()) if start != magic => fail(format!("{} is not {kind}", path.display()), INSTALL),
        Ok(()) => ok(path.display()),
    }
}

pub fn mkfs() -> Finding {
    match system::run(smolder_store::disk::mkfs().arg("-V")) {
        Ok(_) => ok("installed"),
        Err(_) => warn("volumes and uppers on disk cannot be made without it", "install e2fsprogs"),
    }
}

pub fn shim() -> Finding {
    match system::run(Command::new(SHIM).arg("--version")) {
        Err(error) => fail(error, INSTALL),
        Ok(printed) if printed.split_whitespace().last() == Some(env!("CARGO_PKG_VERSION")) => {
            ok(printed.trim())
        }
        Ok(printed) => warn(format!("{} is not this program's version", printed.trim()), INSTALL),
    }
}

pub fn snapshotter(config: &Config) -> Finding {
    let socket = config.socket();
    match UnixStream::connect(&socket) {
        Ok(_) => ok(format!("listening on {}", socket.display())),
        Err(error) => fail(
            format!("nothing answers on {}: {error}", socket.display()),
            format!("sudo systemctl start smolder-snapshotter, or {INSTALL}"),
        ),
    }
}

pub fn shutdown_unit() -> Finding {
    if system::unit_is(SHUTDOWN_UNIT, "is-active") {
        return ok(format!("{SHUTDOWN_UNIT} is active"));
    }
    warn(
        format!(
            "{SHUTDOWN_UNIT} is not active, so a shutdown of the host loses what awake sandboxes have written"
        ),
        format!("{INSTALL}, or have your init system run `smolder prepare-shutdown`"),
    )
}

pub fn containerd(containerd: &ContainerdConfig, config: &Config) -> Finding {
    let version = match containerd_version() {
        Ok(version) => version,
        Err(error) => return fail(error, "install containerd 2.0 or later"),
    };
    if let Some(problem) =
        configuration_problem(containerd, version, config).or_else(|| daemon_problem(config))
    {
        return problem;
    }
    if version < MIN_VERSION_FOR_KUBERNETES {
        return warn(
            format!("with {version}, a Smolder pod breaks kubelet's statistics and eviction"),
            format!(
                "for Kubernetes, install containerd {MIN_VERSION_FOR_KUBERNETES} or later, and then {INSTALL}"
            ),
        );
    }
    ok(format!("{version}, with Smolder's snapshotter and differ"))
}

/// Checks containerd's configuration on disk.
fn configuration_problem(
    containerd: &ContainerdConfig,
    version: Version,
    config: &Config,
) -> Option<Finding> {
    let effective = match containerd.effective() {
        Ok(effective) => effective,
        Err(error) => return Some(fail(error, "correct containerd's configuration")),
    };
    if !drop_in::is_in_effect(&effective, config) {
        return Some(fail("its configuration does not name Smolder's snapshotter and differ", INSTALL));
    }
    if version >= MIN_VERSION_FOR_KUBERNETES && !drop_in::reports_image_filesystem(&effective) {
        let detail = "CRI's runtime_platforms lacks Smolder, so a Smolder pod breaks kubelet's statistics and eviction";
        return Some(fail(detail, INSTALL));
    }
    None
}

/// Checks that containerd runs, and has loaded Smolder's snapshotter.
fn daemon_problem(config: &Config) -> Option<Finding> {
    let address = &config.containerd_address;
    if let Err(error) = UnixStream::connect(address) {
        let detail = format!("nothing answers on {}: {error}", address.display());
        return Some(fail(detail, "sudo systemctl start containerd, or set containerd_address"));
    }
    match system::run(Command::new("ctr").arg("--address").arg(address).args([
        "plugins",
        "ls",
        "-q",
        "id==smolder",
    ])) {
        Err(error) => Some(warn(error, "install ctr, so that this can check the running containerd")),
        Ok(plugins) if plugins.trim().is_empty() => {
            Some(fail("it has not loaded its configuration", "sudo systemctl restart containerd"))
        }
        Ok(_) => None,
    }
}
