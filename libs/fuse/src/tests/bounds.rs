//! Tests in which a client tries to get past the gates and the limit on locks.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_RDONLY, O_RDWR};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::fixture::{Fixture, OpenFile, records_of, with_checksum};
use crate::gates::Access;
use crate::wire::{OpenIn, ROOT, ReadWriteIn, flag, op};

#[test]
fn a_handle_cannot_pass_a_gate_under_another_nodes_id() {
    let mut fixture = Fixture::new();
    let file = fixture.open("file", O_RDWR);
    let sub = fixture.open("sub", O_RDONLY);
    let under_root = OpenFile { node: ROOT, ..file };
    fixture.set_rule("file", Access::Deny);
    assert_eq!(fixture.read(file, 0), Err(Errno::ACCESS));
    assert_eq!(fixture.read(under_root, 0), Err(Errno::BADF));
    assert_eq!(fixture.write(under_root, 0, 0, "lost"), Err(Errno::BADF));
    assert_eq!(fixture.call(op::FALLOCATE, ROOT, &[[file.handle, 0, 99, 0].as_bytes()]), Err(Errno::BADF));
    assert_eq!(fixture.lock(under_root, F_RDLCK, 0, 0), Err(Errno::BADF));
    assert_eq!(fixture.call(op::RELEASE, ROOT, &[file.handle.as_bytes()]), Err(Errno::BADF));
    fixture.set_rule("sub", Access::Deny);
    let listing = ReadWriteIn { handle: sub.handle, size: 512, ..ReadWriteIn::default() };
    assert_eq!(fixture.call(op::READDIR, ROOT, &[listing.as_bytes()]), Err(Errno::BADF));
    assert_eq!(fixture.read(file, 0).unwrap(), "text");
}

#[test]
fn an_open_for_reading_clears_no_set_id_bit_behind_a_gate() {
    let mut fixture = Fixture::new();
    fs::set_permissions(fixture.path("file"), fs::Permissions::from_mode(0o6755)).unwrap();
    let node = fixture.node("file");
    let clearing = OpenIn { flags: 0, open_flags: flag::OPEN_KILL_SUIDGID };
    fixture.set_rule("file", Access::ReadOnly);
    assert_eq!(fixture.call(op::OPEN, node, &[clearing.as_bytes()]), Err(Errno::ACCESS));
    assert_eq!(fixture.path("file").metadata().unwrap().mode(), 0o106_755);
}

#[test]
fn a_forged_state_cannot_move_a_node_from_under_its_handle() {
    let mut fixture = Fixture::new();
    let node = fixture.open("file", O_RDWR).node;
    let saved = fixture.save();
    let state = with_checksum(&[
        b"smolder-shares-1\n",
        records_of(&saved),
        // This is a second record of the node, which says that the node is the directory `sub`.
        &[1],
        [node, 1, 0].as_bytes(),
        [0, libc::S_IFDIR].as_bytes(),
        3_u64.as_bytes(),
        b"sub",
    ]);
    let error = fixture.restore("/data", &state).unwrap_err();
    assert_eq!(error.to_string(), "the saved state is damaged: a node is there twice");
}

#[test]
fn a_client_holds_65536_locked_ranges_and_can_always_give_one_up() {
    let mut fixture = Fixture::new();
    let fill = |index: u32| {
        fs::write(fixture.path(&index.to_string()), "").unwrap();
        let file = fixture.open(index.to_string(), O_RDWR);
        (0..512).for_each(|range| fixture.lock(file, F_WRLCK, range * 4, range * 4 + 2).unwrap());
        file
    };
    let files: Vec<_> = (0..128).map(fill).collect();
    let file = fixture.open("file", O_RDWR);
    fixture.restart(|_| ());
    assert_eq!(fixture.lock(file, F_WRLCK, 0, 0), Err(Errno::NOLCK));
    assert_eq!(fixture.lock(files[0], F_UNLCK, 1, 1), Err(Errno::NOLCK), "that would split a range");
    assert_eq!([fixture.lock_kind_at(file, 0), fixture.lock_kind_at(files[0], 1)], [F_UNLCK, F_WRLCK]);

    fixture.lock(files[0], F_UNLCK, 0, 2).unwrap();
    fixture.lock(file, F_WRLCK, 0, 0).unwrap();
    fixture.lock(file, F_WRLCK, 1, 1).expect("that only extends a range");
    assert_eq!(fixture.lock(file, F_WRLCK, 4, 4), Err(Errno::NOLCK));
    fixture.close(files[1]);
    (1..=512).for_each(|range| fixture.lock(file, F_WRLCK, range * 4, range * 4).unwrap());
    assert_eq!(fixture.lock(file, F_WRLCK, 9999, 9999), Err(Errno::NOLCK));
}
