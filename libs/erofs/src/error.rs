use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the layer is truncated")]
    Truncated,
    #[error("the layer is corrupt: {0}")]
    Corrupt(String),
    #[error("{path:?} {cause}")]
    Entry { path: String, cause: EntryError },
    #[error("the layer expands to more than {0} bytes (limits.layer_size)")]
    TooLarge(u64),
    #[error("the image has more than {0} entries (limits.image_entries)")]
    TooManyEntries(u32),
    #[error("the image has more than {0} bytes of names, link targets and extended attributes")]
    TooMuchMetadata(usize),
    #[error("the image needs a disk of more than 1 TiB")]
    DiskTooLarge,
    #[error("a stored layer is damaged, or from a later version of Smolder: {0}")]
    Damaged(&'static str),
    #[error("cannot read the layer: {0}")]
    Read(io::Error),
    #[error("cannot write the layer: {0}")]
    Write(io::Error),
}

/// What is wrong with one entry of a layer.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EntryError {
    #[error("has a name that is longer than 255 bytes or holds a NUL")]
    BadName,
    #[error("is longer than 4096 bytes, or leads through too many directories or symbolic links")]
    TooDeep,
    #[error("lies under something that is not a directory")]
    NotUnderDirectory,
    #[error("is a symbolic link whose target is empty, holds a NUL or is longer than 4095 bytes")]
    BadSymlink,
    #[error("is the target of a hard link, but is no file of this layer or of those beneath it")]
    BadLinkTarget,
    #[error("is not a valid whiteout")]
    BadWhiteout,
    #[error("deletes what the same layer adds")]
    DeletesOwn,
    #[error("has a device number that Linux cannot hold")]
    BadDevice,
    #[error("has an invalid or oversized extended attribute {0:?}")]
    BadXattr(String),
}

impl EntryError {
    pub(crate) fn at(self, path: &[u8]) -> Error {
        let shown = &path[..path.len().min(300)];
        Error::Entry { path: String::from_utf8_lossy(shown).into_owned(), cause: self }
    }
}

impl Error {
    pub(crate) fn reading(error: impl Into<io::Error>) -> Self {
        let error = error.into();
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Read(error) }
    }
}
