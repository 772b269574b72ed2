//! Leaves paths out of a diff or an apply, by the user's patterns and by the host's `.gitignore` files.
//!
//! Ignore files are read from the base alone. What the sandbox has written to one therefore hides nothing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::ops::Bound;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use gix_ignore::glob::Pattern;
use gix_ignore::glob::pattern::Case;
use gix_ignore::glob::wildmatch::Mode;

use crate::base::Base;
use crate::git::index::Index;
use crate::git::locate::git_dir;
use crate::git::{MAX_GIT_FILE_BYTES, is_dot_git};

const MAX_IGNORE_FILE_BYTES: usize = 16 << 20;

/// Which paths the user wants left out.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The patterns of `--exclude`. The last one that matches a path decides.
    pub excludes: Vec<Exclude>,
    /// Whether to leave out what git on the host ignores.
    pub gitignore: bool,
}

/// A pattern in the syntax of `.gitignore`. One that begins with a slash is matched against paths in the container,
/// and any other against paths from the root of their tree.
#[derive(Clone, Debug)]
pub struct Exclude {
    pattern: Pattern,
    is_absolute: bool,
}

impl FromStr for Exclude {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let line = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
        let (negation, path) = line.strip_prefix('!').map_or(("", line), |path| ("!", path));
        let anchored = path.strip_prefix("./").map_or_else(|| path.into(), |path| format!("/{path}"));
        match <[Pattern; 1]>::try_from(parse_patterns(format!("{negation}{anchored}").as_bytes())) {
            Ok([pattern]) if !pattern.text.is_empty() => {
                Ok(Self { pattern, is_absolute: path.starts_with('/') })
            }
            _ => Err(format!("{text:?} is not one pattern; write a leading # as \\#")),
        }
    }
}

/// Applies a [`Filter`] to the paths of one tree. It is fastest if the paths come in depth-first order.
pub(crate) struct Matcher<'a> {
    filter: &'a Filter,
    base: &'a Base,
    mount_path: &'a Path,
    /// The directories from the tree's root down to the parent of the latest path.
    levels: Vec<Level>,
}

#[derive(Default)]
struct Level {
    path: PathBuf,
    is_excluded: bool,
    is_ignored: bool,
    /// Whether the directory is a `.git` or lies in one. git's ignore rules do not apply there.
    is_in_dot_git: bool,
    patterns: Vec<Pattern>,
    /// The paths in the index, if the directory is the top of a working tree. git never ignores a tracked file.
    tracked: Option<BTreeSet<PathBuf>>,
}

impl<'a> Matcher<'a> {
    pub fn new(filter: &'a Filter, base: &'a Base, mount_path: &'a Path) -> Self {
        Self { filter, base, mount_path, levels: Vec::new() }
    }

    /// Whether the filter leaves out `path`, which is relative to the tree's root.
    pub fn leaves_out(&mut self, path: &Path, is_dir: bool) -> io::Result<bool> {
        if self.filter.excludes.is_empty() && !self.filter.gitignore {
            return Ok(false);
        }
        let Some(parent) = path.parent() else { return Ok(self.is_tree_excluded()) };
        self.enter(parent)?;
        let level = self.judge(path, is_dir);
        Ok(level.is_excluded || (level.is_ignored && !self.is_tracked(path)))
    }

    /// Makes `directory` the last of the levels.
    fn enter(&mut self, directory: &Path) -> io::Result<()> {
        while self.levels.pop_if(|level| !directory.starts_with(&level.path)).is_some() {}
        let missing = directory.iter().count() + 1 - self.levels.len();
        for path in directory.ancestors().take(missing).collect::<Vec<_>>().into_iter().rev() {
            let mut level = if self.levels.is_empty() {
                Level { is_excluded: self.is_tree_excluded(), ..Level::default() }
            } else {
                self.judge(path, true)
            };
            if self.filter.gitignore && !level.is_in_dot_git {
                self.read_rules(&mut level)?;
            }
            self.levels.push(level);
        }
        Ok(())
    }

    fn read_rules(&self, level: &mut Level) -> io::Result<()> {
        let read_patterns = |path: PathBuf| -> io::Result<_> {
            Ok(parse_patterns(&self.base.read(&path, MAX_IGNORE_FILE_BYTES)?.unwrap_or_default()))
        };
        if let Some(git_dir) = git_dir(self.base, &level.path)? {
            level.patterns = read_patterns(git_dir.join("info/exclude"))?;
            let index = self.base.read(&git_dir.join("index"), MAX_GIT_FILE_BYTES)?.unwrap_or_default();
            let entries = Index::parse(&index).into_iter().flat_map(|index| index.entries);
            level.tracked =
                Some(entries.map(|entry| level.path.join(OsString::from_vec(entry.path))).collect());
        }
        level.patterns.extend(read_patterns(level.path.join(".gitignore"))?);
        Ok(())
    }

    /// Returns the verdicts on a path in the last of the levels.
    fn judge(&self, path: &Path, is_dir: bool) -> Level {
        let parent = self.levels.last().expect("the root is a level");
        let is_in_dot_git = parent.is_in_dot_git || path.file_name().is_some_and(is_dot_git);
        Level {
            path: path.into(),
            is_excluded: parent.is_excluded
                || self.is_excluded(&self.mount_path.join(path), Some(path), is_dir),
            is_ignored: parent.is_ignored || (!is_in_dot_git && self.is_ignored(path, is_dir)),
            is_in_dot_git,
            ..Level::default()
        }
    }

    fn is_tree_excluded(&self) -> bool {
        self.mount_path.ancestors().any(|ancestor| self.is_excluded(ancestor, None, true))
    }

    fn is_excluded(&self, in_container: &Path, in_tree: Option<&Path>, is_dir: bool) -> bool {
        let from_root = in_container.strip_prefix("/").ok().filter(|path| !path.as_os_str().is_empty());
        let verdict = |Exclude { pattern, is_absolute }: &Exclude| {
            verdict(pattern, if *is_absolute { from_root } else { in_tree }?, is_dir)
        };
        self.filter.excludes.iter().rev().find_map(verdict).unwrap_or(false)
    }

    /// The nearest file with a matching pattern decides. A repository's rules do not reach into one inside it.
    fn is_ignored(&self, path: &Path, is_dir: bool) -> bool {
        let top = self.levels.iter().rposition(|level| level.tracked.is_some()).unwrap_or(0);
        let verdict = |level: &Level| {
            let relative = path.strip_prefix(&level.path).ok()?;
            level.patterns.iter().rev().find_map(|pattern| verdict(pattern, relative, is_dir))
        };
        self.levels[top..]
            .iter()
            .rev()
            .filter(|level| !level.patterns.is_empty())
            .find_map(verdict)
            .unwrap_or(false)
    }

    /// Whether git tracks the file at `path`, or a file beneath it.
    fn is_tracked(&self, path: &Path) -> bool {
        let tracked = self.levels.iter().rev().find_map(|level| level.tracked.as_ref());
        let next = tracked
            .and_then(|paths| paths.range::<Path, _>((Bound::Included(path), Bound::Unbounded)).next());
        next.is_some_and(|next| next.starts_with(path))
    }
}

/// Returns whether the pattern leaves the path out or takes it back in, or `None` if the pattern does not match.
fn verdict(pattern: &Pattern, path: &Path, is_dir: bool) -> Option<bool> {
    let path = path.as_os_str().as_bytes();
    let name_start = path.iter().rposition(|&byte| byte == b'/').map(|slash| slash + 1);
    let mode = Mode::NO_MATCH_SLASH_LITERAL;
    let is_match =
        pattern.matches_repo_relative_path(path.into(), name_start, Some(is_dir), Case::Sensitive, mode);
    is_match.then(|| !pattern.is_negative())
}

fn parse_patterns(text: &[u8]) -> Vec<Pattern> {
    let decoded = decode_utf16(text);
    let text = decoded.as_ref().map_or(text, String::as_bytes);
    let text = text.strip_suffix(b"\r").unwrap_or(text);
    gix_ignore::parse(text, false).map(|(pattern, _line, _kind)| pattern).collect()
}

/// Decodes a file that begins with UTF-16's byte-order mark, as PowerShell writes it.
fn decode_utf16(text: &[u8]) -> Option<String> {
    let (mark, units) = text.as_chunks().0.split_first()?;
    let decode = match mark {
        [0xff, 0xfe] => u16::from_le_bytes,
        [0xfe, 0xff] => u16::from_be_bytes,
        _ => return None,
    };
    Some(String::from_utf16_lossy(&units.iter().copied().map(decode).collect::<Vec<_>>()))
}
