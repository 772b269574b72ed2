//! Gates: path rules for the parts of the served directory that the client may not change, or may not use.
//!
//! Each request is judged by the path that its file has at that moment, which the kernel reports. So a new
//! rule also holds for the files that are open already.

use std::collections::VecDeque;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::nodes::{Nodes, current_path, possible_paths};
use crate::wire::{Body, CreateIn, MkdirIn, MknodIn, OpenIn, ROOT, Request, flag, op};

/// The most denials that are kept, or read from a report.
const MAX_DENIALS: usize = 1000;

/// What a [`Rule`] lets the client do. The variants are in order from the least strict to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// The client may read and write, even beneath a stricter rule.
    Allow,
    /// The client may only read.
    ReadOnly,
    /// The client may neither read nor write.
    Deny,
}

/// A rule for a path, and for everything beneath that path.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// The path, relative to the served directory and with no leading slash.
    pub path: PathBuf,
    /// What the client may do there.
    pub access: Access,
}

/// A request that a rule has refused.
#[derive(Debug, PartialEq)]
pub struct Denial {
    /// When the request was refused.
    pub unix_nanos: u64,
    /// One word for what the client tried, such as `open` or `rename`.
    pub operation: String,
    /// The path that the client tried it on, relative to the served directory.
    pub path: PathBuf,
}

/// The rules of a server, and its latest denials.
#[derive(Default)]
pub(crate) struct Enforcer {
    rules: Vec<Rule>,
    denials: VecDeque<Denial>,
}

/// What a request does with a file.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    /// The file, with all that is beneath it, gets or loses this path.
    Rename,
}

/// A file that a request uses: either a node, or the entry `name` of a node.
pub(crate) struct Target<'a> {
    pub node: u64,
    pub name: Option<&'a CStr>,
    usage: Use,
}

fn bytes_to_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

impl Rule {
    /// Encodes rules for a server. Each is a digit for its access, its path, and a NUL.
    pub fn encode(rules: &[Self]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for rule in rules {
            bytes.push(b'0' + rule.access as u8);
            bytes.extend(rule.path.as_os_str().as_bytes());
            bytes.push(0);
        }
        bytes
    }

    /// Decodes what [`Self::encode`] made. The bytes come from the server's owner, and are trusted.
    fn decode(bytes: &[u8]) -> Vec<Self> {
        let decode_one = |record: &[u8]| {
            let (digit, path) = record.split_first()?;
            let access = [Access::Allow, Access::ReadOnly, Access::Deny][usize::from(digit - b'0')];
            Some(Self { path: bytes_to_path(path).into(), access })
        };
        bytes.split(|&byte| byte == 0).filter_map(decode_one).collect()
    }
}

impl Denial {
    /// Decodes a server's report. The client may have taken the server over, so the report is not trusted:
    /// a malformed record is skipped, and the number of records is bounded.
    pub fn decode(bytes: &[u8]) -> Vec<Self> {
        let decode_one = |record: &[u8]| {
            let mut fields = record.splitn(3, |&byte| byte == b' ');
            let unix_nanos = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
            let operation = str::from_utf8(fields.next()?).ok()?.into();
            Some(Self { unix_nanos, operation, path: bytes_to_path(fields.next()?).into() })
        };
        bytes.split(|&byte| byte == 0).filter_map(decode_one).take(MAX_DENIALS).collect()
    }

    /// Encodes one record of a report: `NANOS OPERATION PATH` and a NUL.
    fn encode(self) -> Vec<u8> {
        let start = format!("{} {} ", self.unix_nanos, self.operation);
        [start.as_bytes(), self.path.as_os_str().as_bytes(), b"\0"].concat()
    }
}

/// Returns a word for a request's operation, and the files that the request would use. Names and attributes
/// can be looked up whatever the rules say, so those requests use no file.
pub(crate) fn targets<'a>(request: &Request, mut body: Body<'a>) -> Result<(&'static str, Vec<Target<'a>>)> {
    let node = request.node;
    let itself = |usage| Target { node, name: None, usage };
    let entry = |name| Target { node, name: Some(name), usage: Use::Write };
    Ok(match request.opcode {
        op::OPEN | op::OPENDIR => {
            let open: OpenIn = body.take()?;
            let flags = OFlags::from_bits_retain(open.flags);
            let writes = flags.intersects(OFlags::RWMODE | OFlags::TRUNC) || open.clears_setid();
            ("open", vec![itself(if writes { Use::Write } else { Use::Read })])
        }
        op::READ | op::READDIR | op::READDIRPLUS => ("use", vec![itself(Use::Read)]),
        // When the client reads from its page cache, this is the only request that it sends.
        op::GETATTR if body.take() == Ok(flag::GETATTR_FH) => ("use", vec![itself(Use::Read)]),
        op::READLINK => ("readlink", vec![itself(Use::Read)]),
        op::WRITE | op::FALLOCATE => ("use", vec![itself(Use::Write)]),
        op::SETATTR | op::SETXATTR | op::REMOVEXATTR => ("change", vec![itself(Use::Write)]),
        op::CREATE => {
            body.take::<CreateIn>()?;
            ("create", vec![entry(body.name()?)])
        }
        op::TMPFILE => ("create", vec![itself(Use::Write)]),
        op::MKNOD => {
            body.take::<MknodIn>()?;
            ("create", vec![entry(body.name()?)])
        }
        op::MKDIR => {
            body.take::<MkdirIn>()?;
            ("mkdir", vec![entry(body.name()?)])
        }
        op::SYMLINK => ("symlink", vec![entry(body.name()?)]),
        op::UNLINK | op::RMDIR => ("remove", vec![entry(body.name()?)]),
        op::LINK => {
            let source = Target { node: body.take()?, name: None, usage: Use::Write };
            ("link", vec![source, entry(body.name()?)])
        }
        op::RENAME | op::RENAME2 => {
            let new_parent = body.take()?;
            if request.opcode == op::RENAME2 {
                let _flags: u64 = body.take()?;
            }
            let old = Target { node, name: Some(body.name()?), usage: Use::Rename };
            let new = Target { node: new_parent, name: Some(body.name()?), usage: Use::Rename };
            ("rename", vec![old, new])
        }
        _ => ("", Vec::new()),
    })
}

impl Enforcer {
    /// Replaces all rules by those that [`Rule::encode`] has encoded.
    pub fn set_rules(&mut self, encoded: &[u8]) {
        self.rules = Rule::decode(encoded);
    }

    /// Returns the denials since the last call, for [`Denial::decode`].
    pub fn take_denials(&mut self) -> Vec<u8> {
        self.denials.drain(..).flat_map(Denial::encode).collect()
    }

    /// Fails with `EACCES`, and records a denial, if a rule forbids the request.
    pub fn check(&mut self, nodes: &Nodes, request: &Request, body: Body) -> Result<()> {
        if self.rules.is_empty() {
            return Ok(());
        }
        let (operation, targets) = targets(request, body)?;
        for target in targets {
            if let Some(path) = self.forbidden_path(nodes, &target)? {
                self.record_denial(operation, path);
                return Err(Errno::ACCESS);
            }
        }
        Ok(())
    }

    /// Returns whether the client may read a node.
    pub fn allows_reading(&self, nodes: &Nodes, node: u64) -> bool {
        self.allows_use(nodes, node, Use::Read)
    }

    /// Returns whether the client may write to a node.
    pub fn allows_writing(&self, nodes: &Nodes, node: u64) -> bool {
        self.allows_use(nodes, node, Use::Write)
    }

    fn allows_use(&self, nodes: &Nodes, node: u64, usage: Use) -> bool {
        self.rules.is_empty() || self.forbidden_path(nodes, &Target { node, name: None, usage }) == Ok(None)
    }

    /// Returns the target's path, if a rule forbids its use. A path that is ambiguous must be allowed in each
    /// of its meanings.
    fn forbidden_path(&self, nodes: &Nodes, target: &Target) -> Result<Option<PathBuf>> {
        let root = current_path(&nodes.get(ROOT)?.fd)?;
        let node = nodes.get(target.node)?;
        let reported = match &node.former_path {
            Some(path) => [&root[..], b"/", path].concat(),
            None => current_path(&node.fd)?,
        };
        for absolute in possible_paths(&reported) {
            let Ok(relative) = bytes_to_path(absolute).strip_prefix(bytes_to_path(&root)) else { continue };
            let path = match target.name {
                Some(name) => relative.join(bytes_to_path(name.to_bytes())),
                None => relative.into(),
            };
            if !self.allows(&path, target.usage) {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    /// The nearest rule at or above `path` decides, and of two rules on one path the stricter does. Also, a
    /// directory with a rule beneath it cannot be renamed, because its files would escape that rule.
    fn allows(&self, path: &Path, usage: Use) -> bool {
        let covering = self.rules.iter().filter(|rule| path.starts_with(&rule.path));
        let nearest = covering.map(|rule| (rule.path.as_os_str().len(), rule.access)).max();
        let strictest_allowing = if usage == Use::Read { Access::ReadOnly } else { Access::Allow };
        if nearest.is_some_and(|(_, access)| access > strictest_allowing) {
            return false;
        }
        let is_beneath = |rule: &Rule| rule.path.starts_with(path) && rule.path != path;
        usage != Use::Rename || !self.rules.iter().any(is_beneath)
    }

    fn record_denial(&mut self, operation: &str, path: PathBuf) {
        if self.denials.len() == MAX_DENIALS {
            self.denials.pop_front();
        }
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let unix_nanos = since_epoch.as_nanos().try_into().unwrap_or(0);
        self.denials.push_back(Denial { unix_nanos, operation: operation.into(), path });
    }
}
