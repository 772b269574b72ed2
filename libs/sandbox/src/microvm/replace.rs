//! The part of a rollback or a reset that is done while the old guest is unharmed.

use std::rc::Rc;

use super::resources::HostResources;
use super::restore::plan::{self, Rollback};
use super::shares::check_sources;
use super::source::CheckpointSource;
use super::{gates, network_rules, resume, suspend};
use crate::containers::Containers;
use crate::error::{Error, Result};
use crate::request::RollbackReport;
use crate::storage::verify_image;

/// Opens a checkpoint, and checks that the bind mounts can be served again after the rollback.
pub fn open_checkpoint(
    resources: &HostResources,
    containers: &Containers,
    name: &str,
) -> impl Future<Output = Result<CheckpointSource>> + use<> {
    let spec = Rc::clone(&resources.spec);
    let name = name.to_owned();
    let dir = resources.host.cleanup.dir.clone();
    let sources_checked = check_sources(containers, spec.config.timeouts.guest.0);
    async move {
        let source = if spec.settings.from.as_ref() == Some(&name) {
            CheckpointSource::open_origin(&spec, &name, &dir).await?
        } else {
            CheckpointSource::open(&spec, &name).await?
        };
        sources_checked.await.map(|()| source)
    }
}

pub async fn plan_rollback(
    resources: &mut HostResources,
    containers: &Containers,
    is_running: bool,
    source: CheckpointSource,
    inherits_gates: bool,
) -> Result<(Rollback, RollbackReport)> {
    resume::refuse_while_holding(resources)?;
    let rollback = plan::plan_rollback(resources, containers, source)?;
    let CheckpointSource { checkpoint, record, .. } = &rollback.source;
    let slot = record.guest.pod_container.as_ref().map_or(0, |container| container.number);
    let image = &containers.workload()?.1.image;
    verify_image(&resources.spec.config, &checkpoint.files.image_disk(slot), &image.disk).await?;
    if inherits_gates {
        gates::inherit(resources, &record.metadata.storage.gates).await?;
        network_rules::inherit(resources, &record.metadata.network).await?;
        resources.storage.publish(&resources.env.status);
    }
    rollback.source.copy_spill_file(resources.spill_file().replacement()).await?;
    resources.storage.disks.prepare_replacements(&checkpoint.files).await?;
    if is_running {
        keep_denials(resources, containers).await;
    }
    let report = plan::report(resources, &rollback);
    Ok((rollback, report))
}

pub async fn plan_reset(
    resources: &mut HostResources,
    containers: &Containers,
    is_running: bool,
) -> Result<()> {
    if containers.is_pod() {
        return Err(Error::Unsupported(
            "resetting a pod; kill its container, which then restarts afresh".into(),
        ));
    }
    let container = containers.sandbox();
    if !container.processes.init().is_running() {
        return Err(Error::finished());
    }
    check_sources(containers, resources.spec.config.timeouts.guest.0).await?;
    verify_image(&resources.spec.config, &container.boot.image_disk, &container.image.disk).await?;
    if is_running {
        // A reset keeps the volumes, but not the upper.
        if !resources.storage.disks.volumes().is_empty() {
            suspend::flush_disks(resources).await;
        }
        keep_denials(resources, containers).await;
    }
    Ok(())
}

/// Collects the old guest's denials before it is ended. A guest that does not answer can still be replaced.
async fn keep_denials(resources: &mut HostResources, containers: &Containers) {
    let _ = gates::collect_denials(resources, containers, true).await;
}
