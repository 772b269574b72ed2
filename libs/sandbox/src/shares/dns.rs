//! Carries a guest's queries to the name server that Docker runs in the sandbox's network namespace on the host.

use std::io;
use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use smolder_proto::{DOCKER_DNS, DnsTransport};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, UnixStream};

use crate::host::NetworkNamespace;

const MAX_MESSAGE_BYTES: u16 = u16::MAX;
/// A resolver has given up on a datagram by this time.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// Connects `guest` to the name server, until the exchange is over.
pub(super) async fn relay(
    network: NetworkNamespace,
    transport: DnsTransport,
    mut guest: UnixStream,
) -> io::Result<()> {
    match transport {
        DnsTransport::Udp => tokio::time::timeout(ANSWER_TIMEOUT, exchange_datagrams(network, guest)).await?,
        DnsTransport::Tcp => {
            let mut server = network.run(TcpSocket::new_v4).await?.connect(DOCKER_DNS.into()).await?;
            tokio::io::copy_bidirectional(&mut guest, &mut server).await.map(drop)
        }
    }
}

async fn exchange_datagrams(network: NetworkNamespace, mut guest: UnixStream) -> io::Result<()> {
    let mut query = Vec::new();
    (&mut guest).take(MAX_MESSAGE_BYTES.into()).read_to_end(&mut query).await?;
    let socket = network.run(|| UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))).await?;
    socket.set_nonblocking(true)?;
    let socket = tokio::net::UdpSocket::from_std(socket)?;
    socket.connect(DOCKER_DNS).await?;
    socket.send(&query).await?;
    let mut answer = Vec::with_capacity(MAX_MESSAGE_BYTES.into());
    socket.recv_buf(&mut answer).await?;
    guest.write_all(&answer).await
}
