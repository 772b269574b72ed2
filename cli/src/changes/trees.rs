//! Fetches a container's trees: from its shim, or from its snapshot once its task has ended.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use smolder_changes::{Base, Change, Comparison, Missing, TreeIndex, narrow};
use smolder_config::names::SNAPSHOTTER;
use smolder_containerd::{Client, Container};
use smolder_erofs::{Limits, Replay};
use smolder_proto::control::{self, ReadChangesRequest};
use smolder_proto::{Piece, Selection};
use smolder_store::StorageConfig;
use smolder_store::layout::snapshot;
use smolder_upper::Pieces;

use crate::sandboxes::{Connection, Finder, Place, State, answer};

const STORED: &str = "it sleeps on disk with no task; start the container first";

pub enum Subject<'a> {
    Live(Connection<'a>),
    Ended(Client, Box<Container>),
}

#[derive(Clone, Default)]
pub struct Wanted<'a> {
    /// None is all.
    pub paths: &'a [PathBuf],
    pub checkpoint: Option<String>,
    /// A larger file comes without its data.
    pub largest_file: u64,
    /// For an apply: only the staged directories, and at one instant.
    pub to_apply: bool,
}

pub struct Tree {
    /// In the container.
    pub place: PathBuf,
    pub base: Base,
    /// A staged directory's.
    pub survey: Option<PathBuf>,
    pub outline: TreeIndex,
    /// These two are from its root.
    mount_points: Vec<PathBuf>,
    paths: Vec<PathBuf>,
}

fn unmounted(mut paths: Vec<PathBuf>, mount_points: &[PathBuf]) -> Vec<PathBuf> {
    paths.retain(|path| !mount_points.iter().any(|point| path.starts_with(point)));
    paths
}

impl Tree {
    fn new(at: &Place, told: &control::Tree, paths: &[PathBuf]) -> Result<Self> {
        let (place, survey) = (
            PathBuf::from(&told.path),
            Some(&told.survey).filter(|file| !file.is_empty()).map(PathBuf::from),
        );
        let base =
            if survey.is_some() { Base::staged(told.base.as_ref()) } else { Base::image(told.base.as_ref()) };
        let inside =
            |point: &Vec<u8>| Some(Path::new(OsStr::from_bytes(point)).strip_prefix(&place).ok()?.to_owned());
        let mount_points: Vec<_> = told
            .mount_points
            .iter()
            .filter_map(inside)
            .filter(|point| point.iter().next().is_some())
            .collect();
        let paths = unmounted(narrow(paths, &place), &mount_points);
        Ok(Self {
            base: base.with_context(|| format!("cannot open {}", told.base))?,
            outline: TreeIndex::new(&at.config.root)?,
            place,
            survey,
            mount_points,
            paths,
        })
    }

    /// As the container names it.
    pub fn name(&self, path: &Path) -> PathBuf {
        self.place.join(path).components().collect()
    }

    /// `earlier` has the same trees at a checkpoint, or none.
    pub fn changes<'a>(&'a self, earlier: &'a [Self]) -> Result<Vec<Change<'a>>> {
        let before = earlier.iter().find(|tree| tree.place == self.place).map(|tree| &tree.outline);
        let comparison = Comparison {
            base: &self.base,
            before,
            after: &self.outline,
            mount_points: &self.mount_points,
            paths: &self.paths,
        };
        comparison.changes().map_err(|error| match error.downcast::<Missing>() {
            Ok(Missing(path)) => anyhow!(
                "{:?} is not in the sandbox and was not before, or lies behind a link",
                self.name(&path)
            ),
            Err(error) => error.into(),
        })
    }
}

impl<'a> Subject<'a> {
    pub async fn find(at: &Place<'a>, typed: &str) -> Result<Self> {
        let finder = Finder::new(at.node, at.namespace);
        let (typed, unknown) = match finder.describe(typed).await {
            Ok(sandbox) if sandbox.state == State::Stopped => {
                (sandbox.key.id.as_str().to_owned(), anyhow!("it has stopped"))
            }
            Ok(sandbox) => {
                let connection = at.node.connect(&sandbox.key).await?;
                return connection.map(Self::Live).context(STORED);
            }
            Err(error) => (typed.to_owned(), error),
        };
        let containerd = Client::new(at.config, at.namespace.as_str())?;
        let mut all = containerd.containers().await?;
        all.retain(|container| container.snapshotter == SNAPSHOTTER && !typed.is_empty());
        let rules: [&dyn Fn(&&Container) -> bool; 3] = [
            &|container| container.id == typed,
            &|container| container.labels.get("nerdctl/name") == Some(&typed),
            &|container| container.id.starts_with(&typed),
        ];
        match rules
            .iter()
            .map(|rule| all.iter().filter(rule).collect::<Vec<_>>())
            .find(|found| !found.is_empty())
            .as_deref()
        {
            Some(&[one]) => Ok(Self::Ended(containerd, Box::new(one.clone()))),
            Some(_) => bail!("{typed:?} is ambiguous; give a full ID"),
            None => Err(unknown),
        }
    }

    /// Fails for a path that is in none of them.
    pub async fn read(&mut self, at: &Place<'_>, wanted: &Wanted<'_>) -> Result<Vec<Tree>> {
        let trees = match self {
            Self::Live(connection) => read_live(at, connection, wanted).await?,
            Self::Ended(containerd, container) => read_ended(at, containerd, container, wanted).await?,
        };
        for path in wanted.paths {
            let has = |tree: &Tree| {
                !unmounted(narrow(std::slice::from_ref(path), &tree.place), &tree.mount_points).is_empty()
            };
            let elsewhere = if wanted.to_apply {
                "is in no staged directory"
            } else {
                "is on a mount, whose changes are not kept apart"
            };
            ensure!(trees.iter().any(has), "{path:?} {elsewhere}");
        }
        Ok(trees)
    }
}

async fn read_live(
    at: &Place<'_>,
    connection: &mut Connection<'_>,
    wanted: &Wanted<'_>,
) -> Result<Vec<Tree>> {
    let request = ReadChangesRequest {
        checkpoint: wanted.checkpoint.clone().unwrap_or_default(),
        selection: Some(selection(wanted.paths, wanted)),
        only_staged: wanted.to_apply,
        still: wanted.to_apply,
    };
    let (mut told, mut trees) = (answer(connection.client.read_changes(request).await)?, Vec::new());
    while let Some(changes) = answer(told.message().await.map(tonic::Response::new))? {
        trees.extend(changes.tree.map(|tree| Tree::new(at, &tree, wanted.paths)).transpose()?);
        let tree = trees.last_mut().context("its shim sent pieces of no tree")?;
        changes.pieces.into_iter().try_for_each(|piece| tree.outline.take(piece))?;
    }
    Ok(trees)
}

fn selection(paths: &[PathBuf], wanted: &Wanted) -> Selection {
    Selection {
        paths: paths.iter().map(|path| path.as_os_str().as_bytes().into()).collect(),
        largest_file: wanted.largest_file,
    }
}

async fn read_ended(
    at: &Place<'_>,
    containerd: &Client,
    container: &Container,
    wanted: &Wanted<'_>,
) -> Result<Vec<Tree>> {
    ensure!(wanted.checkpoint.is_none(), "only a task can read a checkpoint; start the container first");
    let mounts = containerd.snapshot_mounts(&container.snapshot_key).await?;
    let option =
        |name| mounts.iter().flat_map(|mount| &mount.options).find_map(|option| option.strip_prefix(name));
    let (upper, lower) =
        option("upperdir=").zip(option("lowerdir=")).context("its root cannot be written to")?;
    let mut layers: Vec<_> = [upper].into_iter().chain(lower.split(':')).collect();
    let image = layers.pop().expect("there are two");
    let folder = Path::new(image).with_file_name("");
    let sandboxes = fs::read_dir(folder.join(snapshot::SANDBOXES)).into_iter().flatten().flatten();
    let sleeps = sandboxes.into_iter().any(|sandbox| sandbox.path().join(snapshot::SUSPEND_RECORD).exists());
    ensure!(!sleeps, STORED);

    let spec: serde_json::Value =
        serde_json::from_slice(&container.spec.as_ref().context("it has no spec")?.value)?;
    let destinations =
        spec["mounts"].as_array().into_iter().flatten().filter_map(|mount| mount["destination"].as_str());
    let attached = spec["annotations"].as_object().into_iter().flatten().filter(|(key, _)| {
        ["smolder.volume.", "smolder.drive."].iter().any(|start| key.to_lowercase().starts_with(start))
    });
    let attached = attached.filter_map(|(_, place)| place.as_str()?.split(':').next());
    let arrangement = StorageConfig::load(&folder)?;
    let drives = arrangement.drives.iter().flatten().filter_map(|drive| drive.path.to_str());
    let mount_points =
        destinations.chain(attached).chain(drives).map(|place| place.as_bytes().into()).collect();
    let (mut told, mut trees) = (
        control::Tree { path: "/".into(), base: image.into(), mount_points, ..Default::default() },
        Vec::new(),
    );
    let mut add = |told: &control::Tree, pieces: &mut dyn Iterator<Item = io::Result<Piece>>| {
        let mut tree = Tree::new(at, told, wanted.paths)?;
        for piece in pieces.take_while(|_| !tree.paths.is_empty()) {
            tree.outline.take(piece?)?;
        }
        trees.push(tree);
        anyhow::Ok(())
    };
    if !wanted.to_apply {
        add(&told, &mut Pieces::of(&layers)?.only(selection(&narrow(wanted.paths, "/".as_ref()), wanted)))?;
    }
    for (number, staged) in (1..).zip(arrangement.staged) {
        [told.path, told.base, told.survey] = [staged.path, staged.source, folder.join(snapshot::BASELINE)]
            .map(|path| path.to_string_lossy().into());
        let limits = Limits { layer_bytes: u64::MAX, entries: at.config.limits.image_entries };
        match File::open(folder.join(snapshot::staged_blob(number))) {
            // Its task crashed, or never ran.
            Err(error) if error.kind() == io::ErrorKind::NotFound => add(&told, &mut std::iter::empty())?,
            blob => add(&told, &mut Replay::of(blob?, limits)?)?,
        }
    }
    Ok(trees)
}
