//! Firecracker and its jailer: the project's own release, or the operator's copies.

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};
use smolder_firecracker::Version;

use crate::system;

pub const PINNED: Version = Version(1, 17, 0);
const PINNED_SHA256: &str = "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558";
/// Firecracker's maintainers patch its last two minor releases.
pub const OLDEST_SUPPORTED: Version = Version(PINNED.0, PINNED.1 - 1, 0);

const NAMES: [&str; 2] = ["firecracker", "jailer"];

/// The two programs, in that order.
pub fn obtain(source: Option<&Path>) -> Result<[Vec<u8>; 2]> {
    let read = |path: &Path| fs::read(path).with_context(|| format!("cannot read {}", path.display()));
    match source {
        Some(folder) if folder.is_dir() => {
            let [firecracker, jailer] = NAMES.map(|name| folder.join(name));
            let versions = (Version::of(&firecracker)?, Version::of(&jailer)?);
            ensure!(
                versions.0 == versions.1,
                "firecracker is {} but its jailer is {}",
                versions.0,
                versions.1
            );
            Ok([read(&firecracker)?, read(&jailer)?])
        }
        Some(archive) => unpack(&read(archive)?, PINNED_SHA256),
        None => {
            let url = format!(
                "https://github.com/firecracker-microvm/firecracker/releases/download/v{PINNED}/firecracker-v{PINNED}-x86_64.tgz"
            );
            eprintln!("Downloading Firecracker {PINNED}");
            let archive = tempfile::NamedTempFile::new()?;
            system::output(Command::new("curl").args(["-fsSL", &url, "-o"]).arg(archive.path()))
                .with_context(|| {
                    format!("cannot download {url}; fetch it yourself and pass it as --firecracker")
                })?;
            unpack(&read(archive.path())?, PINNED_SHA256)
        }
    }
}

fn unpack(archive: &[u8], sha256: &str) -> Result<[Vec<u8>; 2]> {
    let actual = hex::encode(Sha256::digest(archive));
    ensure!(
        actual == sha256,
        "the archive is not Firecracker {PINNED}: its SHA-256 is {actual}, not {sha256}"
    );
    let mut programs = [Vec::new(), Vec::new()];
    for entry in tar::Archive::new(flate2::read::GzDecoder::new(archive)).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if let Some(index) = NAMES.iter().position(|name| path.ends_with(format!("{name}-v{PINNED}-x86_64")))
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
        assert!(recipe.contains(&format!("/v{PINNED}/firecracker-v{PINNED}-x86_64.tgz")));
    }

    #[test]
    fn the_two_programs_come_out_of_an_archive_only_if_its_checksum_holds() {
        let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
        for (name, suffix) in [("jailer", ""), ("firecracker", ".debug"), ("firecracker", "")] {
            let (mut header, text) = (tar::Header::new_gnu(), format!("{name}{suffix}"));
            header.set_size(text.len() as u64);
            let path = format!("release-v{PINNED}-x86_64/{name}-v{PINNED}-x86_64{suffix}");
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
