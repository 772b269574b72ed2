//! The task that owns the connection to the agent. It writes what the sandbox sends, and routes what arrives.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use smolder_proto::{
    Credit, Data, Exited, Reply, Request, Response, SOCKET_CONNECTIONS, ToGuest, ToHost, reply, request,
    to_guest, to_host,
};
use tokio::io::Interest;
use tokio::sync::{mpsc, oneshot};

use super::command::{Link, LinkCommand, Positions};
use super::connection::Connection;
use super::events::{self, AgentEvent, AgentEvents, EventSender, ShareRequest};
use super::route::{Route, RouteId};
use crate::activity::Activity;
use crate::error::{Error, Result};
use crate::text::printable;

/// Stream input waits for an empty queue, so the queue only grows this large if the guest has stopped reading.
const MAX_QUEUED_BYTES: usize = 8 << 20;

/// Says how the connection failed, or how the guest broke the protocol.
type Fault = String;

struct Router {
    connection: Option<Connection>,
    outgoing: Vec<u8>,
    /// This is set from a Quiesce until a Wake. A snapshot cuts the connection then, which is not a fault.
    is_quiesced: bool,
    last_request_id: u64,
    calls: HashMap<u64, oneshot::Sender<Result<Response>>>,
    routes: HashMap<u32, Route>,
    /// A process that the guest does not have yet, with the messages that wait for it. Its flow control window
    /// bounds them.
    held: Option<(u32, Vec<to_guest::Kind>)>,
    events: EventSender,
    share_requests: Option<mpsc::Sender<ShareRequest>>,
}

/// Starts a router with no connection. It runs until the last clone of the link is dropped.
pub(super) fn spawn(activity: Activity) -> (Link, AgentEvents) {
    let (commands, command_queue) = mpsc::unbounded_channel();
    let (inputs, input_queue) = mpsc::channel(1);
    let (credits, credit_queue) = mpsc::unbounded_channel();
    let (event_sender, events) = events::channel();
    let router = Router {
        connection: None,
        outgoing: Vec::new(),
        is_quiesced: true,
        last_request_id: 0,
        calls: HashMap::new(),
        routes: HashMap::new(),
        held: None,
        events: event_sender,
        share_requests: None,
    };
    tokio::spawn(router.run(command_queue, input_queue, credit_queue));
    (Link { commands, inputs, credits, activity }, events)
}

impl Router {
    async fn run(
        mut self,
        mut commands: mpsc::UnboundedReceiver<LinkCommand>,
        mut inputs: mpsc::Receiver<(RouteId, Data)>,
        mut credits: mpsc::UnboundedReceiver<(RouteId, Credit)>,
    ) {
        loop {
            let streams_flow = self.connection.is_some() && !self.is_quiesced;
            let interest = if self.outgoing.is_empty() {
                Interest::READABLE
            } else {
                Interest::READABLE | Interest::WRITABLE
            };
            let socket_ready = async { Some(self.connection.as_ref()?.socket.ready(interest).await) };
            let result = tokio::select! {
                biased;
                command = commands.recv() => {
                    let Some(command) = command else { return };
                    self.handle_command(command);
                    Ok(())
                }
                Some((route, credit)) = credits.recv(), if streams_flow => self.send_credit(route, credit),
                Some((route, data)) = inputs.recv(), if streams_flow && self.outgoing.is_empty() => {
                    self.send_input(route, data)
                }
                Some(_) = socket_ready => self.read_and_write(),
            };
            if let Err(fault) = result {
                self.disconnect();
                if !self.is_quiesced {
                    self.events.send(AgentEvent::Disconnected(fault));
                }
            }
            // A guest that never stops sending must not starve the other work on the sandbox's only thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Returns the process's route if that is still the route `id`. A rollback gives the FUSE streams new routes,
    /// and what the old ones still send must not reach the new guest.
    fn current_route(&mut self, process: u32, id: RouteId) -> Option<&mut Route> {
        self.routes.get_mut(&process).filter(|route| route.id() == id)
    }

    fn disconnect(&mut self) {
        self.connection = None;
        self.outgoing.clear();
        self.calls.clear();
    }

    fn handle_command(&mut self, command: LinkCommand) {
        match command {
            LinkCommand::Attach(connection) => {
                self.disconnect();
                self.connection = Some(connection);
                self.is_quiesced = true;
            }
            LinkCommand::Open(process, route) => {
                self.routes.insert(process, route);
            }
            LinkCommand::Close(process, id) => {
                if self.current_route(process, id).is_some() {
                    self.routes.remove(&process);
                }
            }
            LinkCommand::Detach { unless_exited, reply } => {
                let _ = reply.send(self.detach(&unless_exited));
            }
            LinkCommand::Hold(process) => {
                let released =
                    std::mem::replace(&mut self.held, process.map(|process| (process, Vec::new())));
                let mut messages = released.into_iter().flat_map(|(_, messages)| messages);
                // If the guest has stopped reading, the next call to it fails and says so.
                let _ = messages.try_for_each(|message| self.queue(message));
            }
            LinkCommand::Subscribe(sender) => self.share_requests = Some(sender),
            LinkCommand::Call(request, reply) => self.send_request(request, reply),
        }
    }

    fn detach(&mut self, unless_exited: &[u32]) -> Option<Positions> {
        if unless_exited.iter().any(|process| self.routes.get(process).is_some_and(Route::has_exited)) {
            return None;
        }
        self.disconnect();
        self.is_quiesced = true;
        self.events.next_generation();
        Some(self.routes.iter().map(|(&process, route)| (process, route.detach())).collect())
    }

    /// With no connection, `reply` is dropped, which tells the caller that the connection is lost.
    fn send_request(&mut self, request: Request, reply: oneshot::Sender<Result<Response>>) {
        if self.connection.is_none() {
            return;
        }
        match request.kind {
            Some(request::Kind::Quiesce(_)) => self.is_quiesced = true,
            Some(request::Kind::Wake(_)) => self.is_quiesced = false,
            _ => {}
        }
        self.last_request_id += 1;
        self.calls.retain(|_, caller| !caller.is_closed());
        match self.queue(to_guest::Kind::Request(Request { id: self.last_request_id, ..request })) {
            Ok(()) => drop(self.calls.insert(self.last_request_id, reply)),
            Err(fault) => drop(reply.send(Err(Error::Invalid(fault)))),
        }
    }

    fn send_credit(&mut self, route: RouteId, credit: Credit) -> Result<(), Fault> {
        if self.current_route(credit.process, route).is_none() {
            return Ok(());
        }
        self.queue_for(credit.process, to_guest::Kind::Credit(credit))
    }

    fn send_input(&mut self, route: RouteId, data: Data) -> Result<(), Fault> {
        let Some(route) = self.current_route(data.process, route) else { return Ok(()) };
        route.count_input(&data);
        self.queue_for(data.process, to_guest::Kind::Data(data))
    }

    fn queue_for(&mut self, process: u32, message: to_guest::Kind) -> Result<(), Fault> {
        let Some((_, held)) = self.held.as_mut().filter(|(held, _)| *held == process) else {
            return self.queue(message);
        };
        held.push(message);
        Ok(())
    }

    fn queue(&mut self, message: to_guest::Kind) -> Result<(), Fault> {
        if self.outgoing.len() > MAX_QUEUED_BYTES {
            return Err("the guest has stopped reading".into());
        }
        smolder_proto::encode(&ToGuest { kind: Some(message) }, &mut self.outgoing)
            .map_err(|error| error.to_string())
    }

    fn read_and_write(&mut self) -> Result<(), Fault> {
        let Some(Connection { socket, frames, .. }) = &mut self.connection else { return Ok(()) };
        bytes_moved(socket.try_read_buf(frames.receive_buffer()))?;
        let written =
            if self.outgoing.is_empty() { Ok(0) } else { bytes_moved(socket.try_write(&self.outgoing)) };
        // What has arrived is routed even if the write failed, since it may include an exit.
        while let Some(message) =
            self.connection.as_mut().and_then(|connection| connection.frames.take_from_guest().transpose())
        {
            self.route(message.map_err(|error| format!("the guest broke the protocol: {error}"))?)?;
        }
        self.outgoing.drain(..written?);
        Ok(())
    }

    /// Passes a message on. A message for a process or a call that nobody waits for is ignored.
    fn route(&mut self, message: ToHost) -> Result<(), Fault> {
        match message.kind {
            Some(to_host::Kind::Reply(reply)) => self.route_reply(reply)?,
            Some(to_host::Kind::Data(data)) => {
                if let Some(route) = self.routes.get(&data.process) {
                    route.receive_output(data)?;
                }
            }
            Some(to_host::Kind::Credit(credit)) => {
                if let Some(route) = self.routes.get(&credit.process) {
                    route.receive_credit(credit);
                }
            }
            Some(to_host::Kind::Exited(exit)) => self.route_exit(exit),
            Some(to_host::Kind::OutOfMemory(event)) => self.events.send_out_of_memory(event.container),
            Some(to_host::Kind::SaveWanted(wanted)) => self.events.send_save_wanted(wanted.is_urgent),
            Some(to_host::Kind::SharesPort(port)) => self.route_share_request(ShareRequest::Direct(port)),
            Some(to_host::Kind::SocketConnection(connection))
                if SOCKET_CONNECTIONS.contains(&connection.process) =>
            {
                self.route_share_request(ShareRequest::Socket(connection));
            }
            Some(to_host::Kind::Hello(_) | to_host::Kind::SocketConnection(_)) | None => {
                return Err("the guest sent an unexpected message".into());
            }
        }
        Ok(())
    }

    /// Only a guest that exceeds its limit on connections can fill the queue, and its further requests are dropped.
    fn route_share_request(&self, request: ShareRequest) {
        if let Some(sender) = &self.share_requests {
            let _ = sender.try_send(request);
        }
    }

    fn route_reply(&mut self, reply: Reply) -> Result<(), Fault> {
        let result = match reply.result.ok_or("the guest sent an empty reply")? {
            reply::Result::Response(response) => Ok(*response),
            reply::Result::Failure(failure) if failure.gone => Err(Error::finished()),
            reply::Result::Failure(failure) => Err(Error::Guest(printable(&failure.message))),
        };
        if let Some(caller) = self.calls.remove(&reply.id) {
            let _ = caller.send(result);
        }
        Ok(())
    }

    fn route_exit(&self, Exited { process, status }: Exited) {
        let status = status & 0xff;
        let Some(output_read) = self.routes.get(&process).and_then(|route| route.receive_exit(status)) else {
            return;
        };
        let events = self.events.clone();
        tokio::spawn(async move {
            output_read.await;
            events.send(AgentEvent::Exited { process, status });
        });
    }
}

/// Interprets a read or write that does not block.
fn bytes_moved(result: io::Result<usize>) -> Result<usize, Fault> {
    match result {
        Ok(0) => Err("the guest closed the connection".into()),
        Ok(bytes) => Ok(bytes),
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        Err(error) => Err(format!("the connection to the guest failed: {error}")),
    }
}
