//! Replaces the child's standard streams.

use std::os::fd::BorrowedFd;

/// Duplicates three descriptors onto stdin, stdout and stderr.
pub fn redirect([stdin, stdout, stderr]: [BorrowedFd; 3]) -> rustix::io::Result<()> {
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)
}
