//! A hash of all that a user would call the state of a file: its type, mode, owner and content, but not its times.

use std::io;
use std::path::Path;

use sha2::{Digest, Sha256};
use smolder_proto::Entry;

use crate::base::Base;
use crate::git::index::Index;
use crate::git::{MAX_GIT_FILE_BYTES, is_git_index};
use crate::item::Item;

/// Two files with the same fingerprint differ in nothing that `apply` would write, except for their times.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    /// The fingerprint of a path that does not exist.
    pub const ABSENT: Self = Self([0; 32]);

    /// Returns the fingerprint of an item. For git's index it covers only what is staged.
    pub fn of(item: &Item, base: &Base, path: &Path) -> io::Result<Self> {
        if !item.file_type().is_file() {
            return Ok(Self::of_entry(&item.entry, &item.entry.target));
        }
        if is_git_index(path)
            && item.has_data()
            && let Some(index) =
                item.content(base, path, MAX_GIT_FILE_BYTES)?.as_deref().and_then(Index::parse)
        {
            return Ok(Self::of_index(&index));
        }
        let digest = if item.entry.size == 0 { Vec::new() } else { item.digest(base, path)? };
        Ok(Self::of_entry(&item.entry, &digest))
    }

    /// Returns the fingerprint of what the host has at `path`.
    pub fn on_host(base: &Base, path: &Path) -> io::Result<Self> {
        Item::without_xattrs(base, path)?.map_or(Ok(Self::ABSENT), |item| Self::of(&item, base, path))
    }

    /// Returns the fingerprint of an entry whose content has the digest or is the link target `content`.
    pub fn of_entry(entry: &Entry, content: &[u8]) -> Self {
        let numbers = [entry.mode.into(), entry.uid.into(), entry.gid.into(), entry.size, entry.device];
        let hasher =
            Sha256::new_with_prefix("entry").chain_update(numbers.map(u64::to_le_bytes).as_flattened());
        Self(hasher.chain_update(content).finalize().into())
    }

    fn of_index(index: &Index) -> Self {
        let mut hasher = Sha256::new_with_prefix("index");
        let entries =
            index.entries.iter().flat_map(|entry| [&entry.path[..], entry.state[0], entry.state[1]]);
        for field in entries.chain(index.required_extensions.iter().copied()) {
            hasher.update(field.len().to_le_bytes());
            hasher.update(field);
        }
        Self(hasher.finalize().into())
    }
}
