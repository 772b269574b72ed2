//! What the clerk does for each errand. `agent.proto` describes them.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{UnmountFlags, unmount};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use smolder_proto::fs_request::Kind;
use smolder_proto::{FsRequest, Gates, Mount, ReadFiles, Response, WriteFiles};
use smolder_upper::{Applier, Pieces};

use crate::child::rootfs;
use crate::gates::{Keeper, Plan};
use crate::mounts::Mounted;
use crate::root::Tree;

pub struct Desk {
    container: u32,
    /// Its own folder in `/proc` and its own mount namespace, which the container's namespace does not show.
    process: File,
    home: File,
    reading: Option<Pieces>,
    writing: Option<Applier>,
    keeper: Option<Keeper>,
}

fn bytes(path: PathBuf) -> Vec<u8> {
    path.into_os_string().into_vec()
}

impl Desk {
    pub fn new(container: u32) -> Result<Self> {
        let (process, home) = (File::open("/proc/self")?, File::open("/proc/self/ns/mnt")?);
        Ok(Self { container, process, home, reading: None, writing: None, keeper: None })
    }

    pub fn perform(&mut self, FsRequest { kind, namespace }: FsRequest) -> Result<Response> {
        let mut answer = Response::default();
        match kind.context("this guest's agent is too old for the request")? {
            Kind::Stage(stage) => self.tree(stage.tree).stage(stage.share)?,
            Kind::Read(read) => answer.pieces = self.read(read)?,
            Kind::Write(write) => self.write(write)?,
            Kind::MountPoints(_) => {
                let mounts = self.inside(namespace, Ok)?;
                answer.paths = mounts.into_iter().map(|mount| bytes(mount.point)).collect();
            }
            Kind::Resolve(path) => {
                answer.paths = vec![bytes(self.inside(namespace, |mounts| resolve(&path, &mounts))?)]
            }
            Kind::Gates(gates) => answer.paths = self.gate(namespace, &gates)?,
            Kind::Refusals(_) => {
                answer.refusals = self.keeper.iter_mut().flat_map(Keeper::take_refusals).collect()
            }
            Kind::Attach(mount) => self.attach(namespace, &mount)?,
            Kind::Detach(path) => {
                match self.inside(namespace, |_| Ok(unmount(path, UnmountFlags::DETACH)))? {
                    // A privileged container has done that, or the host has removed its mount point.
                    Err(rustix::io::Errno::INVAL | rustix::io::Errno::NOENT) => {}
                    unmounted => unmounted?,
                }
            }
        }
        Ok(answer)
    }

    fn tree(&self, number: u32) -> Tree {
        Tree { container: self.container, number }
    }

    /// Does `work` with the container's root and mounts.
    fn inside<T>(&self, namespace: u32, work: impl FnOnce(Vec<Mounted>) -> Result<T>) -> Result<T> {
        let enter =
            |namespace: &File| move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount));
        ensure!(namespace > 0, "the container has not been created");
        enter(&File::open(format!("/proc/1/fd/{namespace}"))?)?;
        let done = (|| {
            let mut table = Vec::new();
            File::from(openat(&self.process, "mountinfo", OFlags::RDONLY, Mode::empty())?)
                .read_to_end(&mut table)?;
            work(Mounted::list(&table))
        })();
        enter(&self.home).expect("it may always go back");
        done
    }

    fn read(&mut self, ReadFiles { tree, selection }: ReadFiles) -> Result<Vec<smolder_proto::Piece>> {
        if let Some(selection) = selection {
            self.reading = Some(Pieces::of(&[self.tree(tree).upper()])?.only(selection));
        }
        let mut pieces = self.reading.take().context("the upper is not being read")?;
        let batch = smolder_upper::batch(&mut pieces)?;
        self.reading = (!batch.is_empty()).then_some(pieces);
        Ok(batch)
    }

    fn write(&mut self, WriteFiles { tree, from_start, pieces }: WriteFiles) -> Result<()> {
        if from_start {
            self.writing = Some(Applier::new(self.tree(tree).merged().as_ref()));
        }
        self.writing = self.writing.take().context("the tree is not being written")?.take_batch(pieces)?;
        Ok(())
    }

    fn gate(&mut self, namespace: u32, Gates { gates, places }: &Gates) -> Result<Vec<Vec<u8>>> {
        let resolve =
            |place: &String| bytes(Path::new(place).canonicalize().unwrap_or_else(|_| place.into()));
        let (plan, places) = self.inside(namespace, |mounts| {
            Ok((Plan::of(gates, &mounts)?, places.iter().map(resolve).collect()))
        })?;
        if self.keeper.is_none() && plan.is_needed() {
            self.keeper = Some(Keeper::start(self.container)?);
        }
        self.keeper.as_mut().map_or(Ok(()), |keeper| keeper.follow(plan)).map(|()| places)
    }

    fn attach(&self, namespace: u32, wanted: &Mount) -> Result<()> {
        let source = rootfs::take(wanted)?.context("it is no bind mount")?;
        self.inside(namespace, |mounts| {
            let place = Path::new(&wanted.destination).canonicalize().ok();
            let covered = mounts
                .iter()
                .find(|mount| place.as_ref().is_some_and(|place| mount.point.starts_with(place)));
            ensure!(covered.is_none(), "something is already mounted on or under {:?}", wanted.destination);
            rootfs::bind(source, wanted).with_context(|| format!("cannot mount on {:?}", wanted.destination))
        })
    }
}

fn resolve(path: &str, mounts: &[Mounted]) -> Result<PathBuf> {
    let plain = Path::new(path).canonicalize().with_context(|| format!("{path:?} is not in the sandbox"))?;
    let mount = Mounted::holding(mounts, &plain).context("it is on no mount")?;
    ensure!(
        !plain.starts_with("/proc") && !plain.starts_with("/sys"),
        "{path:?} is the kernel's, and has no gates"
    );
    ensure!(
        mount.is_the_guests() || mount.kind == "fuse",
        "{path:?} is in {}, which has no gates",
        mount.kind
    );
    Ok(plain)
}
