//! Watches directories with inotify.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::event::PollFlags;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use smolder_proto::commands::event::Kind;
use smolder_proto::commands::{Change, ChangeKind, Failure, Watch};
use walkdir::WalkDir;

use crate::client::{Client, Closing};
use crate::entry;
use crate::failure::{Context, Result, failure};
use crate::identity::Identity;
use crate::poller::{Poller, Ready};

/// A watcher fails when it has more changes than this to deliver.
const MAX_QUEUED_CHANGES: usize = 16_384;
/// How many bytes may wait for a client before further changes wait in the watcher's queue.
const MAX_UNSENT_BYTES: usize = 64 << 10;
/// The events that are reported, and what they are reported as.
const KINDS: [(ReadFlags, ChangeKind); 6] = [
    (ReadFlags::CREATE, ChangeKind::Create),
    (ReadFlags::MOVED_TO, ChangeKind::Create),
    (ReadFlags::MODIFY, ChangeKind::Write),
    (ReadFlags::DELETE, ChangeKind::Remove),
    (ReadFlags::MOVED_FROM, ChangeKind::Rename),
    (ReadFlags::ATTRIB, ChangeKind::Chmod),
];

/// The container's watchers, by their numbers.
#[derive(Default)]
pub struct WatcherTable {
    /// A watcher that is polled has no client.
    watchers: BTreeMap<u64, (Watcher, Option<Client>)>,
    last_number: u64,
}

pub struct Watcher {
    request: Watch,
    identity: Identity,
    root: PathBuf,
    inotify: OwnedFd,
    /// The path from `root` of each watched directory, by its watch descriptor.
    dirs: BTreeMap<i32, PathBuf>,
    changes: Vec<Change>,
    /// Set once the watcher has missed a change.
    failure: Option<Failure>,
}

impl WatcherTable {
    pub fn add(&mut self, watcher: Watcher, mut client: Client, closing: &mut Closing) {
        self.last_number += 1;
        client.send(Kind::Watcher(self.last_number));
        if watcher.request.is_polled {
            closing.finish(client, Ok(()));
            self.watchers.insert(self.last_number, (watcher, None));
        } else {
            self.watchers.insert(self.last_number, (watcher, Some(client)));
        }
    }

    pub fn poll(&mut self, number: u64, client: &mut Client) -> Result<()> {
        let (watcher, _) = self.watchers.get_mut(&number).ok_or_else(no_such_watcher)?;
        watcher.read_events();
        watcher.deliver(client)
    }

    pub fn remove(&mut self, number: u64) -> Result<()> {
        self.watchers.remove(&number).map(drop).ok_or_else(no_such_watcher)
    }

    pub fn register<'a>(&'a self, poller: &mut Poller<'a>) {
        for (watcher, client) in self.watchers.values() {
            poller.add(&watcher.inotify, PollFlags::IN);
            client.iter().for_each(|client| client.register(poller));
        }
    }

    pub fn advance(&mut self, ready: &Ready, closing: &mut Closing) {
        self.watchers.retain(|_, (watcher, slot)| {
            if ready.has(&watcher.inotify) {
                watcher.read_events();
            }
            let Some(client) = slot else { return true };
            client.advance(ready);
            let delivered =
                if client.unsent_bytes() < MAX_UNSENT_BYTES { watcher.deliver(client) } else { Ok(()) };
            let Some(client) = slot.take_if(|client| client.is_gone() || delivered.is_err()) else {
                return true;
            };
            closing.finish(client, delivered);
            false
        });
    }
}

fn no_such_watcher() -> Failure {
    failure(Errno::NOENT, "there is no such watcher")
}

impl Watcher {
    pub fn new(request: Watch, identity: Identity) -> Result<Self> {
        let root = identity.resolve(&request.path);
        std::fs::read_dir(&root).context(format_args!("watch {root:?}"))?;
        let inotify =
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).context("make a watcher")?;
        let mut watcher = Self {
            request,
            identity,
            root,
            inotify,
            dirs: BTreeMap::new(),
            changes: Vec::new(),
            failure: None,
        };
        watcher.watch_tree("".as_ref(), false)?;
        Ok(watcher)
    }

    fn deliver(&mut self, client: &mut Client) -> Result<()> {
        self.changes.drain(..).for_each(|change| client.send(Kind::Change(change)));
        self.failure.clone().map_or(Ok(()), Err)
    }

    /// Watches `dir`, and those beneath it if the watcher is recursive. With `is_new`, reports what `dir` already holds,
    /// since that was created before there was a watch to see it.
    fn watch_tree(&mut self, dir: &Path, is_new: bool) -> Result<()> {
        self.watch_dir(dir)?;
        let depth = if self.request.is_recursive { usize::MAX } else { 0 };
        for found in WalkDir::new(self.root.join(dir)).max_depth(depth).into_iter().skip(1).flatten() {
            let name = found.path().strip_prefix(&self.root).expect("the walk began under the root");
            if found.file_type().is_dir() {
                self.watch_dir(name)?;
            }
            if is_new {
                self.record(name, ChangeKind::Create);
            }
        }
        Ok(())
    }

    fn watch_dir(&mut self, dir: &Path) -> Result<()> {
        let events = KINDS.iter().fold(0, |bits, (flag, _)| bits | flag.bits());
        let flags = WatchFlags::from_bits_retain(events) | WatchFlags::ONLYDIR | WatchFlags::EXCL_UNLINK;
        match inotify::add_watch(&self.inotify, self.root.join(dir), flags) {
            // The directory has already gone again.
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            added => drop(self.dirs.insert(added.context(format_args!("watch {dir:?}"))?, dir.into())),
        }
        Ok(())
    }

    /// Handles as many events as fit in the queue, so that a busy directory cannot hold up the server.
    fn read_events(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut events = Vec::new();
        while (events.len() < MAX_QUEUED_CHANGES || !reader.is_buffer_empty())
            && let Ok(event) = reader.next()
        {
            let name = event.file_name().map(|name| PathBuf::from(OsStr::from_bytes(name.to_bytes())));
            events.push((event.wd(), event.events(), name));
        }
        for (descriptor, flags, name) in events {
            if let Err(failure) = self.handle_event(descriptor, flags, name) {
                self.failure.get_or_insert(failure);
            }
        }
    }

    fn handle_event(&mut self, descriptor: i32, flags: ReadFlags, name: Option<PathBuf>) -> Result<()> {
        if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
            return Err(overflow());
        }
        if flags.contains(ReadFlags::IGNORED) {
            self.dirs.remove(&descriptor);
        }
        let Some(path) = self.dirs.get(&descriptor).zip(name).map(|(dir, name)| dir.join(name)) else {
            return Ok(());
        };
        let Some(&(_, kind)) = KINDS.iter().find(|(flag, _)| flags.contains(*flag)) else { return Ok(()) };
        self.record(&path, kind);
        if self.request.is_recursive && flags.contains(ReadFlags::ISDIR) {
            match kind {
                ChangeKind::Create => self.watch_tree(&path, true)?,
                ChangeKind::Rename => self.unwatch_tree(&path),
                _ => {}
            }
        }
        Ok(())
    }

    fn unwatch_tree(&mut self, dir: &Path) {
        for (descriptor, _) in self.dirs.extract_if(.., |_, path| path.starts_with(dir)) {
            let _ = inotify::remove_watch(&self.inotify, descriptor);
        }
    }

    fn record(&mut self, name: &Path, kind: ChangeKind) {
        if self.failure.is_some() || self.changes.len() >= MAX_QUEUED_CHANGES {
            self.failure.get_or_insert_with(overflow);
            return;
        }
        let has_entry =
            self.request.includes_entries && !matches!(kind, ChangeKind::Remove | ChangeKind::Rename);
        let entry =
            has_entry.then(|| entry::describe(&self.root.join(name), &self.identity.accounts).ok()).flatten();
        self.changes.push(Change { name: name.to_string_lossy().into(), kind: kind.into(), entry });
    }
}

fn overflow() -> Failure {
    failure(Errno::NOBUFS, "the watcher has missed changes, because they came faster than they were read")
}
