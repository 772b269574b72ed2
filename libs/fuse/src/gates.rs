//! Gates: the parts of what is served that the client may not change, or may not use at all.
//!
//! Each request is judged by where its file is now, which the kernel tells. So a gate holds for files that are open already.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{CWD, OFlags, readlinkat};
use rustix::io::{Errno, Result};

use crate::nodes::{Nodes, path_of};
use crate::wire::{Body, Create, MakeNode, Open, ROOT, Request, op};

const MAX_REFUSALS: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    Allow,
    ReadOnly,
    Deny,
}

/// Its path is from the root of what is served, and does not begin with a slash.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub path: PathBuf,
    pub access: Access,
}

#[derive(Debug, PartialEq)]
pub struct Denial {
    pub unix_nanos: u64,
    pub operation: String,
    pub path: PathBuf,
}

#[derive(Default)]
pub(crate) struct Gates {
    rules: Vec<Rule>,
    refused: VecDeque<Denial>,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    Move,
}

/// A node or an entry of one, and what is to be done with it.
type Target<'a> = (u64, Option<&'a CStr>, Use);

impl Rule {
    pub fn encode(rules: &[Self]) -> Vec<u8> {
        rules
            .iter()
            .flat_map(|rule| [&[b'0' + rule.access as u8], rule.path.as_os_str().as_bytes(), b"\0"].concat())
            .collect()
    }
}

impl Denial {
    /// The server that wrote them may have been taken over by its client.
    pub fn decode(bytes: &[u8]) -> Vec<Self> {
        let decode = |record: &[u8]| {
            let mut fields = record.splitn(3, |&byte| byte == b' ');
            let mut text = || str::from_utf8(fields.next()?).ok();
            let (unix_nanos, operation) = (text()?.parse().ok()?, text()?.into());
            Some(Self { unix_nanos, operation, path: OsStr::from_bytes(fields.next()?).into() })
        };
        bytes.split(|&byte| byte == 0).filter_map(decode).take(MAX_REFUSALS).collect()
    }
}

/// The name of the operation, and what it would use. Names and attributes can be looked up whatever the gates say.
fn targets<'a>(request: &Request, mut body: Body<'a>) -> Result<(&'static str, Vec<Target<'a>>)> {
    let node = request.node;
    let (itself, entry) = (|used| vec![(node, None, used)], |name| vec![(node, Some(name), Use::Write)]);
    Ok(match request.opcode {
        op::OPEN | op::OPENDIR => {
            let open: Open = body.take()?;
            let writes = OFlags::from_bits_retain(open.flags).intersects(OFlags::RWMODE | OFlags::TRUNC)
                || open.clears_setid();
            ("open", itself(if writes { Use::Write } else { Use::Read }))
        }
        op::READ | op::READDIR => ("use", itself(Use::Read)),
        // A read from the client's cache asks no more than this.
        op::GETATTR if body.take::<u32>() == Ok(1) => ("use", itself(Use::Read)),
        op::READLINK => ("readlink", itself(Use::Read)),
        op::WRITE | op::FALLOCATE => ("use", itself(Use::Write)),
        op::SETATTR | op::SETXATTR | op::REMOVEXATTR => ("change", itself(Use::Write)),
        op::CREATE => ("create", entry(body.take::<Create>().and_then(|_| body.name())?)),
        op::MKNOD => ("create", entry(body.take::<MakeNode>().and_then(|_| body.name())?)),
        op::MKDIR => ("mkdir", entry(body.take::<[u32; 2]>().and_then(|_| body.name())?)),
        op::SYMLINK => ("symlink", entry(body.name()?)),
        op::UNLINK | op::RMDIR => ("remove", entry(body.name()?)),
        op::LINK => ("link", vec![(body.take()?, None, Use::Write), (node, Some(body.name()?), Use::Write)]),
        op::RENAME | op::RENAME2 => {
            let to = body.take()?;
            if request.opcode == op::RENAME2 {
                body.take::<u64>()?;
            }
            ("rename", vec![(node, Some(body.name()?), Use::Move), (to, Some(body.name()?), Use::Move)])
        }
        _ => ("", Vec::new()),
    })
}

impl Gates {
    pub fn set(&mut self, encoded: &[u8]) {
        let decode = |record: &[u8]| {
            let (access, path) = record.split_first()?;
            let access = [Access::Allow, Access::ReadOnly, Access::Deny][usize::from(access - b'0')];
            Some(Rule { path: OsStr::from_bytes(path).into(), access })
        };
        self.rules = encoded.split(|&byte| byte == 0).filter_map(decode).collect();
    }

    pub fn take_refused(&mut self) -> Vec<u8> {
        let encode = |Denial { unix_nanos, operation, path }| {
            [format!("{unix_nanos} {operation} ").as_bytes(), path.as_os_str().as_bytes(), b"\0"].concat()
        };
        self.refused.drain(..).flat_map(encode).collect()
    }

    /// The nearest gate decides, and of two on one path the stricter.
    fn allows(&self, path: &Path, used: Use) -> bool {
        let above = self.rules.iter().filter(|rule| path.starts_with(&rule.path));
        let nearest = above.map(|rule| (rule.path.as_os_str().len(), rule.access)).max();
        let most = if used == Use::Read { Access::ReadOnly } else { Access::Allow };
        let holds_a_gate = || self.rules.iter().any(|rule| rule.path.starts_with(path) && rule.path != path);
        nearest.is_none_or(|(_, access)| access <= most) && !(used == Use::Move && holds_a_gate())
    }

    pub fn admit(&mut self, nodes: &Nodes, request: &Request, body: Body) -> Result<()> {
        if self.rules.is_empty() {
            return Ok(());
        }
        let whereabouts =
            |node| Ok::<_, Errno>(readlinkat(CWD, path_of(&nodes.get(node)?.fd), [])?.into_bytes());
        let (operation, targets) = targets(request, body)?;
        for (node, name, used) in targets {
            let (root, place) = (PathBuf::from(OsString::from_vec(whereabouts(ROOT)?)), whereabouts(node)?);
            // The kernel adds that to the name of a file that has been removed or replaced. It may also be the name.
            for place in [Some(&place[..]), place.strip_suffix(b" (deleted)")].into_iter().flatten() {
                let Ok(path) = Path::new(OsStr::from_bytes(place)).strip_prefix(&root) else { continue };
                let path =
                    name.map_or_else(|| path.into(), |name| path.join(OsStr::from_bytes(name.to_bytes())));
                if !self.allows(&path, used) {
                    let unix_nanos = SystemTime::UNIX_EPOCH
                        .elapsed()
                        .map_or(0, |now| now.as_nanos().try_into().unwrap_or(0));
                    self.refused.drain(..self.refused.len().saturating_sub(MAX_REFUSALS - 1));
                    self.refused.push_back(Denial { unix_nanos, operation: operation.into(), path });
                    return Err(Errno::ACCESS);
                }
            }
        }
        Ok(())
    }
}
