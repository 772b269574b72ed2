//! The container's commands, and the requests that name one of them.

use std::time::Instant;

use rustix::io::Errno;
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::selector::By;
use smolder_proto::commands::{self as proto, Input, Resize, Selector, Signal, Start};

use crate::client::{Client, Closing};
use crate::command::Command;
use crate::failure::{Result, failure};
use crate::identity::{Defaults, Identity};
use crate::poller::{Poller, Ready};
use crate::spawn::spawn;

/// How many commands that ended with no client attached are kept for a later client.
const MAX_UNREPORTED_EXITS: usize = 32;

/// The commands, oldest first.
#[derive(Default)]
pub struct CommandTable(Vec<Command>);

impl CommandTable {
    pub fn start(&mut self, mut start: Start, user: &str, defaults: &mut Defaults) -> Result<&mut Command> {
        defaults.env.append(&mut start.sandbox_env);
        let spec = start.command.take().unwrap_or_default();
        let (child, streams) = spawn(&start, &spec, &Identity::new(user, defaults)?, &defaults.env)?;
        Ok(self.0.push_mut(Command::new(&start, spec, child, streams)?))
    }

    /// Finds a command that is running, or whose exit no client has seen.
    pub fn find_to_attach(&mut self, selector: Selector) -> Result<&mut Command> {
        self.find(Some(selector), |command| command.is_running() || command.has_unreported_exit())
    }

    pub fn list(&self, client: &mut Client) {
        for command in self.0.iter().filter(|command| command.is_running()) {
            client.send(Kind::Command(command.spec().clone()));
        }
    }

    pub fn input(&mut self, input: Input, client: Client, closing: &mut Closing) {
        match self.find(input.command, Command::is_running) {
            Ok(command) => command.queue_input(client, input.bytes, input.closes, closing),
            Err(failure) => closing.finish(client, Err(failure)),
        }
    }

    pub fn signal(&mut self, request: Signal) -> Result<()> {
        let signal = rustix::process::Signal::from_named_raw(request.signal);
        let signal = signal
            .ok_or_else(|| failure(Errno::INVAL, format_args!("{} is not a signal", request.signal)))?;
        self.find(request.command, Command::is_running)?.signal(signal);
        Ok(())
    }

    pub fn resize(&mut self, request: Resize) -> Result<()> {
        self.find(request.command, Command::is_running)?.resize(&request.size.unwrap_or_default())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.0.iter().filter_map(Command::deadline).min()
    }

    pub fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        self.0.iter().for_each(|command| command.register(poller));
    }

    pub fn advance(&mut self, ready: &Ready, closing: &mut Closing) {
        self.0.iter_mut().for_each(|command| command.advance(ready, closing));
        let unreported = self.0.iter_mut().rev().filter(|command| command.has_unreported_exit());
        unreported.skip(MAX_UNREPORTED_EXITS).for_each(Command::discard_unreported_exit);
        self.0.retain(|command| !command.is_over());
    }

    /// Finds the latest eligible command that the selector names.
    fn find(
        &mut self,
        selector: Option<Selector>,
        is_eligible: fn(&Command) -> bool,
    ) -> Result<&mut Command> {
        let by = selector.and_then(|selector| selector.by);
        let by = by.ok_or_else(|| failure(Errno::INVAL, "the request names no command"))?;
        let is_named = |spec: &proto::Command| match &by {
            By::Pid(pid) => spec.pid == *pid,
            By::Tag(tag) => spec.tag.as_ref() == Some(tag),
        };
        let found = self.0.iter_mut().rfind(|command| is_eligible(command) && is_named(command.spec()));
        found.ok_or_else(|| match &by {
            By::Pid(pid) => failure(Errno::NOENT, format_args!("no running command has the PID {pid}")),
            By::Tag(tag) => failure(Errno::NOENT, format_args!("no running command has the tag {tag:?}")),
        })
    }
}
