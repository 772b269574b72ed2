//! The framing of an export: its first line, its parts and its numbers.

use std::fmt::Display;
use std::io::{self, Read, Write};

use smolder_config::MIB;

use crate::error::{Damage, Incompatibility};

/// The first line is these two together.
const MAGIC: &[u8] = b"smolder-export-";
const VERSION: &[u8] = b"1\n";

pub const MAX_HEADER_BYTES: u64 = 8 * MIB;
/// The most bytes in one run of pages.
pub const MAX_RUN_BYTES: u64 = MIB;

/// Returns the error for an export that breaks the format.
pub fn damaged(cause: impl Display) -> io::Error {
    Damage::Export(cause.to_string()).into()
}

pub fn write_first_line(output: &mut impl Write) -> io::Result<()> {
    output.write_all(&[MAGIC, VERSION].concat())
}

/// Reads exactly the first line, and fails unless it names this format.
pub fn read_first_line(input: &mut impl Read) -> io::Result<()> {
    let mut line = Vec::new();
    input.take((MAGIC.len() + VERSION.len()) as u64).read_to_end(&mut line)?;
    match line.strip_prefix(MAGIC) {
        Some(VERSION) => Ok(()),
        Some(_) => Err(Incompatibility::ExportTooNew.into()),
        None => Err(Damage::NotAnExport.into()),
    }
}

fn write_number(frame: &mut impl Write, number: u64) -> io::Result<()> {
    frame.write_all(&number.to_le_bytes())
}

fn read_number(frame: &mut impl Read) -> io::Result<u64> {
    let mut bytes = [0; 8];
    frame.read_exact(&mut bytes).map_err(damaged)?;
    Ok(u64::from_le_bytes(bytes))
}

pub fn write_part(frame: &mut impl Write, part: &[u8]) -> io::Result<()> {
    write_number(frame, part.len() as u64)?;
    frame.write_all(part)
}

/// Reads a part. One that claims more than `max_bytes` is refused before any memory is allocated for it.
pub fn read_part(frame: &mut impl Read, max_bytes: u64) -> io::Result<Vec<u8>> {
    let length = read_number(frame)?;
    let length = usize::try_from(length).ok().filter(|_| length <= max_bytes);
    let mut part = vec![0; length.ok_or_else(|| damaged("a part is too long"))?];
    frame.read_exact(&mut part).map_err(damaged)?;
    Ok(part)
}

/// Writes a run of pages, which belongs at `offset` in its file.
pub fn write_run(frame: &mut impl Write, offset: u64, pages: &[u8]) -> io::Result<()> {
    write_part(frame, pages)?;
    write_number(frame, offset)
}

/// Writes the empty part that follows the last run of a file.
pub fn end_runs(frame: &mut impl Write) -> io::Result<()> {
    write_part(frame, &[])
}

/// Reads the next run of a file: its offset and its pages. Returns `None` after the file's last run.
pub fn read_run(frame: &mut impl Read) -> io::Result<Option<(u64, Vec<u8>)>> {
    let pages = read_part(frame, MAX_RUN_BYTES)?;
    if pages.is_empty() {
        return Ok(None);
    }
    Ok(Some((read_number(frame)?, pages)))
}
