//! Removes checkpoints, by name or by rule.
//!
//! A running clone has its own links to its checkpoint's files. But a container whose spec has `smolder.from`
//! opens that checkpoint by name whenever it starts with no saved state: the first time, after a crash, and in
//! a pod always. So [`prune`] never removes such a checkpoint, and [`forget`] warns when it does.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::time::{Duration, SystemTime};

use smolder_containerd::Container;
use smolder_vm_snapshot::Name;

use super::store::{Store, namespace_of};
use crate::error::{Error, Result};
use crate::names::Named;
use crate::namespace::Namespace;
use crate::warning::Warning;
use crate::{locks, spec};

/// Which checkpoints [`prune`] removes. By default, they are the unnamed ones whose containers are gone.
#[derive(Clone, Copy, Debug, Default)]
pub struct PruneOptions {
    /// Also remove named checkpoints, and checkpoints whose containers exist.
    pub all: bool,
    /// Remove only checkpoints of at least this age.
    pub older_than: Option<Duration>,
    /// Report the checkpoints, and remove nothing.
    pub dry_run: bool,
    /// Let other programs use a container's root filesystem even if its write-back still fails.
    pub allow_stale: bool,
}

/// The outcome of [`prune`].
#[derive(Debug, Default)]
pub struct Pruned {
    /// The names of the checkpoints that were removed, or that a dry run would remove.
    pub names: Vec<String>,
    /// With [`PruneOptions::all`], the checkpoints that were kept for containers that start from them.
    pub warnings: Vec<Warning>,
}

/// The outcome of [`forget`].
#[derive(Debug, Default)]
pub struct Forgotten {
    /// Everything that failed.
    pub errors: Vec<Error>,
    /// The removed checkpoints that containers start from.
    pub warnings: Vec<Warning>,
}

/// What pruning needs to know of one checkpoint.
struct Candidate {
    name: Name,
    /// The ID of the sandbox that the checkpoint was made of.
    sandbox: String,
    age: Duration,
    is_unnamed: bool,
    /// Whether a fork of that sandbox is under way. The fork's clones may have no containers yet.
    is_sandbox_being_forked: bool,
}

#[derive(Debug, PartialEq)]
enum Decision<'a> {
    Remove,
    Keep,
    /// The checkpoint would be removed if these containers did not start from it.
    KeepFor(&'a [String]),
}

/// What the containers of a namespace refer to.
struct References {
    container_ids: BTreeSet<String>,
    /// For each checkpoint, the containers whose `smolder.from` names it.
    clones: BTreeMap<Name, Vec<String>>,
}

impl References {
    fn new(containers: &[Container]) -> Self {
        let mut clones = BTreeMap::<_, Vec<_>>::new();
        for container in containers {
            for checkpoint in checkpoints_named_by(container) {
                clones.entry(checkpoint).or_default().push(container.name().unwrap_or(container.id()).into());
            }
        }
        Self { container_ids: containers.iter().map(|container| container.id.clone()).collect(), clones }
    }

    fn decide(&self, candidate: &Candidate, options: &PruneOptions) -> Decision<'_> {
        let is_old_enough = options.older_than.is_none_or(|min_age| candidate.age >= min_age);
        let is_orphan = candidate.is_unnamed && !self.container_ids.contains(&candidate.sandbox);
        if !is_old_enough || !(options.all || is_orphan) {
            return Decision::Keep;
        }
        match self.clones.get(&candidate.name) {
            Some(clones) => Decision::KeepFor(clones),
            // A fork's checkpoint is always unnamed.
            None if candidate.is_unnamed && candidate.is_sandbox_being_forked => Decision::Keep,
            None => Decision::Remove,
        }
    }
}

/// Returns the checkpoints in a container's `smolder.from`, read as the shim reads them. A spec or a name that
/// cannot be parsed refers to nothing, since the shim would refuse it too.
fn checkpoints_named_by(container: &Container) -> Vec<Name> {
    let Ok(spec) = spec::read(container) else { return Vec::new() };
    let kubernetes_namespace = spec::kubernetes_namespace(&spec).filter(|_| spec::is_in_pod(&spec));
    spec::annotations(&spec)
        .filter(|(key, _)| key == spec::FROM)
        .filter_map(|(_, name)| Name::within(kubernetes_namespace, name.trim()).ok())
        .collect()
}

fn list_candidates(namespace: &Namespace, store: &Store) -> Result<Vec<Candidate>> {
    let lock_file = locks::lock_file_path(namespace.config());
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let mut candidates = Vec::new();
    for (name, record) in store.checkpoints.list()? {
        // A checkpoint whose record cannot be read counts as old and named, so only `all` removes it.
        let origin = record.map(|record| record.origin).unwrap_or_default();
        candidates.push(Candidate {
            name,
            age: now.saturating_sub(Duration::from_millis(origin.unix_millis)),
            is_unnamed: origin.is_unnamed,
            is_sandbox_being_forked: locks::is_being_forked(
                &lock_file,
                namespace.name().as_str(),
                &origin.sandbox,
            )?,
            sandbox: origin.sandbox,
        });
    }
    Ok(candidates)
}

/// Removes the checkpoints that `options` selects, except those that a container starts from.
pub async fn prune(namespace: &Namespace<'_>, options: &PruneOptions) -> Result<Pruned> {
    let store = Store::open(namespace.config(), namespace.name().as_str())?;
    // To avoid a race with a fork, this lists the checkpoints first, then checks the forks' locks, and lists the
    // containers last. A fork that made a listed checkpoint either still holds its lock, or has created its
    // clones before the containers are listed.
    let candidates = list_candidates(namespace, &store)?;
    let containers = if candidates.is_empty() { Vec::new() } else { store.containers().await? };
    let references = References::new(&containers);

    let mut pruned = Pruned::default();
    for candidate in &candidates {
        let checkpoint = candidate.name.to_string();
        match references.decide(candidate, options) {
            Decision::KeepFor(clones) if options.all => {
                pruned.warnings.push(Warning::CheckpointKept { checkpoint, containers: clones.into() });
            }
            Decision::Keep | Decision::KeepFor(_) => {}
            Decision::Remove if options.dry_run => pruned.names.push(checkpoint),
            Decision::Remove => match store.checkpoints.remove(&candidate.name) {
                Ok(()) => pruned.names.push(checkpoint),
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => return Err(error.into()),
            },
        }
    }
    if !options.dry_run {
        store.checkpoints.remove_abandoned()?;
        super::remote::remove_unused_chunks(namespace.config())?;
        let failures = crate::tidy_converted(namespace.config(), options.allow_stale).await?;
        pruned.warnings.extend(failures.into_iter().map(Warning::NotWrittenBack));
        store.release_images().await?;
    }
    Ok(pruned)
}

/// Does what [`prune`] does by default, but only to the checkpoints that a removed container has made or started from.
pub async fn prune_after(namespace: &Namespace<'_>, removed: &Container) -> Result<()> {
    let store = Store::open(namespace.config(), namespace.name().as_str())?;
    let sources = checkpoints_named_by(removed);
    let mut candidates = list_candidates(namespace, &store)?;
    candidates.retain(|candidate| candidate.sandbox == removed.id || sources.contains(&candidate.name));
    if candidates.is_empty() {
        return Ok(());
    }
    let references = References::new(&store.containers().await?);
    for candidate in candidates {
        if references.decide(&candidate, &PruneOptions::default()) == Decision::Remove {
            smolder_store::ignore_not_found(store.checkpoints.remove(&candidate.name))?;
        }
    }
    store.release_images().await
}

/// Removes those of the checkpoints `names` that no container starts from, and returns the names of the others.
pub async fn remove_unused(namespace: &Namespace<'_>, names: &[String]) -> Result<Vec<String>> {
    let store = Store::open(namespace.config(), namespace.name().as_str())?;
    let references = References::new(&store.containers().await?);
    let mut used = Vec::new();
    for text in names {
        let name = Name::within(None, text)?;
        if references.clones.contains_key(&name) {
            used.push(text.clone());
        } else {
            smolder_store::ignore_not_found(store.checkpoints.remove(&name))?;
        }
    }
    store.release_images().await?;
    Ok(used)
}

/// Removes the named checkpoints, whether or not they are in use. One failure stops no other removal.
pub async fn forget(namespace: &Namespace<'_>, names: &[String]) -> Forgotten {
    let mut outcome = Forgotten::default();
    let mut names_by_namespace = BTreeMap::<_, Vec<_>>::new();
    for name in names {
        match Name::parse(name) {
            Ok(name) => names_by_namespace.entry(namespace_of(namespace, &name)).or_default().push(name),
            Err(error) => outcome.errors.push(error.into()),
        }
    }
    for (store_namespace, names) in names_by_namespace {
        match Store::open(namespace.config(), store_namespace) {
            Ok(store) => forget_in(&store, &names, &mut outcome).await,
            Err(error) => outcome.errors.push(error),
        }
    }
    outcome
}

async fn forget_in(store: &Store, names: &[Name], outcome: &mut Forgotten) {
    let mut removed = Vec::new();
    for name in names {
        match store.checkpoints.remove(name) {
            Ok(()) => removed.push(name),
            Err(error) => outcome.errors.push(error.into()),
        }
    }
    if let Err(error) = store.release_images().await {
        outcome.errors.push(error);
        return;
    }
    // The containers serve only the warnings, so a failure to list them does not fail the removal.
    let mut references = References::new(&store.containers().await.unwrap_or_default());
    for name in removed {
        if let Some(containers) = references.clones.remove(name) {
            outcome.warnings.push(Warning::CheckpointWasInUse { checkpoint: name.to_string(), containers });
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);
    const DEFAULT: PruneOptions =
        PruneOptions { all: false, older_than: None, dry_run: false, allow_stale: false };
    const ALL: PruneOptions = PruneOptions { all: true, ..DEFAULT };

    fn container(id: &str, annotations: Value) -> Container {
        let mut container =
            Container { id: id.into(), spec: Some(Default::default()), ..Container::default() };
        spec::write(&mut container, &json!({"annotations": annotations}));
        container
    }

    /// Returns an unnamed checkpoint, one hour old, of the sandbox `source`.
    fn unnamed(name: &str) -> Candidate {
        Candidate {
            name: Name::parse(name).unwrap(),
            sandbox: "source".into(),
            age: HOUR,
            is_unnamed: true,
            is_sandbox_being_forked: false,
        }
    }

    #[test]
    fn by_default_only_unnamed_checkpoints_of_removed_containers_go() {
        let none = References::new(&[]);
        let source = References::new(&[container("source", json!({}))]);
        let named = Candidate { is_unnamed: false, ..unnamed("one") };
        assert_eq!(none.decide(&unnamed("one"), &DEFAULT), Decision::Remove);
        assert_eq!(none.decide(&named, &DEFAULT), Decision::Keep);
        assert_eq!(source.decide(&unnamed("one"), &DEFAULT), Decision::Keep);
        assert_eq!(source.decide(&named, &ALL), Decision::Remove);
    }

    #[test]
    fn a_younger_checkpoint_stays() {
        let none = References::new(&[]);
        for (min_age, decision) in [(HOUR, Decision::Remove), (2 * HOUR, Decision::Keep)] {
            let options = PruneOptions { older_than: Some(min_age), ..ALL };
            assert_eq!(none.decide(&unnamed("one"), &options), decision);
        }
    }

    #[test]
    fn no_option_removes_what_a_clone_starts_from_however_it_is_spelled() {
        for (key, value) in [("smolder.from", "one"), (" Smolder.FROM ", " one\n")] {
            let references = References::new(&[container("clone", json!({key: value}))]);
            for options in [DEFAULT, ALL, PruneOptions { older_than: Some(HOUR), ..ALL }] {
                assert_eq!(
                    references.decide(&unnamed("one"), &options),
                    Decision::KeepFor(&["clone".into()])
                );
                assert_eq!(references.decide(&unnamed("two"), &options), Decision::Remove);
            }
        }
    }

    #[test]
    fn a_pod_keeps_the_checkpoint_of_its_own_kubernetes_namespace() {
        for from in ["warm", "team/warm"] {
            let annotations = json!({
                "io.kubernetes.cri.sandbox-id": "pod",
                "io.kubernetes.cri.sandbox-namespace": "team",
                "smolder.from": from,
            });
            let references = References::new(&[container("pod", annotations)]);
            assert_eq!(references.decide(&unnamed("team/warm"), &ALL), Decision::KeepFor(&["pod".into()]));
            assert_eq!(references.decide(&unnamed("other/warm"), &ALL), Decision::Remove);
            assert_eq!(references.decide(&unnamed("warm"), &ALL), Decision::Remove);
        }
    }

    #[test]
    fn the_checkpoint_of_a_fork_under_way_stays() {
        let forking = Candidate { is_sandbox_being_forked: true, ..unnamed("one") };
        for options in [DEFAULT, ALL] {
            assert_eq!(References::new(&[]).decide(&forking, &options), Decision::Keep);
        }
    }

    #[test]
    fn a_container_with_no_spec_still_counts_as_existing() {
        let references = References::new(&[Container { id: "source".into(), ..Container::default() }]);
        assert_eq!(references.decide(&unnamed("one"), &DEFAULT), Decision::Keep);
    }
}
