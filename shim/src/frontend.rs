//! Gives the sandbox what it needs from containerd and from the shim.

use std::cell::RefCell;
use std::time::SystemTime;

use smolder_config::Config;
use smolder_config::names::SNAPSHOTTER;
use smolder_containerd::Client;
use smolder_sandbox::{Error, Frontend, FrontendCall, Handle, Result, TaskEvent, TaskId};
use smolder_vm_snapshot::Image;

use crate::control::ControlServer;
use crate::task::EventPublisher;

pub struct ShimFrontend {
    task: TaskId,
    sandbox: Handle,
    events: EventPublisher,
    control: RefCell<Option<ControlServer>>,
}

impl ShimFrontend {
    pub fn new(task: TaskId, sandbox: Handle, events: EventPublisher) -> Self {
        Self { task, sandbox, events, control: RefCell::new(None) }
    }
}

impl Frontend for ShimFrontend {
    fn publish(&self, container: &str, event: TaskEvent) {
        self.events.publish(container, event);
    }

    fn open_control_api(&self, config: &Config) -> Result<()> {
        self.control.replace(Some(ControlServer::start(config, &self.task, self.sandbox.clone())?));
        Ok(())
    }

    fn close_control_api(&self) {
        self.control.take();
    }

    fn describe_image(&self, config: &Config, container: &str) -> FrontendCall<Image> {
        let client = Client::new(config, &self.task.namespace);
        let container = container.to_owned();
        Box::pin(async move {
            let image = async { find_image(&client?, &container).await }.await.map_err(Error::invalid)?;
            image.ok_or_else(|| Error::invalid("containerd does not know its snapshot"))
        })
    }

    fn creation_time(&self, container: &str) -> FrontendCall<Option<SystemTime>> {
        let client = Config::load().ok().and_then(|config| Client::new(&config, &self.task.namespace).ok());
        let container = container.to_owned();
        let look_up = async move { client?.container(&container).await.ok()??.created_at?.try_into().ok() };
        Box::pin(async { Ok(look_up.await) })
    }

    fn lease_image(&self, config: &Config, image: &Image) -> FrontendCall<()> {
        let client = Client::new(config, &self.task.namespace);
        let image = image.clone();
        Box::pin(async move {
            async {
                client?
                    .with_snapshotter(image.snapshotter())
                    .lease_image(&image.chain, image.target.as_deref())
                    .await
            }
            .await
            .map_err(Error::invalid)
        })
    }
}

async fn find_image(client: &Client, container: &str) -> smolder_containerd::Result<Option<Image>> {
    let Some(container) = client.container(container).await? else { return Ok(None) };
    let target =
        if container.image.is_empty() { None } else { client.image_target(&container.image).await? };
    let chain =
        client.with_snapshotter(&container.snapshotter).snapshot_parent(&container.snapshot_key).await?;
    let snapshotter = Some(container.snapshotter).filter(|name| name != SNAPSHOTTER);
    Ok(chain.map(|chain| Image {
        reference: container.image,
        chain,
        target,
        disk: String::new(),
        snapshotter,
    }))
}
