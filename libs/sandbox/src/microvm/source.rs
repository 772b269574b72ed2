//! Opens a checkpoint for a guest to be restored from. Nothing here changes the sandbox.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use smolder_vm_snapshot::{Checkpoint, Manifest, Record, archive};

use super::resources::SandboxSpec;
use crate::bucket::Pager;
use crate::error::{Code, Context, Error, Result};
use crate::log::Operation;
use crate::task::blocking;
use crate::text::printable;
use crate::vm::SpillFile;

/// The name of the archive in the directory that containerd gives for a task's checkpoint.
pub const ARCHIVE: &str = "checkpoint.smolder";

/// A checkpoint that can be loaded. It cannot be removed until this is dropped, but others can use it meanwhile.
pub(crate) struct CheckpointSource {
    /// This is empty for a checkpoint that containerd passed to Create, and for a pod state.
    pub(super) name: String,
    pub(super) checkpoint: Checkpoint,
    pub(super) record: Record,
    pub(super) manifest: Manifest,
    /// If this is set, `checkpoint` has no memory, and this pager serves the memory from the bucket.
    pub(super) pager: Option<Arc<Pager>>,
}

impl CheckpointSource {
    /// Opens a stored checkpoint. This waits while the checkpoint is being written or merged.
    pub(super) async fn open(spec: &SandboxSpec, name: &str) -> Result<Self> {
        let store = spec.checkpoint_store();
        let name = spec.checkpoint_name(name)?;
        let open = move || {
            let loaded = Self::load(name.to_string(), store.open(&name)?);
            loaded.map_err(|error| io::Error::other(format!("cannot use the checkpoint {name}: {error}")))
        };
        blocking(open).await.map_err(Error::Store)
    }

    /// Keeps a new clone from starting from a cached checkpoint whose name has since been pushed with other contents. Returns a warning
    /// for the clone's user if the bucket could not be asked.
    pub(super) async fn revalidate(spec: &SandboxSpec, name: &str) -> Result<Option<String>> {
        let name = spec.checkpoint_name(name)?;
        let Some(bucket) = spec.bucket.as_ref().filter(|_| spec.checkpoint_store().is_cached(&name)) else {
            return Ok(None);
        };
        let Err(error) = bucket.revalidate(name.to_string()).await else { return Ok(None) };
        // The error may name the bucket's address, so only the operator's log gets it.
        let warning = format!(
            "the bucket could not be asked for a newer checkpoint {name}, so this host's cached one is used"
        );
        tracing::warn!("{warning}: {error}");
        Ok(Some(warning))
    }

    /// Opens the checkpoint of `smolder.from`. If this host lacks it, it is paged in from the bucket under `sandbox_dir`.
    pub(super) async fn open_origin(spec: &SandboxSpec, name: &str, sandbox_dir: &Path) -> Result<Self> {
        let bucket = match (Self::open(spec, name).await, &spec.bucket) {
            (Err(absence), Some(bucket)) if absence.code() == Code::NotFound => bucket,
            (opened, _) => return opened.inspect(|source| source.checkpoint.note_use()),
        };
        let name = spec.checkpoint_name(name)?.to_string();
        let log = Operation::begin("fetch", "clone").checkpoint(&name);
        let pager = log.end(Pager::start(bucket, name.clone(), sandbox_dir).await).map_err(|cause| {
            Error::NotFound(format!(
                "the checkpoint {name} is not on this host, and cannot be fetched from the bucket: {cause}"
            ))
        })?;
        let partial = Checkpoint::take_temporary(pager.partial_checkpoint());
        let source =
            partial.and_then(|partial| Self::read(name, partial)).context("read the fetched checkpoint")?;
        Ok(Self { pager: Some(Arc::new(pager)), ..source })
    }

    /// Unpacks containerd's checkpoint in `dir` to the directory `temporary`, for the image with this disk.
    pub(super) async fn unpack(
        spec: &SandboxSpec,
        dir: &Path,
        image_disk: &Path,
        temporary: PathBuf,
    ) -> Result<Self> {
        let path = dir.join(ARCHIVE);
        let image_disk = image_disk.to_owned();
        let config = spec.config.clone();
        let unpack = move || {
            let file = File::open(&path).map_err(|error| match error.kind() {
                io::ErrorKind::NotFound => io::Error::other("Smolder did not make it"),
                _ => error,
            })?;
            let reader = archive::Reader::open(file)?;
            // Another host kernel is allowed, as it is for a suspended guest. A newer kernel is usual, and Firecracker
            // refuses a snapshot that the kernel cannot load.
            let mismatches = reader.header.mismatches(&config, Some(&image_disk), true)?;
            if !mismatches.is_empty() {
                return Err(io::Error::other(mismatches.join("; ")));
            }
            let checkpoint = Checkpoint::create_temporary(temporary)?;
            reader.unpack(&checkpoint, &config, Some(&image_disk), |_, _| {})?;
            Self::load(String::new(), checkpoint)
        };
        let unpacked =
            blocking(unpack).await.map_err(|error| io::Error::other(printable(&error.to_string())));
        unpacked.context("restore the checkpoint")
    }

    /// Makes `target` a durable copy of the checkpoint's spill file, or removes it if the checkpoint has none.
    pub(super) async fn copy_spill_file(&self, target: SpillFile) -> Result<()> {
        let source = SpillFile::of(&self.checkpoint.files);
        let copied = if source.is_used() {
            blocking(move || source.copy_to(&target).and_then(|()| target.sync())).await
        } else {
            target.remove()
        };
        copied.context("copy the checkpoint's spill file")
    }

    /// Returns the error for a checkpoint that does not fit. `cause` may quote an imported record, so it is escaped.
    pub(super) fn incompatible(&self, cause: impl Display) -> Error {
        if self.name.is_empty() && self.record.guest.pod_state.is_some() {
            return Error::Invalid(printable(&cause.to_string()));
        }
        let name = if self.name.is_empty() { String::new() } else { format!(" {}", self.name) };
        Error::Invalid(printable(&format!("the checkpoint{name} does not fit this container: {cause}")))
    }

    /// Reads a checkpoint that has its memory, and makes it loadable. This blocks.
    pub(super) fn load(name: String, checkpoint: Checkpoint) -> io::Result<Self> {
        let source = Self::read(name, checkpoint)?;
        source.checkpoint.make_loadable().map(|()| source)
    }

    fn read(name: String, checkpoint: Checkpoint) -> io::Result<Self> {
        let record = checkpoint.record()?;
        let manifest = checkpoint.files.manifest()?;
        manifest.check_host()?;
        Ok(Self { name, checkpoint, record, manifest, pager: None })
    }
}
