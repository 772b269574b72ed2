//! PAX extended headers: records of the form `LENGTH KEY=VALUE\n`, whose values may be binary.

use super::corrupt;
use crate::error::Error;
use crate::tree::{Time, Xattrs};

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

/// GNU's three ways to describe a sparse file in PAX.
#[derive(Default)]
pub struct PaxSparse {
    pub path: Option<Vec<u8>>,
    pub size: Option<u64>,
    /// Offsets and lengths by turns, in versions 0.0 and 0.1.
    pub map: Vec<u64>,
    /// Version 1.0.
    pub map_precedes_data: bool,
}

impl Pax {
    pub fn parse(mut bytes: &[u8]) -> Result<Self, Error> {
        let mut pax = Self::default();
        while !bytes.is_empty() {
            let (key, value, rest) = record(bytes).ok_or_else(|| corrupt("a PAX record is malformed"))?;
            pax.set(key, value)
                .ok_or_else(|| corrupt(format!("bad PAX value for {}", key.escape_ascii())))?;
            bytes = rest;
        }
        Ok(pax)
    }

    fn set(&mut self, key: &[u8], value: &[u8]) -> Option<()> {
        if let Some(name) = key.strip_prefix(b"SCHILY.xattr.") {
            self.xattrs.insert(name.into(), value.into());
        }
        match key {
            _ if value.is_empty() => {}
            b"path" => self.path = Some(value.into()),
            b"linkpath" => self.link = Some(value.into()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"mtime" => self.mtime = Some(time(value)?),
            b"GNU.sparse.name" => self.sparse.path = Some(value.into()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse.size = Some(decimal(value)?),
            b"GNU.sparse.major" => self.sparse.map_precedes_data = value == b"1",
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse.map.push(decimal(number)?);
                }
            }
            _ => {}
        }
        Some(())
    }
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

/// The first record's key and value, and what follows it.
fn record(bytes: &[u8]) -> Option<(&[u8], &[u8], &[u8])> {
    let (digits, _) = split_once(bytes, b' ')?;
    let (record, rest) = bytes.split_at_checked(decimal(digits)?.try_into().ok()?)?;
    let (key, value) = split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')?;
    Some((key, value, rest))
}

pub fn decimal(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn time(value: &[u8]) -> Option<Time> {
    let (whole, fraction) = split_once(value, b'.').unwrap_or((value, b""));
    if whole.starts_with(b"-") {
        return Some(Time::default());
    }
    let nine_digits: Vec<u8> = fraction.iter().chain(b"000000000").take(9).copied().collect();
    Some(Time { seconds: decimal(whole)?.try_into().ok()?, nanos: decimal(&nine_digits)?.try_into().ok()? })
}
