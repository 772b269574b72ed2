//! The errors of reading, writing and merging layers.

use std::io;

/// How much of a path a message shows.
const MAX_SHOWN_PATH_BYTES: usize = 300;

/// Why a blob or a disk could not be made or read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input ended in the middle of an entry.
    #[error("the layer is truncated")]
    Truncated,
    /// The input is not a valid tar stream or stream of pieces.
    #[error("the layer is corrupt: {0}")]
    Corrupt(String),
    /// One entry of the layer is invalid.
    #[error("{path:?} {cause}")]
    Entry {
        /// The entry's path, cut to at most 300 bytes.
        path: String,
        /// What is wrong with the entry.
        cause: EntryError,
    },
    /// The layer exceeds [`Limits::layer_bytes`](crate::Limits::layer_bytes).
    #[error("the layer expands to more than {0} bytes (limits.layer_size)")]
    TooLarge(u64),
    /// The layer or the image exceeds [`Limits::entries`](crate::Limits::entries).
    #[error("the image has more than {0} entries (limits.image_entries)")]
    TooManyEntries(u32),
    /// The metadata would take too much memory.
    #[error("the image has more than {0} bytes of names, link targets and extended attributes")]
    TooMuchMetadata(usize),
    /// The data does not fit in the largest disk that a guest can be given.
    #[error("the image needs a disk of more than 1 TiB")]
    DiskTooLarge,
    /// A blob that was read back is not valid.
    #[error("a stored layer is damaged, or from a later version of Smolder: {0}")]
    Damaged(&'static str),
    /// Reading the input failed.
    #[error("cannot read the layer: {0}")]
    Read(io::Error),
    /// Writing the output failed.
    #[error("cannot write the layer: {0}")]
    Write(io::Error),
}

/// What is wrong with one entry of a layer.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EntryError {
    /// A component of the entry's path is not a valid file name.
    #[error("has a name that is longer than 255 bytes or holds a NUL")]
    BadName,
    /// The entry's path is too long, or takes too many steps to resolve.
    #[error("is longer than 4096 bytes, or leads through too many directories or symbolic links")]
    TooDeep,
    /// An ancestor of the entry is not a directory.
    #[error("lies under something that is not a directory")]
    NotUnderDirectory,
    /// The entry is a symbolic link with an invalid target.
    #[error("is a symbolic link whose target is empty, holds a NUL or is longer than 4095 bytes")]
    BadSymlink,
    /// A hard link names this path, where there is nothing that can be linked to.
    #[error("is the target of a hard link, but is no file of this layer or of those beneath it")]
    BadLinkTarget,
    /// The entry is a whiteout for an empty name, for `.` or for `..`.
    #[error("is not a valid whiteout")]
    BadWhiteout,
    /// The entry is a whiteout for a name that its own layer has added.
    #[error("deletes what the same layer adds")]
    DeletesOwn,
    /// The entry's major or minor device number is too large.
    #[error("has a device number that Linux cannot hold")]
    BadDevice,
    /// The extended attribute with this name is malformed, or the entry's attributes are too large.
    #[error("has an invalid or oversized extended attribute {0:?}")]
    BadXattr(String),
    /// The entry is incomplete without the lower layers of the overlay that wrote it.
    #[error("was written by an overlay with redirect_dir or metacopy on")]
    RefersToLower,
    /// The entry is a file that EROFS cannot express.
    #[error("is a sparse file that is too large, or whose data is too scattered, for an image")]
    TooSparse,
}

impl EntryError {
    /// Makes the error for the entry at `path`.
    pub(crate) fn at(self, path: &[u8]) -> Error {
        let shown = &path[..path.len().min(MAX_SHOWN_PATH_BYTES)];
        Error::Entry { path: String::from_utf8_lossy(shown).into_owned(), cause: self }
    }
}

impl Error {
    /// Makes the error for an input that is malformed in the way that `reason` says.
    pub(crate) fn corrupt(reason: impl Into<String>) -> Self {
        Self::Corrupt(reason.into())
    }

    /// Makes the error for a stream of pieces that no upper could give.
    pub(crate) fn out_of_order() -> Self {
        Self::corrupt("its pieces are out of order")
    }

    /// Converts a failure to read the input. An unexpected end means that the layer is truncated.
    pub(crate) fn reading(error: impl Into<io::Error>) -> Self {
        let error = error.into();
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Read(error) }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match &error {
            Error::Write(cause) => cause.kind(),
            Error::Damaged(_) => io::ErrorKind::Other,
            _ => io::ErrorKind::InvalidData,
        };
        Self::new(kind, error)
    }
}
