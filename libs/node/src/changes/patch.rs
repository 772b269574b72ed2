//! Renders one change as `git diff --binary` would show it, and counts its lines.
//!
//! A patch is always exact and always safe for a terminal, because a file with control characters counts as binary.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use similar::{DiffTag, TextDiff};
use smolder_changes::{Change, Item};

use super::binary_patch;
use super::tree::Tree;
use crate::error::Result;
use crate::text::is_terminal_control;
use crate::warning::Warning;

/// A larger file counts as binary.
pub(super) const MAX_TEXT_BYTES: usize = 16 << 20;
/// A patch says of a larger file only that it differs.
pub(super) const MAX_BINARY_BYTES: usize = 256 << 20;
/// After this time the patch of one file is still correct, but may not be the shortest.
const DIFF_TIMEOUT: Duration = Duration::from_secs(2);

const REGULAR_MODE: u32 = 0o100_644;
const EXECUTABLE_MODE: u32 = 0o100_755;
const SYMLINK_MODE: u32 = 0o120_000;

/// How many lines a change inserts and deletes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct LineCounts {
    /// The number of inserted lines.
    pub insertions: usize,
    /// The number of deleted lines.
    pub deletions: usize,
}

/// The earlier state of one change and the later state of another. The two are the same change, except in a rename.
#[derive(Clone, Copy)]
pub(super) struct FilePair<'a> {
    pub tree: &'a Tree,
    pub old: &'a Change<'a>,
    pub new: &'a Change<'a>,
}

/// A regular file or a symbolic link, as git sees it.
struct Blob {
    /// The path in the container.
    path: PathBuf,
    mode: u32,
    /// `None` if the file is too large to read.
    content: Option<Vec<u8>>,
}

impl FilePair<'_> {
    /// Returns the patch, which is empty if git would show nothing. Adds a warning if a file is too large for it.
    pub fn render(self, warnings: &mut Vec<Warning>) -> Result<String> {
        let [old, new] = self.read(MAX_BINARY_BYTES)?;
        let too_large = old.iter().chain(&new).rfind(|blob| blob.content.is_none());
        warnings.extend(too_large.map(|blob| Warning::TooLargeForPatch(blob.path.clone())));
        Ok(match (&old, &new) {
            // git shows a change between a file and a link as a deletion and an addition.
            (Some(old), Some(new)) if (old.mode == SYMLINK_MODE) != (new.mode == SYMLINK_MODE) => {
                file_patch(Some(old), None) + &file_patch(None, Some(new))
            }
            _ => file_patch(old.as_ref(), new.as_ref()),
        })
    }

    /// Returns `None` if a side is binary, or if neither side is a file or a link.
    pub fn count_lines(self) -> Result<Option<LineCounts>> {
        let blobs = self.read(MAX_TEXT_BYTES)?;
        let [Some(old), Some(new)] = blobs.each_ref().map(|blob| text(blob.as_ref())) else {
            return Ok(None);
        };
        let mut counts = LineCounts::default();
        for operation in
            diff_lines(old, new).ops().iter().filter(|operation| operation.tag() != DiffTag::Equal)
        {
            counts.insertions += operation.new_range().len();
            counts.deletions += operation.old_range().len();
        }
        Ok(blobs.iter().any(Option::is_some).then_some(counts))
    }

    /// Reads both sides. Where they have the same content, neither is read, and both are given as empty.
    fn read(self, max_bytes: usize) -> Result<[Option<Blob>; 2]> {
        let base = self.tree.base();
        let is_same = match (&self.old.before, &self.new.after) {
            (Some(old), Some(new)) if old.entry.size == new.entry.size && old.entry.size > 0 => {
                old.digest(base, &self.old.path)? == new.digest(base, &self.new.path)?
            }
            _ => false,
        };
        let read = |path: &Path, item: &Option<Item>| -> Result<Option<Blob>> {
            let Some((item, mode)) = item.as_ref().and_then(|item| Some((item, git_mode(item)?))) else {
                return Ok(None);
            };
            let content = if is_same { Some(Vec::new()) } else { item.content(base, path, max_bytes)? };
            Ok(Some(Blob { path: self.tree.container_path(path), mode, content }))
        };
        Ok([read(&self.old.path, &self.old.before)?, read(&self.new.path, &self.new.after)?])
    }
}

fn git_mode(item: &Item) -> Option<u32> {
    match item.file_type() {
        file_type if file_type.is_symlink() => Some(SYMLINK_MODE),
        file_type if !file_type.is_file() => None,
        _ if item.entry.mode & 0o100 == 0 => Some(REGULAR_MODE),
        _ => Some(EXECUTABLE_MODE),
    }
}

/// Returns the text of one side, or `None` if it is binary. A file that does not exist is empty.
fn text(blob: Option<&Blob>) -> Option<&str> {
    let Some(blob) = blob else { return Some("") };
    let content = blob.content.as_deref().filter(|content| content.len() <= MAX_TEXT_BYTES)?;
    let is_safe = |character: char| !is_terminal_control(character) || "\t\x0c".contains(character);
    str::from_utf8(content).ok().filter(|text| text.lines().flat_map(str::chars).all(is_safe))
}

fn diff_lines<'a>(old: &'a str, new: &'a str) -> TextDiff<'a, 'a, 'a, str> {
    TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(old, new)
}

fn file_patch(old: Option<&Blob>, new: Option<&Blob>) -> String {
    let Some((first, last)) = old.or(new).zip(new.or(old)) else { return String::new() };
    let mut header = match (old, new) {
        (None, _) => format!("new file mode {:o}\n", last.mode),
        (_, None) => format!("deleted file mode {:o}\n", first.mode),
        _ if first.mode != last.mode => format!("old mode {:o}\nnew mode {:o}\n", first.mode, last.mode),
        _ => String::new(),
    };
    if first.path != last.path {
        let [from, to] =
            [first, last].map(|blob| quote("", blob.path.strip_prefix("/").unwrap_or(&blob.path)));
        header += &format!("rename from {from}\nrename to {to}\n");
    }
    let body = body(old, new);
    // Only metadata such as the owner has changed, which a patch cannot express.
    if header.is_empty() && body.is_empty() {
        return String::new();
    }
    format!("diff --git {} {}\n{header}{body}", quote("a", &first.path), quote("b", &last.path))
}

fn body(old: Option<&Blob>, new: Option<&Blob>) -> String {
    let label =
        |prefix, blob: Option<&Blob>| blob.map_or("/dev/null".into(), |blob| quote(prefix, &blob.path));
    let old_label = label("a", old);
    let new_label = label("b", new);
    if let Some((old, new)) = text(old).zip(text(new)) {
        return diff_lines(old, new).unified_diff().header(&old_label, &new_label).to_string();
    }
    if old.iter().chain(&new).any(|blob| blob.content.is_none()) {
        return format!("Binary files {old_label} and {new_label} differ\n");
    }
    let [old, new] = [old, new].map(|blob| blob?.content.as_deref());
    if old == new { String::new() } else { binary_patch::render(old, new) }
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
        let file = |content: &[u8]| Blob {
            path: "/\x1b[2J".into(),
            mode: REGULAR_MODE,
            content: Some(content.into()),
        };
        let patch = |old, new| file_patch(Some(&file(old)), Some(&file(new)));
        let (a, b) = (r#""a/\033[2J""#, r#""b/\033[2J""#);
        assert_eq!(
            patch(b"a\r\n", b"b\r\n"),
            format!("diff --git {a} {b}\n--- {a}\n+++ {b}\n@@ -1 +1 @@\n-a\r\n+b\r\n")
        );
        for hostile in [&b"\x1b[2J"[..], b"hidden\rshown\n", b"\xff", "\u{202e}".as_bytes()] {
            let patch = patch(b"", hostile);
            let is_printable = |byte: u8| byte.is_ascii_graphic() || b" \n".contains(&byte);
            assert!(patch.contains("\nGIT binary patch\n") && patch.bytes().all(is_printable), "{patch:?}");
        }
    }
}
