//! A client of a file server that runs on another thread. It checks every reply, and is the server's owner too.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use smolder_fuse::Session;
use smolder_fuse::client::{answered_request, switch_request};
use smolder_fuse::control::{self, Caller, ControlSocket, Kind};
use smolder_fuse::gates::Rule;
use smolder_fuse::wire::{MAX_MESSAGE_BYTES, ReadWriteIn, Reply, Request, op};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::tree::{self, SECRET};
use crate::recipe::patch;

/// The kind of the notice that ends the server's messages on a stream.
const SWITCHED: i32 = 8;

pub struct Client {
    socket: BufReader<UnixStream>,
    /// The first stream, while `socket` is a direct connection.
    main_stream: Option<BufReader<UnixStream>>,
    control: BufReader<UnixStream>,
    server: JoinHandle<()>,
    /// The ID of the last request.
    last_unique: u64,
    /// The opcode of each request that has had no reply yet, by the request's ID.
    unanswered: HashMap<u64, u32>,
    /// The number of the event that the next requests claim to replay, or 0.
    pub replayed_event: u32,
}

/// Returns a connected pair of sockets: the client's end and the server's.
fn socket_pair() -> (BufReader<UnixStream>, File) {
    let (client, server) = UnixStream::pair().unwrap();
    (BufReader::new(client), OwnedFd::from(server).into())
}

fn memory_file(bytes: &[u8]) -> File {
    let file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// Overwrites a part of a saved state's records, and repairs their checksum. `forgery` is a 16-bit offset and the bytes.
fn forge(state: &mut [u8], forgery: &[u8]) {
    let Ok((offset, bytes)) = u16::read_from_prefix(forgery) else { return };
    let layout = &state[b"smolder-shares-2\n".len()..];
    let ([start, length], _) = <[usize; 2]>::read_from_prefix(layout).unwrap();
    let (contents, checksum) = state[start..][..length].split_last_chunk_mut().unwrap();
    patch(contents, offset.into(), bytes);
    let fnv = |sum: u64, &byte: &u8| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    *checksum = contents.iter().fold(0xcbf2_9ce4_8422_2325, fnv).to_ne_bytes();
}

impl Client {
    /// Starts a new server of the share, and connects to it.
    pub fn start() -> Self {
        Self::connect(Session::new(tree::open_share(), String::new()).unwrap())
    }

    /// Stops the server, and has a new one restore its state after `forgery` has been applied to that, as an
    /// import could have it. Returns `None` if the state was forged and is refused.
    pub fn restart(mut self, forgery: &[u8]) -> Option<Self> {
        self.leave_direct_connection();
        let mut file = memory_file(b"");
        self.send_control_message(Kind::Save { max_data_bytes: u64::MAX }, &file);
        self.stop();

        let mut state = Vec::new();
        file.rewind().unwrap();
        file.read_to_end(&mut state).unwrap();
        forge(&mut state, forgery);
        let restored = Session::restore(
            tree::open_share(),
            String::new(),
            memory_file(&state),
            &[],
            smolder_fuse::WhenFull::Fail,
            None,
        );
        assert!(restored.is_ok() || forgery.len() > 2, "a server's own state is refused");
        let mut client = Self::connect(restored.ok()?);
        client.set_rules();
        Some(client)
    }

    /// Ends the stream, and waits for the server to end.
    pub fn stop(mut self) {
        self.leave_direct_connection();
        self.socket.get_ref().shutdown(Shutdown::Write).unwrap();
        self.server.join().unwrap();
    }

    pub fn set_rules(&mut self) {
        self.send_control_message(Kind::SetRules, &memory_file(&Rule::encode(&tree::rules())));
    }

    /// Moves to a new direct connection, or back from it.
    pub fn switch(&mut self) {
        let next = self.main_stream.take();
        let is_leaving = next.is_some();
        let next = next.unwrap_or_else(|| {
            let (mut direct, for_server) = socket_pair();
            rustix::io::ioctl_fionbio(&for_server, true).unwrap();
            self.send_control_message(Kind::AddDirect, &for_server);
            direct.read_exact(&mut [0]).unwrap();
            direct
        });
        self.socket.get_ref().write_all(&switch_request()).unwrap();
        loop {
            let (reply, body) = self.read_reply();
            if reply.error == SWITCHED {
                break;
            }
            self.unanswered.remove(&answered_request(&[reply.as_bytes(), &body].concat()).unwrap());
        }
        let left = std::mem::replace(&mut self.socket, next);
        self.main_stream = (!is_leaving).then_some(left);
    }

    fn leave_direct_connection(&mut self) {
        if self.main_stream.is_some() {
            self.switch();
        }
    }

    /// Asks the server to connect a new socket to a node, and returns whether it has.
    pub fn connect_socket(&mut self, node: u64, user: u32) -> bool {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::NONBLOCK, None).unwrap();
        self.exchange(Kind::Connect(Caller { node, uid: user, gid: user }), &socket.into()) == "\n"
    }

    /// Sends a request, and returns the body of its reply, or `None` for an error. A request that has no
    /// reply, or none yet, gives an empty body.
    pub fn call(&mut self, opcode: u32, node: u64, user: i32, body: &[u8]) -> Option<Vec<u8>> {
        self.last_unique += 1;
        let unique = self.last_unique;
        let length = (size_of::<Request>() + body.len()).try_into().unwrap();
        let id = user.cast_unsigned();
        let replayed_event = self.replayed_event;
        let request = Request { length, opcode, unique, node, uid: id, gid: id, pid: 0, replayed_event };
        if !matches!(opcode, op::FORGET | op::BATCH_FORGET | op::INTERRUPT | op::ENABLE_CACHE) {
            self.unanswered.insert(unique, opcode);
        }
        // The marker is a request with the ID 0 and no valid opcode. Its refusal shows that the server has
        // finished with the real request.
        let marker = Request { length: size_of::<Request>().try_into().unwrap(), ..Request::default() };
        self.socket.get_ref().write_all(&[request.as_bytes(), body, marker.as_bytes()].concat()).unwrap();

        let mut result = Some(Vec::new());
        loop {
            let (mut reply, body) = self.read_reply();
            // A notice about a socket carries the reply.
            reply.unique = answered_request(&[reply.as_bytes(), &body].concat()).unwrap();
            let is_notice = reply.error > 0 && reply.unique == 0;
            if is_notice {
                continue;
            }
            if reply.unique == marker.unique {
                assert!(
                    self.unanswered.values().all(|&opcode| opcode == op::SETLKW),
                    "a request has no reply"
                );
                return result;
            }
            assert!(self.unanswered.remove(&reply.unique).is_some(), "a reply has no request");
            if reply.unique == unique {
                result = (reply.error >= 0).then_some(body);
            }
        }
    }

    /// Sends a request, and returns whether it was accepted. The data of a write must read back.
    pub fn call_and_check(&mut self, opcode: u32, node: u64, user: i32, body: &[u8]) -> bool {
        let Some(reply) = self.call(opcode, node, user, body) else { return false };
        if opcode == op::WRITE {
            let (write, data) = ReadWriteIn::read_from_prefix(body).unwrap();
            let (size, _) = u32::read_from_prefix(&reply).unwrap();
            let read = self.call(op::READ, node, 0, ReadWriteIn { size, ..write }.as_bytes());
            let appends = write.flags.cast_signed() & libc::O_APPEND != 0;
            assert!(appends || read.is_none_or(|read| read == data[..size as usize]), "a write is lost");
        }
        true
    }

    fn connect(session: Session) -> Self {
        let (socket, server_socket) = socket_pair();
        let (control, server_control) = socket_pair();
        let server = thread::spawn(move || {
            session.serve(&server_socket, &server_socket, Some(ControlSocket::new(server_control))).unwrap();
        });
        Self {
            socket,
            main_stream: None,
            control,
            server,
            last_unique: 0,
            unanswered: HashMap::new(),
            replayed_event: 0,
        }
    }

    /// Reads one reply or notice, and checks that it is well formed and holds no secret.
    fn read_reply(&mut self) -> (Reply, Vec<u8>) {
        let mut reply = Reply::new_zeroed();
        self.socket.read_exact(reply.as_mut_bytes()).unwrap();
        assert!(reply.length as usize <= MAX_MESSAGE_BYTES && (-511..=9).contains(&reply.error));
        let mut body = vec![0; reply.length as usize - size_of::<Reply>()];
        self.socket.read_exact(&mut body).unwrap();
        assert!(!body.windows(SECRET.len()).any(|bytes| bytes == SECRET), "a secret was read");
        (reply, body)
    }

    /// Sends a control message, which must succeed.
    fn send_control_message(&mut self, kind: Kind, file: &File) {
        assert_eq!(self.exchange(kind, file), "\n");
    }

    /// Sends a control message, and returns the line that answers it.
    fn exchange(&mut self, kind: Kind, file: &File) -> String {
        control::send(self.control.get_ref(), kind, Some(file)).unwrap();
        let mut line = String::new();
        self.control.read_line(&mut line).unwrap();
        line
    }
}
