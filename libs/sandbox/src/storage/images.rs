//! With `verify = true` in the configuration, no guest runs on an image whose files have changed.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use smolder_config::Config;
use smolder_store::integrity;
use smolder_store::layout::store::{BLOBS, IMAGE_BLOBS, IMAGES};

use crate::error::{Context, Result};
use crate::task::blocking;

/// Checks an image's disk and its layers against their digests. `disk` is a link to the disk of the image `name`. A VM
/// snapshot may have kept that link after the image was removed, and then only the disk is checked.
pub async fn verify_image(config: &Config, disk: &Path, name: &str) -> Result<()> {
    if !config.verify {
        return Ok(());
    }
    let disk = disk.to_owned();
    let image_dir = config.root.join(IMAGES).join(name);
    let blobs_dir = config.root.join(BLOBS);
    blocking(move || {
        let disk = File::open(disk).context("open the image's disk")?;
        integrity::require(&disk).context(format_args!("use the disk of {}", image_dir.display()))?;
        let blob_names = match fs::read_to_string(image_dir.join(IMAGE_BLOBS)) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            names => names.context("list the image's layers")?,
        };
        for blob in blob_names.lines().map(|name| blobs_dir.join(name)) {
            let checked = File::open(&blob).and_then(|blob| integrity::require(&blob));
            checked.context(format_args!("use {}", blob.display()))?;
        }
        Ok(())
    })
    .await
}
