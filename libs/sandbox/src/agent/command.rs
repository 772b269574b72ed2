//! What the rest of the sandbox sends to the router task.

use std::collections::BTreeMap;

use smolder_proto::{Credit, Data, Position, Request, Response};
use tokio::sync::{mpsc, oneshot};

use super::connection::Connection;
use super::events::ShareRequest;
use super::route::{Route, RouteId};
use crate::activity::Activity;
use crate::error::Result;

/// How far the streams of each process have got, by the process's ID in the guest.
pub type Positions = BTreeMap<u32, Vec<Position>>;

pub(super) enum LinkCommand {
    /// Uses this connection in place of the last one.
    Attach(Connection),
    /// Sends a request, and passes its response on.
    Call(Request, oneshot::Sender<Result<Response>>),
    /// Routes a process's streams and its exit from now on.
    Open(u32, Route),
    /// Forgets a process's route, unless another route has replaced it.
    Close(u32, RouteId),
    /// Gives the guest up and replies with the streams' positions, unless one of the listed processes has exited.
    Detach { unless_exited: Vec<u32>, reply: oneshot::Sender<Option<Positions>> },
    /// Holds back the stream traffic for this process. `None` sends what was held back.
    Hold(Option<u32>),
    /// Passes on what the guest asks for its shares, from now on.
    Subscribe(mpsc::Sender<ShareRequest>),
}

/// The channels into the router.
#[derive(Clone)]
pub(super) struct Link {
    pub commands: mpsc::UnboundedSender<LinkCommand>,
    /// Input for the guest's processes. This channel is bounded, so input waits while the link is quiesced.
    pub inputs: mpsc::Sender<(RouteId, Data)>,
    /// Credit for the guest's output. Sending never waits, so output reaches its client even during a pause.
    pub credits: mpsc::UnboundedSender<(RouteId, Credit)>,
    pub activity: Activity,
}
