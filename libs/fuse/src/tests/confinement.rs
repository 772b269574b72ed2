//! Tests in which a client sends what no kernel would, in order to reach files outside the share.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use rustix::io::Errno;
use zerocopy::IntoBytes;

use super::fixture::Fixture;
use crate::wire::{CreateIn, Messages, MknodIn, OpenIn, ROOT, op};

fn has_a_device(dir: &Path) -> bool {
    fs::read_dir(dir).unwrap().map(std::io::Result::unwrap).any(|entry| {
        let kind = entry.file_type().unwrap();
        let is_whiteout = entry.metadata().unwrap().rdev() == 0;
        (kind.is_char_device() && !is_whiteout)
            || kind.is_block_device()
            || (kind.is_dir() && has_a_device(&entry.path()))
    })
}

#[test]
fn each_way_out_of_the_share_is_an_error() {
    let mut fixture = Fixture::new();
    let before = fixture.describe_outside();
    let out = fixture.node("out");
    let leak = fixture.node("leak");
    let open = OpenIn { flags: libc::O_RDWR.cast_unsigned(), open_flags: 0 };
    let create_flags = libc::O_WRONLY | libc::O_CREAT | libc::O_EXCL;
    let create = CreateIn { flags: create_flags.cast_unsigned(), ..CreateIn::default() };
    let device = MknodIn { mode: 0o060_666, rdev: 0x800, ..MknodIn::default() };
    let cases: [(u32, u64, &[&[u8]], Errno); 13] = [
        (op::LOOKUP, ROOT, &[b"..\0"], Errno::INVAL),
        (op::LOOKUP, ROOT, &[b"out/secret\0"], Errno::INVAL),
        (op::LOOKUP, ROOT, &[b"unterminated"], Errno::INVAL),
        (op::LOOKUP, out, &[b"secret\0"], Errno::NOTDIR),
        (op::LOOKUP, 99, &[b"file\0"], Errno::STALE),
        (op::OPEN, leak, &[open.as_bytes()], Errno::PERM),
        (op::OPENDIR, out, &[&[0; 8]], Errno::PERM),
        (op::CREATE, ROOT, &[create.as_bytes(), b"dangling\0"], Errno::EXIST),
        (op::RENAME, ROOT, &[ROOT.as_bytes(), b"file\0../file\0"], Errno::INVAL),
        (op::RENAME, ROOT, &[out.as_bytes(), b"file\0file\0"], Errno::NOTDIR),
        (op::SETXATTR, ROOT, &[&[0; 8], b"user.smolder.trusted.overlay.opaque\0"], Errno::PERM),
        (op::MKNOD, ROOT, &[device.as_bytes(), b"disk\0"], Errno::PERM),
        (op::READ, ROOT, &[&[1; 40]], Errno::BADF),
    ];
    for (case, (opcode, node, parts, error)) in cases.into_iter().enumerate() {
        assert_eq!(fixture.call(opcode, node, parts), Err(error), "case {case}");
    }
    assert_eq!(fixture.describe_outside(), before);
}

#[test]
fn the_servers_own_proc_cannot_be_entered() {
    let mut fixture = Fixture::serving(Path::new("/"));
    assert_eq!(fixture.call(op::LOOKUP, ROOT, &[b"proc\0"]), Err(Errno::ACCESS));
}

#[test]
fn random_requests_touch_nothing_outside_and_read_nothing_there() {
    let names =
        ["..", ".", "", "out", "leak", "dangling", "sub", "file", "secret", "../outside/secret", "user.x"];
    let mut random = fastrand::Rng::with_seed(3);
    let mut successes = 0;
    for _ in 0..200 {
        let mut fixture = Fixture::new();
        let before = fixture.describe_outside();
        assert_eq!(
            ["out", "leak", "dangling", "sub", "file"].map(|name| fixture.node(name)),
            [2, 3, 4, 5, 6]
        );
        for _ in 0..500 {
            let mut body = Vec::new();
            for _ in 0..random.choice([0, 0, 1, 1, 2, 3, 5, 6, 11]).unwrap() {
                let numbers = [0, 1, random.u64(..8), random.u64(..0x1000), 0o020_666, u64::MAX];
                body.extend(random.choice(numbers).unwrap().to_ne_bytes());
            }
            for _ in 0..random.u8(..3) {
                body.extend(random.choice(names).unwrap().bytes().chain([0]));
            }
            if let Ok(reply) = fixture.call(random.u32(..50), random.u64(..9), &[&body]) {
                assert!(!reply.windows(10).any(|text| text == b"classified"));
                successes += 1;
            }
        }
        assert_eq!(fixture.describe_outside(), before);
        assert!(!has_a_device(fixture.temp_dir()));
    }
    assert!(successes > 5000, "too few requests were carried out to show anything: {successes}");
}

#[test]
fn an_impossible_length_ends_the_stream() {
    for length in [0_u32, 15, 1 << 20] {
        let mut messages = Messages::default();
        messages.receive_buffer().extend(length.to_ne_bytes());
        assert!(messages.take().is_err());
    }
}
