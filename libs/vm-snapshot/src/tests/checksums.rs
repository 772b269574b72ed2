//! Tests that damage to a snapshot's layers, states and disks is noticed, with or without attributes.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::UNIX_EPOCH;

use rustix::fs::{FallocateFlags, fallocate, removexattr};
use serde_json::Value;
use tempfile::TempDir;

use super::model::{MANIFEST, Model, PAGES, assert_holds, booted_snapshot, checkpoint_of, write_diff};
use crate::files::{DIFF, SHARES, STATE};
use crate::memory::PAGE;
use crate::{Checkpoint, Record, SnapshotDir};

/// The page that each layer fills with zeros.
const ZEROED: u64 = (PAGES - 1) * PAGE;
/// A page that no diff file has.
const UNCHANGED: u64 = (PAGES - 3) * PAGE;

/// The name of a file, and a way to damage it.
type Damage = (&'static str, fn(&SnapshotDir, &str));

const BYTE_DAMAGES: [Damage; 3] = [(STATE, overwrite), (SHARES, overwrite), ("changes.0", overwrite)];
const LAYER_DAMAGES: [Damage; 5] = [
    ("changes.0", overwrite),
    ("changes.0", remove),
    ("changes.1", remove),
    ("changes.1", |snapshot, name| {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(snapshot.dir().open(name).unwrap(), flags, ZEROED, PAGE).unwrap();
    }),
    ("changes.1", |snapshot, name| {
        snapshot.dir().open(name).unwrap().write_all_at(&[0; 4096], UNCHANGED).unwrap();
    }),
];

fn overwrite(snapshot: &SnapshotDir, name: &str) {
    snapshot.dir().open(name).unwrap().write_all_at(b"damage", 0).unwrap();
}

fn remove(snapshot: &SnapshotDir, name: &str) {
    fs::remove_file(snapshot.path(name)).unwrap();
}

fn remove_attributes(snapshot: &SnapshotDir) {
    for entry in fs::read_dir(&snapshot.0).unwrap() {
        let path = entry.unwrap().path();
        for attribute in ["user.smolder.checksum", "user.smolder.sound"] {
            let _ = removexattr(&path, attribute);
        }
    }
}

#[track_caller]
fn assert_names<T>(result: std::io::Result<T>, name: &str) {
    let error = result.map(drop).expect_err(name).to_string();
    assert!(error.starts_with(name), "{name}: {error}");
}

/// A running sandbox with two layers, of which the first is from a checkpoint that failed.
struct Fixture {
    sandbox: SnapshotDir,
    checkpoint: Checkpoint,
    model: Model,
    _root: TempDir,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(5);
        let mut model = Model::from([(PAGES - 1, 0)]);
        let sandbox = booted_snapshot(root.path(), &mut model, &mut random);
        for _ in 0..2 {
            write_diff(&sandbox, &mut model, &mut random);
            sandbox.dir().open(DIFF).unwrap().write_all_at(&[0; 4096], ZEROED).unwrap();
            sandbox.push_layer().unwrap();
        }
        fs::write(sandbox.path(SHARES), "at the checkpoint").unwrap();
        Self { checkpoint: checkpoint_of(&sandbox), sandbox, model, _root: root }
    }

    /// Suspends the sandbox, up to the point at which its merge would begin.
    fn suspend(&mut self) {
        write_diff(&self.sandbox, &mut self.model, &mut fastrand::Rng::with_seed(6));
        remove(&self.sandbox, SHARES);
        fs::write(self.sandbox.path(SHARES), "at the suspend").unwrap();
        self.sandbox.stage_suspend_record(br#"{"checkpoint":"one"}"#).unwrap();
        self.sandbox.commit_suspend_record().unwrap();
    }
}

#[test]
fn a_checkpoint_without_attributes_loads_if_it_is_whole_and_is_refused_otherwise() {
    let fixture = Fixture::new();
    remove_attributes(&fixture.checkpoint.files);
    fixture.checkpoint.make_loadable().unwrap();
    assert_holds(&fixture.checkpoint.files, &fixture.model);

    for (name, damage) in LAYER_DAMAGES.into_iter().chain(BYTE_DAMAGES).chain([(SHARES, remove as _)]) {
        let fixture = Fixture::new();
        remove_attributes(&fixture.checkpoint.files);
        damage(&fixture.checkpoint.files, name);
        assert_names(fixture.checkpoint.make_loadable(), name);
    }
}

#[test]
fn a_suspended_sandbox_has_its_layers_checksums_after_a_power_cut() {
    let after_power_cut = || {
        let mut fixture = Fixture::new();
        fixture.suspend();
        remove_attributes(&fixture.sandbox);
        // This file was never synced.
        fs::write(fixture.sandbox.path("checksums.json"), "").unwrap();
        fixture
    };
    let fixture = after_power_cut();
    for _ in 0..2 {
        fixture.sandbox.verify().unwrap();
        assert_holds(&fixture.sandbox, &fixture.model);
        assert_eq!(fixture.sandbox.suspend_record::<Value>().unwrap()["checkpoint"], "one");
    }

    for (name, damage) in LAYER_DAMAGES {
        let fixture = after_power_cut();
        damage(&fixture.sandbox, name);
        assert!(fixture.sandbox.verify().is_err(), "{name}");
    }
}

#[test]
fn a_merged_sandboxs_states_are_checked_and_a_checkpoint_does_not_hide_their_damage() {
    for name in [STATE, SHARES] {
        let mut fixture = Fixture::new();
        fixture.suspend();
        fixture.sandbox.verify().unwrap();
        remove_attributes(&fixture.sandbox);
        overwrite(&fixture.sandbox, name);
        assert_names(fixture.sandbox.check_state(), name);

        drop(fixture.checkpoint);
        fixture.sandbox.share_as_base().unwrap();
        assert_names(checkpoint_of(&fixture.sandbox).make_loadable(), name);
    }
}

#[test]
fn a_pod_may_save_its_shares_again_for_a_checkpoint_while_it_is_suspended() {
    let mut fixture = Fixture::new();
    fixture.suspend();
    fixture.sandbox.verify().unwrap();
    drop(fixture.checkpoint);

    fixture.sandbox.share_as_base().unwrap();
    fixture.sandbox.forget_shares_checksum().unwrap();
    remove(&fixture.sandbox, SHARES);
    fs::write(fixture.sandbox.path(SHARES), "saved again").unwrap();
    checkpoint_of(&fixture.sandbox).make_loadable().unwrap();
    fixture.sandbox.verify().unwrap();
}

#[test]
fn a_full_disk_does_not_keep_a_merge_from_being_committed() {
    let mut fixture = Fixture::new();
    fixture.suspend();
    // No file can be created in the place of a directory.
    fs::create_dir(fixture.sandbox.path("checksums.json.new")).unwrap();
    fixture.sandbox.verify().unwrap();
    // The list of the layers that were merged must not have stayed.
    fixture.sandbox.share_as_base().unwrap();
    fixture.sandbox.verify().unwrap();
    assert_holds(&fixture.sandbox, &fixture.model);
}

#[test]
fn a_checkpoint_of_the_release_is_checked_against_its_attributes() {
    let released = || {
        let fixture = Fixture::new();
        let record = serde_json::to_vec(&Record::default()).unwrap();
        fixture.checkpoint.files.dir().write_json("checkpoint.json", &record).unwrap();
        fixture
    };
    let fixture = released();
    fixture.checkpoint.make_loadable().unwrap();
    assert_holds(&fixture.checkpoint.files, &fixture.model);

    for (name, damage) in BYTE_DAMAGES {
        let fixture = released();
        damage(&fixture.checkpoint.files, name);
        assert_names(fixture.checkpoint.make_loadable(), name);
    }
}

#[test]
fn a_write_to_a_checkpoints_disk_is_noticed_without_its_attribute() {
    let Fixture { sandbox, checkpoint, _root, .. } = Fixture::new();
    drop(checkpoint);
    let manifest = MANIFEST.replace(r#""stores":0"#, r#""stores":1"#).replace('\n', "");
    sandbox.dir().write_json("manifest.json", manifest.as_bytes()).unwrap();
    let checkpoint = Checkpoint::create_temporary(sandbox.path("temporary")).unwrap();
    checkpoint.files.link_layers_from(&sandbox).unwrap();
    checkpoint.files.dir().create("store0").unwrap().set_modified(UNIX_EPOCH).unwrap();
    checkpoint.write_record(&Record::default()).unwrap();

    remove_attributes(&checkpoint.files);
    checkpoint.make_loadable().unwrap();
    overwrite(&checkpoint.files, "store0");
    assert_names(checkpoint.make_loadable(), "store0");
}
