//! The labels by which a client asks for a snapshot's upper to be in a tmpfs on the host.

use smolder_config::{Size, Upper};

use super::error::{Error, Result};
use super::record::{Labels, Tmpfs};

/// The beginning of every label that is meant for Smolder.
const PREFIX: &str = "containerd.io/snapshot/smolder.";

/// Returns the tmpfs that `labels` ask for, if any.
///
/// Under Kubernetes these labels come from the pod, so they are bounded by `max_size`, as annotations are.
pub fn requested_tmpfs(labels: &Labels, max_size: Size) -> Result<Option<Tmpfs>> {
    let mut size = None;
    let mut inodes = None;
    for (label, value) in labels {
        let invalid = |reason: &str| Error::Invalid(format!("label {label:?}: {reason}"));
        match label.to_lowercase().strip_prefix(PREFIX) {
            None => {}
            Some("upper.size") => size = Some(value.parse().map_err(|reason: String| invalid(&reason))?),
            Some("upper.inodes") => {
                inodes = Some(value.trim().parse().map_err(|_| invalid("not a whole number"))?);
            }
            Some(_) => {
                return Err(invalid("the known labels end in smolder.upper.size and smolder.upper.inodes"));
            }
        }
    }
    match (size, inodes) {
        (None, None) => Ok(None),
        (None, Some(_)) => Err(Error::Invalid(format!("{PREFIX}upper.inodes needs {PREFIX}upper.size"))),
        (Some(size), inodes) => match Upper::new(size, inodes, max_size) {
            Ok(upper) => Ok(Some(Tmpfs { bytes: upper.size.0, inodes: upper.inodes })),
            Err(error) => Err(Error::Invalid(format!("label {error}"))),
        },
    }
}
