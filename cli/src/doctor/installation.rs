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
use crate::install::{MIN_SUPPORTED_VERSION, PINNED_VERSION};
use crate::installation::{Installation, SHIM};
use crate::system;

pub const INSTALL: &str = "sudo smolder install";

pub fn firecracker(paths: &Paths) -> Finding {
    let upgrade = format!("{INSTALL}, without --firecracker, installs {PINNED_VERSION}");
    match (Version::of(&paths.firecracker), Version::of(&paths.jailer)) {
        (Err(error), _) | (_, Err(error)) => fail(error, INSTALL),
        (Ok(version), Ok(jailer)) if version != jailer => {
            fail(format!("{version}, but the jailer is {jailer}"), INSTALL)
        }
        (Ok(version), _) if let Some(fault) = version.known_fault() => {
            fail(format!("in {version}, {fault}"), upgrade)
        }
        (Ok(version), _) if version < MIN_SUPPORTED_VERSION => {
            let xss = if version.saves_xss() { "" } else { ", and its snapshots lack the register IA32_XSS" };
            warn(format!("{version} is out of support and gets no security fixes{xss}"), upgrade)
        }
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
    match system::run(smolder_store::disk::mkfs_command("mkfs.ext4").arg("-V")) {
        Ok(_) => ok("installed"),
        Err(_) => warn("volumes and uppers on disk cannot be made without it", "install e2fsprogs"),
    }
}

pub fn shim(installation: &Installation) -> Finding {
    match system::run(Command::new(installation.program(SHIM)).arg("--version")) {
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
