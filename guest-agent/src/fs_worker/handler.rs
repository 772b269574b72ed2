//! The code that runs in the filesystem worker. `agent.proto` describes each request.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use smolder_proto::fs_request::Kind;
use smolder_proto::{FsRequest, Gates, Mount, Piece, ReadFiles, Response, SHARES_DIR, WriteFiles};
use smolder_upper::{Applier, DirSource, Pieces, Resolver, Source};

use super::Requests;
use crate::child::mounts;
use crate::gates::{Enforcer, RuleSet};
use crate::memory;
use crate::mountinfo::MountTable;
use crate::overlay::{Overlay, image_path};

/// Answers the agent's requests about a container until the agent closes the socket.
pub fn serve(container: u32, socket: &UnixStream) -> Result<()> {
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    rustix::process::umask(Mode::empty());
    let mut handler = Handler::new(container)?;
    let mut requests = Requests::new(socket);
    while requests.serve_next(|request| handler.handle(request))? {}
    Ok(())
}

/// The state that a worker keeps between requests.
struct Handler {
    container: u32,
    /// The worker's directory in `/proc`, which the container's mount namespace does not show.
    proc_self: File,
    /// The worker's own mount namespace, to which it returns from the container's.
    own_namespace: File,
    /// The read of an upper that is in progress.
    reader: Option<Pieces>,
    /// The write to an overlay that is in progress.
    writer: Option<Applier>,
    /// The enforcer of the path rules, which starts with the first rule that needs it.
    enforcer: Option<Enforcer>,
}

impl Handler {
    fn new(container: u32) -> Result<Self> {
        let proc_self = File::open("/proc/self")?;
        let own_namespace = File::open("/proc/self/ns/mnt")?;
        Ok(Self { container, proc_self, own_namespace, reader: None, writer: None, enforcer: None })
    }

    fn handle(&mut self, FsRequest { kind, namespace }: FsRequest) -> Result<Response> {
        let mut response = Response::default();
        match kind.context("this guest's agent is too old for the request")? {
            Kind::FlushStaged(_) => crate::staged::flush_all(),
            Kind::FlushShares(_) => flush_shares()?,
            Kind::Release(applied) => {
                // This call returns only when the guest's cache of the shares has all that the apply has written.
                rustix::fs::statfs(SHARES_DIR)?;
                for entry in &applied.entries {
                    smolder_fuse::staged::release(self.overlay(entry.tree).merged_path().as_ref(), entry)?;
                }
            }
            Kind::Read(read) => response.pieces = self.read(read)?,
            Kind::Write(write) => self.write(write)?,
            Kind::MountPoints(_) => {
                let mounts = self.in_container(namespace, Ok)?;
                response.paths = mounts.iter().map(|mount| into_bytes(mount.mount_point.clone())).collect();
            }
            Kind::Resolve(path) => {
                let resolved = self.in_container(namespace, |mounts| resolve_gate_path(&path, &mounts))?;
                response.paths = vec![into_bytes(resolved)];
            }
            Kind::Gates(gates) => response.paths = self.set_gates(namespace, &gates)?,
            Kind::Refusals(_) => {
                response.refusals = self.enforcer.as_mut().map(Enforcer::take_denials).unwrap_or_default();
            }
            Kind::Attach(mount) => self.attach(namespace, &mount)?,
            Kind::Stage(_) | Kind::Save(_) => bail!("the request is not for this worker"),
            Kind::Detach(path) => self.detach(namespace, &path)?,
        }
        Ok(response)
    }

    fn overlay(&self, index: u32) -> Overlay {
        Overlay::new(self.container, index)
    }

    /// Runs `work` in the container's mount namespace, which is the agent's descriptor number `namespace`.
    fn in_container<T>(&self, namespace: u32, work: impl FnOnce(MountTable) -> Result<T>) -> Result<T> {
        ensure!(namespace > 0, "the container has not been created");
        enter_mount_namespace(&File::open(format!("/proc/1/fd/{namespace}"))?)?;
        let result = self.read_mount_table().and_then(work);
        enter_mount_namespace(&self.own_namespace).expect("a process may return to its own namespace");
        result
    }

    fn read_mount_table(&self) -> Result<MountTable> {
        let mut mountinfo = Vec::new();
        File::from(openat(&self.proc_self, "mountinfo", OFlags::RDONLY, Mode::empty())?)
            .read_to_end(&mut mountinfo)?;
        Ok(MountTable::parse(&mountinfo))
    }

    fn read(&mut self, ReadFiles { tree, selection }: ReadFiles) -> Result<Vec<Piece>> {
        if let Some(selection) = selection {
            let mut upper: Box<dyn Source> =
                Box::new(DirSource::open(self.overlay(tree).upper_path().as_ref())?);
            if tree == 0 {
                upper = Box::new(Resolver::new(upper, image_path(self.container).as_ref())?);
            }
            self.reader = Some(Pieces::new(vec![upper]).select(selection));
        }
        let mut reader = self.reader.take().context("the upper is not being read")?;
        let batch = smolder_upper::batch(&mut reader)?;
        if !batch.is_empty() {
            self.reader = Some(reader);
        }
        Ok(batch)
    }

    fn write(&mut self, WriteFiles { tree, from_start, pieces }: WriteFiles) -> Result<()> {
        if from_start {
            self.writer = Some(Applier::new(self.overlay(tree).merged_path().as_ref()));
        }
        let writer = self.writer.take().context("the tree is not being written")?;
        self.writer = writer.apply_batch(pieces)?;
        Ok(())
    }

    /// Replaces the path rules, and returns the paths in `request.places` with their links resolved.
    fn set_gates(&mut self, namespace: u32, request: &Gates) -> Result<Vec<Vec<u8>>> {
        let resolve =
            |path: &String| into_bytes(Path::new(path).canonicalize().unwrap_or_else(|_| path.into()));
        let (rules, resolved) = self.in_container(namespace, |mounts| {
            let rules = RuleSet::new(&request.gates, &mounts)?;
            Ok((rules, request.places.iter().map(resolve).collect()))
        })?;
        if self.enforcer.is_none() && rules.needs_enforcer() {
            self.enforcer = Some(Enforcer::start(self.container)?);
        }
        if let Some(enforcer) = &mut self.enforcer {
            enforcer.replace_rules(rules)?;
        }
        Ok(resolved)
    }

    fn attach(&self, namespace: u32, spec: &Mount) -> Result<()> {
        let destination = &spec.destination;
        let source = mounts::clone_source(spec)?.context("only a bind mount can be attached")?;
        self.in_container(namespace, |mounts| {
            if let Ok(resolved) = Path::new(destination).canonicalize() {
                let hides_a_mount = mounts.iter().any(|mount| mount.mount_point.starts_with(&resolved));
                ensure!(!hides_a_mount, "something is already mounted on or under {destination:?}");
            }
            mounts::bind(source, spec).with_context(|| format!("cannot mount on {destination:?}"))
        })
    }

    fn detach(&self, namespace: u32, path: &str) -> Result<()> {
        self.in_container(namespace, |_| match unmount(path, UnmountFlags::DETACH) {
            // A privileged container has unmounted it already, or the host has removed the mount point.
            Ok(()) | Err(Errno::INVAL | Errno::NOENT) => Ok(()),
            Err(error) => Err(error.into()),
        })
    }
}

fn enter_mount_namespace(namespace: &File) -> rustix::io::Result<()> {
    move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))
}

/// Resolves the symbolic links in as much of `path` as exists, and checks that its filesystem supports path rules.
fn resolve_gate_path(path: &str, mounts: &MountTable) -> Result<PathBuf> {
    let resolve_from = |start: &Path| {
        let rest = Path::new(path).strip_prefix(start).ok()?;
        Some(start.canonicalize().ok()?.join(rest).components().collect())
    };
    let resolved: PathBuf =
        Path::new(path).ancestors().find_map(resolve_from).context("the sandbox has no root")?;
    let mount = mounts.containing(&resolved).context("it is on no mount")?;
    let is_kernel_path = resolved.starts_with("/proc") || resolved.starts_with("/sys");
    ensure!(!is_kernel_path, "{path:?} is the kernel's, and has no gates");
    ensure!(
        mount.is_guest_filesystem() || mount.fs_type == "fuse",
        "{path:?} is in {}, which has no gates",
        mount.fs_type
    );
    Ok(resolved)
}

fn into_bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

/// Writes the shares' dirty pages to the host. FUSE's `syncfs` does not wait for the host's answers, and only the kernel's counters
/// show when they have all come.
fn flush_shares() -> Result<()> {
    const TIMEOUT: Duration = Duration::from_secs(60);
    let synced = match File::open(SHARES_DIR) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        shares => rustix::fs::syncfs(shares?),
    };
    let began = Instant::now();
    while memory::read_meminfo(["Writeback:", "WritebackTmp:"])? != [0, 0] {
        ensure!(began.elapsed() < TIMEOUT, "the host has not taken the mapped pages of the bind mounts");
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(synced?)
}
