//! Lays out tables for people, and formats their values. Every cell is escaped here, so no caller can forget to.

use std::fmt::Write as _;
use std::io::Write as _;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use bytesize::ByteSize;
use tabwriter::TabWriter;

use crate::output::escape_line;

/// One cell of a table. `None` is a value that is not known, and shows as a dash.
pub type Cell = Option<String>;

/// Lays out rows under a row of titles.
pub fn with_titles<const N: usize>(
    titles: [&str; N],
    rows: impl IntoIterator<Item = [Cell; N]>,
) -> Result<String> {
    layout([titles.map(|title| Some(title.to_owned()))].into_iter().chain(rows))
}

/// Lays out rows in aligned columns.
pub fn layout(rows: impl Iterator<Item = impl AsRef<[Cell]>>) -> Result<String> {
    let mut writer = TabWriter::new(Vec::new()).padding(3);
    for row in rows {
        let cells: Vec<_> =
            row.as_ref().iter().map(|cell| escape_line(cell.as_deref().unwrap_or("-"))).collect();
        writeln!(writer, "{}", cells.join("\t"))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Formats a size in binary units.
pub fn bytes(count: u64) -> String {
    ByteSize(count).display().iec().to_string()
}

/// Formats a time as RFC 3339, to the second.
pub fn date(unix_millis: u64) -> String {
    // A long enough TTL ends in a year that RFC 3339 cannot write, and `to_string` would panic.
    let time = humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(unix_millis));
    let mut text = String::new();
    write!(text, "{time}").map_or_else(|_| "after the year 9999".to_owned(), |()| text)
}
