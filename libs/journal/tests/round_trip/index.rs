//! The index of an upper on disk.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, chown};

use rustix::fs::{FallocateFlags, fallocate, syncfs};
use smolder_journal::{Error, Journal, SavedUppers, Usage};
use smolder_proto::{DiskRun, Extent, Piece, piece};
use smolder_store::layout::snapshot::{UPPER_DISK, UPPER_INDEX};

use crate::listing::{assert_host_shows, list};
use crate::sandbox::{Host, NO_LIMIT};

#[test]
fn an_index_shows_the_files_of_a_disk_and_holds_none_of_their_data() {
    let host = Host::new();
    let (guest, snapshot) = host.start_guest_on_disk(64 << 20);
    let root = guest.root();
    // These blocks are used again below, by a file that must show zeros.
    fs::write(root.join("deleted"), vec![7; 30 << 20]).unwrap();
    syncfs(File::open(&root).unwrap()).unwrap();
    fs::remove_file(root.join("deleted")).unwrap();
    syncfs(File::open(&root).unwrap()).unwrap();

    let allocated = File::create(root.join("allocated")).unwrap();
    fallocate(&allocated, FallocateFlags::empty(), 0, 30 << 20).unwrap();
    allocated.write_all_at(b"middle", 1 << 20).unwrap();
    let scattered = File::create(root.join("scattered")).unwrap();
    (0..600_u64).for_each(|part| scattered.write_all_at(&part.to_le_bytes(), part * 12_000).unwrap());
    fs::write(root.join("large"), "large".repeat(1 << 20)).unwrap();
    fs::hard_link(root.join("large"), root.join("wide/link")).unwrap();
    fs::rename(root.join("nested"), root.join("moved")).unwrap();
    fs::remove_file(root.join("file-1")).unwrap();
    chown(root.join("file-2"), Some(2), None).unwrap();
    let dirty = guest.pieces().in_place().find_map(Result::err).unwrap();
    assert_eq!(dirty.to_string(), "the place of a file's data on its disk is not known");

    syncfs(File::open(&root).unwrap()).unwrap();
    let mut save = Journal::lock(&snapshot).unwrap().begin_index(NO_LIMIT).unwrap();
    guest.pieces().in_place().for_each(|piece| save.append(0, piece.unwrap()).unwrap());
    save.commit(1, 0).unwrap();
    assert!(snapshot.join(UPPER_INDEX).metadata().unwrap().len() < 64 << 10);
    let expected = list(&root, &Default::default());
    for shown in [host.mount_view(&snapshot), host.mount_copy(&snapshot)] {
        assert_host_shows(&list(&shown, &Default::default()), &expected);
    }

    fs::remove_file(snapshot.join(UPPER_DISK)).unwrap();
    assert_eq!(SavedUppers::open(&snapshot).unwrap().version(), None);
}

#[test]
fn a_compromised_guest_can_neither_mix_data_with_runs_nor_claim_more_than_its_disk() {
    let dir = tempfile::tempdir().unwrap();
    let journal = Journal::lock(dir.path()).unwrap();
    let run = |disk_block, length| Piece {
        kind: Some(piece::Kind::DiskRun(DiskRun { file_block: 0, disk_block, length })),
    };
    let extent = Piece { kind: Some(piece::Kind::Extent(Extent { offset: 0, bytes: vec![1] })) };
    assert!(matches!(journal.begin_whole(NO_LIMIT).unwrap().append(0, run(1, 1)), Err(Error::InvalidChange)));

    let mut index = journal.begin_index(Usage { data_bytes: 8192, ..NO_LIMIT }).unwrap();
    for piece in [extent, run(1, 0), run(u32::MAX, 2)] {
        assert!(matches!(index.append(0, piece), Err(Error::InvalidChange)));
    }
    index.append(0, run(1, 2)).unwrap();
    assert!(matches!(index.append(0, run(1, 2)), Err(Error::Overfull)));
}
