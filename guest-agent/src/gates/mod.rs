//! A container's gates on the guest's own filesystems. They hold for as long as [`Keeper`] lives.

mod program;

use std::collections::{BTreeMap, VecDeque};
use std::ffi::CStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{major, minor};
use smolder_bpf::Map;
use smolder_proto::{Access, Gate, Refusal};

use self::program::{DECIDES, HOOKS, Key, MOVE, READ, Tables, Verdict, WRITE};
use crate::mounts::Mounted;
use crate::{cgroup, sys};

const MAX_ENTRIES: u32 = 1 << 16;
const MAX_REFUSALS: u32 = 1000;

pub struct Keeper {
    tables: Tables,
    _hooks: Vec<OwnedFd>,
    entries: BTreeMap<Key, Entry>,
    refusals: VecDeque<Refusal>,
}

struct Entry {
    refuses: i32,
    path: PathBuf,
    /// An overlay's directory keeps its number only while something holds it.
    _directory: Option<File>,
}

/// What the kernel is to be told. It is worked out in the container's mount namespace.
#[derive(Default)]
pub struct Plan(BTreeMap<Key, Entry>);

impl Plan {
    pub fn of(gates: &[Gate], mounts: &[Mounted]) -> Result<Self> {
        let mut plan = Self::default();
        let mut gates: Vec<_> = gates.iter().map(|gate| (Path::new(&gate.path), gate.access())).collect();
        // Then a gate comes after those above it, and takes their place on the mounts beneath it.
        gates.sort();
        for (path, access) in gates {
            let refuses = DECIDES
                | match access {
                    Access::Allow => 0,
                    Access::ReadOnly => WRITE,
                    Access::Deny => READ | WRITE,
                };
            // After a rollback it may not exist. Then the first name that is missing cannot be made.
            let reachable = path.ancestors().find(|path| path.parent().is_none_or(is_plain_directory));
            let reachable = reachable.unwrap_or(path);
            if reachable != path && access == Access::Allow {
                continue;
            }
            // A gate on all else must not take /dev/null with it, which is also mounted on what is masked.
            let devices =
                mounts.iter().rfind(|mount| mount.point == Path::new("/dev")).map(|mount| mount.device);
            let beneath =
                mounts.iter().filter(|mount| mount.point.starts_with(path) && Some(mount.device) != devices);
            for place in beneath.map(|mount| &*mount.point).chain([reachable]) {
                plan.add(place, mounts, |old| old & MOVE | refuses)
                    .with_context(|| format!("cannot gate {place:?}"))?;
            }
            for above in reachable.ancestors().skip(1) {
                plan.add(above, mounts, |old| old | MOVE)?;
            }
        }
        Ok(plan)
    }

    fn add(&mut self, path: &Path, mounts: &[Mounted], change: impl Fn(i32) -> i32) -> Result<()> {
        let mount = Mounted::holding(mounts, path).context("it is on no mount")?;
        if !mount.is_the_guests() {
            return Ok(());
        }
        let mut key = Key { device: mount.device, directory: 0, name: [0; 256] };
        let is_root =
            |parent| Mounted::holding(mounts, parent).is_none_or(|above| above.device != mount.device);
        let directory = match path.parent().zip(path.file_name()).filter(|(parent, _)| !is_root(parent)) {
            None => None,
            Some((parent, name)) => {
                let directory = File::options().read(true).custom_flags(libc::O_PATH).open(parent)?;
                let status = directory.metadata()?;
                let device = u64::from(major(status.dev()) << 20 | minor(status.dev()));
                ensure!(device == key.device && name.len() < 256, "the kernel would not know it by its name");
                key.directory = status.ino();
                key.name[..name.len()].copy_from_slice(name.as_bytes());
                Some(directory)
            }
        };
        let entry =
            self.0.entry(key).or_insert(Entry { refuses: 0, path: path.into(), _directory: directory });
        entry.refuses = change(entry.refuses);
        Ok(())
    }

    /// Whether the kernel has anything to do. It has not if all the gates are on bind mounts at the top.
    pub fn is_needed(&self) -> bool {
        self.0.iter().any(|(key, entry)| entry.refuses & WRITE != 0 || key.directory != 0)
    }
}

fn is_plain_directory(path: &Path) -> bool {
    path.is_dir() && path.canonicalize().is_ok_and(|plain| plain == path)
}

impl Keeper {
    pub fn start(container: u32) -> Result<Self> {
        const NEEDS: &str = "gates need a guest kernel of 6.9 or later, with BTF and the BPF security module";
        ensure!(sys::calls_security_hooks(), NEEDS);
        let tables = Tables { verdicts: Map::hash(MAX_ENTRIES)?, refused: Map::queue(MAX_REFUSALS)? };
        let hooks = program::attach(cgroup::path_of(container).metadata()?.ino(), &tables).context(NEEDS)?;
        Ok(Self { tables, _hooks: hooks, entries: BTreeMap::new(), refusals: VecDeque::new() })
    }

    /// The container must stand still meanwhile.
    pub fn follow(&mut self, Plan(entries): Plan) -> Result<()> {
        self.collect();
        for (entry, (key, &Entry { refuses, .. })) in (0..).zip(&entries) {
            self.tables.verdicts.insert(key, &Verdict { refuses, entry })?;
        }
        let old = std::mem::replace(&mut self.entries, entries);
        Ok(old
            .keys()
            .filter(|key| !self.entries.contains_key(key))
            .try_for_each(|key| self.tables.verdicts.remove(key))?)
    }

    /// The queue names entries by their places, which last only until the next change.
    fn collect(&mut self) {
        let text = |bytes: &[u8]| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_bytes().to_vec();
        let paths: Vec<_> = self.entries.values().map(|entry| entry.path.as_os_str().as_bytes()).collect();
        let refused = std::iter::from_fn(|| self.tables.refused.pop()).take(MAX_REFUSALS as usize);
        self.refusals.extend(refused.map(|refused| Refusal {
            unix_nanos: refused.nanos,
            operation: HOOKS[refused.hook as usize].1.into(),
            gate: paths.get(refused.entry as usize).map_or_else(Vec::new, |path| path.to_vec()),
            name: text(&refused.name),
            program: text(&refused.program),
            by_host: false,
        }));
        self.refusals.drain(..self.refusals.len().saturating_sub(MAX_REFUSALS as usize));
    }

    pub fn take_refusals(&mut self) -> Vec<Refusal> {
        self.collect();
        self.refusals.drain(..).collect()
    }
}
