//! Notices: the messages with which a server tells its client, unasked, that something has changed.
//!
//! They travel among the replies, in order. They are not the kernel's own notifications, because the
//! [client](crate::client) has to do more with them than pass them on.

use std::ffi::{CStr, CString};

use rustix::io::{Errno, Result};
use zerocopy::IntoBytes;

use crate::wire::{Body, Reply, append_message};

/// One message from a server that answers no request.
#[derive(Debug, PartialEq)]
pub enum Notice {
    /// The server has begun to let the client cache.
    Caching,
    /// Some node cannot be watched, and so may change without a notice.
    Unwatched,
    /// The node's attributes, and its listing if it is a directory, may have changed.
    Attributes { node: u64, parent: u64 },
    /// An entry of a directory may have changed. With `is_gone`, the file that had the name is known to have lost it.
    Entry { parent: u64, name: CString, is_gone: bool },
    /// Anything may have changed. The client is to drop what it is not using, and a `Recheck` follows for each node.
    DropUnused,
    /// The node's attributes, its listing and the entry through which it was found may all have changed.
    Recheck { node: u64, is_dir: bool, parent: u64, name: CString },
    /// A change by the host or by another sandbox, to be reported to `inotify` in the guest.
    Event(Event),
    /// The server's later messages come on its other stream.
    Switched,
    /// Takes the place of the `reply` to a `GETATTR` of a socket, and says whether the client can connect through it.
    Socket { node: u64, has_server: bool, reply: Vec<u8> },
}

/// A change that the client can replay, so that its kernel reports the change to `inotify`.
#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    /// The number with which the client marks the requests of the replay. It is never 0.
    pub number: u32,
    pub action: Action,
    /// The nodes of the file's directory, the file, its new directory and the file that it replaced. Each may be 0.
    pub nodes: [u64; 4],
    /// The inode numbers of those nodes.
    pub inodes: [u64; 4],
    /// The file's path from the served directory.
    pub path: CString,
    /// For a rename, the file's new path.
    pub new_path: CString,
}

/// What has happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    Create,
    CreateDir,
    Delete,
    DeleteDir,
    Rename,
    Modify,
    ChangeAttributes,
    CloseAfterWriting,
}

const ACTIONS: [Action; 8] = [
    Action::Create,
    Action::CreateDir,
    Action::Delete,
    Action::DeleteDir,
    Action::Rename,
    Action::Modify,
    Action::ChangeAttributes,
    Action::CloseAfterWriting,
];

impl Notice {
    /// Appends the whole message to `output`. Every notice begins with a kind, two numbers and a string.
    pub fn encode(&self, output: &mut Vec<u8>) {
        let mut rest = Vec::new();
        let (kind, numbers, string): (_, [u64; 2], &CStr) = match self {
            Self::Caching => (1, [0, 0], c""),
            Self::Attributes { node, parent } => (2, [*node, *parent], c""),
            Self::Entry { parent, name, is_gone } => (3, [(*is_gone).into(), *parent], name),
            Self::Unwatched => (7, [0, 0], c""),
            Self::DropUnused => (4, [0, 0], c""),
            Self::Switched => (8, [0, 0], c""),
            Self::Socket { node, has_server, reply } => {
                rest.clone_from(reply);
                (9, [*node, (*has_server).into()], c"")
            }
            Self::Recheck { node, is_dir, parent, name } => {
                rest.push((*is_dir).into());
                (5, [*node, *parent], name)
            }
            Self::Event(Event { number, action, nodes, inodes, path, new_path }) => {
                rest = [nodes.as_bytes(), inodes.as_bytes(), new_path.to_bytes_with_nul()].concat();
                (6, [(*number).into(), *action as u64], path)
            }
        };
        append_message(output, 0, kind, &[numbers.as_bytes(), string.to_bytes_with_nul(), &rest]);
    }

    /// Decodes a whole message from a server. Returns `None` if the message is a reply.
    pub fn decode(message: &[u8]) -> Result<Option<Self>> {
        let mut body = Body(message);
        let kind = body.take::<Reply>()?.error;
        if kind <= 0 {
            return Ok(None);
        }
        let [first, second]: [u64; 2] = body.take()?;
        let name = body.string()?.into();
        Ok(Some(match kind {
            1 => Self::Caching,
            2 => Self::Attributes { node: first, parent: second },
            3 => Self::Entry { parent: second, name, is_gone: first != 0 },
            7 => Self::Unwatched,
            4 => Self::DropUnused,
            8 => Self::Switched,
            9 => Self::Socket { node: first, has_server: second != 0, reply: body.0.into() },
            5 => Self::Recheck { node: first, is_dir: body.take::<u8>()? != 0, parent: second, name },
            6 => Self::Event(Event {
                number: first.try_into().or(Err(Errno::INVAL))?,
                action: ACTIONS.into_iter().find(|&action| action as u64 == second).ok_or(Errno::INVAL)?,
                nodes: body.take()?,
                inodes: body.take()?,
                path: name,
                new_path: body.string()?.into(),
            }),
            _ => return Err(Errno::INVAL),
        }))
    }
}
