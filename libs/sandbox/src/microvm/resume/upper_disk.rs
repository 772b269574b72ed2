//! Lets the containers of a pod with `smolder.upper=disk` keep their files through a crash.
//!
//! All their uppers are on one disk, to which the node keeps a link. After a crash the disk is part of the files-only state, and the next
//! pod boots with a copy of it. The host never reads the disk, so the guest records there which upper is which container's.

use sha2::{Digest, Sha256};
use smolder_config::{Portion, Size, VmSize};
use smolder_proto::NameUppers;
use smolder_proto::request::Kind;
use smolder_vm_snapshot::PodState;

use crate::containers::{Container, Containers};
use crate::error::{Context, Error, Result};
use crate::microvm::resources::HostResources;
use crate::task::blocking;

/// Has the node keep the pod's disk. If `state` has a disk that one of its containers needs, the pod gets a copy of that disk.
pub async fn prepare(
    resources: &mut HostResources,
    containers: &mut Containers,
    state: Option<&PodState>,
) -> Result<()> {
    let dir = resources.resume.as_ref().expect("the name has been claimed").name.dir().clone();
    resources.storage.disks.keep_upper_in(dir.files().path())?;
    let needed = state.filter(|state| !state.crashed_containers.is_empty());
    let Some(archive) = needed.and_then(|state| state.upper_disk) else { return Ok(()) };
    if !resources.vm_size.upper.is_on_disk {
        return Err(Error::invalid(
            "its containers' files are on a disk, so the pod needs smolder.upper=disk",
        ));
    }
    let copy = move || dir.files().copy_upper_disk(&dir.open()?.files, archive);
    let size = Size(blocking(copy).await.context("copy the upper's disk")?);
    // A disk never shrinks.
    if size > resources.vm_size.upper.size {
        let upper = resources.spec.config.resize_upper(&resources.vm_size, Portion::Bytes(size));
        resources
            .set_vm_size(containers, VmSize { upper: upper.map_err(Error::invalid)?, ..resources.vm_size });
    }
    Ok(())
}

/// Has the guest record the uppers of the held and the crashed containers, and of those in `running`, and delete all other uppers.
pub async fn name_uppers(resources: &HostResources, running: &[&Container]) -> Result<()> {
    let is_on_disk = resources.vm_size.upper.is_on_disk && resources.agent.speaks_version_6();
    let Some(resume) = resources.resume.as_ref().filter(|_| is_on_disk) else { return Ok(()) };
    let held = resume.held.iter().map(|held| held.record.name.as_str());
    let request = NameUppers {
        containers: running
            .iter()
            .map(|container| (upper_name(&container.name), container.agent.container()))
            .collect(),
        kept: held.chain(resume.crashed.names()).map(upper_name).collect(),
    };
    resources.with_file_timeout(&resources.agent).execute(Kind::NameUppers(request)).await
}

/// Returns the name that the guest has for the upper of the container with this name. It is never 0.
pub fn upper_name(container: &str) -> u64 {
    let digest = Sha256::digest(container);
    u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes")).max(1)
}
