//! The maps that say which parts of a sparse file are in the archive.

use std::io::Read;

use super::header::{self, Header};
use super::pax::{self, PaxSparse};
use super::{Kind, MAX_EXTENSION_BYTES, RECORD, corrupt};
use crate::error::Error;

fn bad_map() -> Error {
    corrupt("a sparse file's map is malformed or larger than 1 MiB")
}

/// A file with `stored` bytes in the archive, which is sparse if its PAX header says so.
pub fn pax_file(mut sparse: PaxSparse, mut stored: u64, stream: &mut impl Read) -> Result<Kind, Error> {
    let Some(size) = sparse.size else { return file(stored, &[0, stored], stored) };
    if sparse.map_precedes_data {
        // Decimal lines: the number of extents, then an offset and a length for each.
        let (mut numbers, mut line, mut read) = (Vec::<u64>::new(), Vec::new(), 0);
        let complete =
            |numbers: &[u64]| numbers.first().is_some_and(|&n| numbers.len() as u64 > n.saturating_mul(2));
        while !complete(&numbers) {
            for byte in next_record(stream, &mut read)? {
                if complete(&numbers) {
                    break;
                } else if byte == b'\n' {
                    numbers.push(pax::decimal(&std::mem::take(&mut line)).ok_or_else(bad_map)?);
                } else {
                    line.push(byte);
                }
            }
        }
        stored = stored.checked_sub(read).ok_or_else(bad_map)?;
        sparse.map = numbers.split_off(1);
    }
    file(size, &sparse.map, stored)
}

/// GNU's own format: four extents in the header, and 21 in each record that continues it.
pub fn gnu_file(header: &Header, stored: u64, stream: &mut impl Read) -> Result<Kind, Error> {
    let (mut map, mut read) = (Vec::new(), 0);
    let mut fields = header.tail[41..138].to_vec();
    while let Some((&continues, numbers)) = fields.split_last() {
        for number in numbers.chunks(12).take_while(|number| number[0] != 0) {
            map.push(header::unsigned(number)?);
        }
        fields = if continues == 0 { Vec::new() } else { next_record(stream, &mut read)?[..505].to_vec() };
    }
    file(header::unsigned(&header.tail[138..150])?, &map, stored)
}

fn next_record(stream: &mut impl Read, read: &mut u64) -> Result<[u8; 512], Error> {
    *read += RECORD;
    if *read > MAX_EXTENSION_BYTES {
        return Err(bad_map());
    }
    let mut record = [0; 512];
    stream.read_exact(&mut record).map_err(Error::reading)?;
    Ok(record)
}

fn file(size: u64, map: &[u64], stored: u64) -> Result<Kind, Error> {
    let (pairs, []) = map.as_chunks() else { return Err(bad_map()) };
    let (mut extents, mut end, mut total) = (Vec::new(), 0, 0);
    for &[start, length] in pairs {
        end = start.checked_add(length).filter(|&next| start >= end && next <= size).ok_or_else(bad_map)?;
        total += length;
        extents.push(start..end);
    }
    if total == stored { Ok(Kind::File { size, extents }) } else { Err(bad_map()) }
}
