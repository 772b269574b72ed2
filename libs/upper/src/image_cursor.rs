//! A position in an image, which follows a walk through the upper above that image.

use std::fs::File;
use std::io;
use std::path::Path;

use crate::pinned::Pinned;

/// The image's directory that lies beneath the walk's current directory, if any does.
///
/// An image never changes, so `..` always leads back. Two descriptors are therefore enough for any depth.
pub struct ImageCursor {
    root: Pinned,
    /// The image's directory that was entered last, and its path.
    dir: Pinned,
    path: Vec<Vec<u8>>,
    /// How the walk came to each of its directories.
    steps: Vec<Step>,
}

enum Step {
    /// The image has no directory beneath this one.
    Absent,
    /// The image's directory is a child of the one before.
    Child,
    /// The image's directory is anywhere. The one before had this path.
    Jump(Vec<Vec<u8>>),
}

/// An inode of the image.
pub struct Lower {
    pub inode: Pinned,
    place: Place,
}

enum Place {
    Name(Vec<u8>),
    Path(Vec<Vec<u8>>),
}

impl ImageCursor {
    pub fn open(image: &Path) -> io::Result<Self> {
        let root = Pinned::new(File::open(image)?)?;
        Ok(Self { dir: Pinned::new(root.file.try_clone()?)?, root, path: Vec::new(), steps: Vec::new() })
    }

    fn current(&self) -> Option<&Pinned> {
        (!matches!(self.steps.last(), Some(Step::Absent))).then_some(&self.dir)
    }

    /// Lists the current directory.
    pub fn names(&self) -> io::Result<Vec<Vec<u8>>> {
        self.current().map_or(Ok(Vec::new()), Pinned::names)
    }

    /// Finds a name in the current directory, or an absolute path. No symbolic link is followed, and nothing outside
    /// the image is found.
    pub fn find(&self, target: &[u8]) -> io::Result<Option<Lower>> {
        let Some(relative) = target.strip_prefix(b"/") else {
            let inode = self.current().map_or(Ok(None), |dir| open_child(dir, target))?;
            return Ok(inode.map(|inode| Lower { inode, place: Place::Name(target.into()) }));
        };
        let names = relative.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let path: Vec<_> = names.map(Vec::from).collect();
        Ok(self.open_path(&path)?.map(|inode| Lower { inode, place: Place::Path(path) }))
    }

    /// Follows the walk into a directory, beneath which lies the directory `lower` or nothing.
    pub fn enter(&mut self, lower: Option<Lower>) {
        let Some(Lower { inode, place }) = lower else { return self.steps.push(Step::Absent) };
        self.dir = inode;
        self.steps.push(match place {
            Place::Name(name) => {
                self.path.push(name);
                Step::Child
            }
            Place::Path(path) => Step::Jump(std::mem::replace(&mut self.path, path)),
        });
    }

    /// Follows the walk back to the parent of its current directory.
    pub fn leave(&mut self) -> io::Result<()> {
        let dir = match self.steps.pop() {
            None | Some(Step::Absent) => return Ok(()),
            Some(Step::Child) => {
                self.path.pop();
                Pinned::open(&self.dir.file, b"..")?
            }
            Some(Step::Jump(path)) => {
                self.path = path;
                self.open_path(&self.path)?
            }
        };
        self.dir = dir.ok_or(io::ErrorKind::NotFound)?;
        Ok(())
    }

    fn open_path(&self, path: &[Vec<u8>]) -> io::Result<Option<Pinned>> {
        let mut inode = Pinned::new(self.root.file.try_clone()?)?;
        for name in path {
            let Some(child) = open_child(&inode, name)? else { return Ok(None) };
            inode = child;
        }
        Ok(Some(inode))
    }
}

fn open_child(parent: &Pinned, name: &[u8]) -> io::Result<Option<Pinned>> {
    let is_name = !matches!(name, b"" | b"." | b"..") && !name.contains(&b'/');
    if is_name && parent.status.is_dir() { Pinned::open(&parent.file, name) } else { Ok(None) }
}
