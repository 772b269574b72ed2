//! The cache of converted layers, and of the image disks that are merged from them.
//!
//! ```text
//! converted/layers/KEY           says which blob was made from one directory
//! converted/blobs/DIGEST         a layer, named by its content
//! converted/images/NAME/         an image's disk, the list of its blobs, and its mount
//! ```

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Instant;

use serde::{Deserialize, Serialize};
use smolder_config::{Compression, Config};
use smolder_erofs::Limits;
use smolder_store::layout::converted;
use smolder_store::layout::store::{BLOBS, IMAGE_BLOBS, IMAGE_DISK, IMAGES, TEMPORARY};
use smolder_store::mount_table::MountTable;
use smolder_store::reserve::Reserve;
use smolder_store::{ignore_not_found, integrity, lock_dir, lock_dir_shared, mount, write_atomically};
use smolder_upper::{remove_contents, remove_tree};
use tempfile::NamedTempFile;

use crate::error::{Error, Result};
use crate::host_root::{HostRoot, path_of};
use crate::layer::LayerKind;
use crate::origin::{Origin, digest_name};
use crate::stamps;

const LAYERS: &str = "layers";
/// The directory in an image's directory on which the disk is mounted.
pub(crate) const MOUNT_POINT: &str = "fs";

/// The cache, which no collection can change while this value exists.
pub struct Images {
    dir: PathBuf,
    limits: Limits,
    verifies: bool,
    compression: Compression,
    reserve: Reserve,
    _lock: File,
}

/// The record of one converted directory.
#[derive(Serialize, Deserialize)]
#[serde(tag = "format", rename = "smolder-converted-layer-1")]
struct Layer {
    origin: Origin,
    /// For a directory whose files can change, a digest of their change times.
    fingerprint: Option<String>,
    blob: String,
}

/// Which conversions a collection keeps.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    /// All whose directories still exist.
    AllUsable,
    /// Only the disks of containers, and the layers of those disks. The others can be converted again.
    OnlyUsed,
}

/// A blob that is written but not stored.
struct NewBlob {
    file: NamedTempFile,
    digest: [u8; 32],
}

impl Images {
    /// Opens the cache, and waits for any collection to end.
    pub fn open(config: &Config) -> io::Result<Self> {
        let dir = config.root.join(converted::ALL);
        let containers = config.root.join(converted::CONTAINERS);
        // This directory is created last, so the others exist if it does.
        if !containers.exists() {
            for subdir in
                [LAYERS, BLOBS, IMAGES, TEMPORARY].map(|name| dir.join(name)).iter().chain([&containers])
            {
                DirBuilder::new().recursive(true).mode(0o700).create(subdir)?;
            }
            smolder_store::sync_dirs(&dir, 2)?;
        }
        Ok(Self::with_lock(config, lock_dir_shared(&dir)?))
    }

    /// Takes the cache, whose directory `lock` has locked.
    pub(crate) fn with_lock(config: &Config, lock: File) -> Self {
        Self {
            dir: config.root.join(converted::ALL),
            limits: Limits { layer_bytes: config.limits.layer_size.0, entries: config.limits.image_entries },
            verifies: config.verify,
            compression: config.compression,
            reserve: Reserve::new(config),
            _lock: lock,
        }
    }

    /// Returns the path of the disk of the image `name`, which need not exist.
    pub fn disk(&self, name: &str) -> PathBuf {
        self.image_dir(name).join(IMAGE_DISK)
    }

    fn image_dir(&self, name: &str) -> PathBuf {
        self.dir.join(IMAGES).join(name)
    }

    fn blobs_of(&self, name: &str) -> Option<Vec<String>> {
        Some(
            fs::read_to_string(self.image_dir(name).join(IMAGE_BLOBS))
                .ok()?
                .lines()
                .map(Into::into)
                .collect(),
        )
    }

    /// Makes sure that there is a disk of the image beneath `root`, and returns the image's name.
    ///
    /// With `has_init_layer`, the topmost lower directory is the one that Docker makes anew for each container.
    pub fn convert(&self, root: &HostRoot, has_init_layer: bool) -> Result<String> {
        let (init_layer, lowers) = match root.lowers() {
            [lowers @ .., top] if has_init_layer && top.join(".dockerenv").exists() => (Some(top), lowers),
            lowers => (None, lowers),
        };
        let mut blobs = Vec::new();
        if root.lowers().is_empty() {
            blobs.push(self.convert_whole(root)?);
        } else {
            let mounts = MountTable::read()?;
            for lower in lowers {
                blobs.push(self.convert_cached(
                    lower,
                    origin_of_lower(lower, &mounts)?,
                    None,
                    LayerKind::Lower,
                )?);
            }
        }
        // Without their times, the init layers of all containers are equal, and so the containers share one disk.
        let init_blob = init_layer.map(|dir| self.write_blob(dir, LayerKind::DockerInit)).transpose()?;
        let name = digest_name(&(&blobs, init_blob.as_ref().map(|blob| blob.digest)));
        if !self.disk(&name).exists() {
            self.merge(&name, &blobs, init_blob)?;
        }
        Ok(name)
    }

    /// Converts a root filesystem that is not an overlay into one blob.
    fn convert_whole(&self, root: &HostRoot) -> Result<String> {
        let dir = root.open()?;
        let kind = if root.is_copy() { LayerKind::Copy } else { LayerKind::Borrowed };
        match root.own_dir() {
            Some(path) => self.convert_cached(
                &path_of(&dir),
                Origin::of(path)?,
                Some(stamps::fingerprint(&path_of(&dir))?),
                kind,
            ),
            None => self.store_blob(&path_of(&dir), LayerKind::Lower),
        }
    }

    /// Returns the name of the blob of `dir`, which is converted unless that has been done before.
    fn convert_cached(
        &self,
        dir: &Path,
        origin: Origin,
        fingerprint: Option<String>,
        kind: LayerKind,
    ) -> Result<String> {
        let record = self.dir.join(LAYERS).join(origin.key());
        let cached = || {
            let layer = read_layer(&record).filter(|layer| layer.fingerprint == fingerprint)?;
            self.blob(&layer.blob).exists().then_some(layer.blob)
        };
        if let Some(blob) = cached() {
            return Ok(blob);
        }
        let _lock = self.lock_for_writing(&origin.key())?;
        if let Some(blob) = cached() {
            return Ok(blob);
        }
        let layer = Layer { origin, fingerprint, blob: self.store_blob(dir, kind)? };
        write_atomically(&record, &serde_json::to_vec(&layer).map_err(io::Error::from)?)?;
        Ok(layer.blob)
    }

    /// Keeps containers that start together from doing the same work twice.
    fn lock_for_writing(&self, name: &str) -> io::Result<File> {
        let dir = self.dir.join(TEMPORARY).join(name);
        fs::create_dir_all(&dir)?;
        lock_dir(&dir)
    }

    fn blob(&self, name: &str) -> PathBuf {
        self.dir.join(BLOBS).join(name)
    }

    fn store_blob(&self, dir: &Path, kind: LayerKind) -> Result<String> {
        let started = Instant::now();
        self.reserve.check_room_for_new_work()?;
        let NewBlob { file, digest } = self.write_blob(dir, kind)?;
        let name = hex::encode(digest);
        if !self.blob(&name).exists() {
            integrity::publish(file, digest, &self.blob(&name))?;
        }
        tracing::info!(?dir, duration_ms = started.elapsed().as_millis(), "converted a layer");
        Ok(name)
    }

    fn write_blob(&self, dir: &Path, kind: LayerKind) -> Result<NewBlob> {
        let mut file = NamedTempFile::new_in(self.dir.join(TEMPORARY))?;
        kind.convert(dir, file.as_file(), self.limits)
            .map_err(|error| Error::Layer(dir.canonicalize().unwrap_or_default(), error))?;
        if self.compression == Compression::Lz4 && kind != LayerKind::DockerInit {
            smolder_store::kernel::check_compression()?;
            let compressed = NamedTempFile::new_in(self.dir.join(TEMPORARY))?;
            smolder_erofs::confined::compress_blob(file.as_file(), compressed.as_file(), self.limits)?;
            file = compressed;
        }
        Ok(NewBlob { digest: smolder_sparse::Digest::default().of_file(file.as_file())?, file })
    }

    fn merge(&self, name: &str, blobs: &[String], init_blob: Option<NewBlob>) -> Result<()> {
        let _lock = self.lock_for_writing(name)?;
        if self.disk(name).exists() {
            return Ok(());
        }
        self.reserve.check_room_for_new_work()?;
        let mut files =
            blobs.iter().map(|blob| File::open(self.blob(blob))).collect::<io::Result<Vec<_>>>()?;
        if self.verifies {
            files.iter().try_for_each(integrity::require)?;
        }
        files.extend(init_blob.map(|blob| blob.file.into_file()));
        let disk = NamedTempFile::new_in(self.dir.join(TEMPORARY))?;
        smolder_erofs::confined::disk_from_blobs(&files, disk.as_file(), self.limits)?;
        // Every jailed Firecracker reads the disk through a hard link, each under its own UID.
        disk.as_file().set_permissions(Permissions::from_mode(0o444))?;
        let digest = smolder_sparse::Digest::default().of_file(disk.as_file())?;

        let dir = self.image_dir(name);
        fs::create_dir_all(dir.join(MOUNT_POINT))?;
        write_atomically(&dir.join(IMAGE_BLOBS), blobs.join("\n").as_bytes())?;
        integrity::publish(disk, digest, &self.disk(name))?;
        Ok(smolder_store::sync_dirs(&dir, 2)?)
    }

    /// Mounts the image `name` unless it is mounted.
    pub(crate) fn mount(&self, name: &str) -> io::Result<()> {
        let _lock = lock_dir(&self.image_dir(name))?;
        let mount_point = self.image_dir(name).join(MOUNT_POINT);
        if mount::is_mounted(&mount_point)? {
            Ok(())
        } else {
            mount::mount_erofs(&self.disk(name), &mount_point)
        }
    }

    /// Removes the layers that `keep` does not cover, and the images that need one of those. An image that is in `used`
    /// stays, and every other one is unmounted. Returns the origins of the remaining layers.
    ///
    /// The cache's lock must be exclusive.
    pub(crate) fn collect(&self, used: &BTreeSet<String>, keep: Keep) -> io::Result<Vec<Origin>> {
        remove_contents(&self.dir.join(TEMPORARY))?;
        let mut origins = Vec::new();
        let mut blobs = BTreeSet::new();
        let is_used = |blob: &str| {
            used.iter().filter_map(|name| self.blobs_of(name)).flatten().any(|used| used == blob)
        };
        let is_kept =
            |layer: &Layer| !layer.origin.is_gone() && (keep == Keep::AllUsable || is_used(&layer.blob));
        for (_, record) in entries(&self.dir.join(LAYERS))? {
            match read_layer(&record).filter(is_kept) {
                Some(layer) => {
                    origins.push(layer.origin);
                    blobs.insert(layer.blob);
                }
                None => fs::remove_file(record)?,
            }
        }
        for (name, dir) in entries(&self.dir.join(IMAGES))?.filter(|(name, _)| !used.contains(name)) {
            mount::unmount(&dir.join(MOUNT_POINT))?;
            if !self.blobs_of(&name).is_some_and(|needed| needed.iter().all(|blob| blobs.contains(blob))) {
                ignore_not_found(fs::remove_file(dir.join(IMAGE_DISK)))?;
                remove_tree(&dir)?;
            }
        }
        for (_, blob) in entries(&self.dir.join(BLOBS))?.filter(|(name, _)| !blobs.contains(name)) {
            fs::remove_file(blob)?;
        }
        Ok(origins)
    }
}

/// Returns the name and the path of each entry of `dir`.
pub(crate) fn entries(dir: &Path) -> io::Result<impl Iterator<Item = (String, PathBuf)> + use<>> {
    let entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    Ok(entries.into_iter().map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())))
}

fn read_layer(record: &Path) -> Option<Layer> {
    serde_json::from_slice(&fs::read(record).ok()?).ok()
}

/// containerd's erofs snapshotter mounts a layer on another path for each task, so such a layer is known by its file.
fn origin_of_lower(lower: &Path, mounts: &MountTable) -> io::Result<Origin> {
    let Some(mounted) = mounts.find(&lower.canonicalize()?).filter(|mounted| mounted.fs_type == "erofs")
    else {
        return Origin::of(lower);
    };
    let file = match mounted.source.strip_prefix("/dev/loop") {
        Some(number) => {
            fs::read_to_string(format!("/sys/block/loop{number}/loop/backing_file"))?.trim_end().into()
        }
        None => mounted.source,
    };
    Origin::of(if Path::new(&file).is_file() { file.as_ref() } else { lower })
}
