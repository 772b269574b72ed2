//! Reads a stack of uppers as a stream of pieces.

use std::collections::{HashMap, VecDeque};
use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::FileType;
use smolder_proto::{Entry, Piece, Selection, piece};
use smolder_sparse::Digest;

use crate::batch::entry_pieces;
use crate::dir_source::DirSource;
use crate::source::{Found, Source};

/// The index of a source, and the [`Found::link_id`] of one of its nodes.
type LinkKey = (usize, u128);

/// The pieces of the single upper that has the same effect as a stack of uppers.
///
/// Entries come depth first and sorted by name, so equal stacks give equal pieces. An upper that refers to its image
/// can be part of a stack only through a [`Resolver`](crate::Resolver).
pub struct Pieces {
    /// The uppers, topmost first.
    sources: Vec<Box<dyn Source>>,
    has_begun: bool,
    /// The directories from the root down to the one that is being read.
    open: Vec<OpenDir>,
    /// The pieces of the latest entry that have not been returned yet, without its extents.
    queued: VecDeque<Piece>,
    /// The source of the file whose extents come next.
    data_source: Option<usize>,
    /// The link group of each node with several names.
    link_groups: HashMap<LinkKey, u64>,
    selection: Option<Selection>,
    /// Whether files come with disk runs in place of their extents.
    is_in_place: bool,
}

/// A directory that is being read.
struct OpenDir {
    /// The sources that contribute to the directory, topmost first.
    sources: Vec<usize>,
    /// The names that are still to be read, in reverse order.
    names: Vec<Vec<u8>>,
    /// The directory's path, if the directory is not selected itself but is an ancestor of selected paths.
    ancestor_path: Option<PathBuf>,
}

impl Pieces {
    /// Begins to read `sources`, which come topmost first. There must be at least one.
    pub fn new(sources: Vec<Box<dyn Source>>) -> Self {
        Self {
            sources,
            has_begun: false,
            open: Vec::new(),
            queued: VecDeque::new(),
            data_source: None,
            link_groups: HashMap::new(),
            selection: None,
            is_in_place: false,
        }
    }

    /// Begins to read the directories `uppers`, which come topmost first. There must be at least one.
    pub fn open(uppers: &[impl AsRef<Path>]) -> io::Result<Self> {
        let mut sources = Vec::<Box<dyn Source>>::new();
        for upper in uppers {
            sources.push(Box::new(DirSource::open(upper.as_ref())?));
        }
        Ok(Self::new(sources))
    }

    /// Limits the stream to the selected paths and their ancestors. A file above the selection's size limit
    /// gets a digest in place of its data.
    #[must_use]
    pub fn select(self, selection: Selection) -> Self {
        Self { selection: Some(selection), ..self }
    }

    /// Gives each file the places of its data on the upper's disk, and not the data itself.
    #[must_use]
    pub fn in_place(self) -> Self {
        Self { is_in_place: true, ..self }
    }

    fn next_data(&mut self) -> io::Result<Option<piece::Kind>> {
        let Some(source) = self.data_source.map(|source| &mut self.sources[source]) else { return Ok(None) };
        Ok(if self.is_in_place {
            source.next_disk_run()?.map(piece::Kind::DiskRun)
        } else {
            source.next_extent()?.map(piece::Kind::Extent)
        })
    }

    fn next_piece(&mut self) -> io::Result<Option<Piece>> {
        if let Some(piece) = self.queued.pop_front() {
            return Ok(Some(piece));
        }
        if let Some(data) = self.next_data()? {
            return Ok(Some(Piece { kind: Some(data) }));
        }
        self.data_source = None;
        let entry = self.next_entry()?;
        self.queued.extend(entry.into_iter().flat_map(entry_pieces));
        Ok(self.queued.pop_front())
    }

    fn next_entry(&mut self) -> io::Result<Option<Entry>> {
        let mut stack = Vec::new();
        if !std::mem::replace(&mut self.has_begun, true) {
            for (index, source) in self.sources.iter_mut().enumerate() {
                stack.push((index, source.find_root()?));
            }
            return self.visit(Vec::new(), stack).map(Some);
        }
        while let Some(dir) = self.open.last_mut() {
            let Some(name) = dir.names.pop() else {
                dir.sources.iter().try_for_each(|&source| self.sources[source].leave())?;
                self.open.pop();
                continue;
            };
            for &source in &dir.sources {
                stack.extend(self.sources[source].find(&name)?.map(|found| (source, found)));
            }
            if !stack.is_empty() {
                return self.visit(name, stack).map(Some);
            }
        }
        Ok(None)
    }

    /// Returns the entry for `name`, and prepares to read what the entry contains. `stack` has each source
    /// that has this name, topmost first, with the node that it found.
    fn visit(&mut self, name: Vec<u8>, mut stack: Vec<(usize, Found)>) -> io::Result<Entry> {
        let (source, top) = stack.remove(0);
        let mut entry = Entry { depth: self.open.len().try_into().unwrap_or(u32::MAX), name, ..top.entry };
        if is_dir(&entry) {
            self.enter_dir(&mut entry, source, stack)?;
        } else {
            self.enter_file(&mut entry, source, top.link_id.map(|id| (source, id)))?;
        }
        Ok(entry)
    }

    /// Merges the directory of the source `top` with those beneath it as overlayfs does, and lists the result.
    fn enter_dir(&mut self, entry: &mut Entry, top: usize, beneath: Vec<(usize, Found)>) -> io::Result<()> {
        self.sources[top].describe(entry)?;
        let mut sources = vec![top];
        // An opaque directory hides all that lies beneath it, and so does anything that is not a directory.
        for (source, Found { entry: mut lower, .. }) in beneath {
            if entry.opaque || !is_dir(&lower) {
                entry.opaque = true;
                break;
            }
            self.sources[source].describe(&mut lower)?;
            entry.opaque = lower.opaque;
            sources.push(source);
        }

        let (ancestor_path, selected_names) = self.selected_children(&entry.name).unzip();
        let mut names = selected_names.unwrap_or_default();
        for &source in &sources {
            self.sources[source].enter(&entry.name);
            if ancestor_path.is_none() {
                names.append(&mut self.sources[source].names()?);
            }
        }
        names.sort_unstable_by(|a, b| b.cmp(a));
        names.dedup();
        self.open.push(OpenDir { sources, names, ancestor_path });
        Ok(())
    }

    /// Returns the path of the subdirectory `name`, and the names in it that lead to selected paths. Returns
    /// `None` if everything in the subdirectory is to be read.
    fn selected_children(&self, name: &[u8]) -> Option<(PathBuf, Vec<Vec<u8>>)> {
        let selection = self.selection.as_ref()?;
        let parent_path = match self.open.last() {
            Some(parent) => parent.ancestor_path.as_deref()?,
            None => Path::new(""),
        };
        let path = parent_path.join(OsStr::from_bytes(name));
        let mut names = Vec::new();
        for selected in &selection.paths {
            if let Ok(rest) = Path::new(OsStr::from_bytes(selected)).strip_prefix(&path) {
                // If no component is left, the subdirectory itself is selected.
                let child = rest.iter().next()?;
                names.push(child.as_bytes().to_vec());
            }
        }
        Some((path, names))
    }

    /// Completes the entry of anything but a directory, and notes whether its data is to follow.
    fn enter_file(&mut self, entry: &mut Entry, source: usize, link: Option<LinkKey>) -> io::Result<()> {
        if let Some(link) = link {
            let new_group = self.link_groups.len() as u64 + 1;
            entry.link_group = *self.link_groups.entry(link).or_insert(new_group);
            if entry.link_group != new_group {
                return Ok(());
            }
        }
        self.sources[source].describe(entry)?;
        if self.selection.as_ref().is_some_and(|selection| entry.size > selection.largest_file) {
            entry.digest = self.digest(source)?.into();
        } else if entry.size > 0 {
            self.data_source = Some(source);
        }
        Ok(())
    }

    /// Returns the digest of the file that `source` has found.
    fn digest(&mut self, source: usize) -> io::Result<[u8; 32]> {
        let mut digest = Digest::default();
        while let Some(extent) = self.sources[source].next_extent()? {
            digest.add(extent.offset, &extent.bytes);
        }
        Ok(digest.finish())
    }
}

impl Iterator for Pieces {
    type Item = io::Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_piece().transpose()
    }
}

fn is_dir(entry: &Entry) -> bool {
    FileType::from_raw_mode(entry.mode).is_dir()
}
