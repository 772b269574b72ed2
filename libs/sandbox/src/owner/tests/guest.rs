//! A scripted guest agent, which speaks the real protocol over the real link.

use std::rc::Rc;

use smolder_proto::request::Kind;
use smolder_proto::{Exited, Failure, Reply, Request, Response, reply, to_guest, to_host};
use tokio::sync::{Notify, mpsc};
use tokio::task::JoinHandle;

use super::world::{GuestCommand, world};
use crate::agent::AgentClient;
use crate::agent::tests::Peer;

/// A simulated VM. The world counts it until it is dropped.
pub struct FakeGuest {
    task: JoinHandle<()>,
    crashed: Rc<Notify>,
}

impl FakeGuest {
    pub fn start(agent: &AgentClient) -> Self {
        let (commands, command_queue) = mpsc::unbounded_channel();
        world(|world| {
            assert_eq!(world.vms, 0, "a second VM was started beside the first");
            world.vms += 1;
            world.restores += 1;
            world.guest = Some(commands);
        });
        let crashed = Rc::new(Notify::new());
        let script = Script { peer: Peer::connect(agent), is_quiesced: true };
        Self { task: tokio::task::spawn_local(script.run(command_queue, Rc::clone(&crashed))), crashed }
    }

    pub async fn crashed(&self) {
        self.crashed.notified().await;
    }
}

impl Drop for FakeGuest {
    fn drop(&mut self) {
        self.task.abort();
        world(|world| {
            world.vms -= 1;
            world.guest = None;
        });
    }
}

struct Script {
    peer: Peer,
    is_quiesced: bool,
}

impl Script {
    async fn run(mut self, mut commands: mpsc::UnboundedReceiver<GuestCommand>, crashed: Rc<Notify>) {
        loop {
            tokio::select! {
                biased;
                Some(command) = commands.recv(), if !self.is_quiesced => match command {
                    GuestCommand::Exit(process, status) => drop(self.exit(process, status).await),
                    GuestCommand::Stall(duration) => tokio::time::sleep(duration).await,
                    GuestCommand::Crash => return crashed.notify_one(),
                },
                message = self.peer.receive() => match message {
                    Some(to_guest::Kind::Request(request)) => self.answer(request).await,
                    Some(_) => {}
                    None => return,
                },
            }
        }
    }

    /// Ends a process, and returns whether it was running.
    async fn exit(&mut self, process: u32, status: u32) -> bool {
        let was_running = world(|world| world.processes.remove(&process));
        if was_running {
            self.peer.send(to_host::Kind::Exited(Exited { process, status })).await;
        }
        was_running
    }

    async fn answer(&mut self, request: Request) {
        let mut response = Response::default();
        let mut is_gone = false;
        match request.kind.unwrap() {
            Kind::Exec(process) => {
                world(|world| world.processes.insert(process.id));
                response.pids = vec![process.id];
            }
            Kind::Signal(signal) => {
                is_gone = !self.exit(signal.process, 128 + signal.signal.cast_unsigned()).await
            }
            Kind::Inspect(inspect) => {
                response.pids = world(|world| world.processes.iter().copied().collect());
                response.files = inspect.files.iter().map(|name| (name.clone(), String::new())).collect();
            }
            Kind::Quiesce(_) => {
                self.is_quiesced = true;
                response.pids = world(|world| world.processes.iter().copied().collect());
            }
            Kind::Wake(wake) => {
                self.is_quiesced = false;
                for deferred in wake.deferred {
                    Box::pin(self.answer(deferred)).await;
                }
            }
            _ => {}
        }
        let result = if is_gone {
            reply::Result::Failure(Failure { gone: true, ..Failure::default() })
        } else {
            reply::Result::Response(Box::new(response))
        };
        self.peer.send(to_host::Kind::Reply(Reply { id: request.id, result: Some(result) })).await;
    }
}
