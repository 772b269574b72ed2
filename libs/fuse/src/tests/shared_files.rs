//! Tests of the rules for mapped files that real programs do not reach. `tests/shared_files` has the others.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_RDWR};
use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use super::fixture::{Fixture, OpenFile, with_checksum};
use crate::page_digests::PageDigests;
use crate::wire::{FileLock, LockIn, ReadWriteIn, flag, op};

const DMS: u64 = 128;

/// Makes a fixture that has the three files of a database, and opens them: the wal-index comes last.
fn with_database() -> (Fixture, [OpenFile; 3]) {
    let mut fixture = Fixture::new();
    let names = ["db", "db-wal", "db-shm"];
    names.iter().for_each(|name| fs::write(fixture.path(name), "text").unwrap());
    let files = names.map(|name| fixture.open(name, O_RDWR));
    (fixture, files)
}

fn lock_dms(fixture: &mut Fixture, file: OpenFile, owner: u64, kind: i32) -> Result<()> {
    let range = FileLock { start: DMS, end: DMS, kind, pid: 0 };
    let lock = LockIn { handle: file.handle, owner, range, ..LockIn::default() };
    fixture.call(op::SETLK, file.node, &[lock.as_bytes()]).map(drop)
}

fn write_back(fixture: &mut Fixture, file: OpenFile, text: &str) -> Result<()> {
    let write = ReadWriteIn { handle: file.handle, fuse_flags: flag::WRITE_CACHE, ..ReadWriteIn::default() };
    fixture.call(op::WRITE, file.node, &[write.as_bytes(), text.as_bytes()]).map(drop)
}

/// Returns the state that release 0.1.0 saves for the files of [`with_database`], with a reader's locks.
fn released_state() -> Vec<u8> {
    let mut records = Vec::new();
    for (id, name) in [(2_u64, "db"), (3, "db-wal"), (4, "db-shm")] {
        let length = name.len() as u64;
        let node = [id, 1, id];
        records.extend(
            [&[1], node.as_bytes(), [0, libc::S_IFREG].as_bytes(), length.as_bytes(), name.as_bytes()]
                .concat(),
        );
    }
    for node in 2..=4_u64 {
        records.extend([&[2], [node - 1, node].as_bytes(), [O_RDWR, F_UNLCK, 0, 0].as_bytes()].concat());
    }
    // The lock on the last read mark has been joined with the lock on the DMS byte.
    records.extend([&[3], [4, 9, 1, 3, 1, DMS - 1, DMS].as_bytes(), [F_RDLCK, 0].as_bytes()].concat());
    with_checksum(&[b"smolder-shares-1\n", [4_u64, 3, 5].as_bytes(), b"/data", &records])
}

#[test]
fn the_dms_byte_is_an_ordinary_lock_within_a_client_and_exclusive_outside() {
    let (mut fixture, [.., ours]) = with_database();
    let mut other = fixture.second_server();
    let theirs = other.open("db-shm", O_RDWR);
    lock_dms(&mut fixture, ours, 1, F_WRLCK).unwrap();
    assert_eq!(fixture.lock_kind_at(ours, DMS), F_WRLCK);
    assert_eq!(lock_dms(&mut fixture, ours, 9, F_RDLCK), Err(Errno::AGAIN));
    lock_dms(&mut fixture, ours, 1, F_RDLCK).unwrap();
    lock_dms(&mut fixture, ours, 9, F_RDLCK).unwrap();
    assert_eq!(fixture.lock_kind_at(ours, DMS), F_RDLCK);
    assert_eq!(lock_dms(&mut fixture, ours, 1, F_WRLCK), Err(Errno::AGAIN));

    lock_dms(&mut fixture, ours, 1, F_UNLCK).unwrap();
    assert_eq!(other.lock_kind_at(theirs, DMS), F_WRLCK);
    fixture.lock(ours, F_UNLCK, 0, u64::MAX >> 1).unwrap();
    assert_eq!(other.lock_kind_at(theirs, DMS), F_UNLCK);
}

#[test]
fn the_same_byte_of_another_file_is_shared_between_clients() {
    let mut fixture = Fixture::new();
    let mut other = fixture.second_server();
    for client in [&mut fixture, &mut other] {
        let file = client.open("file", O_RDWR);
        lock_dms(client, file, 1, F_RDLCK).unwrap();
    }
}

#[test]
fn a_database_that_the_last_release_had_open_is_kept_to_one_party() {
    let (mut fixture, files @ [.., wal_index]) = with_database();
    let mut clone = fixture.second_server();
    fixture.restore("/data", &released_state()).unwrap();
    let theirs = clone.open("db-shm", O_RDWR);
    assert_eq!([DMS - 1, DMS].map(|byte| clone.lock_kind_at(theirs, byte)), [F_RDLCK, F_WRLCK]);
    lock_dms(&mut fixture, wal_index, 1, F_RDLCK).unwrap();
    write_back(&mut fixture, wal_index, "next").unwrap();

    clone.restore("/data", &released_state()).unwrap();
    assert_eq!(files.map(|file| clone.read(file, 0)), [const { Err(Errno::IO) }; 3]);
    assert_eq!(write_back(&mut clone, wal_index, "lost"), Err(Errno::IO));
}

#[test]
fn a_database_whose_wal_was_removed_is_given_up() {
    let (mut fixture, [main, _, wal_index]) = with_database();
    lock_dms(&mut fixture, wal_index, 1, F_RDLCK).unwrap();
    fixture.restart(|fixture| fs::remove_file(fixture.path("db-wal")).unwrap());
    assert_eq!(fixture.read(main, 0), Err(Errno::IO));
}

#[test]
fn a_write_to_part_of_a_page_does_not_hide_another_partys_change() {
    let mut fixture = Fixture::new();
    let file = fixture.open("file", O_RDWR);
    fixture.read(file, 0).unwrap();
    File::options().write(true).open(fixture.path("file")).unwrap().write_at(b"n", 0).unwrap();
    fixture.write(file, 3, 0, "T").unwrap();
    assert_eq!(write_back(&mut fixture, file, "tExT"), Err(Errno::IO));
    assert_eq!(write_back(&mut fixture, file, "nexT"), Ok(()), "that changes nothing");
    fixture.read(file, 0).unwrap();
    write_back(&mut fixture, file, "nExT").unwrap();
}

#[test]
fn the_largest_file_loses_its_digests_when_there_are_too_many() {
    let file = tempfile::tempfile().unwrap().into();
    let mut digests = PageDigests::default();
    let write_back = |digests: &mut PageDigests, node| digests.write_back(&file, node, 0, b"new", || Ok(3));
    digests.note_read(1, 0, 4096, b"old");
    (1..1 << 18).for_each(|page| digests.note_read(2, (page - 1) * 4096, 4096, b"old"));
    assert_eq!(write_back(&mut digests, 2), Err(Errno::IO));
    digests.note_read(3, 0, 4096, b"old");
    assert_eq!([1, 2, 3].map(|node| write_back(&mut digests, node)), [Err(Errno::IO), Ok(3), Err(Errno::IO)]);
}
