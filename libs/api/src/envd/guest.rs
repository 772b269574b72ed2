//! The client of a guest's command server. Nothing that the server sends is trusted.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use prost::Message;
use rustix::io::Errno;
use smolder_node::Code;
use smolder_proto::Frames;
use smolder_proto::commands::{Failure, Request, event, request};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::error::{Error, Result};
use crate::record::Record;
use crate::sandboxes::{Sandboxes, Tunnel};

/// A sandbox that a request may use, and the user that the request has named.
pub struct Guest {
    sandboxes: Sandboxes,
    record: Record,
    user: String,
}

/// One request to the command server. Dropping it ends no command.
pub struct Call {
    tunnel: Tunnel,
    received: Frames,
    sandboxes: Sandboxes,
    id: String,
}

impl Guest {
    pub fn new(sandboxes: Sandboxes, record: Record, user: String) -> Self {
        Self { sandboxes, record, user }
    }

    /// Returns the variables that every command of the sandbox gets.
    pub fn env(&self) -> BTreeMap<String, String> {
        let own = [
            ("E2B_SANDBOX", "true"),
            ("E2B_SANDBOX_ID", &self.record.id),
            ("E2B_TEMPLATE_ID", &self.record.template),
        ];
        own.into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .chain(self.record.env.clone())
            .collect()
    }

    /// Fails unless the sandbox would serve a request. A sandbox in standby is not woken.
    pub async fn check_health(&self) -> Result<()> {
        self.sandboxes.activate(&self.record.id).await
    }

    pub async fn call(&self, kind: request::Kind) -> Result<Call> {
        let tunnel = self.sandboxes.dial(&self.record, None).await?;
        let mut call = Call {
            tunnel,
            received: Frames::default(),
            sandboxes: self.sandboxes.clone(),
            id: self.record.id.clone(),
        };
        call.send(&Request { user: self.user.clone(), kind: Some(kind) }).await?;
        Ok(call)
    }

    /// Makes a request that has at most one event, and returns that event.
    pub async fn ask(&self, kind: request::Kind) -> Result<Option<event::Kind>> {
        self.call(kind).await?.finish().await
    }
}

impl Call {
    /// If the command server has given the request up, the error says why.
    pub async fn send(&mut self, message: &impl Message) -> Result<()> {
        let mut frame = Vec::new();
        smolder_proto::encode(message, &mut frame).map_err(Error::invalid)?;
        let (mut reader, mut writer) = self.tunnel.stream.split();
        // The command server answers only once it has the whole request, unless it has failed. It then reads no more.
        let is_sent = tokio::select! {
            biased;
            written = writer.write_all(&frame) => written.is_ok(),
            _ = reader.read_buf(self.received.receive_buffer()) => false,
        };
        if is_sent { Ok(()) } else { Err(self.next().await.err().unwrap_or_else(unexpected_event)) }
    }

    /// Returns the next event, or `None` once the request has succeeded.
    pub async fn next(&mut self) -> Result<Option<event::Kind>> {
        loop {
            match self.received.take_event().map_err(|_| unexpected_event())?.map(|event| event.kind) {
                Some(Some(event::Kind::Done(_))) => return Ok(None),
                Some(Some(event::Kind::Failure(failure))) => return Err(failure.into()),
                Some(kind) => return kind.map(Some).ok_or_else(unexpected_event),
                None => {}
            }
            if self.tunnel.stream.read_buf(self.received.receive_buffer()).await.unwrap_or(0) == 0 {
                return Err(self.explain_end().await);
            }
        }
    }

    /// Waits for a request that has at most one more event to succeed, and returns that event.
    pub async fn finish(mut self) -> Result<Option<event::Kind>> {
        let event = self.next().await?;
        if event.is_some() && self.next().await?.is_some() { Err(unexpected_event()) } else { Ok(event) }
    }

    async fn explain_end(&self) -> Error {
        match self.sandboxes.find(&self.id).await {
            Ok(None) => Error::sandbox_is_gone(),
            _ => Error::new(
                Code::Aborted,
                "the connection to the sandbox has ended, as it does at a rollback or a restart",
            ),
        }
    }
}

pub fn unexpected_event() -> Error {
    Error::new(Code::Internal, "the sandbox's command server has broken its protocol")
}

impl From<Failure> for Error {
    fn from(Failure { errno, message }: Failure) -> Self {
        let is = |errors: &[Errno]| errors.iter().any(|error| error.raw_os_error() == errno);
        if is(&[Errno::NOSPC, Errno::DQUOT]) {
            return Self::new(Code::ResourceExhausted, message).with_status(StatusCode::INSUFFICIENT_STORAGE);
        }
        let codes: [(&[Errno], Code); 6] = [
            (&[Errno::NOENT], Code::NotFound),
            (&[Errno::EXIST], Code::AlreadyExists),
            (&[Errno::ACCESS, Errno::PERM, Errno::ROFS], Code::PermissionDenied),
            (
                &[Errno::INVAL, Errno::ISDIR, Errno::NOTDIR, Errno::NAMETOOLONG, Errno::LOOP],
                Code::InvalidArgument,
            ),
            (&[Errno::NOBUFS], Code::DataLoss),
            (&[Errno::NOSYS], Code::Unimplemented),
        ];
        Self::new(
            codes.iter().find(|(errors, _)| is(errors)).map_or(Code::FailedPrecondition, |&(_, code)| code),
            message,
        )
    }
}
