//! A snapshot's files against a model of its pages, with no Firecracker: the test writes the changes.

mod locking;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::memory::{PAGE, PageMap};
use smolder_config::Config;

use crate::files::{DIFF, FIRECRACKER, JAILER, STATE};
use crate::{Checkpoint, CheckpointStore, Name, Record, SnapshotDir};

const PAGES: u64 = 2048;

/// The byte that fills each page which has been written.
type Model = BTreeMap<u64, u8>;

fn write_changes(files: &SnapshotDir, model: &mut Model, random: &mut fastrand::Rng) {
    files.create_outputs(0, false).unwrap();
    let changes = files.open(DIFF).unwrap();
    changes.set_len(PAGES * PAGE).unwrap();
    for _ in 0..random.u8(1..30) {
        let (page, byte) = (random.u64(..PAGES / 8) * random.u64(1..=8), random.u8(1..));
        changes.write_all_at(&[byte; 4096], page * PAGE).unwrap();
        model.insert(page, byte);
    }
}

fn assert_holds(files: &SnapshotDir, model: &Model) {
    let mut found = Model::new();
    let take = |offset, pages: &[u8]| {
        found.extend((offset / PAGE..).zip(pages.iter().copied().step_by(4096)));
        Ok(())
    };
    files.memory().unwrap().read(PAGES * PAGE, take).unwrap();
    assert_eq!(&found, model);
}

fn founded(folder: &Path, model: &mut Model, random: &mut fastrand::Rng) -> SnapshotDir {
    let sandbox = SnapshotDir(folder.into());
    fs::create_dir_all(folder).unwrap();
    [FIRECRACKER, JAILER].iter().for_each(|name| fs::write(sandbox.path(name), "").unwrap());
    write_changes(&sandbox, model, random);
    let manifest = r#"{"format": "smolder-vm-2", "firecracker": [1, 12, 1], "agent_protocol": 4, "host_kernel": "",
        "host_cpu": "", "cpus": 1, "memory_mib": 8, "cards": 1}"#;
    sandbox.init_base(&serde_json::from_str(manifest).unwrap(), PageMap::default()).unwrap();
    sandbox
}

#[test]
fn changes_that_were_cut_short_before_their_merge_are_refused_by_name() {
    let (root, mut random, mut model) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1), Model::new());
    let sandbox = founded(root.path(), &mut model, &mut random);
    write_changes(&sandbox, &mut Model::new(), &mut random);
    sandbox.open(DIFF).unwrap().set_len((PAGES - 1) * PAGE).unwrap();
    let refusal = sandbox.verify().map(drop).unwrap_err().to_string();
    assert_eq!(refusal, "changes or memory is damaged: their lengths differ");
    assert_holds(&sandbox, &model);
}

/// Writes to the file, as much later as a clock of any coarseness can tell.
fn alter(files: &SnapshotDir, name: &str, at: u64) {
    let file = files.open(name).unwrap();
    file.write_all_at(&[0], at)
        .and_then(|()| file.set_modified(SystemTime::now() + Duration::from_secs(2)))
        .unwrap();
}

#[test]
fn altered_memory_beneath_changes_is_refused_unless_they_replace_it() {
    for (has_changes, replace_it) in [(false, false), (true, false), (true, true)] {
        let (root, mut random, mut model) =
            (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3), Model::new());
        let sandbox = founded(root.path(), &mut model, &mut random);
        let (&page, &byte) = model.first_key_value().unwrap();
        if has_changes {
            sandbox.create_outputs(0, false).unwrap();
            let (changes, changed) = (sandbox.open(DIFF).unwrap(), page + u64::from(!replace_it));
            changes
                .set_len(PAGES * PAGE)
                .and_then(|()| changes.write_all_at(&[byte; 4096], changed * PAGE))
                .unwrap();
            sandbox.push_layer().unwrap();
        }
        sandbox.share_as_base().unwrap();
        assert!(sandbox.is_verified());
        alter(&sandbox, "template-memory", page * PAGE);
        assert!(!sandbox.is_verified());

        let draft = Checkpoint::create_temporary(sandbox.path("draft")).unwrap();
        draft.files.link_layers_from(&sandbox).and_then(|()| draft.write_record(&Record::default())).unwrap();
        // A refusal must not leave it looking sound.
        for _ in 0..2 {
            match draft.make_loadable() {
                Ok(()) => assert!(replace_it && draft.files.is_verified()),
                Err(error) => {
                    assert!(!replace_it && error.to_string().contains("sums is damaged"), "{error}")
                }
            }
        }
    }
}

#[test]
fn each_checkpoint_keeps_its_pages_whatever_becomes_of_the_others() {
    let (root, mut random, mut model) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2), Model::new());
    let shelf = CheckpointStore::new(&Config { root: root.path().into(), ..Config::default() }, "default");
    let sandbox = founded(&root.path().join("sandbox"), &mut model, &mut random);

    let (mut kept, mut is_asleep) = (Vec::<(Name, Model)>::new(), true);
    for step in 0..300 {
        let which = random.usize(..kept.len().max(1));
        match random.u8(..8) {
            0 => {
                write_changes(&sandbox, &mut model, &mut random);
                sandbox.commit_merge(&sandbox.merge().unwrap()).unwrap();
                assert_holds(&sandbox, &model);
                is_asleep = true;
            }
            1 if !kept.is_empty() => {
                let checkpoint = shelf.open(&kept[which].0).unwrap();
                checkpoint.make_loadable().and_then(|()| sandbox.link_from(&checkpoint.files)).unwrap();
                assert!(sandbox.is_unchanged());
                (model, is_asleep) = (kept[which].1.clone(), false);
            }
            2 | 3 if !kept.is_empty() => shelf.remove(&kept.remove(which).0).unwrap(),
            _ => {
                is_asleep &= random.bool();
                if !is_asleep {
                    write_changes(&sandbox, &mut model, &mut random);
                    sandbox.push_layer().unwrap();
                }
                sandbox.share_as_base().unwrap();
                let (mut draft, name) = (
                    Checkpoint::create_temporary(sandbox.path("draft")).unwrap(),
                    Name::parse(&format!("s{step}")).unwrap(),
                );
                draft
                    .files
                    .link_layers_from(&sandbox)
                    .and_then(|()| draft.write_record(&Record::default()))
                    .unwrap();
                shelf.commit(&mut draft, &name).unwrap();
                if is_asleep {
                    let inode = |files: &SnapshotDir| files.memory_path().metadata().unwrap().ino();
                    assert!(draft.files.is_merged() && inode(&draft.files) == inode(&sandbox));
                }
                if !is_asleep && random.u8(..3) == 0 {
                    draft.make_loadable().and_then(|()| sandbox.rebase(&draft.files)).unwrap();
                }
                kept.push((name, model.clone()));
            }
        }
    }
    assert!(kept.len() > 20 && shelf.list().unwrap().len() == kept.len());
    for (name, model) in kept {
        let checkpoint = shelf.open(&name).unwrap();
        checkpoint.make_loadable().unwrap();
        assert_holds(&checkpoint.files, &model);
        assert!(checkpoint.files.path(STATE).exists());
    }
}

#[test]
fn a_name_leads_nowhere_else() {
    for text in ["", ".", "..", "../a", "a/../b", "a/b/c", "a+b", "-a", ".passing-1", "a\n", &"a".repeat(101)]
    {
        assert!(Name::parse(text).is_err(), "{text:?}");
    }
    let within = |namespace, text| Name::within(namespace, text).ok().map(|name| name.to_string());
    assert_eq!([within(Some("a"), "x"), within(Some("a"), "a/x")], [Some("a/x".into()), Some("a/x".into())]);
    assert_eq!([within(Some("a"), "b/x"), within(None, "a/x")], [None, None]);
}
