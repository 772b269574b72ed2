//! Volumes: durable ext4 disks, each used by one sandbox at a time.

use std::os::unix::fs::MetadataExt;

use serde::Serialize;
use smolder_config::{Size, StorageName};
use smolder_store::{Listed, Volumes};

use crate::error::{Context, Result};
use crate::namespace::Namespace;
use crate::sandbox::State;
use crate::warning::Listing;

/// A volume as it is listed.
#[derive(Debug, Serialize)]
pub struct VolumeInfo {
    /// The volume's name.
    pub name: String,
    /// The size that a guest sees.
    pub bytes: u64,
    /// The space that the volume takes on the host.
    pub host_bytes: u64,
    /// When the volume was created.
    pub created_unix_millis: u64,
    /// The ID of the sandbox that uses the volume.
    pub sandbox: Option<String>,
}

fn store(namespace: &Namespace) -> Volumes {
    Volumes::new(namespace.config(), namespace.name().as_str())
}

/// Creates an empty volume.
pub fn create(namespace: &Namespace, name: &StorageName, size: Size) -> Result<()> {
    Ok(store(namespace).create(name, size)?)
}

/// Removes a volume that is not in use, with all its data.
pub fn remove(namespace: &Namespace, name: &StorageName) -> Result<()> {
    Ok(store(namespace).remove(name)?)
}

/// Lists the namespace's volumes.
pub fn list(namespace: &Namespace) -> Result<Listing<VolumeInfo>> {
    let volumes = store(namespace)
        .list(|volume| Ok((volume.status()?, volume.created_unix_millis(), volume.holder()?)))?;
    Ok(Listing::new(volumes.into_iter().map(|Listed { name, found }| {
        let info = found.map(|(metadata, created_unix_millis, sandbox)| VolumeInfo {
            name: name.to_string(),
            bytes: metadata.len(),
            host_bytes: metadata.blocks() * 512,
            created_unix_millis,
            sandbox,
        });
        (name, info)
    })))
}

/// Makes a volume larger. A running sandbox sees the new size at once, and a sleeping one when it wakes.
pub async fn grow(namespace: &Namespace<'_>, name: &StorageName, size: Size) -> Result<()> {
    let holder = {
        let volume = store(namespace).open(name)?;
        volume.grow(size)?;
        volume.holder()?
    };
    if let Some(id) = holder
        && namespace.describe(&id).await.is_ok_and(|sandbox| sandbox.state == State::Running)
    {
        let refresh = async { namespace.connect(&id).await?.refresh_volume_sizes().await };
        refresh
            .await
            .context(format!("the volume has grown, but {id} will see that only at its next wake"))?;
    }
    Ok(())
}
