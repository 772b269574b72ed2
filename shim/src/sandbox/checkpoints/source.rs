//! A checkpoint that a sandbox is to go on from, and whether it fits. Nothing here changes the sandbox.

use std::io;

use smolder_vm_snapshot::{Checkpoint, Manifest, Record};

use crate::error::{Error, Result, blocking, printable};
use crate::sandbox::container::Container;
use crate::sandbox::owner::Sandbox;

/// It is loadable, and cannot be forgotten until this is dropped.
pub struct Source {
    /// Empty for one that containerd has brought.
    pub name: String,
    pub checkpoint: Checkpoint,
    pub record: Record,
    pub manifest: Manifest,
}

impl Source {
    /// Blocks.
    pub fn load(name: String, checkpoint: Checkpoint) -> io::Result<Self> {
        let (record, manifest) = (checkpoint.record()?, checkpoint.files.manifest()?);
        manifest.check_host()?;
        checkpoint.make_loadable()?;
        Ok(Self { name, checkpoint, record, manifest })
    }

    /// Its record may have been imported, and so is escaped like a guest's words.
    pub fn misfit(&self, cause: impl std::fmt::Display) -> Error {
        let name = if self.name.is_empty() { String::new() } else { format!(" {}", self.name) };
        Error::Invalid(printable(&format!("the checkpoint{name} does not fit this container: {cause}")))
    }
}

impl Sandbox {
    pub async fn open_checkpoint(&self, text: &str) -> Result<Source> {
        let (shelf, name) = (self.shelf(), self.checkpoint_name(text)?);
        let opened = blocking(move || {
            let loaded = Source::load(name.to_string(), shelf.open(&name)?);
            loaded.map_err(|error| io::Error::other(format!("cannot use the checkpoint {name}: {error}")))
        });
        opened.await.map_err(Error::Store)
    }

    /// For a checkpoint of another container.
    pub(super) fn check_fit(&self, source: &Source, subject: &Container) -> Result<()> {
        let Record { image, guest, metadata: heritage, .. } = &source.record;
        if guest.pod_container.is_some() != self.is_pod {
            return Err(source.misfit("a pod's checkpoints are for pods, and only those are"));
        }
        if image.disk != subject.image.disk {
            return Err(source.misfit(format_args!("it is of another image, {:.200?}", image.reference)));
        }
        let misfits = heritage.security.incompatibilities(&self.granted(subject));
        if !misfits.is_empty() {
            return Err(source.misfit(misfits.join("; ")));
        }
        self.own_shares(&heritage.bind_mounts).map(drop).map_err(|error| source.misfit(error))
    }
}
