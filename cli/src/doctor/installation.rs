//! What `smolder install` puts in place.

use std::fs::File;
use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use smolder_config::{Config, Paths};
use smolder_firecracker::Version;

use super::{Finding, fail, ok, warn};
use crate::containerd::Containerd;
use crate::install::{OLDEST_SUPPORTED, PINNED};
use crate::system::{self, SHIM};

const INSTALL: &str = "sudo smolder install";

pub fn firecracker(paths: &Paths) -> Finding {
    match (Version::of(&paths.firecracker), Version::of(&paths.jailer)) {
        (Err(error), _) | (_, Err(error)) => fail(error, INSTALL),
        (Ok(version), Ok(jailer)) if version != jailer => {
            fail(format!("{version}, but the jailer is {jailer}"), INSTALL)
        }
        (Ok(version), _) if version < OLDEST_SUPPORTED => warn(
            format!("{version} is out of support and gets no security fixes"),
            format!("{INSTALL}, without --firecracker, installs {PINNED}"),
        ),
        (Ok(version), _) => ok(version),
    }
}

pub fn file(path: &Path, magic: &[u8], kind: &str) -> Finding {
    let mut start = vec![0; magic.len()];
    match File::open(path).and_then(|mut file| file.read_exact(&mut start)) {
        Err(error) => fail(format!("cannot read {}: {error}", path.display()), INSTALL),
        Ok(()) if start != magic => fail(format!("{} is not {kind}", path.display()), INSTALL),
        Ok(()) => ok(path.display()),
    }
}

pub fn mkfs() -> Finding {
    match system::output(smolder_store::disk::mkfs().arg("-V")) {
        Ok(_) => ok("installed"),
        Err(_) => warn("volumes and uppers on disk cannot be made without it", "install e2fsprogs"),
    }
}

pub fn shim() -> Finding {
    match system::output(Command::new(SHIM).arg("--version")) {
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

pub fn containerd(containerd: &Containerd, config: &Config) -> Finding {
    let version = match Containerd::version() {
        Ok(version) => version,
        Err(error) => return fail(error, "install containerd 2.0 or later"),
    };
    match containerd.is_configured(config) {
        Err(error) => return fail(error, "correct containerd's configuration"),
        Ok(false) => {
            return fail("its configuration does not name Smolder's snapshotter and differ", INSTALL);
        }
        Ok(true) => {}
    }
    if containerd.reports_image_filesystem().is_ok_and(|reports| !reports) {
        let detail = "CRI's runtime_platforms lacks Smolder, so a Smolder pod breaks kubelet's statistics and eviction";
        return fail(detail, INSTALL);
    }
    if let Err(error) = UnixStream::connect(&config.containerd_address) {
        let detail = format!("nothing answers on {}: {error}", config.containerd_address.display());
        return fail(detail, "sudo systemctl start containerd, or set containerd_address");
    }
    let mut ctr = Command::new("ctr");
    match system::output(ctr.arg("--address").arg(&config.containerd_address).args([
        "plugins",
        "ls",
        "-q",
        "id==smolder",
    ])) {
        Err(error) => warn(error, "install ctr, so that this can check the running containerd"),
        Ok(listed) if listed.trim().is_empty() => {
            fail("it has not loaded its configuration", "sudo systemctl restart containerd")
        }
        Ok(_) => ok(format!("{version}, with Smolder's snapshotter and differ")),
    }
}
