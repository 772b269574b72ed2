//! The pieces that take a tree back to its earlier state.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, piece};

use crate::{Base, Change, Item};

fn piece(path: &Path, entry: Entry) -> io::Result<Piece> {
    let name = path.file_name().unwrap_or_default().as_bytes().into();
    let depth = path.iter().count().try_into().map_err(io::Error::other)?;
    let entry = Entry { depth, name, opaque: false, link_group: 0, digest: Vec::new(), ..entry };
    Ok(Piece { kind: Some(piece::Kind::Entry(Box::new(entry))) })
}

/// About the room that the upper needs for that, beyond what it frees.
pub fn bytes_needed<'a>(changes: impl Iterator<Item = &'a Change<'a>>) -> u64 {
    let pages = |item: Option<&Item>| i128::from(item.map_or(0, |item| item.entry.size.div_ceil(4096)));
    let more = |change: &Change| {
        pages(change.before.as_ref()) - pages(change.after.as_ref().filter(|item| item.is_the_uppers()))
    };
    (changes.map(more).sum::<i128>().max(0) * 4096).try_into().unwrap_or(u64::MAX)
}

/// For an applier. The earlier state must have come with its data.
pub fn restoring<'a>(base: &'a Base, changes: &'a [Change]) -> impl Iterator<Item = io::Result<Piece>> + 'a {
    // The last directory that was told, and the last thing that was removed or replaced with all in it.
    let (mut open, mut gone) = (None::<PathBuf>, None::<&Path>);
    let restore = move |change: &'a Change| -> Box<dyn Iterator<Item = io::Result<Piece>>> {
        let path = &*change.path;
        if gone.is_some_and(|gone| path.starts_with(gone)) {
            return Box::new(std::iter::empty());
        }
        let is_untold = |above: &&Path| !open.as_ref().is_some_and(|open| open.starts_with(above));
        let kept = Entry { mode: FileType::Directory.as_raw_mode(), is_kept: true, ..Entry::default() };
        let mut pieces: Vec<_> =
            path.ancestors().skip(1).take_while(is_untold).map(|above| piece(above, kept.clone())).collect();
        pieces.reverse();
        let whiteout = Entry { mode: FileType::CharacterDevice.as_raw_mode(), ..Entry::default() };
        pieces.push(piece(path, change.before.as_ref().map_or(whiteout, |item| item.entry.clone())));
        if change.before.as_ref().is_some_and(|item| item.kind().is_dir()) {
            open = Some(path.into());
        } else {
            (open, gone) = (path.parent().map(Into::into), Some(path));
        }
        match change.before.as_ref().filter(|item| item.entry.size > 0).map(|item| item.data(base, path)) {
            None => Box::new(pieces.into_iter()),
            Some(Err(error)) => Box::new(std::iter::once(Err(error))),
            Some(Ok(data)) => Box::new(
                pieces
                    .into_iter()
                    .chain(data.map(|extent| Ok(Piece { kind: Some(piece::Kind::Extent(extent?)) }))),
            ),
        }
    };
    changes.iter().filter(|change| change.leads_to(&change.before)).flat_map(restore)
}
