//! A streaming tar reader that takes what Go's `archive/tar` takes, in bounded memory.
//!
//! Layers need things that the `tar` crate lacks: binary PAX values, PAX sparse files, empty
//! numeric fields, and a cap on the size of extended headers.

mod header;
mod pax;
mod sparse;

use std::io::{self, Read};
use std::ops::Range;

use zerocopy::{FromZeros, IntoBytes};

use self::header::Header;
use self::pax::Pax;
use crate::error::Error;
use crate::tree::{Attributes, Time};

const RECORD: u64 = 512;
/// For a PAX header, a long name or a sparse map. Go's reader has the same limit.
const MAX_EXTENSION_BYTES: u64 = 1 << 20;

pub struct Entry {
    pub path: Vec<u8>,
    pub attributes: Attributes,
    pub kind: Kind,
}

pub enum Kind {
    /// The bytes of `extents` follow in the stream, and must be read before the next entry.
    File {
        size: u64,
        extents: Vec<Range<u64>>,
    },
    Directory,
    HardLink(Vec<u8>),
    Symlink(Vec<u8>),
    CharDevice(u64, u64),
    BlockDevice(u64, u64),
    Fifo,
}

pub struct Reader<R> {
    stream: io::Take<R>,
    limit: u64,
}

fn corrupt(what: impl Into<String>) -> Error {
    Error::Corrupt(what.into())
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.stream.read(buffer)
    }
}

impl<R: Read> Reader<R> {
    pub fn new(stream: R, limit: u64) -> Self {
        Self { stream: stream.take(limit.saturating_add(1)), limit }
    }

    /// Reads what follows the archive, which counts toward the layer's digest, if `parsed` is
    /// good. A stream cut short by the limit is reported as that and not as truncated.
    pub fn finish(mut self, parsed: Result<(), Error>) -> Result<(), Error> {
        let result = parsed.and_then(|()| self.skip(u64::MAX).map(drop));
        if self.stream.limit() == 0 { Err(Error::TooLarge(self.limit)) } else { result }
    }

    pub fn next(&mut self) -> Result<Option<Entry>, Error> {
        let (mut pax, mut long_path, mut long_link) = (Pax::default(), None, None);
        while let Some(header) = self.header()? {
            match header.kind {
                b'x' => pax = Pax::parse(&self.extension(&header)?)?,
                b'g' => drop(self.extension(&header)?),
                b'L' => long_path = Some(header::text(&self.extension(&header)?).to_vec()),
                b'K' => long_link = Some(header::text(&self.extension(&header)?).to_vec()),
                _ => return self.entry(&header, pax, long_path, long_link).map(Some),
            }
        }
        Ok(None)
    }

    fn entry(
        &mut self,
        header: &Header,
        pax: Pax,
        long_path: Option<Vec<u8>>,
        long_link: Option<Vec<u8>>,
    ) -> Result<Entry, Error> {
        let path = pax.sparse.path.clone().or(long_path).or(pax.path).unwrap_or_else(|| header.path());
        let link = || long_link.or(pax.link).unwrap_or_else(|| header::text(&header.link).to_vec());
        let field = |given: Option<u64>, own: &[u8]| given.map_or_else(|| header::unsigned(own), Ok);
        let id = |given, own| {
            // The highest ID means "none" to the kernel.
            let id = u32::try_from(field(given, own)?).ok().filter(|&id| id != u32::MAX);
            id.ok_or_else(|| {
                corrupt(format!("{:?} has an ID above 4294967294", String::from_utf8_lossy(&path)))
            })
        };
        let mtime = match pax.mtime {
            Some(time) => time,
            None => Time { seconds: header::signed(&header.mtime)?, nanos: 0 },
        };
        let attributes = Attributes {
            permissions: (header::signed(&header.mode)?.cast_unsigned() & 0o7777) as u16,
            uid: id(pax.uid, &header.uid)?,
            gid: id(pax.gid, &header.gid)?,
            // containerd turns a time that it cannot set into the epoch.
            mtime: if (0..=i64::MAX / 1_000_000_000).contains(&mtime.seconds) {
                mtime
            } else {
                Time::default()
            },
            xattrs: pax.xattrs,
        };
        let kind = match header.kind {
            0 if path.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' => sparse::pax_file(pax.sparse, field(pax.size, &header.size)?, self)?,
            b'S' => sparse::gnu_file(header, field(pax.size, &header.size)?, self)?,
            b'1' => Kind::HardLink(link()),
            b'2' => Kind::Symlink(link()),
            b'3' => Kind::CharDevice(field(None, &header.major)?, field(None, &header.minor)?),
            b'4' => Kind::BlockDevice(field(None, &header.major)?, field(None, &header.minor)?),
            b'5' => Kind::Directory,
            b'6' => Kind::Fifo,
            other => return Err(corrupt(format!("unknown entry type {:?}", char::from(other)))),
        };
        Ok(Entry { path, attributes, kind })
    }

    /// Some image builders leave out the end marker, and even the last file's padding.
    fn header(&mut self) -> Result<Option<Header>, Error> {
        let position = self.limit.saturating_add(1) - self.stream.limit();
        self.skip(position.next_multiple_of(RECORD) - position)?;
        let Some(header) = self.record()? else {
            return match self.record()? {
                None => Ok(None),
                Some(_) => Err(corrupt("data follows an empty header")),
            };
        };
        if !header.checksum_holds() {
            return Err(corrupt(format!(
                "no valid tar header at byte {}",
                position.next_multiple_of(RECORD)
            )));
        }
        Ok(Some(header))
    }

    /// The next 512 bytes, unless they are zeros or the stream has ended.
    fn record(&mut self) -> Result<Option<Header>, Error> {
        let mut header = Header::new_zeroed();
        let read = io::copy(&mut self.by_ref().take(RECORD), &mut header.as_mut_bytes());
        match read.map_err(Error::reading)? {
            0 | RECORD => Ok((header.as_bytes() != [0; 512]).then_some(header)),
            _ => Err(Error::Truncated),
        }
    }

    fn extension(&mut self, header: &Header) -> Result<Vec<u8>, Error> {
        let size = usize::try_from(header::unsigned(&header.size)?).unwrap_or(usize::MAX);
        if size as u64 > MAX_EXTENSION_BYTES {
            return Err(corrupt("an extended header is larger than 1 MiB"));
        }
        let mut bytes = vec![0; size];
        self.read_exact(&mut bytes).map_err(Error::reading)?;
        Ok(bytes)
    }

    pub fn skip(&mut self, bytes: u64) -> Result<u64, Error> {
        io::copy(&mut self.by_ref().take(bytes), &mut io::sink()).map_err(Error::reading)
    }
}
