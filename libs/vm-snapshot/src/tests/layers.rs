//! Tests of merging, and of how sandboxes and checkpoints share their memory.

use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::{Duration, SystemTime};

use smolder_config::Config;

use super::model::{Model, PAGES, assert_holds, booted_snapshot, checkpoint_of, write_diff};
use crate::files::{DIFF, STATE, merge};
use crate::memory::PAGE;
use crate::{CheckpointStore, Damage, Name, SnapshotDir};

/// Zeroes one byte of a file, and moves the file's time on by enough for even a coarse clock to show it.
fn damage(snapshot: &SnapshotDir, name: &str, offset: u64) {
    let file = snapshot.dir().open(name).unwrap();
    file.write_all_at(&[0], offset).unwrap();
    file.set_modified(SystemTime::now() + Duration::from_secs(2)).unwrap();
}

#[test]
fn a_truncated_diff_file_is_refused_by_name() {
    let root = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut model = Model::new();
    let sandbox = booted_snapshot(root.path(), &mut model, &mut random);
    write_diff(&sandbox, &mut Model::new(), &mut random);
    sandbox.dir().open(DIFF).unwrap().set_len((PAGES - 1) * PAGE).unwrap();

    let error = sandbox.verify().map(drop).unwrap_err();
    assert_eq!(error.to_string(), "changes or memory is damaged: their lengths differ");
    assert!(matches!(Damage::of(&error), Some(Damage::DiffLength { .. })));
    assert_holds(&sandbox, &model);
}

#[test]
fn a_damaged_page_of_the_base_is_refused_unless_a_layer_replaces_it() {
    for (has_layer, replaces_page) in [(false, false), (true, false), (true, true)] {
        let root = tempfile::tempdir().unwrap();
        let mut model = Model::new();
        let sandbox = booted_snapshot(root.path(), &mut model, &mut fastrand::Rng::with_seed(3));
        let (&page, &byte) = model.first_key_value().unwrap();
        if has_layer {
            sandbox.create_outputs(0, false).unwrap();
            let changed_page = if replaces_page { page } else { page + 1 };
            let diff = sandbox.dir().open(DIFF).unwrap();
            diff.set_len(PAGES * PAGE).unwrap();
            diff.write_all_at(&[byte; 4096], changed_page * PAGE).unwrap();
            sandbox.push_layer().unwrap();
        }
        sandbox.share_as_base().unwrap();
        assert!(sandbox.is_verified());
        damage(&sandbox, "template-memory", page * PAGE);
        assert!(!sandbox.is_verified());

        let checkpoint = checkpoint_of(&sandbox);
        // The second attempt shows that a refusal does not leave the checkpoint looking valid.
        for _ in 0..2 {
            match checkpoint.make_loadable() {
                Ok(()) => assert!(replaces_page && checkpoint.files.is_verified()),
                Err(error) => {
                    assert!(!replaces_page && error.to_string().contains("sums is damaged"), "{error}")
                }
            }
        }
    }
}

/// Each diff file here stands for a full snapshot on ZFS, in which every page of zeros has become a hole.
#[test]
fn pages_that_were_zeroed_stay_so_where_zeros_become_holes() {
    let root = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut random = fastrand::Rng::with_seed(7);
    let sandbox = booted_snapshot(root.path(), &mut Model::new(), &mut random);
    assert!(!sandbox.has_exact_holes().unwrap());
    for _ in 0..30 {
        let mut model = Model::new();
        sandbox.reset_base().unwrap();
        write_diff(&sandbox, &mut model, &mut random);
        if random.bool() {
            sandbox.push_layer().unwrap();
            let checkpoint = checkpoint_of(&sandbox);
            checkpoint.make_loadable().unwrap();
            assert_holds(&checkpoint.files, &model);
        } else {
            // A crash has the merge repeated.
            sandbox.merge().unwrap();
            sandbox.verify().unwrap();
            assert_holds(&sandbox, &model);
        }
    }
}

#[test]
fn a_full_snapshot_of_the_release_replaces_all_that_lies_under_it() {
    for has_layer in [false, true] {
        let root = tempfile::tempdir().unwrap();
        let mut random = fastrand::Rng::with_seed(8);
        let sandbox = booted_snapshot(root.path(), &mut Model::new(), &mut random);
        if has_layer {
            write_diff(&sandbox, &mut Model::new(), &mut random);
            sandbox.push_layer().unwrap();
        }
        let mut model = Model::new();
        write_diff(&sandbox, &mut model, &mut random);
        merge::merge_diffs(sandbox.dir(), true).unwrap();
        sandbox.commit_merge(&merge::merge_diffs(sandbox.dir(), true).unwrap()).unwrap();
        assert_holds(&sandbox, &model);
    }
}

#[test]
fn each_checkpoint_keeps_its_pages_whatever_becomes_of_the_others() {
    let root = tempfile::tempdir().unwrap();
    let mut random = fastrand::Rng::with_seed(2);
    let mut model = Model::new();
    let store = CheckpointStore::new(&Config { root: root.path().into(), ..Config::default() }, "default");
    let sandbox = booted_snapshot(&root.path().join("sandbox"), &mut model, &mut random);

    let mut checkpoints = Vec::<(Name, Model)>::new();
    let mut is_suspended = true;
    for step in 0..300 {
        let chosen = random.usize(..checkpoints.len().max(1));
        match random.u8(..8) {
            // Suspend the sandbox.
            0 => {
                write_diff(&sandbox, &mut model, &mut random);
                sandbox.commit_merge(&sandbox.merge().unwrap()).unwrap();
                assert_holds(&sandbox, &model);
                sandbox.check_state().unwrap();
                is_suspended = true;
            }
            // Roll the sandbox back.
            1 if !checkpoints.is_empty() => {
                let (name, checkpoint_model) = &checkpoints[chosen];
                let checkpoint = store.open(name).unwrap();
                checkpoint.make_loadable().unwrap();
                sandbox.link_from(&checkpoint.files).unwrap();
                assert!(sandbox.is_unchanged());
                model = checkpoint_model.clone();
                is_suspended = false;
            }
            // Remove a checkpoint.
            2 | 3 if !checkpoints.is_empty() => store.remove(&checkpoints.remove(chosen).0).unwrap(),
            // Make a checkpoint. A suspended sandbox may wake first.
            _ => {
                is_suspended &= random.bool();
                if !is_suspended {
                    write_diff(&sandbox, &mut model, &mut random);
                    sandbox.push_layer().unwrap();
                }
                sandbox.share_as_base().unwrap();
                let name = Name::parse(&format!("s{step}")).unwrap();
                let mut checkpoint = checkpoint_of(&sandbox);
                store.commit(&mut checkpoint, &name).unwrap();
                if is_suspended {
                    let inode = |snapshot: &SnapshotDir| snapshot.memory_path().metadata().unwrap().ino();
                    assert!(checkpoint.files.is_merged() && inode(&checkpoint.files) == inode(&sandbox));
                } else if random.u8(..3) == 0 {
                    checkpoint.make_loadable().unwrap();
                    sandbox.rebase(&checkpoint.files).unwrap();
                }
                checkpoints.push((name, model.clone()));
            }
        }
    }

    assert!(checkpoints.len() > 20 && store.list().unwrap().len() == checkpoints.len());
    for (name, model) in checkpoints {
        let checkpoint = store.open(&name).unwrap();
        checkpoint.make_loadable().unwrap();
        assert_holds(&checkpoint.files, &model);
        assert!(checkpoint.files.path(STATE).exists());
    }
}
