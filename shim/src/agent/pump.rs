//! The task that owns the connection: it writes what is ordered, and routes what arrives.

use std::collections::HashMap;
use std::io::ErrorKind;

use smolder_proto::{Credit, Data, Request, Response, ToGuest, ToHost, reply, request, to_guest, to_host};
use tokio::io::Interest;
use tokio::sync::{mpsc, oneshot, watch};

use super::streams::{Route, Serial, Traffic};
use super::{AgentEvent, AgentEvents, Connection, Positions};
use crate::error::{Error, Result, printable};

pub enum LinkCommand {
    Attach(Connection),
    Call(Request, oneshot::Sender<Result<Response>>),
    Open(u32, Route),
    Close(u32, Serial),
    Cut(oneshot::Sender<Positions>),
    Hold(Option<u32>),
}

struct Pump {
    connection: Option<Connection>,
    outgoing: Vec<u8>,
    /// From a Freeze until a Wake. Losing the connection is then no fault.
    silent: bool,
    last_id: u64,
    calls: HashMap<u64, oneshot::Sender<Result<Response>>>,
    routes: HashMap<u32, Route>,
    /// A process that the guest does not have yet, and what waits for it. Its window bounds that.
    held: Option<(u32, Vec<to_guest::Kind>)>,
    events: mpsc::UnboundedSender<AgentEvent>,
    out_of_memory: watch::Sender<u32>,
}

pub fn start() -> (mpsc::UnboundedSender<LinkCommand>, Traffic, AgentEvents) {
    let (orders, ordered) = mpsc::unbounded_channel();
    let ((inputs, input), (credits, credit)) = (mpsc::channel(1), mpsc::unbounded_channel());
    let ((events, told), out_of_memory) = (mpsc::unbounded_channel(), watch::Sender::new(0));
    let pump = Pump {
        connection: None,
        outgoing: Vec::new(),
        silent: true,
        last_id: 0,
        calls: HashMap::new(),
        routes: HashMap::new(),
        held: None,
        events,
        out_of_memory: out_of_memory.clone(),
    };
    tokio::spawn(pump.run(ordered, input, credit));
    (
        orders,
        Traffic { inputs, credits, stirs: Default::default() },
        AgentEvents { events: told, out_of_memory },
    )
}

impl Pump {
    async fn run(
        mut self,
        mut orders: mpsc::UnboundedReceiver<LinkCommand>,
        mut inputs: mpsc::Receiver<(Serial, Data)>,
        mut credits: mpsc::UnboundedReceiver<(Serial, Credit)>,
    ) {
        loop {
            let flowing = self.connection.is_some() && !self.silent;
            let interest = if self.outgoing.is_empty() {
                Interest::READABLE
            } else {
                Interest::READABLE | Interest::WRITABLE
            };
            let ready = async { Some(self.connection.as_ref()?.socket.ready(interest).await) };
            let outcome = tokio::select! {
                biased;
                order = orders.recv() => match order {
                    Some(order) => {
                        self.obey(order);
                        Ok(())
                    }
                    None => return,
                },
                Some((serial, credit)) = credits.recv(), if flowing => match self.current(credit.process, serial) {
                    Some(_) => self.queue_for(credit.process, to_guest::Kind::Credit(credit)),
                    None => Ok(()),
                },
                Some((serial, data)) = inputs.recv(), if flowing && self.outgoing.is_empty() => {
                    let sent = self.current(data.process, serial).map(|route| route.count_input(&data));
                    sent.map_or(Ok(()), |()| self.queue_for(data.process, to_guest::Kind::Data(data)))
                }
                Some(_) = ready => self.exchange(),
            };
            if let Err(fault) = outcome {
                self.disconnect();
                if !self.silent {
                    let _ = self.events.send(AgentEvent::Broken(fault));
                }
            }
            // A guest that never stops sending must not keep the shim's one thread.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// A rollback gives the FUSE streams new routes, and what the old ones still send must not pass.
    fn current(&mut self, process: u32, serial: Serial) -> Option<&mut Route> {
        self.routes.get_mut(&process).filter(|route| route.serial == serial)
    }

    fn disconnect(&mut self) {
        self.connection = None;
        self.outgoing.clear();
        self.calls.clear();
    }

    fn obey(&mut self, order: LinkCommand) {
        match order {
            LinkCommand::Attach(connection) => {
                self.disconnect();
                (self.connection, self.silent) = (Some(connection), true);
            }
            LinkCommand::Open(process, route) => drop(self.routes.insert(process, route)),
            LinkCommand::Close(process, serial) => {
                if self.current(process, serial).is_some() {
                    self.routes.remove(&process);
                }
            }
            LinkCommand::Cut(reply) => {
                self.disconnect();
                self.silent = true;
                let _ =
                    reply.send(self.routes.iter().map(|(&process, route)| (process, route.cut())).collect());
            }
            LinkCommand::Hold(process) => {
                let waiting = std::mem::replace(&mut self.held, process.map(|process| (process, Vec::new())));
                // If the guest has stopped reading, its next call fails.
                let _ = waiting
                    .into_iter()
                    .flat_map(|(_, waiting)| waiting)
                    .try_for_each(|kind| self.queue(kind));
            }
            LinkCommand::Call(..) if self.connection.is_none() => {}
            LinkCommand::Call(request, reply) => {
                match request.kind {
                    Some(request::Kind::Quiesce(_)) => self.silent = true,
                    Some(request::Kind::Wake(_)) => self.silent = false,
                    _ => {}
                }
                self.last_id += 1;
                self.calls.retain(|_, caller| !caller.is_closed());
                match self.queue(to_guest::Kind::Request(Request { id: self.last_id, ..request })) {
                    Ok(()) => drop(self.calls.insert(self.last_id, reply)),
                    Err(fault) => drop(reply.send(Err(Error::Invalid(fault)))),
                }
            }
        }
    }

    fn queue_for(&mut self, process: u32, kind: to_guest::Kind) -> Result<(), String> {
        let Some((_, waiting)) = self.held.as_mut().filter(|(held, _)| *held == process) else {
            return self.queue(kind);
        };
        waiting.push(kind);
        Ok(())
    }

    fn queue(&mut self, kind: to_guest::Kind) -> Result<(), String> {
        // Streams wait for an empty queue, so only a guest that has stopped reading gets here.
        if self.outgoing.len() > 8 << 20 {
            return Err("the guest has stopped reading".into());
        }
        smolder_proto::encode(&ToGuest { kind: Some(kind) }, &mut self.outgoing)
            .map_err(|error| error.to_string())
    }

    fn exchange(&mut self) -> Result<(), String> {
        let Some(Connection { socket, frames }) = &mut self.connection else { return Ok(()) };
        let unless_busy = |moved: std::io::Result<usize>| match moved {
            Ok(0) => Err("the guest closed the connection".to_owned()),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
            moved => moved.map_err(|error| format!("the connection to the guest failed: {error}")),
        };
        unless_busy(socket.try_read_buf(frames.space()))?;
        let written =
            if self.outgoing.is_empty() { Ok(0) } else { unless_busy(socket.try_write(&self.outgoing)) };
        while let Some(message) =
            self.connection.as_mut().and_then(|connection| connection.frames.take_from_guest().transpose())
        {
            self.route(message.map_err(|error| format!("the guest broke the protocol: {error}"))?)?;
        }
        self.outgoing.drain(..written?);
        Ok(())
    }

    /// What names a process or a call that is not awaited any more is passed over.
    fn route(&mut self, message: ToHost) -> Result<(), String> {
        match message.kind {
            Some(to_host::Kind::Reply(reply)) => {
                let result = match reply.result.ok_or("the guest sent an empty reply")? {
                    reply::Result::Response(answer) => Ok(*answer),
                    reply::Result::Failure(failure) if failure.gone => Err(Error::finished()),
                    reply::Result::Failure(failure) => Err(Error::Guest(printable(&failure.message))),
                };
                if let Some(caller) = self.calls.remove(&reply.id) {
                    let _ = caller.send(result);
                }
            }
            Some(to_host::Kind::Data(data)) => {
                self.routes.get(&data.process).map_or(Ok(()), |route| route.output(data))?
            }
            Some(to_host::Kind::Credit(credit)) => {
                self.routes.get(&credit.process).map_or((), |route| route.credit(credit))
            }
            Some(to_host::Kind::Exited(exit)) => {
                let (process, status, events) = (exit.process, exit.status & 0xff, self.events.clone());
                if let Some(caught_up) = self.routes.get(&process).and_then(|route| route.exit(status)) {
                    tokio::spawn(async move {
                        caught_up.await;
                        events.send(AgentEvent::Exited { process, status })
                    });
                }
            }
            Some(to_host::Kind::OutOfMemory(event)) => self
                .out_of_memory
                .send_modify(|containers| *containers |= 1_u32.unbounded_shl(event.container)),
            Some(to_host::Kind::Hello(_)) | None => return Err("the guest sent an unexpected message".into()),
        }
        Ok(())
    }
}
