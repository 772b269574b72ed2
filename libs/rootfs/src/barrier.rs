//! Keeps programs on the host from reading an overlay whose write-back has failed, when no shim is left to stop them.
//!
//! Overlayfs itself does the refusing, so the barrier needs no process and lasts through a reboot. The overlay can still be removed.
//! The barrier is two directories:
//!
//! - Overlayfs does not mount a writable overlay whose work directory has an entry in `work/incompat`.
//! - `commit` mounts the upper as a lower layer instead, and goes through all of its entries. The upper therefore gets a directory
//!   with a malformed redirect, whose lookup fails. The error shows that directory's name.
//!
//! Both are made beforehand, and only renamed later, because the usual cause of the failure is a full disk.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, setxattr};
use smolder_store::ignore_not_found;

/// The name of the directory that cannot be looked up.
pub const MARKER: &str = ".files-are-out-of-date-until-smolder-prune";

/// The barrier of one overlay.
pub struct Barrier {
    /// For each of the two directories, its path while the barrier is lifted and its path while the barrier is set.
    places: [(PathBuf, PathBuf); 2],
}

impl Barrier {
    pub fn new(upper: &Path, work: &Path) -> Self {
        let spare = work.join("smolder");
        Self {
            places: [
                (spare.join("incompat"), work.join("work/incompat")),
                (spare.join(MARKER), upper.join(MARKER)),
            ],
        }
    }

    /// Makes the directories, so that [`Self::set`] needs no space.
    pub fn prepare(&self) -> io::Result<()> {
        let [(incompat, set_incompat), (marker, _)] = &self.places;
        // Some kernels ignore an entry there whose name begins with a dot.
        fs::create_dir_all(incompat.join("smolder"))?;
        fs::create_dir_all(set_incompat.with_file_name(""))?;
        fs::create_dir_all(marker)?;
        Ok(setxattr(marker, "trusted.overlay.redirect", b"not/absolute", XattrFlags::empty())?)
    }

    pub fn set(&self) -> io::Result<()> {
        let mut spares = self.places.iter().filter(|(lifted, _)| lifted.exists());
        spares.try_for_each(|(lifted, set)| fs::rename(lifted, set))
    }

    pub fn lift(&self) -> io::Result<()> {
        // If the spare directory still exists, Smolder has not moved it, and whatever is in its other place is not Smolder's.
        let mut moved = self.places.iter().filter(|(lifted, _)| !lifted.exists());
        moved.try_for_each(|(lifted, set)| ignore_not_found(fs::rename(set, lifted)))
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn an_overlay_cannot_be_read_while_its_barrier_is_set() {
        let dir = tempfile::tempdir().unwrap();
        let can_read = |options: &str| {
            let script =
                format!("mkdir -p lower upper work m; mount -t overlay -o {options} none m; ls -lA m");
            Command::new("unshare")
                .args(["-m", "sh", "-ec", &script])
                .current_dir(&dir)
                .output()
                .unwrap()
                .status
                .success()
        };
        let readers = || ["lowerdir=lower,upperdir=upper,workdir=work", "lowerdir=upper:lower"].map(can_read);
        let barrier = Barrier::new(&dir.path().join("upper"), &dir.path().join("work"));
        assert_eq!(readers(), [true; 2]);
        barrier.prepare().unwrap();
        assert_eq!(readers(), [true; 2]);
        for _ in 0..2 {
            barrier.set().unwrap();
            assert_eq!(readers(), [false; 2]);
            barrier.lift().unwrap();
            assert_eq!(readers(), [true; 2]);
        }
        assert_eq!(fs::read_dir(dir.path().join("upper")).unwrap().count(), 0);
    }
}
