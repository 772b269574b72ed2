//! A model of a guest's memory, which the tests compare a snapshot with.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::files::{DIFF, FIRECRACKER, JAILER, STATE};
use crate::memory::{PAGE, PageMap};
use crate::{Checkpoint, Record, SnapshotDir};

/// The number of pages in the guest.
pub const PAGES: u64 = 2048;
/// The guest's manifest, as release 0.1.0 writes it.
pub const MANIFEST: &str = r#"{"format":"smolder-vm-2","firecracker":[1,12,1],"agent_protocol":5,
    "host_kernel":"6.12.48+deb13-amd64","host_cpu":"GenuineIntel/6/143","cpus":1,"memory_mib":8,"cards":1,
    "slots":0,"stores":0}"#;

/// For each page that has been written, the byte that fills it.
pub type Model = BTreeMap<u64, u8>;

/// Writes a state and a diff file of some random pages, as Firecracker would, and notes the pages in `model`.
pub fn write_diff(snapshot: &SnapshotDir, model: &mut Model, random: &mut fastrand::Rng) {
    snapshot.create_outputs(0, false).unwrap();
    fs::write(snapshot.path(STATE), fastrand::u64(..).to_string()).unwrap();
    let diff = snapshot.dir().open(DIFF).unwrap();
    diff.set_len(PAGES * PAGE).unwrap();
    for _ in 0..random.u8(1..30) {
        let page = random.u64(..PAGES / 8) * random.u64(1..=8);
        let byte = random.u8(1..);
        diff.write_all_at(&[byte; 4096], page * PAGE).unwrap();
        model.insert(page, byte);
    }
}

/// Makes a merged snapshot in `dir`, like that of a guest which has just booted.
pub fn booted_snapshot(dir: &Path, model: &mut Model, random: &mut fastrand::Rng) -> SnapshotDir {
    let snapshot = SnapshotDir(dir.into());
    fs::create_dir_all(dir).unwrap();
    for program in [FIRECRACKER, JAILER] {
        fs::write(snapshot.path(program), "").unwrap();
    }
    write_diff(&snapshot, model, random);
    snapshot.init_base(&serde_json::from_str(MANIFEST).unwrap(), PageMap::default()).unwrap();
    snapshot
}

/// Makes a temporary checkpoint of `sandbox`, whose memory must be only a base and layers.
pub fn checkpoint_of(sandbox: &SnapshotDir) -> Checkpoint {
    let checkpoint = Checkpoint::create_temporary(sandbox.path("temporary")).unwrap();
    checkpoint.files.link_layers_from(sandbox).unwrap();
    checkpoint.write_record(&Record::default()).unwrap();
    checkpoint
}

/// Asserts that the memory of a merged snapshot has exactly the pages of `model`.
pub fn assert_holds(snapshot: &SnapshotDir, model: &Model) {
    let mut found = Model::new();
    let note_pages = |offset, pages: &[u8]| {
        found.extend((offset / PAGE..).zip(pages.iter().copied().step_by(4096)));
        Ok(())
    };
    snapshot.memory().unwrap().read(PAGES * PAGE, note_pages).unwrap();
    assert_eq!(&found, model);
}
