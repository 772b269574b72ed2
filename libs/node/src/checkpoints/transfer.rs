//! Exports a checkpoint to one archive, and imports an archive on another host.
//!
//! Both report their progress to a callback, as the bytes done and the bytes in all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use smolder_config::Config;
use smolder_containerd::{Client, Mount};
use smolder_rootfs::{HostRoot, Images};
use smolder_store::layout::snapshot;
use smolder_vm_snapshot::archive::{self, Header};
use smolder_vm_snapshot::{Checkpoint, CheckpointStore, Image, Name, random_id};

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
    let config = namespace.config();
    let reader = archive::Reader::open(source)?;
    let name = name_for(&reader.header, name)?;
    let import = Import::check(config, namespace_of(namespace, &name), &reader.header, any_kernel).await?;
    import.checkpoints().check_free(&name)?;
    let temporary = import.create_temporary(&reader.header)?;
    reader.header.share_modules(&temporary, config)?;
    import.unpack(reader, &temporary, progress)?;
    import.commit(temporary, &name).await?;
    Ok(name.to_string())
}

/// Returns the name under which a checkpoint is kept. A pod's checkpoint stays in its Kubernetes namespace, unless `wanted` has one.
pub(super) fn name_for(header: &Header, wanted: Option<&str>) -> Result<Name> {
    if wanted.is_none() && header.name.is_empty() {
        return Err(Error::InvalidArgument("the exported checkpoint has no name, so give it one".into()));
    }
    let text = wanted.unwrap_or(&header.name);
    if !header.record.guest.is_pod() {
        return Ok(Name::within(None, text)?);
    }
    let kubernetes = Name::parse(text)?.kubernetes.or(Name::parse(&header.name)?.kubernetes);
    let kubernetes =
        kubernetes.ok_or_else(|| Error::InvalidArgument("name a pod's checkpoint NAMESPACE/NAME".into()))?;
    Ok(Name::within(Some(&kubernetes), text)?)
}

/// An import whose header fits this host.
pub(super) struct Import<'a> {
    config: &'a Config,
    store: Store,
    /// The checkpoint's image, with the names that this host has for it.
    image: Image,
    disk: PathBuf,
    /// No collection can remove a converted image while the cache is open.
    _converted: Images,
}

impl<'a> Import<'a> {
    /// Fails with each reason why this host cannot load the checkpoint.
    pub async fn check(
        config: &'a Config,
        namespace: &str,
        header: &Header,
        any_kernel: bool,
    ) -> Result<Self> {
        if header.record.guest.pod_state.is_some() {
            return Err(Error::precondition("it is a pod state, and not a checkpoint"));
        }
        let store = Store::open(config, namespace)?;
        let mut image = header.record.image.clone();
        let containerd = store.containerd.with_snapshotter(image.snapshotter());
        let converted = Images::open(config)?;
        let disk = if image.chain.is_empty() {
            let is_name = !image.disk.is_empty() && image.disk.bytes().all(|byte| byte.is_ascii_hexdigit());
            Some(converted.disk(&image.disk)).filter(|disk| is_name && disk.exists())
        } else {
            containerd
                .under_lease(&random_id(), async |leased| find_disk(leased, &image, &converted).await)
                .await??
        };
        let mismatches = header.mismatches(config, disk.as_deref(), any_kernel)?;
        if !mismatches.is_empty() {
            return Err(Error::FailedPrecondition(mismatches.join("; ")));
        }
        let disk = disk.expect("a missing disk is a mismatch");
        image.target =
            if image.chain.is_empty() { None } else { containerd.image_target(&image.reference).await? };
        image.disk = disk.parent().and_then(Path::file_name).unwrap_or_default().to_string_lossy().into();
        Ok(Self { config, store, image, disk, _converted: converted })
    }

    pub fn checkpoints(&self) -> &CheckpointStore {
        &self.store.checkpoints
    }

    /// Creates the checkpoint's directory in the store, unless the checkpoint would exceed the quota.
    pub fn create_temporary(&self, header: &Header) -> io::Result<Checkpoint> {
        let temporary = self.checkpoints().create_temporary()?;
        self.checkpoints().check_quota(&temporary, header.page_bytes).map(|()| temporary)
    }

    pub fn unpack(
        &self,
        mut reader: archive::Reader<impl Read>,
        temporary: &Checkpoint,
        progress: impl FnMut(u64, u64),
    ) -> io::Result<()> {
        reader.header.record.image = self.image.clone();
        reader.header.record.origin.is_unnamed = false;
        reader.unpack(temporary, self.config, Some(&self.disk), progress)
    }

    /// Keeps the image, and gives the unpacked checkpoint its name.
    pub async fn commit(&self, mut temporary: Checkpoint, name: &Name) -> Result<()> {
        let Image { chain, target, .. } = &self.image;
        let _lock = self.checkpoints().lock()?;
        if !chain.is_empty() {
            let containerd = self.store.containerd.with_snapshotter(self.image.snapshotter());
            containerd.lease_image(chain, target.as_deref()).await?;
        }
        Ok(self.checkpoints().commit(&mut temporary, name)?)
    }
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
