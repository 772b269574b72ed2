//! An overlay's upper directory on its way between a guest and the host.
//!
//! [`Pieces`] reads one, and [`Applier`] makes its changes in a tree. `agent.proto` describes the
//! stream. Both work relative to open directories and follow no link.

mod apply;
mod extents;
mod pinned;
mod read;

pub use apply::Applier;
pub use extents::Extents;
pub use pinned::Pinned;
pub use read::Pieces;
use smolder_proto::{Piece, piece};

/// Takes about a megabyte of pieces, to be sent as one message. None are left if it returns none.
pub fn batch(pieces: &mut impl Iterator<Item = std::io::Result<Piece>>) -> std::io::Result<Vec<Piece>> {
    let (mut batch, mut bytes) = (Vec::new(), 0);
    while bytes < 1 << 20
        && let Some(piece) = pieces.next().transpose()?
    {
        bytes += weight(&piece);
        batch.push(piece);
    }
    Ok(batch)
}

/// At least the size of a piece's encoding, and of the blocks that its data fills.
pub fn weight(piece: &Piece) -> usize {
    128 + match &piece.kind {
        Some(piece::Kind::Entry(entry)) => {
            let xattrs = entry.xattrs.iter().map(|xattr| 16 + xattr.name.len() + xattr.value.len());
            entry.name.len() + entry.target.len() + xattrs.sum::<usize>()
        }
        Some(piece::Kind::Extent(extent)) => {
            ((extent.offset % 4096) as usize + extent.bytes.len()).next_multiple_of(4096)
        }
        None => 0,
    }
}
