//! A Create request, together with the spec and the root filesystem that it refers to.

use std::path::PathBuf;

use oci_spec::runtime::Spec;
use smolder_config::Config;
use smolder_store::layout::snapshot::SANDBOXES;

use crate::error::Result;
use crate::id::TaskId;
use crate::request::CreateRequest;
use crate::rootfs::Rootfs;
use crate::spec;

pub struct Bundle {
    pub task: TaskId,
    pub request: Box<CreateRequest>,
    pub spec: Spec,
    pub rootfs: Rootfs,
}

impl Bundle {
    /// Reads the bundle's spec and finds the root filesystem. This blocks.
    pub fn read(namespace: String, request: Box<CreateRequest>, config: &Config) -> Result<Self> {
        Ok(Self {
            task: TaskId { namespace, id: request.id.clone() },
            spec: spec::read(request.bundle.as_ref())?,
            rootfs: Rootfs::locate(&request.rootfs, &config.root)?,
            request,
        })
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
