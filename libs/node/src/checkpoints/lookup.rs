//! Reads what checkpoints say of themselves, without measuring their files.

use std::io::ErrorKind;

use smolder_config::VmSize;
use smolder_vm_snapshot::{CheckpointStore, Image, Name, Origin};

use crate::error::Result;
use crate::namespace::Namespace;

/// What a clone must have in common with its checkpoint.
pub struct Requirements {
    /// The image.
    pub image: Image,
    /// The size of the guest and of its upper.
    pub size: VmSize,
}

/// Returns the name and the origin of each checkpoint of the namespace, oldest first. An unreadable one has a blank origin.
pub fn origins(namespace: &Namespace) -> Result<Vec<(String, Origin)>> {
    let listed = store(namespace).list()?.into_iter();
    Ok(listed.map(|(name, record)| (name.to_string(), record.unwrap_or_default().origin)).collect())
}

/// Returns `None` if `name` is not that of a checkpoint in the namespace.
pub fn requirements(namespace: &Namespace, name: &str) -> Result<Option<Requirements>> {
    let Ok(name) = Name::within(None, name) else { return Ok(None) };
    let checkpoint = match store(namespace).open(&name) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        opened => opened?,
    };
    let record = checkpoint.record()?;
    let size = record.vm_size(&checkpoint.files.manifest()?);
    Ok(Some(Requirements { image: record.image, size }))
}

fn store(namespace: &Namespace) -> CheckpointStore {
    CheckpointStore::new(namespace.config(), namespace.name().as_str())
}
