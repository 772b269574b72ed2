//! Containers, with their images, snapshots and tasks.

use smolder_config::names::SNAPSHOTTER;
use tonic::Code;

use crate::services::containers::v1::containers_client::ContainersClient;
use crate::services::containers::v1::{Change, Fields, Id, One};
use crate::services::images::v1::Name;
use crate::services::images::v1::images_client::ImagesClient;
use crate::services::snapshots::v1::snapshots_client::SnapshotsClient;
use crate::services::snapshots::v1::{Key, NewSnapshot};
use crate::services::tasks::v1::tasks_client::TasksClient;
use crate::services::tasks::v1::{self as tasks, NewTask};
use crate::{Client, Container, Mount, Result, answer, unless};

fn key(key: &str) -> Key {
    Key { snapshotter: SNAPSHOTTER.into(), key: key.into() }
}

impl Client {
    pub async fn container(&self, id: &str) -> Result<Option<Container>> {
        let got = ContainersClient::new(self.channel.clone()).get(self.ask(Id { id: id.into() })).await;
        Ok(unless(Code::NotFound, answer(got))?.and_then(|one| one.container))
    }

    pub async fn containers(&self) -> Result<Vec<Container>> {
        let listed =
            ContainersClient::new(self.channel.clone()).list_stream(self.ask(Default::default())).await;
        let (mut listed, mut all) = (answer(listed)?, Vec::new());
        while let Some(one) = answer(listed.message().await.map(tonic::Response::new))? {
            all.extend(one.container);
        }
        Ok(all)
    }

    pub async fn create_container(&self, container: Container) -> Result<()> {
        let request = self.ask(One { container: Some(container) });
        answer(ContainersClient::new(self.channel.clone()).create(request).await).map(drop)
    }

    pub async fn update_spec(&self, container: Container) -> Result<()> {
        let change =
            Change { container: Some(container), update_mask: Some(Fields { paths: vec!["spec".into()] }) };
        answer(ContainersClient::new(self.channel.clone()).update(self.ask(change)).await).map(drop)
    }

    pub async fn delete_container(&self, id: &str) -> Result<()> {
        answer(ContainersClient::new(self.channel.clone()).delete(self.ask(Id { id: id.into() })).await)
            .map(drop)
    }

    /// The digest of an image's manifest or index.
    pub async fn image_target(&self, name: &str) -> Result<Option<String>> {
        let got = ImagesClient::new(self.channel.clone()).get(self.ask(Name { name: name.into() })).await;
        Ok(unless(Code::NotFound, answer(got))?.and_then(|one| Some(one.image?.target?.digest)))
    }

    /// What lies beneath one of Smolder's snapshots. `None` if there is no such snapshot.
    pub async fn snapshot_parent(&self, name: &str) -> Result<Option<String>> {
        let got = SnapshotsClient::new(self.channel.clone()).stat(self.ask(key(name))).await;
        Ok(unless(Code::NotFound, answer(got))?.and_then(|status| Some(status.info?.parent)))
    }

    pub async fn prepare_snapshot(&self, name: &str, parent: &str) -> Result<Vec<Mount>> {
        let (snapshotter, key, parent) = (SNAPSHOTTER.into(), name.into(), parent.into());
        let request = self.ask(NewSnapshot { snapshotter, key, parent, ..NewSnapshot::default() });
        Ok(answer(SnapshotsClient::new(self.channel.clone()).prepare(request).await)?.mounts)
    }

    pub async fn snapshot_mounts(&self, name: &str) -> Result<Vec<Mount>> {
        Ok(answer(SnapshotsClient::new(self.channel.clone()).mounts(self.ask(key(name))).await)?.mounts)
    }

    pub async fn remove_snapshot(&self, name: &str) -> Result<()> {
        answer(SnapshotsClient::new(self.channel.clone()).remove(self.ask(key(name))).await).map(drop)
    }

    /// It has no streams. Returns its PID.
    pub async fn create_task(&self, id: &str, rootfs: Vec<Mount>) -> Result<u32> {
        let request = self.ask(NewTask { container_id: id.into(), rootfs });
        Ok(answer(TasksClient::new(self.channel.clone()).create(request).await)?.pid)
    }

    pub async fn start_task(&self, id: &str) -> Result<()> {
        let request = self.ask(tasks::Id { container_id: id.into() });
        answer(TasksClient::new(self.channel.clone()).start(request).await).map(drop)
    }

    pub async fn delete_task(&self, id: &str) -> Result<()> {
        let request = self.ask(tasks::Id { container_id: id.into() });
        answer(TasksClient::new(self.channel.clone()).delete(request).await).map(drop)
    }
}
