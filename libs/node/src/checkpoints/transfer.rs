//! Exports a checkpoint to one archive, and imports an archive on another host.
//!
//! Both report their progress to a callback, as the bytes done and the bytes in all.

use std::fs::{self, File};
use std::io::{BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use smolder_containerd::Client;
use smolder_store::layout::snapshot;
use smolder_vm_snapshot::{Checkpoint, Name, archive, random_id};

use super::store::{Store, namespace_of};
use crate::error::{Error, Result};
use crate::namespace::Namespace;

/// A checkpoint that is open for export.
pub struct Export {
    checkpoint: Checkpoint,
    name: Name,
}

impl Export {
    /// Opens the checkpoint with this name.
    pub fn open(namespace: &Namespace, name: &str) -> Result<Self> {
        let name = Name::parse(name)?;
        let store = Store::open(namespace.config(), namespace_of(namespace, &name))?;
        Ok(Self { checkpoint: store.checkpoints.open(&name)?, name })
    }

    /// Writes the archive to a stream.
    pub fn write(self, writer: impl Write, progress: impl FnMut(u64, u64)) -> Result<()> {
        Ok(archive::write(self.checkpoint, &self.name.to_string(), BufWriter::new(writer), progress)?)
    }

    /// Writes the archive to a file, which appears only when it is complete. Only its owner can read the file,
    /// because it holds the guest's memory.
    pub fn write_file(self, path: &Path, progress: impl FnMut(u64, u64)) -> Result<()> {
        // A rename would replace a device or a FIFO with a regular file.
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return self.write(File::options().write(true).open(path)?, progress);
        }
        // Other users may be able to write in this directory. `AtomicFile` is for Smolder's own directories,
        // whereas this temporary file is created exclusively, with a random name and mode 0600.
        let temporary = tempfile::NamedTempFile::new_in(std::path::absolute(path)?.with_file_name(""))?;
        self.write(temporary.as_file(), progress)?;
        temporary.as_file().sync_all()?;
        temporary.persist(path).map_err(|failure| failure.error)?;
        Ok(())
    }
}

/// Checks an archive against this host, keeps its checkpoint, and returns the checkpoint's name.
///
/// With no `name`, the checkpoint keeps the name that it was exported under. `any_kernel` accepts an archive
/// that was made under another series of host kernel.
pub async fn import(
    namespace: &Namespace<'_>,
    source: impl Read,
    name: Option<&str>,
    any_kernel: bool,
    progress: impl FnMut(u64, u64),
) -> Result<String> {
    let config = namespace.config();
    let Store { checkpoints, containerd } = Store::open(config, namespace.name().as_str())?;
    let mut reader = archive::Reader::open(source)?;
    if name.is_none() && reader.header.name.is_empty() {
        return Err(Error::InvalidArgument("the exported checkpoint has no name, so give it one".into()));
    }
    let name = Name::within(None, name.unwrap_or(&reader.header.name))?;
    checkpoints.check_free(&name)?;

    let chain = reader.header.record.image.chain.clone();
    let disk = containerd.under_lease(&random_id(), async |leased| find_disk(leased, &chain).await).await??;
    let mismatches = reader.header.mismatches(config, disk.as_deref(), any_kernel)?;
    if !mismatches.is_empty() {
        return Err(Error::FailedPrecondition(mismatches.join("; ")));
    }
    let disk = disk.expect("a missing disk is a mismatch");

    let record = &mut reader.header.record;
    let target = containerd.image_target(&record.image.reference).await?;
    record.image.disk = disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into();
    record.image.target = target.clone();
    record.origin.is_unnamed = false;

    let mut temporary = checkpoints.create_temporary()?;
    checkpoints.check_quota(&temporary, reader.header.page_bytes)?;
    reader.unpack(&temporary, config, &disk, progress)?;
    let _lock = checkpoints.lock()?;
    containerd.lease_image(&chain, target.as_deref()).await?;
    checkpoints.commit(&mut temporary, &name)?;
    Ok(name.to_string())
}

/// Returns the disk of the image with these layers, or `None` if this host lacks the image.
///
/// The snapshotter makes the disk for an image's first container, so this prepares a containerd snapshot and
/// removes it.
async fn find_disk(containerd: &Client, chain: &str) -> Result<Option<PathBuf>> {
    if chain.is_empty() || containerd.snapshot_parent(chain).await?.is_none() {
        return Ok(None);
    }
    let key = format!("smolder-import-{}", random_id());
    let mounts = containerd.prepare_snapshot(&key, chain).await?;
    let mut options = mounts.iter().flat_map(|mount| &mount.options);
    let lower = options.find_map(|option| option.strip_prefix("lowerdir="));
    let disk = lower.map(|lower| fs::canonicalize(Path::new(lower).with_file_name(snapshot::DISK)));
    containerd.remove_snapshot(&key).await?;
    Ok(disk.transpose()?)
}
