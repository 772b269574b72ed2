//! An export is imported as `smolder import` does it, with a script in place of Firecracker. Needs root.
//!
//! A line is `/POINTER|JSON`, which changes the header; `p|LENGTH|BYTE`, a part; `r|PAGE|PAGES|BYTE`, a run;
//! `!|AT|BYTES`, which overwrites the frame's content; `z|AT|BYTES`, the same after compression; or `%|COUNT`, a cut.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use smolder_config::{Config, MIB, Size};
use smolder_vm_snapshot::{Checkpoint, CheckpointStore, Manifest, Name, Record, archive};

use crate::{fields, lines, number, patch};

const CEILING: u64 = 2 * MIB;
const PROGRAM: &str = "#!/bin/sh\necho v1.12.1";

pub fn seeds() -> Vec<Vec<u8>> {
    [
        "p|99|1\np\nr|0|2|7\nr|9|200|0\nr|32767|1|8\np",
        "/manifest/stores|2\n/stores|[16777216,8192]\n/record/guest/upper_is_on_disk|true\np|9\np|9|2\nr|1|1|1\np\nr|5|3|2\np\nr|1|1|3\np",
        "/map|{\"record_bytes\":64,\"mark_at\":0,\"mark\":16843009,\"order_at\":56,\"blocks\":[64,null]}\np\np\nr|0|1|1\nr|1024|1|2\np",
        "/name|\"a.b\"\n/manifest/memory_mib|129\n/manifest/cpus|2\n/manifest/cards|8\n/page_bytes|4096\n/record/guest/task|\"t\"\np\np\nr|3|1|1\np",
        "/record/heritage/fittings/drives|[[1,{\"name\":\"d\",\"path\":\"/d\",\"readonly\":true}]]\n/record/heritage/lineage|[[\"a\",1]]\np\np\np\n%|0\nz|0|\n!|0|",
    ]
    .map(Vec::from)
    .into()
}

fn part(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_le_bytes(), bytes].concat()
}

/// Returns the frame's content too.
fn export(input: &[u8], config: &Config) -> (Vec<u8>, Vec<u8>) {
    static MANIFEST: std::sync::OnceLock<Manifest> = std::sync::OnceLock::new();
    let vm_size = config.vm_size(&config.defaults, None, None).unwrap();
    let manifest =
        MANIFEST.get_or_init(|| Manifest::new(&config.paths.firecracker, &vm_size, 1, [0, 0]).unwrap());
    let mut record = Record::default();
    (record.guest.upper_bytes, record.guest.upper_inodes) = (16 * MIB, 64);
    let mut header = json!({
        "name": "a", "record": record, "manifest": manifest, "page_bytes": MIB, "stores": [],
        "map": {"record_bytes": 0, "mark_at": 0, "mark": 0, "order_at": 0, "blocks": []},
        "disk_sha256": hex::encode(Sha256::digest("disk")),
    });
    header["manifest"]["memory_mib"] = 128.into();
    let (steps, mut parts): (Vec<[_; 4]>, _) = (lines(input).map(fields).collect(), Vec::new());
    for &[verb, first, second, third] in &steps {
        match verb {
            _ if parts.len() > 4 << 20 => break,
            b"p" => parts.extend(part(&vec![number(second); number::<usize>(first).min(3 << 20)])),
            b"r" => {
                parts.extend(part(&vec![number(third); number::<usize>(second).min(257) * 4096]));
                parts.extend(number::<u64>(first).wrapping_mul(4096).to_le_bytes());
            }
            _ => {
                let place = str::from_utf8(verb).ok().and_then(|pointer| header.pointer_mut(pointer));
                if let Some((place, value)) = place.zip(serde_json::from_slice(first).ok()) {
                    *place = value;
                }
            }
        }
    }
    let steps = |verb: &'static [u8]| steps.iter().filter(move |step| step[0] == verb);
    let mut content = [part(header.to_string().as_bytes()), parts].concat();
    steps(b"!").for_each(|step| patch(&mut content, number(step[1]), step[2]));
    let mut frame = zstd::Encoder::new(b"smolder-export-1\n".to_vec(), 1).unwrap();
    frame.include_checksum(true).and_then(|()| frame.write_all(&content)).unwrap();
    let mut file = frame.finish().unwrap();
    steps(b"z").for_each(|step| patch(&mut file, number(step[1]), step[2]));
    steps(b"%").for_each(|step| file.truncate(file.len().saturating_sub(number(step[1]))));
    (file, content)
}

fn import(file: &[u8], config: &Config, disk: &Path) -> io::Result<Checkpoint> {
    let (reader, shelf) = (archive::Reader::open(file)?, CheckpointStore::new(config, "default"));
    let name = Name::within(None, &reader.header.name)?;
    if !reader.header.mismatches(config, Some(disk), false)?.is_empty() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    let mut draft = shelf.create_temporary()?;
    reader.unpack(&draft, config, disk, |done, all| assert!(done <= all))?;
    shelf.commit(&mut draft, &name).map(|()| draft)
}

fn entries(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    std::collections::BTreeSet::from_iter(names).into_iter().collect()
}

pub fn run(input: &[u8]) -> bool {
    let root = tempfile::tempdir().unwrap();
    let [program, disk, shelf] =
        ["firecracker", "disk", "checkpoints/default"].map(|name| root.path().join(name));
    fs::write(&program, PROGRAM).and(fs::write(&disk, "disk")).and(fs::create_dir_all(&shelf)).unwrap();
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let mut config = Config { root: root.path().into(), ..Config::default() };
    (config.paths.firecracker, config.paths.jailer) = (program.clone(), program.clone());
    (config.limits.cpus, config.limits.checkpoints) = (4, Some(Size(CEILING)));

    let (file, content) = export(input, &config);
    let imported = import(&file, &config, &disk);
    assert_eq!(entries(root.path()), ["checkpoints", "disk", "firecracker"]);
    assert_eq!(entries(&config.checkpoints()), ["default"]);
    assert_eq!([&program, &disk].map(|path| fs::read_to_string(path).unwrap()), [PROGRAM, "disk"]);
    let kept = u64::from(imported.is_ok());
    assert_eq!((entries(&shelf).len() as u64, disk.metadata().unwrap().nlink()), (kept, 1 + kept));
    imported.map(|checkpoint| check(checkpoint, &content, &config)).is_ok()
}

/// It must hold what the frame had before any damage, and be fit to load and to export.
fn check(checkpoint: Checkpoint, mut content: &[u8], config: &Config) {
    fn word(content: &mut &[u8]) -> u64 {
        u64::from_le_bytes(content.split_off(..8).unwrap().try_into().unwrap())
    }
    fn take<'a>(content: &mut &'a [u8]) -> &'a [u8] {
        let length = word(content).try_into().unwrap();
        content.split_off(..length).unwrap()
    }
    let (files, record) = (&checkpoint.files, checkpoint.record().unwrap());
    let manifest = files.manifest().unwrap();
    assert!(record.guest.task.is_empty() && record.guest.pod_container.is_none() && manifest.pod_slots == 0);
    assert!(
        (1..=4).contains(&manifest.cpus)
            && (128 * MIB..=config.limits.memory.0).contains(&manifest.memory_bytes())
    );
    let space = |name: &String| files.path(name).metadata().unwrap().blocks() * 512;
    assert!(entries(&files.0).iter().filter(|name| *name != "disk").map(space).sum::<u64>() <= CEILING);

    let header: Value = serde_json::from_slice(take(&mut content)).unwrap_or_default();
    for name in ["vmstate", "shares"] {
        assert!(fs::read(files.path(name)).unwrap_or_default() == take(&mut content), "{name} differs");
    }
    for (n, path) in [files.memory_path()]
        .into_iter()
        .chain((0..manifest.writable_disks).map(|n| files.writable_disk(n)))
        .enumerate()
    {
        let (file, mut sent, mut stored) = (File::open(path).unwrap(), BTreeMap::new(), BTreeMap::new());
        while let pages @ [_, ..] = take(&mut content) {
            sent.extend(
                (word(&mut content)..)
                    .step_by(4096)
                    .zip(pages.chunks(4096))
                    .filter(|(_, page)| *page != [0; 4096]),
            );
        }
        for at in smolder_sparse::extents(&file, 0..u64::MAX).flat_map(|extent| extent.unwrap().step_by(4096))
        {
            file.read_exact_at(stored.entry(at).or_insert([0; 4096]), at).unwrap();
        }
        // Where a filesystem's holes are larger than a page, it stores zeros around the data.
        assert!(stored.is_empty() || !sent.is_empty(), "zeros take space");
        stored.retain(|_, page| *page != [0; 4096]);
        assert!(stored.iter().all(|(at, page)| sent.get(at) == Some(&&page[..])), "a page differs");
        // What the guest had freed is left out.
        assert!(
            stored.len() == sent.len() || n == 0 && header["map"]["blocks"] != json!([]),
            "a page is missing"
        );
    }
    files.verify().unwrap();
    let mut again = Vec::new();
    archive::write(checkpoint, "a", &mut again, |_, _| {}).unwrap();
    archive::Reader::open(&again[..]).unwrap();
}
