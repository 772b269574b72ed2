//! Converts a layer, as a registry serves it, to a blob. A parser process decompresses, hashes and writes the layer in one pass.

mod pipeline;

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, Read};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smolder_confine::{Access, Fd};
use smolder_erofs::{Error, Limits, Summary};

/// The size of the buffers through which the compressed layer is read.
const INPUT_BUFFER_BYTES: usize = 128 << 10;

/// What is known about a layer after it has become a blob.
#[derive(Serialize, Deserialize)]
pub struct Unpacked {
    /// The SHA-256 of the uncompressed tar stream in hex, which containerd checks against the image's diff
    /// ID.
    pub diff_id: String,
    /// The length of the uncompressed tar stream.
    pub tar_bytes: u64,
    /// The digest of the blob, which is recorded so that later damage can be found.
    pub blob_digest: [u8; 32],
    /// Where the blob's data ends, and the digest of that data alone.
    pub data_digest: (u64, [u8; 32]),
    pub summary: Summary,
}

/// Returns whether `media_type` is a tar layer, plain or compressed. An encrypted layer, for example, is not.
pub fn supports(media_type: &str) -> bool {
    let compressions = ["+gzip", "+zstd", ".gzip", ".zstd"];
    let uncompressed = compressions.iter().find_map(|suffix| media_type.strip_suffix(suffix));
    matches!(
        uncompressed.unwrap_or(media_type),
        "application/vnd.oci.image.layer.v1.tar"
            | "application/vnd.oci.image.layer.nondistributable.v1.tar"
            | "application/vnd.docker.image.rootfs.diff.tar"
            | "application/vnd.docker.image.rootfs.foreign.diff.tar"
    )
}

/// Reads `layer` to its end, and writes its blob to the empty file `output`.
pub fn unpack(layer: impl Read, output: &File, limits: Limits) -> io::Result<Unpacked> {
    let (reader, mut writer) = smolder_confine::pipe()?;
    let arguments = (Fd::from(reader), Fd::of(output)?, limits);
    let parser = smolder_confine::start(Access::Files, arguments, |(layer, output, limits)| {
        Ok(convert(&*layer, &output, limits)?)
    })?;
    // A parser that has failed closes the pipe, and its reply has the cause.
    if let Err(error) = io::copy(&mut BufReader::with_capacity(INPUT_BUFFER_BYTES, layer), &mut writer)
        && error.kind() != ErrorKind::BrokenPipe
    {
        return Err(Error::Read(error).into());
    }
    drop(writer);
    let unpacked = parser.wait()?;
    // The ID becomes a part of a file's name.
    if unpacked.diff_id.len() != 64 || hex::decode(&unpacked.diff_id).is_err() {
        return Err(io::Error::other("the parser process has returned a malformed digest"));
    }
    Ok(unpacked)
}

fn convert(layer: impl Read + Send, output: &File, limits: Limits) -> Result<Unpacked, Error> {
    let tar = decompress(layer).map_err(Error::Read)?;

    let mut tar_hasher = Sha256::new();
    let mut tar_bytes = 0;
    let hash_tar = |chunk: &[u8]| {
        tar_hasher.update(chunk);
        tar_bytes += chunk.len() as u64;
    };
    let mut blob_hasher = smolder_sparse::Digest::default();
    let mut on_write = |offset, blocks: &[u8]| {
        blob_hasher.add(offset, blocks);
        // Guests read an image's disk and never a blob, so a blob's pages would only push theirs out of the
        // cache.
        smolder_sparse::write_behind(output, offset + blocks.len() as u64)
    };
    let write_blob = |tar| smolder_erofs::blob_from_tar_observed(tar, output, limits, Some(&mut on_write));
    let summary = pipeline::run(tar, hash_tar, write_blob)?;

    let data_digest = blob_hasher.so_far();
    let blob_digest = blob_hasher.of_file(output).map_err(Error::Write)?;
    Ok(Unpacked { diff_id: hex::encode(tar_hasher.finalize()), tar_bytes, blob_digest, data_digest, summary })
}

/// Returns the tar stream in `layer`. Images often misstate their compression, so the first bytes decide, as
/// they do in containerd.
fn decompress<'a>(mut layer: impl Read + Send + 'a) -> io::Result<Box<dyn Read + Send + 'a>> {
    let mut magic = Vec::new();
    layer.by_ref().take(4).read_to_end(&mut magic)?;
    let layer = BufReader::with_capacity(INPUT_BUFFER_BYTES, io::Cursor::new(magic.clone()).chain(layer));
    Ok(match magic[..] {
        [0x1f, 0x8b, 8, _] => Box::new(flate2::bufread::MultiGzDecoder::new(layer)),
        // A zstd stream begins with an ordinary frame or with a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(layer)?)
        }
        _ => Box::new(layer),
    })
}

#[test]
fn the_digest_computed_while_writing_equals_the_digest_of_the_finished_blob() {
    let limits = Limits { layer_bytes: 1 << 30, entries: 100 };
    let ones = |length| (1, length);
    let zeros = |length| (0, length);
    for files in [
        &[][..],
        &[ones(1)],
        &[ones(4096), zeros(5000)],
        &[zeros(3 << 20), ones((1 << 20) - 4096), ones(0), ones(4097)],
        &[ones(20 << 20), zeros(1), ones(63)],
    ] {
        let mut tar = tar::Builder::new(Vec::new());
        for (number, &(byte, length)) in files.iter().enumerate() {
            let mut header = tar::Header::new_gnu();
            header.set_size(length);
            tar.append_data(&mut header, number.to_string(), io::repeat(byte).take(length)).unwrap();
        }
        let blob = tempfile::tempfile().unwrap();
        let unpacked = unpack(&tar.into_inner().unwrap()[..], &blob, limits).unwrap();
        assert_eq!(
            unpacked.blob_digest,
            smolder_sparse::Digest::default().of_file(&blob).unwrap(),
            "{files:?}"
        );
    }
}
