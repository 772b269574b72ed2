//! Moves a pod's emptyDirs and `VOLUME`s to where kubelet and containerd do not delete them, until they have been archived.
//!
//! Kubelet may delete an emptyDir within a second of its pod's end, and a `VOLUME` within a second of its container's end. An archive can
//! take minutes to write, so the directory is first renamed, and an empty one takes its place. A rename cannot leave its mount, so the
//! directory stays under the root directory of its owner:
//!
//! | Owner | The directory is at | It moves to |
//! |---|---|---|
//! | kubelet | `ROOT/pods/UID/volumes/kubernetes.io~empty-dir/NAME` | `ROOT/smolder-moved/KEY` |
//! | containerd | `ROOT/containers/ID/volumes/NAME` | `ROOT/smolder-moved/KEY` |
//!
//! The key is a digest of the directory's path. A symbolic link with that name is made durable before the move, so that no crash loses
//! track of a moved directory.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, chown, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use sha2::{Digest, Sha256};
use smolder_store::{ignore_not_found, sync_dirs};
use smolder_upper::remove_tree;

use crate::store::entries;

const MOVED: &str = "smolder-moved";
/// A file with this extension beside a link says that the owner had begun to delete the directory before the move.
const PARTIAL: &str = "partial";

/// The directory that has the links for one name of `smolder.resume`.
#[derive(Clone)]
pub(crate) struct MovedDirs(pub PathBuf);

impl MovedDirs {
    /// Makes the link for `dir`, unless it exists. This fails if `dir` is on another mount than its owner's root, because it could
    /// not be renamed later.
    pub fn register(&self, dir: &Path) -> io::Result<()> {
        let link = self.link(dir);
        if link.is_symlink() {
            return Ok(());
        }
        let root = Owner::of(dir)?.root;
        if dir.try_exists()? && mount_of(dir)? != mount_of(root)? {
            return Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("smolder.resume needs {dir:?} to be on the same mount as {root:?}"),
            ));
        }
        let target = root.join(MOVED).join(key(dir));
        // This directory is made now, because the disk may be full when the pod ends.
        create_moved_dir(root)?;
        // Any leftover at the target is deleted, so that it is not mistaken for this pod's directory.
        ignore_not_found(remove_tree(&target))?;
        fs::create_dir_all(&self.0)?;
        symlink(target, link)?;
        sync_dirs(&self.0, 2)
    }

    /// Moves each of `dirs` that is registered and has not been moved yet. A failure does not keep the other directories from moving.
    pub fn move_all(&self, dirs: &[&Path]) -> io::Result<()> {
        let results: Vec<_> = dirs.iter().map(|dir| self.move_one(dir)).collect();
        // The syncs come after all the renames, so that a slow sync delays no rename.
        for target in results.iter().flatten().flatten() {
            sync_dirs(target, 3)?;
        }
        results.into_iter().try_for_each(|result| result.map(drop))
    }

    /// Returns where the files of `dir` are now.
    pub fn locate(&self, dir: &Path) -> io::Result<PathBuf> {
        let link = self.link(dir);
        if link.try_exists()? { link.read_link() } else { Ok(dir.into()) }
    }

    /// Returns whether any directory has been moved and is still kept.
    pub fn has_any(&self) -> bool {
        entries(&self.0).is_ok_and(|links| links.iter().any(|link| link.is_dir()))
    }

    /// Returns whether the owner of `dir` had begun to delete it when it was moved.
    pub fn may_be_partial(&self, dir: &Path) -> bool {
        self.link(dir).with_extension(PARTIAL).exists()
    }

    /// Deletes every moved directory and its link, except those of `kept`.
    pub fn retain(&self, kept: &[&Path]) -> io::Result<()> {
        let kept: BTreeSet<_> = kept.iter().map(|dir| self.link(dir)).collect();
        for link in entries(&self.0)?.iter().filter(|link| link.is_symlink() && !kept.contains(*link)) {
            ignore_not_found(remove_tree(&link.read_link()?))?;
            ignore_not_found(fs::remove_file(link.with_extension(PARTIAL)))?;
            fs::remove_file(link)?;
        }
        Ok(())
    }

    /// Returns the new path of `dir`, if this call has moved it.
    fn move_one(&self, dir: &Path) -> io::Result<Option<PathBuf>> {
        let link = self.link(dir);
        if !link.is_symlink() || link.try_exists()? || !dir.try_exists()? {
            return Ok(None);
        }
        let target = link.read_link()?;
        let owner = Owner::of(dir)?;
        create_moved_dir(owner.root)?;
        fs::rename(dir, &target)?;
        if owner.has_begun_to_delete() {
            File::create(link.with_extension(PARTIAL))?;
        } else {
            // Kubelet needs the directory if it restarts the pod. A failure here loses no files, so it is ignored.
            let _ = create_like(dir, &target);
        }
        Ok(Some(target))
    }

    fn link(&self, dir: &Path) -> PathBuf {
        self.0.join(key(dir))
    }
}

/// Kubelet or containerd, as the owner of one directory.
struct Owner<'a> {
    root: &'a Path,
    /// The owner deletes this file first, and then the directory.
    marker: PathBuf,
}

impl<'a> Owner<'a> {
    fn of(dir: &'a Path) -> io::Result<Self> {
        let parse = || {
            let volumes = dir.ancestors().skip(1).find(|ancestor| ancestor.ends_with("volumes"))?;
            let marker = if dir.parent()? == volumes {
                volumes.with_file_name("status")
            } else {
                volumes.with_file_name("plugins").join(dir.strip_prefix(volumes).ok()?)
            };
            Some(Self { root: volumes.ancestors().nth(3)?, marker })
        };
        parse().ok_or_else(|| io::Error::other(format!("{dir:?} is neither an emptyDir nor a VOLUME")))
    }

    /// A client other than kubelet may make no markers at all.
    fn has_begun_to_delete(&self) -> bool {
        self.marker.parent().is_some_and(Path::exists) && !self.marker.exists()
    }
}

fn create_moved_dir(root: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(root.join(MOVED))
}

fn key(dir: &Path) -> String {
    format!("{:.32}", hex::encode(Sha256::digest(dir.as_os_str().as_bytes())))
}

/// Returns what two paths must have in common for a rename between them. The subvolumes of Btrfs differ only in their devices.
fn mount_of(path: &Path) -> io::Result<(u64, u32, u32)> {
    let status = statx(CWD, path, AtFlags::empty(), StatxFlags::MNT_ID)?;
    Ok((status.stx_mnt_id, status.stx_dev_major, status.stx_dev_minor))
}

/// Creates the directory `path` with the owner and the mode of `model`.
fn create_like(path: &Path, model: &Path) -> io::Result<()> {
    let metadata = model.metadata()?;
    fs::create_dir_all(path)?;
    chown(path, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(path, metadata.permissions())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    const EMPTY_DIR: &str = "pods/uid/volumes/kubernetes.io~empty-dir/volumes";
    const EMPTY_DIR_MARKER: &str = "pods/uid/plugins/kubernetes.io~empty-dir/volumes";
    const VOLUME: &str = "containers/id/volumes/1234";
    const VOLUME_MARKER: &str = "containers/id/status";

    /// Makes and registers a directory that has one file.
    fn registered(root: &Path, dir: &str, marker: &str) -> (MovedDirs, PathBuf) {
        let dir = root.join(dir);
        fs::create_dir_all(&dir).unwrap();
        fs::create_dir_all(root.join(marker)).unwrap();
        fs::set_permissions(&dir, fs::Permissions::from_mode(0o2777)).unwrap();
        fs::write(dir.join("file"), "work").unwrap();
        let moved = MovedDirs(root.join("links"));
        moved.register(&dir).unwrap();
        (moved, dir)
    }

    #[test]
    fn a_moved_directory_outlasts_its_pod_until_it_is_given_up() {
        for (dir, marker) in [(EMPTY_DIR, EMPTY_DIR_MARKER), (VOLUME, VOLUME_MARKER)] {
            let root = tempfile::tempdir().unwrap();
            let (moved, dir) = registered(root.path(), dir, marker);
            assert_eq!(moved.locate(&dir).unwrap(), dir);
            // An operator may remove the empty directory.
            fs::remove_dir(root.path().join(MOVED)).unwrap();
            for _repeated_after_a_crash in 0..2 {
                moved.move_all(&[&dir]).unwrap();
                moved.register(&dir).unwrap();
            }
            assert_eq!(dir.metadata().unwrap().mode(), 0o42777);
            fs::remove_dir(&dir).unwrap();
            moved.retain(&[&dir]).unwrap();
            assert_eq!(fs::read(moved.locate(&dir).unwrap().join("file")).unwrap(), b"work");
            assert!(!moved.may_be_partial(&dir));

            moved.retain(&[]).unwrap();
            assert_eq!(
                entries(&root.path().join(MOVED)).unwrap().len() + entries(&moved.0).unwrap().len(),
                0
            );
        }
    }

    #[test]
    fn a_move_that_comes_after_the_deletion_has_begun_is_noticed() {
        for (dir, marker) in [(EMPTY_DIR, EMPTY_DIR_MARKER), (VOLUME, VOLUME_MARKER)] {
            let root = tempfile::tempdir().unwrap();
            let (moved, dir) = registered(root.path(), dir, marker);
            fs::remove_dir(root.path().join(marker)).unwrap();
            moved.move_all(&[&dir]).unwrap();
            assert!(moved.may_be_partial(&dir) && moved.locate(&dir).unwrap().join("file").exists());
            moved.retain(&[]).unwrap();
            assert!(!moved.may_be_partial(&dir));
        }
    }

    #[test]
    fn a_directory_that_an_earlier_pod_has_left_is_not_taken_for_the_present_one() {
        let root = tempfile::tempdir().unwrap();
        let (moved, dir) = registered(root.path(), EMPTY_DIR, EMPTY_DIR_MARKER);
        moved.move_all(&[&dir]).unwrap();
        fs::remove_dir_all(&moved.0).unwrap();
        moved.register(&dir).unwrap();
        assert_eq!(moved.locate(&dir).unwrap(), dir);
    }

    #[test]
    fn a_directory_on_another_mount_than_its_owners_root_is_refused() {
        let root = tempfile::tempdir().unwrap();
        let pods = tempfile::tempdir_in("/dev/shm").unwrap();
        symlink(pods.path(), root.path().join("pods")).unwrap();
        let dir = root.path().join(EMPTY_DIR);
        fs::create_dir_all(&dir).unwrap();
        let refusal = MovedDirs(root.path().join("links")).register(&dir).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
    }
}
