//! Reads a container's uppers for `smolder diff` and `apply`, and writes the pieces that `smolder undo` sends.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use smolder_config::{Size, container_path};
use smolder_proto::Selection;
use smolder_store::layout::snapshot::{DISK, LOWER};
use smolder_store::reserve::Reserve;

use super::drives::reconcile;
use super::inspect::{InspectedDisks, Inspection, InspectionJail, inspect_suspended_with};
use super::resources::HostResources;
use super::source::CheckpointSource;
use crate::agent::AgentClient;
use crate::containers::{Container, Containers, PieceBudget};
use crate::error::{Context, Error, Result};
use crate::request::ChangesQuery;
use crate::spool::{ChangeSpool, Changes, Tree};
use crate::task::{BoxFuture, with_timeout};
use crate::vm::Snapshot;

/// One read of a container's uppers into a spool.
struct Reader {
    /// The trees to read, each with its number in the guest and the paths that are wanted of it.
    trees: Vec<(u32, Tree, Selection)>,
    budget: PieceBudget,
    spool: ChangeSpool,
    timeout: Duration,
}

impl Reader {
    fn new(resources: &HostResources, container: &Container, query: &ChangesQuery) -> Result<Self> {
        let paths = query.selection.paths.iter().map(|path| container_path(OsStr::from_bytes(path)));
        let paths: Vec<PathBuf> = paths.collect::<Result<_, _>>().map_err(Error::Invalid)?;
        let mut selected = Vec::new();
        for (number, tree) in (0..).zip(trees(resources, container)).skip(query.only_staged.into()) {
            let within = smolder_changes::narrow(&paths, tree.path.as_ref());
            if !within.is_empty() {
                let paths = within.iter().map(|path| path.as_os_str().as_bytes().into()).collect();
                selected.push((
                    number,
                    tree,
                    Selection { paths, largest_file: query.selection.largest_file },
                ));
            }
        }
        let image = container.upper.snapshot_dir().join(DISK).metadata().context("find the image's disk")?;
        Ok(Self {
            trees: selected,
            budget: PieceBudget::for_changes(container.upper.size(), image.len()),
            spool: ChangeSpool::new(&resources.host.cleanup.dir),
            timeout: resources.spec.config.timeouts.snapshot.0,
        })
    }

    async fn read(mut self, agent: AgentClient) -> Result<ChangeSpool> {
        let agent = agent.with_timeout(self.timeout);
        let read = async move {
            if self.trees.iter().any(|&(number, ..)| number > 0) {
                agent.flush_staged().await?;
            }
            let mount_points = agent.mount_points().await?;
            for (number, tree, selection) in self.trees {
                self.spool.push(Changes::Tree(Tree { mount_points: mount_points.clone(), ..tree })).await?;
                let mut selection = Some(selection);
                let mut is_complete = false;
                while !is_complete {
                    let pieces = agent.read_files(number, selection.take()).await?;
                    self.budget.take_from_guest(&pieces)?;
                    is_complete = pieces.is_empty();
                    self.spool.push(Changes::Pieces(pieces)).await?;
                }
            }
            Ok(self.spool)
        };
        with_timeout(self.timeout, "reading the container's files", read).await
    }
}

/// Returns the container whose changes `query` is about. A pod's staged directories belong to the whole pod, so a query
/// about them alone works however many containers run.
fn container_to_read<'a>(
    resources: &HostResources,
    containers: &'a Containers,
    query: &ChangesQuery,
) -> Result<&'a Container> {
    let staged = &resources.storage.staged;
    let is_staged =
        |path: &Vec<u8>| staged.paths().iter().any(|dir| Path::new(OsStr::from_bytes(path)).starts_with(dir));
    let paths = &query.selection.paths;
    let is_only_staged = query.only_staged || (!paths.is_empty() && paths.iter().all(is_staged));
    match containers.workload() {
        Err(_) if is_only_staged && query.checkpoint.is_none() => {
            let mut living = containers.living().map(|(_, container)| container);
            Ok(living
                .find(|container| !staged.shares_of(container).is_empty())
                .unwrap_or(containers.sandbox()))
        }
        workload => Ok(workload?.1),
    }
}

/// Returns the container's root and its staged directories, in the order of their numbers in the guest.
fn trees(resources: &HostResources, container: &Container) -> Vec<Tree> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let root =
        Tree { path: "/".into(), base: text(&container.upper.snapshot_dir().join(LOWER)), ..Tree::default() };
    let staged = resources.storage.config.get().staged.iter().map(|staged| Tree {
        path: text(&staged.path),
        base: text(&staged.source),
        baseline: text(resources.storage.staged.baseline()),
        ..Tree::default()
    });
    [root].into_iter().chain(staged).collect()
}

/// Returns a job that reads a checkpoint's changes, or those of the running guest while its processes run on.
pub fn read_concurrently(
    resources: &HostResources,
    containers: &Containers,
    query: &ChangesQuery,
) -> Result<BoxFuture<Result<ChangeSpool>>> {
    let workload = container_to_read(resources, containers, query)?;
    let reader = Reader::new(resources, workload, query)?;
    let Some(name) = query.checkpoint.clone() else {
        return Ok(Box::pin(reader.read(workload.agent.clone())));
    };
    let spec = Rc::clone(&resources.spec);
    let host = Rc::clone(&resources.host);
    let image = workload.image.disk.clone();
    let staged = resources.storage.staged.paths().to_vec();
    Ok(Box::pin(async move {
        let source = CheckpointSource::open(&spec, &name).await?;
        let record = &source.record;
        if record.image.disk != image || record.metadata.storage.staged != staged {
            return Err(source.incompatible("it is of another image, or has other staged directories"));
        }
        let container = record.guest.pod_container.as_ref().map_or(0, |container| container.number);
        let disks = InspectedDisks::Disposable { upper_is_on_disk: record.guest.upper_is_on_disk };
        let snapshot = Snapshot::new(source.checkpoint.files.0.clone(), Reserve::new(&spec.config), None);
        let inspection =
            Inspection::start(&host, InspectionJail::Checkpoint, &snapshot, disks, &spec.config.timeouts)
                .await?;
        let spool = reader.read(inspection.agent().for_container(container)).await;
        inspection.end(spool).await
    }))
}

/// Reads the changes of the running guest while its processes are frozen.
pub async fn read_frozen(
    resources: &HostResources,
    containers: &Containers,
    query: &ChangesQuery,
) -> Result<ChangeSpool> {
    let workload = container_to_read(resources, containers, query)?;
    let reader = Reader::new(resources, workload, query)?;
    resources.agent.while_frozen(reader.read(workload.agent.clone())).await
}

/// Reads the changes of the suspended guest, with the files that have been copied into the container since it was
/// suspended.
pub async fn read_suspended(
    resources: &HostResources,
    containers: &Containers,
    query: &ChangesQuery,
) -> Result<ChangeSpool> {
    let workload = container_to_read(resources, containers, query)?;
    let reader = Reader::new(resources, workload, query)?;
    let disks = if workload.upper.has_host_writes().await? {
        InspectedDisks::Disposable { upper_is_on_disk: resources.vm_size.upper.is_on_disk }
    } else {
        InspectedDisks::Original
    };
    let read = async |guest: &AgentClient| {
        let agent = guest.for_container(workload.agent.container());
        if disks != InspectedDisks::Original {
            workload.upper.copy_host_writes(&agent).await?;
        }
        reader.read(agent).await
    };
    inspect_suspended_with(resources, disks, read).await
}

/// Applies changes to the running guest while its processes are frozen.
pub async fn write(resources: &mut HostResources, containers: &Containers, spool: ChangeSpool) -> Result<()> {
    let write = async {
        let written = write_trees(resources, containers.workload()?.1, spool).await;
        // A directory that a gate is on may have been made anew, so the gates are applied again.
        written.and(reconcile(resources, containers).await)
    };
    containers.agent().while_frozen(write).await
}

/// Has the guest release what has been applied from its staged directories.
pub async fn release_applied(resources: &HostResources) -> Result<()> {
    resources.storage.staged.release_applied(&resources.with_file_timeout(&resources.agent)).await
}

async fn write_trees(resources: &HostResources, container: &Container, mut spool: ChangeSpool) -> Result<()> {
    let known = trees(resources, container);
    let agent = resources.with_file_timeout(&container.agent);
    let mut number = 0;
    let mut from_start = true;
    while let Some(changes) = spool.next().await? {
        match changes {
            Changes::Tree(tree) => {
                check_free_space(container, &agent, tree.bytes).await?;
                let found = (0..).zip(&known).find(|(_, known)| known.path == tree.path);
                number = found.ok_or_else(|| Error::invalid("it has no such tree"))?.0;
                from_start = true;
            }
            Changes::Pieces(pieces) => {
                agent.write_files(number, std::mem::take(&mut from_start), pieces).await?
            }
        }
    }
    Ok(())
}

async fn check_free_space(container: &Container, agent: &AgentClient, needed: u64) -> Result<()> {
    let free = container.upper.size().size.0.saturating_sub(agent.stats(&[], false).await?.upper_bytes);
    if needed > free {
        return Err(Error::Invalid(format!(
            "that takes {} of its upper, where {} are free; see `smolder resize`",
            Size(needed),
            Size(free)
        )));
    }
    Ok(())
}
