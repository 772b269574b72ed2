//! Groups pieces into batches, each of which is sent as one message.

use std::io;

use smolder_proto::{Change, Entry, Piece, Xattr, change, piece};

/// A batch ends with the piece that brings its size to this many bytes.
const BATCH_BYTES: usize = 1 << 20;
/// The most bytes of extended attributes in an entry's own piece.
const MAX_ENTRY_XATTR_BYTES: usize = 1 << 20;
/// An upper bound on the encoded size of a piece's numeric fields, tags and lengths.
const PIECE_OVERHEAD: usize = 160;
/// An upper bound on the encoded size of an extended attribute's tags and lengths.
const XATTR_OVERHEAD: usize = 16;
/// An upper bound on the encoded size of a directory entry without its name.
const LINK_OVERHEAD: usize = 32;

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

/// Returns the pieces for `entry`. The extended attributes of one file can exceed the size of a message, so
/// those that do not fit in the entry's own piece follow in a piece each.
pub fn entry_pieces(mut entry: Entry) -> impl Iterator<Item = Piece> {
    let further = split_off_xattrs(&mut entry).into_iter().map(piece::Kind::Xattr);
    std::iter::once(piece::Kind::Entry(Box::new(entry))).chain(further).map(|kind| Piece { kind: Some(kind) })
}

/// Removes and returns the extended attributes that would make `entry` too large for a message.
pub fn split_off_xattrs(entry: &mut Entry) -> Vec<Xattr> {
    let mut bytes = 0;
    let fitting = entry.xattrs.iter().take_while(|xattr| {
        bytes += xattr_size_bound(xattr);
        bytes <= MAX_ENTRY_XATTR_BYTES
    });
    entry.xattrs.split_off(fitting.count())
}

/// Returns an upper bound both on the size of a piece's encoding and on the 4 KiB blocks that its data
/// touches.
pub fn size_bound(piece: &Piece) -> usize {
    let payload = match &piece.kind {
        Some(piece::Kind::Entry(entry)) => entry_size_bound(entry),
        Some(piece::Kind::Xattr(xattr)) => xattr_size_bound(xattr),
        Some(piece::Kind::Extent(extent)) => {
            let offset_in_block = (extent.offset % 4096) as usize;
            (offset_in_block + extent.bytes.len()).next_multiple_of(4096)
        }
        Some(piece::Kind::DiskRun(_)) | None => 0,
    };
    PIECE_OVERHEAD + payload
}

/// Returns an upper bound on the size of a change's encoding.
pub fn change_size_bound(change: &Change) -> usize {
    let payload = match &change.kind {
        Some(change::Kind::Attributes(entry)) => entry_size_bound(entry),
        Some(change::Kind::Xattr(xattr)) => xattr_size_bound(xattr),
        Some(change::Kind::Listing(listing)) => {
            listing.links.iter().map(|link| LINK_OVERHEAD + link.name.len()).sum()
        }
        Some(change::Kind::Write(extent)) => extent.bytes.len(),
        Some(change::Kind::Reset(_) | change::Kind::Hole(_) | change::Kind::Inherit(_)) | None => 0,
    };
    PIECE_OVERHEAD + payload
}

fn entry_size_bound(entry: &Entry) -> usize {
    let xattrs = entry.xattrs.iter().map(xattr_size_bound).sum::<usize>();
    entry.name.len() + entry.target.len() + entry.redirect.len() + entry.digest.len() + xattrs
}

fn xattr_size_bound(xattr: &Xattr) -> usize {
    XATTR_OVERHEAD + xattr.name.len() + xattr.value.len()
}
