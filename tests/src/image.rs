//! OCI images that a test builds from its own layers, alone or on top of one of the lab's images.

use std::io::Write;
use std::iter::repeat_n;
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::container::{BUSYBOX, unique};
use crate::layers::{archive, entry};
use crate::shell::{Outcome, sh, try_sh};

/// The media type of an OCI image's manifest.
pub(crate) const MANIFEST_MEDIA_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
/// The media type of an OCI image's configuration.
pub(crate) const CONFIG_MEDIA_TYPE: &str = "application/vnd.oci.image.config.v1+json";

/// Returns the OCI digest of `bytes`, as `sha256:HEX`.
pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

/// A layer as a registry would serve it.
pub struct Layer {
    /// The OCI media type, which names the compression.
    pub media_type: &'static str,
    /// The compressed tar stream.
    pub bytes: Vec<u8>,
    /// The digest of the uncompressed tar stream.
    pub diff_id: String,
}

impl Layer {
    /// Makes an uncompressed layer.
    pub fn plain(tar: &[u8]) -> Self {
        Self { media_type: "application/vnd.oci.image.layer.v1.tar", bytes: tar.into(), diff_id: digest(tar) }
    }

    /// Makes a layer that is compressed with gzip.
    pub fn gzip(tar: &[u8]) -> Self {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(tar).unwrap();
        let bytes = encoder.finish().unwrap();
        Self { media_type: "application/vnd.oci.image.layer.v1.tar+gzip", bytes, diff_id: digest(tar) }
    }

    /// Makes a layer that is compressed with zstd.
    pub fn zstd(tar: &[u8]) -> Self {
        let bytes = zstd::encode_all(tar, 1).unwrap();
        Self { media_type: "application/vnd.oci.image.layer.v1.tar+zstd", bytes, diff_id: digest(tar) }
    }
}

/// A temporary file in the OCI image layout, for `ctr images import`. It belongs to no containerd.
pub struct ImageArchive {
    name: String,
    file: NamedTempFile,
}

impl ImageArchive {
    /// Writes an image that has only `layers`.
    pub fn new(layers: &[Layer]) -> Self {
        let rootfs = json!({"type": "layers", "diff_ids": []});
        Self::write(Vec::new(), json!({"architecture": "amd64", "os": "linux", "rootfs": rootfs}), layers)
    }

    /// Writes an image that has `layers` on top of the lab's image `base`, and leaves out the base's blobs.
    fn with_base(base: &str, layers: &[Layer]) -> Self {
        let content = |digest: &Value| sh(&format!("ctr content get {digest}")).parse::<Value>().unwrap();
        let manifest_digest = sh(&format!("ctr images ls name=={base} | awk 'NR == 2 {{print $3}}'"));
        let manifest = content(&manifest_digest.into());
        let descriptors = manifest["layers"].as_array().unwrap().clone();
        Self::write(descriptors, content(&manifest["config"]["digest"]), layers)
    }

    /// Adds `layers` to a base's layer descriptors and configuration, and writes the result.
    fn write(mut descriptors: Vec<Value>, mut config: Value, layers: &[Layer]) -> Self {
        let name = format!("localhost/{}:test", unique("image"));
        let file = NamedTempFile::new().unwrap();
        let mut builder = tar::Builder::new(file.as_file());
        let mut add_file = |path: &str, bytes: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            builder.append_data(&mut header, path, bytes).unwrap();
        };
        let mut add_blob = |media_type: &str, bytes: &[u8]| {
            add_file(&format!("blobs/{}", digest(bytes).replace(':', "/")), bytes);
            json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
        };
        for layer in layers {
            descriptors.push(add_blob(layer.media_type, &layer.bytes));
            config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(layer.diff_id.clone().into());
        }
        let config = add_blob(CONFIG_MEDIA_TYPE, config.to_string().as_bytes());
        let manifest = json!({"schemaVersion": 2, "mediaType": MANIFEST_MEDIA_TYPE, "config": config, "layers": descriptors});
        let mut manifest = add_blob(MANIFEST_MEDIA_TYPE, manifest.to_string().as_bytes());
        manifest["annotations"] = json!({"io.containerd.image.name": name});
        add_file("index.json", json!({"schemaVersion": 2, "manifests": [manifest]}).to_string().as_bytes());
        add_file("oci-layout", br#"{"imageLayoutVersion": "1.0.0"}"#);
        builder.into_inner().unwrap();
        Self { name, file }
    }

    /// Returns the name that the image gets when it is imported.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns the path of the archive.
    pub fn path(&self) -> &Path {
        self.file.path()
    }
}

/// An image for the lab's containerd. Dropping this removes the image from the namespace `default`.
pub struct Image {
    /// The name that the image gets when it is imported.
    pub name: String,
    archive: ImageArchive,
}

impl Image {
    /// Builds an image from `layers`, on top of the lab's image `base` if one is named.
    ///
    /// An image with a base can be imported only into `default`, the namespace that has the base's blobs.
    pub fn new(base: Option<&str>, layers: &[Layer]) -> Self {
        let archive = match base {
            Some(base) => ImageArchive::with_base(base, layers),
            None => ImageArchive::new(layers),
        };
        Self { name: archive.name().into(), archive }
    }

    /// Runs `ctr images import` with `flags` in `namespace`.
    pub fn import_into(&self, namespace: &str, flags: &str) -> Outcome {
        try_sh(&format!("ctr -n {namespace} images import {flags} {}", self.archive.path().display()))
    }

    /// Imports the image into `default`, and unpacks it with `snapshotter`.
    pub fn import(&self, snapshotter: &str) -> Outcome {
        self.import_into("default", &format!("--snapshotter {snapshotter}"))
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        try_sh(&format!("ctr images rm --sync {}", self.name));
    }
}

fn import_on_busybox(layers: &[Layer]) -> Image {
    let image = Image::new(Some(BUSYBOX), layers);
    image.import("smolder").ok();
    image
}

/// Imports busybox with the file `/large`, which has `mib` MiB and no block of zeros.
pub fn large_busybox(mib: usize) -> Image {
    let mut header = tar::Header::new_gnu();
    header.set_path("large").unwrap();
    header.set_mode(0o644);
    header.set_size((mib << 20) as u64);
    header.set_cksum();
    let data = vec![7; 1 << 20];
    let end_of_archive = [0; 1024];
    let chunks =
        [&header.as_bytes()[..]].into_iter().chain(repeat_n(&data[..], mib)).chain([&end_of_archive[..]]);

    // The tar stream may have gigabytes, so it is hashed and compressed without ever being whole in memory.
    let mut hash = Sha256::new();
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    for chunk in chunks {
        hash.update(chunk);
        encoder.write_all(chunk).unwrap();
    }
    let bytes = encoder.finish().unwrap();
    let diff_id = format!("sha256:{}", hex::encode(hash.finalize()));
    import_on_busybox(&[Layer { bytes, diff_id, ..Layer::zstd(&[]) }])
}

/// Imports busybox with 126 more layers, each of which writes its number to `/n/NUMBER` and to `/last`.
pub fn busybox_of_127_layers() -> Image {
    let layer = |n: u32| {
        let file = |path| entry(tar::EntryType::Regular, path, 0o644, format!("{n}\n"));
        Layer::gzip(&archive(&[format!("n/{n}"), "last".into()].map(file)))
    };
    import_on_busybox(&(1..=126).map(layer).collect::<Vec<_>>())
}
