//! Obtains Firecracker and its jailer, from their upstream release or from the operator's copies.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};
use smolder_firecracker::Version;

use crate::system::{self, read};

/// The release that `install` downloads.
pub const PINNED_VERSION: Version = Version(1, 17, 0);
const PINNED_SHA256: &str = "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558";
/// The oldest release that gets security fixes. Firecracker's maintainers patch the last two minor releases.
pub const MIN_SUPPORTED_VERSION: Version = Version(PINNED_VERSION.0, PINNED_VERSION.1 - 1, 0);

const NAMES: [&str; 2] = ["firecracker", "jailer"];

/// Returns the bytes of `firecracker` and of `jailer`. `source` is a directory or the pinned release's archive.
pub fn obtain(source: Option<&Path>) -> Result<[Vec<u8>; 2]> {
    match source {
        Some(directory) if directory.is_dir() => read_directory(directory),
        Some(archive) => unpack(&read(archive)?, PINNED_SHA256),
        None => unpack(&download()?, PINNED_SHA256),
    }
}

fn read_directory(directory: &Path) -> Result<[Vec<u8>; 2]> {
    let [firecracker, jailer] = NAMES.map(|name| directory.join(name));
    let version = Version::of(&firecracker)?;
    let jailer_version = Version::of(&jailer)?;
    ensure!(version == jailer_version, "firecracker is {version} but its jailer is {jailer_version}");
    if let Some(fault) = version.known_fault() {
        bail!("Firecracker {version} cannot be used: {fault}");
    }
    Ok([read(&firecracker)?, read(&jailer)?])
}

fn download() -> Result<Vec<u8>> {
    let url = format!(
        "https://github.com/firecracker-microvm/firecracker/releases/download/v{PINNED_VERSION}/firecracker-v{PINNED_VERSION}-x86_64.tgz"
    );
    eprintln!("Downloading Firecracker {PINNED_VERSION}");
    system::download(&url).context("fetch Firecracker yourself, and pass it as --firecracker")
}

/// Extracts the two programs from a release's archive, which must have this checksum.
fn unpack(archive: &[u8], sha256: &str) -> Result<[Vec<u8>; 2]> {
    let actual = hex::encode(Sha256::digest(archive));
    ensure!(
        actual == sha256,
        "the archive is not Firecracker {PINNED_VERSION}: its SHA-256 is {actual}, not {sha256}"
    );
    let mut programs = [Vec::new(), Vec::new()];
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(index) =
            NAMES.iter().position(|name| path.ends_with(format!("{name}-v{PINNED_VERSION}-x86_64")))
        {
            entry.read_to_end(&mut programs[index])?;
        }
    }
    ensure!(programs.iter().all(|program| !program.is_empty()), "the archive lacks firecracker or jailer");
    Ok(programs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_installers_image_has_the_pinned_release() {
        let recipe = include_str!("../../../deploy/installer/Containerfile");
        assert!(recipe.contains(&format!("/v{PINNED_VERSION}/firecracker-v{PINNED_VERSION}-x86_64.tgz")));
    }

    #[test]
    fn the_two_programs_come_out_of_an_archive_only_if_its_checksum_holds() {
        let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for (name, suffix) in [("jailer", ""), ("firecracker", ".debug"), ("firecracker", "")] {
            let text = format!("{name}{suffix}");
            let mut header = tar::Header::new_gnu();
            header.set_size(text.len() as u64);
            let path = format!("release-v{PINNED_VERSION}-x86_64/{name}-v{PINNED_VERSION}-x86_64{suffix}");
            builder.append_data(&mut header, path, text.as_bytes()).unwrap();
        }
        let archive = builder.into_inner().unwrap().finish().unwrap();
        assert_eq!(
            unpack(&archive, &hex::encode(Sha256::digest(&archive))).unwrap(),
            NAMES.map(str::as_bytes)
        );
        assert!(unpack(&archive, PINNED_SHA256).unwrap_err().to_string().contains("its SHA-256 is"));
    }
}
