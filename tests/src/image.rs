//! Images made for a test, from layers of its own on top of one of the lab's.

use std::io::Write;
use std::iter::repeat_n;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use crate::container::{BUSYBOX, unique};
use crate::layers::{archive, entry};
use crate::shell::{Outcome, sh, try_sh};

/// A layer as a registry would serve it.
pub struct Layer {
    pub media_type: &'static str,
    pub bytes: Vec<u8>,
    pub diff_id: String,
}

/// Removed from containerd when dropped.
pub struct Image {
    pub name: String,
    archive: NamedTempFile,
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(Sha256::digest(bytes)))
}

impl Layer {
    pub fn plain(tar: &[u8]) -> Self {
        Self { media_type: "application/vnd.oci.image.layer.v1.tar", bytes: tar.into(), diff_id: digest(tar) }
    }

    pub fn gzip(tar: &[u8]) -> Self {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(tar).unwrap();
        let bytes = encoder.finish().unwrap();
        Self { media_type: "application/vnd.oci.image.layer.v1.tar+gzip", bytes, diff_id: digest(tar) }
    }

    pub fn zstd(tar: &[u8]) -> Self {
        let bytes = zstd::encode_all(tar, 1).unwrap();
        Self { media_type: "application/vnd.oci.image.layer.v1.tar+zstd", bytes, diff_id: digest(tar) }
    }
}

fn content(digest: &Value) -> Value {
    serde_json::from_str(&sh(&format!("ctr content get {digest}"))).unwrap()
}

impl Image {
    /// The archive leaves out the base's blobs, so with a base it imports only into `default`.
    pub fn new(base: Option<&str>, layers: &[Layer]) -> Self {
        let (mut descriptors, mut config) = match base {
            None => (
                Vec::new(),
                json!({"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": []}}),
            ),
            Some(base) => {
                let manifest =
                    content(&sh(&format!("ctr images ls name=={base} | awk 'NR == 2 {{print $3}}'")).into());
                (manifest["layers"].as_array().unwrap().clone(), content(&manifest["config"]["digest"]))
            }
        };
        let archive = NamedTempFile::new().unwrap();
        let mut builder = tar::Builder::new(archive.as_file());
        let mut add = |path: &str, bytes: &[u8]| {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            builder.append_data(&mut header, path, bytes).unwrap();
        };
        let mut blob = |media_type: &str, bytes: &[u8]| {
            add(&format!("blobs/{}", digest(bytes).replace(':', "/")), bytes);
            json!({"mediaType": media_type, "digest": digest(bytes), "size": bytes.len()})
        };
        for layer in layers {
            descriptors.push(blob(layer.media_type, &layer.bytes));
            config["rootfs"]["diff_ids"].as_array_mut().unwrap().push(layer.diff_id.clone().into());
        }
        let (name, kind) =
            (format!("localhost/{}:test", unique("image")), "application/vnd.oci.image.manifest.v1+json");
        let config = blob("application/vnd.oci.image.config.v1+json", config.to_string().as_bytes());
        let manifest =
            json!({"schemaVersion": 2, "mediaType": kind, "config": config, "layers": descriptors});
        let mut manifest = blob(kind, manifest.to_string().as_bytes());
        manifest["annotations"] = json!({"io.containerd.image.name": name});
        add("index.json", json!({"schemaVersion": 2, "manifests": [manifest]}).to_string().as_bytes());
        add("oci-layout", br#"{"imageLayoutVersion": "1.0.0"}"#);
        builder.into_inner().unwrap();
        Self { name, archive }
    }

    pub fn import_into(&self, namespace: &str, flags: &str) -> Outcome {
        try_sh(&format!("ctr -n {namespace} images import {flags} {}", self.archive.path().display()))
    }

    pub fn import(&self, snapshotter: &str) -> Outcome {
        self.import_into("default", &format!("--snapshotter {snapshotter}"))
    }
}

fn on_busybox(layers: &[Layer]) -> Image {
    let image = Image::new(Some(BUSYBOX), layers);
    image.import("smolder").ok();
    image
}

/// Busybox with `/large`, which has this many MiB and no block of zeros.
pub fn large_busybox(mib: usize) -> Image {
    let mut header = tar::Header::new_gnu();
    header.set_path("large").unwrap();
    header.set_mode(0o644);
    header.set_size((mib << 20) as u64);
    header.set_cksum();
    let (mut hash, mut encoder, data) =
        (Sha256::new(), zstd::Encoder::new(Vec::new(), 1).unwrap(), vec![7; 1 << 20]);
    for piece in [&header.as_bytes()[..]].into_iter().chain(repeat_n(&data[..], mib)).chain([&[0; 1024][..]])
    {
        hash.update(piece);
        encoder.write_all(piece).unwrap();
    }
    let (bytes, diff_id) = (encoder.finish().unwrap(), format!("sha256:{}", hex::encode(hash.finalize())));
    on_busybox(&[Layer { bytes, diff_id, ..Layer::zstd(&[]) }])
}

/// Each layer above busybox writes its number to `/n/NUMBER` and to `/last`.
pub fn busybox_of_127_layers() -> Image {
    let layer = |n: u32| {
        let file = |path| entry(tar::EntryType::Regular, path, 0o644, format!("{n}\n"));
        Layer::gzip(&archive(&[format!("n/{n}"), "last".into()].map(file)))
    };
    on_busybox(&(1..=126).map(layer).collect::<Vec<_>>())
}

impl Drop for Image {
    fn drop(&mut self) {
        try_sh(&format!("ctr images rm --sync {}", self.name));
    }
}
