//! Reads the changes that lead from one upper of an image to another.
//!
//! The host's root filesystem shows the upper that was last written back. Since then the guest may have changed files,
//! removed them, or gone back to a checkpoint in which they were still the image's.

use std::io;

use rustix::fs::FileType;
use smolder_proto::{Entry, Extent};
use smolder_upper::{Found, Source, is_whiteout};

/// The indexes of the three sources.
const OLD: usize = 0;
const NEW: usize = 1;
const IMAGE: usize = 2;

/// The [`Source`] for an upper that turns the old tree into the new one. It has no opaque directory.
pub struct Delta {
    /// The old upper, the new upper and the image. An upper is missing if nothing has been saved.
    sources: [Option<Box<dyn Source>>; 3],
    /// The directories from the root down to the current one.
    dirs: Vec<Dir>,
    /// The source of the node that was found last, unless that node is a whiteout.
    found_in: Option<usize>,
    /// The node that was found last, if it is a directory.
    found_dir: Dir,
}

/// A directory of the new tree.
#[derive(Clone, Copy, Default)]
struct Dir {
    /// Which of the sources have a directory at this path.
    is_in: [bool; 3],
    /// Whether the image's entries show through the old upper, and whether they show through the new one.
    shows_image: [bool; 2],
}

pub(crate) fn is_dir(entry: &Entry) -> bool {
    FileType::from_raw_mode(entry.mode).is_dir()
}

/// Returns a node that stands for a removed name.
pub(crate) fn whiteout() -> Found {
    Found {
        entry: Entry { mode: FileType::CharacterDevice.as_raw_mode(), ..Entry::default() },
        link_id: None,
    }
}

impl Delta {
    /// Neither upper may refer to the image. No data is read from `old`.
    pub fn new(old: Option<Box<dyn Source>>, new: Option<Box<dyn Source>>, image: Box<dyn Source>) -> Self {
        Self { sources: [old, new, Some(image)], dirs: Vec::new(), found_in: None, found_dir: Dir::default() }
    }

    /// Returns the sources that have the directory `dir`, each with its index.
    fn sources_of(&mut self, dir: Dir) -> impl Iterator<Item = (usize, &mut Box<dyn Source>)> {
        let sources = self.sources.iter_mut().enumerate().filter(move |(index, _)| dir.is_in[*index]);
        sources.filter_map(|(index, source)| Some((index, source.as_mut()?)))
    }

    fn current_dir(&self) -> Dir {
        self.dirs.last().copied().unwrap_or_default()
    }

    /// Returns whether both uppers have found the same version of a file.
    fn is_unchanged(&self) -> bool {
        let [old, new] =
            [OLD, NEW].map(|upper| self.sources[upper].as_ref().and_then(|source| source.version()));
        old.is_some() && old == new
    }
}

impl Source for Delta {
    fn find_root(&mut self) -> io::Result<Found> {
        let is_in = self.sources.each_ref().map(Option::is_some);
        self.found_dir = Dir { is_in, shows_image: [true; 2] };
        let top = if is_in[NEW] { NEW } else { IMAGE };
        let mut root = whiteout();
        for (index, source) in self.sources_of(self.found_dir) {
            let mut found = source.find_root()?;
            source.describe(&mut found.entry)?;
            if index == top {
                root = found;
            }
        }
        self.found_in = Some(top);
        Ok(root)
    }

    fn find(&mut self, name: &[u8]) -> io::Result<Option<Found>> {
        let parent = self.current_dir();
        let mut nodes = [None, None, None];
        for (index, source) in self.sources_of(parent) {
            nodes[index] = source.find(name)?;
            if let Some(Found { entry, .. }) = nodes[index].as_mut().filter(|found| is_dir(&found.entry)) {
                source.describe(entry)?;
            }
        }
        // For the old tree and the new one, this is the source whose node the tree shows.
        let [old, new] = [OLD, NEW].map(|upper| match &nodes[upper] {
            Some(found) => (!is_whiteout(&found.entry)).then_some(upper),
            None => (parent.shows_image[upper] && nodes[IMAGE].is_some()).then_some(IMAGE),
        });
        self.found_in = new;
        let Some(new) = new else { return Ok(old.map(|_| whiteout())) };

        let is_in = nodes.each_ref().map(|node| node.as_ref().is_some_and(|found| is_dir(&found.entry)));
        let shows_image = [OLD, NEW].map(|upper| {
            let is_clear = nodes[upper].as_ref().is_none_or(|found| is_in[upper] && !found.entry.opaque);
            parent.shows_image[upper] && is_in[IMAGE] && is_clear
        });
        self.found_dir = Dir { is_in, shows_image };
        let found = nodes[new].take().expect("the new tree shows this node");
        // A file with several names is always written, because one of its other names may be new.
        let is_same = match old {
            Some(IMAGE) => new == IMAGE,
            Some(_) => new == NEW && !is_in[NEW] && found.link_id.is_none() && self.is_unchanged(),
            None => false,
        };
        // The two sources may use the same numbers for their files with several names.
        let link_id = found.link_id.map(|id| id ^ (u128::from(new == IMAGE) << 127));
        Ok((!is_same).then_some(Found { entry: Entry { opaque: false, ..found.entry }, link_id }))
    }

    /// A directory was described when it was found.
    fn describe(&mut self, entry: &mut Entry) -> io::Result<()> {
        if let Some(source) =
            self.found_in.and_then(|index| self.sources[index].as_mut()).filter(|_| !is_dir(entry))
        {
            source.describe(entry)?;
        }
        crate::xattrs::for_host(entry);
        Ok(())
    }

    fn next_extent(&mut self) -> io::Result<Option<Extent>> {
        self.found_in
            .and_then(|index| self.sources[index].as_mut())
            .map_or(Ok(None), |source| source.next_extent())
    }

    fn enter(&mut self, name: &[u8]) {
        self.sources_of(self.found_dir).for_each(|(_, source)| source.enter(name));
        self.dirs.push(self.found_dir);
    }

    fn names(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let dir = self.current_dir();
        let mut names = Vec::new();
        for (index, source) in self.sources_of(dir) {
            if index != IMAGE || dir.shows_image[OLD] != dir.shows_image[NEW] {
                names.append(&mut source.names()?);
            }
        }
        Ok(names)
    }

    fn leave(&mut self) -> io::Result<()> {
        let dir = self.dirs.pop().unwrap_or_default();
        self.sources_of(dir).try_for_each(|(_, source)| source.leave())
    }
}
