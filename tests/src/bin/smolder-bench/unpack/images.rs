//! The images that are unpacked. Each is one gzip layer.

use std::fs::File;
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

/// An archive for `ctr images import`.
pub struct Image {
    pub archive: NamedTempFile,
    /// The digest of the uncompressed layer, which is also the name of its snapshot.
    pub diff_id: String,
}

impl Image {
    /// Makes an image with `copies` copies of a Debian system of about 300 MB.
    pub fn debian(copies: u32) -> Self {
        let dir = std::env::var_os("SMOLDER_BENCH_LAYERS").expect("hack/bench sets SMOLDER_BENCH_LAYERS");
        Self::from_layer(&PathBuf::from(dir).join(format!("debian-{copies}.tar.gz")))
    }

    /// Makes an image with `count` files of up to 2000 bytes, 100 to a directory. Their words compress about
    /// as well as source code.
    pub fn small_files(count: u32) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let words: Vec<String> =
            (0..500).map(|_| (0..random.u8(2..12)).map(|_| random.lowercase()).collect()).collect();
        let text = (0..1 << 18).flat_map(|_| [&words[random.usize(..words.len())], " "]).collect::<String>();

        let layer = NamedTempFile::new().unwrap();
        let mut tar =
            tar::Builder::new(BufWriter::new(GzEncoder::new(layer.as_file(), Compression::default())));
        for number in 0..count {
            let dir = format!("package-{:05}", number / 100);
            if number % 100 == 0 {
                append(&mut tar, tar::EntryType::Directory, &dir, b"");
            }
            let data = &text.as_bytes()[random.usize(..text.len() - 2000)..][..random.usize(1..=2000)];
            append(&mut tar, tar::EntryType::Regular, &format!("{dir}/module-{number:07}.js"), data);
        }
        tar.into_inner().and_then(|buffer| buffer.into_inner()?.finish()).unwrap();
        Self::from_layer(layer.path())
    }

    fn from_layer(layer: &Path) -> Self {
        let mut stream = GzDecoder::new(File::open(layer).unwrap());
        let mut hasher = Sha256::new();
        let mut buffer = vec![0; 1 << 18];
        while let length @ 1.. = stream.read(&mut buffer).unwrap() {
            hasher.update(&buffer[..length]);
        }
        let diff_id = format!("sha256:{}", hex::encode(hasher.finalize()));
        let config = json!({"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": [diff_id]}});
        let manifest =
            json!([{"Config": "config", "RepoTags": ["localhost/unpack:bench"], "Layers": ["layer"]}]);
        let archive = NamedTempFile::new().unwrap();
        let mut tar = tar::Builder::new(archive.as_file());
        append(&mut tar, tar::EntryType::Regular, "config", config.to_string().as_bytes());
        append(&mut tar, tar::EntryType::Regular, "manifest.json", manifest.to_string().as_bytes());
        tar.append_file("layer", &mut File::open(layer).unwrap()).and_then(|()| tar.into_inner()).unwrap();
        Self { archive, diff_id }
    }
}

fn append(tar: &mut tar::Builder<impl io::Write>, kind: tar::EntryType, path: &str, data: &[u8]) {
    let mut header = tar::Header::new_ustar();
    header.set_entry_type(kind);
    header.set_mode(0o755);
    // mkfs.erofs refuses a number that is left empty.
    header.set_uid(0);
    header.set_gid(0);
    header.set_mtime(0);
    header.set_size(data.len() as u64);
    tar.append_data(&mut header, path, data).unwrap();
}
