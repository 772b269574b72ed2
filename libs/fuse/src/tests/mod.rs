//! The server alone, with no chroot around it, against a client that sends what no kernel would.

mod bounds;
mod restore;
mod session;

use std::fs::{self, File};
use std::os::unix::fs::{FileTypeExt, MetadataExt, symlink};
use std::path::Path;

use rustix::io::{Errno, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::server::Server;
use crate::wire::{Body, Create, EntryOut, MakeNode, Messages, Open, ROOT, Reply, Request, op};

/// A share with links that lead out of it, next to a secret.
struct Bench {
    folder: tempfile::TempDir,
    server: Server,
}

impl Bench {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        ["share/sub", "outside"].iter().for_each(|name| fs::create_dir_all(path(name)).unwrap());
        fs::write(path("outside/secret"), "classified").unwrap();
        fs::write(path("share/file"), "text").unwrap();
        symlink("../outside", path("share/out")).unwrap();
        symlink(path("outside/secret"), path("share/leak")).unwrap();
        symlink(path("outside/new"), path("share/dangling")).unwrap();
        std::env::set_current_dir("/proc/self/fd").unwrap();
        Self { server: Server::new(File::open(path("share")).unwrap().into()).unwrap(), folder }
    }

    fn ask(&mut self, opcode: u32, node: u64, parts: &[&[u8]]) -> Result<Vec<u8>> {
        let (request, mut output) = (Request { opcode, node, unique: 7, ..Request::default() }, Vec::new());
        self.server.handle(&[request.as_bytes(), &parts.concat()].concat(), &mut output).unwrap();
        let mut body = Body(&output);
        match body.take::<Reply>()? {
            Reply { error: 0, .. } => Ok(body.0.into()),
            Reply { error, .. } => Err(Errno::from_raw_os_error(-error)),
        }
    }

    fn node(&mut self, name: &str) -> u64 {
        EntryOut::read_from_bytes(&self.ask(op::LOOKUP, ROOT, &[name.as_bytes(), b"\0"]).unwrap())
            .unwrap()
            .node
    }

    /// Any change to an inode moves its ctime.
    fn outside(&self) -> Vec<(i64, i64, usize)> {
        let describe = |name| {
            let path = self.folder.path().join(name);
            let status = path.metadata().unwrap();
            (status.ctime(), status.ctime_nsec(), fs::read_dir(path).map_or(0, Iterator::count))
        };
        ["", "outside", "outside/secret"].map(describe).into()
    }
}

fn has_a_device(folder: &Path) -> bool {
    fs::read_dir(folder).unwrap().map(std::io::Result::unwrap).any(|entry| {
        let kind = entry.file_type().unwrap();
        kind.is_char_device() || kind.is_block_device() || (kind.is_dir() && has_a_device(&entry.path()))
    })
}

#[test]
fn each_way_out_of_the_share_is_an_error() {
    let mut bench = Bench::new();
    let (before, out, leak) = (bench.outside(), bench.node("out"), bench.node("leak"));
    let (open, create) = (Open { flags: 2, open_flags: 0 }, Create { flags: 0o301, ..Create::default() });
    let device = MakeNode { mode: 0o060_666, device: 0x800, ..MakeNode::default() };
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
        (op::RENAME2, ROOT, &[ROOT.as_bytes(), 4_u64.as_bytes(), b"file\0moved\0"], Errno::INVAL),
        (op::MKNOD, ROOT, &[device.as_bytes(), b"disk\0"], Errno::PERM),
        (op::READ, ROOT, &[&[1; 40]], Errno::BADF),
    ];
    for (case, (opcode, node, parts, error)) in cases.into_iter().enumerate() {
        assert_eq!(bench.ask(opcode, node, parts), Err(error), "case {case}");
    }
    assert_eq!(bench.outside(), before);
}

#[test]
fn the_servers_own_proc_cannot_be_entered() {
    let mut bench = Bench { server: Server::new(File::open("/").unwrap().into()).unwrap(), ..Bench::new() };
    assert_eq!(bench.ask(op::LOOKUP, ROOT, &[b"proc\0"]), Err(Errno::ACCESS));
}

#[test]
fn random_requests_touch_nothing_outside_and_read_nothing_there() {
    let names =
        ["..", ".", "", "out", "leak", "dangling", "sub", "file", "secret", "../outside/secret", "user.x"];
    let (mut random, mut successes) = (fastrand::Rng::with_seed(3), 0);
    for _ in 0..200 {
        let mut bench = Bench::new();
        let before = bench.outside();
        assert_eq!(["out", "leak", "dangling", "sub", "file"].map(|name| bench.node(name)), [2, 3, 4, 5, 6]);
        for _ in 0..500 {
            let mut body = Vec::new();
            for _ in 0..random.choice([0, 0, 1, 1, 2, 3, 5, 6, 11]).unwrap() {
                let numbers = [0, 1, random.u64(..8), random.u64(..0x1000), 0o020_666, u64::MAX];
                body.extend(random.choice(numbers).unwrap().to_ne_bytes());
            }
            for _ in 0..random.u8(..3) {
                body.extend(random.choice(names).unwrap().bytes().chain([0]));
            }
            if let Ok(reply) = bench.ask(random.u32(..50), random.u64(..9), &[&body]) {
                assert!(!reply.windows(10).any(|text| text == b"classified"));
                successes += 1;
            }
        }
        assert_eq!(bench.outside(), before);
        assert!(!has_a_device(bench.folder.path()));
    }
    assert!(successes > 5000, "too few requests were carried out to show anything: {successes}");
}

#[test]
fn an_impossible_length_ends_the_stream() {
    for length in [0_u32, 15, 1 << 20] {
        let mut messages = Messages::default();
        messages.space().extend(length.to_ne_bytes());
        assert!(messages.take().is_err());
    }
}
