//! A layer as a registry serves it becomes a blob, in one pass: inflated, hashed and written at once.

mod pipeline;

use std::fs::File;
use std::io::{self, BufReader, Read};

use sha2::{Digest, Sha256};
use smolder_erofs::{Error, Limits, Summary};

pub struct Unpacked {
    /// The SHA-256 of the tar stream in hex, which containerd checks against the image's own.
    pub diff_id: String,
    pub tar_bytes: u64,
    pub summary: Summary,
}

/// Whether this is a tar layer, plain or compressed, and not (say) an encrypted one.
pub fn understands(media_type: &str) -> bool {
    let plain =
        ["+gzip", "+zstd", ".gzip", ".zstd"].iter().find_map(|suffix| media_type.strip_suffix(suffix));
    matches!(
        plain.unwrap_or(media_type),
        "application/vnd.oci.image.layer.v1.tar"
            | "application/vnd.oci.image.layer.nondistributable.v1.tar"
            | "application/vnd.docker.image.rootfs.diff.tar"
            | "application/vnd.docker.image.rootfs.foreign.diff.tar"
    )
}

pub fn unpack(mut layer: impl Read + Send, output: &File, limits: Limits) -> Result<Unpacked, Error> {
    // Images often misstate their compression, so containerd goes by the first bytes too.
    let mut magic = Vec::new();
    layer.by_ref().take(4).read_to_end(&mut magic).map_err(Error::Read)?;
    let layer = BufReader::with_capacity(1 << 17, magic.chain(layer));
    let tar: Box<dyn Read + Send> = match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(layer).map_err(Error::Read)?)
        }
        _ => Box::new(layer),
    };
    let (mut hasher, mut tar_bytes) = (Sha256::new(), 0);
    let hash = |chunk: &[u8]| {
        hasher.update(chunk);
        tar_bytes += chunk.len() as u64;
    };
    let summary = pipeline::run(tar, hash, |tar| smolder_erofs::blob_from_tar(tar, output, limits))?;
    Ok(Unpacked { diff_id: hex::encode(hasher.finalize()), tar_bytes, summary })
}

/// The SHA-256 of a sparse file's data and of where it lies, in hex.
pub fn digest_of_sparse(mut file: &File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    for extent in smolder_sparse::extents(file, 0..u64::MAX) {
        let extent = extent?;
        hasher.update([extent.start, extent.end].map(u64::to_le_bytes).as_flattened());
        io::Seek::seek(&mut file, io::SeekFrom::Start(extent.start))?;
        let mut hashed = Hashed { stream: file.take(extent.end - extent.start), hasher };
        io::copy(&mut hashed, &mut io::sink())?;
        hasher = hashed.hasher;
    }
    Ok(hex::encode(hasher.finalize()))
}

struct Hashed<R> {
    stream: R,
    hasher: Sha256,
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.stream.read(buffer)?;
        self.hasher.update(&buffer[..length]);
        Ok(length)
    }
}
