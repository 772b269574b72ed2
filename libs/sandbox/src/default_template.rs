//! Builds the template of a container with the default settings, before any container needs it.

use std::fs::File;
use std::os::fd::AsFd;

use smolder_config::{Config, Settings, VmSize};
use smolder_store::layout::store::TEMPLATE_BUILD;

use crate::cleanup::release_leftovers;
use crate::error::{Context, Error, Result};
use crate::host::{Cgroup, CleanupRecord, Host, create_private_dir, remove_tree};
use crate::network::Network;
use crate::vm::{DeviceMap, kernel_limits, template};

/// This cannot clash with a pod's template cgroup, whose name always contains a `+`.
const CGROUP: &str = "smolder/templates/default";
/// Every guest has at least this many NICs, and most have no more.
const NICS: usize = 1;

/// Builds the default template, unless it exists or templates are not shared. `containerd_unit` is the systemd unit from
/// which shims inherit their resource limits.
pub async fn build_default_template(config: &Config, containerd_unit: &str) -> Result<()> {
    if !config.share_templates {
        return Ok(());
    }
    kernel_limits::adopt_from_unit(containerd_unit).context("take over the limits of containerd")?;
    smolder_store::backing::mount(config).context("mount the backing file")?;
    let size = config.vm_size(&Settings::default(), None, None).map_err(Error::invalid)?;
    // This directory serves as both the bundle and the containerd snapshot of a sandbox that has no container.
    let dir = config.root.join(TEMPLATE_BUILD);
    create_private_dir(&dir)?;
    let _lock = smolder_store::lock_dir(&dir).context("lock the template's directory")?;
    release_leftovers(&dir)?;
    let cleanup =
        CleanupRecord::record(&dir, dir.join("sandboxes/default"), Cgroup::claim(CGROUP.as_ref())?, false)?;
    let built = build(config, &size, cleanup.clone()).await;
    built.and(cleanup.release()).and(remove_tree(&dir))
}

async fn build(config: &Config, size: &VmSize, cleanup: CleanupRecord) -> Result<()> {
    let dir = config.root.join(TEMPLATE_BUILD);
    let image_disk = dir.join("empty-disk");
    File::create(&image_disk).context("create an empty disk")?;
    let root = File::open(&dir).context("open the template's directory")?;
    let host = Host::acquire(cleanup, None, root.as_fd(), config.first_uid, 0).await?;
    Network::create_dummy_taps(&host, NICS).await?;
    template::link(config, size, DeviceMap::new(NICS, false, 0, size), &image_disk, &host).await?;
    host.close().await
}
