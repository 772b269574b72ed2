//! A position in a directory tree of any depth, which takes a fixed number of descriptors.
//!
//! Only the root and the deepest directories are open. The others are opened again on the way back up, and
//! are recognized by their inode numbers, so a rename never leads a walk to a directory that it did not enter.

use std::io;

use crate::pinned::{InodeId, Pinned};

/// How many of the deepest directories stay open. Few trees are deeper than this.
const MAX_OPEN_DIRS: usize = 32;

/// The directories from a root down to the current one.
pub struct DirStack {
    root: Pinned,
    levels: Vec<Level>,
}

/// A directory beneath the root.
struct Level {
    name: Vec<u8>,
    id: InodeId,
    state: State,
}

enum State {
    Open(Box<Pinned>),
    Closed,
    /// The directory was moved or removed while it was closed, and cannot be found again.
    Lost,
}

impl DirStack {
    pub fn new(root: Pinned) -> Self {
        Self { root, levels: Vec::new() }
    }

    pub fn root(&self) -> &Pinned {
        &self.root
    }

    /// Returns the current directory, or `None` if another process has moved or removed it.
    pub fn current(&self) -> Option<&Pinned> {
        match self.levels.last().map(|level| &level.state) {
            None => Some(&self.root),
            Some(State::Open(dir)) => Some(dir),
            Some(State::Closed | State::Lost) => None,
        }
    }

    /// Descends into `dir`, which is the entry `name` of the current directory.
    pub fn enter(&mut self, name: Vec<u8>, dir: Pinned) {
        self.levels.push(Level { name, id: dir.id(), state: State::Open(Box::new(dir)) });
        if let Some(level) = self.levels.iter_mut().nth_back(MAX_OPEN_DIRS) {
            level.state = State::Closed;
        }
    }

    /// Returns to the parent of the current directory, and returns the name of the directory that was left.
    /// At the root, this does nothing and returns `None`.
    pub fn leave(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some(child) = self.levels.pop() else { return Ok(None) };
        if let Some(parent) = self.levels.last_mut().filter(|level| matches!(level.state, State::Closed)) {
            let above_child = match &child.state {
                State::Open(dir) => Pinned::open(&dir.file, b"..")?,
                State::Closed | State::Lost => None,
            };
            match above_child.filter(|dir| dir.id() == parent.id) {
                Some(dir) => parent.state = State::Open(Box::new(dir)),
                None => self.reopen_from_root()?,
            }
        }
        Ok(Some(child.name))
    }

    /// Follows the names from the root down for as long as they lead to the directories that were entered.
    /// The last such directory is kept open, and those beneath it are lost.
    fn reopen_from_root(&mut self) -> io::Result<()> {
        let mut deepest: Option<Pinned> = None;
        let mut found = 0;
        for level in &self.levels {
            let parent = deepest.as_ref().unwrap_or(&self.root);
            let Some(dir) = Pinned::open(&parent.file, &level.name)?.filter(|dir| dir.id() == level.id)
            else {
                break;
            };
            deepest = Some(dir);
            found += 1;
        }
        if let Some(dir) = deepest {
            self.levels[found - 1].state = State::Open(Box::new(dir));
        }
        self.levels[found..].iter_mut().for_each(|level| level.state = State::Lost);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::path::{Path, PathBuf};

    use super::*;

    const DEPTH: usize = 3 * MAX_OPEN_DIRS;

    fn path_at(root: &Path, depth: usize) -> PathBuf {
        root.join("d/".repeat(depth))
    }

    /// Makes nested directories and enters them all. Returns the stack, and the identity of each level.
    fn descend(root: &Path) -> (DirStack, Vec<InodeId>) {
        fs::create_dir_all(path_at(root, DEPTH)).unwrap();
        let mut stack = DirStack::new(Pinned::new(File::open(root).unwrap()).unwrap());
        let mut ids = Vec::new();
        for _ in 0..DEPTH {
            let current = stack.current().unwrap();
            ids.push(current.id());
            stack.enter(b"d".into(), Pinned::open(&current.file, b"d").unwrap().unwrap());
        }
        (stack, ids)
    }

    /// Leaves every directory, and returns the directory that was then current at each depth.
    fn ascend(mut stack: DirStack) -> Vec<Option<InodeId>> {
        let mut ids = Vec::new();
        while stack.leave().unwrap().is_some() {
            ids.insert(0, stack.current().map(Pinned::id));
        }
        ids
    }

    #[test]
    fn a_moved_directory_does_not_lead_the_walk_to_its_new_parent() {
        let root = tempfile::tempdir().unwrap();
        let (stack, ids) = descend(root.path());
        fs::rename(path_at(root.path(), 20), root.path().join("moved")).unwrap();
        assert_eq!(ascend(stack), ids.into_iter().map(Some).collect::<Vec<_>>());
    }

    #[test]
    fn only_the_directories_that_cannot_be_reached_from_either_end_are_lost() {
        let root = tempfile::tempdir().unwrap();
        let (stack, ids) = descend(root.path());
        fs::rename(path_at(root.path(), 20), root.path().join("lower")).unwrap();
        fs::rename(path_at(root.path(), 10), root.path().join("middle")).unwrap();
        fs::create_dir_all(path_at(root.path(), 20)).unwrap();
        let expected =
            ids.into_iter().enumerate().map(|(depth, id)| (!(10..20).contains(&depth)).then_some(id));
        assert_eq!(ascend(stack), expected.collect::<Vec<_>>());
    }
}
