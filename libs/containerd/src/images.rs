//! The calls that pull images and read their manifests.

use containerd_client::services::v1 as api;
use containerd_client::services::v1::content_client::ContentClient;
use containerd_client::services::v1::transfer_client::TransferClient;
use containerd_client::types::Platform;
use containerd_client::types::transfer::{ImageStore, OciRegistry, RegistryResolver, UnpackConfiguration};
use prost::Message;
use prost_types::Any;
use smolder_config::names::SNAPSHOTTER;
use tonic::transport::Channel;

use crate::client::{Client, found};
use crate::error::{Error, Result};

/// The directory in which containerd's clients look for a registry's `hosts.toml`.
const HOSTS_DIR: &str = "/etc/containerd/certs.d";
/// The longest manifest that a registry must accept.
const MAX_BLOB_BYTES: usize = 4 << 20;

/// The images of one namespace.
pub struct Images<'a> {
    client: &'a Client,
    channel: Channel,
}

impl<'a> Images<'a> {
    pub(crate) fn new(client: &'a Client, channel: Channel) -> Self {
        Self { client, channel }
    }

    /// Pulls an image, and unpacks it with Smolder's snapshotter.
    pub async fn pull(&self, reference: &str) -> Result<()> {
        let platform = Platform { os: "linux".into(), architecture: "amd64".into(), ..Platform::default() };
        let resolver = RegistryResolver { host_dir: HOSTS_DIR.into(), ..RegistryResolver::default() };
        let registry = OciRegistry { reference: reference.into(), resolver: Some(resolver) };
        let store = ImageStore {
            name: reference.into(),
            platforms: vec![platform.clone()],
            unpacks: vec![UnpackConfiguration { platform: Some(platform), snapshotter: SNAPSHOTTER.into() }],
            ..ImageStore::default()
        };
        let message = api::TransferRequest {
            source: Some(transfer_object("OCIRegistry", &registry)),
            destination: Some(transfer_object("ImageStore", &store)),
            options: None,
        };
        TransferClient::new(self.channel.clone()).transfer(self.client.request(message)).await?;
        Ok(())
    }

    /// Returns an index, a manifest or an image's configuration, if the content store has it.
    pub async fn read_blob(&self, digest: &str) -> Result<Option<Vec<u8>>> {
        let request =
            self.client.request(api::ReadContentRequest { digest: digest.into(), ..Default::default() });
        let Some(mut parts) = found(ContentClient::new(self.channel.clone()).read(request).await)? else {
            return Ok(None);
        };
        let mut bytes = Vec::new();
        while let Some(part) = parts.message().await? {
            bytes.extend(part.data);
            if bytes.len() > MAX_BLOB_BYTES {
                return Err(Error::invalid_argument(format!("the image's {digest} is larger than 4 MiB")));
            }
        }
        Ok(Some(bytes))
    }
}

fn transfer_object(name: &str, message: &impl Message) -> Any {
    Any { type_url: format!("containerd.types.transfer.{name}"), value: message.encode_to_vec() }
}
