//! A client tries to get past the gates and the limits.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, O_RDONLY, O_RDWR};
use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::Bench;
use crate::gates::{Access, Rule};
use crate::wire::{Open, ROOT, Transfer, op};

impl Bench {
    fn gate(&mut self, path: &str, access: Access) {
        self.server.gates.set(&Rule::encode(&[Rule { path: path.into(), access }]));
    }
}

#[test]
fn a_handle_cannot_pass_a_gate_under_another_nodes_number() {
    let mut bench = Bench::new();
    let (file, sub) = (bench.open("file", O_RDWR), bench.open("sub", O_RDONLY));
    bench.gate("file", Access::Deny);
    assert_eq!(bench.read(file, 0), Err(Errno::ACCESS));
    assert_eq!(bench.read((ROOT, file.1), 0), Err(Errno::BADF));
    assert_eq!(bench.write((ROOT, file.1), 0, 0, "lost"), Err(Errno::BADF));
    assert_eq!(bench.ask(op::FALLOCATE, ROOT, &[[file.1, 0, 99, 0].as_bytes()]), Err(Errno::BADF));
    assert_eq!(bench.lock((ROOT, file.1), F_RDLCK, 0, 0), Err(Errno::BADF));
    assert_eq!(bench.ask(op::RELEASE, ROOT, &[file.1.as_bytes()]), Err(Errno::BADF));
    bench.gate("sub", Access::Deny);
    let listing = Transfer { handle: sub.1, size: 512, ..Transfer::default() };
    assert_eq!(bench.ask(op::READDIR, ROOT, &[listing.as_bytes()]), Err(Errno::BADF));
    assert_eq!(bench.read(file, 0).unwrap(), "text");
}

#[test]
fn an_open_for_reading_clears_no_set_id_bit_behind_a_gate() {
    let mut bench = Bench::new();
    fs::set_permissions(bench.path("file"), fs::Permissions::from_mode(0o6755)).unwrap();
    let (node, clearing) = (bench.node("file"), Open { flags: 0, open_flags: 1 });
    bench.gate("file", Access::ReadOnly);
    assert_eq!(bench.ask(op::OPEN, node, &[clearing.as_bytes()]), Err(Errno::ACCESS));
    assert_eq!(bench.path("file").metadata().unwrap().mode(), 0o106_755);
}

#[test]
fn a_forged_state_cannot_move_a_node_from_under_its_handle() {
    let mut bench = Bench::new();
    let (node, _) = bench.open("file", O_RDWR);
    let mut state = bench.save();
    state.truncate(state.len() - 8);
    // One more record of that node, which says that it is the directory.
    state.extend(
        [&[1], [node, 1, 0].as_bytes(), [0, libc::S_IFDIR].as_bytes(), 3_u64.as_bytes(), b"sub"].concat(),
    );
    let fnv = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    state.extend(state.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_ne_bytes());
    let error = bench.restore("/data", &state).unwrap_err();
    assert_eq!(error.to_string(), "the saved state is damaged: a node is there twice");
}

#[test]
fn a_client_holds_65536_locked_ranges_and_can_always_give_one_up() {
    let mut bench = Bench::new();
    let fill = |n: u32| {
        fs::write(bench.path(&n.to_string()), "").unwrap();
        let file = bench.open(n.to_string(), O_RDWR);
        (0..512).for_each(|range| bench.lock(file, F_WRLCK, range * 4, range * 4 + 2).unwrap());
        file
    };
    let files: Vec<_> = (0..128).map(fill).collect();
    let file = bench.open("file", O_RDWR);
    bench.reboot(|_| ());
    assert_eq!(bench.lock(file, F_WRLCK, 0, 0), Err(Errno::NOLCK));
    assert_eq!(bench.lock(files[0], F_UNLCK, 1, 1), Err(Errno::NOLCK), "that would split one");
    assert_eq!([bench.locked(file, 0), bench.locked(files[0], 1)], [F_UNLCK, F_WRLCK]);

    bench.lock(files[0], F_UNLCK, 0, 2).unwrap();
    bench.lock(file, F_WRLCK, 0, 0).unwrap();
    bench.lock(file, F_WRLCK, 1, 1).expect("it only grows");
    assert_eq!(bench.lock(file, F_WRLCK, 4, 4), Err(Errno::NOLCK));
    bench.close(files[1]);
    (1..=512).for_each(|range| bench.lock(file, F_WRLCK, range * 4, range * 4).unwrap());
    assert_eq!(bench.lock(file, F_WRLCK, 9999, 9999), Err(Errno::NOLCK));
}
