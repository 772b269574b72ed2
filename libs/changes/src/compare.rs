//! Finds the differences between two states of one tree. Timestamps do not count.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use smolder_proto::Entry;

use crate::base::Base;
use crate::error::Error;
use crate::fingerprint::Fingerprint;
use crate::index::{MAX_METADATA_BYTES, TreeIndex};
use crate::item::Item;

/// The size from which a file of the base is reported when the upper has a copy of it.
const MIN_LARGE_FILE_BYTES: u64 = 1 << 20;
/// The kernel's limit on the value of an extended attribute.
const XATTR_BUFFER_BYTES: usize = 1 << 16;

/// Two states of one tree. All paths are relative to the tree's root.
pub struct Comparison<'a> {
    /// The directory beneath both uppers.
    pub base: &'a Base,
    /// The earlier upper, or `None` to compare with the base alone.
    pub before: Option<&'a TreeIndex>,
    /// The later upper.
    pub after: &'a TreeIndex,
    /// The mounts inside the tree. What is on them belongs to other trees, and the directories that lead to them
    /// belong to the runtime, so neither is reported.
    pub mount_points: &'a [PathBuf],
    /// The selected paths. Only what lies under them is reported, with the directories that lead to them.
    pub paths: &'a [PathBuf],
    /// Whether what belongs to root in the later upper counts as belonging to the owner of the base.
    pub maps_root_to_owner: bool,
}

/// What happened to a path between two states.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeKind {
    /// Only the later state has the path.
    Added,
    /// The content or the metadata differs.
    Changed,
    /// Only the earlier state has the path.
    Deleted,
    /// Nothing differs, but the upper has gained a copy of a large file.
    Same,
}

/// One path that differs between two states.
pub struct Change<'a> {
    /// The path, relative to the tree's root.
    pub path: PathBuf,
    /// What happened to the path.
    pub kind: ChangeKind,
    /// What the earlier state has at the path.
    pub before: Option<Item<'a>>,
    /// What the later state has at the path.
    pub after: Option<Item<'a>>,
    /// Whether the upper has gained a whole copy of a large file of the base.
    pub is_copied_up: bool,
    /// Whether the path lies under a selected one. If not, it leads to a selected path and was added or deleted.
    pub is_selected: bool,
    /// The fingerprint of the later state, once it has been computed.
    fingerprint: OnceCell<Fingerprint>,
}

/// A path that the walk has yet to visit, with what each state has there.
struct Pair<'a> {
    path: PathBuf,
    before: Option<Item<'a>>,
    after: Option<Item<'a>>,
}

impl ChangeKind {
    /// Returns the word by which users know this kind of change.
    pub fn name(self) -> &'static str {
        match self {
            Self::Added => "added",
            Self::Changed => "changed",
            Self::Deleted => "deleted",
            Self::Same => "same",
        }
    }
}

impl<'a> Change<'a> {
    /// Returns the later item, or the earlier one if the path was deleted.
    pub fn item(&self) -> &Item<'a> {
        self.after.as_ref().or(self.before.as_ref()).expect("one of the two states has the path")
    }

    pub(crate) fn adds_directory(&self) -> bool {
        self.after.as_ref().is_some_and(Item::is_dir) && !self.before.as_ref().is_some_and(Item::is_dir)
    }

    pub(crate) fn removes_directory(&self) -> bool {
        self.before.as_ref().is_some_and(Item::is_dir) && !self.after.as_ref().is_some_and(Item::is_dir)
    }

    /// Returns the fingerprint of the later state.
    pub(crate) fn fingerprint(&self, base: &Base) -> io::Result<Fingerprint> {
        match (self.fingerprint.get(), &self.after) {
            (Some(&known), _) => Ok(known),
            (None, None) => Ok(Fingerprint::ABSENT),
            (None, Some(item)) => {
                let computed = Fingerprint::of(item, base, &self.path)?;
                Ok(*self.fingerprint.get_or_init(|| computed))
            }
        }
    }

    /// Whether this change must be made for the selected paths to be as in `state`, which is either
    /// [`Self::before`] or [`Self::after`].
    pub fn is_needed_for(&self, state: &Option<Item>) -> bool {
        self.kind != ChangeKind::Same && (self.is_selected || state.as_ref().is_some_and(Item::is_dir))
    }
}

impl<'a> Pair<'a> {
    fn items(&self) -> impl Iterator<Item = &Item<'a>> {
        self.before.iter().chain(&self.after)
    }

    /// Gives the later item the user and the group of `owner` in place of root's, unless the earlier item has root's.
    fn map_root_to(&mut self, owner: &Entry) {
        let Some(after) = self.after.as_mut().filter(|item| item.is_in_upper()) else { return };
        let before = self.before.as_ref().map(|item| &item.entry);
        if after.entry.uid == 0 && before.is_none_or(|before| before.uid != 0) {
            after.entry.uid = owner.uid;
        }
        if after.entry.gid == 0 && before.is_none_or(|before| before.gid != 0) {
            after.entry.gid = owner.gid;
        }
    }

    fn is_copied_up(&self) -> bool {
        let is_large = |item: &Item| item.entry.size >= MIN_LARGE_FILE_BYTES;
        self.before.as_ref().is_some_and(|item| is_large(item) && !item.is_in_upper())
            && self
                .after
                .as_ref()
                .is_some_and(|item| is_large(item) && item.is_in_upper() && !item.entry.has_image_data)
    }
}

impl<'a> Comparison<'a> {
    /// Returns the changes in order of their paths, so a directory comes before its entries.
    ///
    /// Fails with [`Error::Missing`] for a selected path that neither state has.
    pub fn changes(&self) -> Result<Vec<Change<'a>>, Error> {
        let mut missing = self.paths.iter().collect();
        let changes = self.walk(&mut missing)?;
        missing.first().map_or(Ok(changes), |&path| Err(Error::Missing(path.clone())))
    }

    /// Does what [`Self::changes`] does, but allows selected paths that neither state has.
    pub fn remaining_changes(&self) -> Result<Vec<Change<'a>>, Error> {
        self.walk(&mut BTreeSet::new())
    }

    /// Returns the changes, and removes from `missing` each path that either state has.
    fn walk(&self, missing: &mut BTreeSet<&PathBuf>) -> Result<Vec<Change<'a>>, Error> {
        let mut changes = Vec::new();
        let mut charged_bytes = 0;
        let mut buffer = vec![0; XATTR_BUFFER_BYTES];
        let roots = self.roots(&mut buffer)?;
        let owner = roots.before.as_ref().filter(|_| self.maps_root_to_owner).map(|root| root.entry.clone());
        let mut stack = vec![roots];
        while let Some(mut pair) = stack.pop() {
            if let Some(owner) = &owner {
                pair.map_root_to(owner);
            }
            if pair.items().next().is_some() {
                missing.remove(&pair.path);
            }
            for name in self.names_to_visit(&pair)?.iter().rev() {
                let path = pair.path.join(OsStr::from_bytes(name));
                charged_bytes += path.as_os_str().len() + size_of::<Change>();
                if charged_bytes > MAX_METADATA_BYTES {
                    return Err(Error::TooLarge);
                }
                if !self.mount_points.contains(&path) {
                    stack.push(self.children(&pair, name, path, &mut buffer)?);
                }
            }
            changes.extend(self.change_of(pair)?);
        }
        Ok(changes)
    }

    fn roots(&self, buffer: &mut [u8]) -> io::Result<Pair<'a>> {
        let in_base = Item::from_base(self.base, "".as_ref(), buffer)?;
        let root = |index: Option<&'a TreeIndex>| match index.and_then(|index| Some((index, index.root()?))) {
            Some((index, node)) => Item::from_upper(index, node, in_base.as_ref()),
            None => in_base.clone(),
        };
        Ok(Pair { path: PathBuf::new(), before: root(self.before), after: root(Some(self.after)) })
    }

    /// Returns what each state has at `path`, which is `name` in `directories`.
    fn children(
        &self,
        directories: &Pair<'a>,
        name: &[u8],
        path: PathBuf,
        buffer: &mut [u8],
    ) -> io::Result<Pair<'a>> {
        let shows_base = directories.items().any(Item::shows_base);
        let in_base = if shows_base { Item::from_base(self.base, &path, buffer)? } else { None };
        let child = |directory: &Option<Item<'a>>| directory.as_ref()?.child(name, in_base.as_ref());
        Ok(Pair { path, before: child(&directories.before), after: child(&directories.after) })
    }

    /// Returns the names in a directory under which the two states may differ.
    fn names_to_visit(&self, pair: &Pair) -> io::Result<BTreeSet<Vec<u8>>> {
        if !pair.items().any(Item::is_dir) {
            return Ok(BTreeSet::new());
        }
        if !self.is_selected(&pair.path) {
            let next_name = |selected: &PathBuf| {
                Some(selected.strip_prefix(&pair.path).ok()?.iter().next()?.as_bytes().to_vec())
            };
            return Ok(self.paths.iter().filter_map(next_name).collect());
        }
        let mut names: BTreeSet<_> = pair.items().flat_map(Item::upper_names).cloned().collect();
        // The base's own entries can differ only if exactly one state shows them.
        if pair.items().filter(|item| item.shows_base()).count() == 1
            && let Some(directory) = self.base.find(&pair.path)?
        {
            names.extend(directory.names()?);
        }
        Ok(names)
    }

    pub(crate) fn is_selected(&self, path: &Path) -> bool {
        self.paths.iter().any(|selected| path.starts_with(selected))
    }

    fn change_of(&self, pair: Pair<'a>) -> io::Result<Option<Change<'a>>> {
        let Some(kind) = self.classify(&pair)? else { return Ok(None) };
        let is_copied_up = pair.is_copied_up();
        let Pair { path, before, after } = pair;
        let is_selected = self.is_selected(&path);
        // A directory that only leads to a selected path matters only when it appears or disappears.
        let is_reported =
            is_selected || before.as_ref().map(Item::file_type) != after.as_ref().map(Item::file_type);
        let fingerprint = OnceCell::new();
        Ok(is_reported.then_some(Change {
            path,
            kind,
            before,
            after,
            is_copied_up,
            is_selected,
            fingerprint,
        }))
    }

    fn classify(&self, pair: &Pair) -> io::Result<Option<ChangeKind>> {
        let leads_to_a_mount = || self.mount_points.iter().any(|point| point.starts_with(&pair.path));
        Ok(match (&pair.before, &pair.after) {
            (None, None) => None,
            (None, _) | (_, None) if leads_to_a_mount() => None,
            (None, _) => Some(ChangeKind::Added),
            (_, None) => Some(ChangeKind::Deleted),
            (Some(before), Some(after)) if !before.is_in_upper() && !after.is_in_upper() => None,
            (Some(before), Some(after)) if self.differ(&pair.path, before, after)? => {
                Some(ChangeKind::Changed)
            }
            _ => pair.is_copied_up().then_some(ChangeKind::Same),
        })
    }

    fn differ(&self, path: &Path, before: &Item, after: &Item) -> io::Result<bool> {
        let metadata = |entry: &Entry| (entry.mode, entry.uid, entry.gid, entry.size, entry.device);
        Ok(metadata(&before.entry) != metadata(&after.entry)
            || before.entry.target != after.entry.target
            || (!self.base.is_staged() && xattrs(&before.entry) != xattrs(&after.entry))
            || (before.entry.size > 0 && before.digest(self.base, path)? != after.digest(self.base, path)?))
    }
}

fn xattrs(entry: &Entry) -> BTreeSet<(&[u8], &[u8])> {
    entry.xattrs.iter().map(|xattr| (&xattr.name[..], &xattr.value[..])).collect()
}
