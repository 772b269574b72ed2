//! Makes the failures that requests are answered with.

use std::fmt::Display;
use std::io;

use rustix::io::Errno;
use smolder_proto::commands::Failure;

pub type Result<T> = std::result::Result<T, Failure>;

pub fn failure(errno: Errno, message: impl Display) -> Failure {
    Failure { errno: errno.raw_os_error(), message: message.to_string() }
}

/// Turns an I/O error into a failure.
pub trait Context<T> {
    /// Says what was being done, in words that follow "cannot".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| {
            let error = error.into();
            // An error with no number is the standard library's refusal of an argument, such as one with a null byte.
            let errno = Errno::from_io_error(&error).unwrap_or(Errno::INVAL);
            failure(errno, format_args!("cannot {action}: {error}"))
        })
    }
}
