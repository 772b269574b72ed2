//! The checkpoints of one containerd namespace, together with the containerd that keeps their images.

use smolder_config::Config;
use smolder_config::names::DOCKER_NAMESPACE;
use smolder_containerd::{Client, Container};
use smolder_vm_snapshot::{CheckpointStore, Name};

use crate::error::{Context, Result, require_root};
use crate::namespace::{KUBERNETES_NAMESPACE, Namespace};
use crate::{containers, spec};

pub(super) struct Store {
    pub checkpoints: CheckpointStore,
    pub containerd: Client,
    /// For Docker's namespace, the configuration by which its stopped containers are found.
    docker: Option<Config>,
}

/// Returns the containerd namespace that holds a checkpoint. A pod's checkpoint, whose name has a Kubernetes
/// namespace, is always in containerd's namespace for pods, whichever containerd namespace the user gave.
pub(super) fn namespace_of<'a>(namespace: &'a Namespace, name: &Name) -> &'a str {
    if name.kubernetes.is_some() { KUBERNETES_NAMESPACE } else { namespace.name().as_str() }
}

impl Store {
    pub fn open(config: &Config, namespace: &str) -> Result<Self> {
        require_root()?;
        Ok(Self {
            checkpoints: CheckpointStore::new(config, namespace),
            containerd: Client::new(config, namespace)?,
            docker: (namespace == DOCKER_NAMESPACE).then(|| config.clone()),
        })
    }

    /// Lists the namespace's containers. containerd knows one of Docker's only while it runs.
    pub async fn containers(&self) -> Result<Vec<Container>> {
        let Some(config) = &self.docker else { return Ok(self.containerd.containers().await?) };
        let containers = containers::list(config, DOCKER_NAMESPACE).await?.into_iter().map(|known| {
            let mut container = Container {
                id: known.key.id.as_str().into(),
                spec: Some(Default::default()),
                ..Container::default()
            };
            spec::write(&mut container, &known.spec);
            container
        });
        Ok(containers.collect())
    }

    /// Lets containerd collect the images that no checkpoint needs.
    pub async fn release_images(&self) -> Result<()> {
        // Docker's images have no leases.
        if self.docker.is_some() {
            return Ok(());
        }
        let _lock = self.checkpoints.lock()?;
        let mut chains = Vec::new();
        for (_, record) in self.checkpoints.list()? {
            // A checkpoint whose record cannot be read may need any image.
            let Ok(record) = record else { return Ok(()) };
            chains.push(record.image.chain);
        }
        let released = self.containerd.retain_image_leases(chains.iter().map(String::as_str)).await;
        released.context("the images are still kept; run `smolder prune` later")
    }
}
