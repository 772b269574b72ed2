//! Tests that a damaged record or a stray file affects no other snapshot, and that nothing is lost.

use std::os::unix::fs::symlink;

use super::*;

type Damage = fn(&Path);

/// Each way in which a record can be unreadable, with a function that damages a record in that way.
const DAMAGES: [(&str, Damage); 8] = [
    ("empty", |record| fs::write(record, "").unwrap()),
    ("truncated", |record| fs::write(record, &fs::read(record).unwrap()[..60]).unwrap()),
    ("a later format", |record| edit(record, "smolder-snapshot-1", "smolder-snapshot-2")),
    ("another snapshot's number", |record| edit(record, "\"id\":", "\"id\":7")),
    // Reading address 0 of a process fails with EIO, as reading a bad sector does.
    ("EIO", |record| replace(record, |path| symlink("/proc/self/mem", path).unwrap())),
    ("a dangling link", |record| replace(record, |path| symlink("gone", path).unwrap())),
    ("a directory", |record| replace(record, |path| fs::create_dir(path).unwrap())),
    ("a FIFO", |record| {
        replace(record, |path| nix::unistd::mkfifo(path, nix::sys::stat::Mode::S_IRUSR).unwrap());
    }),
];

fn edit(record: &Path, from: &str, to: &str) {
    fs::write(record, fs::read_to_string(record).unwrap().replace(from, to)).unwrap();
}

fn replace(record: &Path, create: impl FnOnce(&Path)) {
    fs::remove_file(record).unwrap();
    create(record);
}

/// A copy of a record from before its damage.
struct Backup {
    path: PathBuf,
    contents: Vec<u8>,
}

impl Backup {
    /// Copies the record of snapshot `id`, and then applies `damage` to the original.
    fn before(damage: Damage, fixture: &Fixture, id: u64) -> Self {
        let path = fixture.config.root.join(format!("snapshots/{id}/snapshot.json"));
        let contents = fs::read(&path).unwrap();
        damage(&path);
        Self { path, contents }
    }

    fn restore(self) {
        layout::delete(&self.path).unwrap();
        fs::write(self.path, self.contents).unwrap();
    }
}

fn sorted_keys(store: &Store) -> Vec<String> {
    let mut keys: Vec<_> = store.list().into_iter().map(|record| record.key).collect();
    keys.sort();
    keys
}

#[test]
fn an_unreadable_active_snapshot_keeps_its_files_number_parent_and_image() {
    for (case, damage) in DAMAGES {
        let fixture = Fixture::new();
        let store = fixture.open();
        pull(&store, "base", None, &tar_of("a", "text"));
        let work = upper(store.prepare("work", Some("base"), Labels::new()).unwrap());
        fs::write(work.join("b"), "more").unwrap();
        drop(store);
        let backup = Backup::before(damage, &fixture, 2);

        let store = fixture.open();
        assert_eq!(sorted_keys(&store), ["base"], "{case}");
        assert_eq!(fs::read_to_string(view(&store, "view", "base").join("a")).unwrap(), "text");
        assert_eq!(store.stat("view").unwrap().id, 3, "{case}");
        store.remove("view").unwrap();
        let error = store.remove("base").unwrap_err().to_string();
        assert!(error.contains("may be the parent"), "{case}: {error}");
        assert!(fixture.config.root.join("snapshots/2/lower/a").exists(), "{case}");
        drop(store);

        backup.restore();
        let store = fixture.open();
        store.commit("top", "work", Labels::new()).unwrap();
        let root = view(&store, "view", "top");
        assert_eq!(["a", "b"].map(|name| fs::read_to_string(root.join(name)).unwrap()), ["text", "more"]);
        for key in ["view", "top", "base"] {
            store.remove(key).unwrap();
        }
        fixture.assert_empty();
    }
}

#[test]
fn an_unreadable_layer_keeps_its_blob_even_if_another_snapshot_with_that_blob_is_removed() {
    for (case, damage) in DAMAGES {
        let fixture = Fixture::new();
        let store = fixture.open();
        pull(&store, "first", None, &tar_of("a", "text"));
        pull(&store, "twin", None, &tar_of("a", "text"));
        drop(store);
        let backup = Backup::before(damage, &fixture, 1);

        let store = fixture.open();
        store.remove("twin").unwrap();
        // The unreadable record cannot name a blob or an image that is made later, so those are collected.
        pull(&store, "later", None, &tar_of("b", "more"));
        view(&store, "view", "later");
        store.remove("view").unwrap();
        store.remove("later").unwrap();
        assert_eq!((fixture.count("blobs"), fixture.count("images")), (1, 0), "{case}");
        drop(store);
        drop(fixture.open());

        backup.restore();
        assert_eq!(fs::read_to_string(view(&fixture.open(), "view", "first").join("a")).unwrap(), "text");
    }
}

#[test]
fn a_snapshot_whose_parent_is_missing_is_served_from_its_disk_and_keeps_its_ancestors() {
    let damages: [Damage; 2] =
        [|record| fs::write(record, "").unwrap(), |record| fs::remove_file(record).unwrap()];
    for damage in damages {
        let fixture = Fixture::new();
        let store = fixture.open();
        pull(&store, "base", None, &tar_of("a", "1"));
        pull(&store, "middle", Some("base"), &tar_of("b", "2"));
        pull(&store, "built", Some("middle"), &tar_of("c", "3"));
        pull(&store, "unbuilt", Some("middle"), &tar_of("c", "4"));
        let built = view(&store, "view", "built");
        drop(store);
        fixture.unmount_all();
        let backup = Backup::before(damage, &fixture, 2);

        let store = fixture.open();
        assert_eq!(fs::read_to_string(built.join("b")).unwrap(), "2");
        let error = store.view("view2", Some("unbuilt"), Labels::new()).unwrap_err().to_string();
        assert!(error.contains("parent \"middle\""), "{error}");
        store.remove("base").unwrap_err();
        drop(store);

        backup.restore();
        let root = view(&fixture.open(), "view2", "unbuilt");
        assert_eq!(["a", "b", "c"].map(|name| fs::read_to_string(root.join(name)).unwrap()), ["1", "2", "4"]);
    }
}

#[test]
fn stray_entries_among_the_snapshots_are_left_alone() {
    let fixture = Fixture::new();
    fixture.open().prepare("work", None, Labels::new()).unwrap();
    let snapshots = fixture.config.root.join("snapshots");
    let strays = ["notes", "2", "lost+found/file", "1.copy/snapshot.json", "01/snapshot.json"];
    for stray in strays.map(|name| snapshots.join(name)) {
        fs::create_dir_all(stray.parent().unwrap()).unwrap();
        fs::copy(snapshots.join("1/snapshot.json"), stray).unwrap();
    }
    fs::write(fixture.config.root.join("images/notes"), "").unwrap();

    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    assert_eq!(sorted_keys(&store), ["base", "work"]);
    store.remove("base").unwrap();
    assert_eq!(fixture.count("blobs"), 0);
    assert!(strays.iter().all(|name| snapshots.join(name).exists()));
}

#[test]
fn of_two_records_with_one_key_the_newer_is_served_and_the_older_is_kept() {
    let fixture = Fixture::new();
    let older = upper(fixture.open().prepare("work", None, Labels::new()).unwrap());
    let backup = Backup::before(|record| fs::write(record, "").unwrap(), &fixture, 1);
    fixture.open().prepare("work", None, Labels::new()).unwrap();
    backup.restore();

    let store = fixture.open();
    assert_eq!(store.stat("work").unwrap().id, 2);
    store.remove("work").unwrap();
    assert!(older.exists());
}
