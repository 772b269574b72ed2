use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("snapshot {0:?} does not exist")]
    NotFound(String),
    #[error("snapshot {0:?} already exists")]
    Exists(String),
    #[error("snapshot {0:?} {1}")]
    WrongState(String, &'static str),
    #[error("{0}")]
    Invalid(String),
    #[error(
        "what the container's last task wrote is lost ({0}); try again to go on with its files from before"
    )]
    Unsaved(String),
    #[error("another snapshotter is using this folder")]
    Locked,
    #[error("{0} is damaged, or from a later version of Smolder: {1}")]
    Record(PathBuf, String),
    #[error(transparent)]
    Layer(#[from] smolder_erofs::Error),
    #[error("cannot {0} {1}: {2}")]
    Io(&'static str, PathBuf, io::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

pub trait Doing<T> {
    /// Says what was being done, and to what.
    fn doing(self, verb: &'static str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, verb: &'static str, path: &Path) -> Result<T> {
        self.map_err(|error| Error::Io(verb, path.into(), error.into()))
    }
}
