//! What the host has been told of each inode, and the changes that bring the host up to date.

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::unix::fs::MetadataExt;

use rustix::fs::Dir;
use smolder_proto::change::Kind;
use smolder_proto::{Change, Empty, Entry, Hole, Link, Listing};
use smolder_upper::{Pinned, split_off_xattrs};

use crate::chunks::{FileScan, Hashes, truncate};
use crate::events::Events;
use crate::handle::{Handle, is_open_for_writing};
use crate::restored::Restored;
use crate::write_log::WriteLog;

const MAX_LINKS_PER_LISTING: usize = 1000;
/// A smaller file is quick to read whole, so the [`WriteLog`] does not watch it.
const MIN_WATCHED_BYTES: u64 = 32 << 20;
const READ_FLAGS: i32 = libc::O_RDONLY | libc::O_NOATIME;

/// How much of an inode may have changed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Attributes,
    /// The attributes, and the file's data or the directory's entries.
    Content,
}

/// An inode that a listing has named to the host.
struct Known {
    handle: Handle,
    /// A hash of the attributes that the host has, if it has any.
    attributes: Option<u64>,
    contents: Contents,
    /// Whether the inode has been examined since it was discovered.
    is_examined: bool,
}

/// What the host has of a file's data.
#[derive(Clone, Default)]
struct Contents {
    /// The size and the hashes of the data, if they are known.
    data: Option<(u64, Hashes)>,
    /// Whether the data was still in the image when the file was last examined.
    is_metacopy: bool,
}

/// The guest's record of the host's copy. It reads the inodes that are queued, a step at a time.
pub struct Inodes {
    root: File,
    known: HashMap<u64, Known>,
    restored: Restored,
    open_for_writing: HashSet<u64>,
    queue: VecDeque<(u64, Scope)>,
    /// The file that is being compared, with its inode's number and its size.
    scan: Option<(u64, u64, FileScan)>,
    /// The changes that have been found and not yet taken.
    changes: VecDeque<Change>,
    /// The inodes that have been examined since the last commit, each with its contents as of that commit.
    /// [`Self::abort`] restores those contents.
    uncommitted: HashMap<u64, Contents>,
    /// The first large file starts the log. If the kernel cannot run it, large files are read whole like small ones.
    write_log: OnceCell<Option<WriteLog>>,
    xattr_buffer: Vec<u8>,
}

impl Inodes {
    pub fn new(root: File, mut restored: Restored) -> Self {
        restored.finish_file();
        Self {
            root,
            known: HashMap::new(),
            restored,
            open_for_writing: HashSet::new(),
            queue: VecDeque::new(),
            scan: None,
            changes: VecDeque::new(),
            uncommitted: HashMap::new(),
            write_log: OnceCell::new(),
            xattr_buffer: Vec::new(),
        }
    }

    pub fn root(&self) -> &File {
        &self.root
    }

    pub fn is_known(&self, inode: u64) -> bool {
        self.known.contains_key(&inode)
    }

    /// Returns whether a file counts as unchanged since its restore.
    pub fn is_as_restored(&self, inode: u64) -> bool {
        self.restored.get(inode).is_some_and(|file| !file.is_written)
    }

    pub fn has_files_open_for_writing(&self) -> bool {
        !self.open_for_writing.is_empty()
    }

    /// Notes that a restored file may no longer have the data that it was restored with.
    pub fn mark_written(&mut self, inode: u64) {
        self.restored.mark_written(inode);
    }

    /// Notes that the host no longer has the commit from which the files were restored.
    pub fn forget_restored(&mut self) {
        self.restored = Restored::default();
    }

    /// Forgets an inode that has been deleted.
    pub fn forget(&mut self, inode: u64) {
        self.known.remove(&inode);
        self.open_for_writing.remove(&inode);
        self.forget_writes(inode);
    }

    /// Has the next scan of a file compare all of it.
    fn forget_writes(&mut self, inode: u64) {
        if let Some(Some(log)) = self.write_log.get_mut() {
            log.forget(inode);
        }
    }

    /// Returns whether the file is open for writing and was not known to be.
    pub fn has_new_writer(&self, handle: Handle) -> io::Result<bool> {
        if self.open_for_writing.contains(&handle.inode) {
            return Ok(false);
        }
        // Opening a FIFO or a device has side effects, so the type is checked first.
        let Some(inode) = handle.open(&self.root, libc::O_PATH)? else { return Ok(false) };
        let file = if inode.metadata()?.is_file() { handle.open(&self.root, READ_FLAGS)? } else { None };
        Ok(file.is_some_and(|file| is_open_for_writing(&file)))
    }

    /// Has the host forget every inode, and queues the root, through which all others will be found.
    pub fn reset(&mut self) -> io::Result<()> {
        self.known.clear();
        self.open_for_writing.clear();
        let root = Handle::find(&self.root, c".")?.ok_or(io::ErrorKind::NotFound)?;
        self.emit(root.inode, Kind::Reset(Empty {}));
        self.discover(root);
        Ok(())
    }

    /// Queues the inodes in `dirty`, and every file that is open for writing.
    pub fn enqueue(&mut self, mut dirty: HashMap<u64, Scope>) {
        dirty.extend(self.open_for_writing.iter().map(|&inode| (inode, Scope::Content)));
        self.queue.extend(dirty);
    }

    /// Takes the next change that has been found.
    pub fn take_change(&mut self) -> Option<Change> {
        self.changes.pop_front()
    }

    /// Does a small part of the queued work. Returns false if there was none.
    pub fn step(&mut self, events: &Events) -> io::Result<bool> {
        if self.scan.is_some() {
            self.continue_scan()?;
        } else if let Some((inode, scope)) = self.queue.pop_front() {
            let was_uncommitted = self.uncommitted.contains_key(&inode);
            if let Some(known) = self.known.get(&inode) {
                self.uncommitted.entry(inode).or_insert_with(|| known.contents.clone());
            }
            self.examine(events, inode, scope)?;
            if !was_uncommitted && self.changes.is_empty() && self.scan.is_none() {
                self.uncommitted.remove(&inode);
            }
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Notes that the host has made all changes durable.
    pub fn commit(&mut self) {
        self.uncommitted = HashMap::new();
        self.queue = VecDeque::new();
    }

    /// Notes that the host has dropped the changes since the last commit. Returns the inodes to read again.
    pub fn abort(&mut self) -> Vec<u64> {
        self.changes.clear();
        self.scan = None;
        let mut inodes: Vec<_> = self.queue.drain(..).map(|(inode, _)| inode).collect();
        for (inode, contents) in std::mem::take(&mut self.uncommitted) {
            // The failed save has taken the file's written ranges from the log, so the next scan must compare all of it.
            self.forget_writes(inode);
            if let Some(known) = self.known.get_mut(&inode) {
                known.attributes = None;
                known.contents = contents;
            }
            inodes.push(inode);
        }
        inodes
    }

    fn emit(&mut self, inode: u64, kind: Kind) {
        self.uncommitted.entry(inode).or_default();
        self.changes.push_back(Change { inode, kind: Some(kind) });
    }

    /// Queues an inode that a listing names, unless it is known.
    fn discover(&mut self, handle: Handle) {
        if !self.is_known(handle.inode) {
            let known = Known {
                handle,
                attributes: None,
                contents: Contents { data: Some((0, Hashes::new())), is_metacopy: false },
                is_examined: false,
            };
            self.known.insert(handle.inode, known);
            self.queue.push_back((handle.inode, Scope::Content));
        }
    }

    fn examine(&mut self, events: &Events, inode: u64, mut scope: Scope) -> io::Result<()> {
        let Some(known) = self.known.get_mut(&inode) else { return Ok(()) };
        let handle = known.handle;
        let Some(opened) = handle.open(&self.root, libc::O_PATH)? else {
            self.forget(inode);
            return Ok(());
        };
        // The watch begins before the inode is read, so that no change falls between the two.
        let is_new = !known.is_examined;
        if is_new {
            events.watch_inode(&opened)?;
            known.is_examined = true;
        }
        let pinned = Pinned::new(opened)?;
        // An inode whose last name is gone can never get another.
        if pinned.status.nlink() == 0 {
            self.forget(inode);
            return Ok(());
        }
        self.xattr_buffer.resize(64 << 10, 0);
        let entry = pinned.entry(Vec::new(), &mut self.xattr_buffer)?;
        let known = self.known.get_mut(&inode).expect("only known inodes are examined");
        // When overlayfs copies a metacopy's data up, it may report only a change of attributes.
        if std::mem::replace(&mut known.contents.is_metacopy, entry.is_metacopy) && !entry.is_metacopy {
            known.contents.data = None;
            scope = Scope::Content;
        }
        self.send_attributes(inode, entry);
        match scope {
            Scope::Content if pinned.status.is_dir() => self.send_listing(handle),
            Scope::Content if pinned.status.is_file() => {
                let size = pinned.status.len();
                if is_new && self.inherit(inode, size) { Ok(()) } else { self.begin_scan(handle, size) }
            }
            _ => Ok(()),
        }
    }

    fn send_attributes(&mut self, inode: u64, mut entry: Entry) {
        let hash = Some(hash_attributes(&entry));
        let known = self.known.get_mut(&inode).expect("only known inodes are examined");
        if std::mem::replace(&mut known.attributes, hash) == hash {
            return;
        }
        // The host drops the data beyond this size, even if the file grows again before its data is compared.
        if let Some((size, hashes)) = known.contents.data.as_mut().filter(|(size, _)| entry.size < *size) {
            *size = entry.size;
            truncate(hashes, entry.size);
        }
        let further = split_off_xattrs(&mut entry);
        self.emit(inode, Kind::Attributes(Box::new(entry)));
        further.into_iter().for_each(|xattr| self.emit(inode, Kind::Xattr(xattr)));
    }

    fn send_listing(&mut self, handle: Handle) -> io::Result<()> {
        let Some(dir) = handle.open(&self.root, READ_FLAGS | libc::O_DIRECTORY)? else { return Ok(()) };
        let mut listing = Listing::default();
        for entry in Dir::new(dir.try_clone()?)? {
            let entry = entry?;
            let name = entry.file_name();
            if matches!(name.to_bytes(), b"." | b"..") {
                continue;
            }
            let mut inode = entry.ino();
            if !self.is_known(inode) {
                let Some(child) = Handle::find(&dir, name)? else { continue };
                inode = child.inode;
                self.discover(child);
            }
            listing.links.push(Link { name: name.to_bytes().into(), inode });
            if listing.links.len() == MAX_LINKS_PER_LISTING {
                let full = std::mem::replace(&mut listing, Listing { continues: true, links: Vec::new() });
                self.emit(handle.inode, Kind::Listing(full));
            }
        }
        self.emit(handle.inode, Kind::Listing(listing));
        Ok(())
    }

    /// Tells the host to reuse the data that it has for a restored file. `size` is the file's present size. Returns
    /// true if the file has not been written since the restore, and so needs no scan.
    fn inherit(&mut self, inode: u64, size: u64) -> bool {
        let Some(file) = self.restored.get(inode) else { return false };
        let mut data = self.restored.data(file);
        if file.is_written && data.is_none() {
            return false;
        }
        self.emit(inode, Kind::Inherit(file.number));
        if let Some((old_size, hashes)) = data.as_mut().filter(|(old_size, _)| size < *old_size) {
            *old_size = size;
            truncate(hashes, size);
            self.emit(inode, Kind::Hole(Hole { first_block: size.div_ceil(4096), end_block: u64::MAX }));
        }
        self.known.entry(inode).and_modify(|known| known.contents.data = data);
        !file.is_written
    }

    fn begin_scan(&mut self, handle: Handle, size: u64) -> io::Result<()> {
        let inode = handle.inode;
        let earlier = self.known.get_mut(&inode).and_then(|known| known.contents.data.take());
        let Some(file) = handle.open(&self.root, READ_FLAGS)? else { return Ok(()) };
        // This check comes before the read. A writer that opens the file after the check causes an event.
        if is_open_for_writing(&file) {
            self.open_for_writing.insert(inode);
        } else {
            self.open_for_writing.remove(&inode);
        }
        let (old_size, hashes) = earlier.unwrap_or_else(|| {
            self.emit(inode, Kind::Hole(Hole { first_block: 0, end_block: u64::MAX }));
            (0, Hashes::new())
        });
        let written = if size >= MIN_WATCHED_BYTES { self.written_ranges(inode, &file)? } else { None };
        let mut ranges = written.unwrap_or_else(|| std::iter::once(0..size).collect());
        // A write is marked before it changes the file's size, so the last scan may have missed what was appended.
        ranges.extend((old_size < size).then_some(old_size..size));
        self.scan = Some((inode, size, FileScan::new(file, size, hashes, &ranges)));
        Ok(())
    }

    fn written_ranges(&mut self, inode: u64, file: &File) -> io::Result<Option<Vec<std::ops::Range<u64>>>> {
        self.write_log.get_or_init(|| WriteLog::start().ok());
        self.write_log.get_mut().and_then(Option::as_mut).map_or(Ok(None), |log| log.take(inode, file))
    }

    fn continue_scan(&mut self) -> io::Result<()> {
        let Some((inode, _, scan)) = &mut self.scan else { return Ok(()) };
        let inode = *inode;
        let mut found = Vec::new();
        let has_more = scan.step(|kind| found.push(kind))?;
        found.into_iter().for_each(|kind| self.emit(inode, kind));
        if let Some((_, size, scan)) = self.scan.take_if(|_| !has_more)
            && let Some(known) = self.known.get_mut(&inode)
        {
            known.contents.data = Some((size, scan.finish()));
        }
        Ok(())
    }
}

fn hash_attributes(entry: &Entry) -> u64 {
    let mut hasher = DefaultHasher::new();
    (entry.mode, entry.uid, entry.gid, entry.mtime_seconds, entry.mtime_nanos).hash(&mut hasher);
    (entry.size, &entry.xattrs).hash(&mut hasher);
    (entry.opaque, &entry.redirect, entry.is_metacopy, entry.is_copied_up).hash(&mut hasher);
    hasher.finish()
}
