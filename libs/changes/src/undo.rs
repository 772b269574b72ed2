//! Makes the pieces that take a tree back to its earlier state.

use std::io;
use std::iter;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, piece};
use smolder_upper::entry_pieces;

use crate::base::Base;
use crate::compare::Change;
use crate::item::Item;

const PAGE_BYTES: u64 = 4096;

type Pieces = Box<dyn Iterator<Item = io::Result<Piece>>>;

/// Returns about how much room the upper needs for undoing these changes, beyond the room that this frees.
pub fn bytes_needed<'a>(changes: impl Iterator<Item = &'a Change<'a>>) -> u64 {
    let pages = |item: Option<&Item>| i128::from(item.map_or(0, |item| item.entry.size.div_ceil(PAGE_BYTES)));
    let growth = |change: &Change| {
        pages(change.before.as_ref()) - pages(change.after.as_ref().filter(|item| item.is_in_upper()))
    };
    (changes.map(growth).sum::<i128>().max(0) * i128::from(PAGE_BYTES)).try_into().unwrap_or(u64::MAX)
}

/// Returns the pieces with which an `Applier` undoes the changes. The earlier state must have come with its data.
pub fn undo_pieces<'a>(
    base: &'a Base,
    changes: &'a [Change],
) -> impl Iterator<Item = io::Result<Piece>> + 'a {
    let mut encoder = Encoder { base, current_dir: None, replaced: None };
    let needed = changes.iter().filter(|change| change.is_needed_for(&change.before));
    needed.flat_map(move |change| {
        encoder.encode(change).unwrap_or_else(|error| Box::new(iter::once(Err(error))))
    })
}

/// Turns changes, in order of their paths, into a depth-first stream of pieces.
struct Encoder<'a> {
    base: &'a Base,
    /// The deepest directory that the stream has entered.
    current_dir: Option<&'a Path>,
    /// The last path that was removed or replaced, together with everything under it.
    replaced: Option<&'a Path>,
}

impl<'a> Encoder<'a> {
    fn encode(&mut self, change: &'a Change) -> io::Result<Pieces> {
        let path = change.path.as_path();
        if self.replaced.is_some_and(|replaced| path.starts_with(replaced)) {
            return Ok(Box::new(iter::empty()));
        }
        let earlier = change.before.as_ref();
        let whiteout = Entry { mode: FileType::CharacterDevice.as_raw_mode(), ..Entry::default() };
        let mut entries = self.enter_ancestors(path)?;
        entries.push(entry_at(path, earlier.map_or(whiteout, |item| item.entry.clone()))?);
        let entries = entries.into_iter().flat_map(entry_pieces).map(Ok);
        if earlier.is_some_and(Item::is_dir) {
            self.current_dir = Some(path);
        } else {
            self.current_dir = path.parent();
            self.replaced = Some(path);
        }
        let Some(file) = earlier.filter(|item| item.entry.size > 0) else {
            return Ok(Box::new(entries));
        };
        let data = file.extents(self.base, path)?;
        let data = data.map(|extent| Ok(Piece { kind: Some(piece::Kind::Extent(extent?)) }));
        Ok(Box::new(entries.chain(data)))
    }

    /// Returns the entries that lead from the current directory down to `path`, and leave those directories as they are.
    fn enter_ancestors(&self, path: &Path) -> io::Result<Vec<Entry>> {
        let is_entered =
            |ancestor: &Path| self.current_dir.is_some_and(|current| current.starts_with(ancestor));
        let kept = Entry { mode: FileType::Directory.as_raw_mode(), is_kept: true, ..Entry::default() };
        let ancestors = path.ancestors().skip(1).take_while(|ancestor| !is_entered(ancestor));
        let ancestors: Vec<_> = ancestors.collect();
        ancestors.into_iter().rev().map(|ancestor| entry_at(ancestor, kept.clone())).collect()
    }
}

fn entry_at(path: &Path, entry: Entry) -> io::Result<Entry> {
    let name = path.file_name().unwrap_or_default().as_bytes().into();
    let depth = path.iter().count().try_into().map_err(|_| io::ErrorKind::InvalidFilename)?;
    Ok(Entry { depth, name, opaque: false, link_group: 0, digest: Vec::new(), ..entry })
}
