//! The one kind of failure that the shim tells apart from the others.

use std::fmt;

/// The process or container that a request names has exited. This error sets `Failure.gone` in the reply.
#[derive(Debug)]
pub struct Gone;

impl fmt::Display for Gone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("process already finished")
    }
}
