//! The guest's initramfs: the agent as `/init`, its libraries, and the kernel's modules.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// Equal inputs give equal bytes. Nothing is compressed: that would only slow the boot.
pub fn build(agent: &Path, modules: &[(String, Vec<u8>)]) -> Result<Vec<u8>> {
    let mut files = vec![(PathBuf::from("init"), fs::read(agent)?)];
    // It fails on an agent that is linked statically, which needs none.
    let libraries = Command::new("ldd").arg(agent).output().context("cannot run ldd")?.stdout;
    for library in
        String::from_utf8_lossy(&libraries).split_whitespace().filter_map(|word| word.strip_prefix('/'))
    {
        files.push((library.into(), fs::read(Path::new("/").join(library))?));
    }
    for (order, (name, bytes)) in modules.iter().enumerate() {
        files.push((format!("modules/{order:02}-{name}.ko").into(), bytes.clone()));
    }

    let mut folders: BTreeSet<_> = files.iter().flat_map(|(path, _)| path.ancestors().skip(1)).collect();
    folders.remove(Path::new(""));
    folders.insert(Path::new("modules"));
    let folders = folders.into_iter().map(|path| (path, 0o040_755, &[][..]));
    let mut archive = Vec::new();
    for (path, mode, bytes) in folders.chain(files.iter().map(|(path, bytes)| (&**path, 0o100_755, &**bytes)))
    {
        let mut entry = cpio::NewcBuilder::new(&path.to_string_lossy())
            .mode(mode)
            .write(&mut archive, bytes.len().try_into()?);
        entry.write_all(bytes)?;
        entry.finish()?;
    }
    Ok(cpio::newc::trailer(archive)?)
}
