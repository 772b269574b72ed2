//! An overlay's upper directory becomes a blob. Its pieces may come from a guest, so none is trusted.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::fs::{FileType, major, minor};
use smolder_proto::{Entry, Extent, Piece, piece};

use crate::budget::{Budget, Limits};
use crate::data::DataWriter;
use crate::error::{EntryError, Error};
use crate::tree::{Attributes, Content, Inherits, MAX_PATH, Node, NodeId, Time, Tree};
use crate::{Summary, format, writer};

/// Writes the blob to the empty file `output`. Equal pieces give equal blobs.
pub fn blob_from_upper(
    mut pieces: impl Iterator<Item = io::Result<Piece>>,
    output: &File,
    limits: Limits,
) -> Result<Summary, Error> {
    let mut next = || pieces.next().transpose().map_err(Error::Read);
    let Some(Piece { kind: Some(piece::Kind::Entry(root)) }) = next()? else { return Err(out_of_order()) };
    let mut builder = Builder {
        tree: Tree::new(attributes(&root).map_err(|error| error.at(b"."))?, Inherits::Nothing),
        data: DataWriter::new(output, None),
        budget: Budget::new(limits),
        open: vec![Tree::ROOT],
        link_groups: HashMap::new(),
        file: None,
    };
    while let Some(piece) = next()? {
        match piece.kind.ok_or_else(out_of_order)? {
            piece::Kind::Entry(entry) => builder.add(&entry)?,
            piece::Kind::Extent(extent) => builder.fill(&extent)?,
        }
    }
    writer::write(&builder.tree, output, builder.data.finish()?, format::BLOB_V1)
}

fn out_of_order() -> Error {
    Error::Corrupt("its pieces are out of order".into())
}

struct Builder<'a> {
    tree: Tree,
    data: DataWriter<'a>,
    budget: Budget,
    /// The directories from the root to the latest one.
    open: Vec<NodeId>,
    link_groups: HashMap<u64, NodeId>,
    /// Where the latest file's data begins, and the part of the file that may still be written.
    file: Option<(u64, Range<u64>)>,
}

impl Builder<'_> {
    fn add(&mut self, entry: &Entry) -> Result<(), Error> {
        let name = &entry.name[..];
        let at = |error: EntryError| error.at(name);
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') {
            return Err(Error::Corrupt(format!(
                "\"{}\" is not a name",
                name[..name.len().min(255)].escape_ascii()
            )));
        }
        let depth = entry.depth as usize;
        let parent = *depth.checked_sub(1).and_then(|above| self.open.get(above)).ok_or_else(out_of_order)?;
        self.open.truncate(depth);
        self.file = None;
        self.budget.entry(name.len())?;
        if let Some(&id) = self.link_groups.get(&entry.link_group) {
            return self.tree.link(parent, name, id).map_err(at);
        }
        let attributes = attributes(entry).map_err(at)?;
        self.budget.metadata(attributes.xattr_bytes())?;
        let device = format::encode_device(major(entry.device).into(), minor(entry.device).into());
        let device = device.ok_or(at(EntryError::BadDevice));
        let content = match FileType::from_raw_mode(entry.mode) {
            FileType::Directory => {
                let id = self.tree.add_directory(parent, name, attributes, Inherits::Nothing).map_err(at)?;
                self.tree.directory_mut(id).opaque = entry.opaque;
                self.open.push(id);
                return Ok(());
            }
            FileType::RegularFile => {
                self.budget.file(entry.size)?;
                let (content, base) = self.data.allocate(entry.size)?;
                self.file = Some((base, 0..entry.size));
                content
            }
            FileType::Symlink => {
                if !(1..MAX_PATH).contains(&entry.target.len()) || entry.target.contains(&0) {
                    return Err(at(EntryError::BadSymlink));
                }
                self.budget.metadata(entry.target.len())?;
                Content::Symlink(entry.target[..].into())
            }
            FileType::CharacterDevice => Content::CharDevice(device?),
            FileType::BlockDevice => Content::BlockDevice(device?),
            FileType::Fifo => Content::Fifo,
            FileType::Socket | FileType::Unknown => Content::Socket,
        };
        let id = self.tree.add(parent, name, Node { attributes, content }).map_err(at)?;
        if entry.link_group != 0 {
            self.link_groups.insert(entry.link_group, id);
        }
        Ok(())
    }

    fn fill(&mut self, Extent { offset, bytes }: &Extent) -> Result<(), Error> {
        let end = offset.saturating_add(bytes.len() as u64);
        let fits =
            |(_, rest): &&mut (u64, Range<u64>)| rest.start <= *offset && *offset < end && end <= rest.end;
        let (base, rest) = self.file.as_mut().filter(fits).ok_or_else(out_of_order)?;
        rest.start = end;
        self.data.fill(*base, *offset..end, &mut &bytes[..])
    }
}

fn attributes(entry: &Entry) -> Result<Attributes, EntryError> {
    // These would instruct the host's overlay, or the merging of blobs.
    let is_a_mark = |name: &[u8]| {
        name.starts_with(b"trusted.smolder.")
            || name.strip_prefix(b"trusted.overlay.").is_some_and(|rest| !rest.starts_with(b"overlay."))
    };
    let xattrs = entry.xattrs.iter();
    let xattrs =
        xattrs.filter(|xattr| format::split_xattr_name(&xattr.name).is_some() && !is_a_mark(&xattr.name));
    let attributes = Attributes {
        permissions: (entry.mode & 0o7777) as u16,
        uid: entry.uid,
        gid: entry.gid,
        mtime: Time { seconds: entry.mtime_seconds, nanos: entry.mtime_nanos.min(999_999_999) },
        xattrs: xattrs.map(|xattr| (xattr.name[..].into(), xattr.value[..].into())).collect(),
    };
    attributes.check_xattr_sizes().map(|()| attributes)
}
