//! The 512-byte tar header, in its V7, ustar and GNU forms.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::Error;

/// The size of a header. Data is padded to a multiple of this size too.
pub const RECORD_BYTES: u64 = 512;
/// The maximum size of a PAX header, a long name or a sparse map. Go's reader has the same limit.
pub const MAX_EXTENSION_BYTES: u64 = 1 << 20;

/// A header as it lies in the archive.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    name: [u8; 100],
    pub mode: [u8; 8],
    pub uid: [u8; 8],
    pub gid: [u8; 8],
    pub size: [u8; 12],
    pub mtime: [u8; 12],
    checksum: [u8; 8],
    pub type_flag: u8,
    pub link_name: [u8; 100],
    magic: [u8; 6],
    version_and_owner_names: [u8; 66],
    pub major: [u8; 8],
    pub minor: [u8; 8],
    /// The rest of the header. The ustar form keeps the beginning of a long path here, and the GNU form a
    /// sparse map.
    pub tail: [u8; 167],
}

impl Header {
    /// Returns the entry's path, with its prefix if the header is in the ustar form.
    pub fn path(&self) -> Vec<u8> {
        match until_nul(&self.tail[..155]) {
            prefix @ [_, ..] if self.magic == *b"ustar\0" => [prefix, b"/", until_nul(&self.name)].concat(),
            _ => until_nul(&self.name).to_vec(),
        }
    }

    /// Returns whether the checksum is the sum of the header's bytes, with the checksum field counted as
    /// spaces. Some writers sum the bytes as signed, which is accepted too.
    pub fn has_valid_checksum(&self) -> bool {
        let sum = |value: fn(&u8) -> i64| {
            let all_bytes: i64 = self.as_bytes().iter().map(value).sum();
            let checksum_field: i64 = self.checksum.iter().map(value).sum();
            all_bytes - checksum_field + 8 * i64::from(b' ')
        };
        let Ok(stored) = parse_signed(&self.checksum) else { return false };
        stored == sum(|&byte| byte.into()) || stored == sum(|byte| byte.cast_signed().into())
    }
}

/// Returns a text field up to its first NUL.
pub fn until_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Parses a numeric field, which is binary if its top bit is set, and otherwise octal text.
pub fn parse_signed(field: &[u8]) -> Result<i64, Error> {
    let number = match field {
        [first @ 0x80..=0xff, rest @ ..] => parse_base256(*first, rest),
        _ => parse_octal(field),
    };
    number.ok_or_else(|| {
        Error::corrupt(format!("\"{}\" in a tar header is not a number", field.escape_ascii()))
    })
}

/// Parses a numeric field that must not be negative.
pub fn parse_unsigned(field: &[u8]) -> Result<u64, Error> {
    parse_signed(field)?
        .try_into()
        .map_err(|_| Error::corrupt("a tar header has a negative size, ID or device"))
}

/// Parses a big-endian number in two's complement, whose first byte has a flag in place of its top bit.
fn parse_base256(first: u8, rest: &[u8]) -> Option<i64> {
    let sign_extended = i64::from((first << 1).cast_signed() >> 1);
    rest.iter().try_fold(sign_extended, |number, &byte| number.checked_mul(256)?.checked_add(byte.into()))
}

/// Parses octal digits that are padded with spaces or NULs. A field without digits is zero.
fn parse_octal(field: &[u8]) -> Option<i64> {
    let trimmed = str::from_utf8(field).ok()?.trim_matches([' ', '\0']);
    match trimmed.split('\0').next()? {
        "" => Some(0),
        digits => i64::from_str_radix(digits, 8).ok(),
    }
}
