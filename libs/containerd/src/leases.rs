//! What keeps containerd's collector away: one lease for each image that has checkpoints, and a
//! short one for work that is under way.

use std::time::{Duration, SystemTime};

use smolder_config::names::SNAPSHOTTER;
use tonic::Code;
use tonic::transport::Channel;

use crate::api::containerd::types::Empty;
use crate::services::leases::v1::leases_client::LeasesClient;
use crate::services::leases::v1::{Addition, Id, NewLease, Resource};
use crate::{Client, Result, answer, invalid, unless};

const FOR_IMAGE: &str = "smolder-checkpoints-";

fn lease_of(chain: &str) -> String {
    format!("{FOR_IMAGE}{}", chain.replace(':', "-"))
}

impl Client {
    fn leases(&self) -> LeasesClient<Channel> {
        LeasesClient::new(self.channel.clone())
    }

    /// Keeps the layers under the snapshot `chain`, and the content under the manifest `target`.
    pub async fn lease_image(&self, chain: &str, target: Option<&str>) -> Result<()> {
        let (id, layers) =
            (lease_of(chain), Resource { id: chain.into(), r#type: format!("snapshots/{SNAPSHOTTER}") });
        let content = target.map(|digest| Resource { id: digest.into(), r#type: "content".into() });
        let held = answer(self.leases().list_resources(self.ask(Id { id: id.clone() })).await);
        let held = unless(Code::NotFound, held)?;
        if held.is_none() {
            answer(self.leases().create(self.ask(NewLease { id: id.clone(), ..NewLease::default() })).await)?;
        }
        let held = held.unwrap_or_default().resources;
        for resource in content.into_iter().chain([layers]).filter(|resource| !held.contains(resource)) {
            answer(
                self.leases()
                    .add_resource(self.ask(Addition { id: id.clone(), resource: Some(resource) }))
                    .await,
            )?;
        }
        Ok(())
    }

    /// Undoes that for every image but those with these chains.
    pub async fn retain_image_leases(&self, chains: impl Iterator<Item = &str>) -> Result<()> {
        let needed: std::collections::BTreeSet<_> = chains.map(lease_of).collect();
        for lease in answer(self.leases().list(self.ask(Empty {})).await)?.leases {
            if lease.id.starts_with(FOR_IMAGE) && !needed.contains(&lease.id) {
                answer(self.leases().delete(self.ask(lease)).await)?;
            }
        }
        Ok(())
    }

    /// What `work` makes and leaves without an owner is collected afterwards, or an hour after a crash.
    pub async fn under_lease<T>(&self, unique: &str, work: impl AsyncFnOnce(&Self) -> T) -> Result<T> {
        let id = format!("smolder-{unique}");
        let end = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(3600));
        let labels = [("containerd.io/gc.expire".into(), end.to_string())].into();
        answer(self.leases().create(self.ask(NewLease { id: id.clone(), labels })).await)?;
        let outcome = work(&Self { lease: Some(id.parse().map_err(invalid)?), ..self.clone() }).await;
        let _ = self.leases().delete(self.ask(Id { id })).await;
        Ok(outcome)
    }
}
