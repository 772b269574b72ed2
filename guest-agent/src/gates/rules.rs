//! Translates path rules to rules about directory entries, which is how the eBPF programs see files.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use smolder_proto::{Access, Gate};

use super::program::{FINAL, MOVE, NAME_BYTES, READ, RuleKey, WRITE};
use crate::mountinfo::{MountTable, kernel_device_number};

/// The rule for one directory entry.
pub struct Rule {
    /// The kinds of access that the rule denies, and possibly [`FINAL`].
    pub flags: i32,
    /// The path that a denial reports.
    pub path: PathBuf,
    /// The entry's directory. A directory of an overlay keeps its inode number only while it is open.
    _parent: Option<File>,
}

/// All rules of a container.
#[derive(Default)]
pub struct RuleSet {
    rules: BTreeMap<RuleKey, Rule>,
}

impl RuleSet {
    /// Translates `gates`. The caller must be in the container's mount namespace, whose table is `mounts`.
    pub fn new(gates: &[Gate], mounts: &MountTable) -> Result<Self> {
        let mut gates: Vec<_> = gates.iter().map(|gate| (Path::new(&gate.path), gate.access())).collect();
        // Sorting puts a gate after the gates above it, so that it overrides them on the mounts beneath it.
        gates.sort();
        let mut rules = Self::default();
        for (path, access) in gates {
            rules.add_gate(path, access, mounts)?;
        }
        Ok(rules)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&RuleKey, &Rule)> {
        self.rules.iter()
    }

    pub fn contains(&self, key: &RuleKey) -> bool {
        self.rules.contains_key(key)
    }

    /// Returns whether the guest's kernel has anything to enforce. It has nothing if every gate is on a
    /// share that is mounted directly under the root.
    pub fn needs_enforcer(&self) -> bool {
        self.iter().any(|(key, rule)| rule.flags & WRITE != 0 || key.parent_inode != 0)
    }

    fn add_gate(&mut self, path: &Path, access: Access, mounts: &MountTable) -> Result<()> {
        let denied = match access {
            Access::Allow => 0,
            Access::ReadOnly => WRITE,
            Access::Deny => READ | WRITE,
        };
        // After a rollback the path may not exist. The rule then goes on the first missing component, so
        // that the container cannot create that component.
        let target = path.ancestors().find(|path| path.parent().is_none_or(is_canonical_directory));
        let target = target.unwrap_or(path);
        if target != path && access == Access::Allow {
            return Ok(());
        }

        // The programs' walk ends at the root of a filesystem, so each mount beneath the gate needs a rule.
        // The filesystem of /dev is exempt: a gate on everything must spare /dev/null, which is also
        // mounted over the masked paths.
        let dev =
            mounts.iter().rfind(|mount| mount.mount_point == Path::new("/dev")).map(|mount| mount.device);
        let submounts =
            mounts.iter().filter(|mount| mount.mount_point.starts_with(path) && Some(mount.device) != dev);
        for gated in submounts.map(|mount| &*mount.mount_point).chain([target]) {
            let rule = self.rule_for(gated, mounts).with_context(|| format!("cannot gate {gated:?}"))?;
            if let Some(rule) = rule {
                rule.flags = rule.flags & MOVE | FINAL | denied;
            }
        }

        // Renaming a directory above the gate would move the gated files to another path.
        for ancestor in target.ancestors().skip(1) {
            if let Some(rule) = self.rule_for(ancestor, mounts)? {
                rule.flags |= MOVE;
            }
        }
        Ok(())
    }

    /// Returns the rule for `path`, which is added with no flags if it is new. Returns `None` if the path
    /// is not on one of the guest's own filesystems.
    fn rule_for(&mut self, path: &Path, mounts: &MountTable) -> Result<Option<&mut Rule>> {
        let mount = mounts.containing(path).context("it is on no mount")?;
        if !mount.is_guest_filesystem() {
            return Ok(None);
        }
        let mut key = RuleKey { device: mount.device, parent_inode: 0, name: [0; NAME_BYTES] };
        let mut held_parent = None;
        // A path whose parent is on another filesystem is a root, and the device alone is its key.
        if let Some((parent, name)) = path.parent().zip(path.file_name())
            && mounts.containing(parent).is_some_and(|parent_mount| parent_mount.device == mount.device)
        {
            let parent = File::options().read(true).custom_flags(libc::O_PATH).open(parent)?;
            let metadata = parent.metadata()?;
            let device = kernel_device_number(major(metadata.dev()), minor(metadata.dev()));
            ensure!(
                device == key.device && name.len() < NAME_BYTES,
                "the kernel would not know it by its name"
            );
            key.parent_inode = metadata.ino();
            key.name[..name.len()].copy_from_slice(name.as_bytes());
            held_parent = Some(parent);
        }
        Ok(Some(self.rules.entry(key).or_insert(Rule { flags: 0, path: path.into(), _parent: held_parent })))
    }
}

/// Returns whether `path` is a directory, and has no symbolic link among its components.
fn is_canonical_directory(path: &Path) -> bool {
    path.is_dir() && path.canonicalize().is_ok_and(|canonical| canonical == path)
}
