//! Tests of control messages to a running server.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread::JoinHandle;

use rustix::io::Errno;
use zerocopy::{FromZeros, IntoBytes};

use super::fixture::{Fixture, OpenFile};
use crate::Session;
use crate::control::{self, ControlSocket, Kind};
use crate::notice::Notice;
use crate::wire::{MAX_DATA_BYTES, ROOT, ReadWriteIn, Reply, Request, op};

/// Encodes a whole request.
fn request(opcode: u32, node: u64, body: &[u8]) -> Vec<u8> {
    let length = (size_of::<Request>() + body.len()).try_into().unwrap();
    [Request { length, opcode, node, ..Request::default() }.as_bytes(), body].concat()
}

/// Returns a stream and its other end, which does not block.
fn stream() -> (UnixStream, File) {
    let (client, server) = UnixStream::pair().unwrap();
    server.set_nonblocking(true).unwrap();
    (client, OwnedFd::from(server).into())
}

/// Starts a server, and returns its main stream, its control socket and its thread.
fn serve(fixture: &Fixture) -> (UnixStream, UnixStream, JoinHandle<io::Result<()>>) {
    let (client, socket) = stream();
    let (owner, control) = UnixStream::pair().unwrap();
    let control = ControlSocket::new(OwnedFd::from(control).into());
    let session = Session::new(File::open(fixture.path("")).unwrap().into(), "/data".into()).unwrap();
    (client, owner, std::thread::spawn(move || session.serve(&socket, &socket, Some(control))))
}

/// Reads one message. Returns the kind of a notice, the negated error of a reply, or 0.
fn read_kind(mut stream: &UnixStream) -> i32 {
    let mut reply = Reply::new_zeroed();
    stream.read_exact(reply.as_mut_bytes()).unwrap();
    stream.read_exact(&mut vec![0; reply.length as usize - size_of::<Reply>()]).unwrap();
    reply.error
}

#[test]
fn each_reply_comes_on_the_stream_of_its_request_across_switches() {
    let fixture = Fixture::new();
    fs::write(fixture.path("file"), vec![b'x'; MAX_DATA_BYTES]).unwrap();
    let (mut main, owner, server) = serve(&fixture);
    main.write_all(&[request(op::LOOKUP, ROOT, b"file\0"), request(op::OPEN, 2, &[0; 8])].concat()).unwrap();
    assert_eq!([read_kind(&main), read_kind(&main)], [0, 0]);
    let mut switched = Vec::new();
    Notice::Switched.encode(&mut switched);
    let read = ReadWriteIn { handle: 1, size: u32::MAX, ..ReadWriteIn::default() };
    // The replies are more than a socket holds, so each switch finds some of them unsent.
    let reads_and_switch =
        [request(op::READ, 2, read.as_bytes()).repeat(4), request(op::SWITCH, 0, &[])].concat();

    for _ in 0..2 {
        let (mut direct, for_server) = stream();
        control::send(&owner, Kind::AddDirect, Some(&for_server)).unwrap();
        drop(for_server);
        direct.read_exact(&mut [0]).unwrap();
        main.write_all(&reads_and_switch).unwrap();
        direct.write_all(&reads_and_switch).unwrap();
        for mut stream in [&main, &direct] {
            assert_eq!([(); 4].map(|()| read_kind(stream)), [0; 4]);
            let mut last = vec![0; switched.len()];
            stream.read_exact(&mut last).unwrap();
            assert_eq!(last, switched);
        }
        main.write_all(&request(op::LOOKUP, ROOT, b"absent\0")).unwrap();
        assert_eq!(read_kind(&main), -libc::ENOENT);
        assert_eq!(direct.read(&mut [0]).unwrap(), 0);
    }
    main.write_all(&request(op::SWITCH, 0, &[])).unwrap();
    assert!(server.join().unwrap().is_err(), "there is no stream to switch to");
}

#[test]
fn a_save_finishes_the_requests_while_no_reply_is_read_and_loses_none() {
    let mut fixture = Fixture::new();
    fs::write(fixture.path("file"), vec![b'x'; MAX_DATA_BYTES]).unwrap();
    let (mut client, owner, server) = serve(&fixture);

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
    control::send(&owner, Kind::Save { max_data_bytes: u64::MAX }, Some(&File::open(&path).unwrap()))
        .unwrap();
    control::send(
        &owner,
        Kind::Save { max_data_bytes: u64::MAX },
        Some(&File::options().write(true).open(&path).unwrap()),
    )
    .unwrap();
    let [failed, done] = [(); 2].map(|()| answers.next().unwrap().unwrap());
    assert!(failed.contains("os error") && done.is_empty(), "{failed:?}, {done:?}");

    for _ in 0..16 {
        assert_eq!(read_kind(&client), 0);
    }
    drop(client);
    server.join().unwrap().unwrap();

    fixture.restore("/data", &fs::read(path).unwrap()).unwrap();
    assert_eq!(fixture.read(OpenFile { node: 2, handle: 1 }, 0), Err(Errno::BADF));
    assert_eq!(fixture.read(OpenFile { node: 2, handle: 2 }, 0), Ok("x".repeat(100)));
}
