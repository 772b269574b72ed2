//! A Create request, together with the spec and the root filesystem that it refers to.

use std::path::PathBuf;
use std::time::SystemTime;

use oci_spec::runtime::Spec;
use smolder_config::Config;
use smolder_rootfs::Owner;
use smolder_store::layout::snapshot::SANDBOXES;

use crate::docker::DockerContainer;
use crate::error::{Error, Result};
use crate::id::TaskId;
use crate::request::CreateRequest;
use crate::rootfs::Rootfs;
use crate::spec;

pub struct Bundle {
    pub task: TaskId,
    pub request: Box<CreateRequest>,
    pub spec: Spec,
    pub rootfs: Rootfs,
    pub docker: Option<DockerContainer>,
}

impl Bundle {
    /// Reads the bundle's spec and finds the root filesystem. This blocks. `created_at` is for [`Owner::created_at`].
    pub fn read(
        namespace: String,
        request: Box<CreateRequest>,
        created_at: Option<SystemTime>,
        config: &Config,
    ) -> Result<Self> {
        let spec = spec::read(request.bundle.as_ref())?;
        let docker =
            if request.rootfs.is_empty() { DockerContainer::find(&request.id, &spec)? } else { None };
        let rootfs = match Rootfs::of_own_snapshot(&request.rootfs, &config.root)? {
            Some(rootfs) => rootfs,
            None => {
                let root = spec.root().as_ref().ok_or_else(|| Error::invalid("the spec has no root"))?;
                let owner = Owner {
                    namespace: namespace.clone(),
                    id: request.id.clone(),
                    name: spec::name(&spec, docker.as_ref()),
                    spec: serde_json::to_value(&spec).map_err(Error::invalid)?,
                    docker_dir: docker.as_ref().map(|docker| docker.dir.clone()),
                    borrows_root: request.rootfs.is_empty() && docker.is_none(),
                    created_at,
                };
                Rootfs::convert(config, &request, root, owner)?
            }
        };
        Ok(Self { task: TaskId { namespace, id: request.id.clone() }, spec, rootfs, docker, request })
    }

    /// Returns a name that no other container on this host has.
    pub fn unique_name(&self) -> String {
        format!("{}+{}", self.task.namespace, self.task.id)
    }

    /// Returns the directory for the task's files. It is in the container's containerd snapshot, and so is
    /// removed with the container.
    pub fn task_dir(&self) -> PathBuf {
        self.rootfs.snapshot_dir.join(SANDBOXES).join(self.unique_name())
    }
}
