//! Builds the guest's initramfs, which holds the guest agent as `/init`, its libraries, and the kernel's modules.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

const DIRECTORY_MODE: u32 = 0o040_755;
const FILE_MODE: u32 = 0o100_755;

/// Returns the cpio archive. Equal inputs give equal bytes. Nothing is compressed, which would only slow the boot.
pub fn build(agent: &Path, modules: &[(String, Vec<u8>)]) -> Result<Vec<u8>> {
    let mut files = vec![(PathBuf::from("init"), fs::read(agent)?)];
    files.extend(shared_libraries(agent)?);
    for (order, (name, bytes)) in modules.iter().enumerate() {
        files.push((format!("modules/{order:02}-{name}.ko").into(), bytes.clone()));
    }
    let mut directories: BTreeSet<_> = files.iter().flat_map(|(path, _)| path.ancestors().skip(1)).collect();
    directories.remove(Path::new(""));
    directories.insert(Path::new("modules"));

    let mut archive = Vec::new();
    for directory in directories {
        append(&mut archive, directory, DIRECTORY_MODE, &[])?;
    }
    for (path, bytes) in &files {
        append(&mut archive, path, FILE_MODE, bytes)?;
    }
    Ok(cpio::newc::trailer(archive)?)
}

/// Returns the libraries that a program loads, each with its path in the archive.
pub fn shared_libraries(program: &Path) -> Result<Vec<(PathBuf, Vec<u8>)>> {
    // The exit status is ignored, because ldd fails on a statically linked program, which needs no libraries.
    let listing = Command::new("ldd").arg(program).output().context("cannot run ldd")?.stdout;
    let mut libraries = Vec::new();
    for word in String::from_utf8_lossy(&listing).split_whitespace() {
        if let Some(relative) = word.strip_prefix('/') {
            libraries.push((relative.into(), fs::read(word)?));
        }
    }
    Ok(libraries)
}

fn append(archive: &mut Vec<u8>, path: &Path, mode: u32, bytes: &[u8]) -> Result<()> {
    let mut entry =
        cpio::NewcBuilder::new(&path.to_string_lossy()).mode(mode).write(archive, bytes.len().try_into()?);
    entry.write_all(bytes)?;
    entry.finish()?;
    Ok(())
}
