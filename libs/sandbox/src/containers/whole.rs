//! Saves all of a container's uppers whole. This is for a guest whose changes are not tracked.

use std::io;

use smolder_journal::{Journal, WholeSave};
use smolder_proto::{Entry, Piece, ReadUpper, piece};
use smolder_store::layout::snapshot::{JOURNAL, UPPER_INDEX};
use smolder_store::time::now_millis;

use super::journal::{ACTION, SaveTarget, give_root_attributes, warn_of_unlisted_xattrs};
use crate::agent::AgentClient;
use crate::error::{Context, Result};
use crate::task::{blocking, with_timeout};

/// What a whole save does with the files' data.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Data {
    /// The data is copied to a new journal.
    Copied,
    /// The data stays on the upper's disk, which gets an index. The guest must never write to the disk again.
    InPlace,
}

/// Reads every upper from the guest, and durably replaces what was saved before.
pub(super) async fn save(target: SaveTarget, agent: &AgentClient, data: Data) -> Result<()> {
    let (dir, limit) = (target.dir.clone(), target.limit);
    let begin = move || -> io::Result<_> {
        let journal = Journal::lock(&dir)?;
        let save =
            if data == Data::InPlace { journal.begin_index(limit) } else { journal.begin_whole(limit) };
        Ok((save?, journal))
    };
    let open = blocking(begin).await.context(ACTION)?;
    let read = append_all(open, agent, target.overlays, data);
    let ((save, journal), root) = with_timeout(target.timeout, "reading the container's files", read).await?;

    let finish = move || {
        save.commit(Journal::new_id()?, now_millis())?;
        target.host_upper.zip(root).map(|(dir, root)| give_root_attributes(&dir, &root)).transpose()?;
        journal
            .remove_all_but(Some(if data == Data::InPlace { UPPER_INDEX } else { JOURNAL }), target.overlays)
    };
    blocking(finish).await.context(ACTION)
}

/// Appends the pieces of each overlay, and returns the entry of the container's root. The journal's lock goes along
/// with the save, so that it is held until the save has been dropped.
async fn append_all(
    mut open: (WholeSave, Journal),
    agent: &AgentClient,
    overlays: u32,
    data: Data,
) -> Result<((WholeSave, Journal), Option<Entry>)> {
    let mut root = None;
    let mut has_warned = false;
    for tree in 0..overlays {
        let mut request = ReadUpper { from_start: true, tree, in_place: data == Data::InPlace };
        loop {
            let pieces = agent.read_upper(request).await?;
            if pieces.is_empty() {
                break;
            }
            request.from_start = false;
            root = root.or_else(|| entries(&pieces).next().cloned());
            has_warned = has_warned || warn_of_unlisted_xattrs(entries(&pieces));
            let append =
                move || pieces.into_iter().try_for_each(|piece| open.0.append(tree, piece)).map(|()| open);
            open = blocking(append).await.context(ACTION)?;
        }
    }
    Ok((open, root))
}

fn entries(pieces: &[Piece]) -> impl Iterator<Item = &Entry> {
    pieces.iter().filter_map(|piece| match &piece.kind {
        Some(piece::Kind::Entry(entry)) => Some::<&Entry>(entry),
        _ => None,
    })
}
