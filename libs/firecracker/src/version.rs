//! Firecracker's releases: which ones work, and how they differ.

use std::fmt;
use std::path::Path;
use std::process::Command;

use serde::{Deserialize, Serialize};

/// A release's major, minor and patch numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version(pub u32, pub u32, pub u32);

/// Why a program's version is unknown or unsuitable. Each variant begins with the program's path.
#[derive(Debug, thiserror::Error)]
pub enum VersionError {
    /// The program could not be run.
    #[error("cannot run {0}: {1}")]
    Run(String, std::io::Error),
    /// The program printed nothing that looks like a version.
    #[error("{0} --version printed no version")]
    Unreadable(String),
    /// The program is older than the oldest release that works.
    #[error("{0} is version {1}, and Smolder needs {oldest} or later", oldest = Version::MIN_SUPPORTED)]
    TooOld(String, Version),
}

impl Version {
    const MIN_SUPPORTED: Self = Self(1, 12, 0);

    /// Asks `firecracker` or `jailer` for its version.
    pub fn of(program: &Path) -> Result<Self, VersionError> {
        let name = || program.display().to_string();
        let output =
            Command::new(program).arg("--version").output().map_err(|e| VersionError::Run(name(), e))?;
        match Self::find_in(&String::from_utf8_lossy(&output.stdout)) {
            None => Err(VersionError::Unreadable(name())),
            Some(version) if version < Self::MIN_SUPPORTED => Err(VersionError::TooOld(name(), version)),
            Some(version) => Ok(version),
        }
    }

    /// Returns the first word of `text` that reads like `v1.2.3` or `1.2.3-dev`.
    pub fn find_in(text: &str) -> Option<Self> {
        text.split_whitespace().find_map(|word| {
            let mut numbers =
                word.trim_start_matches('v').split(['.', '-', '+', '~']).map(|n| n.parse().ok());
            Some(Self(numbers.next()??, numbers.next()??, numbers.next()??))
        })
    }

    /// Describes a fault of this release that Smolder would meet and cannot work around.
    pub fn known_fault(self) -> Option<&'static str> {
        (self == Self(1, 16, 0))
            .then_some("a guest's vsock connections can hang after a restore (issue 5958)")
    }

    /// Returns whether this release saves the register IA32_XSS, which tells the CPU which of the kernel's state to keep.
    pub fn saves_xss(self) -> bool {
        self >= Self(1, 16, 1)
    }

    /// Returns whether `PUT /snapshot/load` has the field `track_dirty_pages`.
    pub(crate) fn has_track_dirty_pages_on_load(self) -> bool {
        self >= Self(1, 13, 0)
    }

    /// Returns whether `PUT /snapshot/load` has the field `clock_realtime`. Such a release advances the guest's clocks by
    /// the time since the snapshot only if the field is set. Earlier releases always do so, if the host can.
    pub fn has_clock_realtime(self) -> bool {
        self >= Self(1, 15, 1) || (Self(1, 14, 4)..Self(1, 15, 0)).contains(&self)
    }

    /// Returns whether this release leaves received frames out of a diff snapshot.
    ///
    /// Such a release marks a NIC's receive buffers as dirty when it takes them from the guest, and keeps the
    /// buffers across a snapshot. Frames that it writes to them afterwards are missing from the next diff.
    pub fn misses_received_frames(self) -> bool {
        self < Self(1, 13, 0)
    }

    /// Returns whether this release can load a snapshot that `other` wrote. The format may change with each
    /// minor release.
    pub fn loads_snapshots_of(self, other: Self) -> bool {
        (self.0, self.1) == (other.0, other.1)
    }

    /// Returns whether this release misplaces the pages of a diff snapshot of a guest of this size. Some releases
    /// do so once a guest is large enough to have a second memory slot.
    pub fn corrupts_diffs(self, memory_mib: u32) -> bool {
        memory_mib > 3072 && (Self(1, 14, 0)..Self(1, 14, 2)).contains(&self)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_as_the_programs_print_them() {
        assert_eq!(Version::find_in("Firecracker v1.12.1\n\n2026-01-01T00:00"), Some(Version(1, 12, 1)));
        assert_eq!(Version::find_in("Jailer v1.17.0-dev"), Some(Version(1, 17, 0)));
        assert_eq!(Version::find_in("containerd example.com/v2 2.1.9~ds1 abc"), Some(Version(2, 1, 9)));
        assert_eq!(Version::find_in("no such thing 1.2"), None);
    }
}
