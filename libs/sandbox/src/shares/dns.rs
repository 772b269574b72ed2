//! Carries a guest's queries to the name server that Docker runs in the sandbox's network namespace on the host.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use smolder_egress::Verdict;
use smolder_proto::{DOCKER_DNS, DnsTransport};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpSocket, UnixStream};

use crate::host::NetworkNamespace;
use crate::network::Egress;

const MAX_MESSAGE_BYTES: u16 = u16::MAX;
/// A resolver has given up on a query by this time.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Answers the queries from `guest`, until the exchange is over.
pub(super) async fn relay(
    network: NetworkNamespace,
    egress: Egress,
    transport: DnsTransport,
    mut guest: UnixStream,
) -> io::Result<()> {
    match transport {
        DnsTransport::Udp => {
            let mut query = Vec::new();
            let mut datagram = (&mut guest).take(MAX_MESSAGE_BYTES.into());
            tokio::time::timeout(ANSWER_TIMEOUT, datagram.read_to_end(&mut query)).await??;
            guest.write_all(&answer(&egress, &query, ask_over_udp(&network, &query)).await?).await
        }
        DnsTransport::Tcp => loop {
            let query = read_message(&mut guest).await?;
            write_message(&mut guest, &answer(&egress, &query, ask_over_tcp(&network, &query)).await?)
                .await?;
        },
    }
}

/// Returns the name server's answer from `ask` if the network rules allow the query, and otherwise the egress filter's.
async fn answer(
    egress: &Egress,
    query: &[u8],
    ask: impl Future<Output = io::Result<Vec<u8>>>,
) -> io::Result<Vec<u8>> {
    let verdict = egress.lock().check_query(None, query);
    if let Verdict::Deny(answer) = verdict {
        return answer.ok_or(io::ErrorKind::InvalidData.into());
    }
    let answer = tokio::time::timeout(ANSWER_TIMEOUT, ask).await??;
    egress.lock().read_answer(&answer);
    Ok(answer)
}

async fn ask_over_udp(network: &NetworkNamespace, query: &[u8]) -> io::Result<Vec<u8>> {
    let socket = network.run(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))).await?;
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UdpSocket::from_std(socket)?;
    socket.connect(DOCKER_DNS).await?;
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_MESSAGE_BYTES.into());
    socket.recv_buf(&mut answer).await?;
    Ok(answer)
}

async fn ask_over_tcp(network: &NetworkNamespace, query: &[u8]) -> io::Result<Vec<u8>> {
    let mut server = network.run(TcpSocket::new_v4).await?.connect(DOCKER_DNS.into()).await?;
    write_message(&mut server, query).await?;
    read_message(&mut server).await
}

/// In a stream, each message is preceded by its length.
async fn read_message(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

async fn write_message(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
