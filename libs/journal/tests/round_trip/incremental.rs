//! Saves through the real tracker and the real journal, in the steps that the shim and the guest agent take.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::sync::RwLock;
use std::sync::atomic::{AtomicBool, Ordering};

use fastrand::Rng;
use smolder_journal::{Error, Journal, SavedUppers, Usage};
use smolder_proto::change::Kind;
use smolder_proto::{Change, Empty, Entry, Extent, Link, Listing};
use smolder_store::layout::snapshot::JOURNAL;
use smolder_tracker::{Restored, Tracker};
use smolder_upper::{Pieces, change_size_bound};

use crate::container::Container;
use crate::listing::{assert_host_shows, assert_same, list};
use crate::sandbox::{Guest, Host, NO_LIMIT, with_few_resources};

const MIB: usize = 1 << 20;

/// A guest's tracker, and the containerd snapshot that it saves to.
struct Saver {
    tracker: Tracker,
    dir: PathBuf,
}

impl Saver {
    fn new(host: &Host, guest: &Guest) -> Self {
        Self {
            tracker: Tracker::start(&guest.dir, 0, Restored::default()).unwrap(),
            dir: host.new_snapshot(),
        }
    }

    /// Saves, and returns the bytes that were sent.
    fn save(&mut self) -> usize {
        self.save_with(|| (), usize::MAX).unwrap()
    }

    /// Calls `freeze` after two passes, and holds its result until the changes are complete. The save is given up once
    /// it has sent `max_bytes`.
    fn save_with<T>(&mut self, freeze: impl FnOnce() -> T, max_bytes: usize) -> Option<usize> {
        let journal = Journal::lock(&self.dir).unwrap();
        let parent = Some(self.tracker.base()).filter(|base| journal.commits().unwrap().contains(base));
        let mut transaction = journal.begin(parent, NO_LIMIT).unwrap();
        let mut ignores_base = parent.is_none();
        let (mut freeze, mut frozen, mut sent) = (Some(freeze), None, 0);
        loop {
            let batch = std::thread::scope(|scope| {
                // The tracker ignores the events of its own thread.
                let ignores_base = std::mem::take(&mut ignores_base);
                let tracker = &mut self.tracker;
                scope.spawn(move || tracker.read(ignores_base).unwrap()).join().unwrap()
            });
            for change in batch.changes {
                sent += change_size_bound(&change);
                transaction.append(change).unwrap();
            }
            if sent > max_bytes {
                self.tracker.end_save(None);
                return None;
            }
            if batch.is_complete {
                break;
            }
            assert!(batch.passes < 12, "the changes never end");
            frozen = frozen.or(freeze.take_if(|_| batch.passes >= 2).map(|freeze| freeze()));
        }
        drop(frozen);
        let id = Journal::new_id().unwrap();
        transaction.commit(id, 0).unwrap();
        self.tracker.end_save(Some(id));
        Some(sent)
    }

    /// Starts a new guest from the journal, and tracks that guest from now on.
    fn restart(&mut self, host: &Host, earlier: &Guest) -> Guest {
        let saved = SavedUppers::open(&self.dir).unwrap();
        let (guest, restored) = host.restart_from(earlier, &saved);
        self.tracker = Tracker::start(&guest.dir, saved.commit().unwrap(), restored).unwrap();
        guest
    }

    fn assert_saved(&self, host: &Host, guest: &Guest) {
        let expected = list(&guest.root(), &Default::default());
        assert_host_shows(&list(&host.mount_view(&self.dir), &Default::default()), &expected);
    }

    fn journal(&self) -> PathBuf {
        self.dir.join(JOURNAL)
    }
}

fn random_bytes(random: &mut Rng, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    random.fill(&mut bytes);
    bytes
}

/// Changes one byte through a shared mapping, after reading it. On a tmpfs that changes no timestamp.
#[expect(unsafe_code)]
fn increment_through_mapping(file: &File, offset: u64) {
    use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
    // SAFETY: the mapping is new, lies within the file, and is used only here.
    unsafe {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let page = mmap(std::ptr::null_mut(), 4096, protection, MapFlags::SHARED, file, offset).unwrap();
        page.cast::<u8>().write_volatile(page.cast::<u8>().read_volatile().wrapping_add(1));
        munmap(page, 4096).unwrap();
    }
}

fn open_read_write(path: &Path) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

#[test]
fn random_trees_come_back_exactly_through_failed_saves_compactions_and_restarts() {
    let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * 100);
    for seed in first_seed..first_seed + 2 {
        println!("seed {seed}");
        with_few_resources(|| {
            let host = Host::new();
            let mut guest = host.start_guest(64 << 20, 20_000);
            let mut saver = Saver::new(&host, &guest);
            let mut container = Container::new(seed);
            for round in 0..4 {
                container.change(&guest.root());
                if (round + seed) % 2 == 0 {
                    saver.save_with(|| (), 100_000);
                }
                container.make_room(&guest.root());
                saver.save();
                Journal::lock(&saver.dir).unwrap().compact_if_due(0, u64::MAX).unwrap();
                let expected = list(&guest.root(), container.probes());
                assert_host_shows(&list(&host.mount_view(&saver.dir), container.probes()), &expected);
                if round % 2 == 1 {
                    guest = saver.restart(&host, &guest);
                    assert_same(&list(&guest.root(), container.probes()), &expected);
                }
            }
        });
    }
}

#[test]
fn every_way_of_changing_a_files_data_is_saved() {
    // The larger file is one whose writes are logged, in a kernel that can do that.
    for (size, rounds) in [(MIB, 60), (40 * MIB, 14)] {
        let mut random = Rng::with_seed(1);
        let host = Host::new();
        let guest = host.start_guest(128 << 20, 100);
        let mut saver = Saver::new(&host, &guest);
        let path = guest.root().join("file");
        let file = open_read_write(&path);
        file.write_all_at(&random_bytes(&mut random, size), 0).unwrap();
        saver.save();
        for round in 0..rounds {
            let length = file.metadata().unwrap().len();
            let offset = random.u64(length - length / 16..length);
            match round % 7 {
                0 => file.write_all_at(&random_bytes(&mut random, 100_000), offset / 2).unwrap(),
                1 => file.write_all_at(b"appended", length).unwrap(),
                2 => increment_through_mapping(&file, offset / 4096 * 4096),
                3 => file.write_all_at(b"far", length + 300_000).unwrap(),
                4 => file.set_len(offset).and_then(|()| file.set_len(length)).unwrap(),
                5 => {
                    let punch =
                        rustix::fs::FallocateFlags::PUNCH_HOLE | rustix::fs::FallocateFlags::KEEP_SIZE;
                    rustix::fs::fallocate(&file, punch, offset / 3, 200_000).unwrap();
                }
                _ => file.set_len(offset).unwrap(),
            }
            let sent = saver.save();
            assert!(sent < 400_000, "round {round} sent {sent} bytes");
            let shown = fs::read(host.mount_view(&saver.dir).join("file")).unwrap();
            assert!(shown == fs::read(&path).unwrap(), "round {round} with {size} bytes");
        }
    }
}

#[test]
fn renames_links_and_restarts_send_no_data_again() {
    let host = Host::new();
    let guest = host.start_guest(16 << 20, 1000);
    let mut saver = Saver::new(&host, &guest);
    fs::create_dir(guest.root().join("dir")).unwrap();
    for name in ["a", "b", "c"] {
        fs::write(guest.root().join("dir").join(name), random_bytes(&mut Rng::with_seed(1), 2 * MIB))
            .unwrap();
    }
    assert!(saver.save() > 6 * MIB);
    fs::rename(guest.root().join("dir"), guest.root().join("moved")).unwrap();
    fs::hard_link(guest.root().join("moved/a"), guest.root().join("link")).unwrap();
    assert!(saver.save() < 10_000);
    saver.assert_saved(&host, &guest);

    let guest = saver.restart(&host, &guest);
    fs::read(guest.root().join("link")).unwrap();
    assert_eq!(saver.save(), 0);
    fs::rename(guest.root().join("moved"), guest.root().join("back")).unwrap();
    let mapped = open_read_write(&guest.root().join("back/b"));
    increment_through_mapping(&mapped, 0);
    assert!((64 << 10..128 << 10).contains(&saver.save()));
    saver.assert_saved(&host, &guest);
}

#[test]
fn an_image_files_data_is_saved_only_once_it_has_been_written_to() {
    let host = Host::new();
    for name in ["written", "truncated"] {
        fs::write(host.image().join(name), random_bytes(&mut Rng::with_seed(1), 2 * MIB)).unwrap();
    }
    let guest = host.start_guest(16 << 20, 1000);
    let mut saver = Saver::new(&host, &guest);
    let free_blocks = guest.free_blocks_and_inodes().0;
    chown(guest.root().join("written"), Some(7), None).unwrap();
    fs::rename(guest.root().join("truncated"), guest.root().join("wide/moved")).unwrap();
    assert!(saver.save() < 10_000);
    saver.assert_saved(&host, &guest);

    let guest = saver.restart(&host, &guest);
    saver.assert_saved(&host, &guest);
    assert_eq!((saver.save(), guest.free_blocks_and_inodes().0), (0, free_blocks));
    open_read_write(&guest.root().join("written")).write_all_at(b"new", 5).unwrap();
    assert!((2 * MIB..3 * MIB).contains(&saver.save()));
    open_read_write(&guest.root().join("wide/moved")).set_len(MIB as u64).unwrap();
    assert!((MIB..2 * MIB).contains(&saver.save()));
    saver.assert_saved(&host, &guest);
}

#[test]
fn a_save_beside_a_writer_gives_the_tree_of_one_instant() {
    const FILES: u64 = 40;
    let host = Host::new();
    let guest = host.start_guest(16 << 20, 1000);
    let mut saver = Saver::new(&host, &guest);
    let root = guest.root();
    // Step N replaces the file N modulo FILES, so any instant has a run of consecutive numbers.
    let step = |number: u64| {
        let dir = root.join((number % FILES).to_string());
        fs::create_dir_all(&dir).unwrap();
        fs::write(root.join("new"), number.to_string()).unwrap();
        fs::rename(root.join("new"), dir.join("file")).unwrap();
    };
    (0..FILES).for_each(step);
    let freezer = RwLock::new(());
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in (FILES..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                let _running = freezer.read().unwrap();
                step(number);
            }
        });
        let mut saves = Vec::new();
        for _ in 0..20 {
            saver.save_with(|| freezer.write().unwrap(), usize::MAX);
            saves.push(host.mount_view(&saver.dir));
        }
        is_done.store(true, Ordering::Relaxed);
        for saved in saves {
            let read =
                |index| fs::read_to_string(saved.join(format!("{index}/file"))).unwrap().parse().unwrap();
            let mut numbers: Vec<u64> = (0..FILES).map(read).collect();
            numbers.sort();
            assert_eq!(numbers[numbers.len() - 1] - numbers[0], FILES - 1, "{numbers:?}");
        }
    });
}

#[test]
fn a_compaction_frees_the_space_of_deleted_files_and_saves_go_on() {
    let host = Host::new();
    let guest = host.start_guest(64 << 20, 100);
    let mut saver = Saver::new(&host, &guest);
    for (name, size) in [("large", 20 * MIB), ("small", MIB)] {
        fs::write(guest.root().join(name), random_bytes(&mut Rng::with_seed(1), size)).unwrap();
    }
    saver.save();
    fs::remove_file(guest.root().join("large")).unwrap();
    saver.save();
    Journal::lock(&saver.dir).unwrap().compact_if_due(MIB as u64, u64::MAX).unwrap();
    assert!(saver.journal().metadata().unwrap().blocks() * 512 < 2 * MIB as u64);
    fs::write(guest.root().join("later"), "text").unwrap();
    assert!(saver.save() < 10_000);
    saver.assert_saved(&host, &guest);
}

#[test]
fn on_a_filling_disk_a_journal_is_compacted_while_a_second_copy_still_fits() {
    let host = Host::new();
    let guest = host.start_guest(64 << 20, 100);
    let mut saver = Saver::new(&host, &guest);
    for seed in 0..2 {
        fs::write(guest.root().join("file"), random_bytes(&mut Rng::with_seed(seed), 24 * MIB)).unwrap();
        saver.save();
    }
    let compacted_mib = |free_mib: u64| {
        Journal::lock(&saver.dir).unwrap().compact_if_due(24 << 20, free_mib << 20).unwrap();
        saver.journal().metadata().unwrap().len() >> 20
    };
    assert_eq!([1000, 20, 50].map(compacted_mib), [48, 48, 24]);
}

#[test]
fn a_restored_file_that_is_mapped_after_a_failed_save_is_saved() {
    let host = Host::new();
    let guest = host.start_guest(16 << 20, 100);
    let mut saver = Saver::new(&host, &guest);
    fs::write(guest.root().join("file"), [1; 4096]).unwrap();
    saver.save();
    let guest = saver.restart(&host, &guest);
    fs::write(guest.root().join("other"), "text").unwrap();
    assert_eq!(saver.save_with(|| (), 0), None);
    let mapped = open_read_write(&guest.root().join("file"));
    increment_through_mapping(&mapped, 0);
    saver.save();
    saver.assert_saved(&host, &guest);
}

#[test]
fn an_unfinished_commit_is_ignored_and_a_damaged_one_is_reported() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 100);
    let mut saver = Saver::new(&host, &guest);
    let mut ends = Vec::new();
    for text in ["first", "second"] {
        fs::write(guest.root().join("file"), text).unwrap();
        saver.save();
        ends.push(saver.journal().metadata().unwrap().len());
    }
    let journal = open_read_write(&saver.journal());
    journal.write_all_at(b"damage", ends[0] + 20).unwrap();
    assert!(matches!(SavedUppers::open(&saver.dir), Err(Error::Damaged(_))));

    // A crash before the header was written leaves its block empty.
    journal.write_all_at(&[0; 4096], ends[0]).unwrap();
    assert_eq!(fs::read_to_string(host.mount_view(&saver.dir).join("file")).unwrap(), "first");
    saver.save();
    saver.assert_saved(&host, &guest);

    let journal = open_read_write(&saver.journal());
    journal.write_all_at(b"damage", journal.metadata().unwrap().len() - 4096).unwrap();
    assert!(matches!(
        SavedUppers::open(&saver.dir).unwrap().upper(0).unwrap().unwrap().source(),
        Err(Error::Damaged(_))
    ));
}

#[test]
fn a_compromised_guest_can_make_neither_a_cycle_nor_a_path_nor_too_much_data() {
    let dir = tempfile::tempdir().unwrap();
    let journal = Journal::lock(dir.path()).unwrap();
    let mut transaction = journal.begin(None, Usage { data_bytes: 8192, ..NO_LIMIT }).unwrap();
    let mut append = |inode, kind| transaction.append(Change { inode, kind: Some(kind) });
    let listing = |links: &[(&str, u64)]| {
        let links = links.iter().map(|&(name, inode)| Link { name: name.into(), inode }).collect();
        Kind::Listing(Listing { continues: false, links })
    };
    append(1, Kind::Reset(Empty {})).unwrap();
    append(1, listing(&[("0", 2)])).unwrap();
    append(2, listing(&[("self", 2), ("up", 1), ("../out", 3), ("a", 3), ("b", 3), ("missing", 9)])).unwrap();
    for inode in [2, 3] {
        append(inode, Kind::Attributes(Box::new(Entry { mode: 0o40755, ..Entry::default() }))).unwrap();
    }
    assert!(matches!(
        append(4, Kind::Write(Extent { offset: 1, bytes: vec![1] })),
        Err(Error::InvalidChange)
    ));
    transaction.commit(7, 0).unwrap();
    let source = SavedUppers::open(dir.path()).unwrap().upper(0).unwrap().unwrap().source().unwrap().unwrap();
    let names: Vec<_> = crate::entries(Pieces::new(vec![source])).map(|entry| entry.name).collect();
    assert_eq!(names, [&b""[..], b"a"]);

    let mut transaction = journal.begin(Some(7), Usage { data_bytes: 8192, ..NO_LIMIT }).unwrap();
    let write = Kind::Write(Extent { offset: 0, bytes: vec![1; 8193] });
    assert!(matches!(transaction.append(Change { inode: 4, kind: Some(write) }), Err(Error::Overfull)));
}

#[test]
fn after_a_restart_a_change_to_a_large_file_sends_only_its_chunks() {
    let host = Host::new();
    let mut guest = host.start_guest(64 << 20, 1000);
    let mut saver = Saver::new(&host, &guest);
    let mut random = Rng::with_seed(1);
    let file = open_read_write(&guest.root().join("file"));
    for offset in [0, 5 * MIB + 4096] {
        file.write_all_at(&random_bytes(&mut random, 4 * MIB + 7), offset as u64).unwrap();
    }
    drop(file);
    fs::hard_link(guest.root().join("file"), guest.root().join("link")).unwrap();
    saver.save();

    let changes: [fn(&File); 4] = [
        |file| file.write_all_at(b"changed", 70_000).unwrap(),
        |file| file.set_len(6 * MIB as u64 + 5).unwrap(),
        |file| file.set_len(12 * MIB as u64).unwrap(),
        |file| file.write_all_at(&[0; 1 << 17], 1 << 17).unwrap(),
    ];
    for (is_first_save, change) in
        [true, false].into_iter().flat_map(|is_first| changes.map(|change| (is_first, change)))
    {
        guest = saver.restart(&host, &guest);
        if !is_first_save {
            fs::write(guest.root().join("other"), "text").unwrap();
            saver.save();
        }
        change(&open_read_write(&guest.root().join("file")));
        let sent = saver.save();
        assert!(sent < MIB / 4, "{sent} bytes were sent");
        // A file that grows again must not get back the data that was cut off.
        open_read_write(&guest.root().join("file")).set_len(10 * MIB as u64).unwrap();
        saver.save();
        saver.assert_saved(&host, &guest);
    }
}

#[test]
fn the_save_after_a_failed_one_has_its_changes_and_sends_no_file_whole() {
    let host = Host::new();
    let mut guest = host.start_guest(64 << 20, 100);
    let mut saver = Saver::new(&host, &guest);
    let mut random = Rng::with_seed(1);
    fs::write(guest.root().join("file"), random_bytes(&mut random, 40 * MIB)).unwrap();
    saver.save();
    for is_restarted in [false, true] {
        if is_restarted {
            guest = saver.restart(&host, &guest);
        }
        let file = open_read_write(&guest.root().join("file"));
        file.write_all_at(&random_bytes(&mut random, 100_000), 7 * MIB as u64).unwrap();
        assert_eq!(saver.save_with(|| (), 50_000), None);
        file.write_all_at(b"later", 30 * MIB as u64).unwrap();
        let sent = saver.save();
        assert!(sent < MIB, "{sent} bytes were sent");
        saver.assert_saved(&host, &guest);
    }
}
