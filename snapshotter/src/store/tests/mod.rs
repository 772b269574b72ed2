//! Tests of the store against the host's real kernel. They need root, as the snapshotter does.

mod damage;

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use super::*;

/// An empty root directory for a store. Dropping the fixture unmounts everything beneath that directory.
struct Fixture {
    config: Config,
    _root: tempfile::TempDir,
}

impl Fixture {
    fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        Self { config: Config { root: root.path().into(), ..Config::default() }, _root: root }
    }

    fn open(&self) -> Arc<Store> {
        Store::open(&self.config).unwrap()
    }

    /// Returns the number of entries in one of the store's directories.
    fn count(&self, dir: &str) -> usize {
        layout::list(&self.config.root.join(dir)).unwrap().len()
    }

    fn mount_points(&self) -> Vec<PathBuf> {
        let table = fs::read_to_string("/proc/self/mounts").unwrap();
        let points = table.lines().map(|line| PathBuf::from(line.split(' ').nth(1).unwrap()));
        points.filter(|point| point.starts_with(&self.config.root)).collect()
    }

    /// Takes the store's mounts away, as a reboot does.
    fn unmount_all(&self) {
        self.mount_points().iter().for_each(|point| host_mount::unmount(point).unwrap());
    }

    fn assert_empty(&self) {
        assert_eq!(["blobs", "images", "snapshots", "tmp"].map(|dir| self.count(dir)), [0; 4]);
        assert_eq!(self.mount_points(), [] as [PathBuf; 0]);
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        self.unmount_all();
    }
}

/// Returns a tar archive with one file.
fn tar_of(name: &str, text: &str) -> Vec<u8> {
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    let mut builder = tar::Builder::new(Vec::new());
    builder.append_data(&mut header, name, text.as_bytes()).unwrap();
    builder.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Unpacks and commits a layer as containerd does during a pull, and returns the layer's diff ID.
fn pull(store: &Arc<Store>, name: &str, parent: Option<&str>, layer: &[u8]) -> String {
    store.prepare("ns/1/extract-1 chain", parent, Labels::new()).unwrap();
    let unpacked = store.apply("ns/1/extract-1 chain", layer).unwrap();
    store.commit(name, "ns/1/extract-1 chain", Labels::new()).unwrap();
    unpacked.diff_id
}

/// Creates a view of `parent`, and returns the directory that shows its files.
fn view(store: &Store, key: &str, parent: &str) -> PathBuf {
    match store.view(key, Some(parent), Labels::new()).unwrap() {
        Mount::Bind { source, writable: false } => source,
        other => panic!("{other:?}"),
    }
}

/// Returns the directory to which writes through `mount` go.
fn upper(mount: Mount) -> PathBuf {
    let (Mount::Bind { source: upper, .. } | Mount::Overlay { upper, .. }) = mount;
    upper
}

fn tmpfs_label(size: &str) -> Labels {
    [("containerd.io/snapshot/smolder.upper.size".into(), size.into())].into()
}

#[test]
fn a_layer_is_stored_once_however_it_is_compressed_and_is_removed_with_its_last_snapshot() {
    let fixture = Fixture::new();
    let store = fixture.open();
    let tar = tar_of("a", "text");
    let two_members = [gzip(&tar[..700]), gzip(&tar[700..])].concat();
    let encodings = [tar.clone(), two_members, zstd::encode_all(&tar[..], 1).unwrap()];
    for (name, layer) in ["plain", "gzip", "zstd"].iter().zip(&encodings) {
        assert_eq!(
            pull(&store, name, None, layer),
            hex::encode(<sha2::Sha256 as sha2::Digest>::digest(&tar))
        );
    }
    let roots = [view(&store, "v1", "plain"), view(&store, "v2", "zstd")];
    assert_eq!((fixture.count("blobs"), fixture.count("images")), (1, 1));

    for key in ["v1", "plain", "gzip"] {
        store.remove(key).unwrap();
    }
    assert_eq!(fs::read_to_string(roots[1].join("a")).unwrap(), "text");
    store.remove("v2").unwrap();
    assert_eq!((fixture.count("images"), fixture.mount_points().len()), (1, 0));
    store.remove("zstd").unwrap();
    fixture.assert_empty();
}

#[test]
fn a_bad_layer_names_its_fault_and_leaves_nothing() {
    let fixture = Fixture::new();
    let store = fixture.open();
    let good = gzip(&tar_of("a", &"text".repeat(9999)));
    let mut bad_checksum = good.clone();
    bad_checksum[good.len() - 6] ^= 1;
    store.prepare("extract-1 chain", None, Labels::new()).unwrap();
    for (layer, message) in
        [(&good[..good.len() / 2], "truncated"), (&bad_checksum, "checksum"), (&[7; 999], "corrupt")]
    {
        let error = store.apply("extract-1 chain", layer).err().unwrap().to_string();
        assert!(error.contains(message), "{error}");
    }
    store.remove("extract-1 chain").unwrap();
    fixture.assert_empty();
}

#[test]
fn commit_returns_while_the_layer_is_still_to_be_made() {
    let fixture = Fixture::new();
    let store = fixture.open();
    let upper = upper(store.prepare("work", None, Labels::new()).unwrap());
    fs::write(upper.join("made"), "written").unwrap();

    let slow_conversion = store.snapshot_locks.lock(1);
    store.commit("done", "work", Labels::new()).unwrap();
    assert!(store.stat("done").unwrap().is_committed());
    assert_eq!(fixture.count("blobs"), 0);
    drop(slow_conversion);

    assert_eq!(fs::read_to_string(view(&store, "view", "done").join("made")).unwrap(), "written");
    assert_eq!(fixture.count("blobs"), 1);
}

#[test]
fn a_reboot_loses_mounts_and_half_done_work_but_no_snapshot() {
    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    let root = view(&store, "view", "base");
    let capped = upper(store.prepare("capped", Some("base"), tmpfs_label("1m")).unwrap());
    fs::write(upper(store.prepare("work", Some("base"), Labels::new()).unwrap()).join("b"), "more").unwrap();
    let committed = Record { key: "top".into(), state: State::Committing, ..store.stat("work").unwrap() };
    store.layout.save_record(&committed).unwrap();
    drop(store);
    fixture.unmount_all();
    for garbage in ["tmp/unfinished", "blobs/tar-0.erofs"] {
        fs::write(fixture.config.root.join(garbage), "x").unwrap();
    }
    for garbage in ["snapshots/99/rw", "images/0/fs"] {
        fs::create_dir_all(fixture.config.root.join(garbage)).unwrap();
    }

    let store = fixture.open();
    assert_eq!(fs::read_to_string(root.join("a")).unwrap(), "text");
    assert_eq!(
        fs::write(capped.join("big"), vec![1; 2 << 20]).unwrap_err().kind(),
        std::io::ErrorKind::StorageFull
    );
    assert_eq!(fs::read_to_string(view(&store, "view2", "top").join("b")).unwrap(), "more");
    for key in ["view2", "top", "capped", "view", "base"] {
        store.remove(key).unwrap();
    }
    fixture.assert_empty();
}

#[test]
fn a_commit_that_lost_its_tmpfs_in_a_reboot_is_an_error_and_not_an_empty_layer() {
    let fixture = Fixture::new();
    let store = fixture.open();
    store.prepare("work", None, tmpfs_label("1m")).unwrap();
    store.layout.save_record(&Record { state: State::Committing, ..store.stat("work").unwrap() }).unwrap();
    drop(store);
    fixture.unmount_all();
    let error = fixture.open().view("view", Some("work"), Labels::new()).unwrap_err();
    assert!(error.to_string().contains("the host restarted"), "{error}");
}

#[test]
fn a_bad_label_is_refused_and_leaves_nothing() {
    let fixture = Fixture::new();
    let store = fixture.open();
    let typo = [("containerd.io/snapshot/smolder.uper.size".into(), "1m".into())].into();
    for (labels, message) in
        [(tmpfs_label("9t"), "to 8 GiB"), (tmpfs_label("1m,suid"), "not a size"), (typo, "known")]
    {
        let error = store.prepare("work", None, labels).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    fixture.assert_empty();
}

#[test]
fn a_second_snapshotter_is_refused() {
    let fixture = Fixture::new();
    let _store = fixture.open();
    assert!(matches!(Store::open(&fixture.config), Err(Error::Locked)));
}

#[test]
fn a_record_in_a_later_format_is_refused_by_its_path() {
    let fixture = Fixture::new();
    let store = fixture.open();
    store.prepare("work", None, Labels::new()).unwrap();
    let record = fixture.config.root.join("snapshots/1/snapshot.json");
    fs::write(&record, fs::read_to_string(&record).unwrap().replace("snapshot-1", "snapshot-2")).unwrap();
    assert!(matches!(store.layout.load_record(1), Err(Error::BadRecord { path, .. }) if path == record));
}

#[test]
fn every_state_keeps_its_stored_form() {
    let layer = || Layer { blob: "tar-0".into(), bytes: 1, inodes: 2 };
    for (state, json) in [
        (State::View, r#""view""#),
        (State::Active(Some(record::Tmpfs { bytes: 1, inodes: 2 })), r#"{"active":{"bytes":1,"inodes":2}}"#),
        (State::Unpacking(None), r#"{"unpacking":null}"#),
        (State::Committing, r#""sealing""#),
        (State::Committed(layer()), r#"{"committed":{"blob":"tar-0","bytes":1,"inodes":2}}"#),
    ] {
        assert_eq!(serde_json::to_string(&state).unwrap(), json);
    }
}

#[test]
fn a_disk_mounts_on_a_loop_device_as_older_kernels_need() {
    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    let root = view(&store, "view", "base");
    fixture.unmount_all();
    host_mount::mount_erofs_on_loop(&root.with_file_name("disk"), &root).unwrap();
    assert_eq!(fs::read_to_string(root.join("a")).unwrap(), "text");
    assert_eq!(nix::sys::stat::major(root.metadata().unwrap().dev()), 7);
}

#[test]
fn a_container_named_like_an_unpack_gets_its_image() {
    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    let mount = store.prepare("ns/2/extract-data", Some("base"), Labels::new()).unwrap();
    assert!(matches!(mount, Mount::Overlay { lower, .. } if lower.join("a").exists()));
}

#[test]
fn a_guests_saved_upper_is_shown_replaced_and_committed_under_the_hosts_writes() {
    use std::io::Seek;
    use std::os::unix::fs::FileExt;

    // The file is larger than both a layer and an image's disk may be.
    const SPARSE_OFFSET: u64 = 2 << 40;
    let sparse_text = |dir: &Path| {
        let mut file = fs::File::open(dir.join("sparse")).unwrap();
        file.seek(std::io::SeekFrom::Start(SPARSE_OFFSET)).unwrap();
        std::io::read_to_string(file).unwrap()
    };
    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    let host_upper = upper(store.prepare("work", Some("base"), Labels::new()).unwrap());
    let dir = store.layout.snapshot_dir(store.stat("work").unwrap().id);
    for text in ["first", "second"] {
        let guest = tempfile::tempdir().unwrap();
        let blob = store.layout.create_temporary().unwrap();
        ["b", "c"].iter().for_each(|name| fs::write(guest.path().join(name), text).unwrap());
        let sparse = fs::File::create(guest.path().join("sparse")).unwrap();
        sparse.write_all_at(text.as_bytes(), SPARSE_OFFSET).unwrap();
        let pieces = smolder_upper::Pieces::open(&[&guest]).unwrap();
        smolder_erofs::blob_from_upper(pieces, blob.as_file()).unwrap();
        blob.persist(dir.join("saved.erofs")).unwrap();
        let Ok(Mount::Overlay { saved: Some(saved), .. }) = store.current_mount("work") else { panic!() };
        assert_eq!(fs::read_to_string(saved.join("b")).unwrap(), text);
        assert_eq!(sparse_text(&saved), text);
    }
    fs::write(host_upper.join("c"), "host").unwrap();
    store.commit("layer", "work", Labels::new()).unwrap();
    let root = view(&store, "view", "layer");
    assert_eq!(
        ["a", "b", "c"].map(|name| fs::read_to_string(root.join(name)).unwrap()),
        ["text", "second", "host"]
    );
    assert_eq!(sparse_text(&root), "second");
    assert_eq!(layout::list(&dir).unwrap(), [dir.join("snapshot.json")]);
}

#[test]
fn an_overlay_has_xino_unless_that_would_hide_a_file_of_the_saved_upper() {
    use std::os::unix::fs::FileExt;

    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("a", "text"));
    let mount = store.prepare("work", Some("base"), Labels::new()).unwrap();
    assert!(matches!(mount, Mount::Overlay { xino: true, .. }));
    let dir = store.layout.snapshot_dir(store.stat("work").unwrap().id);
    for (last_offset, is_readable) in [(1 << 20, true), (2 << 40, true), (i64::MAX as u64 - 1, false)] {
        // Only a tmpfs allows a file of 8 EiB.
        let guest = tempfile::tempdir_in("/dev/shm").unwrap();
        let file = fs::File::create(guest.path().join("sparse")).unwrap();
        [0, last_offset].into_iter().for_each(|offset| file.write_all_at(b"x", offset).unwrap());
        let blob = store.layout.create_temporary().unwrap();
        smolder_erofs::blob_from_upper(smolder_upper::Pieces::open(&[&guest]).unwrap(), blob.as_file())
            .unwrap();
        blob.persist(dir.join("saved.erofs")).unwrap();

        let Ok(Mount::Overlay { saved: Some(saved), xino, .. }) = store.current_mount("work") else {
            panic!()
        };
        assert_eq!((saved.join("sparse").metadata().is_ok(), xino), (is_readable, is_readable));
    }
}

#[test]
fn a_saved_upper_that_refers_to_the_image_is_shown_without_a_copy_and_is_committed_whole() {
    let text = "text".repeat(1 << 20);
    let fixture = Fixture::new();
    let store = fixture.open();
    pull(&store, "base", None, &tar_of("dir/large", &text));
    store.prepare("work", Some("base"), Labels::new()).unwrap();
    let dir = store.layout.snapshot_dir(store.stat("work").unwrap().id);

    let guest = tempfile::tempdir().unwrap();
    let script = "mount -t tmpfs guest .; cd $PWD; mkdir upper work root
        mount -t overlay overlay -o lowerdir=$0/lower,upperdir=upper,workdir=work,metacopy=on,redirect_dir=on root
        mv root/dir root/moved; chmod 600 root/moved/large; umount root";
    let shell = Command::new("sh").args(["-ec", script]).arg(&dir).current_dir(&guest).status();
    let pieces = smolder_upper::Pieces::open(&[guest.path().join("upper")]).map(Vec::from_iter);
    host_mount::unmount(guest.path()).unwrap();
    assert!(shell.unwrap().success());
    let limit = smolder_journal::Usage { data_bytes: 0, metadata_bytes: 1 << 20 };
    let mut save = smolder_journal::Journal::lock(&dir).unwrap().begin_whole(limit).unwrap();
    pieces.unwrap().into_iter().for_each(|piece| save.append(0, piece.unwrap()).unwrap());
    save.commit(1, 0).unwrap();

    let check = |root: &Path| {
        let file = root.join("moved/large");
        assert!(fs::read_to_string(&file).unwrap() == text);
        assert_eq!(file.metadata().unwrap().mode() & 0o777, 0o600);
    };
    let Ok(Mount::Overlay { saved: Some(saved), .. }) = store.current_mount("work") else { panic!() };
    check(&saved);
    assert!(dir.join("mounted.erofs").metadata().unwrap().len() < 64 << 10);
    store.commit("layer", "work", Labels::new()).unwrap();
    let root = view(&store, "view", "layer");
    check(&root);
    assert!(!root.join("dir").exists());
}

#[test]
fn what_a_crash_left_of_a_committed_snapshots_upper_is_removed() {
    let fixture = Fixture::new();
    pull(&fixture.open(), "base", None, &tar_of("a", "text"));
    let dir = fixture.config.root.join("snapshots/1");
    fs::create_dir_all(dir.join("rw/fs")).unwrap();
    std::os::unix::fs::symlink("gone", dir.join("lower")).unwrap();
    fixture.open();
    assert_eq!(layout::list(&dir).unwrap(), [dir.join("snapshot.json")]);
}

#[test]
fn a_snapshot_is_removed_completely_while_a_shim_still_writes_to_it() {
    let fixture = Fixture::new();
    let store = fixture.open();
    store.prepare("work", None, Labels::new()).unwrap();
    let sandbox = fixture.config.root.join("snapshots/1/sandboxes/late");
    fs::create_dir_all(&sandbox).unwrap();
    (0..1000).for_each(|name| fs::write(sandbox.join(name.to_string()), "").unwrap());
    std::thread::scope(|scope| {
        let removal = scope.spawn(|| store.remove("work"));
        while !removal.is_finished() && layout::list(&sandbox).is_ok_and(|files| files.len() == 1000) {}
        for name in 0..MAX_REMOVAL_RETRIES {
            let _ = fs::write(sandbox.with_file_name(name.to_string()), "");
        }
        removal.join().unwrap().unwrap();
    });
    fixture.assert_empty();
}
