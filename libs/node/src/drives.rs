//! Drives: directories on the host that many sandboxes mount at once.

use std::path::PathBuf;
use std::str::FromStr;

use serde::Serialize;
use smolder_config::{Attachment, GIB, Size, StorageName};
use smolder_proto::control;
use smolder_store::reserve::Reserve;
use smolder_store::{Drives, Listed};

use crate::error::{Context, Error, Result};
use crate::namespace::Namespace;
use crate::node::Freshness;
use crate::sandbox::Sandbox;
use crate::warning::Listing;

const DEFAULT_SIZE: Size = Size(GIB);

/// How much a drive may hold.
#[derive(Clone, Copy)]
pub enum DriveSize {
    /// The drive is a filesystem of this size.
    Limited(Size),
    /// The drive is a plain directory.
    Unlimited,
}

impl FromStr for DriveSize {
    type Err = <Size as FromStr>::Err;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.eq_ignore_ascii_case("unlimited") {
            Ok(Self::Unlimited)
        } else {
            text.parse().map(Self::Limited)
        }
    }
}

/// A drive as it is listed.
#[derive(Debug, Serialize)]
pub struct DriveInfo {
    /// The drive's name.
    pub name: String,
    /// The directory on the host that holds the drive's files.
    pub path: PathBuf,
    /// The drive's size, if it has one.
    pub size_bytes: Option<u64>,
    /// When the drive was created.
    pub created_unix_millis: u64,
    /// The IDs of the sandboxes on this host that have the drive.
    pub sandboxes: Vec<String>,
}

fn store(namespace: &Namespace) -> Drives {
    Drives::new(namespace.config(), namespace.name().as_str())
}

/// Creates an empty drive. With no `size`, it gets the default size, unless other hosts may have the drive too.
pub fn create(namespace: &Namespace, name: &StorageName, size: Option<DriveSize>) -> Result<()> {
    let config = namespace.config();
    let size = match size {
        Some(DriveSize::Limited(size)) => Some(size),
        None if !Drives::may_be_shared(config)? => Some(DEFAULT_SIZE),
        Some(DriveSize::Unlimited) | None => None,
    };
    Ok(store(namespace).create(name, size, &Reserve::new(config))?)
}

/// Removes a drive that is not in use, with all its files.
pub fn remove(namespace: &Namespace, name: &StorageName) -> Result<()> {
    Ok(store(namespace).remove(name)?)
}

/// Lists the namespace's drives.
pub async fn list(namespace: &Namespace<'_>) -> Result<Listing<DriveInfo>> {
    let sandboxes = namespace.node().list(Some(namespace.name()), Freshness::LastKnown).await?;
    let drives = store(namespace).list()?;
    Ok(Listing::new(drives.into_iter().map(|Listed { name, found }| {
        let info = found.map(|drive| DriveInfo {
            name: name.to_string(),
            path: drive.files.clone(),
            size_bytes: drive.size_bytes,
            created_unix_millis: drive.created_unix_millis,
            sandboxes: users(&sandboxes, &name.to_string()),
        });
        (name, info)
    })))
}

fn users(sandboxes: &[Sandbox], drive: &str) -> Vec<String> {
    let has_drive =
        |sandbox: &&Sandbox| sandbox.stats.drives.iter().flatten().any(|attached| attached.name == drive);
    sandboxes.iter().filter(has_drive).map(|sandbox| sandbox.key.id.as_str().to_owned()).collect()
}

/// Mounts a drive in a running sandbox. `mount` is a path in the container, with an optional `:ro`.
pub async fn attach(namespace: &Namespace<'_>, sandbox: &str, name: &str, mount: &str) -> Result<()> {
    let Attachment { path, readonly, .. } =
        Attachment::parse(name, mount).map_err(|cause| Error::InvalidArgument(cause.to_string()))?;
    let drive = control::Attachment { name: name.into(), path: path.to_string_lossy().into(), readonly };
    let attach = async { namespace.connect(sandbox).await?.attach_drive(drive).await };
    attach.await.context(format!("attach to {sandbox}"))
}
