//! Writes the tar streams of layers, from given entries or from random ones.

use std::collections::BTreeMap;

use fastrand::Rng;
use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

/// Every modification time in a random layer is before this Unix time.
pub const LATEST_TIME: u64 = 1_600_000_000;

/// One entry of a tar stream.
#[derive(Clone)]
pub struct Entry {
    /// The type of file.
    pub kind: EntryType,
    /// The path, which need not be UTF-8.
    pub path: Vec<u8>,
    /// A file's content, or a link's target.
    pub data: Vec<u8>,
    /// The permission bits.
    pub mode: u32,
    /// A device's major and minor numbers.
    pub device: (u32, u32),
    /// PAX records, as keys and values.
    pub pax: Vec<(String, Vec<u8>)>,
}

/// Makes an entry that has no PAX records. `data` is a file's content or a link's target.
pub fn entry(kind: EntryType, path: impl AsRef<[u8]>, mode: u32, data: impl AsRef<[u8]>) -> Entry {
    Entry {
        kind,
        path: path.as_ref().into(),
        data: data.as_ref().into(),
        mode,
        device: (0, 0),
        pax: Vec::new(),
    }
}

/// Returns a tar stream of `entries`.
pub fn archive(entries: &[Entry]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for entry in entries {
        let (data, link): (&[u8], &[u8]) =
            if entry.kind == Regular { (&entry.data, b"") } else { (b"", &entry.data) };
        let records = entry.pax.iter().map(|(key, value)| (&**key, &**value));
        builder.append_pax_extensions(records.chain([("path", &*entry.path), ("linkpath", link)])).unwrap();
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(entry.kind);
        header.set_mode(entry.mode);
        header.set_size(data.len() as u64);
        header.set_device_major(entry.device.0).and(header.set_device_minor(entry.device.1)).unwrap();
        header.set_cksum();
        builder.append(&header, data).unwrap();
    }
    builder.into_inner().unwrap()
}

/// A path as its components.
type Path = Vec<Vec<u8>>;

/// Generates a stack of random layers for the tree under one directory.
///
/// The layers draw on few names, so they collide in every way. The rules in `add_random_entry` keep out only
/// what containerd's overlayfs snapshotter cannot unpack.
pub struct Stack {
    random: Rng,
    /// The directory that all entries are under.
    top: Vec<u8>,
    /// What each layer so far has at each path. A whiteout is a `Char`.
    layers: Vec<BTreeMap<Path, EntryType>>,
}

impl Stack {
    /// Begins a stack under the directory `t/SEED`.
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), top: format!("t/{seed}").into(), layers: Vec::new() }
    }

    /// Returns the entries of one more layer.
    pub fn next_layer(&mut self) -> Vec<Entry> {
        self.layers.push(BTreeMap::new());
        let mut entries = Vec::new();
        for _ in 0..self.random.usize(..30) {
            self.add_random_entry(&mut entries);
        }
        entries
    }

    /// Joins the top directory and `path`.
    fn full_path(&self, path: &[Vec<u8>]) -> Vec<u8> {
        [std::slice::from_ref(&self.top), path].concat().join(&b'/')
    }

    /// Adds an entry at a random path to the current layer, with some of its missing parents. Adds nothing if
    /// the layer already has a file where a parent would be.
    fn add_random_entry(&mut self, entries: &mut Vec<Entry>) {
        let long = [b'n'; 251];
        let names: [&[u8]; 8] = [b"a", b"a", b"b", b"b", b"c", b"acl", b"\xff\xfe \n", &long];
        let depth = self.random.usize(1..=4);
        let path: Path = (0..depth).map(|_| self.random.choice(names).unwrap().into()).collect();
        let (current, lower) = self.layers.split_last().unwrap();
        let blocked = |layer: &BTreeMap<Path, EntryType>, length| {
            (1..=length).any(|length| layer.get(&path[..length]).is_some_and(|&kind| kind != Directory))
        };
        if blocked(current, depth - 1) {
            return;
        }
        // A default ACL does not pass from an omitted directory to what the layer puts in it.
        let may_omit = |length: usize| {
            !lower.iter().any(|layer| blocked(layer, length - 1))
                && !path[..length].contains(&b"acl".to_vec())
        };
        let parents: Vec<_> =
            (1..depth).filter(|&n| !current.contains_key(&path[..n])).map(|n| (n, may_omit(n))).collect();
        let files: Vec<_> = current
            .iter()
            .filter(|&(other, kind)| *other != path && matches!(kind, Regular | Fifo))
            .collect();
        let link_target = self.random.choice(files).map(|(target, _)| self.full_path(target));
        let present = current.get(&path).copied();

        for (length, may_omit) in parents {
            if !may_omit || self.random.bool() {
                entries.push(self.with_random_metadata(Directory, &path[..length], Vec::new()));
            }
            self.layers.last_mut().unwrap().insert(path[..length].into(), Directory);
        }
        let (kind, entry) = match (self.random.u8(..14), present, link_target) {
            (0, None | Some(Directory), _) => {
                entries.push(self.with_random_metadata(Directory, &path, Vec::new()));
                (Directory, entry(Regular, [self.full_path(&path), b"/.wh..wh..opq".into()].concat(), 0, ""))
            }
            (0..4, ..) | (_, Some(Directory), _) => {
                (Directory, self.with_random_metadata(Directory, &path, Vec::new()))
            }
            (4 | 5, None, _) => {
                let hidden = [b"/.wh.", &*path[depth - 1]].concat();
                (Char, entry(Regular, [self.full_path(&path[..depth - 1]), hidden].concat(), 0, ""))
            }
            (6 | 7, _, Some(target)) => (Regular, self.with_random_metadata(Link, &path, target)),
            (8, ..) => {
                let target = self.random.choice(["a", "../b", "/t", "nowhere"]).unwrap();
                (Symlink, self.with_random_metadata(Symlink, &path, target.into()))
            }
            (9, ..) => {
                let kind = self.random.choice([Char, Block, Fifo]).unwrap();
                (kind, self.with_random_metadata(kind, &path, Vec::new()))
            }
            _ => {
                let mut content = vec![0; self.random.choice([0, 1, 4095, 4096, 4097, 13_000]).unwrap()];
                let zeros = self.random.usize(..=content.len());
                self.random.fill(&mut content[zeros..]);
                (Regular, self.with_random_metadata(Regular, &path, content))
            }
        };
        entries.push(entry);
        self.layers.last_mut().unwrap().insert(path, kind);
    }

    /// Makes an entry with a random owner, mode, time and extended attributes.
    fn with_random_metadata(&mut self, kind: EntryType, path: &[Vec<u8>], data: Vec<u8>) -> Entry {
        let mut entry = entry(kind, self.full_path(path), self.random.u32(..0o10000), data);
        let random = &mut self.random;
        entry.device = (random.u32(1..4096), random.u32(..1 << 20));
        for id in ["uid", "gid"] {
            entry.pax.push((id.into(), random.choice(["0", "1000", "70000", "4000000000"]).unwrap().into()));
        }
        entry.pax.push(("mtime".into(), format!("{}.{}", random.u64(..LATEST_TIME), random.u32(..)).into()));

        let acl = |named: u8| {
            let entries = [(1, 7, 0xff), (2, 5, named), (4, 4, 0xff), (0x10, 7, 0xff), (0x20, 1, 0xff)];
            let entries = entries.map(|(tag, permissions, id)| [tag, 0, permissions, 0, id, id, id, id]);
            [&[2, 0, 0, 0], entries.as_flattened()].concat()
        };
        let mut xattrs = vec![
            ("user.text", b"line\nbreak=\0".to_vec()),
            ("user.large", vec![random.u8(..); 1500]),
            ("trusted.overlay.opaque", b"y".to_vec()),
            (
                "security.capability",
                [[1, 0, 0, 2], [0, random.u8(1..), 0, 0], [0; 4], [0; 4], [0; 4]].concat(),
            ),
            ("system.posix_acl_access", acl(random.u8(..99))),
        ];
        if kind == Directory && path[path.len() - 1] == b"acl" {
            xattrs.push(("system.posix_acl_default", acl(100)));
        }
        xattrs.retain(|_| random.u8(..4) == 0);
        entry.pax.extend(xattrs.into_iter().map(|(name, value)| (format!("SCHILY.xattr.{name}"), value)));
        entry
    }
}
