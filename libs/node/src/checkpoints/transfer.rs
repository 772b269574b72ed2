//! Exports a checkpoint to one archive, and imports an archive on another host.
//!
//! Both report their progress to a callback, as the bytes done and the bytes in all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use smolder_containerd::{Client, Mount};
use smolder_rootfs::{HostRoot, Images};
use smolder_store::layout::snapshot;
use smolder_vm_snapshot::{Checkpoint, Image, Name, archive, random_id};

use super::store::{Store, namespace_of};
use crate::error::{Error, Result, require_root};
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
    source: File,
    name: Option<&str>,
    any_kernel: bool,
    progress: impl FnMut(u64, u64),
) -> Result<String> {
    require_root()?;
    import_from(namespace, archive::Reader::open(source)?, name, any_kernel, async { Ok(()) }, progress).await
}

/// Does [`import`] for a reader that has its header. `fetch_rest` runs once the header is known to fit this host.
pub(super) async fn import_from(
    namespace: &Namespace<'_>,
    mut reader: archive::Reader<impl Read>,
    name: Option<&str>,
    any_kernel: bool,
    fetch_rest: impl Future<Output = io::Result<()>>,
    progress: impl FnMut(u64, u64),
) -> Result<String> {
    let config = namespace.config();
    let Store { checkpoints, containerd, .. } = Store::open(config, namespace.name().as_str())?;
    if name.is_none() && reader.header.name.is_empty() {
        return Err(Error::InvalidArgument("the exported checkpoint has no name, so give it one".into()));
    }
    let name = Name::within(None, name.unwrap_or(&reader.header.name))?;
    checkpoints.check_free(&name)?;

    let image = reader.header.record.image.clone();
    let chain = &image.chain;
    let containerd = containerd.with_snapshotter(image.snapshotter());
    // No collection can remove a converted image while the cache is open.
    let cache = Images::open(config)?;
    let disk = if chain.is_empty() {
        let is_name = !image.disk.is_empty() && image.disk.bytes().all(|byte| byte.is_ascii_hexdigit());
        Some(cache.disk(&image.disk)).filter(|disk| is_name && disk.exists())
    } else {
        containerd.under_lease(&random_id(), async |leased| find_disk(leased, &image, &cache).await).await??
    };
    let mismatches = reader.header.mismatches(config, disk.as_deref(), any_kernel)?;
    if !mismatches.is_empty() {
        return Err(Error::FailedPrecondition(mismatches.join("; ")));
    }
    let disk = disk.expect("a missing disk is a mismatch");

    let record = &mut reader.header.record;
    let target =
        if chain.is_empty() { None } else { containerd.image_target(&record.image.reference).await? };
    record.image.disk = disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into();
    record.image.target = target.clone();
    record.origin.is_unnamed = false;

    let mut temporary = checkpoints.create_temporary()?;
    checkpoints.check_quota(&temporary, reader.header.page_bytes)?;
    fetch_rest.await?;
    reader.unpack(&temporary, config, &disk, progress)?;
    let _lock = checkpoints.lock()?;
    if !chain.is_empty() {
        containerd.lease_image(chain, target.as_deref()).await?;
    }
    checkpoints.commit(&mut temporary, &name)?;
    Ok(name.to_string())
}

/// Returns the disk of `image`, or `None` if this host lacks the image.
///
/// The disk is made for an image's first container, so this prepares a containerd snapshot and removes it.
async fn find_disk(containerd: &Client, image: &Image, cache: &Images) -> Result<Option<PathBuf>> {
    if containerd.snapshot_parent(&image.chain).await?.is_none() {
        return Ok(None);
    }
    let key = format!("smolder-import-{}", random_id());
    let mounts = containerd.prepare_snapshot(&key, &image.chain).await?;
    let disk = if image.snapshotter.is_some() { convert(mounts, cache).map(Some) } else { own_disk(&mounts) };
    containerd.remove_snapshot(&key).await?;
    Ok(disk?)
}

fn own_disk(mounts: &[Mount]) -> io::Result<Option<PathBuf>> {
    let mut options = mounts.iter().flat_map(|mount| &mount.options);
    let lower = options.find_map(|option| option.strip_prefix("lowerdir="));
    lower.map(|lower| fs::canonicalize(Path::new(lower).with_file_name(snapshot::DISK))).transpose()
}

fn convert(mounts: Vec<Mount>, cache: &Images) -> io::Result<PathBuf> {
    let mounts = mounts.into_iter().map(|Mount { r#type, source, target, options }| smolder_rootfs::Mount {
        kind: r#type,
        source,
        target,
        options,
    });
    let root = HostRoot::of_mounts(&mounts.collect::<Vec<_>>())?;
    Ok(cache.disk(&cache.convert(&root, false)?))
}
