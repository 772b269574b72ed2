//! Parses the maps that say which parts of a sparse file are stored in the archive.

use std::io::Read;
use std::ops::Range;

use super::header::{self, Header, MAX_EXTENSION_BYTES, RECORD_BYTES};
use super::pax::{self, PaxSparse};
use crate::error::Error;

/// The part of a GNU header's tail that holds four extents, and then a byte that says whether more follow.
const GNU_HEADER_MAP: Range<usize> = 41..138;
/// The part of a GNU header's tail that holds the file's size with its holes.
const GNU_REAL_SIZE: Range<usize> = 138..150;
/// The part of a GNU extension record that holds 21 extents, and then a byte that says whether more follow.
const GNU_EXTENSION_MAP: Range<usize> = 0..505;
/// The length of an offset or a length in a GNU map.
const GNU_NUMBER_BYTES: usize = 12;

/// The size of a regular file, and the parts of the file whose bytes follow in the archive.
pub struct FileMap {
    pub size: u64,
    /// The extents are in order and do not overlap. A file that is not sparse has one extent.
    pub extents: Vec<Range<u64>>,
}

fn bad_map() -> Error {
    Error::corrupt("a sparse file's map is malformed or larger than 1 MiB")
}

/// Returns the map of a file with `stored_bytes` in the archive. The file is sparse if its PAX header says
/// so.
pub fn read_pax_map(sparse: PaxSparse, stored_bytes: u64, stream: &mut impl Read) -> Result<FileMap, Error> {
    let Some(size) = sparse.size else { return check_map(stored_bytes, &[0, stored_bytes], stored_bytes) };
    if !sparse.map_precedes_data {
        return check_map(size, &sparse.map, stored_bytes);
    }
    let mut map_bytes = 0;
    let map = read_decimal_map(stream, &mut map_bytes)?;
    check_map(size, &map, stored_bytes.checked_sub(map_bytes).ok_or_else(bad_map)?)
}

/// Reads a map of PAX version 1.0. Its decimal lines give the number of extents, and then an offset and a
/// length for each extent. Returns those offsets and lengths.
fn read_decimal_map(stream: &mut impl Read, map_bytes: &mut u64) -> Result<Vec<u64>, Error> {
    let mut numbers = Vec::<u64>::new();
    let mut line = Vec::new();
    loop {
        for byte in read_record(stream, map_bytes)? {
            if byte != b'\n' {
                line.push(byte);
                continue;
            }
            numbers.push(pax::parse_decimal(&line).ok_or_else(bad_map)?);
            line.clear();
            let extent_count = numbers[0];
            if numbers.len() as u64 > extent_count.saturating_mul(2) {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

/// Returns the map of a file in GNU's own sparse format, which begins in the header and may go on in more
/// records.
pub fn read_gnu_map(header: &Header, stored_bytes: u64, stream: &mut impl Read) -> Result<FileMap, Error> {
    let mut map = Vec::new();
    let mut map_bytes = 0;
    let mut is_extended = append_gnu_extents(&mut map, &header.tail[GNU_HEADER_MAP])?;
    while is_extended {
        let record = read_record(stream, &mut map_bytes)?;
        is_extended = append_gnu_extents(&mut map, &record[GNU_EXTENSION_MAP])?;
    }
    check_map(header::parse_unsigned(&header.tail[GNU_REAL_SIZE])?, &map, stored_bytes)
}

/// Appends the offsets and lengths in `fields` to `map`, and returns whether another record continues the
/// map.
fn append_gnu_extents(map: &mut Vec<u64>, fields: &[u8]) -> Result<bool, Error> {
    let (&is_extended, numbers) = fields.split_last().ok_or_else(bad_map)?;
    for number in numbers.chunks(GNU_NUMBER_BYTES).take_while(|number| number[0] != 0) {
        map.push(header::parse_unsigned(number)?);
    }
    Ok(is_extended != 0)
}

/// Reads the next record of a map, and adds its size to `map_bytes`, which is bounded.
fn read_record(stream: &mut impl Read, map_bytes: &mut u64) -> Result<[u8; 512], Error> {
    *map_bytes += RECORD_BYTES;
    if *map_bytes > MAX_EXTENSION_BYTES {
        return Err(bad_map());
    }
    let mut record = [0; 512];
    stream.read_exact(&mut record).map_err(Error::reading)?;
    Ok(record)
}

/// Converts alternating offsets and lengths to extents. The extents must be in order, lie within `size`, and
/// add up to `stored_bytes`.
fn check_map(size: u64, map: &[u64], stored_bytes: u64) -> Result<FileMap, Error> {
    let (pairs, []) = map.as_chunks() else { return Err(bad_map()) };
    let mut extents = Vec::new();
    let mut previous_end = 0;
    let mut total_bytes = 0;
    for &[start, length] in pairs {
        let end = start.checked_add(length).ok_or_else(bad_map)?;
        if start < previous_end || end > size {
            return Err(bad_map());
        }
        extents.push(start..end);
        previous_end = end;
        total_bytes += length;
    }
    if total_bytes == stored_bytes { Ok(FileMap { size, extents }) } else { Err(bad_map()) }
}
