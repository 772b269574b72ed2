//! Lists the entries of a staged directory's upper that the host has too, so that the guest can release them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use prost::Message;
use smolder_proto::{Applied, AppliedEntry, Xattr};
use smolder_store::AtomicFile;

use crate::compare::{Change, ChangeKind, Comparison};
use crate::index::{Node, file_type};

impl Comparison<'_> {
    /// Returns the selected entries of the later upper, except for those at the paths of `unapplied`. `tree` is the
    /// upper's number in the guest.
    pub fn applied_entries(&self, tree: u32, unapplied: &[Change]) -> io::Result<Vec<AppliedEntry>> {
        let differs = |change: &&Change| change.kind != ChangeKind::Same;
        let unapplied: HashSet<&Path> =
            unapplied.iter().filter(differs).map(|change| &*change.path).collect();
        let mut applied = Vec::new();
        let mut stack = Vec::from_iter(self.after.root().map(|root| (PathBuf::new(), root)));
        while let Some((path, node)) = stack.pop() {
            // An opaque directory hides the host's files, so releasing an entry in it would delete that path.
            if node.entry.opaque || self.mount_points.contains(&path) {
                continue;
            }
            for name in node.children.keys() {
                let child = self.after.child(node, name).expect("the directory has this name");
                stack.push((path.join(OsStr::from_bytes(name)), child));
            }
            if path.parent().is_some()
                && self.is_selected(&path)
                && !unapplied.contains(&*path)
                && !self.mount_points.iter().any(|point| point.starts_with(&path))
                && !node.entry.xattrs.iter().any(is_users_own)
            {
                applied.push((path, node));
            }
        }
        let mut group_sizes = HashMap::<u64, u32>::new();
        for (_, node) in applied.iter().filter(|(_, node)| node.entry.link_group != 0) {
            *group_sizes.entry(node.entry.link_group).or_default() += 1;
        }
        let describe = |(path, node): &(PathBuf, &Node)| {
            let other_names = group_sizes.get(&node.entry.link_group).map_or(0, |size| size - 1);
            Ok(AppliedEntry { tree, other_names, ..self.describe(path, node)? })
        };
        applied.iter().map(describe).collect()
    }

    fn describe(&self, path: &Path, node: &Node) -> io::Result<AppliedEntry> {
        let entry = &node.entry;
        let content = if file_type(entry).is_symlink() {
            entry.target.clone()
        } else if entry.size > 0 && entry.digest.is_empty() {
            smolder_sparse::digest(self.after.spool(), node.spool_offset..node.spool_offset + entry.size)?
                .into()
        } else {
            entry.digest.clone()
        };
        let path = path.as_os_str().as_bytes().into();
        Ok(AppliedEntry {
            path,
            mode: entry.mode,
            uid: entry.uid,
            gid: entry.gid,
            size: entry.size,
            content,
            ..AppliedEntry::default()
        })
    }
}

/// An apply writes no extended attributes, so an entry with one of these must stay in the upper to keep it.
fn is_users_own(xattr: &Xattr) -> bool {
    xattr.name.starts_with(b"user.") || xattr.name == b"security.capability"
}

/// Adds `entries` to the file at `path`, which lists what the guest has yet to release. The old file is not changed,
/// since checkpoints have hard links to it.
pub fn record_applied(path: &Path, entries: Vec<AppliedEntry>) -> io::Result<()> {
    let earlier = match std::fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Applied::default(),
        bytes => Applied::decode(&bytes?[..])?,
    };
    let all = earlier.entries.into_iter().chain(entries);
    let by_path: BTreeMap<_, _> = all.map(|entry| ((entry.tree, entry.path.clone()), entry)).collect();
    // In descending order, the entries of a directory come before that directory.
    let applied = Applied { entries: by_path.into_values().rev().collect() };
    let replacement = AtomicFile::create(path)?;
    io::Write::write_all(&mut replacement.file(), &applied.encode_to_vec())?;
    replacement.commit()
}
