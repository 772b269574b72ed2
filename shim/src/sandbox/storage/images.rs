//! With `verify = true`, no guest runs on an image whose files have changed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::Path;

use smolder_store::layout::store::{BLOBS, IMAGE_BLOBS, IMAGES};

use crate::error::{Context, Result, blocking};
use crate::sandbox::owner::Sandbox;

impl Sandbox {
    /// `disk` is a link to the disk of the image `name`, which a snapshot may have kept after that image was removed.
    pub async fn verify_image(&self, disk: &Path, name: &str) -> Result<()> {
        if !self.config.verify {
            return Ok(());
        }
        let (disk, root) = (disk.to_owned(), self.config.root.clone());
        let folder = root.join(IMAGES).join(name);
        blocking(move || {
            smolder_store::integrity::require(&File::open(disk).context("open the image's disk")?)
                .context(format_args!("use the disk of {}", folder.display()))?;
            let blobs = match fs::read_to_string(folder.join(IMAGE_BLOBS)) {
                Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
                list => list.context("list the image's layers")?,
            };
            blobs.lines().map(|blob| root.join(BLOBS).join(blob)).try_for_each(|blob| {
                let checked: io::Result<()> =
                    File::open(&blob).and_then(|blob| smolder_store::integrity::require(&blob));
                checked.context(format_args!("use {}", blob.display()))
            })
        })
        .await
    }
}
