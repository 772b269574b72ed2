//! Tar layers: written entry by entry, or drawn at random.

use std::collections::BTreeMap;

use fastrand::Rng;
use tar::EntryType::{self, Block, Char, Directory, Fifo, Link, Regular, Symlink};

/// Every time in a generated layer is before this.
pub const LATEST_TIME: u64 = 1_600_000_000;

#[derive(Clone)]
pub struct Entry {
    pub kind: EntryType,
    pub path: Vec<u8>,
    /// A file's content, or a link's target.
    pub data: Vec<u8>,
    pub mode: u32,
    pub device: (u32, u32),
    pub pax: Vec<(String, Vec<u8>)>,
}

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

pub fn archive(entries: &[Entry]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for entry in entries {
        let (data, link): (&[u8], &[u8]) =
            if entry.kind == Regular { (&entry.data, b"") } else { (b"", &entry.data) };
        let own = entry.pax.iter().map(|(key, value)| (&**key, &**value));
        builder.append_pax_extensions(own.chain([("path", &*entry.path), ("linkpath", link)])).unwrap();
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

type Path = Vec<Vec<u8>>;

/// Draws layers for the tree under one folder. The few names make layers collide in every way; the
/// rules in [`Self::draw`] only keep out what containerd's overlayfs cannot unpack.
pub struct Stack {
    random: Rng,
    top: Vec<u8>,
    /// What each layer so far has at each path. A whiteout is a `Char`.
    layers: Vec<BTreeMap<Path, EntryType>>,
}

impl Stack {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), top: format!("t/{seed}").into(), layers: Vec::new() }
    }

    pub fn next_layer(&mut self) -> Vec<Entry> {
        self.layers.push(BTreeMap::new());
        let mut entries = Vec::new();
        for _ in 0..self.random.usize(..30) {
            self.draw(&mut entries);
        }
        entries
    }

    fn spell(&self, path: &[Vec<u8>]) -> Vec<u8> {
        [std::slice::from_ref(&self.top), path].concat().join(&b'/')
    }

    fn draw(&mut self, entries: &mut Vec<Entry>) {
        let long = [b'n'; 251];
        let names: [&[u8]; 8] = [b"a", b"a", b"b", b"b", b"c", b"acl", b"\xff\xfe \n", &long];
        let depth = self.random.usize(1..=4);
        let path: Path = (0..depth).map(|_| self.random.choice(names).unwrap().into()).collect();
        let (own, lower) = self.layers.split_last().unwrap();
        let blocked = |layer: &BTreeMap<Path, EntryType>, length| {
            (1..=length).any(|length| layer.get(&path[..length]).is_some_and(|&kind| kind != Directory))
        };
        if blocked(own, depth - 1) {
            return;
        }
        // A default ACL does not pass from an omitted directory to what the layer puts in it.
        let may_omit = |length: usize| {
            !lower.iter().any(|layer| blocked(layer, length - 1))
                && !path[..length].contains(&b"acl".to_vec())
        };
        let parents: Vec<_> =
            (1..depth).filter(|&n| !own.contains_key(&path[..n])).map(|n| (n, may_omit(n))).collect();
        let files: Vec<_> =
            own.iter().filter(|&(other, kind)| *other != path && matches!(kind, Regular | Fifo)).collect();
        let link_target = self.random.choice(files).map(|(target, _)| self.spell(target));
        let present = own.get(&path).copied();

        for (length, may_omit) in parents {
            if !may_omit || self.random.bool() {
                entries.push(self.dressed(Directory, &path[..length], Vec::new()));
            }
            self.layers.last_mut().unwrap().insert(path[..length].into(), Directory);
        }
        let (kind, entry) = match (self.random.u8(..14), present, link_target) {
            (0, None | Some(Directory), _) => {
                entries.push(self.dressed(Directory, &path, Vec::new()));
                (Directory, entry(Regular, [self.spell(&path), b"/.wh..wh..opq".into()].concat(), 0, ""))
            }
            (0..4, ..) | (_, Some(Directory), _) => (Directory, self.dressed(Directory, &path, Vec::new())),
            (4 | 5, None, _) => {
                let hidden = [b"/.wh.", &*path[depth - 1]].concat();
                (Char, entry(Regular, [self.spell(&path[..depth - 1]), hidden].concat(), 0, ""))
            }
            (6 | 7, _, Some(target)) => (Regular, self.dressed(Link, &path, target)),
            (8, ..) => {
                let target = self.random.choice(["a", "../b", "/t", "nowhere"]).unwrap();
                (Symlink, self.dressed(Symlink, &path, target.into()))
            }
            (9, ..) => {
                let kind = self.random.choice([Char, Block, Fifo]).unwrap();
                (kind, self.dressed(kind, &path, Vec::new()))
            }
            _ => {
                let mut content = vec![0; self.random.choice([0, 1, 4095, 4096, 4097, 13_000]).unwrap()];
                let zeros = self.random.usize(..=content.len());
                self.random.fill(&mut content[zeros..]);
                (Regular, self.dressed(Regular, &path, content))
            }
        };
        entries.push(entry);
        self.layers.last_mut().unwrap().insert(path, kind);
    }

    /// An entry with a random owner, mode, time and extended attributes.
    fn dressed(&mut self, kind: EntryType, path: &[Vec<u8>], data: Vec<u8>) -> Entry {
        let mut entry = entry(kind, self.spell(path), self.random.u32(..0o10000), data);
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
