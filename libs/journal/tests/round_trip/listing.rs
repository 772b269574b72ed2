//! Lists everything that a process can see of a tree. It shares no code with the save that it checks.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{Mode, OFlags, getxattr, listxattr, openat, readlinkat};
use rustix::io::Errno;

/// For each size of a file that is too large to read whole, the offsets around which it is read.
pub type Probes = BTreeMap<u64, Vec<u64>>;

/// The size from which the kernel may be unable to show a file of these tests in a saved upper.
const MIN_HIDDEN_BYTES: u64 = 1 << 50;

/// One name in a tree.
#[derive(Debug, PartialEq)]
pub struct Line {
    depth: usize,
    name: String,
    /// This is `None` if the kernel refuses to look the name up.
    inode: Option<Inode>,
    /// The value of each extended attribute, or `None` for one that cannot be read.
    xattrs: BTreeMap<String, Option<Bytes>>,
    blocks: u64,
}

#[derive(Debug, PartialEq)]
struct Inode {
    mode: u32,
    owner: (u32, u32),
    mtime: (i64, i64),
    device: u64,
    size: u64,
    link_count: u64,
    /// The index of the first line that names this inode.
    first_line: usize,
    content: Bytes,
}

/// Bytes that may be too many to show in the message of a failure.
#[derive(Clone, PartialEq)]
struct Bytes(Vec<u8>);

impl fmt::Debug for Bytes {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut hasher = DefaultHasher::new();
        hasher.write(&self.0);
        write!(formatter, "{} bytes with the hash {:x}", self.0.len(), hasher.finish())
    }
}

/// Lists the tree under `root`, depth first and without the root itself.
pub fn list(root: &Path, probes: &Probes) -> Vec<Line> {
    let mut lines = Vec::new();
    let mut first_lines = HashMap::new();
    let mut buffer = vec![0; 1 << 16];
    let mut dir = File::open(root).unwrap();
    let mut remaining = vec![names(&dir)];
    while let Some(names_left) = remaining.last_mut() {
        let Some(name) = names_left.pop() else {
            remaining.pop();
            dir = open(&dir, b"..").unwrap();
            continue;
        };
        let depth = remaining.len();
        let shown = name.escape_ascii().to_string();
        let file = match open(&dir, &name) {
            Err(Errno::OPNOTSUPP) => {
                lines.push(Line { depth, name: shown, inode: None, xattrs: BTreeMap::new(), blocks: 0 });
                continue;
            }
            opened => opened.unwrap(),
        };
        let status = file.metadata().unwrap();
        let if_leaf = |number| if status.is_dir() { 0 } else { number };
        let identity = (status.is_dir(), status.dev(), status.ino());
        let inode = Inode {
            mode: status.mode(),
            owner: (status.uid(), status.gid()),
            mtime: (status.mtime(), status.mtime_nsec()),
            device: status.rdev(),
            size: if_leaf(status.len()),
            link_count: if_leaf(status.nlink()),
            first_line: if status.is_dir() { 0 } else { *first_lines.entry(identity).or_insert(lines.len()) },
            content: Bytes(content(&file, probes)),
        };
        let xattrs = xattrs(&file, &mut buffer);
        lines.push(Line { depth, name: shown, inode: Some(inode), xattrs, blocks: if_leaf(status.blocks()) });
        if status.is_dir() {
            remaining.push(names(&file));
            dir = file;
        }
    }
    lines
}

/// Checks that two listings are equal in every respect.
pub fn assert_same(actual: &[Line], expected: &[Line]) {
    actual.iter().zip(expected).for_each(|(actual, expected)| assert_eq!(actual, expected));
    assert_eq!(actual.len(), expected.len());
}

/// Checks the listing of an EROFS mount. It may lack only what EROFS cannot express, and shows nothing wrong.
pub fn assert_host_shows(actual: &[Line], expected: &[Line]) {
    for (actual, expected) in actual.iter().zip(expected) {
        assert_eq!((actual.depth, &actual.name), (expected.depth, &expected.name));
        if actual.inode.is_none() && expected.inode.as_ref().unwrap().size >= MIN_HIDDEN_BYTES {
            continue;
        }
        assert_eq!(actual.inode, expected.inode, "{}", actual.name);
        let length = |value: &Option<Bytes>| value.as_ref().map_or(0, |bytes| bytes.0.len());
        let is_overfull =
            expected.xattrs.iter().map(|(name, value)| name.len() + length(value)).sum::<usize>() > 200 << 10;
        let mut shown = expected.xattrs.clone();
        shown.retain(|name, value| match name.split('.').next() {
            _ if length(value) > 0xffff || name.starts_with("trusted.smolder.") => false,
            Some("user" | "trusted") if is_overfull => actual.xattrs.contains_key(name),
            _ => true,
        });
        assert_eq!(actual.xattrs, shown, "{}", actual.name);
    }
    assert_eq!(actual.len(), expected.len());
}

/// Returns a path that names an open inode itself.
pub fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

/// Opens `name` in `dir` without following it or reading it.
pub fn open(dir: &File, name: &[u8]) -> rustix::io::Result<File> {
    openat(dir, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).map(File::from)
}

/// Returns the sorted names in a directory.
pub fn names(dir: &File) -> Vec<Vec<u8>> {
    let entries = fs::read_dir(path_of(dir)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_vec()).collect();
    names.sort();
    names
}

/// Returns a link's target, a small file's data, or the parts of a large file's data that `probes` names.
fn content(inode: &File, probes: &Probes) -> Vec<u8> {
    let status = inode.metadata().unwrap();
    if status.is_symlink() {
        return readlinkat(inode, "", []).unwrap().into_bytes();
    }
    if !status.is_file() {
        return Vec::new();
    }
    let Some(offsets) = probes.get(&status.len()) else { return fs::read(path_of(inode)).unwrap() };
    let file = File::open(path_of(inode)).unwrap();
    let around = |&offset: &u64| {
        let range = offset.saturating_sub(5000)..(offset + 15_000).min(status.len());
        let mut bytes = vec![0; (range.end - range.start).try_into().unwrap()];
        file.read_exact_at(&mut bytes, range.start).unwrap();
        bytes
    };
    offsets.iter().map(around).collect::<Vec<_>>().concat()
}

fn xattrs(inode: &File, buffer: &mut [u8]) -> BTreeMap<String, Option<Bytes>> {
    let length = listxattr(path_of(inode), &mut *buffer).unwrap();
    let list = buffer[..length].to_vec();
    let mut xattrs = BTreeMap::new();
    for name in list.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let value = getxattr(path_of(inode), name, &mut *buffer).ok();
        xattrs.insert(name.escape_ascii().to_string(), value.map(|length| Bytes(buffer[..length].into())));
    }
    xattrs
}
