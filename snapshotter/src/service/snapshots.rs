//! containerd's Snapshots service.

use std::path::Path;
use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::answer;
use super::api::containerd::services::snapshots::v1::info::Kind;
use super::api::containerd::services::snapshots::v1::snapshots_server::Snapshots;
use super::api::containerd::services::snapshots::v1::{
    Amount, Change, Create, Filters, Info, InfoList, Key, MountList, Naming, OneInfo,
};
use super::api::containerd::types;
use super::filter::Filter;
use crate::store::{Error, Mount, Record, State, Store};

pub struct Snapshotter(pub Arc<Store>);

type Reply<T> = Result<Response<T>, Status>;

fn info(record: Record) -> Info {
    let kind = match record.state {
        State::View => Kind::View,
        State::Active(_) | State::Unpacking(_) => Kind::Active,
        State::Sealing | State::Committed(_) => Kind::Committed,
    };
    Info {
        name: record.key,
        parent: record.parent.map(|parent| parent.key).unwrap_or_default(),
        kind: kind.into(),
        created_at: Some(record.created.into()),
        updated_at: Some(record.updated.into()),
        labels: record.labels,
    }
}

fn mount_list(mount: Mount) -> MountList {
    let mount = match mount {
        Mount::Bind { source, writable } => types::Mount {
            r#type: "bind".into(),
            source: source.display().to_string(),
            options: vec![if writable { "rw" } else { "ro" }.into(), "rbind".into()],
        },
        Mount::Overlay { lower, saved, upper, work } => {
            let lower = saved
                .map_or(lower.clone(), |saved| format!("{}:{}", saved.display(), lower.display()).into());
            let option = |name: &str, path: &Path| format!("{name}={}", path.display());
            let mut options =
                vec![option("workdir", &work), option("upperdir", &upper), option("lowerdir", &lower)];
            // Whatever the kernel's defaults, an upper must make sense without its lower.
            options.extend(["index=off", "metacopy=off", "redirect_dir=off"].map(String::from));
            types::Mount { r#type: "overlay".into(), source: "overlay".into(), options }
        }
    };
    MountList { mounts: vec![mount] }
}

fn given(parent: &str) -> Option<&str> {
    (!parent.is_empty()).then_some(parent)
}

#[tonic::async_trait]
impl Snapshots for Snapshotter {
    async fn prepare(&self, request: Request<Create>) -> Reply<MountList> {
        let Create { key, parent, labels } = request.into_inner();
        answer(&self.0, move |store| store.prepare(&key, given(&parent), labels).map(mount_list)).await
    }

    async fn view(&self, request: Request<Create>) -> Reply<MountList> {
        let Create { key, parent, labels } = request.into_inner();
        answer(&self.0, move |store| store.view(&key, given(&parent), labels).map(mount_list)).await
    }

    async fn mounts(&self, request: Request<Key>) -> Reply<MountList> {
        answer(&self.0, move |store| store.current_mounts(&request.get_ref().key).map(mount_list)).await
    }

    async fn commit(&self, request: Request<Naming>) -> Reply<()> {
        let Naming { name, key, labels, parent } = request.into_inner();
        answer(&self.0, move |store| {
            if !parent.is_empty() && info(store.stat(&key)?).parent != parent {
                return Err(Error::Invalid("a commit cannot change a snapshot's parent".into()));
            }
            store.commit(&name, &key, labels)
        })
        .await
    }

    async fn remove(&self, request: Request<Key>) -> Reply<()> {
        answer(&self.0, move |store| store.remove(&request.get_ref().key)).await
    }

    async fn stat(&self, request: Request<Key>) -> Reply<OneInfo> {
        answer(&self.0, move |store| Ok(OneInfo { info: Some(info(store.stat(&request.get_ref().key)?)) }))
            .await
    }

    async fn update(&self, request: Request<Change>) -> Reply<OneInfo> {
        let Change { info: wanted, mask } = request.into_inner();
        let (wanted, paths) = (wanted.unwrap_or_default(), mask.unwrap_or_default().paths);
        if let Some(path) = paths.iter().find(|path| *path != "labels" && !path.starts_with("labels.")) {
            return Err(Status::invalid_argument(format!("a snapshot's {path:?} cannot be changed")));
        }
        answer(&self.0, move |store| {
            let record = store.relabel(&wanted.name, |labels| {
                if paths.is_empty() || paths.iter().any(|path| path == "labels") {
                    labels.clone_from(&wanted.labels);
                }
                for name in paths.iter().filter_map(|path| path.strip_prefix("labels.")) {
                    labels.insert(name.into(), wanted.labels.get(name).cloned().unwrap_or_default());
                }
                labels.retain(|_, value| !value.is_empty());
            });
            Ok(OneInfo { info: Some(info(record?)) })
        })
        .await
    }

    type ListStream = tokio_stream::Iter<std::vec::IntoIter<Result<InfoList, Status>>>;

    async fn list(&self, request: Request<Filters>) -> Reply<Self::ListStream> {
        let filter = Filter::parse(&request.get_ref().filters).map_err(Status::invalid_argument)?;
        answer(&self.0, move |store| {
            let all: Vec<_> = store.list().into_iter().map(info).filter(|info| filter.admits(info)).collect();
            let pages: Vec<_> = all.chunks(100).map(|page| Ok(InfoList { info: page.to_vec() })).collect();
            Ok(tokio_stream::iter(pages))
        })
        .await
    }

    async fn usage(&self, request: Request<Key>) -> Reply<Amount> {
        let amount = |(size, inodes)| Amount { size, inodes };
        answer(&self.0, move |store| store.usage(&request.get_ref().key).map(amount)).await
    }

    async fn cleanup(&self, _: Request<()>) -> Reply<()> {
        Err(Status::unimplemented("Remove frees everything at once"))
    }
}
