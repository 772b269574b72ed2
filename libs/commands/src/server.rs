//! The event loop. It accepts connections, and passes each request to the code that carries it out.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::path::PathBuf;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use smolder_proto::commands::Request;
use smolder_proto::commands::request::Kind;

use crate::client::{Client, Closing};
use crate::command::Command;
use crate::command_table::CommandTable;
use crate::failure::{Context, Result, failure};
use crate::files::FileRequest;
use crate::identity::{Defaults, Identity};
use crate::poller::{Poller, Ready};
use crate::watcher::{Watcher, WatcherTable};

struct Server {
    defaults: Defaults,
    /// The clients whose requests have not arrived yet.
    waiting: Vec<Client>,
    closing: Closing,
    commands: CommandTable,
    watchers: WatcherTable,
}

/// Serves each connection whose descriptor arrives on `channel`, until the channel is closed. `env` and `working_dir` are
/// those of the container's spec. The process must ignore SIGPIPE.
pub fn serve(channel: BorrowedFd, env: &[String], working_dir: PathBuf) -> io::Result<()> {
    let env = env.iter().filter_map(|entry| entry.split_once('='));
    let mut server = Server {
        defaults: Defaults {
            env: env.map(|(name, value)| (name.into(), value.into())).collect(),
            working_dir,
        },
        waiting: Vec::new(),
        closing: Closing::default(),
        commands: CommandTable::default(),
        watchers: WatcherTable::default(),
    };
    loop {
        let ready = server.wait(channel)?;
        server.closing.advance(&ready);
        server.commands.advance(&ready, &mut server.closing);
        server.watchers.advance(&ready, &mut server.closing);
        server.read_requests(&ready);
        if ready.has(&channel) && !server.accept(channel)? {
            return Ok(());
        }
    }
}

impl Server {
    fn wait(&self, channel: BorrowedFd) -> io::Result<Ready> {
        let mut poller = Poller::default();
        poller.add(&channel, PollFlags::IN);
        self.waiting.iter().for_each(|client| client.register(&mut poller));
        self.closing.register(&mut poller);
        self.commands.register(&mut poller);
        self.watchers.register(&mut poller);
        poller.wait(self.commands.next_deadline())
    }

    /// Takes one connection from the channel. Returns false if the channel has been closed.
    fn accept(&mut self, channel: BorrowedFd) -> io::Result<bool> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let received =
            recvmsg(channel, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(sockets) = message {
                self.waiting.extend(sockets.filter_map(|socket| Client::new(socket.into()).ok()));
            }
        }
        Ok(received.bytes > 0)
    }

    fn read_requests(&mut self, ready: &Ready) {
        for mut client in std::mem::take(&mut self.waiting) {
            match client.is_ready(ready).then(|| client.receive()).flatten() {
                Some(request) => self.handle(request, client),
                None if client.is_gone() => {}
                None => self.waiting.push(client),
            }
        }
    }

    fn handle(&mut self, Request { user, kind }: Request, mut client: Client) {
        let Self { defaults, closing, commands, watchers, .. } = self;
        let outcome = match kind {
            Some(Kind::Start(start)) => {
                return attach(commands.start(start, &user, defaults), client, closing);
            }
            Some(Kind::Attach(selector)) => {
                return attach(commands.find_to_attach(selector), client, closing);
            }
            Some(Kind::Input(input)) => return commands.input(input, client, closing),
            Some(Kind::List(_)) => {
                commands.list(&mut client);
                Ok(())
            }
            Some(Kind::Signal(signal)) => commands.signal(signal),
            Some(Kind::Resize(resize)) => commands.resize(resize),
            Some(Kind::Watch(watch)) => {
                match Identity::new(&user, defaults).and_then(|identity| Watcher::new(watch, identity)) {
                    Ok(watcher) => return watchers.add(watcher, client, closing),
                    Err(failure) => Err(failure),
                }
            }
            Some(Kind::PollWatcher(number)) => watchers.poll(number, &mut client),
            Some(Kind::RemoveWatcher(number)) => watchers.remove(number),
            kind => match Identity::new(&user, defaults) {
                Ok(identity) => return start_file_thread(kind, client, identity),
                Err(failure) => Err(failure),
            },
        };
        closing.finish(client, outcome);
    }
}

fn attach(command: Result<&mut Command>, client: Client, closing: &mut Closing) {
    match command {
        Ok(command) => command.attach(client, closing),
        Err(failure) => closing.finish(client, Err(failure)),
    }
}

/// If there is no room for another thread, the client sees its connection end.
fn start_file_thread(kind: Option<Kind>, mut client: Client, identity: Identity) {
    let _ = std::thread::Builder::new().spawn(move || {
        let outcome = serve_file_request(kind, FileRequest { client: &mut client, identity: &identity });
        client.finish(outcome);
    });
}

fn serve_file_request(kind: Option<Kind>, mut request: FileRequest) -> Result<()> {
    request.client.set_blocking().context("answer")?;
    match kind {
        Some(Kind::Stat(path)) => request.stat(&path),
        Some(Kind::ListDir(list)) => request.list(&list),
        Some(Kind::MakeDir(path)) => request.make_dir(&path),
        Some(Kind::Move(paths)) => request.rename(&paths),
        Some(Kind::Remove(path)) => request.remove(&path),
        Some(Kind::Read(path)) => request.read(&path),
        Some(Kind::Write(write)) => request.write(&write),
        _ => Err(failure(Errno::NOSYS, "this sandbox's guest agent is too old for the request")),
    }
}
