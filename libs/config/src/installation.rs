//! Where `smolder install` has put Smolder, and for which containerd.
//!
//! `install` never edits the operator's configuration file. It records each choice that differs from the usual one as a
//! symbolic link beside that file, and the configuration's defaults follow those links.

use std::fs;
use std::path::PathBuf;

/// The directory whose `bin` and `lib/smolder` usually hold Smolder's files.
pub const DEFAULT_PREFIX: &str = "/usr/local";
/// A link to the directory that serves in place of [`DEFAULT_PREFIX`].
pub const PREFIX_LINK: &str = "/etc/smolder/prefix";
/// The usual path of containerd's socket.
pub const DEFAULT_CONTAINERD_ADDRESS: &str = "/run/containerd/containerd.sock";
/// A link to the socket that serves in place of [`DEFAULT_CONTAINERD_ADDRESS`].
pub const CONTAINERD_ADDRESS_LINK: &str = "/etc/smolder/containerd.sock";

/// Returns the directory under which Smolder is installed.
pub fn prefix() -> PathBuf {
    fs::read_link(PREFIX_LINK).unwrap_or_else(|_| DEFAULT_PREFIX.into())
}

/// Returns the socket of the containerd for which Smolder is installed.
pub fn containerd_address() -> PathBuf {
    fs::read_link(CONTAINERD_ADDRESS_LINK).unwrap_or_else(|_| DEFAULT_CONTAINERD_ADDRESS.into())
}
