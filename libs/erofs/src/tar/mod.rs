//! A streaming tar reader that accepts what Go's `archive/tar` accepts, in bounded memory.
//!
//! Layers need things that the `tar` crate lacks: binary PAX values, PAX sparse files, empty numeric fields,
//! and a limit on the size of extended headers.

mod header;
mod pax;
mod sparse;

use std::io::{self, Read};

use zerocopy::{FromZeros, IntoBytes};

use self::header::{Header, MAX_EXTENSION_BYTES, RECORD_BYTES};
use self::pax::Pax;
pub use self::sparse::FileMap;
use crate::error::Error;
use crate::tree::{Attributes, Time};

/// The latest time that Go can hold in nanoseconds since the epoch.
const MAX_MTIME_SECONDS: i64 = i64::MAX / 1_000_000_000;

/// One member of an archive, with its extended headers applied.
pub struct Entry {
    pub path: Vec<u8>,
    pub attributes: Attributes,
    pub kind: Kind,
}

/// The type of an entry. A link has its target, and a device has its major and minor numbers.
pub enum Kind {
    /// A regular file. The bytes of its extents follow in the stream, and must be read before the next entry.
    File(FileMap),
    Directory,
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    CharDevice(u64, u64),
    BlockDevice(u64, u64),
    Fifo,
}

/// Reads the entries of an archive. A file's data is read through the [`Read`] implementation.
pub struct Reader<R> {
    /// The archive, cut off one byte after `limit`, so that exceeding the limit can be told from reaching it.
    stream: io::Take<R>,
    limit: u64,
}

/// What the extended headers before an entry say about that entry.
#[derive(Default)]
struct Extensions {
    pax: Pax,
    /// The path from a GNU long name header.
    long_path: Option<Vec<u8>>,
    /// The link target from a GNU long link header.
    long_link: Option<Vec<u8>>,
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl<R: Read> Reader<R> {
    /// Creates a reader that fails if `stream` is longer than `limit` bytes.
    pub fn new(stream: R, limit: u64) -> Self {
        Self { stream: stream.take(limit.saturating_add(1)), limit }
    }

    /// Ends the reading, given the result of parsing the entries.
    ///
    /// After a success, the rest of the stream is read too, since it counts toward the layer's digest. If the
    /// limit cut the stream short, the layer is reported as too large and not as truncated.
    pub fn finish(mut self, parsed: Result<(), Error>) -> Result<(), Error> {
        let result = parsed.and_then(|()| self.skip(u64::MAX).map(drop));
        if self.stream.limit() == 0 { Err(Error::TooLarge(self.limit)) } else { result }
    }

    /// Returns the next entry, or `None` at the end of the archive.
    pub fn next(&mut self) -> Result<Option<Entry>, Error> {
        let mut extensions = Extensions::default();
        while let Some(header) = self.read_header()? {
            match header.type_flag {
                b'x' => extensions.pax = Pax::parse(&self.read_extension(&header)?)?,
                // A global PAX header is ignored, as containerd ignores it.
                b'g' => drop(self.read_extension(&header)?),
                b'L' => extensions.long_path = Some(self.read_long_name(&header)?),
                b'K' => extensions.long_link = Some(self.read_long_name(&header)?),
                _ => return self.read_entry(&header, extensions).map(Some),
            }
        }
        Ok(None)
    }

    /// Combines a header with its extensions, and reads the map of a sparse file.
    fn read_entry(&mut self, header: &Header, extensions: Extensions) -> Result<Entry, Error> {
        let Extensions { mut pax, long_path, long_link } = extensions;
        let path = pax.sparse.path.take().or(long_path).or(pax.path.take()).unwrap_or_else(|| header.path());
        let attributes = parse_attributes(header, &mut pax, &path)?;
        let link = || long_link.or(pax.link).unwrap_or_else(|| header::until_nul(&header.link_name).to_vec());
        let stored_bytes = || numeric_field(pax.size, &header.size);
        let major = || header::parse_unsigned(&header.major);
        let minor = || header::parse_unsigned(&header.minor);
        let kind = match header.type_flag {
            // The V7 form has no type for a directory, and marks one by a slash at the end of its path.
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' => Kind::File(sparse::read_pax_map(pax.sparse, stored_bytes()?, self)?),
            b'S' => Kind::File(sparse::read_gnu_map(header, stored_bytes()?, self)?),
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => Kind::CharDevice(major()?, minor()?),
            b'4' => Kind::BlockDevice(major()?, minor()?),
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            other => return Err(Error::corrupt(format!("unknown entry type {:?}", char::from(other)))),
        };
        Ok(Entry { path, attributes, kind })
    }

    /// Skips the previous entry's padding, and reads a header. Returns `None` at the end of the archive. Some
    /// image builders leave out the end marker and even the last file's padding, so neither is required.
    fn read_header(&mut self) -> Result<Option<Header>, Error> {
        let position = self.limit.saturating_add(1) - self.stream.limit();
        let header_position = position.next_multiple_of(RECORD_BYTES);
        self.skip(header_position - position)?;
        let Some(header) = self.read_record()? else {
            return match self.read_record()? {
                None => Ok(None),
                Some(_) => Err(Error::corrupt("data follows an empty header")),
            };
        };
        if !header.has_valid_checksum() {
            return Err(Error::corrupt(format!("no valid tar header at byte {header_position}")));
        }
        Ok(Some(header))
    }

    /// Reads the next 512 bytes. Returns `None` if they are all zeros or if the stream has ended.
    fn read_record(&mut self) -> Result<Option<Header>, Error> {
        let mut header = Header::new_zeroed();
        let read = io::copy(&mut self.by_ref().take(RECORD_BYTES), &mut header.as_mut_bytes());
        match read.map_err(Error::reading)? {
            0 | RECORD_BYTES => Ok((header.as_bytes() != [0; 512]).then_some(header)),
            _ => Err(Error::Truncated),
        }
    }

    /// Reads the data of an extended header.
    fn read_extension(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let size = usize::try_from(header::parse_unsigned(&header.size)?).unwrap_or(usize::MAX);
        if size as u64 > MAX_EXTENSION_BYTES {
            return Err(Error::corrupt("an extended header is larger than 1 MiB"));
        }
        let mut bytes = vec![0; size];
        self.read_exact(&mut bytes).map_err(Error::reading)?;
        Ok(bytes)
    }

    fn read_long_name(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        Ok(header::until_nul(&self.read_extension(header)?).to_vec())
    }

    /// Discards up to `bytes` bytes, and returns how many there were.
    fn skip(&mut self, bytes: u64) -> Result<u64, Error> {
        io::copy(&mut self.by_ref().take(bytes), &mut io::sink()).map_err(Error::reading)
    }
}

/// Returns the attributes of the entry at `path`, and takes the extended attributes out of `pax`.
fn parse_attributes(header: &Header, pax: &mut Pax, path: &[u8]) -> Result<Attributes, Error> {
    let mtime = match pax.mtime {
        Some(time) => time,
        None => Time { seconds: header::parse_signed(&header.mtime)?, nanos: 0 },
    };
    Ok(Attributes {
        permissions: (header::parse_signed(&header.mode)?.cast_unsigned() & 0o7777) as u16,
        uid: check_id(numeric_field(pax.uid, &header.uid)?, path)?,
        gid: check_id(numeric_field(pax.gid, &header.gid)?, path)?,
        // containerd turns a time that it cannot set into the epoch.
        mtime: if (0..=MAX_MTIME_SECONDS).contains(&mtime.seconds) { mtime } else { Time::default() },
        xattrs: std::mem::take(&mut pax.xattrs),
    })
}

/// Returns the value from a PAX header if there is one, and otherwise parses the field of the entry's own
/// header.
fn numeric_field(pax_value: Option<u64>, field: &[u8]) -> Result<u64, Error> {
    pax_value.map_or_else(|| header::parse_unsigned(field), Ok)
}

/// Converts the user or group ID of the entry at `path`. The highest 32-bit ID means "none" to the kernel.
fn check_id(id: u64, path: &[u8]) -> Result<u32, Error> {
    match u32::try_from(id) {
        Ok(id) if id != u32::MAX => Ok(id),
        _ => Err(Error::corrupt(format!("{:?} has an ID above 4294967294", String::from_utf8_lossy(path)))),
    }
}
