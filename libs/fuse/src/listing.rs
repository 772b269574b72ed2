//! Reads a part of a directory, and encodes it as the reply to a `READDIR` or a `READDIRPLUS`.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;

use rustix::fs::{FileType, RawDir, SeekFrom, seek};
use rustix::io::Result;
use zerocopy::IntoBytes;

use crate::wire::{Dirent, EntryOut, MAX_DATA_BYTES, ReadWriteIn};

/// The entries that fit in one reply.
pub struct Listing {
    entries: Vec<(Dirent, Box<CStr>)>,
    /// Whether each entry comes with the result of its lookup.
    is_plus: bool,
    /// How many more bytes the reply may have.
    room: usize,
}

impl Listing {
    /// Begins an empty reply to `request`.
    pub fn new(request: &ReadWriteIn, is_plus: bool) -> Self {
        Self { entries: Vec::new(), is_plus, room: (request.size as usize).min(MAX_DATA_BYTES) }
    }

    /// Reads the entries of the open directory `dir` that `request` asks for.
    pub fn read(dir: &OwnedFd, request: &ReadWriteIn, is_plus: bool) -> Result<Self> {
        seek(dir, SeekFrom::Start(request.offset))?;
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = RawDir::new(dir, &mut buffer);
        let mut listing = Self::new(request, is_plus);
        while let Some(entry) = reader.next().transpose()?
            && listing.push(entry.file_name(), entry.file_type(), entry.ino(), entry.next_entry_cookie())
        {
        }
        Ok(listing)
    }

    /// Adds an entry, after which the listing goes on at `next_offset`. Returns false if there is no room for it.
    pub fn push(&mut self, name: &CStr, kind: FileType, inode: u64, next_offset: u64) -> bool {
        let header_bytes = size_of::<Dirent>() + if self.is_plus { size_of::<EntryOut>() } else { 0 };
        let bytes = (header_bytes + name.count_bytes()).next_multiple_of(8);
        let Some(room) = self.room.checked_sub(bytes) else { return false };
        self.room = room;
        let name_length = name.count_bytes().try_into().expect("the name fits in a reply");
        self.entries.push((Dirent { inode, next_offset, name_length, kind: dirent_type(kind) }, name.into()));
        true
    }

    /// Replaces each real inode number by the one that `client_number` returns for it.
    pub fn renumber(&mut self, mut client_number: impl FnMut(u64) -> u64) {
        self.entries.iter_mut().for_each(|(dirent, _)| dirent.inode = client_number(dirent.inode));
    }

    /// Returns the reply. An entry for which `look_up` returns `None` comes without attributes.
    pub fn encode(self, mut look_up: impl FnMut(&CStr) -> Option<EntryOut>) -> Vec<u8> {
        let mut reply = Vec::new();
        for (dirent, name) in self.entries {
            if self.is_plus {
                let is_entry = !matches!(name.to_bytes(), b"." | b"..");
                let entry = if is_entry { look_up(&name) } else { None };
                reply.extend_from_slice(entry.unwrap_or_default().as_bytes());
            }
            reply.extend_from_slice(dirent.as_bytes());
            reply.extend_from_slice(name.to_bytes());
            reply.resize(reply.len().next_multiple_of(8), 0);
        }
        reply
    }
}

/// Returns the `DT_` constant for a type of file.
fn dirent_type(kind: FileType) -> u32 {
    if kind == FileType::Unknown { 0 } else { kind.as_raw_mode() >> 12 }
}
