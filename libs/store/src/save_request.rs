//! The client of the socket on which a shim is asked to save its container's upper.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;

use crate::layout::proc_fd_path;
use crate::layout::snapshot::SAVE_SOCKET;

/// Asks the shim of a sandbox to save the upper. The shim answers with one line, which is empty on success.
pub fn request_save(sandbox_dir: &Path) -> io::Result<()> {
    let sandbox_dir = File::open(sandbox_dir)?;
    let mut response = String::new();
    UnixStream::connect(proc_fd_path(&sandbox_dir, SAVE_SOCKET))?.read_to_string(&mut response)?;
    match response.strip_suffix('\n') {
        Some("") => Ok(()),
        Some(failure) => Err(io::Error::other(failure)),
        None => Err(io::Error::other("its shim stopped halfway")),
    }
}
