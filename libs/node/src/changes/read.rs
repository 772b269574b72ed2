//! Reads a container's overlays, which this module calls *trees*: from its shim, or from its containerd snapshot
//! once its task has ended.

use std::fs;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use smolder_changes::narrow;
use smolder_config::Config;
use smolder_confine::{Access, Fd};
use smolder_containerd::Client;
use smolder_journal::{SavedUpper, SavedUppers, read_pieces, write_pieces};
use smolder_proto::Selection;
use smolder_proto::control::{self, ReadChangesRequest};
use smolder_rootfs::{ConvertedRoot, HostWrites};
use smolder_store::StorageConfig;
use smolder_store::layout::snapshot;
use smolder_upper::Pieces;
use tonic::Code;

use super::tree::Tree;
use crate::containers::{Files, KnownContainer};
use crate::control::{Connection, shim_error};
use crate::error::{Error, Result};
use crate::namespace::Target;
use crate::spec;

const ONLY_THE_GUEST_CAN_READ: &str = "its files are on a disk that only its guest can read; start it first";

/// Which part and which state of a container's trees to read.
#[derive(Clone, Copy, Default)]
pub(super) struct Query<'a> {
    /// Paths in the container. An empty list selects everything.
    pub paths: &'a [PathBuf],
    /// The checkpoint to read in place of the present state.
    pub checkpoint: Option<&'a str>,
    /// A larger file comes with a digest in place of its data.
    pub max_file_bytes: u64,
    /// Whether to leave out the container's root.
    pub only_staged: bool,
    /// Whether to freeze the container, so that everything is read at one instant.
    pub freeze: bool,
}

impl Query<'_> {
    fn selection(&self, paths: &[PathBuf]) -> Selection {
        let paths = paths.iter().map(|path| path.as_os_str().as_bytes().into()).collect();
        Selection { paths, largest_file: self.max_file_bytes }
    }
}

/// Reads the trees. Fails if one of the query's paths is in none of them.
pub(super) async fn read_trees(
    config: &Config,
    target: &mut Target<'_>,
    query: Query<'_>,
) -> Result<Vec<Tree>> {
    let trees = match target {
        Target::Live(connection) => read_from_shim(config, connection, query).await?,
        Target::Stopped(container) => read_stopped(config, container, query).await?,
    };
    for path in query.paths {
        if trees.iter().all(|tree| tree.select(std::slice::from_ref(path)).is_empty()) {
            let reason = if query.only_staged {
                "is in no staged directory"
            } else {
                "is on a mount, whose changes are not kept apart"
            };
            return Err(Error::InvalidArgument(format!("{path:?} {reason}")));
        }
    }
    Ok(trees)
}

pub(super) async fn read_from_shim(
    config: &Config,
    connection: &mut Connection<'_>,
    query: Query<'_>,
) -> Result<Vec<Tree>> {
    let request = ReadChangesRequest {
        checkpoint: query.checkpoint.unwrap_or_default().into(),
        selection: Some(query.selection(query.paths)),
        only_staged: query.only_staged,
        still: query.freeze,
    };
    let mut stream = connection.read_changes(request).await?;
    let mut trees = Vec::new();
    while let Some(message) = stream.message().await.map_err(shim_error)? {
        if let Some(header) = &message.tree {
            trees.push(Tree::new(config, header, query.paths)?);
        }
        let tree = trees.last_mut().ok_or_else(|| Error::Shim {
            code: Code::Internal,
            message: "its shim sent files before naming their tree".into(),
        })?;
        for piece in message.pieces {
            tree.push(piece)?;
        }
    }
    Ok(trees)
}

async fn read_stopped(config: &Config, container: &KnownContainer, query: Query<'_>) -> Result<Vec<Tree>> {
    if query.checkpoint.is_some() {
        return Err(Error::precondition("only a task can read a checkpoint; start the container first"));
    }
    let (snapshot_dir, host_writes) = match &container.files {
        Files::Snapshot(containerd, key) => {
            let (upper, image) = overlay_dirs(containerd, key).await?;
            (Path::new(&image).with_file_name(""), Some(HostWrites::of_upper(upper.as_ref())?))
        }
        Files::Converted(dir) => (dir.clone(), converted_host_writes(config, dir)?),
    };
    if has_suspended_sandbox(&snapshot_dir) {
        return Err(Error::StoredChanges);
    }
    let mut trees = Vec::new();
    if !query.only_staged {
        let mount_points = mount_points(container, &StorageConfig::load(&snapshot_dir)?);
        let base = snapshot_dir.join(snapshot::LOWER).to_string_lossy().into();
        let root = control::Tree { path: "/".into(), base, mount_points, ..Default::default() };
        let saved = SavedUppers::open(&snapshot_dir)?.resolved_root()?;
        trees.push(build_tree(config, &root, query, host_writes, saved)?);
    }
    trees.extend(read_saved(config, container, &snapshot_dir, query)?);
    Ok(trees)
}

/// Reads the staged directories as they were last saved in a container's containerd snapshot.
pub(super) fn read_saved(
    config: &Config,
    container: &KnownContainer,
    snapshot_dir: &Path,
    query: Query<'_>,
) -> Result<Vec<Tree>> {
    let storage = StorageConfig::load(snapshot_dir)?;
    if storage.staged.is_empty() {
        return Ok(Vec::new());
    }
    let saved = SavedUppers::open(snapshot_dir)?;
    let mount_points = mount_points(container, &storage);
    let mut trees = Vec::new();
    for (number, staged) in (1..).zip(storage.staged) {
        let header = control::Tree {
            path: staged.path.to_string_lossy().into(),
            base: staged.source.to_string_lossy().into(),
            survey: snapshot_dir.join(snapshot::BASELINE).to_string_lossy().into(),
            mount_points: mount_points.clone(),
            ..Default::default()
        };
        trees.push(build_tree(config, &header, query, None, saved.upper(number)?)?);
    }
    Ok(trees)
}

/// Returns what programs on the host have written to a converted root filesystem since its task ended.
fn converted_host_writes(config: &Config, dir: &Path) -> Result<Option<HostWrites>> {
    if [snapshot::UNSAVED, snapshot::UPPER_DISK].iter().all(|name| dir.join(name).exists()) {
        return Err(Error::precondition(ONLY_THE_GUEST_CAN_READ));
    }
    // The shim of a task that has ended keeps the directory until the task is deleted.
    match ConvertedRoot::open_stopped(config, dir).map_err(io::Error::from)? {
        Some(root) if root.record().root.is_writable() => Ok(root.host_writes()?),
        _ => Ok(None),
    }
}

/// Returns the upper directory of a container's overlay on the host, and the directory of its image.
async fn overlay_dirs(containerd: &Client, snapshot_key: &str) -> Result<(String, String)> {
    let mounts = containerd.snapshot_mounts(snapshot_key).await?;
    let option =
        |name| mounts.iter().flat_map(|mount| &mount.options).find_map(|option| option.strip_prefix(name));
    let (Some(upper), Some(lowers)) = (option("upperdir="), option("lowerdir=")) else {
        return Err(Error::precondition("its root cannot be written to"));
    };
    if lowers.contains(snapshot::STALE_UPPER) {
        return Err(Error::precondition(ONLY_THE_GUEST_CAN_READ));
    }
    let image = lowers.rsplit_once(':').map_or(lowers, |(_, lowest)| lowest);
    Ok((upper.into(), image.into()))
}

fn has_suspended_sandbox(snapshot_dir: &Path) -> bool {
    let mut sandboxes = fs::read_dir(snapshot_dir.join(snapshot::SANDBOXES)).into_iter().flatten().flatten();
    sandboxes.any(|sandbox| sandbox.path().join(snapshot::SUSPEND_RECORD).exists())
}

/// Returns the paths at which the container has its spec's mounts, its volumes and its drives.
fn mount_points(container: &KnownContainer, storage: &StorageConfig) -> Vec<Vec<u8>> {
    let spec = &container.spec;
    let destinations = spec::mounts(spec).filter_map(|mount| mount["destination"].as_str());
    let annotated = spec::annotations(spec)
        .filter(|(key, _)| key.starts_with("smolder.volume.") || key.starts_with("smolder.drive."))
        .filter_map(|(_, mount)| mount.split(':').next());
    let attached = storage.drives.iter().flatten().filter_map(|drive| drive.path.to_str());
    destinations.chain(annotated).chain(attached).map(|path| path.as_bytes().into()).collect()
}

/// Reads the tree that has `host_writes` over the `saved` upper. A task that crashed or never ran has saved none.
fn build_tree(
    config: &Config,
    header: &control::Tree,
    query: Query<'_>,
    host_writes: Option<HostWrites>,
    saved: Option<SavedUpper>,
) -> Result<Tree> {
    let mut tree = Tree::new(config, header, query.paths)?;
    if tree.has_selection() {
        let Selection { paths, largest_file } = query.selection(&narrow(query.paths, header.path.as_ref()));
        let uppers = StoredUppers { host_writes, saved, paths, largest_file };
        for piece in
            read_pieces(smolder_confine::stream(Access::ReadDirectories, uppers, StoredUppers::write)?)
        {
            tree.push(piece?)?;
        }
    }
    Ok(tree)
}

/// The uppers of one tree and the [`Selection`] to read of them, as a parser process takes them.
#[derive(Serialize, Deserialize)]
struct StoredUppers {
    host_writes: Option<HostWrites>,
    saved: Option<SavedUpper>,
    paths: Vec<Vec<u8>>,
    largest_file: u64,
}

impl StoredUppers {
    fn write((Self { host_writes, saved, paths, largest_file }, pipe): (Self, Fd)) -> io::Result<()> {
        let mut uppers = Vec::from_iter(host_writes.as_ref().map(HostWrites::source).transpose()?);
        if let Some(saved) = saved {
            uppers.extend(saved.source()?);
        }
        if uppers.is_empty() {
            return Ok(());
        }
        write_pieces(Pieces::new(uppers).select(Selection { paths, largest_file }), &pipe)
    }
}
