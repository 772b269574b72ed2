//! `smolder export` and `import`.

use std::fs::{self, File};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use smolder_containerd::Client;
use smolder_store::layout::snapshot;
use smolder_vm_snapshot::{Name, archive, random_id};

use super::Store;
use crate::sandboxes::{Place, show};

/// A terminal has one line that is written over. Anything else gets a line for each quarter.
fn progress(verb: &'static str) -> impl FnMut(u64, u64) {
    let (is_terminal, mut shown) = (io::stderr().is_terminal(), None);
    move |done, all| {
        let percent = done * 100 / all.max(1);
        let step = if is_terminal { percent } else { percent / 25 };
        if shown.replace(step) != Some(step) {
            let (start, end) =
                if is_terminal { ("\r", if percent == 100 { "\n" } else { "" }) } else { ("", "\n") };
            let _ = write!(io::stderr(), "{start}{verb} {percent}% of {}{end}", show::bytes(all));
        }
    }
}

/// The file appears only when it is whole, and only its owner can read it: it holds the guest's memory.
pub fn export(at: &Place, typed: &str, file: &Path) -> Result<()> {
    let (store, name) = Store::holding(at, typed)?;
    let checkpoint = store.shelf.open(&name)?;
    let write =
        |to: &mut dyn Write| archive::write(checkpoint, typed, BufWriter::new(to), progress("exported"));
    let written = || {
        if file == Path::new("-") {
            ensure!(!io::stdout().is_terminal(), "stdout is a terminal");
            return Ok(write(&mut io::stdout().lock())?);
        }
        // A rename would put a file in the place of a device or a FIFO.
        if file.metadata().is_ok_and(|status| !status.is_file()) {
            return Ok(write(&mut File::options().write(true).open(file)?)?);
        }
        let mut draft = tempfile::NamedTempFile::new_in(std::path::absolute(file)?.with_file_name(""))?;
        write(draft.as_file_mut()).and_then(|()| draft.as_file().sync_all())?;
        Ok(draft.persist(file).map(drop)?)
    };
    written().with_context(|| format!("cannot export {name} to {}", file.display()))
}

/// The disk of the image with these layers, which the snapshotter makes for its first container.
async fn find_disk(containerd: &Client, chain: &str) -> Result<Option<PathBuf>> {
    if chain.is_empty() || containerd.snapshot_parent(chain).await?.is_none() {
        return Ok(None);
    }
    let key = format!("smolder-import-{}", random_id());
    let mounts = containerd.prepare_snapshot(&key, chain).await?;
    let lower =
        mounts.iter().flat_map(|mount| &mount.options).find_map(|option| option.strip_prefix("lowerdir="));
    let disk =
        lower.map(|lower| fs::canonicalize(Path::new(lower).with_file_name(snapshot::DISK))).transpose();
    containerd.remove_snapshot(&key).await?;
    Ok(disk?)
}

pub async fn import(at: &Place<'_>, file: &Path, typed: Option<&str>, any_kernel: bool) -> Result<Name> {
    let Store { shelf, containerd } = Store::of(at, at.namespace.as_str())?;
    let from: Box<dyn Read> =
        if file == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(file)?) };
    let mut reader = archive::Reader::open(from)?;
    ensure!(typed.is_some() || !reader.header.name.is_empty(), "it has no name; give it one");
    let name = Name::within(None, typed.unwrap_or(&reader.header.name))?;
    shelf.check_free(&name)?;

    let chain = reader.header.record.image.chain.clone();
    let disk = containerd.under_lease(&random_id(), async |leased| find_disk(leased, &chain).await).await??;
    let mismatches = reader.header.mismatches(at.config, disk.as_deref(), any_kernel)?;
    ensure!(mismatches.is_empty(), "{}", mismatches.join("; "));
    let disk = disk.expect("its lack is a mismatch");
    let record = &mut reader.header.record;
    let target = containerd.image_target(&record.image.reference).await?;
    let disk_name = disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into();
    (record.image.disk, record.image.target, record.origin.is_unnamed) = (disk_name, target.clone(), false);

    let mut draft = shelf.create_temporary()?;
    shelf.check_quota(&draft, reader.header.page_bytes)?;
    reader.unpack(&draft, at.config, &disk, progress("imported"))?;
    let _lock = shelf.lock()?;
    containerd.lease_image(&chain, target.as_deref()).await?;
    shelf.commit(&mut draft, &name)?;
    Ok(name)
}
