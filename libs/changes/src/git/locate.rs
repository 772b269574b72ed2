//! Finds the git directory of a working tree on the host.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::base::Base;

const MAX_GITFILE_BYTES: usize = 8192;

/// Returns the git directory of the working tree whose top is `top`, if both are in the base.
pub(crate) fn git_dir(base: &Base, top: &Path) -> io::Result<Option<PathBuf>> {
    let dot_git = top.join(".git");
    if base.find(&dot_git)?.is_none() {
        return Ok(None);
    }
    let Some(dot_git) = base.resolve(&dot_git, |_| {})? else { return Ok(None) };
    // In a submodule or a linked worktree, `.git` is a file that names the directory.
    let Some(gitfile) = base.read(&dot_git, MAX_GITFILE_BYTES)? else { return Ok(Some(dot_git)) };
    match gitfile.strip_prefix(b"gitdir:") {
        Some(target) => base.resolve(&top.join(OsStr::from_bytes(target.trim_ascii())), |_| {}),
        None => Ok(None),
    }
}
