//! The link against a scripted peer, for what a real agent never does and what timing rarely shows.

use smolder_proto::{
    Credit, Data, EXIT_RESERVE, Exited, OutOfMemory, Quiesce, Reply, ToGuest, WINDOW, Wake, reply, to_guest,
};
use tokio::io::{AsyncWriteExt, DuplexStream, duplex};

use super::*;

struct Peer(Connection);

impl Peer {
    fn attach(link: &AgentClient) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        link.attach(Connection { socket: ours, frames: Frames::default() });
        link.send(request::Kind::Wake(Wake::default()));
        Self(Connection { socket: theirs, frames: Frames::default() })
    }

    async fn send(&mut self, kind: to_host::Kind) {
        let mut bytes = Vec::new();
        smolder_proto::encode(&smolder_proto::ToHost { kind: Some(kind) }, &mut bytes).unwrap();
        self.0.socket.write_all(&bytes).await.unwrap();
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

    async fn receive(&mut self) -> to_guest::Kind {
        loop {
            if let Some(message) = self.0.frames.take::<ToGuest>().unwrap() {
                return message.kind.unwrap();
            }
            assert_ne!(self.0.socket.read_buf(self.0.frames.space()).await.unwrap(), 0);
        }
    }
}

fn link() -> (AgentClient, AgentEvents) {
    AgentClient::new(Duration::from_secs(60))
}

fn open(link: &AgentClient, process: u32) -> (Streams, DuplexStream) {
    let (sink, client) = duplex(4096);
    (link.open(process, vec![(Stream::Stdout, Box::new(sink))]), client)
}

#[tokio::test]
async fn echoed_input_survives_cuts_at_any_point() {
    let mut random = fastrand::Rng::with_seed(6);
    let input: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(6 << 20).collect();
    let (link, _inbox) = link();
    let (mut streams, mut client) = open(&link, 1);
    streams.feed(std::io::Cursor::new(input.clone()));
    let reader = tokio::spawn(async move {
        let mut output = Vec::new();
        client.read_to_end(&mut output).await.map(|_| output)
    });

    let mut peer = Peer::attach(&link);
    let (mut queue, mut received, mut sent, mut limit) = (std::collections::VecDeque::new(), 0, 0, WINDOW);
    let (mut ended, mut freezing, mut cuts) = (false, false, 0);
    while !(ended && queue.is_empty()) {
        if !freezing && random.u8(..6) == 0 {
            link.send(request::Kind::Quiesce(Quiesce::default()));
            freezing = true;
        }
        match peer.receive().await {
            to_guest::Kind::Data(data) => {
                assert_eq!(data.offset, received);
                assert!(received < sent + WINDOW, "input ran past its credit");
                (received, ended) = (received + data.bytes.len() as u64, data.bytes.is_empty());
                queue.push_back(data.bytes);
            }
            to_guest::Kind::Credit(credit) => limit = credit.delivered + WINDOW,
            to_guest::Kind::Request(request) if matches!(request.kind, Some(request::Kind::Quiesce(_))) => {
                // Like the shim, cut only when the answer to a call behind all the output has come.
                let answer = async {
                    let to_guest::Kind::Request(call) = peer.receive().await else {
                        panic!("traffic after Quiesce")
                    };
                    let result = Some(reply::Result::Response(Box::default()));
                    peer.send(to_host::Kind::Reply(Reply { id: call.id, result })).await;
                };
                tokio::join!(link.call(request::Kind::Quiesce(Quiesce::default())), answer).0.unwrap();
                (peer, freezing, cuts) = (Peer::attach(&link), false, cuts + 1);
            }
            to_guest::Kind::Request(_) => {}
        }
        while let Some(bytes) = queue.pop_front_if(|bytes| sent + bytes.len() as u64 <= limit) {
            peer.write(1, sent, &bytes).await;
            sent += bytes.len() as u64;
            peer.send(to_host::Kind::Credit(Credit {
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
    let (link, mut inbox) = link();
    let ((_stuck, _unread), (_flowing, mut client)) = (open(&link, 1), open(&link, 2));
    let mut peer = Peer::attach(&link);
    let most = WINDOW + EXIT_RESERVE;
    peer.write(1, 0, &vec![1; most.try_into().unwrap()]).await;
    peer.write(2, 0, b"x").await;
    assert_eq!(client.read_u8().await.unwrap(), b'x');

    // One byte more than the client's own buffer has taken.
    peer.write(1, most, &[1; 4097]).await;
    assert_eq!(
        inbox.next().await,
        AgentEvent::Broken("the guest sent more output than it had credit for".into())
    );
}

#[tokio::test]
async fn a_gap_or_a_repeat_breaks_the_link() {
    for offset in [2, 4] {
        let (link, mut inbox) = link();
        let _process = open(&link, 1);
        let mut peer = Peer::attach(&link);
        peer.write(1, 0, b"abc").await;
        peer.write(1, offset, b"d").await;
        assert_eq!(
            inbox.next().await,
            AgentEvent::Broken(format!("the guest's output jumped from byte 3 to {offset}"))
        );
    }
}

#[tokio::test]
async fn a_flood_of_events_comes_out_as_one_of_each() {
    let (link, mut inbox) = link();
    let _process = open(&link, 1);
    let mut peer = Peer::attach(&link);
    for process in (0..3).cycle().take(300) {
        peer.send(to_host::Kind::OutOfMemory(OutOfMemory { container: 2 })).await;
        peer.send(to_host::Kind::Exited(Exited { process, status: 137 })).await;
    }
    peer.0.socket.write_all(&[0xff; 4]).await.unwrap();
    // The link closes its end once it has read all that.
    peer.0.socket.read_to_end(&mut Vec::new()).await.unwrap();
    assert_eq!(inbox.next().await, AgentEvent::OutOfMemory(4));
    let rest = [inbox.next().await, inbox.next().await];
    assert!(rest.contains(&AgentEvent::Exited { process: 1, status: 137 }), "{rest:?}");
    assert!(
        rest.iter()
            .any(|event| matches!(event, AgentEvent::Broken(fault) if fault.contains("over the limit")))
    );
}

#[tokio::test]
async fn an_exit_waits_for_a_slow_reader_unless_it_was_a_kill() {
    let (link, mut inbox) = link();
    let ((_exits, mut client), (_killed, _unread)) = (open(&link, 1), open(&link, 2));
    let mut peer = Peer::attach(&link);
    for (process, status) in [(1, 0), (2, 137)] {
        peer.write(process, 0, &vec![1; 200_000]).await;
        peer.send(to_host::Kind::Exited(Exited { process, status })).await;
    }
    assert_eq!(inbox.next().await, AgentEvent::Exited { process: 2, status: 137 });
    client.read_exact(&mut vec![0; 150_000]).await.unwrap();
    assert_eq!(inbox.next().await, AgentEvent::Exited { process: 1, status: 0 });
}
