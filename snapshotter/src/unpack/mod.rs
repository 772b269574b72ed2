//! A layer as a registry serves it becomes a blob, in one pass: inflated, hashed and written at once.

mod pipeline;

use std::fs::File;
use std::io::{BufReader, Read};

use sha2::{Digest, Sha256};
use smolder_erofs::{Error, Limits, Summary};

pub struct Unpacked {
    /// The SHA-256 of the tar stream in hex, which containerd checks against the image's own.
    pub diff_id: String,
    pub tar_bytes: u64,
    /// Of the blob, for its seal.
    pub digest: [u8; 32],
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
    // Guests read the image's disk and never a blob, whose pages would only push theirs out of the cache.
    let mut digest = smolder_sparse::Digest::default();
    let mut written = |offset, blocks: &[u8]| {
        digest.add(offset, blocks);
        smolder_sparse::write_behind(output, offset + blocks.len() as u64)
    };
    let write = |tar| smolder_erofs::watched_blob_from_tar(tar, output, limits, Some(&mut written));
    let summary = pipeline::run(tar, hash, write)?;
    let digest = digest.of_file(output).map_err(Error::Write)?;
    Ok(Unpacked { diff_id: hex::encode(hasher.finalize()), tar_bytes, digest, summary })
}

#[test]
fn the_digest_taken_on_the_way_is_that_of_the_finished_blob() {
    let limits = Limits { layer_bytes: 1 << 30, entries: 100 };
    let (ones, zeros) = (|length| (1, length), |length| (0, length));
    for files in [
        &[][..],
        &[ones(1)],
        &[ones(4096), zeros(5000)],
        &[zeros(3 << 20), ones((1 << 20) - 4096), ones(0), ones(4097)],
        &[ones(20 << 20), zeros(1), ones(63)],
    ] {
        let (mut tar, blob) = (tar::Builder::new(Vec::new()), tempfile::tempfile().unwrap());
        for (number, &(byte, length)) in files.iter().enumerate() {
            let mut header = tar::Header::new_gnu();
            header.set_size(length);
            tar.append_data(&mut header, number.to_string(), std::io::repeat(byte).take(length)).unwrap();
        }
        let unpacked = unpack(&tar.into_inner().unwrap()[..], &blob, limits).unwrap();
        assert_eq!(unpacked.digest, smolder_sparse::Digest::default().of_file(&blob).unwrap(), "{files:?}");
    }
}
