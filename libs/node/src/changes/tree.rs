//! One overlay of a container: its root filesystem, or a staged directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use smolder_changes::{Base, Change, ChangeKind, Comparison, TreeIndex, narrow};
use smolder_config::Config;
use smolder_proto::{Piece, control};

use crate::error::{Context, Error, Result};
use crate::text::escape_path;

/// A path that was undone or applied. Serialized, it is the released `--json` object.
#[derive(Debug, Serialize)]
pub struct ChangedPath {
    /// The path in the container, as [`escape_path`] writes it.
    pub path: String,
    /// What the container had done to the path.
    #[serde(serialize_with = "serialize_kind")]
    pub change: ChangeKind,
}

impl ChangedPath {
    pub(super) fn new(path: &Path, change: ChangeKind) -> Self {
        Self { path: escape_path(path), change }
    }
}

pub(super) fn serialize_kind<S: Serializer>(kind: &ChangeKind, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(kind.name())
}

/// An upper with its *base*, the lower directory on the host. The tree is narrowed to the paths that a user
/// selected.
pub(super) struct Tree {
    /// Where the container has the tree.
    mount_path: PathBuf,
    base: Base,
    /// The file with the baseline, if the tree is a staged directory.
    baseline_path: Option<PathBuf>,
    upper: TreeIndex,
    /// The other mounts inside the tree, relative to its root.
    mount_points: Vec<PathBuf>,
    /// The selected paths, relative to the tree's root.
    selected: Vec<PathBuf>,
}

impl Tree {
    /// Creates a tree with an empty upper. `paths` are paths in the container, and an empty list selects
    /// everything.
    pub fn new(config: &Config, header: &control::Tree, paths: &[PathBuf]) -> Result<Self> {
        let mount_path = PathBuf::from(&header.path);
        let baseline_path = (!header.survey.is_empty()).then(|| PathBuf::from(&header.survey));
        let open_base = if baseline_path.is_some() { Base::staged } else { Base::image };
        let base = open_base(header.base.as_ref()).context(format_args!("cannot open {}", header.base))?;
        let mount_points = header
            .mount_points
            .iter()
            .filter_map(|point| Path::new(OsStr::from_bytes(point)).strip_prefix(&mount_path).ok())
            .filter(|point| !point.as_os_str().is_empty())
            .map(Into::into)
            .collect();
        let upper = TreeIndex::new(&config.root)?;
        let mut tree = Self { mount_path, base, baseline_path, upper, mount_points, selected: Vec::new() };
        tree.selected = tree.select(paths);
        Ok(tree)
    }

    pub fn mount_path(&self) -> &Path {
        &self.mount_path
    }

    pub fn base(&self) -> &Base {
        &self.base
    }

    pub fn baseline_path(&self) -> Option<&Path> {
        self.baseline_path.as_deref()
    }

    /// Whether any of the user's paths selects something in this tree.
    pub fn has_selection(&self) -> bool {
        !self.selected.is_empty()
    }

    /// Returns the parts of this tree that `paths`, which are paths in the container, select. The results are
    /// relative to the tree's root, and leave out paths inside other mounts.
    pub fn select(&self, paths: &[PathBuf]) -> Vec<PathBuf> {
        let mut selected = narrow(paths, &self.mount_path);
        selected.retain(|path| !self.mount_points.iter().any(|point| path.starts_with(point)));
        selected
    }

    /// Adds the next piece of the upper.
    pub fn push(&mut self, piece: Piece) -> Result<()> {
        Ok(self.upper.push(piece)?)
    }

    /// Converts a path that is relative to the tree's root to a path in the container.
    pub fn container_path(&self, path: &Path) -> PathBuf {
        self.mount_path.join(path).components().collect()
    }

    /// Compares this tree with its counterpart in `earlier`, or with its base if it has none there.
    pub fn changes<'a>(&'a self, earlier: &'a [Self]) -> Result<Vec<Change<'a>>> {
        let comparison = Comparison {
            base: &self.base,
            before: earlier.iter().find(|tree| tree.mount_path == self.mount_path).map(|tree| &tree.upper),
            after: &self.upper,
            mount_points: &self.mount_points,
            paths: &self.selected,
        };
        comparison.changes().map_err(|error| match error {
            smolder_changes::Error::Missing(path) => Error::NotFound(format!(
                "{:?} is not in the sandbox and was not before, or lies behind a link",
                self.container_path(&path)
            )),
            error => error.into(),
        })
    }
}
