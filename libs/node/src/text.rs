//! Text for names that a guest or a user chose.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Returns a file name as text that differs from every other name's: a backslash is doubled, and a byte that
/// is not UTF-8 is written as `\xff`.
pub fn escape_name(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text += &chunk.valid().replace('\\', r"\\");
        text += &chunk.invalid().escape_ascii().to_string();
    }
    text
}

/// Returns a path as [`escape_name`] writes it.
pub fn escape_path(path: &Path) -> String {
    escape_name(path.as_os_str().as_bytes())
}

/// Whether a terminal obeys this character. That includes the bidirectional controls, which reverse the
/// direction in which the rest of a line is drawn.
pub fn is_terminal_control(character: char) -> bool {
    character.is_control() || matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Lists the first `max` items, and counts the others.
pub(crate) fn abbreviate(items: &[String], max: usize) -> String {
    match items.split_at_checked(max) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}
