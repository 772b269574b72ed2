//! One overlay of a container: its root filesystem, or a staged directory.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use smolder_changes::{
    Base, Baseline, Change, ChangeKind, Comparison, Filter, REVIEWED_GIT_FILES, Review, TreeIndex,
    is_git_index, narrow,
};
use smolder_config::{Config, container_path};
use smolder_proto::{AppliedEntry, Piece, control};

use crate::error::{Context, Error, Result};
use crate::text::escape_path;

/// The most files of git's that are read a second time for their data. A further configuration file is
/// shown as held back.
const MAX_REREAD_FILES: usize = 256;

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

    pub fn is_staged(&self) -> bool {
        self.baseline_path.is_some()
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

    /// Returns the container's paths of git's files that a review must read and that came without their data.
    pub fn unread_git_files(&self) -> Vec<PathBuf> {
        self.unread_in_tree().iter().map(|path| self.container_path(path)).collect()
    }

    /// Takes the data of [`Self::unread_git_files`] from this tree's counterpart in a later read.
    pub fn take_git_files(&mut self, later: &[Self]) -> Result<()> {
        let Some(later) = later.iter().find(|tree| tree.mount_path == self.mount_path) else { return Ok(()) };
        Ok(self.unread_in_tree().iter().try_for_each(|path| self.upper.take_file_from(&later.upper, path))?)
    }

    fn unread_in_tree(&self) -> Vec<PathBuf> {
        if !self.is_staged() {
            return Vec::new();
        }
        let can_be_named = |path: &PathBuf| {
            container_path(self.container_path(path)).is_ok()
                && !self.mount_points.iter().any(|point| path.starts_with(point))
        };
        let files = self.upper.files_without_data(&REVIEWED_GIT_FILES);
        // A bare repository has a configuration too, outside any `.git`.
        let is_needed = |path: &PathBuf| is_git_index(path) || !path.ends_with("index");
        files.filter(is_needed).filter(can_be_named).take(MAX_REREAD_FILES).collect()
    }

    /// Converts a path that is relative to the tree's root to a path in the container.
    pub fn container_path(&self, path: &Path) -> PathBuf {
        self.mount_path.join(path).components().collect()
    }

    /// Compares this tree with its counterpart in `earlier`, or with its base if it has none there. With
    /// `maps_root_to_owner`, root's files count as belonging to the owner of the base.
    pub fn changes<'a>(&'a self, earlier: &'a [Self], maps_root_to_owner: bool) -> Result<Vec<Change<'a>>> {
        self.comparison(earlier, maps_root_to_owner).changes().map_err(|error| match error {
            smolder_changes::Error::Missing(path) => Error::NotFound(format!(
                "{:?} is not in the sandbox and was not before, or lies behind a link",
                self.container_path(&path)
            )),
            error => error.into(),
        })
    }

    /// Returns the selected entries of the upper that the host has too. `number` is the tree's number in the guest.
    pub fn applied_entries(
        &self,
        number: u32,
        baseline: &Baseline,
        maps_root_to_owner: bool,
    ) -> Result<Vec<AppliedEntry>> {
        let comparison = self.comparison(&[], maps_root_to_owner);
        // Whatever differs from the host's file stays the sandbox's own, except for an index that git has only refreshed.
        let (indexes, mut unapplied): (Vec<_>, Vec<_>) =
            comparison.remaining_changes()?.into_iter().partition(|change| is_git_index(&change.path));
        let review = Review {
            base: &self.base,
            mount_path: &self.mount_path,
            filter: &Filter::default(),
            baseline: Some(baseline),
        };
        unapplied.append(&mut review.choose(indexes)?);
        Ok(comparison.applied_entries(number, &unapplied)?)
    }

    fn comparison<'a>(&'a self, earlier: &'a [Self], maps_root_to_owner: bool) -> Comparison<'a> {
        Comparison {
            base: &self.base,
            before: earlier.iter().find(|tree| tree.mount_path == self.mount_path).map(|tree| &tree.upper),
            after: &self.upper,
            mount_points: &self.mount_points,
            paths: &self.selected,
            maps_root_to_owner,
        }
    }
}
