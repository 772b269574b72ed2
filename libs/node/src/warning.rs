//! What a user should know about an operation that succeeded.

use std::fmt;
use std::io;
use std::path::PathBuf;

use smolder_changes::Refusal;

use crate::text::{abbreviate, escape_path};

/// How many containers a warning names.
const MAX_NAMED_CONTAINERS: usize = 5;

/// A fact that does not fail an operation. Its `Display` is the message for users.
#[derive(Debug)]
pub enum Warning {
    /// A checkpoint, volume or drive cannot be read, and is left out of a listing.
    Unreadable {
        /// Its name.
        name: String,
        /// Why it cannot be read.
        cause: io::Error,
    },
    /// A warning that a shim has sent as text.
    Shim(String),
    /// Clones write to these bind mounts together with their source.
    SharedBindMounts(Vec<String>),
    /// A staged file was not applied.
    NotApplied(PathBuf, Refusal),
    /// A patch leaves out this many changes inside `.git`.
    DotGitNotInPatch(usize),
    /// A patch does not have the content of this file.
    TooLargeForPatch(PathBuf),
    /// A stopped container's changes could not be written to its root filesystem. The text says which and why.
    NotWrittenBack(String),
    /// A checkpoint was not pruned, because containers start from it.
    CheckpointKept {
        /// The checkpoint's name.
        checkpoint: String,
        /// The containers whose `smolder.from` names the checkpoint.
        containers: Vec<String>,
    },
    /// A checkpoint was removed although containers start from it.
    CheckpointWasInUse {
        /// The checkpoint's name.
        checkpoint: String,
        /// The containers whose `smolder.from` names the checkpoint.
        containers: Vec<String>,
    },
}

/// The items that could be read, with a warning for each that could not.
pub struct Listing<T> {
    /// The readable items.
    pub items: Vec<T>,
    /// One [`Warning::Unreadable`] for each other item.
    pub warnings: Vec<Warning>,
}

impl<T> Listing<T> {
    pub(crate) fn new<N: ToString>(entries: impl IntoIterator<Item = (N, io::Result<T>)>) -> Self {
        let mut listing = Self { items: Vec::new(), warnings: Vec::new() };
        for (name, entry) in entries {
            match entry {
                Ok(item) => listing.items.push(item),
                Err(cause) => listing.warnings.push(Warning::Unreadable { name: name.to_string(), cause }),
            }
        }
        listing
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unreadable { name, cause } => write!(f, "{name}: {cause}"),
            Self::Shim(message) => f.write_str(message),
            Self::SharedBindMounts(paths) => {
                write!(
                    f,
                    "the clones and their source all write to the same bind mounts: {}",
                    paths.join(", ")
                )
            }
            Self::NotApplied(path, refusal) => {
                let reason = match refusal {
                    Refusal::Privileged => "is a device, a socket or a set-ID program, and is not applied",
                    Refusal::HeldBack => {
                        "could make git on the host run a command, and is held back; to apply it, name it or use \
                         --allow-hooks"
                    }
                    Refusal::ReservedName => "has the name of apply's own temporary file, and is not applied",
                };
                write!(f, "{} {reason}", escape_path(path))
            }
            Self::DotGitNotInPatch(count) => write!(
                f,
                "the patch leaves out the changed files inside .git ({count}), which `git apply` would refuse; \
                 name a path inside .git to see them"
            ),
            Self::TooLargeForPatch(path) => write!(
                f,
                "{} is too large for a patch, so `git apply` will refuse this one; leave the file out with --exclude",
                escape_path(path)
            ),
            Self::NotWrittenBack(message) => write!(f, "{}", crate::text::escape_name(message.as_bytes())),
            Self::CheckpointKept { checkpoint, containers } => write!(
                f,
                "the checkpoint {checkpoint} is kept, because it is the smolder.from of {}; `smolder forget` \
                 removes it anyway",
                abbreviate(containers, MAX_NAMED_CONTAINERS)
            ),
            Self::CheckpointWasInUse { checkpoint, containers } => write!(
                f,
                "the checkpoint {checkpoint} was the smolder.from of {}; running tasks go on, but a start that \
                 needs the checkpoint will fail",
                abbreviate(containers, MAX_NAMED_CONTAINERS)
            ),
        }
    }
}
