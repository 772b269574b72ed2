//! containerd's Snapshots service, as an implementation of the `containerd-snapshots` crate's trait.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use containerd_snapshots::api::types;
use containerd_snapshots::{Info, Kind, Snapshotter, Usage};
use tonic::Status;

use super::api::containerd::services::snapshots::v1::CommitSnapshotRequest;
use super::call::{RpcError, RpcResult, call_store};
use super::filter::Filter;
use crate::store::{Labels, Mount, Record, State, Store};

/// Answers the calls of the Snapshots service from the store.
pub struct SnapshotService {
    store: Arc<Store>,
}

impl SnapshotService {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store }
    }

    /// Commits a snapshot, unless the request names another parent than the snapshot has.
    pub async fn commit_with_parent(&self, request: CommitSnapshotRequest) -> RpcResult<()> {
        let CommitSnapshotRequest { name, key, labels, parent } = request;
        if !parent.is_empty() && self.stat(key.clone()).await?.parent != parent {
            return Err(Status::invalid_argument("a commit cannot change a snapshot's parent").into());
        }
        self.commit(name, key, labels).await
    }
}

#[tonic::async_trait]
impl Snapshotter for SnapshotService {
    type Error = RpcError;
    type InfoStream = tokio_stream::Iter<std::vec::IntoIter<RpcResult<Info>>>;

    async fn prepare(
        &self,
        key: String,
        parent: String,
        labels: HashMap<String, String>,
    ) -> RpcResult<Vec<types::Mount>> {
        let labels = Labels::from_iter(labels);
        call_store(&self.store, "Prepare", move |store| store.prepare(&key, non_empty(&parent), labels))
            .await
            .map(to_mounts)
    }

    async fn view(
        &self,
        key: String,
        parent: String,
        labels: HashMap<String, String>,
    ) -> RpcResult<Vec<types::Mount>> {
        let labels = Labels::from_iter(labels);
        call_store(&self.store, "View", move |store| store.view(&key, non_empty(&parent), labels))
            .await
            .map(to_mounts)
    }

    async fn mounts(&self, key: String) -> RpcResult<Vec<types::Mount>> {
        call_store(&self.store, "Mounts", move |store| store.current_mount(&key)).await.map(to_mounts)
    }

    async fn commit(&self, name: String, key: String, labels: HashMap<String, String>) -> RpcResult<()> {
        let labels = Labels::from_iter(labels);
        call_store(&self.store, "Commit", move |store| store.commit(&name, &key, labels)).await
    }

    async fn remove(&self, key: String) -> RpcResult<()> {
        call_store(&self.store, "Remove", move |store| store.remove(&key)).await
    }

    async fn stat(&self, key: String) -> RpcResult<Info> {
        call_store(&self.store, "Stat", move |store| store.stat(&key)).await.map(to_info)
    }

    async fn update(&self, info: Info, field_mask: Option<Vec<String>>) -> RpcResult<Info> {
        let paths = field_mask.unwrap_or_default();
        if let Some(path) = paths.iter().find(|path| *path != "labels" && !path.starts_with("labels.")) {
            return Err(Status::invalid_argument(format!("a snapshot's {path:?} cannot be changed")).into());
        }
        let record = call_store(&self.store, "Update", move |store| {
            store.update_labels(&info.name, |labels| apply_field_mask(labels, &info.labels, &paths))
        });
        record.await.map(to_info)
    }

    async fn list(&self, _snapshotter: String, filters: Vec<String>) -> RpcResult<Self::InfoStream> {
        let filter = Filter::parse(&filters).map_err(|error| Status::invalid_argument(error.to_string()))?;
        let records = call_store(&self.store, "List", |store| Ok(store.list())).await?;
        let infos = records.into_iter().map(to_info).filter(|info| filter.matches(info));
        Ok(tokio_stream::iter(infos.map(Ok).collect::<Vec<_>>()))
    }

    async fn usage(&self, key: String) -> RpcResult<Usage> {
        let usage = call_store(&self.store, "Usage", move |store| store.usage(&key)).await?;
        Ok(Usage { size: usage.bytes.cast_signed(), inodes: usage.inodes.cast_signed() })
    }

    /// Answers Cleanup. containerd takes this error to mean that the snapshotter has nothing to clean up.
    async fn clear(&self) -> RpcResult<()> {
        Err(Status::unimplemented("Remove frees everything at once").into())
    }
}

/// Returns `None` for the empty string, which is how the API says that a snapshot has no parent.
fn non_empty(parent: &str) -> Option<&str> {
    (!parent.is_empty()).then_some(parent)
}

/// Copies the labels that `paths` select from `requested` to `labels`. No paths select all labels. A label
/// that ends up with an empty value is removed.
fn apply_field_mask(labels: &mut Labels, requested: &HashMap<String, String>, paths: &[String]) {
    if paths.is_empty() || paths.iter().any(|path| path == "labels") {
        *labels = Labels::from_iter(requested.clone());
    }
    for name in paths.iter().filter_map(|path| path.strip_prefix("labels.")) {
        labels.insert(name.into(), requested.get(name).cloned().unwrap_or_default());
    }
    labels.retain(|_, value| !value.is_empty());
}

fn to_info(record: Record) -> Info {
    let kind = match record.state {
        State::View => Kind::View,
        State::Active(_) | State::Unpacking(_) => Kind::Active,
        State::Committing | State::Committed(_) => Kind::Committed,
    };
    Info {
        kind,
        name: record.key,
        parent: record.parent.map(|parent| parent.key).unwrap_or_default(),
        labels: record.labels.into_iter().collect(),
        created_at: record.created,
        updated_at: record.updated,
    }
}

fn to_mounts(mount: Mount) -> Vec<types::Mount> {
    vec![match mount {
        Mount::Bind { source, writable } => bind_mount(&source, writable),
        Mount::Overlay { lower, saved, upper, work, xino } => {
            overlay_mount(&lower, saved.as_deref(), &upper, &work, xino)
        }
    }]
}

fn bind_mount(source: &Path, writable: bool) -> types::Mount {
    let access = if writable { "rw" } else { "ro" };
    types::Mount {
        r#type: "bind".into(),
        source: source.display().to_string(),
        options: vec![access.into(), "rbind".into()],
        ..types::Mount::default()
    }
}

fn overlay_mount(lower: &Path, saved: Option<&Path>, upper: &Path, work: &Path, xino: bool) -> types::Mount {
    let lowers = match saved {
        Some(saved) => format!("{}:{}", saved.display(), lower.display()),
        None => lower.display().to_string(),
    };
    let options = vec![
        format!("workdir={}", work.display()),
        format!("upperdir={}", upper.display()),
        format!("lowerdir={lowers}"),
        // An upper becomes a layer, so it must make sense without its lower, whatever the kernel's defaults
        // are.
        "index=off".into(),
        "metacopy=off".into(),
        "redirect_dir=off".into(),
        if xino { "xino=on" } else { "xino=off" }.into(),
    ];
    types::Mount { r#type: "overlay".into(), source: "overlay".into(), options, ..types::Mount::default() }
}
