//! Hands a container of the pod's state to the new task of its name.

use std::collections::BTreeSet;
use std::fs::File;

use smolder_proto::Remove;
use smolder_proto::request::Kind;
use smolder_vm_snapshot::archive::disk_sha256;
use smolder_vm_snapshot::{HeldContainer, Image};

use super::crashed::Crashed;
use super::directories::{ImageVolumes, MAX_EMPTY_DIRS, MAX_IMAGE_VOLUMES};
use super::held::Held;
use super::{command, explain, files, running_containers, upper_disk};
use crate::containers::{Container, Containers};
use crate::error::{Context, Error, Result};
use crate::id::ContainerId;
use crate::microvm::resources::HostResources;
use crate::microvm::restore::plan::renumber_shares;
use crate::microvm::shares::{self, apply_path_rules};
use crate::spec::Share;
use crate::task::blocking;
use crate::vm::{MAX_POD_SLOTS, Vm};

/// Does what a pod with `smolder.resume` needs before it gets a new container. If the container adopts one of the pod's state, it
/// is marked as held, and the guest has it already.
pub async fn prepare_create(
    resources: &mut HostResources,
    containers: &Containers,
    vm: &mut Vm,
    container: &mut Container,
) -> Result<()> {
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    let restored = resume.empty_dirs.restore(container, resources.spec.pod_uid.as_deref()).await;
    let held = resume.held.get_mut(&container.name).cloned();
    let is_skipped = restored.and_then(|()| resume.init_containers.note_create(container));
    container.is_skipped = is_skipped.map_err(|error| explain(resources, error))?;
    check_archive_count(resources, containers, container)?;
    if let Some(Held { record, is_own, .. }) = held {
        // If this pod has held the container itself, kubelet is restarting it, so it starts afresh.
        if !is_own
            && adopt(resources, vm, container, &record).await.map_err(|error| explain(resources, error))?
        {
            return Ok(());
        }
        discard(resources, record.number).await?;
    }
    prepare_files(resources, container).await?;
    mount_empty_dirs(resources, container).await
}

/// Gives a container that starts afresh its journal, and the files that it had before a crash.
async fn prepare_files(resources: &mut HostResources, container: &mut Container) -> Result<()> {
    let crashed = resources.resume.as_ref().and_then(|resume| resume.crashed.get(&container.name)).cloned();
    if let Some(Crashed { record, image_volumes, .. }) = &crashed {
        let restored = async {
            let digest = record.disk_sha256.as_deref().filter(|_| record.image.disk != container.image.disk);
            check_image(container, &record.image, digest).await?;
            image_volumes.restore(container).await
        };
        restored.await.map_err(|error| explain(resources, error))?;
        if record.journal.is_none() {
            container.boot.root.upper_name = upper_disk::upper_name(&container.name);
        }
        container.processes.init().warn(
            "an earlier pod has crashed, so this container starts afresh with those of its files that were saved",
        );
    }
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    resume.journals.create(container, crashed.as_ref().and_then(Crashed::journal)).await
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
fn check_archive_count(
    resources: &HostResources,
    containers: &Containers,
    container: &Container,
) -> Result<()> {
    let Some(resume) = &resources.resume else { return Ok(()) };
    let living = containers.living_pod_containers().map(|(_, other)| other).chain([container]);
    let held = resume.held.iter().map(|held| held.record.name.as_str());
    let names: BTreeSet<_> =
        living.map(|other| other.name.as_str()).chain(held).chain(resume.crashed.names()).collect();
    if names.len() > MAX_POD_SLOTS as usize {
        return Err(Error::Limit(
            "a pod can have 12 containers, including those of its state; drop some with smolder.resume.except",
        ));
    }
    if ImageVolumes::of(container).count() > MAX_IMAGE_VOLUMES || resume.empty_dirs.count() > MAX_EMPTY_DIRS {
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
    let warning = record.command.as_ref().and_then(|running| command::describe_changes(running, init.spec()));
    warning.iter().for_each(|warning| init.warn(warning));
    container.continued_command.clone_from(&record.command);
    resources.resume.iter_mut().for_each(|resume| resume.journals.adopt(container));
    container.agent = agent;
    container.shares = shares;
    container.is_held = true;
    Ok(true)
}

/// Checks that `container` can go on from `record`, and returns its shares under the numbers that the guest has for them.
async fn check_fit(container: &Container, record: &HeldContainer) -> Result<Vec<(usize, Share)>> {
    check_image(container, &record.image, record.absent_disk_sha256.as_deref()).await?;
    let incompatibilities = record.security.incompatibilities(container.privileges.of_spec());
    if !incompatibilities.is_empty() {
        return Err(misfit(container, &incompatibilities.join("; ")));
    }
    renumber_shares(&container.shares, &record.shares)
        .ok_or_else(|| misfit(container, "it had one volume where this container has two"))
}

/// Checks that `container` has `image`. If there is a `digest`, the image disk must have that digest, and may have any name.
async fn check_image(container: &Container, image: &Image, digest: Option<&str>) -> Result<()> {
    let is_same = match digest {
        Some(wanted) => {
            let disk = container.boot.image_disk.clone();
            blocking(move || disk_sha256(&File::open(disk)?)).await.context("read the image")? == wanted
        }
        None => image.disk == container.image.disk,
    };
    if is_same {
        Ok(())
    } else {
        Err(misfit(container, &format!("it ran another image, {:.200?}", image.reference)))
    }
}

fn misfit(container: &Container, cause: &str) -> Error {
    Error::Invalid(format!("its container {:?} does not fit: {cause}", container.name))
}

async fn discard(resources: &mut HostResources, number: u32) -> Result<()> {
    resources.resume.iter_mut().for_each(|resume| resume.held.remove(number));
    resources.agent.for_container(number).execute(Kind::Remove(Remove {})).await?;
    match &mut resources.file_server {
        Some(server) => server.remove_shares_of(number).await,
        None => Ok(()),
    }
}

/// Gives an adopted container its files, and spends the pod's state before any container runs.
pub async fn prepare_start(
    resources: &mut HostResources,
    containers: &mut Containers,
    id: &ContainerId,
) -> Result<()> {
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    let container = &containers[id];
    resume.init_containers.note_start(container);
    let Some(held) = resume.held.get_mut(&container.name).filter(|_| container.is_held).cloned() else {
        return prepare_fresh_start(resources, containers, container).await;
    };
    mount_shares(resources, containers, container, &held).await.map_err(|error| explain(resources, error))?;
    spend(resources, containers).await?;
    let timeout = resources.spec.config.timeouts.snapshot.0;
    let server = shares::file_server(resources, containers).await?;
    for (number, _) in &container.shares {
        server.restore_postponed(*number, timeout).await?;
    }
    if !resources.storage.config.get().gates.is_empty() {
        apply_path_rules(resources, containers).await?;
    }
    container.agent.execute(Kind::Update(container.limits.for_restored_guest())).await?;
    list_with(resources, containers, container).await?;
    resources.resume.iter_mut().for_each(|resume| resume.held.remove(held.record.number));
    containers[id].is_held = false;
    Ok(())
}

async fn prepare_fresh_start(
    resources: &mut HostResources,
    containers: &Containers,
    container: &Container,
) -> Result<()> {
    spend(resources, containers).await?;
    list_with(resources, containers, container).await?;
    let Some(resume) = &mut resources.resume else { return Ok(()) };
    resume.crashed.remove(&container.name);
    if resume.held.has_waiting() {
        resume.deadlocks.start();
    }
    Ok(())
}

/// Adds a container that is about to start to the list of the pod's files. This deletes the container's archives, so no step of
/// [`prepare_start`] may fail after it.
async fn list_with(resources: &HostResources, containers: &Containers, starting: &Container) -> Result<()> {
    let running: Vec<_> = running_containers(containers).chain([starting]).collect();
    upper_disk::name_uppers(resources, &running).await?;
    files::write_list(resources, running).await
}

async fn mount_shares(
    resources: &mut HostResources,
    containers: &Containers,
    container: &Container,
    held: &Held,
) -> Result<()> {
    held.image_volumes.restore(container).await?;
    let server = shares::file_server(resources, containers).await?;
    for (number, share) in &container.shares {
        server.mount_postponed(*number, share, held.record.number).await?;
    }
    Ok(())
}

async fn spend(resources: &mut HostResources, containers: &Containers) -> Result<()> {
    let Some(resume) = resources.resume.as_ref().filter(|resume| !resume.is_spent) else { return Ok(()) };
    files::write_list(resources, running_containers(containers).collect()).await?;
    resume.name.spend().await?;
    resources.resume.iter_mut().for_each(|resume| resume.is_spent = true);
    Ok(())
}
