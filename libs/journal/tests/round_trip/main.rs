//! Saves the most awkward trees that a container can make on a tmpfs, and restores them. These tests need root.
//!
//! `SEED` chooses other random trees.

mod container;
mod incremental;
mod index;
mod listing;
mod references;
mod sandbox;

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};

use rustix::fs::{AtFlags, XattrFlags, linkat, setxattr};
use smolder_erofs::{Limits, Replay, blob_from_upper, disk_from_blobs, layer_from_upper};
use smolder_journal::SavedUppers;
use smolder_proto::{Piece, Selection, piece};
use smolder_store::layout::snapshot::JOURNAL;
use smolder_upper::Pieces;

use self::container::{Container, MAX_FILE_BYTES, nest};
use self::listing::{assert_host_shows, assert_same, list};
use self::sandbox::{Host, with_few_resources};

const TIB: u64 = 1 << 40;
const IMAGE_LIMITS: Limits = Limits { layer_bytes: 32 << 30, entries: 100_000 };

#[test]
fn random_trees_that_fill_their_upper_come_back_exactly() {
    let first_seed = std::env::var("SEED").map_or(0, |seed| seed.parse::<u64>().unwrap() * 100);
    for seed in first_seed..first_seed + 3 {
        println!("seed {seed}");
        with_few_resources(|| {
            let host = Host::new();
            let mut guest = host.start_guest(24 << 20, 10_000);
            let mut container = Container::new(seed);
            // The second round changes a tree that was itself restored.
            for _ in 0..2 {
                container.change(&guest.root());
                container.fill(&guest.root());
                assert_eq!(guest.free_blocks_and_inodes(), (0, 0));
                let expected = list(&guest.root(), container.probes());

                let saved = host.save(&guest);
                for root in [host.mount_view(&saved), host.mount_copy(&saved)] {
                    assert_host_shows(&list(&root, container.probes()), &expected);
                }
                guest = host.restart(&guest, &saved);
                assert_same(&list(&guest.root(), container.probes()), &expected);
                container.make_room(&guest.root());
            }
        });
    }
}

#[test]
fn a_full_upper_keeps_its_limits_and_its_deletions() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 400);
    fs::remove_dir_all(guest.root().join("wide")).unwrap();
    fs::create_dir(guest.root().join("filler")).unwrap();
    let mut container = Container::new(0);
    container.fill(&guest.root());
    let expected = list(&guest.root(), container.probes());

    let restarted = host.restart(&guest, &host.save(&guest));
    assert_same(&list(&restarted.root(), container.probes()), &expected);
    assert_eq!(restarted.inode_limit(), 400);
    // The overlay had a spare whiteout, which a restore does not bring back.
    assert!(matches!(restarted.free_blocks_and_inodes(), (0, 0..=2)));
}

#[test]
fn files_at_the_ends_of_very_deep_directories_come_back_with_their_links() {
    const DEPTH: usize = 6000;
    const FILES: usize = 1000;
    with_few_resources(|| {
        let host = Host::new();
        let guest = host.start_guest(1 << 20, 100_000);
        let root = File::open(guest.root()).unwrap();
        let ends = ["a", "b"].map(|name| nest(&root, name.as_bytes(), DEPTH).unwrap());
        for number in 0..FILES {
            let name = number.to_string();
            container::create_file(&ends[number % 2], name.as_bytes()).unwrap();
            linkat(&ends[number % 2], &name, &root, format!("link-{name}"), AtFlags::empty()).unwrap();
        }
        let expected = list(&guest.root(), &Default::default());

        let saved = host.save(&guest);
        let restarted = host.restart(&guest, &saved);
        assert_same(&list(&restarted.root(), &Default::default()), &expected);
        assert_host_shows(&list(&host.mount_view(&saved), &Default::default()), &expected);
    });
}

#[test]
fn a_further_name_does_not_repeat_its_files_attributes() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 80_000);
    let first = guest.root().join("first");
    fs::write(&first, "text").unwrap();
    setxattr(&first, "user.large", &[1; 60_000], XattrFlags::empty()).unwrap();
    // This is more links than ext4 allows, and more than 16 bits can count.
    (0..70_000).for_each(|number| fs::hard_link(&first, guest.root().join(number.to_string())).unwrap());
    let stream_bytes: usize = guest.pieces().map(|piece| smolder_upper::size_bound(&piece.unwrap())).sum();
    assert!(stream_bytes < 70_000 * 200, "{stream_bytes}");

    let saved = host.save(&guest);
    let restarted = host.restart(&guest, &saved);
    for root in [restarted.root(), host.mount_view(&saved)] {
        assert_eq!(fs::metadata(root.join("first")).unwrap().nlink(), 70_001);
        assert_eq!(rustix::fs::getxattr(root.join("69999"), "user.large", &mut [0; 60_000]), Ok(60_000));
    }
}

#[test]
fn a_directory_whose_attributes_cannot_be_listed_keeps_its_files_and_still_hides_the_image() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 1000);
    let dir = guest.root().join("wide");
    fs::remove_dir_all(&dir).unwrap();
    fs::create_dir(&dir).unwrap();
    fs::write(dir.join("new"), "kept").unwrap();
    for number in 0..300 {
        setxattr(&dir, format!("user.{number:0240}"), b"", XattrFlags::empty()).unwrap();
    }
    let flagged = entries(guest.pieces()).filter(|entry| entry.has_unlisted_xattrs).map(|entry| entry.name);
    assert_eq!(flagged.collect::<Vec<_>>(), [b"wide"]);

    let dir = host.restart(&guest, &host.save(&guest)).root().join("wide");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
    assert_eq!(fs::read_to_string(dir.join("new")).unwrap(), "kept");
}

#[test]
fn thousands_of_the_largest_files_take_little_space_and_leave_room_for_an_ordinary_one() {
    let host = Host::new();
    let guest = host.start_guest(16 << 20, 4000);
    for number in 0..2000 {
        let file = File::create(guest.root().join(number.to_string())).unwrap();
        file.write_all_at(b"end", MAX_FILE_BYTES - 3).unwrap();
    }
    File::create(guest.root().join("ordinary")).unwrap().write_all_at(b"end", 2 * TIB).unwrap();

    let saved = host.save(&guest);
    assert!(fs::metadata(saved.join(JOURNAL)).unwrap().blocks() * 512 < 48 << 20);
    assert_eq!(last_bytes(&host.mount_view(&saved).join("ordinary")), *b"end");
    let root = host.restart(&guest, &saved).root();
    assert!((0..2000).all(|number| last_bytes(&root.join(number.to_string())) == *b"end"));
}

#[test]
fn a_saved_sparse_file_has_the_digest_that_it_had_in_the_guest() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 100);
    for (name, size) in [("flat", 1 << 30), ("chunks", 2 * TIB), ("runs", 1 << 62)] {
        let file = File::create(guest.root().join(name)).unwrap();
        (1..=20).for_each(|part| file.write_all_at(name.as_bytes(), size / 20 * part).unwrap());
    }
    let saved = Pieces::new(vec![
        SavedUppers::open(&host.save(&guest)).unwrap().upper(0).unwrap().unwrap().source().unwrap().unwrap(),
    ]);
    let selection = Selection { paths: vec![Vec::new()], largest_file: 0 };
    let files: Vec<_> = entries(saved.select(selection)).skip(1).collect();
    assert_eq!(files.len(), 3);
    for entry in files {
        let file = File::open(guest.upper().join(str::from_utf8(&entry.name).unwrap())).unwrap();
        assert_eq!(entry.digest, smolder_sparse::digest(&file, 0..entry.size).unwrap());
    }
}

#[test]
fn a_layer_keeps_depth_and_holes_and_refuses_what_the_kernel_could_not_show() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 6000);
    nest(&File::open(guest.root()).unwrap(), b"new", 5000).unwrap();
    let file = File::create(guest.root().join("sparse")).unwrap();
    let offsets: Vec<_> = (0..50).map(|part| part * (TIB / 20 + 4095)).collect();
    offsets.iter().for_each(|&offset| file.write_all_at(b"data", offset).unwrap());
    let probes = [(file.metadata().unwrap().len(), offsets)].into();
    let layer = |pieces: Pieces| {
        let blob = tempfile::tempfile().unwrap();
        layer_from_upper(pieces, &blob, IMAGE_LIMITS).map(|_| blob)
    };

    let blobs = [layer(Pieces::open(&[host.image()]).unwrap()).unwrap(), layer(guest.pieces()).unwrap()];
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk_from_blobs(&blobs, disk.as_file(), IMAGE_LIMITS).unwrap();
    assert_host_shows(&list(&host.mount_erofs(disk.path()), &probes), &list(&guest.root(), &probes));

    file.set_len(MAX_FILE_BYTES).unwrap();
    let error = layer(guest.pieces()).unwrap_err().to_string();
    assert!(error.starts_with("\"sparse\" is a sparse file that is too large"), "{error}");
    file.set_len(0).unwrap();
    setxattr(guest.root().join("sparse"), "user.a", &[0; 1 << 16], XattrFlags::empty()).unwrap();
    let error = layer(guest.pieces()).unwrap_err().to_string();
    assert_eq!(error, "\"sparse\" has an invalid or oversized extended attribute \"user.a\"");
}

#[test]
fn only_a_tree_that_version_1_cannot_hold_is_written_as_version_2() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 100);
    let volume_name_with = |size| {
        File::create(guest.root().join("sparse")).unwrap().set_len(size).unwrap();
        let mut name = [0; 15];
        blob_of(guest.pieces()).read_exact_at(&mut name, 1024 + 64).unwrap();
        String::from_utf8(name.into()).unwrap()
    };
    assert_eq!([TIB / 2, 2 * TIB].map(volume_name_with), ["smolder-layer-1", "smolder-layer-2"]);
}

#[test]
fn no_damage_to_a_blob_causes_a_panic() {
    let host = Host::new();
    let guest = host.start_guest(1 << 20, 100);
    for (name, size) in [("flat", 1 << 20), ("chunks", 2 * TIB)] {
        let file = File::create(guest.root().join(name)).unwrap();
        (1..=9).for_each(|part| file.write_all_at(b"data", size / 9 * part).unwrap());
        setxattr(guest.root().join(name), "user.a", b"b", XattrFlags::empty()).unwrap();
    }
    let blob = blob_of(guest.pieces());
    // The damage goes to the bytes that say something: those of the metadata that are not zeros or holes.
    let mut metadata_block = [0; 4];
    blob.read_exact_at(&mut metadata_block, 1024 + 40).unwrap();
    let start = u64::from(u32::from_le_bytes(metadata_block)) * 4096;
    let mut area = vec![0; (blob.metadata().unwrap().len() - start).try_into().unwrap()];
    blob.read_exact_at(&mut area, start).unwrap();
    let used: Vec<_> = (start..).zip(area).filter(|&(_, byte)| byte != 0 && byte != 0xff).collect();

    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..300 {
        let offset = random.choice(&used).unwrap().0 + random.u64(..4);
        let mut original = [0];
        blob.read_exact_at(&mut original, offset).unwrap();
        blob.write_all_at(&[random.u8(..)], offset).unwrap();
        match Replay::open(blob.try_clone().unwrap()) {
            Ok(replay) => replay.into_pieces().take(100).for_each(drop),
            Err(_) => refused += 1,
        }
        blob.write_all_at(&original, offset).unwrap();
    }
    assert!((20..280).contains(&refused), "{refused}");
}

fn blob_of(pieces: Pieces) -> File {
    let blob = tempfile::tempfile().unwrap();
    blob_from_upper(pieces, &blob).unwrap();
    blob
}

fn entries(pieces: Pieces) -> impl Iterator<Item = smolder_proto::Entry> {
    pieces.filter_map(|piece| match piece.unwrap() {
        Piece { kind: Some(piece::Kind::Entry(entry)) } => Some(*entry),
        _ => None,
    })
}

fn last_bytes(path: &std::path::Path) -> [u8; 3] {
    let file = File::open(path).unwrap();
    let mut bytes = [0; 3];
    file.read_exact_at(&mut bytes, file.metadata().unwrap().len() - 3).unwrap();
    bytes
}
