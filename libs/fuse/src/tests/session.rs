//! Orders to save, given to a running server.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::Bench;
use crate::Session;
use crate::orders::{self, ControlSocket, Kind};
use crate::wire::{MAX_DATA_BYTES, ROOT, Reply, Request, Transfer, op};

fn request(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<Request>() + body.len()).try_into().unwrap();
    [Request { length, opcode, node, ..Request::default() }.as_bytes(), body].concat()
}

#[test]
fn a_save_finishes_the_requests_while_no_reply_is_read_and_loses_none() {
    let mut bench = Bench::new();
    fs::write(bench.path("file"), vec![b'x'; MAX_DATA_BYTES]).unwrap();
    let (mut client, socket) = UnixStream::pair().unwrap();
    let (owner, control) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let [socket, control] = [socket, control].map(|socket| File::from(OwnedFd::from(socket)));
    let session = Session::new(File::open(bench.path("")).unwrap().into(), "/data".into()).unwrap();
    let server =
        std::thread::spawn(move || session.serve(&socket, &socket, Some(ControlSocket::new(control))));

    let open = request(op::OPEN, 2, &[0; 8]);
    let read = request(op::READ, 2, Transfer { handle: 1, size: u32::MAX, ..Transfer::default() }.as_bytes());
    // More than the socket holds, each way.
    let forgets = request(op::FORGET, 99, &[1; 8]).repeat(20_000);
    let release = request(op::RELEASE, 2, 1_u64.as_bytes());
    let requests =
        [request(op::LOOKUP, ROOT, b"file\0"), open.clone(), read.repeat(12), forgets, open, release];
    client.write_all(&requests.concat()).unwrap();

    let (path, mut answers) = (bench.folder.path().join("state"), BufReader::new(&owner).lines());
    fs::write(&path, [0; 4096]).unwrap();
    orders::send(&owner, Kind::Save, 1, Some(&File::open(&path).unwrap())).unwrap();
    orders::send(&owner, Kind::Save, 2, Some(&File::options().write(true).open(&path).unwrap())).unwrap();
    let [failed, done] = [(); 2].map(|()| answers.next().unwrap().unwrap());
    assert!(matches!(orders::outcome(&failed, 1), Some(Err(_))));
    assert_eq!((orders::outcome(&failed, 2), orders::outcome(&done, 2)), (None, Some(Ok(()))));

    for _ in 0..16 {
        let mut reply = Reply::new_zeroed();
        client.read_exact(reply.as_mut_bytes()).unwrap();
        assert_eq!(reply.error, 0);
        client.read_exact(&mut vec![0; reply.length as usize - size_of::<Reply>()]).unwrap();
    }
    drop(client);
    server.join().unwrap().unwrap();

    bench.restore("/data", &fs::read(path).unwrap()).unwrap();
    assert_eq!((bench.read((2, 1), 0), bench.read((2, 2), 0)), (Err(Errno::BADF), Ok("x".repeat(100))));
}
