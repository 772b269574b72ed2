//! Opens a checkpoint for a guest to be restored from. Nothing here changes the sandbox.

use std::fmt::Display;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use smolder_vm_snapshot::{Checkpoint, Manifest, Record, archive};

use super::resources::SandboxSpec;
use crate::error::{Context, Error, Result};
use crate::task::blocking;
use crate::text::printable;
use crate::vm::SpillFile;

/// The name of the archive in the directory that containerd gives for a task's checkpoint.
pub const ARCHIVE: &str = "checkpoint.smolder";

/// A checkpoint that can be loaded. It cannot be removed until this is dropped, but others can use it meanwhile.
pub(crate) struct CheckpointSource {
    /// This is empty for a checkpoint that containerd passed to Create.
    pub(super) name: String,
    pub(super) checkpoint: Checkpoint,
    pub(super) record: Record,
    pub(super) manifest: Manifest,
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
            reader.unpack(&checkpoint, &config, &image_disk, |_, _| {})?;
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
        let name = if self.name.is_empty() { String::new() } else { format!(" {}", self.name) };
        Error::Invalid(printable(&format!("the checkpoint{name} does not fit this container: {cause}")))
    }

    fn load(name: String, checkpoint: Checkpoint) -> io::Result<Self> {
        let record = checkpoint.record()?;
        let manifest = checkpoint.files.manifest()?;
        manifest.check_host()?;
        checkpoint.make_loadable()?;
        Ok(Self { name, checkpoint, record, manifest })
    }
}
