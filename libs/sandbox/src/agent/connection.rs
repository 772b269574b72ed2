//! Accepts the guest agent's vsock connection, and checks the protocol version that it announces.

use smolder_proto::{Frames, to_host};
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};

use crate::error::{Context, Error, Result};

/// The protocol version of the first release. A suspended guest wakes with the guest agent that it was started
/// with.
const MIN_VERSION: u32 = 5;

/// A connection on which the agent has sent a valid Hello.
pub struct Connection {
    pub(super) socket: UnixStream,
    pub(super) frames: Frames,
    pub(super) version: u32,
    pub(super) vmm_pid: u32,
}

impl Connection {
    /// Waits for the agent to connect and send Hello.
    pub async fn accept(listener: &UnixListener) -> Result<Self> {
        loop {
            let (mut socket, _) = listener.accept().await.context("accept the agent's connection")?;
            let mut frames = Frames::default();
            // A connection that ends before Hello is an attempt that the agent gave up, and another will follow.
            while let Ok(1..) = socket.read_buf(frames.receive_buffer()).await {
                match frames.take_from_guest().map(|message| message.map(|message| message.kind)) {
                    Ok(None) => {}
                    Ok(Some(Some(to_host::Kind::Hello(hello))))
                        if (MIN_VERSION..=smolder_proto::VERSION).contains(&hello.version) =>
                    {
                        let vmm_pid =
                            socket.peer_cred().ok().and_then(|peer| peer.pid()).unwrap_or(0).cast_unsigned();
                        return Ok(Self { socket, frames, version: hello.version, vmm_pid });
                    }
                    _ => {
                        return Err(Error::Guest(
                            "the guest agent speaks an unknown protocol; run `smolder install`".into(),
                        ));
                    }
                }
            }
        }
    }
}
