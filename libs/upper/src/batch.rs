//! Groups pieces into batches, each of which is sent as one message.

use std::io;

use smolder_proto::{Piece, piece};

/// A batch ends with the piece that brings its size to this many bytes.
const BATCH_BYTES: usize = 1 << 20;
/// An upper bound on the encoded size of a piece's numeric fields, tags and lengths.
const PIECE_OVERHEAD: usize = 128;
/// An upper bound on the encoded size of an extended attribute's tags and lengths.
const XATTR_OVERHEAD: usize = 16;

/// Takes about a megabyte of pieces. An empty batch means that no pieces are left.
pub fn batch(pieces: &mut impl Iterator<Item = io::Result<Piece>>) -> io::Result<Vec<Piece>> {
    let mut batch = Vec::new();
    let mut bytes = 0;
    while bytes < BATCH_BYTES
        && let Some(piece) = pieces.next().transpose()?
    {
        bytes += size_bound(&piece);
        batch.push(piece);
    }
    Ok(batch)
}

/// Returns an upper bound both on the size of a piece's encoding and on the 4 KiB blocks that its data
/// touches.
pub fn size_bound(piece: &Piece) -> usize {
    let payload = match &piece.kind {
        Some(piece::Kind::Entry(entry)) => {
            let xattrs =
                entry.xattrs.iter().map(|xattr| XATTR_OVERHEAD + xattr.name.len() + xattr.value.len());
            entry.name.len() + entry.target.len() + xattrs.sum::<usize>()
        }
        Some(piece::Kind::Extent(extent)) => {
            let offset_in_block = (extent.offset % 4096) as usize;
            (offset_in_block + extent.bytes.len()).next_multiple_of(4096)
        }
        None => 0,
    };
    PIECE_OVERHEAD + payload
}
