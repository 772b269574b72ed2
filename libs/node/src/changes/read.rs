//! Reads a container's overlays, which this module calls *trees*: from its shim, or from its containerd snapshot
//! once its task has ended.

use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use smolder_changes::narrow;
use smolder_config::Config;
use smolder_containerd::{Client, Container};
use smolder_erofs::{Limits, Replay};
use smolder_proto::control::{self, ReadChangesRequest};
use smolder_proto::{Piece, Selection};
use smolder_store::StorageConfig;
use smolder_store::layout::snapshot;
use smolder_upper::Pieces;
use tonic::Code;

use super::tree::Tree;
use crate::control::{Connection, shim_error};
use crate::error::{Error, Result};
use crate::namespace::Target;
use crate::spec;

/// Which part and which state of a container's trees to read.
#[derive(Clone, Copy, Default)]
pub(super) struct Query<'a> {
    /// Paths in the container. An empty list selects everything.
    pub paths: &'a [PathBuf],
    /// The checkpoint to read in place of the present state.
    pub checkpoint: Option<&'a str>,
    /// A larger file comes with a digest in place of its data.
    pub max_file_bytes: u64,
    /// Read only the staged directories, and all of them at one instant.
    pub for_apply: bool,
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
        Target::Stopped(containerd, container) => {
            read_from_snapshot(config, containerd, container, query).await?
        }
    };
    for path in query.paths {
        if trees.iter().all(|tree| tree.select(std::slice::from_ref(path)).is_empty()) {
            let reason = if query.for_apply {
                "is in no staged directory"
            } else {
                "is on a mount, whose changes are not kept apart"
            };
            return Err(Error::InvalidArgument(format!("{path:?} {reason}")));
        }
    }
    Ok(trees)
}

async fn read_from_shim(
    config: &Config,
    connection: &mut Connection<'_>,
    query: Query<'_>,
) -> Result<Vec<Tree>> {
    let request = ReadChangesRequest {
        checkpoint: query.checkpoint.unwrap_or_default().into(),
        selection: Some(query.selection(query.paths)),
        only_staged: query.for_apply,
        still: query.for_apply,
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

async fn read_from_snapshot(
    config: &Config,
    containerd: &Client,
    container: &Container,
    query: Query<'_>,
) -> Result<Vec<Tree>> {
    if query.checkpoint.is_some() {
        return Err(Error::precondition("only a task can read a checkpoint; start the container first"));
    }
    let (uppers, image) = overlay_dirs(containerd, container).await?;
    let snapshot_dir = Path::new(&image).with_file_name("");
    if has_suspended_sandbox(&snapshot_dir) {
        return Err(Error::StoredChanges);
    }
    let storage = StorageConfig::load(&snapshot_dir)?;
    let mount_points = mount_points(container, &storage)?;
    let root = control::Tree { path: "/".into(), base: image, mount_points, ..Default::default() };

    let mut trees = Vec::new();
    if !query.for_apply {
        let selection = query.selection(&narrow(query.paths, "/".as_ref()));
        trees.push(build_tree(config, &root, query, Pieces::open(&uppers)?.select(selection))?);
    }
    for (number, staged) in (1..).zip(storage.staged) {
        let header = control::Tree {
            path: staged.path.to_string_lossy().into(),
            base: staged.source.to_string_lossy().into(),
            survey: snapshot_dir.join(snapshot::BASELINE).to_string_lossy().into(),
            ..root.clone()
        };
        let limits = Limits { layer_bytes: u64::MAX, entries: config.limits.image_entries };
        trees.push(match File::open(snapshot_dir.join(snapshot::staged_blob(number))) {
            Ok(blob) => build_tree(config, &header, query, Replay::open(blob, limits)?)?,
            // A task that crashed or never ran has saved no staged changes.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Tree::new(config, &header, query.paths)?,
            Err(error) => return Err(error.into()),
        });
    }
    Ok(trees)
}

/// Returns the directories of a container's overlay on the host: those above the image, topmost first, and the image's.
async fn overlay_dirs(containerd: &Client, container: &Container) -> Result<(Vec<String>, String)> {
    let mounts = containerd.snapshot_mounts(&container.snapshot_key).await?;
    let option =
        |name| mounts.iter().flat_map(|mount| &mount.options).find_map(|option| option.strip_prefix(name));
    let (Some(upper), Some(lowers)) = (option("upperdir="), option("lowerdir=")) else {
        return Err(Error::precondition("its root cannot be written to"));
    };
    let mut dirs: Vec<_> = [upper].into_iter().chain(lowers.split(':')).map(str::to_owned).collect();
    let image = dirs.pop().expect("there is an upper and a lower");
    Ok((dirs, image))
}

fn has_suspended_sandbox(snapshot_dir: &Path) -> bool {
    let mut sandboxes = fs::read_dir(snapshot_dir.join(snapshot::SANDBOXES)).into_iter().flatten().flatten();
    sandboxes.any(|sandbox| sandbox.path().join(snapshot::SUSPEND_RECORD).exists())
}

/// Returns the paths at which the container has its spec's mounts, its volumes and its drives.
fn mount_points(container: &Container, storage: &StorageConfig) -> Result<Vec<Vec<u8>>> {
    let spec = spec::read(container)?;
    let destinations = spec::mounts(&spec).filter_map(|mount| mount["destination"].as_str());
    let annotated = spec::annotations(&spec)
        .filter(|(key, _)| key.starts_with("smolder.volume.") || key.starts_with("smolder.drive."))
        .filter_map(|(_, mount)| mount.split(':').next());
    let attached = storage.drives.iter().flatten().filter_map(|drive| drive.path.to_str());
    Ok(destinations.chain(annotated).chain(attached).map(|path| path.as_bytes().into()).collect())
}

fn build_tree(
    config: &Config,
    header: &control::Tree,
    query: Query<'_>,
    pieces: impl Iterator<Item = io::Result<Piece>>,
) -> Result<Tree> {
    let mut tree = Tree::new(config, header, query.paths)?;
    if tree.has_selection() {
        for piece in pieces {
            tree.push(piece?)?;
        }
    }
    Ok(tree)
}
