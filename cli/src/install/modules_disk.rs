//! Builds the disk from which a guest loads its kernel's modules. The disk has what `/lib/modules` has on a host.

use std::fs;
use std::io::{Read, Seek};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use smolder_erofs::Limits;
use walkdir::WalkDir;

use crate::system;

/// The links to the kernel's headers, and the kernel itself, which a guest has no use for.
const SKIPPED: [&str; 3] = ["build", "source", "vmlinuz"];

/// Returns the EROFS image of the modules in `directory`. Equal inputs give equal bytes.
///
/// `prepare_module` turns the contents of a module's file into the form that the guest's kernel can load.
pub fn build(
    directory: &Path,
    release: &str,
    prepare_module: impl Fn(Vec<u8>) -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let work = tempfile::tempdir()?;
    let directory = if directory.join("modules.dep").exists() {
        directory.to_owned()
    } else {
        index_modules(directory, release, work.path()).context("cannot index its modules; install kmod")?
    };

    let mut archive = tar::Builder::new(Vec::new());
    let walk = WalkDir::new(&directory).follow_links(true).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| !SKIPPED.iter().any(|&name| entry.path() == directory.join(name)))
    {
        // A link that leads nowhere is no module.
        let Some(entry) = entry.ok().filter(|entry| entry.file_type().is_file()) else { continue };
        let mut bytes = fs::read(entry.path())?;
        if entry.file_name().to_string_lossy().contains(".ko") {
            bytes =
                prepare_module(bytes).with_context(|| format!("cannot read {}", entry.path().display()))?;
        }
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_size(bytes.len() as u64);
        let path = Path::new(release).join(entry.path().strip_prefix(&directory)?);
        archive.append_data(&mut header, path, &bytes[..])?;
    }

    let mut disk = tempfile::tempfile_in(work.path())?;
    let limits = Limits { layer_bytes: u64::MAX, entries: u32::MAX };
    smolder_erofs::blob_from_tar(&archive.into_inner()?[..], &disk, limits)?;
    let mut bytes = Vec::new();
    disk.rewind()?;
    disk.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Runs `depmod` for a package that is only unpacked, and returns a directory under `work` that has both the modules and
/// their lists. The package's own directory is not changed.
fn index_modules(directory: &Path, release: &str, work: &Path) -> Result<PathBuf> {
    let indexed = work.join("lib/modules").join(release);
    fs::create_dir_all(&indexed)?;
    // Some builds of depmod look in /usr/lib/modules.
    symlink(".", work.join("usr"))?;
    for entry in fs::read_dir(directory.canonicalize()?)? {
        let entry = entry?;
        symlink(entry.path(), indexed.join(entry.file_name()))?;
    }
    system::run(Command::new("depmod").arg("--basedir").arg(work).arg(release))?;
    ensure!(indexed.join("modules.dep").metadata()?.len() > 0, "depmod has found none");
    Ok(indexed)
}
