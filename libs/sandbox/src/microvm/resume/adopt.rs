//! Hands a held container to the new task of its name.

use std::fs::File;

use smolder_proto::Remove;
use smolder_proto::request::Kind;
use smolder_vm_snapshot::archive::disk_sha256;
use smolder_vm_snapshot::{HeldContainer, PodState};

use super::explain;
use super::held::Held;
use crate::containers::{Container, Containers};
use crate::error::{Context, Error, Result};
use crate::id::ContainerId;
use crate::microvm::resources::HostResources;
use crate::microvm::restore::plan::renumber_shares;
use crate::microvm::shares::{self, apply_path_rules};
use crate::spec::{self, Share};
use crate::task::blocking;
use crate::vm::{MAX_POD_SLOTS, Vm};

const MAX_EMPTY_DIRS: usize = 28;
const MAX_IMAGE_VOLUMES: usize = 6;
const _: () =
    assert!(MAX_EMPTY_DIRS + MAX_IMAGE_VOLUMES * MAX_POD_SLOTS as usize <= PodState::MAX_ARCHIVES as usize);

/// Does what a pod with `smolder.resume` needs before it gets a new container. If the container adopts one of the pod's state, it
/// is marked as held, and the guest has it already.
pub async fn prepare_create(
    resources: &mut HostResources,
    vm: &mut Vm,
    container: &mut Container,
) -> Result<()> {
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    let restored = resume.empty_dirs.restore(container, resources.spec.pod_uid.as_deref()).await;
    let held = resume.held.get_mut(&container.name).cloned();
    let is_skipped = restored.and_then(|()| resume.init_containers.note_create(container));
    container.is_skipped = is_skipped.map_err(|error| explain(resources, error))?;
    check_directory_count(resources, container).await?;
    if let Some(Held { record, is_own, .. }) = held {
        // If this pod has held the container itself, kubelet is restarting it, so it starts afresh.
        if !is_own
            && adopt(resources, vm, container, &record).await.map_err(|error| explain(resources, error))?
        {
            return Ok(());
        }
        discard(resources, record.number).await?;
    }
    mount_empty_dirs(resources, container).await
}

/// Gives a new container the same emptyDir shares as the waiting containers have, so that sockets, FIFOs and locks work between them.
/// The sandbox container, whose number is 0, keeps those shares mounted.
async fn mount_empty_dirs(resources: &mut HostResources, container: &Container) -> Result<()> {
    let (Some(resume), Some(server)) = (&resources.resume, &mut resources.file_server) else { return Ok(()) };
    for (_, share) in &container.shares {
        if let Some(number) = resume.held.number_of_empty_dir(share) {
            server.mount_postponed(number, share, 0).await?;
            server.restore_postponed(number, resources.spec.config.timeouts.snapshot.0).await?;
        }
    }
    Ok(())
}

/// Refuses a pod whose state could not be saved because it would have too many archives.
async fn check_directory_count(resources: &HostResources, container: &Container) -> Result<()> {
    let Some(resume) = &resources.resume else { return Ok(()) };
    let image_volumes =
        container.shares.iter().filter(|(_, share)| spec::pod::is_image_volume(&share.source));
    if image_volumes.count() > MAX_IMAGE_VOLUMES || resume.empty_dirs.list().await?.len() > MAX_EMPTY_DIRS {
        return Err(Error::Limit(
            "a pod with smolder.resume can have 28 emptyDirs on disk, and 6 VOLUMEs in each image",
        ));
    }
    Ok(())
}

/// Returns false if the held container's init process has exited, so that nothing is left to continue.
async fn adopt(
    resources: &mut HostResources,
    vm: &mut Vm,
    container: &mut Container,
    record: &HeldContainer,
) -> Result<bool> {
    let shares = check_fit(container, record).await?;
    if record.absent_disk_sha256.is_some() {
        vm.insert_image(&resources.snapshot, record.number, &container.boot.image_disk).await?;
    }
    let init = container.processes.init();
    if let Some(held) = resources.resume.as_mut().and_then(|resume| resume.held.get_mut(&record.name)) {
        held.record.absent_disk_sha256 = None;
        held.record.image = container.image.clone();
        held.record.init_process_id = init.guest_id();
    }
    let agent = resources.agent.for_container(record.number);
    match agent.execute(Kind::Adopt(init.stream_binding())).await {
        Err(Error::NotFound(_)) => return Ok(false),
        adopted => adopted?,
    }
    init.set_guest_pid(record.init_guest_pid);
    container.agent = agent;
    container.shares = shares;
    container.is_held = true;
    Ok(true)
}

/// Checks that `container` can go on from `record`, and returns its shares under the numbers that the guest has for them.
async fn check_fit(container: &Container, record: &HeldContainer) -> Result<Vec<(usize, Share)>> {
    let misfit =
        |cause: &str| Error::Invalid(format!("its container {:?} does not fit: {cause}", container.name));
    let has_same_image = match record.absent_disk_sha256.clone() {
        Some(wanted) => {
            let disk = container.boot.image_disk.clone();
            blocking(move || disk_sha256(&File::open(disk)?)).await.context("read the image")? == wanted
        }
        None => record.image.disk == container.image.disk,
    };
    if !has_same_image {
        return Err(misfit(&format!("it ran another image, {:.200?}", record.image.reference)));
    }
    let incompatibilities = record.security.incompatibilities(container.privileges.of_spec());
    if !incompatibilities.is_empty() {
        return Err(misfit(&incompatibilities.join("; ")));
    }
    renumber_shares(&container.shares, &record.shares)
        .ok_or_else(|| misfit("it had one volume where this container has two"))
}

async fn discard(resources: &mut HostResources, number: u32) -> Result<()> {
    resources.resume.iter_mut().for_each(|resume| resume.held.remove(number));
    resources.agent.for_container(number).execute(Kind::Remove(Remove {})).await?;
    match &mut resources.file_server {
        Some(server) => server.remove_shares_of(number).await,
        None => Ok(()),
    }
}

/// Gives an adopted container its files, and spends the pod's state before anything of that state runs.
pub async fn prepare_start(
    resources: &mut HostResources,
    containers: &mut Containers,
    id: &ContainerId,
) -> Result<()> {
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    let container = &containers[id];
    resume.init_containers.note_start(container);
    let Some(held) = resume.held.get_mut(&container.name).filter(|_| container.is_held).cloned() else {
        // A new container may start before the others, and a failure after that must still leave the state to the next pod.
        return if resume.held.has_waiting() { Ok(()) } else { spend(resources).await };
    };
    mount_shares(resources, containers, container, &held).await.map_err(|error| explain(resources, error))?;
    spend(resources).await?;
    let timeout = resources.spec.config.timeouts.snapshot.0;
    let server = shares::file_server(resources, containers).await?;
    for (number, _) in &container.shares {
        server.restore_postponed(*number, timeout).await?;
    }
    if !resources.storage.config.get().gates.is_empty() {
        apply_path_rules(resources, containers).await?;
    }
    container.agent.execute(Kind::Update(container.limits.for_restored_guest())).await?;
    resources.resume.iter_mut().for_each(|resume| resume.held.remove(held.record.number));
    containers[id].is_held = false;
    Ok(())
}

async fn mount_shares(
    resources: &mut HostResources,
    containers: &Containers,
    container: &Container,
    held: &Held,
) -> Result<()> {
    for (path, contents) in &held.image_volumes {
        let is_its_volume =
            |share: &&Share| share.destination == *path && spec::pod::is_image_volume(&share.source);
        let share = container.shares.iter().map(|(_, share)| share).find(is_its_volume);
        let share = share.ok_or_else(|| {
            Error::Invalid(format!(
                "it has the image's VOLUME on {path:?}, and this pod has another volume there"
            ))
        })?;
        contents.extract(&share.source).await?;
    }
    let server = shares::file_server(resources, containers).await?;
    for (number, share) in &container.shares {
        server.mount_postponed(*number, share, held.record.number).await?;
    }
    Ok(())
}

async fn spend(resources: &mut HostResources) -> Result<()> {
    if let Some(resume) = resources.resume.as_mut().filter(|resume| !resume.is_spent) {
        resume.name.spend().await?;
        resume.is_spent = true;
    }
    Ok(())
}
