//! The differences between two states of one tree. Times do not count.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use smolder_proto::Entry;
use smolder_upper::Extents;

use crate::outline::{MAX_BYTES, Node, kind, too_many};
use crate::{Base, TreeIndex};

/// A file of the base that is this large is pointed out when the upper has a copy.
const LARGE: u64 = 1 << 20;

/// All its paths are from the tree's root, and none begins with a slash.
pub struct Comparison<'a> {
    pub base: &'a Base,
    /// `None` is the base alone.
    pub before: Option<&'a TreeIndex>,
    pub after: &'a TreeIndex,
    /// What is on or under these is another tree's. The directories on the way there are the runtime's.
    pub mount_points: &'a [PathBuf],
    /// Only what lies under these, and the directories on the way there.
    pub paths: &'a [PathBuf],
}

/// What has one path in one state.
#[derive(Clone)]
pub struct Item<'a> {
    pub entry: Entry,
    /// Unless it is the base's.
    upper: Option<(&'a TreeIndex, &'a Node)>,
    /// For a directory: whether the base's shows through.
    is_merged: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ChangeKind {
    Added,
    Changed,
    Deleted,
    /// Only a large file is listed so, when the upper has a copy of it.
    Same,
}

pub struct Change<'a> {
    pub path: PathBuf,
    pub verdict: ChangeKind,
    pub before: Option<Item<'a>>,
    pub after: Option<Item<'a>>,
    /// The upper has come to hold all of a large file of the base.
    pub is_copied_up: bool,
    /// Otherwise it is on the way to a chosen path, and has come or gone with all else that is in it.
    pub is_chosen: bool,
}

impl Change<'_> {
    /// Whether it has to be made for the chosen paths to be as in `state`, which is one of its two.
    pub fn leads_to(&self, state: &Option<Item>) -> bool {
        self.verdict != ChangeKind::Same
            && (self.is_chosen || state.as_ref().is_some_and(|item| item.kind().is_dir()))
    }
}

impl Item<'_> {
    pub fn kind(&self) -> FileType {
        kind(&self.entry)
    }

    pub(crate) fn is_the_uppers(&self) -> bool {
        self.upper.is_some()
    }

    /// The file that holds a file's data, and where that begins.
    fn holder(&self, base: &Base, path: &Path) -> io::Result<(File, u64)> {
        match self.upper {
            None => Ok((base.read(path)?, 0)),
            Some((outline, node)) if self.entry.digest.is_empty() => {
                Ok((outline.spool.try_clone()?, node.data))
            }
            Some(_) => Err(io::Error::other(format!("the guest has not sent {path:?}"))),
        }
    }

    /// A file's data, without its holes.
    pub(crate) fn data(
        &self,
        base: &Base,
        path: &Path,
    ) -> io::Result<impl Iterator<Item = io::Result<smolder_proto::Extent>> + use<>> {
        let (file, start) = self.holder(base, path)?;
        let mut extents = Extents::new(start, self.entry.size);
        let all = std::iter::from_fn(move || extents.next(&file).transpose());
        Ok(all.filter(|extent| {
            extent.as_ref().map_or(true, |extent| extent.bytes.iter().any(|&byte| byte != 0))
        }))
    }

    /// A file's content or a link's target, unless it is longer than `most`.
    pub fn content(&self, base: &Base, path: &Path, most: usize) -> io::Result<Option<Vec<u8>>> {
        let Some(size) = usize::try_from(self.entry.size).ok().filter(|&size| size <= most) else {
            return Ok(None);
        };
        if !self.kind().is_file() {
            return Ok(Some(self.entry.target.clone()));
        }
        let ((file, start), mut bytes) = (self.holder(base, path)?, vec![0; size]);
        file.read_exact_at(&mut bytes, start).map(|()| Some(bytes))
    }

    fn digest(&self, base: &Base, path: &Path) -> io::Result<Vec<u8>> {
        if !self.entry.digest.is_empty() {
            return Ok(self.entry.digest.clone());
        }
        let (file, start) = self.holder(base, path)?;
        smolder_sparse::digest(&file, start..start + self.entry.size).map(Into::into)
    }
}

fn xattrs(entry: &Entry) -> BTreeSet<(&[u8], &[u8])> {
    entry.xattrs.iter().map(|xattr| (&xattr.name[..], &xattr.value[..])).collect()
}

impl<'a> Comparison<'a> {
    fn in_base(&self, path: &Path, buffer: &mut [u8]) -> io::Result<Option<Item<'a>>> {
        let Some(found) = self.base.find(path)? else { return Ok(None) };
        let mut entry = found.entry(Vec::new(), buffer)?;
        // A host with SELinux shows a label on every file.
        entry.xattrs.retain(|xattr| !self.base.is_staged && xattr.name != b"security.selinux");
        Ok(Some(Item { entry, upper: None, is_merged: found.status.is_dir() }))
    }

    fn in_upper(outline: &'a TreeIndex, node: &'a Node, beneath: Option<&Item>) -> Option<Item<'a>> {
        let entry = node.entry.clone();
        let is_merged = kind(&entry).is_dir() && !entry.opaque && beneath.is_some_and(|item| item.is_merged);
        let is_whiteout = kind(&entry).is_char_device() && entry.device == 0;
        (!is_whiteout).then_some(Item { entry, upper: Some((outline, node)), is_merged })
    }

    fn differ(&self, path: &Path, before: &Item, after: &Item) -> io::Result<bool> {
        let facts = |entry: &Entry| (entry.mode, entry.uid, entry.gid, entry.size, entry.device);
        let (old, new) = (&before.entry, &after.entry);
        Ok(facts(old) != facts(new)
            || old.target != new.target
            || (!self.base.is_staged && xattrs(old) != xattrs(new))
            || (old.size > 0 && before.digest(self.base, path)? != after.digest(self.base, path)?))
    }

    /// The names in a directory under which the two states may differ.
    fn names(&self, path: &Path, sides: &[Option<Item>; 2]) -> io::Result<BTreeSet<Vec<u8>>> {
        if !self.paths.iter().any(|chosen| path.starts_with(chosen)) {
            let next =
                |chosen: &PathBuf| Some(chosen.strip_prefix(path).ok()?.iter().next()?.as_bytes().to_vec());
            return Ok(self.paths.iter().filter_map(next).collect());
        }
        let uppers = sides.iter().flatten().filter_map(|item| item.upper);
        let mut names: BTreeSet<_> = uppers.flat_map(|(_, node)| node.children.keys().cloned()).collect();
        if sides.iter().flatten().filter(|item| item.is_merged).count() == 1
            && let Some(directory) = self.base.find(path)?
        {
            names.extend(directory.names()?);
        }
        Ok(names)
    }

    /// In order of their paths, so a directory comes before what is in it. Fails for a chosen path that neither state has.
    pub fn changes(&self) -> io::Result<Vec<Change<'a>>> {
        let (mut changes, mut bytes, mut buffer) = (Vec::new(), 0, vec![0; 1 << 16]);
        let mut unseen: BTreeSet<_> = self.paths.iter().collect();
        let base = self.in_base("".as_ref(), &mut buffer)?;
        let root = |outline: Option<&'a TreeIndex>| match outline
            .and_then(|outline| Some((outline, outline.nodes.first()?)))
        {
            Some((outline, node)) => Self::in_upper(outline, node, base.as_ref()),
            None => base.clone(),
        };
        let mut ahead = vec![(PathBuf::new(), [self.before, Some(self.after)].map(root), false)];
        while let Some((path, sides, is_copied_up)) = ahead.pop() {
            if sides.iter().any(Option::is_some) {
                unseen.remove(&path);
            }
            let has_entries = sides.iter().flatten().any(|item| item.kind().is_dir());
            for name in if has_entries { self.names(&path, &sides)? } else { BTreeSet::new() }.iter().rev() {
                let path = path.join(OsStr::from_bytes(name));
                bytes += path.as_os_str().len() + size_of::<Change>();
                if bytes > MAX_BYTES {
                    return Err(too_many());
                }
                if !self.mount_points.contains(&path) {
                    let (entries, is_copied_up) = self.descend(&path, name, &sides, &mut buffer)?;
                    ahead.push((path, entries, is_copied_up));
                }
            }
            let [before, after] = sides;
            let is_the_runtimes = || self.mount_points.iter().any(|point| point.starts_with(&path));
            let verdict = match (&before, &after) {
                (None, None) => continue,
                (None, _) | (_, None) if is_the_runtimes() => continue,
                (None, _) => ChangeKind::Added,
                (_, None) => ChangeKind::Deleted,
                (Some(Item { upper: None, .. }), Some(Item { upper: None, .. })) => continue,
                (Some(before), Some(after)) if self.differ(&path, before, after)? => ChangeKind::Changed,
                _ if is_copied_up => ChangeKind::Same,
                _ => continue,
            };
            let is_chosen = self.paths.iter().any(|chosen| path.starts_with(chosen));
            // Of a directory on the way, only its coming and going matters.
            if is_chosen || before.as_ref().map(Item::kind) != after.as_ref().map(Item::kind) {
                changes.push(Change { path, verdict, before, after, is_copied_up, is_chosen });
            }
        }
        unseen.first().map_or(Ok(changes), |path| {
            Err(io::Error::new(io::ErrorKind::NotFound, Missing((*path).clone())))
        })
    }

    /// What each state has at `path`, which is `name` in these directories, and whether that is a large copy.
    fn descend(
        &self,
        path: &Path,
        name: &[u8],
        above: &[Option<Item<'a>>; 2],
        buffer: &mut [u8],
    ) -> io::Result<([Option<Item<'a>>; 2], bool)> {
        let base = if above.iter().flatten().any(|item| item.is_merged) {
            self.in_base(path, buffer)?
        } else {
            None
        };
        let [before, after] = above.each_ref().map(|directory| {
            let directory = directory.as_ref()?;
            let beneath = base.as_ref().filter(|_| directory.is_merged);
            match directory.upper.and_then(|(outline, node)| Some((outline, *node.children.get(name)?))) {
                Some((outline, child)) => Self::in_upper(outline, &outline.nodes[child], beneath),
                None => beneath.cloned(),
            }
        });
        let is_large = |item: &Option<Item>, is_upper| {
            item.as_ref().is_some_and(|item| item.entry.size >= LARGE && item.upper.is_some() == is_upper)
        };
        let is_copied_up = is_large(&before, false) && is_large(&after, true);
        Ok(([before, after], is_copied_up))
    }
}

/// A chosen path that neither state has.
#[derive(Debug)]
pub struct Missing(pub PathBuf);

impl std::fmt::Display for Missing {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "there is no {:?}", self.0)
    }
}

impl std::error::Error for Missing {}
