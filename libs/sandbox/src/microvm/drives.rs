//! Attaches and detaches drives, and reconciles a guest with the container's drives and gates.
//!
//! Whatever fails, the drives that a sandbox lists are those that its guest can reach.

use smolder_config::{Attachment, StorageName};

use super::resources::HostResources;
use super::{gates, shares};
use crate::containers::{Container, Containers};
use crate::error::{Error, Result};
use crate::id::ContainerId;
use crate::spec::storage::drive_mount;
use crate::storage::OpenDrive;

pub async fn attach(
    resources: &mut HostResources,
    containers: &Containers,
    attachment: Attachment,
) -> Result<()> {
    if containers.is_resumable() {
        return Err(Error::Unsupported(
            "a drive in a pod with smolder.resume, as the drive stays on its node".into(),
        ));
    }
    let attachment = Attachment { name: resources.spec.storage_name(&attachment.name)?, ..attachment };
    resources.storage.drives.check_addable(&attachment)?;
    let drive = OpenDrive::open(&resources.spec.config, &resources.spec.namespace, attachment).await?;
    let index = resources.storage.drives.push(drive);
    let attached = async {
        reconcile_while_frozen(resources, containers).await?;
        save(resources).await
    };
    let Err(error) = attached.await else { return Ok(()) };
    let drive = resources.storage.drives.remove(index);
    let _ = remove_from_guest(resources, containers, index, drive).await;
    Err(error)
}

pub async fn detach(resources: &mut HostResources, containers: &Containers, name: &str) -> Result<()> {
    let name: StorageName = name.parse().map_err(Error::Invalid)?;
    let index = resources.storage.drives.find_removable(&resources.spec.storage_name(&name)?)?;
    let drive = resources.storage.drives.remove(index);
    // The configuration changes first, so that the container's next task does not get the drive back after a crash.
    if let Err(error) = save(resources).await {
        resources.storage.drives.insert(index, drive);
        return Err(error);
    }
    remove_from_guest(resources, containers, index, drive).await
}

/// Removes a detached drive from the guest. If the guest can still reach the drive afterwards, it is put back in
/// the container's list of drives at `index`.
async fn remove_from_guest(
    resources: &mut HostResources,
    containers: &Containers,
    index: usize,
    drive: OpenDrive,
) -> Result<()> {
    if !resources.storage.drives.is_mounted(&drive) {
        return Ok(());
    }
    let Err(error) = reconcile_while_frozen(resources, containers).await else { return Ok(()) };
    if !resources.storage.drives.is_mounted(&drive) {
        return Err(Error::Guest(format!("the drive is detached, but {error}")));
    }
    resources.storage.drives.insert(index, drive);
    let _ = save(resources).await;
    Err(Error::Guest(format!("the drive is still attached: {error}")))
}

async fn save(resources: &mut HostResources) -> Result<()> {
    let drives = resources.storage.drives.attachments();
    resources.storage.config.update(|config| config.drives = Some(drives)).await
}

async fn reconcile_while_frozen(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    containers.agent().while_frozen(reconcile(resources, containers)).await
}

/// Gives a frozen guest exactly the drives and the gates that the container is to have.
pub async fn reconcile(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    for (share, attachment) in resources.storage.drives.unwanted() {
        let unmounted = unmount(containers, &attachment).await;
        // The host takes the drive away whether or not the guest has unmounted it.
        revoke(resources, share).await?;
        resources.storage.drives.mark_unmounted(share);
        unmounted?;
    }
    for (attachment, share) in resources.storage.drives.missing() {
        let number = shares::file_server(resources, containers).await?.add_share(&share, 0).await?;
        // From here the guest can reach the drive, whether or not it mounts it.
        resources.storage.drives.mark_mounted(number, attachment.clone());
        if let Err(error) = mount(containers, number, &attachment).await {
            revoke(resources, number).await?;
            resources.storage.drives.mark_unmounted(number);
            return Err(error);
        }
    }
    if resources.storage.gates.get().is_empty() && resources.storage.config.get().gates.is_empty() {
        return Ok(());
    }
    gates::apply(resources, containers).await
}

/// Returns the containers that mount the drives, which are all but a pod's sandbox container.
fn users(containers: &Containers) -> impl Iterator<Item = &Container> {
    let living = containers.living().filter(|(id, _)| !containers.is_pod() || **id != ContainerId::Sandbox);
    living.map(|(_, container)| container)
}

/// Mounts a drive in all of the containers, or in none.
async fn mount(containers: &Containers, share: usize, attachment: &Attachment) -> Result<()> {
    for (index, container) in users(containers).enumerate() {
        if let Err(error) = container.agent.mount_share(drive_mount(share, attachment)).await {
            for earlier in users(containers).take(index) {
                earlier.agent.unmount_share(&attachment.path).await?;
            }
            return Err(error);
        }
    }
    Ok(())
}

async fn unmount(containers: &Containers, attachment: &Attachment) -> Result<()> {
    for container in users(containers) {
        container.agent.unmount_share(&attachment.path).await?;
    }
    Ok(())
}

async fn revoke(resources: &mut HostResources, share: usize) -> Result<()> {
    match &mut resources.file_server {
        Some(server) => server.revoke_share(share).await,
        None => Ok(()),
    }
}
