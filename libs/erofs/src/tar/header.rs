//! The 512-byte header, in its V7, ustar and GNU forms.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::corrupt;
use crate::error::Error;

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
    pub kind: u8,
    pub link: [u8; 100],
    magic: [u8; 6],
    version_and_owner_names: [u8; 66],
    pub major: [u8; 8],
    pub minor: [u8; 8],
    /// ustar keeps the start of a long path here, and GNU a sparse map.
    pub tail: [u8; 167],
}

impl Header {
    pub fn path(&self) -> Vec<u8> {
        match text(&self.tail[..155]) {
            prefix @ [_, ..] if self.magic == *b"ustar\0" => [prefix, b"/", text(&self.name)].concat(),
            _ => text(&self.name).to_vec(),
        }
    }

    /// The sum of the bytes, with the field itself as spaces. Some writers take bytes as signed.
    pub fn checksum_holds(&self) -> bool {
        let sum = |value: fn(&u8) -> i64| {
            self.as_bytes().iter().map(value).sum::<i64>() - self.checksum.iter().map(value).sum::<i64>()
                + 256
        };
        signed(&self.checksum)
            .is_ok_and(|stated| stated == sum(|&b| b.into()) || stated == sum(|b| b.cast_signed().into()))
    }
}

/// A field up to its first NUL.
pub fn text(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Octal text or, if the top bit is set, big-endian two's complement in the other bits.
pub fn signed(field: &[u8]) -> Result<i64, Error> {
    let number = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i64::from((first << 1).cast_signed() >> 1);
            rest.iter().try_fold(top, |sum, &byte| sum.checked_mul(256)?.checked_add(byte.into()))
        }
        _ => str::from_utf8(field).ok().and_then(|digits| {
            match digits.trim_matches([' ', '\0']).split('\0').next()? {
                "" => Some(0),
                digits => i64::from_str_radix(digits, 8).ok(),
            }
        }),
    };
    number.ok_or_else(|| corrupt(format!("\"{}\" in a tar header is not a number", field.escape_ascii())))
}

pub fn unsigned(field: &[u8]) -> Result<u64, Error> {
    signed(field)?.try_into().map_err(|_| corrupt("a tar header has a negative size, ID or device"))
}
