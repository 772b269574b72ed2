//! What Smolder knows about git's files. Nothing here runs git, which would obey the files that it is to judge.

mod config;
pub(crate) mod hooks;
pub(crate) mod index;
pub(crate) mod locate;

use std::ffi::OsStr;
use std::path::Path;

/// The largest index or configuration file that is read. A larger file counts as one that cannot be parsed.
pub const MAX_GIT_FILE_BYTES: usize = 256 << 20;

/// Whether git takes this name for `.git`. Some filesystems ignore case, so git does too.
pub(crate) fn is_dot_git(name: &OsStr) -> bool {
    name.eq_ignore_ascii_case(".git")
}

/// Whether the path is a `.git` or lies in one.
pub fn is_in_dot_git(path: &Path) -> bool {
    path.iter().any(is_dot_git)
}

/// Whether the path is that of a repository's, a submodule's or a worktree's index.
pub fn is_git_index(path: &Path) -> bool {
    path.ends_with("index") && is_in_dot_git(path)
}

/// Whether the path is one of the files in which git notes its latest commands.
pub(crate) fn is_git_bookkeeping(path: &Path) -> bool {
    [".git/logs/HEAD", ".git/ORIG_HEAD", ".git/FETCH_HEAD", ".git/COMMIT_EDITMSG"]
        .iter()
        .any(|name| path.ends_with(name))
}

/// The names of git's files whose content a review needs, and not only their digests.
pub const REVIEWED_GIT_FILES: [&str; 3] = ["config", "config.worktree", "index"];
