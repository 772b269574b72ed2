//! Finds the first file of each group of hard links again, so that further names can be linked to it.
//!
//! There can be too many groups to keep each file open, and a file can lie too deep to walk to it from the
//! root for each link. So each name on the way to such a file is recorded once, and a few directories are kept
//! open as starting points. A search then passes fewer than twice [`SPACING`] names.

use std::collections::HashMap;
use std::fs::File;
use std::io;

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::pinned::Pinned;

/// A directory is kept open if its depth is a multiple of this, and a search has led at least this many levels
/// beneath it. There is therefore at most one descriptor for this many directories.
const SPACING: usize = 512;
/// The kernel's limit on a path, which includes the final NUL.
const MAX_PATH_BYTES: usize = 4096;

/// The paths of the files that have further names to come.
#[derive(Default)]
pub struct LinkTargets {
    components: Vec<Component>,
    /// The components of the path that was recorded last, as far as the stream has not left them.
    current_path: Vec<usize>,
    /// The last component of each group's path.
    groups: HashMap<u64, usize>,
    /// The directories that are kept open, by their components.
    open_dirs: HashMap<usize, File>,
}

/// One name in a path. Paths share the components that they begin with.
struct Component {
    /// The preceding component, or `None` for a name in the root.
    parent: Option<usize>,
    name: Vec<u8>,
}

impl LinkTargets {
    /// Notes that the stream has come to an entry at `depth`, and so has left all entries as deep as that.
    pub fn move_to_depth(&mut self, depth: usize) {
        self.current_path.truncate(depth.saturating_sub(1));
    }

    /// Records the first file of `group`, which is at `depth`. `name_at` returns the name that the file's path
    /// has at a depth, and is asked only for the names that are not recorded yet.
    pub fn insert<'a>(&mut self, group: u64, depth: usize, name_at: impl Fn(usize) -> &'a [u8]) {
        for level in self.current_path.len() + 1..=depth {
            let parent = self.current_path.last().copied();
            self.current_path.push(self.components.len());
            self.components.push(Component { parent, name: name_at(level).into() });
        }
        self.groups.extend(self.current_path.last().map(|&file| (group, file)));
    }

    /// Opens the first file of `group`, or returns `None` if the group has none yet.
    pub fn open(&mut self, root: &Pinned, group: u64) -> io::Result<Option<Pinned>> {
        let Some(&file) = self.groups.get(&group) else { return Ok(None) };
        let mut start = Some(file);
        let mut path = Vec::new();
        while let Some(component) = start.filter(|component| !self.open_dirs.contains_key(component)) {
            path.push(component);
            start = self.components[component].parent;
        }
        path.reverse();

        let mut rest = &path[..];
        while rest.len() >= 2 * SPACING {
            let (stretch, beneath) = rest.split_at(SPACING);
            let dir = self.walk(start.map_or(&root.file, |start| &self.open_dirs[&start]), stretch)?;
            let end = stretch[SPACING - 1];
            self.open_dirs.insert(end, dir);
            start = Some(end);
            rest = beneath;
        }
        Pinned::new(self.walk(start.map_or(&root.file, |start| &self.open_dirs[&start]), rest)?).map(Some)
    }

    /// Opens what `components` lead to from the directory `start`, with as few system calls as possible.
    fn walk(&self, start: &File, components: &[usize]) -> io::Result<File> {
        let open = |dir: &Option<File>, path: &[u8]| {
            let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            openat2(dir.as_ref().unwrap_or(start), path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
                .map(File::from)
        };
        let mut dir = None;
        let mut path = vec![b'.'];
        for &component in components {
            let name = &self.components[component].name;
            if path.len() + 1 + name.len() >= MAX_PATH_BYTES {
                dir = Some(open(&dir, &path)?);
                path.truncate(1);
            }
            path.push(b'/');
            path.extend(name);
        }
        Ok(open(&dir, &path)?)
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::mkdirat;

    use super::*;
    use crate::remove::remove_contents;

    #[test]
    fn a_deep_file_is_found_again_without_a_walk_from_the_root_and_with_few_descriptors() {
        const DEPTH: usize = 4 * SPACING;
        const NAME: &[u8] = &[b'n'; 255];
        let temporary = tempfile::tempdir().unwrap();
        let root = Pinned::new(File::open(&temporary).unwrap()).unwrap();
        let mut deepest = Pinned::new(File::open(&temporary).unwrap()).unwrap();
        for _ in 0..DEPTH {
            mkdirat(&deepest.file, NAME, Mode::RWXU).unwrap();
            deepest = Pinned::open(&deepest.file, NAME).unwrap().unwrap();
        }
        let mut targets = LinkTargets::default();
        targets.insert(7, DEPTH, |_| NAME);

        let first = targets.open(&root, 7).unwrap().unwrap();
        rustix::fs::renameat(&root.file, NAME, &root.file, "moved").unwrap();
        let second = targets.open(&root, 7).unwrap().unwrap();
        remove_contents(temporary.path()).unwrap();
        assert_eq!([first.id(), second.id()], [deepest.id(); 2]);
        assert_eq!(targets.open_dirs.len(), 3);
    }
}
