//! Tests the link against a scripted peer, for what a real agent never does and what timing rarely shows.

use std::time::Duration;

use smolder_proto::{
    Credit, Data, EXIT_RESERVE, Exited, Frames, OutOfMemory, Quiesce, Reply, Stream, ToGuest, WINDOW, reply,
    request, to_guest, to_host,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::net::UnixStream;

use super::*;
use crate::activity::Activity;

/// The guest's end of a connection.
pub struct Peer(Connection);

impl Peer {
    /// Attaches a new connection to `agent`, which leaves the link quiesced.
    pub fn connect(agent: &AgentClient) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        agent.attach(Connection {
            socket: ours,
            frames: Frames::default(),
            version: smolder_proto::VERSION,
            vmm_pid: 0,
        });
        Self(Connection {
            socket: theirs,
            frames: Frames::default(),
            version: smolder_proto::VERSION,
            vmm_pid: 0,
        })
    }

    fn attach(agent: &AgentClient) -> Self {
        let peer = Self::connect(agent);
        agent.thaw().unwrap();
        peer
    }

    /// Sends a message. A closed connection is ignored.
    pub async fn send(&mut self, kind: to_host::Kind) {
        let mut bytes = Vec::new();
        smolder_proto::encode(&smolder_proto::ToHost { kind: Some(kind) }, &mut bytes).unwrap();
        let _ = self.0.socket.write_all(&bytes).await;
    }

    async fn write(&mut self, process: u32, offset: u64, bytes: &[u8]) {
        self.send(to_host::Kind::Data(Data {
            process,
            stream: Stream::Stdout.into(),
            offset,
            bytes: bytes.into(),
        }))
        .await;
    }

    /// Returns `None` once the host has closed the connection.
    pub async fn receive(&mut self) -> Option<to_guest::Kind> {
        loop {
            if let Some(message) = self.0.frames.take::<ToGuest>().unwrap() {
                return message.kind;
            }
            self.0.socket.read_buf(self.0.frames.receive_buffer()).await.ok().filter(|&length| length > 0)?;
        }
    }
}

fn new_link() -> (AgentClient, AgentEvents) {
    AgentClient::new(Duration::from_secs(60), Activity::default())
}

fn open(agent: &AgentClient, process: u32) -> (Streams, DuplexStream) {
    let (sink, client) = duplex(4096);
    (agent.open_streams(process, vec![(Stream::Stdout, Box::new(sink))]), client)
}

#[tokio::test]
async fn echoed_input_survives_cuts_at_any_point() {
    let mut random = fastrand::Rng::with_seed(6);
    let input: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(6 << 20).collect();
    let (agent, _events) = new_link();
    let (mut streams, mut client) = open(&agent, 1);
    streams.feed(std::io::Cursor::new(input.clone()));
    let reader = tokio::spawn(async move {
        let mut output = Vec::new();
        client.read_to_end(&mut output).await.map(|_| output)
    });

    let mut peer = Peer::attach(&agent);
    let (mut queue, mut received, mut sent, mut limit) = (std::collections::VecDeque::new(), 0, 0, WINDOW);
    let (mut ended, mut quiescing, mut cuts) = (false, false, 0);
    while !(ended && queue.is_empty()) {
        if !quiescing && random.u8(..6) == 0 {
            agent.send(request::Kind::Quiesce(Quiesce::default()));
            quiescing = true;
        }
        match peer.receive().await.unwrap() {
            to_guest::Kind::Data(data) => {
                assert_eq!(data.offset, received);
                assert!(received < sent + WINDOW, "input ran past its credit");
                (received, ended) = (received + data.bytes.len() as u64, data.bytes.is_empty());
                queue.push_back(data.bytes);
            }
            to_guest::Kind::Credit(credit) => limit = credit.delivered + WINDOW,
            to_guest::Kind::Request(request) if matches!(request.kind, Some(request::Kind::Quiesce(_))) => {
                // As the sandbox does, cut the connection only after the reply to a call that follows all the output.
                let answer = async {
                    let to_guest::Kind::Request(call) = peer.receive().await.unwrap() else {
                        panic!("traffic after Quiesce")
                    };
                    let result = Some(reply::Result::Response(Box::default()));
                    peer.send(to_host::Kind::Reply(Reply { id: call.id, result })).await;
                };
                tokio::join!(agent.quiesce(&[]), answer).0.unwrap();
                (peer, quiescing, cuts) = (Peer::attach(&agent), false, cuts + 1);
            }
            to_guest::Kind::Request(_) => {}
        }
        while let Some(bytes) = queue.pop_front_if(|bytes| sent + bytes.len() as u64 <= limit) {
            peer.write(1, sent, &bytes).await;
            sent += bytes.len() as u64;
            peer.send(to_host::Kind::Credit(Credit {
                is_closed: false,
                process: 1,
                stream: Stream::Stdin.into(),
                delivered: sent,
            }))
            .await;
        }
    }
    assert!(reader.await.unwrap().unwrap() == input);
    assert!(cuts > 20, "{cuts}");
}

#[tokio::test]
async fn a_stream_that_nobody_reads_holds_up_no_other_and_cannot_grow_without_bound() {
    let (agent, mut events) = new_link();
    let ((_stuck, _unread), (_flowing, mut client)) = (open(&agent, 1), open(&agent, 2));
    let mut peer = Peer::attach(&agent);
    let max_bytes = WINDOW + EXIT_RESERVE;
    peer.write(1, 0, &vec![1; max_bytes.try_into().unwrap()]).await;
    peer.write(2, 0, b"x").await;
    assert_eq!(client.read_u8().await.unwrap(), b'x');

    // This is one byte more than the client's own buffer has taken.
    peer.write(1, max_bytes, &[1; 4097]).await;
    assert_eq!(
        events.next().await,
        AgentEvent::Disconnected("the guest sent more output than it had credit for".into())
    );
}

#[tokio::test]
async fn a_gap_or_a_repeat_breaks_the_link() {
    for offset in [2, 4] {
        let (agent, mut events) = new_link();
        let _process = open(&agent, 1);
        let mut peer = Peer::attach(&agent);
        peer.write(1, 0, b"abc").await;
        peer.write(1, offset, b"d").await;
        assert_eq!(
            events.next().await,
            AgentEvent::Disconnected(format!("the guest's output jumped from byte 3 to {offset}"))
        );
    }
}

#[tokio::test]
async fn a_flood_of_events_comes_out_as_one_of_each() {
    let (agent, mut events) = new_link();
    let _process = open(&agent, 1);
    let mut peer = Peer::attach(&agent);
    for process in (0..3).cycle().take(300) {
        peer.send(to_host::Kind::OutOfMemory(OutOfMemory { container: 2 })).await;
        peer.send(to_host::Kind::Exited(Exited { process, status: 137 })).await;
    }
    peer.0.socket.write_all(&[0xff; 4]).await.unwrap();
    // The link closes its end once it has read all that.
    peer.0.socket.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(events.next().await, AgentEvent::OutOfMemory { containers: 4 });
    let rest = [events.next().await, events.next().await];
    assert!(rest.contains(&AgentEvent::Exited { process: 1, status: 137 }), "{rest:?}");
    assert!(
        rest.iter().any(
            |event| matches!(event, AgentEvent::Disconnected(fault) if fault.contains("over the limit"))
        )
    );
}

#[tokio::test]
async fn an_exit_waits_for_a_slow_reader_unless_it_was_a_kill() {
    let (agent, mut events) = new_link();
    let ((_exits, mut client), (_killed, _unread)) = (open(&agent, 1), open(&agent, 2));
    let mut peer = Peer::attach(&agent);
    for (process, status) in [(1, 0), (2, 137)] {
        peer.write(process, 0, &vec![1; 200_000]).await;
        peer.send(to_host::Kind::Exited(Exited { process, status })).await;
    }
    assert_eq!(events.next().await, AgentEvent::Exited { process: 2, status: 137 });
    client.read_exact(&mut vec![0; 150_000]).await.unwrap();
    assert_eq!(events.next().await, AgentEvent::Exited { process: 1, status: 0 });
}

#[tokio::test]
async fn events_of_a_replaced_guest_are_discarded() {
    let (agent, mut events) = new_link();
    let _processes = [open(&agent, 1), open(&agent, 2)];
    let mut old_guest = Peer::attach(&agent);
    old_guest.send(to_host::Kind::Exited(Exited { process: 2, status: 3 })).await;
    old_guest.0.socket.write_all(&[0xff; 4]).await.unwrap();
    old_guest.0.socket.read_to_end(&mut Vec::new()).await.unwrap();

    assert!(agent.detach(vec![1]).await.is_some());
    let mut new_guest = Peer::attach(&agent);
    new_guest.send(to_host::Kind::Exited(Exited { process: 1, status: 4 })).await;
    assert_eq!(events.next().await, AgentEvent::Exited { process: 1, status: 4 });
}

#[tokio::test]
async fn a_guest_whose_init_process_has_exited_is_not_replaced() {
    let (agent, mut events) = new_link();
    let _init = open(&agent, 1);
    let mut peer = Peer::attach(&agent);
    peer.send(to_host::Kind::Exited(Exited { process: 1, status: 3 })).await;
    // The reply follows the exit, so the link has seen the exit when the call returns.
    let answer = async {
        while let Some(to_guest::Kind::Request(request)) = peer.receive().await {
            if let Some(request::Kind::ReadLog(_)) = request.kind {
                let result = Some(reply::Result::Response(Box::default()));
                return peer.send(to_host::Kind::Reply(Reply { id: request.id, result })).await;
            }
        }
    };
    tokio::join!(agent.kernel_log(), answer).0.unwrap();

    assert!(agent.detach(vec![1]).await.is_none());
    assert_eq!(events.next().await, AgentEvent::Exited { process: 1, status: 3 });
}
