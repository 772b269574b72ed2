//! Images: `images/NAME/disk.erofs`, merged from a chain's blobs when a container first needs it,
//! and mounted on `images/NAME/fs` while any does. An image can always be made again.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use smolder_store::layout::store::{IMAGE_BLOBS, IMAGE_DISK};

use super::error::{Doing, Result};
use super::record::Record;
use super::{Store, host_mount, layout};

pub struct Image {
    pub disk: PathBuf,
    pub mount: PathBuf,
}

/// How long a disk that is not in use stays.
#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    WhileCommitted,
    WhileMounted,
}

impl Store {
    fn image(&self, name: &str) -> Image {
        let folder = self.layout.images().join(name);
        Image { disk: folder.join(IMAGE_DISK), mount: folder.join("fs") }
    }

    /// Builds and mounts the image `name`, which lies beneath `record`, as far as that is not done.
    pub(super) fn mount_image(&self, name: &str, record: &Record) -> Result<Image> {
        let _turn = self.turns.take(name);
        let image = self.image(name);
        fs::create_dir_all(&image.mount).doing("create", &image.mount)?;
        if !image.disk.exists() {
            let (draft, blobs, list) =
                (self.layout.draft()?, self.blobs_beneath(record)?, self.layout.draft()?);
            let names = blobs.iter().filter_map(|blob| Some(blob.file_name()?.to_str()?.to_owned() + "\n"));
            fs::write(list.path(), names.collect::<String>()).doing("list the blobs of", &image.disk)?;
            layout::publish(list, &image.disk.with_file_name(IMAGE_BLOBS))?;
            smolder_erofs::disk_from_blobs(&self.open_blobs(&blobs)?, draft.as_file(), self.limits)?;
            // Every jailed Firecracker reads it, each under its own UID, through a hard link.
            draft.as_file().set_permissions(Permissions::from_mode(0o444)).doing("protect", &image.disk)?;
            let digest = layout::digest(&draft)?;
            layout::publish_sealed(draft, digest, &image.disk)?;
        }
        if !host_mount::is_mounted(&image.mount).doing("inspect", &image.mount)? {
            host_mount::erofs(&image.disk, &image.mount).doing("mount", &image.disk)?;
        }
        Ok(image)
    }

    /// Unmounts the image if no snapshot shows it, and then removes it unless `keep` says otherwise.
    pub(super) fn release_image(&self, name: &str, keep: Keep) -> Result<()> {
        let _turn = self.turns.take(name);
        let folder = self.layout.images().join(name);
        if !folder.exists()
            || self.index().records.values().any(|record| record.mounted_image() == Some(name))
        {
            return Ok(());
        }
        let image = self.image(name);
        host_mount::unmount(&image.mount).doing("unmount", &image.mount)?;
        let committed =
            || self.index().records.values().any(|record| record.own_image().as_deref() == Some(name));
        if keep == Keep::WhileCommitted && image.disk.exists() && committed() {
            return Ok(());
        }
        layout::delete(&folder)
    }

    pub(super) fn sweep_images(&self) -> Result<()> {
        for folder in layout::list(&self.layout.images())? {
            self.release_image(
                &folder.file_name().unwrap_or_default().to_string_lossy(),
                Keep::WhileCommitted,
            )?;
        }
        Ok(())
    }
}
