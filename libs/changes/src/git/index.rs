//! Reads the entries of git's index, in versions 2 to 4 of its format.
//!
//! Most of an index is a cache of `stat` results, which commands such as `git status` rewrite. Only the rest, which
//! says what the user has staged, is kept here.

/// The sizes of an object ID with SHA-1 and with SHA-256. An index does not say which it uses.
const OBJECT_ID_SIZES: [usize; 2] = [20, 32];
const STAT_BYTES: usize = 40;
const MODE_OFFSET: usize = 24;
const EXTENDED_FLAG: u16 = 0x4000;
const NAME_LENGTH_MASK: u16 = 0x0fff;
/// Version 4 compresses paths, so a small index could otherwise take any amount of memory.
const MAX_PATH_BYTES: usize = 256 << 20;

/// What an index says is staged.
pub(crate) struct Index<'a> {
    pub entries: Vec<IndexEntry<'a>>,
    /// The extensions that change the meaning of the entries. The others are caches.
    pub required_extensions: Vec<&'a [u8]>,
}

pub(crate) struct IndexEntry<'a> {
    /// The path from the top of the working tree.
    pub path: Vec<u8>,
    /// The mode, the object ID and the flags, as they are stored.
    pub state: [&'a [u8]; 2],
}

impl<'a> Index<'a> {
    /// Returns `None` if the bytes are not an index.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        OBJECT_ID_SIZES.into_iter().find_map(|id_bytes| Self::parse_with(bytes, id_bytes))
    }

    fn parse_with(bytes: &'a [u8], id_bytes: usize) -> Option<Self> {
        let without_checksum = bytes.get(..bytes.len().checked_sub(id_bytes)?)?;
        let mut rest = without_checksum.strip_prefix(b"DIRC")?;
        let version = take_u32(&mut rest).filter(|version| (2..=4).contains(version))?;
        let mut entries: Vec<IndexEntry> = Vec::new();
        let mut path_bytes = 0;
        for _ in 0..take_u32(&mut rest)? {
            let previous_path = entries.last().map_or(&[][..], |entry| &entry.path);
            let entry = take_entry(&mut rest, version, id_bytes, previous_path)?;
            path_bytes += entry.path.len();
            if path_bytes > MAX_PATH_BYTES {
                return None;
            }
            entries.push(entry);
        }
        let mut required_extensions = Vec::new();
        while !rest.is_empty() {
            let start = rest;
            let is_optional = rest.split_off(..4)?[0].is_ascii_uppercase();
            let length = take_u32(&mut rest)? as usize;
            rest.split_off(..length)?;
            if !is_optional {
                required_extensions.push(&start[..start.len() - rest.len()]);
            }
        }
        Some(Self { entries, required_extensions })
    }
}

fn take_entry<'a>(
    rest: &mut &'a [u8],
    version: u32,
    id_bytes: usize,
    previous_path: &[u8],
) -> Option<IndexEntry<'a>> {
    let start_length = rest.len();
    let mode = &rest.split_off(..STAT_BYTES)?[MODE_OFFSET..][..4];
    let flags = u16::from_be_bytes(*rest.get(id_bytes..)?.first_chunk()?);
    let flag_bytes = if flags & EXTENDED_FLAG == 0 { 2 } else { 4 };
    let id_and_flags = rest.split_off(..id_bytes + flag_bytes)?;

    let mut path = Vec::new();
    if version == 4 {
        path.extend(&previous_path[..previous_path.len().checked_sub(take_varint(rest)?)?]);
    }
    let name_end = rest.iter().position(|&byte| byte == 0)?;
    path.extend(&rest.split_off(..=name_end)?[..name_end]);
    if version < 4 {
        let length = start_length - rest.len();
        rest.split_off(..length.next_multiple_of(8) - length)?;
    }
    let has_stated_length = usize::from(flags & NAME_LENGTH_MASK) == path.len().min(NAME_LENGTH_MASK.into());
    has_stated_length.then_some(IndexEntry { path, state: [mode, id_and_flags] })
}

fn take_u32(rest: &mut &[u8]) -> Option<u32> {
    Some(u32::from_be_bytes(*rest.split_off(..4)?.first_chunk()?))
}

/// Reads a number in git's offset encoding, which has seven bits in each byte.
fn take_varint(rest: &mut &[u8]) -> Option<usize> {
    let mut value = 0_usize;
    loop {
        let byte = *rest.split_off_first()?;
        value |= usize::from(byte & 0x7f);
        if byte & 0x80 == 0 {
            return Some(value);
        }
        value = value.checked_add(1)?.checked_mul(0x80)?;
    }
}
