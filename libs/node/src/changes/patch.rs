//! Renders one change as `git diff` would show it.
//!
//! A patch is always exact and always safe for a terminal, because a file with control characters counts as binary.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use similar::TextDiff;
use smolder_changes::{Change, ChangeKind, Item};

use super::tree::Tree;
use crate::error::Result;
use crate::text::is_terminal_control;

/// A larger file counts as binary.
pub(super) const MAX_TEXT_BYTES: usize = 1 << 20;
/// After this time the patch of one file is still correct, but may not be the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

const REGULAR_MODE: u32 = 0o100_644;
const EXECUTABLE_MODE: u32 = 0o100_755;
const SYMLINK_MODE: u32 = 0o120_000;

/// A regular file or a symbolic link, as git sees it.
struct Blob {
    mode: u32,
    /// `None` if the content is binary.
    text: Option<String>,
}

/// Returns the patch for a change. It is empty if git would show nothing.
pub(super) fn render(tree: &Tree, change: &Change) -> Result<String> {
    if change.kind == ChangeKind::Same {
        return Ok(String::new());
    }
    let path = tree.container_path(&change.path);
    let before = read_blob(tree, &change.path, change.before.as_ref())?;
    let after = read_blob(tree, &change.path, change.after.as_ref())?;
    Ok(match (before, after) {
        // git shows a change between a file and a link as a deletion and an addition.
        (Some(old), Some(new)) if (old.mode == SYMLINK_MODE) != (new.mode == SYMLINK_MODE) => {
            file_patch(&path, Some(old), None) + &file_patch(&path, None, Some(new))
        }
        (before, after) => file_patch(&path, before, after),
    })
}

fn read_blob(tree: &Tree, path: &Path, item: Option<&Item>) -> Result<Option<Blob>> {
    let Some(item) = item else { return Ok(None) };
    let mode = match item.file_type() {
        file_type if file_type.is_symlink() => SYMLINK_MODE,
        file_type if !file_type.is_file() => return Ok(None),
        _ if item.entry.mode & 0o100 == 0 => REGULAR_MODE,
        _ => EXECUTABLE_MODE,
    };
    Ok(Some(Blob { mode, text: item.content(tree.base(), path, MAX_TEXT_BYTES)?.and_then(as_text) }))
}

fn as_text(bytes: Vec<u8>) -> Option<String> {
    let is_safe = |character: char| !is_terminal_control(character) || "\t\x0c".contains(character);
    String::from_utf8(bytes).ok().filter(|text| text.lines().flat_map(str::chars).all(is_safe))
}

fn file_patch(path: &Path, before: Option<Blob>, after: Option<Blob>) -> String {
    let mode_lines = match (&before, &after) {
        (None, None) => return String::new(),
        (None, Some(new)) => format!("new file mode {:o}\n", new.mode),
        (Some(old), None) => format!("deleted file mode {:o}\n", old.mode),
        (Some(old), Some(new)) if old.mode != new.mode => {
            format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode)
        }
        // Only metadata such as the owner has changed, which a patch cannot express.
        (Some(old), Some(new)) if old.text.is_some() && old.text == new.text => return String::new(),
        (Some(_), Some(_)) => String::new(),
    };
    let old_path = quote("a", path);
    let new_path = quote("b", path);
    let (old_label, old_text) = side(&old_path, &before);
    let (new_label, new_text) = side(&new_path, &after);
    let body = match (old_text, new_text) {
        (Some(old), Some(new)) => {
            let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new);
            diff.unified_diff().header(old_label, new_label).to_string()
        }
        _ => format!("Binary files {old_label} and {new_label} differ\n"),
    };
    format!("diff --git {old_path} {new_path}\n{mode_lines}{body}")
}

/// Returns the label and the text of one side of a patch. A missing file is an empty `/dev/null`.
fn side<'a>(path: &'a str, blob: &'a Option<Blob>) -> (&'a str, Option<&'a str>) {
    match blob {
        Some(blob) => (path, blob.text.as_deref()),
        None => ("/dev/null", Some("")),
    }
}

/// Writes a path as git does: in quotes and with octal escapes if it has any unusual byte.
fn quote(prefix: &str, path: &Path) -> String {
    let mut text = prefix.to_owned();
    let mut needs_quotes = false;
    for &byte in path.as_os_str().as_bytes() {
        if byte.is_ascii_graphic() && !b"\"\\".contains(&byte) {
            text.push(byte.into());
        } else {
            text += &format!("\\{byte:03o}");
            needs_quotes = true;
        }
    }
    if needs_quotes { format!("\"{text}\"") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_a_name_nor_a_content_reaches_the_terminal() {
        let file = |content: &[u8]| Some(Blob { mode: REGULAR_MODE, text: as_text(content.into()) });
        let patch = |old, new| file_patch("/\x1b[2J".as_ref(), file(old), file(new));
        let (a, b) = (r#""a/\033[2J""#, r#""b/\033[2J""#);
        assert_eq!(
            patch(b"a\r\n", b"b\r\n"),
            format!("diff --git {a} {b}\n--- {a}\n+++ {b}\n@@ -1 +1 @@\n-a\r\n+b\r\n")
        );
        for hostile in [&b"\x1b[2J"[..], b"hidden\rshown\n", b"\xff", "\u{202e}".as_bytes()] {
            assert_eq!(patch(b"", hostile), format!("diff --git {a} {b}\nBinary files {a} and {b} differ\n"));
        }
    }
}
