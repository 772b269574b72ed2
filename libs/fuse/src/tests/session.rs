//! Tests of control messages to a running server.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::fixture::{Fixture, OpenFile};
use crate::Session;
use crate::control::{self, ControlSocket, Kind};
use crate::wire::{MAX_DATA_BYTES, ROOT, ReadWriteIn, Reply, Request, op};

/// Encodes a whole request.
fn request(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<Request>() + body.len()).try_into().unwrap();
    [Request { length, opcode, node, ..Request::default() }.as_bytes(), body].concat()
}

#[test]
fn a_save_finishes_the_requests_while_no_reply_is_read_and_loses_none() {
    let mut fixture = Fixture::new();
    fs::write(fixture.path("file"), vec![b'x'; MAX_DATA_BYTES]).unwrap();
    let (mut client, socket) = UnixStream::pair().unwrap();
    let (owner, control) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let [socket, control] = [socket, control].map(|socket| File::from(OwnedFd::from(socket)));
    let session = Session::new(File::open(fixture.path("")).unwrap().into(), "/data".into()).unwrap();
    let server =
        std::thread::spawn(move || session.serve(&socket, &socket, Some(ControlSocket::new(control))));

    let open = request(op::OPEN, 2, &[0; 8]);
    let read =
        request(op::READ, 2, ReadWriteIn { handle: 1, size: u32::MAX, ..ReadWriteIn::default() }.as_bytes());
    // These requests, and the replies to the reads, are each more than the socket holds.
    let forgets = request(op::FORGET, 99, &[1; 8]).repeat(20_000);
    let release = request(op::RELEASE, 2, 1_u64.as_bytes());
    let requests =
        [request(op::LOOKUP, ROOT, b"file\0"), open.clone(), read.repeat(12), forgets, open, release];
    client.write_all(&requests.concat()).unwrap();

    let path = fixture.temp_dir().join("state");
    let mut answers = BufReader::new(&owner).lines();
    fs::write(&path, [0; 4096]).unwrap();
    // The first save fails, because its file is open only for reading.
    control::send(&owner, Kind::Save, 1, Some(&File::open(&path).unwrap())).unwrap();
    control::send(&owner, Kind::Save, 2, Some(&File::options().write(true).open(&path).unwrap())).unwrap();
    let [failed, done] = [(); 2].map(|()| answers.next().unwrap().unwrap());
    assert!(matches!(control::parse_answer(&failed, 1), Some(Err(_))));
    assert_eq!((control::parse_answer(&failed, 2), control::parse_answer(&done, 2)), (None, Some(Ok(()))));

    for _ in 0..16 {
        let mut reply = Reply::new_zeroed();
        client.read_exact(reply.as_mut_bytes()).unwrap();
        assert_eq!(reply.error, 0);
        client.read_exact(&mut vec![0; reply.length as usize - size_of::<Reply>()]).unwrap();
    }
    drop(client);
    server.join().unwrap().unwrap();

    fixture.restore("/data", &fs::read(path).unwrap()).unwrap();
    assert_eq!(fixture.read(OpenFile { node: 2, handle: 1 }, 0), Err(Errno::BADF));
    assert_eq!(fixture.read(OpenFile { node: 2, handle: 2 }, 0), Ok("x".repeat(100)));
}
