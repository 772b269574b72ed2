//! The client's work that may have to wait for the server.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use super::listeners::{self, Check};
use super::{ChangeSignal, kernel, replay};
use crate::notice::{Event, Notice};
use crate::wire::Messages;

/// The most events that wait for their replay. Further ones are dropped, as the server has forgotten them by then.
const MAX_QUEUED_EVENTS: usize = 16384;

/// Acts on the messages from `owner` until it ends, and sends it the connections that processes make to the host's
/// sockets. `device` is the kernel's `/dev/fuse`, and `mount_point` is where the served directory is mounted.
///
/// Four threads share the work, so that a slow stage never blocks another. The first only reads, the second keeps the
/// kernel's caches right, the third listens on sockets, and the calling thread replays events.
pub fn run_worker(
    owner: &UnixStream,
    device: &File,
    mount_point: &Path,
    signal: &ChangeSignal,
) -> io::Result<()> {
    let (message_sender, messages) = mpsc::channel();
    let (check_sender, checks) = mpsc::channel();
    let (event_sender, events) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
    let pass_on = move |message: Vec<u8>| match Notice::decode(&message) {
        Ok(Some(Notice::Socket { node, has_server, reply })) => {
            drop(check_sender.send(Check { node, has_server, reply }));
        }
        _ => drop(message_sender.send(message)),
    };
    thread::scope(|scope| {
        let reader = scope.spawn(move || read_messages(owner, pass_on));
        scope.spawn(move || listeners::run(device, mount_point, owner, checks));
        scope.spawn(move || {
            while let Ok(first) = messages.recv() {
                // The count is bounded, so that a host which never stops changing files still raises the signal.
                for message in [first].into_iter().chain(messages.try_iter().take(MAX_QUEUED_EVENTS)) {
                    act_on(device, &message, &event_sender);
                }
                signal.raise();
            }
        });
        replay::run(device, mount_point, &events);
        reader.join().expect("the reader does not panic")
    })
}

fn read_messages(mut input: impl Read, mut pass_on: impl FnMut(Vec<u8>)) -> io::Result<()> {
    let mut messages = Messages::default();
    let mut buffer = [0; 16 << 10];
    loop {
        let length = input.read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        messages.receive_buffer().extend_from_slice(&buffer[..length]);
        while let Some(message) = messages.take()? {
            pass_on(message.into());
        }
    }
}

fn act_on(device: &File, message: &[u8], events: &SyncSender<Event>) {
    // Each notification fails only if the kernel has nothing to drop, or if the filesystem is gone.
    match Notice::decode(message) {
        Ok(None) => kernel::send(device, message),
        Ok(Some(Notice::Attributes { node, parent })) => {
            kernel::wait_for_lookups(device, parent);
            let _ = kernel::invalidate_attributes(device, node);
        }
        Ok(Some(Notice::Entry { parent, name, is_gone })) => {
            let _ = kernel::invalidate_entry(device, parent, &name, is_gone);
        }
        Ok(Some(Notice::Recheck { node, is_dir, parent, name })) => {
            let _ = kernel::invalidate_entry(device, parent, &name, false);
            // A file keeps its pages, which a process may have mapped. The next read or open checks them.
            if is_dir {
                let _ = kernel::invalidate_contents(device, node);
            }
        }
        Ok(Some(Notice::Event(event))) => drop(events.try_send(event)),
        Ok(Some(_)) | Err(_) => {}
    }
}
