//! Tests in which a client goes on with a new server, after the host has changed the files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_APPEND, O_RDONLY, O_RDWR, O_TRUNC};
use rustix::fs::{CWD, FileType, Mode, mknodat};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::fixture::{Fixture, OpenFile, records_of, with_checksum};
use crate::gates::Access;
use crate::inode_numbers::InodeNumbers;
use crate::wire::{ROOT, SetattrIn, fattr, op};

#[test]
fn open_files_keep_their_contents_their_access_and_appending() {
    let mut fixture = Fixture::new();
    let both = fixture.open("file", O_RDWR | O_TRUNC);
    let reader = fixture.open("file", O_RDONLY);
    fixture.write(both, 0, 0, "one").unwrap();
    fixture.restart(|fixture| fs::write(fixture.path("file"), "one two").unwrap());
    fixture.write(both, 3, O_APPEND, " three").unwrap();
    fixture.write(both, 4, 0, "2").unwrap();
    assert_eq!(fixture.read(reader, 3).unwrap(), " 2wo three");
    assert_eq!(fixture.write(reader, 0, 0, "x"), Err(Errno::BADF));
    assert_eq!(fixture.open("sub", O_RDONLY), OpenFile { node: both.node + 1, handle: reader.handle + 1 });

    fixture.forget(both.node);
    assert!(fixture.inode(both.node).is_ok(), "it was looked up twice");
    fixture.forget(both.node);
    assert_eq!(fixture.inode(both.node), Err(Errno::STALE));
}

#[test]
fn a_renamed_directory_and_odd_names_are_found_again() {
    let mut fixture = Fixture::new();
    let names: [&[u8]; 2] = [b"sub/\xff\n\xfe", b"sub/x (deleted)"];
    let files = names.map(|name| {
        fs::write(fixture.path("").join(OsStr::from_bytes(name)), "odd").unwrap();
        fixture.open(name, O_RDONLY)
    });
    let sub = fixture.node("sub");
    fs::rename(fixture.path("sub"), fixture.path("moved")).unwrap();
    fs::create_dir(fixture.path("sub")).unwrap();
    fixture.restart(|_| ());
    assert_eq!(files.map(|file| fixture.read(file, 0).unwrap()), ["odd"; 2]);
    assert_eq!((fixture.node("moved"), fixture.look_up(sub, b"\xff\n\xfe")), (sub, Ok(files[0].node)));
}

#[test]
fn a_deleted_file_that_is_open_keeps_its_contents_unless_it_is_gated() {
    let mut fixture = Fixture::new();
    fs::create_dir(fixture.path("sub/gone")).unwrap();
    let [kept, gated, large] = ["sub/gone/kept", "sub/gated", "sub/large"].map(|name| {
        fs::write(fixture.path(name), "old").unwrap();
        let file = fixture.open(name, O_RDWR);
        fs::remove_file(fixture.path(name)).unwrap();
        file
    });
    fs::remove_dir(fixture.path("sub/gone")).unwrap();
    fixture.write(large, 1 << 40, 0, "end").unwrap();
    fixture.write(large, 1 << 20, 0, &"0123456789".repeat(100_000)).unwrap();
    fixture.set_rule("sub/gated", Access::Deny);
    let inode = fixture.inode(kept.node);

    fixture.restart(|_| ());
    fixture.write(kept, 3, 0, " and new").unwrap();
    fixture.restart(|_| ());
    assert_eq!((fixture.read(kept, 0).unwrap(), fixture.inode(kept.node)), ("old and new".into(), inode));
    assert_eq!(fixture.read(gated, 0), Err(Errno::STALE));
    assert_eq!(fixture.read(large, 1 << 40).unwrap(), "end");
    assert_eq!(fixture.read(large, (1 << 20) + 999_994).unwrap(), format!("456789{}", "\0".repeat(94)));

    assert_eq!(fixture.save_within(500_000).unwrap_err().kind(), std::io::ErrorKind::StorageFull);
    let mut saved = fixture.save();
    assert!(saved.len() < 2 << 20 && saved.len().is_multiple_of(4096), "{} bytes", saved.len());
    saved[500_000] ^= 1;
    assert!(fixture.restore("/data", &saved).unwrap_err().to_string().contains("checksum of a deleted file"));
    saved[500_000] ^= 1;
    fixture.restore("/data", &saved).unwrap();
    assert_eq!(fs::read_dir(fixture.path("sub")).unwrap().count(), 0);
    fixture.set_rule("sub/gone/kept", Access::Deny);
    assert_eq!(fixture.read(kept, 0), Err(Errno::ACCESS));
}

#[test]
fn deleted_files_are_stale_for_good_and_others_work() {
    let mut fixture = Fixture::new();
    let [early, late] = ["early", "late"].map(|name| {
        fs::write(fixture.path(name), "old").unwrap();
        fixture.open(name, O_RDWR)
    });
    let kept = fixture.open("file", O_RDONLY);
    fs::remove_file(fixture.path("early")).unwrap();
    ["early", "early (deleted)"].iter().for_each(|name| fs::write(fixture.path(name), "new").unwrap());
    fixture.restart(|fixture| fs::remove_file(fixture.path("late")).unwrap());
    fixture.restart(|fixture| fs::write(fixture.path("late"), "new").unwrap());
    for gone in [early, late] {
        assert_eq!((fixture.read(gone, 0), fixture.inode(gone.node)), (Err(Errno::STALE), Err(Errno::STALE)));
        fixture.close(gone);
        fixture.forget(gone.node);
    }
    assert_eq!(fixture.read(kept, 0).unwrap(), "text");
    assert!(fixture.node("late") > kept.node);
}

#[test]
fn a_file_that_has_lost_one_of_two_names_is_found_by_the_other() {
    for removed in ["file", "link"] {
        let mut fixture = Fixture::new();
        let file = fixture.open("file", O_RDONLY);
        fixture.call(op::LINK, ROOT, &[file.node.as_bytes(), b"link\0"]).unwrap();
        fs::remove_file(fixture.path(removed)).unwrap();
        fixture.restart(|_| ());
        assert_eq!(fixture.read(file, 0).unwrap(), "text");
    }
}

#[test]
fn a_recreated_file_keeps_its_node_and_a_number_of_its_own() {
    let mut fixture = Fixture::new();
    fs::write(fixture.path("sub/hosts"), "old").unwrap();
    let hosts = fixture.open("sub/hosts", O_RDONLY);
    let sub = fixture.open("sub", O_RDONLY);
    let number = fixture.inode(hosts.node).unwrap();
    for aside in ["first", "second"] {
        fixture.restart(|fixture| {
            fs::rename(fixture.path("sub/hosts"), fixture.path(aside)).unwrap();
            fs::write(fixture.path("sub/hosts"), "new").unwrap();
        });
        assert_eq!((fixture.read(hosts, 0), fixture.inode(hosts.node)), (Ok("new".into()), Ok(number)));
        assert!(
            fixture.read_dir(sub, 0).iter().any(|(entry, name)| name == "hosts" && entry.inode == number)
        );
        let aside = fixture.node(aside);
        assert_ne!(fixture.inode(aside).unwrap(), number);
    }
}

#[test]
fn inode_numbers_outlast_a_change_of_device_numbers() {
    let mut before = InodeNumbers::default();
    before.device_index((8, 0));
    let mut after = InodeNumbers::default();
    after.restore((9, 9), 5, before.device_index((8, 1)), before.client_number((8, 1), 5));
    assert_eq!(after.client_number((9, 9), 77), before.client_number((8, 1), 77));
}

#[test]
fn a_listing_goes_on_where_it_was() {
    let mut fixture = Fixture::new();
    (0..100).for_each(|n| fs::write(fixture.path(&format!("sub/{n}")), "").unwrap());
    let sub = fixture.open("sub", O_RDONLY);
    let mut offset = 0;
    let mut names = Vec::new();
    while let batch @ [.., (last, _)] = &fixture.read_dir(sub, offset)[..] {
        offset = last.next_offset;
        names.extend(batch.iter().filter_map(|(_, name)| name.parse::<u32>().ok()));
        fixture.restart(|_| ());
    }
    names.sort_unstable();
    assert_eq!(names, Vec::from_iter(0..100));
}

#[test]
fn a_path_that_became_a_link_or_a_fifo_is_stale() {
    let mut fixture = Fixture::new();
    ["sub/secret", "pipe"].iter().for_each(|name| fs::write(fixture.path(name), "").unwrap());
    let files = ["sub", "sub/secret", "file", "pipe"].map(|name| fixture.open(name, O_RDONLY));
    let link = fixture.node("out");
    fixture.restart(|fixture| {
        for (name, target) in [("sub", "../outside"), ("file", "pipe.old")] {
            fs::rename(fixture.path(name), fixture.path(&format!("{name}.old"))).unwrap();
            symlink(target, fixture.path(name)).unwrap();
        }
        fs::rename(fixture.path("pipe"), fixture.path("pipe.old")).unwrap();
        mknodat(CWD, fixture.path("pipe"), FileType::Fifo, Mode::RWXU, 0).unwrap();
    });
    for file in files {
        assert_eq!((fixture.read(file, 0), fixture.inode(file.node)), (Err(Errno::STALE), Err(Errno::STALE)));
    }
    assert_eq!(fixture.call(op::READLINK, link, &[]).unwrap(), b"../outside");
}

#[test]
fn locks_are_taken_again_exactly_as_they_were() {
    let mut random = fastrand::Rng::with_seed(4);
    let mut fixture = Fixture::new();
    let mut other = fixture.second_server();
    let ours = fixture.open("file", O_RDWR);
    let theirs = other.open("file", O_RDWR);
    fixture.flock(ours, F_RDLCK).unwrap();
    for _ in 0..200 {
        let kind = random.choice([F_RDLCK, F_WRLCK, F_UNLCK]).unwrap();
        let start = random.u64(..24);
        let end = if random.u8(..10) == 0 { u64::MAX >> 1 } else { start + random.u64(..6) };
        fixture.lock(ours, kind, start, end).unwrap();
        let mut lock_kinds = || Vec::from_iter((0..32).map(|byte| other.lock_kind_at(theirs, byte)));
        let before = lock_kinds();
        fixture.restart(|_| ());
        assert_eq!(lock_kinds(), before);
    }
    assert_eq!((other.flock(theirs, F_WRLCK), other.flock(theirs, F_RDLCK)), (Err(Errno::AGAIN), Ok(())));
    fixture.close(ours);
    assert_eq!((other.flock(theirs, F_WRLCK), other.lock(theirs, F_WRLCK, 0, 99)), (Ok(()), Ok(())));
}

#[test]
fn a_handle_whose_lock_was_taken_meanwhile_fails() {
    let mut fixture = Fixture::new();
    let mut other = fixture.second_server();
    let [first, second, whole, plain] = [(); 4].map(|()| fixture.open("file", O_RDWR));
    let theirs = other.open("file", O_RDWR);
    fixture.lock(first, F_WRLCK, 0, 0).unwrap();
    fixture.lock(second, F_WRLCK, 5, 5).unwrap();
    fixture.flock(whole, F_WRLCK).unwrap();
    fixture.restart(|_| other.lock(theirs, F_RDLCK, 5, 5).and(other.flock(theirs, F_RDLCK)).unwrap());
    assert_eq!(other.lock_kind_at(theirs, 0), F_UNLCK);
    other.close(theirs);
    fixture.restart(|_| ());
    for lost @ OpenFile { node, handle } in [first, second, whole] {
        let truncate = SetattrIn { valid: fattr::SIZE | fattr::FH, handle, ..SetattrIn::default() };
        assert_eq!(fixture.write(lost, 0, 0, "x"), Err(Errno::IO));
        assert_eq!(fixture.call(op::SETATTR, node, &[truncate.as_bytes()]), Err(Errno::IO));
        assert_eq!(fixture.call(op::GETATTR, node, &[[1, handle].as_bytes()]), Err(Errno::IO));
        fixture.close(lost);
    }
    assert_eq!(fixture.read(plain, 0).unwrap(), "text");
}

#[test]
fn a_damaged_or_foreign_state_is_refused() {
    let mut fixture = Fixture::new();
    fixture.open("file", O_RDWR);
    let saved = fixture.save();
    assert!(saved.starts_with(b"smolder-shares-2\n"));
    for offset in 0..saved.len() {
        let mut changed = saved.clone();
        changed[offset] ^= 1;
        for bad in [&changed, &saved[..offset]] {
            assert!(fixture.restore("/data", bad).unwrap_err().to_string().contains("damaged"));
        }
    }
    assert_eq!(
        fixture.restore("/else", &saved).unwrap_err().to_string(),
        "the saved state is for other mounts: it has /data, and now there are /else"
    );
}

/// The bytes here are those that release 0.1.0 saves for one open file with one record lock.
#[test]
fn the_released_format_is_restored_and_saved_again() {
    let state = with_checksum(&[
        b"smolder-shares-1\n",
        // The last node, the last handle, and the label.
        [7_u64, 3, 5].as_bytes(),
        b"/data",
        // A node: its ID, lookups and inode number, its device's index and its type, and its path.
        &[1],
        [7_u64, 2, 1234].as_bytes(),
        [0, libc::S_IFREG].as_bytes(),
        4_u64.as_bytes(),
        b"file",
        // A handle: its ID and its node, and then its flags, its flock, its error and padding.
        &[2],
        [3_u64, 7].as_bytes(),
        [O_RDWR, F_UNLCK, 0, 0].as_bytes(),
        // An owner: its node and its ID, a list of one handle, and a list of one range.
        &[3],
        [7_u64, 9, 1, 3, 1, 10, 19].as_bytes(),
        [F_WRLCK, 0].as_bytes(),
    ]);
    let mut fixture = Fixture::new();
    fixture.restore("/data", &state).unwrap();

    let file = OpenFile { node: 7, handle: 3 };
    assert_eq!(fixture.read(file, 0).unwrap(), "text");
    assert_eq!(fixture.inode(file.node), Ok(1234));
    assert_eq!(
        [9, 10, 19, 20].map(|byte| fixture.lock_kind_at(file, byte)),
        [F_UNLCK, F_WRLCK, F_WRLCK, F_UNLCK]
    );
    let records = &state[b"smolder-shares-1\n".len()..state.len() - 8];
    assert_eq!(records_of(&fixture.save()), records);
}
