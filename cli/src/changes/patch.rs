//! One change as `git diff` would show it. It is always safe for a terminal, and always exact: a file with control
//! characters in it counts as binary.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use similar::TextDiff;
use smolder_changes::{Change, ChangeKind, Item};

use super::trees::Tree;
use crate::output::is_a_control;

/// A larger file counts as binary too.
pub const LARGEST: usize = 1 << 20;
/// After this the patch of one file is still right, but may not be the shortest.
const PATIENCE: Duration = Duration::from_secs(2);

/// Its mode in git's terms, and its content if that is text.
type Side = Option<(u32, Option<String>)>;

fn quoted(prefix: &str, path: &Path) -> String {
    let bytes = [prefix.as_bytes(), path.as_os_str().as_bytes()].concat();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte);
    let text: String = bytes
        .iter()
        .map(|byte| if is_plain(byte) { char::from(*byte).into() } else { format!("\\{byte:03o}") })
        .collect();
    if bytes.iter().all(is_plain) { text } else { format!("\"{text}\"") }
}

fn as_text(bytes: Vec<u8>) -> Option<String> {
    let is_safe =
        |line: &str| !line.chars().any(|character| is_a_control(character) && !"\t\x0c".contains(character));
    String::from_utf8(bytes).ok().filter(|text| text.lines().all(is_safe))
}

fn between(path: &Path, before: Side, after: Side) -> Result<String> {
    let (a, b) = (quoted("a", path), quoted("b", path));
    let mut patch = format!("diff --git {a} {b}\n");
    match (&before, &after) {
        (None, None) => return Ok(String::new()),
        (None, Some((mode, _))) => writeln!(patch, "new file mode {mode:o}")?,
        (Some((mode, _)), None) => writeln!(patch, "deleted file mode {mode:o}")?,
        (Some((old, _)), Some((new, _))) if old != new => {
            writeln!(patch, "old mode {old:o}\nnew mode {new:o}")?
        }
        // Only its owner or the like has changed, which a patch cannot say.
        (Some((_, Some(old))), Some((_, Some(new)))) if old == new => return Ok(String::new()),
        _ => {}
    }
    let [a, b] = [(a, &before), (b, &after)]
        .map(|(name, side)| if side.is_some() { name } else { "/dev/null".into() });
    match [before, after].map(|side| side.map_or(Some(String::new()), |(_, text)| text)) {
        [Some(old), Some(new)] => write!(
            patch,
            "{}",
            TextDiff::configure().timeout(PATIENCE).diff_lines(&old, &new).unified_diff().header(&a, &b)
        )?,
        _ => writeln!(patch, "Binary files {a} and {b} differ")?,
    }
    Ok(patch)
}

pub fn of(tree: &Tree, change: &Change) -> Result<String> {
    let side = |item: &Option<Item>| -> Result<Side> {
        let Some(item) = item.as_ref().filter(|item| item.kind().is_file() || item.kind().is_symlink())
        else {
            return Ok(None);
        };
        let mode = if item.kind().is_symlink() {
            0o120_000
        } else if item.entry.mode & 0o100 == 0 {
            0o100_644
        } else {
            0o100_755
        };
        Ok(Some((mode, item.content(&tree.base, &change.path, LARGEST)?.and_then(as_text))))
    };
    let path = tree.name(&change.path);
    match (side(&change.before)?, side(&change.after)?) {
        _ if change.verdict == ChangeKind::Same => Ok(String::new()),
        (Some(old), Some(new)) if old.0 >> 12 != new.0 >> 12 => {
            Ok(between(&path, Some(old), None)? + &between(&path, None, Some(new))?)
        }
        (before, after) => between(&path, before, after),
    }
}

#[test]
fn neither_a_name_nor_a_content_reaches_the_terminal() {
    let file = |content: &[u8]| Some((0o100_644, as_text(content.into())));
    let patch = |old, new| between("/\x1b[2J".as_ref(), file(old), file(new)).unwrap();
    let (a, b) = (r#""a/\033[2J""#, r#""b/\033[2J""#);
    assert_eq!(
        patch(b"a\r\n", b"b\r\n"),
        format!("diff --git {a} {b}\n--- {a}\n+++ {b}\n@@ -1 +1 @@\n-a\r\n+b\r\n")
    );
    for hostile in [&b"\x1b[2J"[..], b"hidden\rshown\n", b"\xff", "\u{202e}".as_bytes()] {
        assert_eq!(patch(b"", hostile), format!("diff --git {a} {b}\nBinary files {a} and {b} differ\n"));
    }
}
