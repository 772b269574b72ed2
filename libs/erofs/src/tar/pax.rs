//! PAX extended headers, which are records of the form `LENGTH KEY=VALUE\n`. A value may be binary.

use crate::error::Error;
use crate::tree::{Time, Xattrs};

/// The values of one PAX header, which override the fields of the next entry's own header.
#[derive(Default)]
pub struct Pax {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u64>,
    pub gid: Option<u64>,
    pub mtime: Option<Time>,
    pub xattrs: Xattrs,
    pub sparse: PaxSparse,
}

/// The description of a sparse file, in any of GNU's three PAX formats.
#[derive(Default)]
pub struct PaxSparse {
    pub path: Option<Vec<u8>>,
    pub size: Option<u64>,
    /// The offset and the length of each extent, alternating. Versions 0.0 and 0.1 give the map this way.
    pub map: Vec<u64>,
    /// Whether the map is at the beginning of the file's data, as in version 1.0.
    pub map_precedes_data: bool,
}

impl Pax {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Error> {
        let mut pax = Self::default();
        while !bytes.is_empty() {
            let (key, value, rest) =
                split_record(bytes).ok_or_else(|| Error::corrupt("a PAX record is malformed"))?;
            pax.set(key, value)
                .ok_or_else(|| Error::corrupt(format!("bad PAX value for {}", key.escape_ascii())))?;
            bytes = rest;
        }
        Ok(pax)
    }

    /// Stores one record, and ignores an unknown key. Returns `None` if the value is invalid.
    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.insert(name.into(), value.into());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size" => self.size = Some(parse_decimal(value)?),
            b"uid" => self.uid = Some(parse_decimal(value)?),
            b"gid" => self.gid = Some(parse_decimal(value)?),
            b"mtime" => self.mtime = Some(parse_time(value)?),
            b"GNU.sparse.name" => self.sparse.path = Some(value.into()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(parse_decimal(value)?),
            b"GNU.sparse.major" => self.sparse.map_precedes_data = value == b"1",
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse.map.push(parse_decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let index = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..index], &bytes[index + 1..]))
}

/// Returns the key and the value of the first record, and the bytes that follow that record.
fn split_record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (digits, _) = split_once(bytes, b' ')?;
    let length = usize::try_from(parse_decimal(digits)?).ok()?;
    let (record, rest) = bytes.split_at_checked(length)?;
    let assignment = record.get(digits.len() + 1..)?.strip_suffix(b"\n")?;
    let (key, value) = split_once(assignment, b'=')?;
    Some((key, value, rest))
}

pub fn parse_decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Parses seconds with an optional fraction. A time before the epoch becomes the epoch.
fn parse_time(value: &[u8]) -> Option<Time> {
    let (whole, fraction) = split_once(value, b'.').unwrap_or((value, b""));
    if whole.starts_with(b"-") {
        return Some(Time::default());
    }
    let nine_digits: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
    Some(Time {
        seconds: parse_decimal(whole)?.try_into().ok()?,
        nanos: parse_decimal(&nine_digits)?.try_into().ok()?,
    })
}
